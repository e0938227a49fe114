"""A copy as a nest of loops, which can be cut into the fragments that lie in given boxes of its source or target."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from clsched.compute import Block, Counting, Reduction
from clsched.tensor import Array, Shape
from clsched.view import Box, Copy, Span, View, Walk, box_shape, spans_inside

Spans = tuple[Span, ...]


class Fragment(NamedTuple):
    spans: Spans
    """Some steps of each loop."""
    rows: Array
    """Some of the copy's origins. A copy without any has row 0."""


class Nest:
    """Each loop walks along one axis of a grid, which is the shape of the source or of the target.

    The first `kept` loops go over the results, and the others over the block that is reduced to each.
    """

    def __init__(self, copy: Copy, walk: Walk, starts: Array) -> None:
        self.walk, self.starts = walk, starts
        """Where in the grid each origin starts."""
        self.whole: Spans = tuple((0, leg.size) for leg in walk.legs)
        sizes, self.kept = tuple(leg.size for leg in walk.legs), 0
        while math.prod(sizes[: self.kept]) < copy.src.size:
            self.kept += 1
        self._copy, self._read = copy, _split(copy.read, sizes)
        self._dst = copy.dst if isinstance(copy.compute, Counting) else _split(copy.dst, sizes[: self.kept])
        self._terms = copy.terms and _split(copy.terms, sizes)
        self._low, self._high = self._reach(self.whole)

    @staticmethod
    def reading(copy: Copy, grid: Shape) -> "Nest | None":
        """It is None if a loop runs across the grid's axes, as a diagonal does."""
        if (walk := Walk.of(copy.read, grid)) is None:
            return None
        offsets = copy.src.offset + (np.zeros(1, np.int64) if copy.origins is None else copy.origins[:, 0])
        nest = Nest(copy, walk, offsets[:, None] // np.array(View.contiguous(grid).strides, np.int64) % _array(grid))
        inside = (nest.starts + nest._low >= 0) & (nest.starts + nest._high < _array(grid))
        return nest if inside.all() else None

    @staticmethod
    def writing(copy: Copy, size: int) -> "Nest":
        """The grid is the target as one row of that size. Loops that reduce stay in one place of it."""
        block = copy.read.shape[len(copy.dst.shape) :]
        walk = Walk.of(View(copy.read.shape, copy.dst.strides + (0,) * len(block), copy.dst.offset), (size,))
        assert walk, "a view within its buffer never leaves a single row"
        offsets = copy.dst.offset + (np.zeros(1, np.int64) if copy.origins is None else copy.origins[:, 1])
        return Nest(copy, walk, offsets[:, None])

    def bounds(self, fragment: Fragment) -> Box:
        """A box, with steps, around all of the grid that the fragment touches."""
        starts, (low, high) = self.starts[fragment.rows], self._reach(fragment.spans)
        steps = np.gcd.reduce(starts - starts[0], axis=0).tolist()
        for leg, (_, count) in zip(self.walk.legs, fragment.spans, strict=True):
            steps[leg.axis] = math.gcd(steps[leg.axis], leg.step * (count > 1))
        ends = zip((starts.min(axis=0) + low).tolist(), (starts.max(axis=0) + high).tolist(), steps, strict=True)
        return tuple(range(first, last + 1, step or 1) for first, last, step in ends)

    def inside(self, box: Box, rows: Array) -> Iterator[Fragment]:
        """What those origins touch of a box. The origins that it cuts alike share their fragments."""
        shape = box_shape(box)
        starts = self.starts[rows] - _array([span.start for span in box])
        first, last = starts + self._low, starts + self._high
        touching = ((last >= 0) & (first < _array(shape))).all(axis=1)
        # Along an axis on which the box cuts nothing off, one start stands for all.
        cuts = np.where((first >= 0) & (last < _array(shape)), -self._low, starts)[touching]
        legs = self.walk.legs
        order = sorted(range(len(legs)), key=lambda n: (legs[n].axis, -abs(legs[n].step)))
        for alike in groups(cuts):
            choices = [
                [
                    spans
                    for spans in spans_inside([legs[n] for n in order if legs[n].axis == axis], start, size)
                    if spans is not None
                ]
                for axis, (start, size) in enumerate(zip(cuts[alike[0]].tolist(), shape, strict=True))
            ]
            for choice in product(*choices):
                by_loop = dict(zip(order, sum(choice, ()), strict=True))
                yield Fragment(tuple(by_loop[n] for n in range(len(legs))), rows[touching][alike])

    def part(self, fragment: Fragment, holder: Box | None = None) -> Copy:
        """The fragment as a copy of its own. With a holder, it reads a row-major buffer of that box of the grid."""
        copy, read, kept = self._copy, self._read, self.kept
        origins = np.zeros((1, 3), np.int64) if copy.origins is None else copy.origins[fragment.rows]
        if holder is not None:
            strides = View.contiguous(box_shape(holder)).strides
            read = Walk((0,) * len(holder), self.walk.legs).over(strides, 0)
            origins[:, 0] = (self.starts[fragment.rows] - _array([span.start for span in holder])) @ _array(strides)
        shifts = origins[0].tolist()
        read = narrowed(read, fragment.spans, shifts[0])
        compute, dst = copy.compute, self._dst
        if not isinstance(compute, Counting):
            dst = narrowed(dst, fragment.spans[:kept], shifts[1])
        if isinstance(compute, Reduction | Counting):
            compute = compute._replace(block=Block(read.shape[kept:], read.strides[kept:]))
        return Copy(
            View(read.shape[:kept], read.strides[:kept], read.offset),
            dst,
            copy.itemsize,
            origins - origins[0] if len(origins) > 1 else None,
            compute,
            self._terms and narrowed(self._terms, fragment.spans, shifts[2]),
        )

    def _reach(self, spans: Spans) -> tuple[Array, Array]:
        """How far from its start, down and up along each axis of the grid, an origin gets with those steps."""
        low, high = [0] * len(self.walk.start), [0] * len(self.walk.start)
        for leg, (first, count) in zip(self.walk.legs, spans, strict=True):
            ends = first * leg.step, (first + count - 1) * leg.step
            low[leg.axis] += min(ends)
            high[leg.axis] += max(ends)
        return _array(low), _array(high)


def narrowed(view: View, spans: Spans, shift: int = 0) -> View:
    offset = sum(first * stride for (first, _), stride in zip(spans, view.strides, strict=True))
    return View(tuple(count for _, count in spans), view.strides, view.offset + offset + shift)


def groups(keys: Array) -> list[Array]:
    """The positions of equal rows, for each different row."""
    if len(keys) < 2 or not keys.shape[1]:
        return [np.arange(len(keys))] * bool(len(keys))
    order = np.lexsort(keys.T[::-1])
    return np.split(order, np.flatnonzero(np.diff(keys[order], axis=0).any(axis=1)) + 1)


def _split(view: View, shape: Shape) -> View:
    split = view.reshape(shape)
    assert split, "splitting axes is always a view"
    return split


def _array(values: object) -> Array:
    return np.array(values, np.int64)
