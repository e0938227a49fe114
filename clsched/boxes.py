"""Arithmetic on boxes. Unless a function says otherwise, their ranges have steps of 1."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from clsched.tensor import Shape
from clsched.view import Box, View, box_shape


def box_size(box: Box) -> int:
    return math.prod(map(len, box))


def overlap(box: Box, bounds: Box) -> Box | None:
    """The part of a box, which may have steps, that lies within the bounds."""
    part = tuple(
        span[max(0, -((span.start - bound.start) // span.step)) : max(0, -((span.start - bound.stop) // span.step))]
        for span, bound in zip(box, bounds, strict=True)
    )
    return part if all(part) else None


def hull(boxes: Iterable[Box]) -> Box:
    """The smallest box around some that are not empty. Those may have steps."""
    return tuple(range(min(s[0] for s in spans), max(s[-1] for s in spans) + 1) for spans in zip(*boxes, strict=True))


def covers(outer: Box, inner: Box) -> bool:
    """Both may have steps, and neither is empty."""
    return all(
        span[0] in around and span[-1] in around and (len(span) == 1 or span[1] in around)
        for around, span in zip(outer, inner, strict=True)
    )


def subtract(box: Box, hole: Box) -> Iterator[Box]:
    """At most two boxes for each axis, which together hold all of the box but the hole."""
    if (inside := overlap(box, hole)) is None:
        yield box
        return
    for axis, (span, cut) in enumerate(zip(box, inside, strict=True)):
        for rest in (range(span.start, cut.start), range(cut.stop, span.stop)):
            if rest:
                yield (*inside[:axis], rest, *box[axis + 1 :])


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


def run_shape_in(order: Sequence[int], shape: Shape, most: int) -> Shape:
    """The largest cell of up to `most` elements that is contiguous if the axes lie in that order, slowest first."""
    cell = run_shape(tuple(shape[axis] for axis in order), most)
    return tuple(cell[order.index(axis)] for axis in range(len(shape)))


def view_of(box: Box, holder: Box) -> View:
    """Where a box lies in a row-major buffer of another that covers it. Both may have steps."""
    strides = View.contiguous(box_shape(holder)).strides
    return View(
        box_shape(box),
        tuple(stride * (span.step // own.step) for stride, span, own in zip(strides, box, holder, strict=True)),
        sum(stride * own.index(span[0]) for stride, span, own in zip(strides, box, holder, strict=True)),
    )
