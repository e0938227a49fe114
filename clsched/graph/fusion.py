"""Values that exist only as a recipe, and how views are pushed through them.

A value that has not been written anywhere is a list of pieces. Each says which elements of some buffer belong at which
positions of the value. An operator's part is fused in two moves: `pull` keeps what the part reads, and `place` sends
it where the part writes. Both give None where strides cannot express the result; the planner then writes the operand
out, after which they always succeed.
"""

from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

from clsched.tensor import Array
from clsched.view import Leg, View, Walk, coalesce

_MAX_FRAGMENTS = 8  # that a view may cut one piece into; past this, one more pass is the cheaper way

_Span = tuple[int, int]  # (first, count) along one leg of a walk


class Piece(NamedTuple):
    """value[dst[i]] = buffer[src[i] + table[lookup[i]]]. The strides of `dst` are positive and descend."""

    buffer: int
    dst: View
    src: View
    lookup: View
    table: Array | None = None

    @staticmethod
    def of(buffer: int, src: View) -> "Piece":
        """A whole value that is one view of a buffer."""
        (src,) = coalesce(src)
        return Piece(buffer, View.contiguous(src.shape), src, View(src.shape, (0,) * len(src.shape)))

    def coalesced(self) -> "Piece":
        dst, src, lookup = coalesce(self.dst, self.src, self.lookup)
        return Piece(self.buffer, dst, src, lookup, self.table)


def pull(pieces: list[Piece], size: int, view: View) -> list[Piece] | None:
    """The pieces of what `view` reads from a value of `size` elements."""
    (view,) = coalesce(view)
    if view.strides == (1,) and view.size == size:
        return pieces
    if len(pieces) == 1 and (flat := pieces[0]).table is None and flat.src.strides == (1,):  # a value as it lies
        return [Piece.of(flat.buffer, View(view.shape, view.strides, flat.src.offset + view.offset))]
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
        src, lookup = piece.src.reshape(dst.shape), piece.lookup.reshape(dst.shape)
        assert src and lookup, "splitting axes is always a view"
        placed.append(Piece(piece.buffer, dst, src, lookup, piece.table))
    return placed


def pick(pieces: list[Piece], shape: tuple[int, ...], axis: int, positions: Array) -> list[Piece] | None:
    """The given positions along one axis of a value of this shape."""
    if len(pieces) != 1 or pieces[0].table is not None or (src := pieces[0].src.reshape(shape)) is None:
        return None
    shape = (*shape[:axis], len(positions), *shape[axis + 1 :])
    along = tuple(int(a == axis) for a in range(len(shape)))
    rest = View(shape, tuple(0 if a == axis else stride for a, stride in enumerate(src.strides)), src.offset)
    table = positions * src.strides[axis]
    return [Piece(pieces[0].buffer, View.contiguous(shape), rest, View(shape, along), table).coalesced()]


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
    order, choices, count = [], [], 1
    for axis, (first, extent) in enumerate(zip(corner, extents, strict=True)):
        numbers = [n for n, leg in enumerate(walk.legs) if leg.axis == axis]
        numbers.sort(key=lambda n: -abs(walk.legs[n].step))
        boxes: list[tuple[_Span, ...]] = []
        for box in _inside([walk.legs[n] for n in numbers], walk.start[axis] - first, extent):
            if box is None or len(boxes) == _MAX_FRAGMENTS:
                return None
            boxes.append(box)
        order += numbers
        choices.append(boxes)
        count *= len(boxes)
    if count > _MAX_FRAGMENTS:
        return None

    relative = Walk(tuple(start - first for start, first in zip(walk.start, corner, strict=True)), walk.legs)
    src, lookup = (relative.over((*v.strides, 0)[: len(grid)], v.offset) for v in (piece.src, piece.lookup))
    fragments = []
    for choice in product(*choices):
        views = [View.contiguous(src.shape), src, lookup]
        for number, span in zip(order, sum(choice, ()), strict=True):
            if span[1] != walk.legs[number].size:
                views = [v.narrow(number, *span) for v in views]
        fragments.append(Piece(piece.buffer, views[0], views[1], views[2], piece.table).coalesced())
    return fragments


def _inside(legs: list[Leg], start: int, extent: int) -> Iterator[tuple[_Span, ...] | None]:
    """Boxes of steps for which 0 <= start + sum(i * leg.step) < extent. Legs come longest step first.

    Yields None on finding that the legs overlap each other, as in a sliding window.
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
    partly = [step for step in sorted({*touching[:1], *touching[-1:]}) if step not in whole]
    if len(whole) + len(partly) < len(touching):
        yield None
    for step in partly:
        for box in _inside(legs[1:], start + step * legs[0].step, extent):
            yield None if box is None else ((step, 1), *box)


def _steps(leg: Leg, low: int, high: int) -> range:
    """The i along a leg for which low <= i * leg.step <= high."""
    if leg.step < 0:
        low, high = -high, -low
    return range(max(0, -(-low // abs(leg.step))), min(leg.size, high // abs(leg.step) + 1))
