"""A folder of TIFF files or pictures, as one stack."""

import re
from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from clsched.formats.picture import read_picture
from clsched.formats.reader import Contents, Reader, reading
from clsched.formats.tiff import read_tiff
from clsched.tensor import Array, TensorInfo
from clsched.view import Box

_NUMBER = re.compile(r"([-+]?)((?<![\d.])\d+\.\d+(?:e[-+]\d+)?(?!\.?\d)|\d+)")


def read_slices(contents: Contents, paths: Sequence[Path], *, tiff: bool) -> None:
    """Alike files are stacked, and unlike ones get their names as keys. Files that describe each other count once."""
    disk, kinds = contents.disk, dict[int, Any]()
    parts: dict[Path, Contents] = {}
    covered: set[Path] = set()
    for path in in_natural_order(paths):
        if path not in covered:
            part = parts[path] = Contents(disk, disk.name(path))
            with reading(part.name, disk):
                if tiff:
                    covered |= read_tiff(part, disk.file(path), kinds)
                else:
                    read_picture(part, disk.file(path))
    first, *others = parts.values()
    if not others and len(covered) > 1:
        contents.readers, contents.refused = first.readers, first.refused
    elif all(not part.refused and _likeness(part) == _likeness(first) for part in parts.values()):
        for key in first.readers:
            contents.add(key, partial(_Stack, contents.name, [part.readers[key] for part in parts.values()]))
    else:
        for path, part in parts.items():
            part.all()  # A damaged slice must not pass for one of another kind.
            contents.readers |= {f"{path.name}/{key}".rstrip("/"): reader for key, reader in part.readers.items()}
            contents.refused |= {f"{path.name}/{key}".rstrip("/"): error for key, error in part.refused.items()}


def in_natural_order(paths: Sequence[Path]) -> list[Path]:
    """By the values of the numbers in their names: a2 before a10, z_-5 before z_0, and 0.25 before 0.5.

    What the names have in common tells a sign from a hyphen, and a decimal point from a dot between two counters.
    """
    pieces = {path: _NUMBER.split(path.stem.lower().replace("\u2212", "-")) for path in paths}
    numbers: list[Any] = [
        (place, *words[place : place + 3]) for words in pieces.values() for place in range(0, len(words) - 1, 3)
    ]
    # In "z-5" the hyphen is a sign only if another name has "z5" or "z+5". In "z_-5" it always is.
    signed = {(place, text) for place, text, sign, _ in numbers if sign != "-" and (text or not place)}
    signed |= {(place, text) for place, text, _, _ in numbers if not text[-1:].isalnum() and (text or not place)}
    # A program that writes 1.9 and then 1.10 is counting, since it would pad the first or trim the second.
    fractions = [(place, number.partition(".")[2]) for place, _, _, number in numbers if "." in number]
    widths = {(place, len(digits)) for place, digits in fractions}
    counted = {place for place, digits in fractions if digits.endswith("0") and (place, len(digits) - 1) in widths}

    def key(path: Path) -> tuple[Any, ...]:
        words, result = pieces[path], []
        for place in range(0, len(words) - 1, 3):
            text, sign, number = words[place : place + 3]
            values = [Decimal(part) for part in number.split(".")] if place in counted else [Decimal(number)]
            if sign == "-" and (place, text) in signed:
                values = [value.copy_negate() for value in values]
            result.append((text, values))
        return [*result, (words[-1], [])], path.name

    return sorted(paths, key=key)


def _likeness(part: Contents) -> Any:
    return [
        (key, reader.info, [axis and axis.name for axis in reader.axes], reader.attrs.get("photometric"))
        for key, reader in part.readers.items()
    ]


class _Stack(Reader):
    def __init__(self, name: str, slices: Sequence[Reader]) -> None:
        first, self._slices = slices[0], slices
        info = TensorInfo((len(slices), *first.info.shape), first.info.dtype)
        super().__init__(first.disk, name, info, (1, *first.chunk))
        # Only what is true of every slice is true of the stack.
        axes = [
            axis if all(other.axes[a] == axis for other in slices) else axis and type(axis)(axis.name)
            for a, axis in enumerate(first.axes)
        ]
        self.labelled([None, *axes], {k: v for k, v in first.attrs.items() if all(s.attrs.get(k) == v for s in slices)})

    def fill(self, box: Box, out: Array) -> None:
        for place, number in enumerate(box[0]):
            self._slices[number].read(box[1:], out[place, ...])
