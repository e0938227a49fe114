"""Arithmetic on boxes. Unless a function says otherwise, their ranges have steps of 1."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from types import EllipsisType

from clsched.tensor import Array, Shape
from clsched.view import View, coalesce

Box = tuple[range, ...]
"""Some positions along each axis of a tensor, in rising order."""
BOX_NUMBERS = 1 << 31
"""From this number on, a stream is a box of a job's input or output."""


def whole_box(shape: Shape) -> Box:
    return tuple(map(range, shape))


def box_shape(box: Box) -> Shape:
    return tuple(map(len, box))


def box_size(box: Box) -> int:
    return math.prod(map(len, box))


def overlap(box: Box, bounds: Box) -> Box | None:
    """The part of a box, which may have steps, that lies within the bounds."""
    part = tuple(
        span[max(0, -((span.start - bound.start) // span.step)) : max(0, -((span.start - bound.stop) // span.step))]
        for span, bound in zip(box, bounds, strict=True)
    )
    return part if all(part) else None


def common(box: Box, other: Box) -> Box | None:
    """Like `overlap`, but both may have steps."""
    if not all(other) or (inside := overlap(box, hull([other]))) is None:
        return None
    spans = []
    for span, own in zip(inside, other, strict=True):
        if (first := first_multiple(span.start - own.start, span.step, own.step)) is None:
            return None
        spans.append(span[first :: own.step // math.gcd(span.step, own.step)])
    return tuple(spans) if all(spans) else None


def first_multiple(start: int, step: int, unit: int) -> int | None:
    """The least count of steps from the start that ends on a multiple of the unit, if any does."""
    factor = math.gcd(step, unit)
    return None if start % factor else -start // factor * pow(step // factor, -1, unit // factor) % (unit // factor)


def within(box: Box, part: Box) -> Box:
    """The positions of a box that a part picks, which counts from the box's corner."""
    return tuple(own[span.start : span.stop : span.step] for own, span in zip(box, part, strict=True))


def index_of(box: Box, holder: Box) -> tuple[slice | EllipsisType, ...]:
    """Where a box lies in an array of another that covers it. Both may have steps. Indexing with it gives a view."""
    spans = zip(box, holder, strict=True)
    return *(slice(own.index(s[0]), own.index(s[-1]) + 1, max(s.step // own.step, 1)) for s, own in spans), ...


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop, span.step) for span in box)


def part_at(array: Array, box: Box) -> Array:
    """A view, even of an array of rank 0."""
    return array[slices(box)] if box else array[...]


def hull(boxes: Iterable[Box]) -> Box:
    """The smallest box around some that are not empty. Those may have steps."""
    return tuple(range(min(s[0] for s in spans), max(s[-1] for s in spans) + 1) for spans in zip(*boxes, strict=True))


def covers(outer: Box, inner: Box) -> bool:
    """Both may have steps, and neither is empty."""
    return all(
        span[0] in around and span[-1] in around and (len(span) == 1 or span[1] in around)
        for around, span in zip(outer, inner, strict=True)
    )


def cells(space: Box, shape: Shape, wanted: Box) -> Iterator[Box]:
    """Cuts a space into cells of one shape, ragged at the far edges, and gives those that `wanted` touches.

    `wanted` may have steps. The cells come in row-major order.
    """
    if (inside := overlap(wanted, space)) is None:
        return iter(())
    rows = []
    for whole, size, span in zip(space, shape, inside, strict=True):
        starts = (at - (at - whole.start) % size for at in _one_in_each_cell(whole, size, span))
        rows.append([range(start, min(start + size, whole.stop)) for start in starts])
    return itertools.product(*rows)


def cell_count(space: Box, shape: Shape, wanted: Box) -> int:
    """How many `cells` would give."""
    inside = overlap(wanted, space)
    return 0 if inside is None else box_size(tuple(map(_one_in_each_cell, space, shape, inside)))


def _one_in_each_cell(whole: range, size: int, span: range) -> range:
    return span if span.step >= size else range(span[0] - (span[0] - whole.start) % size, span[-1] + 1, size)


def cells_of(span: range, size: int) -> Iterator[tuple[int, slice]]:
    """Each cell of that size which the span touches, and which of the span's items lie in it."""
    start = 0
    while start < len(span):
        cell = span[start] // size
        stop = min(len(span), -(-((cell + 1) * size - span.start) // span.step))
        yield cell, slice(start, stop)
        start = stop


def pieces(box: Box, chunk: Shape, most: int, order: Sequence[int]) -> Iterator[Box]:
    """Cuts a box, which may have steps, into pieces that touch up to `most` chunks. `order` has the slowest first."""
    if not all(box):
        return
    cuts = {}
    for axis in reversed(order):
        span, size = box[axis], chunk[axis]
        touched = min(len(span), span[-1] // size - span[0] // size + 1)
        cuts[axis] = span.stop if touched <= most else max(most, 1) * max(size, span.step // size * size)
        most //= touched

    def walk(piece: Box, axes: Sequence[int]) -> Iterator[Box]:
        if not axes:
            yield piece
        for axis in axes[:1]:
            for _, place in cells_of(box[axis], cuts[axis]):
                yield from walk((*piece[:axis], box[axis][place], *piece[axis + 1 :]), axes[1:])

    yield from walk(box, order)


def run_shape(shape: Shape, most: int, unit: Shape = ()) -> Shape:
    """The largest cell of up to `most` elements that is whole along as many of the last axes as possible.

    With no unit, such cells are contiguous in a row-major tensor. Otherwise a cell is one or more whole units.
    """
    unit = tuple(max(min(size, step), 1) for size, step in zip(shape, unit or (1,) * len(shape), strict=True))
    cell, room = list(unit), most // math.prod(unit)
    for axis in reversed(range(len(shape))):
        units = max(-(-shape[axis] // unit[axis]), 1)
        cell[axis] = max(min(shape[axis], unit[axis] * max(room, 1)), 1)
        room //= units
    return tuple(cell)


def run_shape_in(order: Sequence[int], shape: Shape, most: int, unit: Shape = ()) -> Shape:
    """The largest cell of up to `most` elements that is contiguous if the axes lie in that order, slowest first."""
    cell = run_shape(tuple(shape[axis] for axis in order), most, unit and tuple(unit[axis] for axis in order))
    return tuple(cell[order.index(axis)] for axis in range(len(shape)))


def view_of(box: Box, holder: Box) -> View:
    """Where a box lies in a row-major buffer of another that covers it. Both may have steps."""
    strides = View.contiguous(box_shape(holder)).strides
    return View(
        box_shape(box),
        tuple(stride * (span.step // own.step) for stride, span, own in zip(strides, box, holder, strict=True)),
        sum(stride * own.index(span[0]) for stride, span, own in zip(strides, box, holder, strict=True)),
    )


def runs(box: Box, shape: Shape) -> tuple[int, Iterator[int]]:
    """The length of the contiguous runs of a box of a row-major tensor, and where each starts, in order."""
    if not all(box):
        return 0, iter(())
    (view,) = coalesce(view_of(box, whole_box(shape)))
    inner = view.strides[-1:] == (1,)
    axes = list(zip(view.shape, view.strides, strict=True))[: len(view.shape) - inner]
    steps = itertools.product(*(range(0, size * stride, stride) for size, stride in axes))
    return view.shape[-1] if inner else 1, (view.offset + sum(each) for each in steps)


def run_from(box: Box, start: int, most: int) -> Box:
    """The largest part of up to `most` elements that is contiguous in the box, and begins so many elements into it."""
    spans, size, grows = [], 1, True
    for span in reversed(box):
        start, at = divmod(start, len(span))
        spans.append(part := span[at : at + (most // size if grows else 1)])
        size, grows = size * len(part), grows and len(part) == len(span)
    return tuple(reversed(spans))


def run_count(box: Box, shape: Shape) -> int:
    partial = max((axis for axis, span in enumerate(box) if len(span) < shape[axis]), default=0)
    return box_size(box[: partial + (bool(box) and box[partial].step > 1)])
