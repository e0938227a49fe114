"""The numbers in the names of a folder's slices: the order that they give, and what is odd about them."""

import itertools
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from clsched.errors import brief
from clsched.ops.slicing import plain_signs

_POINT = re.compile("[.,p]")  # Names also spell a half as 0,5 and as 0p5.
_FRACTION = r"(?<![\d.,])\d+[.,p]\d+(?![.,]?\d)|(?<![a-z\d.])\.\d+(?!\.?\d)"
_NUMBER = re.compile(rf"([-+]?)((?:{_FRACTION}|\d+)(?:e[-+]\d{{1,3}}(?!\d))?)")


class Name(NamedTuple):
    texts: tuple[str, ...]
    """What stands before, between and after the numbers. The slices of one series share it."""
    numbers: tuple[tuple[Decimal, ...], ...]
    """Each is one value, or two for a pair of counters such as 1.10."""

    @property
    def order(self) -> list[Any]:
        return list(zip(self.texts, [*self.numbers, ()], strict=True))


def parsed_names(paths: Sequence[Path]) -> dict[Path, Name]:
    """What the names have in common tells a sign from a hyphen, and a decimal point from a dot between two counters."""
    pieces = {path: _NUMBER.split(plain_signs(path.stem.lower())) for path in paths}
    found: list[Any] = [
        (place, *words[place : place + 3]) for words in pieces.values() for place in range(0, len(words) - 1, 3)
    ]
    # In "z-5" the hyphen is a sign only if another name has "z5" or "z+5". In "z_-5" it always is.
    signed = {(place, text) for place, text, sign, _ in found if sign != "-" and (text or not place)}
    signed |= {(place, text) for place, text, _, _ in found if not text[-1:].isalnum() and (text or not place)}
    # A program that writes 1.9 and then 1.10 is counting, since it would pad the first or trim the second.
    fractions = [(place, _POINT.split(number)[1]) for place, _, _, number in found if _POINT.search(number)]
    widths = {(place, len(digits)) for place, digits in fractions}
    counted = {place for place, digits in fractions if digits.endswith("0") and (place, len(digits) - 1) in widths}

    def parsed(words: list[str]) -> Name:
        texts, numbers = [], []
        for place in range(0, len(words) - 1, 3):
            text, sign, number = words[place : place + 3]
            spelled = _POINT.split(number) if place in counted else [_POINT.sub(".", number)]
            values = [Decimal(f"0{digits}") for digits in spelled]
            negative = sign == "-" and (place, text) in signed
            texts.append(text + "-" * (sign == "-" and not negative))
            numbers.append(tuple(value.copy_negate() if negative else value for value in values))
        return Name((*texts, words[-1]), tuple(numbers))

    return {path: parsed(words) for path, words in pieces.items()}


def in_natural_order(paths: Sequence[Path]) -> list[Path]:
    """By the values of the numbers in their names: a2 before a10, z_-5 before z_0, and 0.25 before 0.5."""
    names = parsed_names(paths)
    return sorted(paths, key=lambda path: (names[path].order, path.name))


def oddity(paths: Sequence[Path]) -> str | None:
    """Why files in this order may not be the whole of one series, if their names give a reason to think so."""
    names = list(parsed_names(paths).values())

    def pair(number: int) -> str:
        return f"{brief(paths[number].name)} is followed by {brief(paths[number + 1].name)}"

    for number, (one, other) in enumerate(itertools.pairwise(names)):
        if one.texts != other.texts and (one.numbers or other.numbers):
            return f"its files are stacked though their names are of several kinds: {pair(number)}"
    columns = [column for column in zip(*(name.numbers for name in names), strict=True) if len(set(column)) > 1]
    for number, (one, other) in enumerate(itertools.pairwise(names)):
        if one == other:
            return f"two of its files have the same number: {pair(number)}"
        if len(columns) > 1 and columns[0][number] != columns[0][number + 1] and len(set(columns[0])) < len(names):
            return f"its files are stacked on one axis though their names count along several: {pair(number)}"
    if not columns or any(len(values) > 1 for values in columns[0]):
        return None
    whole = all(value == int(value) for (value,) in columns[0])
    steps = [int(after) - int(before) for (before,), (after,) in itertools.pairwise(columns[0])]
    # Numbers that count by one are a counter. Any others may be positions, all of them below zero.
    place = next(n for n, number in enumerate(names[0].numbers) if any(name.numbers[n] != number for name in names))
    if re.search(r"[^\W\d_]-$", names[0].texts[place]) and not (whole and 1 in steps):
        return f"the dash before its files' numbers is read as a hyphen, and not as a minus sign: {pair(0)}"
    if not whole:
        return None
    if len(set(steps)) > 1 and (least := min(steps)) > 0 and not any(step % least for step in steps):
        return f"some slices seem to be missing: {pair(steps.index(max(steps)))}"
    return None
