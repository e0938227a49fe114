"""Values that exist only as a recipe, and how operators are pushed through them.

A value that has not been written anywhere is a list of pieces. Each says which elements of some buffers make up which
positions of the value, and by what formula. An operator's part is fused in two moves: one of the functions here keeps
what the part reads, and `place` sends it where the part writes. All give None where a piece cannot express the result;
the planner then writes operands out, after which they always succeed.
"""

import math
from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from clsched.formula import Formula
from clsched.reduction import Aggregate, Stencil
from clsched.tensor import Array, Shape
from clsched.view import Span, View, Walk, coalesce, spans_inside

MAX_FRAGMENTS = 8
"""That a view may cut one piece into. Past this, one more pass is the cheaper way."""


class Read(NamedTuple):
    """Element i is buffer[view[i] + table[lookup[i]]]."""

    buffer: int
    view: View
    lookup: View | None = None
    table: Array | None = None
    first_pick: int = 0
    """The number of the pick that the table begins with, if that may differ from run to run."""


class Piece(NamedTuple):
    """value[dst[i]] = formula(reads[0][i], ...). The strides of `dst` are positive and descend."""

    dst: View
    reads: tuple[Read, ...]
    formula: Formula | None = None
    aggregate: Aggregate | None = None

    @staticmethod
    def of(buffer: int, src: View) -> "Piece":
        """A whole value that is one view of a buffer."""
        (src,) = coalesce(src)
        return Piece(View.contiguous(src.shape), (Read(buffer, src),))

    @property
    def views(self) -> list[View]:
        """All have one shape, and whatever is done to the axes of one is done to all."""
        return [self.dst, *[view for read in self.reads for view in (read.view, read.lookup) if view]]

    @property
    def gathers(self) -> bool:
        return any(read.lookup for read in self.reads)

    def with_views(self, views: Sequence[View]) -> "Piece":
        rest = iter(views[1:])
        reads = [Read(each.buffer, next(rest), each.lookup and next(rest), *each[3:]) for each in self.reads]
        return Piece(views[0], tuple(reads), self.formula, self.aggregate)

    def coalesced(self) -> "Piece":
        return self.with_views(coalesce(*self.views))

    def split(self, shape: Shape) -> "Piece":
        """The same piece, with some of its axes split."""
        views = [view.reshape(shape) for view in self.views]
        assert all(views), "splitting axes is always a view"
        return self.with_views(views)  # type: ignore[arg-type]


def pull(pieces: list[Piece], size: int, view: View) -> list[Piece] | None:
    """The pieces of what `view` reads from a value of `size` elements."""
    (view,) = coalesce(view)
    if view.strides == (1,) and view.size == size:
        return pieces
    if len(pieces) == 1 and len((flat := pieces[0]).dst.shape) <= 1 and not flat.gathers:
        steps = [(sum(each.strides), each.offset) for each in flat.views[1:]]
        views = [
            View(view.shape, tuple([s * step for s in view.strides]), at + view.offset * step) for step, at in steps
        ]
        return [flat.with_views([View.contiguous(view.shape), *views])]
    pulled = []
    for piece in pieces:
        if (fragments := _pull_piece(piece, size, view)) is None:
            return None
        pulled += fragments
    return pulled


def place(pieces: list[Piece], view: View) -> list[Piece] | None:
    """The same pieces, once their value's elements have gone, in row-major order, to `view` of a larger value."""
    placed = []
    for piece in pieces:
        if (dst := piece.dst.through(view)) is None:
            return None
        placed.append(piece.split(dst.shape)._replace(dst=dst))
    return placed


def pick(pieces: list[Piece], shape: Shape, axis: int, origins: Array, box: Shape) -> tuple[Piece, list[Array]] | None:
    """Boxes of a value of this shape, stacked along a new axis at position `axis`. Each row of `origins` starts one.

    `origins` has columns only for the axes from `axis` on that it needs. The boxes start at 0 on the others.
    With the piece come the strides of those axes in each of its buffers.
    """
    if len(pieces) != 1 or (piece := pieces[0]).gathers:
        return None
    stacked, reads, strides = (*box[:axis], len(origins), *box[axis:]), [], []
    lookup = View(stacked, tuple(int(a == axis) for a in range(len(stacked))))
    for read in piece.reads:
        if (view := read.view.reshape(shape)) is None:
            return None
        strides.append(steps := np.array(view.strides[axis : axis + origins.shape[1]], np.int64))
        repeated = View(stacked, (*view.strides[:axis], 0, *view.strides[axis:]), view.offset)
        reads.append(Read(read.buffer, repeated, *((lookup, origins @ steps) if steps.any() else ())))
    return Piece(View.contiguous(stacked), tuple(reads), piece.formula).coalesced(), strides


