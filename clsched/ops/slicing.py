"""Operators that pick ranges: NumPy's indexing, Arm Compute Library's slice and TensorFlow's strided slice."""

import operator
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from clsched.errors import BadIndex, InvalidArgument, brief
from clsched.ops.selection import IndexItem, Selection, ViewOperator
from clsched.tensor import MAX_RANK, normal_axes

_QUOTES = "'\"`\u2018\u2019\u201c\u201d"


@dataclass(frozen=True)
class Index(ViewOperator):
    """NumPy's basic indexing: integers, slices, None and an ellipsis."""

    items: tuple[IndexItem, ...]

    def __post_init__(self) -> None:
        items: Any = self.items
        vars(self)["items"] = tuple(map(_index_item, items if isinstance(items, tuple) else (items,)))

    def __hash__(self) -> int:
        return hash(repr(self.items))  # slices have no hash before Python 3.12

    @staticmethod
    def parse(text: str) -> "Index":
        """Reads what would stand between the brackets, such as `:, 120, ::-1`. The brackets may be there too."""
        inner = re.sub(r"^([\w.]*\[)", "", plain_signs(text).strip().strip(_QUOTES)).removesuffix("]")
        if odd := next((c for c in inner if not (c.isascii() or c.isspace() or c.isdecimal())), None):
            character = f"U+{ord(odd):04X} {unicodedata.name(odd, '')}"
            raise BadIndex(f"index: {brief(text)} holds {character}, which is not ASCII")
        words = inner.strip().removesuffix(",").split(",", 2 * MAX_RANK + 1)
        try:
            return Index(tuple(_parse_item(word.strip()) for word in words) if words != [""] else ())
        except (ValueError, TypeError):
            advice = "write integers, slices, None and ..., as in '::2, 5, 1:-1'"
            raise BadIndex(f"index: cannot read {brief(text)}; {advice}") from None

    def select(self, whole: Selection) -> Selection:
        return whole.index(self.items)


def plain_signs(text: str) -> str:
    """Undoes what a word processor does to a minus sign and to three dots."""
    return re.sub("[\u2010-\u2014\u2212]", "-", text).replace("\u2026", "...")


def spelled_out(items: tuple[IndexItem, ...], rank: int) -> tuple[Any, ...]:
    """The same valid index, with no ellipsis and an item for every axis."""
    at = items.index(...) if ... in items else len(items)
    return *items[:at], *[slice(None)] * (rank - sum(item not in (None, ...) for item in items)), *items[at + 1 :]


def _parse_item(word: str) -> IndexItem:
    if ":" in word:
        return slice(*(None if bound.strip() in ("", "None") else int(bound) for bound in word.split(":", 3)))
    if word in ("None", "newaxis", "np.newaxis", "numpy.newaxis"):
        return None
    return ... if word in ("...", "Ellipsis") else int(word)


def _index_item(item: Any) -> IndexItem:
    try:
        if isinstance(item, slice):
            for bound in (item.start, item.stop, item.step):
                if bound is not None:
                    operator.index(bound)
            return item
        if item is None or item is ...:
            return item
        if type(item) is int or _is_one_integer(item):
            return operator.index(item)
    except TypeError:
        pass
    advice = "to gather by a list or an array, use take"
    raise BadIndex(f"index: {brief(item)} is not an integer, a slice of integers, None or ...; {advice}")


def _is_one_integer(item: Any) -> bool:
    """Some libraries let a bool, or any array of one element, pass for an integer. To NumPy those mean other things."""
    boolean = isinstance(item, bool) or "bool" in str(getattr(item, "dtype", "")).lower()
    return not boolean and not len(getattr(item, "shape", ())) and not np.ma.is_masked(item)


@dataclass(frozen=True)
class Slice(ViewOperator):
    """Arm Compute Library's slice, in NumPy's axis order.

    Starts are 0 or more. An end of 0 or more is exclusive. Unlike in NumPy, a negative end is inclusive: -1 runs
    through the last element, -2 through the one before it. Bounds clamp, and axes left out are whole.
    """

    starts: Sequence[int]
    ends: Sequence[int]

    def select(self, whole: Selection) -> Selection:
        if min(self.starts, default=0) < 0:
            raise InvalidArgument(f"starts {brief(self.starts)} must be 0 or more")
        ends = (end if end >= 0 else (end + 1 or None) for end in self.ends)
        return whole.index([slice(start, end) for start, end in zip_longest(self.starts, ends)])


@dataclass(frozen=True)
class StridedSlice(ViewOperator):
    """`tf.strided_slice`. Bit i of a mask belongs to position i of the lists."""

    starts: Sequence[int]
    ends: Sequence[int]
    strides: Sequence[int]
    begin_mask: int = 0
    end_mask: int = 0
    shrink_axis_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0

    def select(self, whole: Selection) -> Selection:
        if not len(self.starts) == len(self.ends) == len(self.strides):
            lengths = f"{len(self.starts)}, {len(self.ends)} and {len(self.strides)}"
            raise InvalidArgument(f"starts, ends and strides must be of one length, not {lengths}")
        if self.ellipsis_mask & (self.ellipsis_mask - 1):
            raise InvalidArgument(f"ellipsis_mask {self.ellipsis_mask:#b} holds more than one ellipsis")
        return whole.index([self._item(position) for position in range(len(self.starts))])

    def _item(self, position: int) -> IndexItem:
        bit, start, stride = 1 << position, self.starts[position], self.strides[position]
        if self.ellipsis_mask & bit:
            return ...
        if self.new_axis_mask & bit:
            return None
        if self.shrink_axis_mask & bit:
            if stride <= 0:
                raise InvalidArgument(f"the shrunk position {position} needs a positive stride, not {stride}")
            return start
        end = None if self.end_mask & bit else self.ends[position]
        return slice(None if self.begin_mask & bit else start, end, stride)


@dataclass(frozen=True)
class Flip(ViewOperator):
    """Reverses the given axes."""

    axes: Sequence[int]

    def select(self, whole: Selection) -> Selection:
        axes = normal_axes(self.axes, len(whole.shape))
        return whole.index([slice(None, None, -1 if axis in axes else 1) for axis in range(len(whole.shape))])
