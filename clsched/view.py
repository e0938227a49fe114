"""Strided views of a flat buffer, and how one view is seen through another. Everything counts in elements."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from clsched.formula import Formula
from clsched.reduction import Aggregate
from clsched.sampling import Sampling
from clsched.tensor import Array, DType, Shape


class View(NamedTuple):
    """Element (i, j, ...) lies at offset + i * strides[0] + j * strides[1] + ..."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    @lru_cache(256)
    def contiguous(shape: Shape) -> "View":
        strides, stride = [], 1
        for size in reversed(shape):
            strides.append(stride)
            stride *= size
        return View(shape, tuple(reversed(strides)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def extent(self) -> range:
        """From the lowest position that a non-empty view touches to the highest."""
        low = high = self.offset
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return range(low, high + 1)

    def fits(self, size: int) -> bool:
        """Whether the view stays inside a buffer of `size` elements."""
        extent = self.extent()
        return 0 in self.shape or (extent.start >= 0 and extent.stop <= size)

    def may_repeat(self) -> bool:
        """False only if no two of its elements lie in one place."""
        reach = 0
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return True
            reach += (size - 1) * stride
        return False

    def in_bytes(self, itemsize: int) -> "View":
        return View((*self.shape, itemsize), (*(step * itemsize for step in self.strides), 1), self.offset * itemsize)

    def narrow(self, axis: int, start: int, size: int) -> "View":
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return View(shape, self.strides, self.offset + start * self.strides[axis])

    def permute(self, axes: Sequence[int]) -> "View":
        return View(tuple([self.shape[a] for a in axes]), tuple([self.strides[a] for a in axes]), self.offset)

    def broadcast(self, shape: Shape) -> "View":
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return View(shape, (0,) * (len(shape) - len(strides)) + tuple(strides), self.offset)

    def reshape(self, shape: Shape) -> "View | None":
        """The same elements in the same order under another shape, if strides can say that."""
        if shape == self.shape:
            return self
        if 0 in shape:
            return View(shape, (0,) * len(shape))
        (merged,) = coalesce(self)
        runs = list(zip(merged.shape, merged.strides, strict=True))
        strides, left, stride = [], 1, 1
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return View(shape, tuple(reversed(strides)), self.offset)

    def through(self, inner: "View") -> "View | None":
        """This view picks from `inner`'s elements in row-major order; the result picks the same from inner's buffer.

        Axes are split where they cross one of inner's, so the result's shape may be finer than this one's.
        """
        (inner,) = coalesce(inner)
        if not inner.shape:
            return View(self.shape, (0,) * len(self.shape), inner.offset)
        walk = Walk.of(self, inner.shape)
        return walk and walk.over(inner.strides, inner.offset)


class Leg(NamedTuple):
    """One axis of a walk: `size` positions, `step` apart, along one axis of the grid."""

    size: int
    axis: int
    step: int


class Walk(NamedTuple):
    """A view restated as steps along the axes of a row-major grid, none of which carries into the next axis."""

    start: tuple[int, ...]
    legs: tuple[Leg, ...]

    @staticmethod
    def of(view: View, grid: Shape) -> "Walk | None":
        places = View.contiguous(grid).strides
        legs: list[Leg] = []
        for size, stride in zip(view.shape, view.strides, strict=True):
            inner_first = []
            while size > 1:
                axis = next((a for a, place in enumerate(places) if place <= abs(stride)), 0)
                step, diagonal = divmod(stride, places[axis])
                lap = size if (size - 1) * abs(step) < grid[axis] else grid[axis] // abs(step)
                if diagonal or lap < 2 or size % lap:
                    return None
                inner_first.append(Leg(lap, axis, step))
                size, stride = size // lap, stride * lap
            legs += reversed(inner_first)
        start = tuple(view.offset // place % size for place, size in zip(places, grid, strict=True))
        low, high = list(start), list(start)
        for leg in legs:
            (low if leg.step < 0 else high)[leg.axis] += (leg.size - 1) * leg.step
        if min(low, default=0) < 0 or any(last >= size for last, size in zip(high, grid, strict=True)):
            return None
        return Walk(start, tuple(legs))

    def over(self, strides: Sequence[int], offset: int) -> View:
        """The walk as a view of a buffer in which the grid has these strides and starts at `offset`."""
        return View(
            tuple(leg.size for leg in self.legs),
            tuple(leg.step * strides[leg.axis] for leg in self.legs),
            offset + sum(position * stride for position, stride in zip(self.start, strides, strict=True)),
        )


Span = tuple[int, int]
"""Some steps of one leg, as (first, count)."""


def spans_inside(legs: Sequence[Leg], start: int, extent: int) -> Iterator[tuple[Span, ...] | None]:
    """Boxes of steps for which 0 <= start + sum(i * leg.step) < extent. Legs come longest step first.

    If the legs overlap each other, as in a sliding window, the boxes are many, and a None comes before them.
    """
    if not legs or legs[0].step == 0:
        if 0 <= start < extent:
            yield tuple((0, leg.size) for leg in legs)
        return
    low = sum(min(0, (leg.size - 1) * leg.step) for leg in legs[1:])
    high = sum(max(0, (leg.size - 1) * leg.step) for leg in legs[1:])
    whole = _steps(legs[0], -low - start, extent - 1 - high - start)
    touching = _steps(legs[0], -high - start, extent - 1 - low - start)
    if whole:
        yield ((whole.start, len(whole)), *((0, leg.size) for leg in legs[1:]))
    if len(touching) - len(whole) > 2:
        yield None
    for step in chain(range(touching.start, whole.start), range(whole.stop, touching.stop)) if whole else touching:
        for box in spans_inside(legs[1:], start + step * legs[0].step, extent):
            yield None if box is None else ((step, 1), *box)


def _steps(leg: Leg, low: int, high: int) -> range:
    """The i along a leg for which low <= i * leg.step <= high."""
    if leg.step < 0:
        low, high = -high, -low
    return range(max(0, -(-low // abs(leg.step))), min(leg.size, high // abs(leg.step) + 1))


class Samples(NamedTuple):
    """One operand of a copy's formula that is not loaded, but sampled from volumes, which are its last sources."""

    operand: int
    walk: Walk
    """Over the stack of the sampling's results, with a leg for each axis of the copy and then of its stencil."""
    sampling: Sampling
    records: int
    """Where those of the sampling lie among the plan's constants, in bytes."""
    volume_dtype: DType
    volumes: range
    """Which of the sampling's sources these are. The copy leaves out the results that come from others."""
    volume_count: int
    """In all."""


class Copy(NamedTuple):
    """The one thing that devices execute: dst[i] = formula(sources[0][i], ...), for views of one shape.

    With `origins`, an array of n rows, the copy is repeated n times, with each row added to the offsets of the sources
    and of `dst`. Further columns have, for each source, the number of the pick that it follows from run to run, or 0.
    """

    sources: tuple[View, ...]
    dst: View
    itemsize: int
    """That of the destination."""
    origins: Array | None = None
    formula: Formula | None = None
    """With none, the bits of the one source are copied."""
    aggregate: Aggregate | None = None
    """With one, the sources have the first element of each block."""
    samples: Samples | None = None

    @property
    def source_itemsizes(self) -> list[int]:
        sizes = [dtype.itemsize for dtype in self.formula.operands] if self.formula else [self.itemsize]
        return sizes + [self.samples.volume_dtype.itemsize] * len(self.samples.volumes) if self.samples else sizes

    @property
    def reads(self) -> Sequence[View]:
        """All that it reads of each source, for one origin."""
        if not self.aggregate:
            return self.sources
        shape, strides = self.aggregate.stencil
        views = [
            View(v.shape + shape, v.strides + own, v.offset) for v, own in zip(self.sources, strides, strict=False)
        ]
        return [*views, *self.sources[len(views) :]]

    @property
    def nbytes(self) -> int:
        """The bytes that it writes."""
        return self.dst.size * self.itemsize * (1 if self.origins is None else len(self.origins))


def offsets(axes: Iterable[tuple[int, int]]) -> Array:
    """The offset of every position of some (extent, stride) axes, the first of them fastest."""
    table = np.zeros(1, np.int64)
    for extent, stride in axes:
        if extent > 1:
            table = (np.arange(extent)[:, None] * stride + table).ravel()
    return table


def coalesce(*views: View) -> tuple[View, ...]:
    """Drops size-1 axes from views of one shape, and merges neighbouring axes that are one run in all of them.

    Shape (2, 1, 3, 4) with strides (100, 7, 4, 1) becomes shape (2, 12) with strides (100, 1).
    """
    shape: list[int] = []
    columns: list[tuple[int, ...]] = []
    for size, column in zip(views[0].shape, zip(*[view.strides for view in views], strict=True), strict=True):
        if size == 1:
            continue
        if shape and columns[-1] == tuple([stride * size for stride in column]):
            shape[-1] *= size
            columns[-1] = column
        else:
            shape.append(size)
            columns.append(column)
    if len(shape) == len(views[0].shape):
        return views
    sizes = tuple(shape)
    return tuple(View(sizes, tuple([column[n] for column in columns]), view.offset) for n, view in enumerate(views))