def reduce(pieces: list[Piece], view: View, reduced: int, aggregate: Aggregate) -> list[Piece] | None:
    """The piece in which each element comes from one block: the last `reduced` axes of `view` of the value."""
    if len(pieces) != 1 or (piece := pieces[0]).gathers:
        return None
    if (views := in_one_shape([view.through(read.view) for read in piece.reads])) is None:
        return None
    # Axes may have been split but never merged, so the block is still some last axes.
    results, kept, shape = math.prod(view.shape[: len(view.shape) - reduced]), 0, views[0].shape
    while math.prod(shape[:kept]) < results:
        kept += 1
    firsts = coalesce(*[View(shape[:kept], each.strides[:kept], each.offset) for each in views])
    aggregate = aggregate._replace(stencil=Stencil(shape[kept:], tuple([each.strides[kept:] for each in views])))
    return [piece.with_views([View.contiguous(firsts[0].shape), *firsts])._replace(aggregate=aggregate)]


def resize(pieces: list[Piece], old_bytes: int, new_bytes: int) -> list[Piece] | None:
    """The same bytes, counted in elements of another size."""
    resized = []
    for piece in pieces:
        if piece.formula:
            return None
        (read,) = piece.reads
        table = None if read.table is None else read.table * old_bytes
        lookups = [View((*view.shape, old_bytes), (*view.strides, 0), view.offset) for view in piece.views[2:]]
        dst, src, *lookups = coalesce(piece.dst.in_bytes(old_bytes), read.view.in_bytes(old_bytes), *lookups)
        if new_bytes > 1:
            if (dst.strides[-1:], src.strides[-1:]) != ((1,), (1,)) or any(view.strides[-1] for view in lookups):
                return None
            steps = dst.shape[-1], dst.offset, src.offset, *dst.strides[:-1], *src.strides[:-1]
            if math.gcd(*steps) % new_bytes or (table is not None and (table % new_bytes).any()):
                return None
            shape = (*dst.shape[:-1], dst.shape[-1] // new_bytes)
            dst, src = (
                View(shape, (*(s // new_bytes for s in v.strides[:-1]), 1), v.offset // new_bytes) for v in (dst, src)
            )
            lookups = [view._replace(shape=shape) for view in lookups]
        piece = piece._replace(reads=(read._replace(table=None if table is None else table // new_bytes),))
        resized.append(piece.with_views(coalesce(dst, src, *lookups)))
    return resized


def in_one_shape(given: Sequence[View | None]) -> list[View] | None:
    """Views of as many elements each, with their axes split until all have one shape."""
    if len(views := [view for view in given if view]) < len(given):
        return None
    if len({view.shape for view in views}) == 1:
        return views
    cuts = sorted({1, *(math.prod(view.shape[a:]) for view in views for a in range(len(view.shape)))}, reverse=True)
    if any(outer % inner for outer, inner in pairwise(cuts)):
        return None
    return in_one_shape([view.reshape(tuple([outer // inner for outer, inner in pairwise(cuts)])) for view in views])


def _pull_piece(piece: Piece, size: int, view: View) -> list[Piece] | None:
    # The piece's own strides cut the value into a grid, in which the piece is a box.
    extents, places = piece.dst.shape, piece.dst.strides
    if places[-1:] != (1,):
        extents, places = (*extents, 1), (*places, 1)
    if any(outer % inner for outer, inner in pairwise(places)):
        return None
    grid = (-(-size // places[0]), *(outer // inner for outer, inner in pairwise(places)))
    corner = [piece.dst.offset // place % n for place, n in zip(places, grid, strict=True)]
    if any(c + e > n for c, e, n in zip(corner, extents, grid, strict=True)) or (walk := Walk.of(view, grid)) is None:
        return None

    # Along each axis of the grid, find which steps of the walk fall inside the box.
    order, choices = [], []
    for axis, (first, extent) in enumerate(zip(corner, extents, strict=True)):
        numbers = [n for n, leg in enumerate(walk.legs) if leg.axis == axis]
        numbers.sort(key=lambda n: -abs(walk.legs[n].step))
        boxes: list[tuple[Span, ...]] = []
        for box in spans_inside([walk.legs[n] for n in numbers], walk.start[axis] - first, extent):
            if box is None or len(boxes) == MAX_FRAGMENTS:
                return None
            boxes.append(box)
        order += numbers
        choices.append(boxes)
    if math.prod(map(len, choices)) > MAX_FRAGMENTS:
        return None

    relative = Walk(tuple(start - first for start, first in zip(walk.start, corner, strict=True)), walk.legs)
    walked = [relative.over((*v.strides, 0)[: len(grid)], v.offset) for v in piece.views[1:]]
    fragments = []
    for choice in product(*choices):
        views = [View.contiguous(walked[0].shape), *walked]
        for number, span in zip(order, sum(choice, ()), strict=True):
            if span[1] != walk.legs[number].size:
                views = [v.narrow(number, *span) for v in views]
        fragments.append(piece.with_views(coalesce(*views)))
    return fragments
