"""Values that exist only as a recipe, and how operators are pushed through them.

A value that has not been written anywhere is a list of pieces. Each says which elements of some buffer belong at which
positions of the value, and what is computed on the way. An operator's part is fused in two moves: one of the functions
here keeps what the part reads, and `place` sends it where the part writes. All give None where a piece cannot express
the result; the planner then writes the operand out, after which they always succeed.
"""

import math
from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from clsched.compute import Compute, Conversion, Counting, Reduction, Stencil
from clsched.tensor import Array, Shape
from clsched.view import Span, View, Walk, coalesce, spans_inside

_MAX_FRAGMENTS = 8  # That a view may cut one piece into. Past this, one more pass is the cheaper way.


class Piece(NamedTuple):
    """value[dst[i]] = compute(buffer[src[i] + table[lookup[i]]]). The strides of `dst` are positive and descend."""

    buffer: int
    dst: View
    src: View
    lookup: View
    table: Array | None = None
    compute: Compute | None = None
    terms: View | None = None
    """Which of a conversion's pairs of terms each element takes, if it has several."""
    first_pick: int = 0
    """The number of the pick that the table begins with, if that may differ from run to run."""

    @staticmethod
    def of(buffer: int, src: View, compute: Compute | None = None) -> "Piece":
        """A whole value that is one view of a buffer."""
        (src,) = coalesce(src)
        return Piece(buffer, View.contiguous(src.shape), src, View(src.shape, (0,) * len(src.shape)), None, compute)

    @property
    def views(self) -> tuple[View, ...]:
        """All have one shape, and whatever is done to the axes of one is done to all."""
        return (self.dst, self.src, self.lookup, self.terms) if self.terms else (self.dst, self.src, self.lookup)

    def with_views(self, views: Sequence[View]) -> "Piece":
        terms = views[3] if self.terms else None
        return Piece(self.buffer, views[0], views[1], views[2], self.table, self.compute, terms, self.first_pick)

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
    if len(pieces) == 1 and (flat := pieces[0]).table is None and not flat.terms and flat.src.strides == (1,):
        return [Piece.of(flat.buffer, View(view.shape, view.strides, flat.src.offset + view.offset), flat.compute)]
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


def pick(pieces: list[Piece], shape: Shape, axis: int, origins: Array, box: Shape) -> tuple[Piece, Array] | None:
    """Boxes of a value of this shape, stacked along a new axis at position `axis`. Each row of `origins` starts one.

    `origins` has columns only for the axes from `axis` on that it needs. The boxes start at 0 on the others.
    With the piece come the strides of those axes in its buffer.
    """
    if len(pieces) != 1 or (piece := pieces[0]).table is not None:
        return None
    src, terms = piece.src.reshape(shape), piece.terms and piece.terms.reshape(shape)
    if src is None or (piece.terms and terms is None):
        return None
    stacked, moved = (*box[:axis], len(origins), *box[axis:]), slice(axis, axis + origins.shape[1])

    def repeated(view: View) -> View:
        return View(stacked, (*view.strides[:axis], 0, *view.strides[axis:]), view.offset)

    if terms and any(terms.strides[a] and box[a] < shape[a] for a in range(len(shape))[moved]):
        return None
    lookup = View(stacked, tuple(int(a == axis) for a in range(len(stacked))))
    steps, dst = np.array(src.strides[moved], np.int64), View.contiguous(stacked)
    picked = Piece(piece.buffer, dst, repeated(src), lookup, origins @ steps, piece.compute, terms and repeated(terms))
    return picked.coalesced(), steps


def convert(pieces: list[Piece], conversion: Conversion, terms: View | None) -> list[Piece] | None:
    """`terms` says which pair of terms each element of the value takes."""
    converted = []
    for piece in pieces:
        earlier = piece.compute
        merged = earlier.then(conversion) if isinstance(earlier, Conversion) else None if earlier else conversion
        if merged is None:
            return None
        if terms:
            if (own := piece.dst.through(terms)) is None:
                return None
            piece = piece.split(own.shape)._replace(terms=own)
        converted.append(piece._replace(compute=merged))
    return converted


def reduce(pieces: list[Piece], view: View, reduced: int, compute: Reduction | Counting) -> list[Piece] | None:
    """The piece in which each element comes from one block: the last `reduced` axes of `view` of the value."""
    if len(pieces) != 1 or (piece := pieces[0]).table is not None:
        return None
    if piece.compute:
        fuses = isinstance(piece.compute, Conversion) and isinstance(compute, Reduction)
        if not fuses or (merged := compute.after(piece.compute)) is None:  # type: ignore[union-attr,arg-type]
            return None
        compute = merged
    if (src := view.through(piece.src)) is None:
        return None
    # `through` may split axes but never merges them, so the block is still some last axes.
    results, kept = math.prod(view.shape[: len(view.shape) - reduced]), 0
    while math.prod(src.shape[:kept]) < results:
        kept += 1
    compute = compute._replace(stencil=Stencil(src.shape[kept:], src.strides[kept:]))
    return [Piece.of(piece.buffer, View(src.shape[:kept], src.strides[:kept], src.offset), compute)]


def resize(pieces: list[Piece], old_bytes: int, new_bytes: int) -> list[Piece] | None:
    """The same bytes, counted in elements of another size."""
    resized = []
    for piece in pieces:
        if piece.compute:
            return None
        dst, src, lookup = piece.views
        table = None if piece.table is None else piece.table * old_bytes
        in_bytes = dst.in_bytes(old_bytes), src.in_bytes(old_bytes)
        dst, src, lookup = coalesce(*in_bytes, View((*lookup.shape, old_bytes), (*lookup.strides, 0), lookup.offset))
        if new_bytes > 1:
            if (dst.strides[-1:], src.strides[-1:], lookup.strides[-1:]) != ((1,), (1,), (0,)):
                return None
            steps = dst.shape[-1], dst.offset, src.offset, *dst.strides[:-1], *src.strides[:-1]
            if math.gcd(*steps) % new_bytes or (table is not None and (table % new_bytes).any()):
                return None
            shape = (*dst.shape[:-1], dst.shape[-1] // new_bytes)
            dst, src = (
                View(shape, (*(s // new_bytes for s in v.strides[:-1]), 1), v.offset // new_bytes) for v in (dst, src)
            )
            lookup = lookup._replace(shape=shape)
        table = None if table is None else table // new_bytes
        resized.append(piece._replace(dst=dst, src=src, lookup=lookup, table=table).coalesced())
    return resized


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
            if box is None or len(boxes) == _MAX_FRAGMENTS:
                return None
            boxes.append(box)
        order += numbers
        choices.append(boxes)
    if math.prod(map(len, choices)) > _MAX_FRAGMENTS:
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
