"""A box of a lowered value, as an expression that reads only the boxes of the inputs that it needs."""

import math
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from clsched import ops
from clsched.boxes import Box, box_shape, box_size, hull, overlap, slices, view_of, whole_box, within
from clsched.formula import Constant
from clsched.graph.expression import Expression, apply, flatten, replaced
from clsched.graph.primitives import Evaluate, Reduce, TakeSamples, joined, reshaped, viewed
from clsched.limits import KIB
from clsched.region import EVERYWHERE, Region
from clsched.sampling import LONGEST_AXIS, Sampling
from clsched.tensor import Array, Shape, TensorInfo, broadcast_shape
from clsched.view import Leg, View, Walk, coalesce

_Steps = Generator[tuple[Expression, Box], Expression, Expression]
"""It asks for boxes of operands, and gives its result. A graph may be too deep for recursion."""

_MOST_PARTS, _MOST_STRETCHES = 1 << 14, 64
_GAP_BYTES = 64 * KIB  # Reading across a smaller gap between two picks is quicker than reading each by itself.
GATHER_SPLITS = 8
"""How often the picks of a take or of patches are halved, in search of some that lie together."""


class Leaf(NamedTuple):
    """A box of an input or of a temporary."""

    holder: Hashable
    box: Box
    in_place: bool = False
    """Whether kernels read the holder where it lies. The box is then all of it, and a part of it is a view."""
    region: Region = EVERYWHERE
    """No kernel's result depends on the rest of the box."""

    def of(self, dtype: np.dtype) -> Expression:
        return Expression(TensorInfo(box_shape(self.box), dtype), source=self)


class TooScattered(Exception):
    """The box is made of too many parts."""


class Cropper:
    """Boxes that one cropper takes share the parts that they have in common."""

    def __init__(self, splits: int = GATHER_SPLITS) -> None:
        self._splits = splits
        self._known: dict[tuple[Expression, Box], Expression] = {}

    def crop(self, value: Expression, box: Box) -> Expression:
        stack, most = [((value, box), self._steps(value, box))], len(self._known) + _MOST_PARTS
        answer: Expression | None = None
        while stack:
            try:
                wanted = stack[-1][1].send(answer)  # type: ignore[arg-type]
            except StopIteration as end:
                answer = self._known[stack.pop()[0]] = end.value
                continue
            if (answer := self._known.get(wanted)) is None:
                stack.append((wanted, self._steps(*wanted)))
            if len(self._known) > most:
                raise TooScattered
        assert answer
        return answer

    def _steps(self, value: Expression, box: Box) -> _Steps:
        op, info, shape = value.op, value.info, box_shape(box)
        if 0 in shape:
            return Leaf(None, whole_box(shape)).of(info.dtype)
        if op is None:
            leaf: Leaf = value.source
            if leaf.in_place:
                return viewed(value, view_of(box, leaf.box), shape)
            return value if (part := within(leaf.box, box)) == leaf.box else leaf._replace(box=part).of(info.dtype)
        source = value.operands[0]
        match op:
            case ops.Restride():
                return (yield from _restrided(source, op.selection, box))
            case ops.Concatenate():
                return (yield from _concatenated(value.operands, op.axis % info.ndim, box))
            case ops.Pad():
                return (yield from _padded(source, op, box))
            case ops.Take() | ops.Patches() if source.info.ndim:
                return (yield from self._gathered(source, op, info.shape, box))
            case TakeSamples(sampling):
                return (yield from _sampled(value.operands, sampling.of_box(box[0], box[1:])))
            case Evaluate(given) if not op.is_uniform:
                parts = (np.asarray(each.array[slices(broadcast_box(box, each.shape))]) for each in given.constants)
                constants = tuple(map(Constant.of, parts))
                return (yield from _applied(Evaluate(given._replace(constants=constants)), value.operands, box))
            case Evaluate():
                return (yield from _applied(op, value.operands, box))
            case Reduce():
                space = broadcast_shape([operand.info.shape for operand in value.operands])
                wanted = tuple(range(n) if a in op.axes else box[a] for a, n in enumerate(space))
                return (yield from _applied(op, value.operands, wanted))
            case ops.Bincount():
                counts = yield from _applied(op, value.operands, (*box[:-1], *whole_box(source.info.shape[op.kept :])))
                return apply(ops.Index((..., *slices(box[-1:]))), [counts])
        wanted, around = _needed(op, source.info, info, hull([box]))
        return viewed(apply(op, [(yield source, wanted)]), view_of(box, around), shape)

    def _gathered(self, source: Expression, op: ops.Take | ops.Patches, shape: Shape, box: Box) -> _Steps:
        axis, origins, listed = picks_of(op, source.info)
        rows = np.arange(len(origins)).reshape(listed)[np.ix_(*box[axis : axis + len(listed)])].ravel()
        # A take is patches that are one position thick, and whole along the other axes.
        takes = isinstance(op, ops.Take)
        inner = (*box[:axis], range(1), *box[axis + len(listed) :]) if takes else box[1:]
        starts = np.zeros((len(rows), source.info.ndim), np.int64)
        starts[:, axis : axis + origins.shape[1]] = origins[rows]
        in_place = _is_in_place(source)

        def around(starts: Array) -> Box:
            spans = zip(starts.min(axis=0).tolist(), starts.max(axis=0).tolist(), inner, strict=True)
            return tuple(range(low + s.start, high + s[-1] + 1, s.step if low == high else 1) for low, high, s in spans)

        one = around(starts[:1])

        def some(starts: Array, splits: int) -> _Steps:
            bounds = around(starts)
            if in_place:  # With all of the source, the plan is the same whatever is picked.
                whole = whole_box(source.info.shape)
                bounds = (*bounds[:axis], whole[axis], *bounds[axis + 1 :]) if takes else whole
            part = yield source, bounds
            # For each pick. Parts that still have several each would differ from tile to tile, and need new plans.
            wasted = _read_bytes(part) // len(starts) - _GAP_BYTES * (1 if len(starts) <= 1 << splits else 16)
            if splits and len(starts) > 1 and wasted > 0 and wasted > 2 * _read_bytes((yield source, one)):
                if (np.diff(order := np.lexsort(starts.T[::-1])) < 0).any():  # Sorted, each half lies together.
                    return apply(ops.Take(np.argsort(order), axis), [(yield from some(starts[order], splits))])
                first, second = np.array_split(starts, 2)
                return joined([(yield from some(first, splits - 1)), (yield from some(second, splits - 1))], axis)
            local = starts + [span.start - bound.start for span, bound in zip(inner, bounds, strict=True)]
            if takes:
                return apply(ops.Take(local[:, axis], axis), [part])
            steps = [span.step // bound.step for span, bound in zip(inner, bounds, strict=True)]
            extents = [(len(span) - 1) * step + 1 for span, step in zip(inner, steps, strict=True)]
            patches = apply(ops.Patches(local, extents), [part])
            return apply(ops.Index((slice(None), *(slice(None, None, step) for step in steps))), [patches])

        return reshaped((yield from some(starts, self._splits)), box_shape(box))


def picks_of(op: ops.Take | ops.Patches, source: TensorInfo) -> tuple[int, Array, Shape]:
    """The first of the result's axes that list the picks, where each pick starts, and the shape of that list."""
    if isinstance(op, ops.Patches):
        return 0, op.origins, (op.count,)
    axis = op.axis % source.ndim
    return axis, (op.indices % source.shape[axis])[:, None], op.shape


def broadcast_box(box: Box, shape: Shape) -> Box:
    """The box of an operand of that shape that a box of a broadcast result reads."""
    return tuple([range(1) if n == 1 else span for span, n in zip(box[len(box) - len(shape) :], shape, strict=True)])


def _applied(op: ops.Operator, operands: Sequence[Expression], box: Box) -> _Steps:
    parts = []
    for operand in operands:
        parts.append((yield operand, broadcast_box(box, operand.info.shape)))
    return apply(op, parts)


def _sampled(sources: Sequence[Expression], sampling: Sampling) -> _Steps:
    """Each result reads the box around its samples. Those of one source share a box, if that is no larger."""
    starts, stops = sampling.bounds(np.array([source.info.shape for source in sources])[sampling.which])
    sizes, which, parts = (stops - starts).clip(0).prod(axis=1, dtype=float), sampling.which.copy(), list[Expression]()
    for number in dict.fromkeys(sampling.which.tolist()):
        source, rows = sources[number], np.flatnonzero(sampling.which == number)
        if _is_in_place(source) and max(source.info.shape) <= LONGEST_AXIS:
            starts[rows], stops[rows], sizes[rows] = 0, source.info.shape, math.inf
        reading = rows[sizes[rows] > 0] if sizes[rows].any() else rows[:1]
        if (stops[reading].max(axis=0) - starts[reading].min(axis=0)).prod(dtype=float) <= sizes[rows].sum():
            starts[rows], stops[rows], groups = starts[reading].min(axis=0), stops[reading].max(axis=0), rows[None]
        else:
            groups = rows[:, None]
        for group in groups:
            box = tuple(map(range, starts[group[0]].tolist(), stops[group[0]].tolist()))
            which[group] = len(parts)
            part, matrix = (yield source, box), sampling.rounded[group[0]].copy()
            matrix[:, -1] -= starts[group[0]]
            # Positions beyond an edge move onto it, and so out of the region.
            stays = sampling.fill is not None or all(
                0 < box[a].start < box[a].stop < source.info.shape[a] for a in sampling.axes
            )
            parts.append(_near(part, matrix, sampling) if len(group) == 1 and stays else part)
    return apply(TakeSamples(sampling.within(starts, which)), parts)


def _near(part: Expression, matrix: Array, sampling: Sampling) -> Expression:
    """The same value where one of the sampling's matrices reads it, from leaves that say where that is."""
    stand_ins, reached = {}, {part}
    for step in reversed(flatten([part]).steps):
        if step in reached and isinstance(step.op, Evaluate):
            reached.update(each for each in step.operands if each.info.shape == part.info.shape)
    for value in reached:
        if not isinstance(value.op, Evaluate) and (near := _near_view(value, matrix, sampling)):
            stand_ins[value] = near
    # Only along this way is an element needed just at its own position. Any other use keeps the leaf as it was.
    for step in flatten([part]).steps:
        if step in reached and isinstance(step.op, Evaluate):
            stand_ins[step] = apply(step.op, [stand_ins.get(each, each) for each in step.operands])
    return stand_ins.get(part, part)


def _near_view(value: Expression, matrix: Array, sampling: Sampling) -> Expression | None:
    base, view = value, View.contiguous(value.info.shape)
    if isinstance(value.op, ops.Restride):
        base, view = value.operands[0], value.op.selection.view
    if base.op or base.source.in_place or not value.info.size or not (own := view.reshape(value.info.shape)):
        return None
    leaf, walk, long = base.source, Walk.of(own, base.info.shape), [a for a, n in enumerate(own.shape) if n > 1]
    if not walk or not len({leg.axis for leg in walk.legs if leg.step}) == len(walk.legs) == len(long):
        return None
    in_holder, steps = np.zeros((base.info.ndim, matrix.shape[1])), dict[int, int]()
    in_holder[:, -1] = [span[at] for span, at in zip(leaf.box, walk.start, strict=True)]
    for axis, leg in zip(long, walk.legs, strict=True):
        in_holder[leg.axis] += (step := leg.step * leaf.box[leg.axis].step) * matrix[axis]
        steps |= {leg.axis: abs(step)} if axis in sampling.axes else {}
    near = leaf._replace(region=Region.around(in_holder, sampling.shape, steps)).of(base.info.dtype)
    return replaced([value], {base: near})[0]


def _is_in_place(value: Expression) -> bool:
    base = value.operands[0] if isinstance(value.op, ops.Restride) else value
    return base.op is None and base.source.in_place


def _read_bytes(value: Expression) -> int:
    return sum(leaf.info.nbytes for leaf in flatten([value]).leaves if not leaf.source.in_place)


def _needed(op: ops.Operator, source: TensorInfo, result: TensorInfo, box: Box) -> tuple[Box, Box]:
    """The box of the source that an operator needs for a box with no steps, and the box that it makes of that."""
    if isinstance(op, ops.Downsample):
        spans = zip(box, op.factors, source.shape, strict=True)
        return tuple(range(span.start * factor, min(span.stop * factor, size)) for span, factor, size in spans), box
    if not isinstance(op, ops.ViewAs):
        return whole_box(source.shape), whole_box(result.shape)
    if (old := source.dtype.itemsize) == (new := result.dtype.itemsize):
        return box, box
    word = max(old, new)
    start, stop = box[-1].start * new // word * word, -(-box[-1].stop * new // word) * word
    return (*box[:-1], range(start // old, stop // old)), (*box[:-1], range(start // new, stop // new))


def _restrided(source: Expression, selection: ops.Selection, box: Box) -> _Steps:
    wanted = view_of(box, whole_box(selection.shape))
    if picked := wanted.through(selection.view):
        return (yield from _picked(source, picked, box_shape(box)))
    (view,) = coalesce(selection.view)

    def part(inner: Box) -> _Steps:
        offset = view.offset + sum(span.start * stride for span, stride in zip(inner, view.strides, strict=True))
        strides = tuple(span.step * stride for span, stride in zip(inner, view.strides, strict=True))
        return _picked(source, View(box_shape(inner), strides, offset), box_shape(inner))

    return reshaped((yield from _from_grid(view.shape, wanted, part)), box_shape(box))


def _picked(source: Expression, view: View, shape: Shape) -> _Steps:
    def part(box: Box) -> _Steps:
        return (yield source, box)

    if source.op is None and source.source.in_place:
        return viewed(source, view, shape)
    if not source.info.ndim:
        return viewed((yield source, ()), view, shape)
    return reshaped((yield from _from_grid(source.info.shape, view, part)), shape)


def _from_grid(grid: Shape, view: View, part: Callable[[Box], _Steps]) -> _Steps:
    """A view of a row-major grid, of which `part` gives any box.

    Where the view cuts across the last axes, those count as one, and a stretch of that is made of several boxes.
    """
    walks = ((k, Walk.of(view, (*grid[:k], math.prod(grid[k:])))) for k in reversed(range(len(grid))))
    outer, walk = next((k, walk) for k, walk in walks if walk)
    box = []
    for axis, first in enumerate(walk.start):
        reaches = [(leg.size - 1) * leg.step for leg in walk.legs if leg.axis == axis]
        low, high = (first + sum(bound(reach, 0) for reach in reaches) for bound in (min, max))
        step = math.gcd(*(leg.step for leg in walk.legs if leg.axis == axis)) or 1
        box.append(range(low, high + 1, 1 if axis == outer < len(grid) - 1 else step))
    if outer == len(grid) - 1:
        whole = yield from part(tuple(box))
    else:
        axis = max(range(len(view.shape)), key=lambda a: abs(view.strides[a]) * (view.shape[a] > 1))
        rows = [view.narrow(axis, at, 1) for at in range(min(view.shape[axis], _MOST_STRETCHES + 1))]
        gap = abs(view.strides[axis]) - len(rows[0].extent())
        if 1 < len(rows) <= _MOST_STRETCHES and gap > _GAP_BYTES and box_size(tuple(box)) > 2 * view.size:
            parts = []
            for row in rows:
                parts.append((yield from _from_grid(grid, row, part)))
            return joined(parts, axis)
        parts, sizes = [], box_shape(tuple(box[:-1]))
        for inner in _stretch_boxes(grid[outer:], box[-1].start, box[-1].stop):
            parts.append(reshaped((yield from part((*box[:-1], *inner))), [*sizes, box_size(inner)]))
        whole = joined(parts, outer)
    start = tuple(span.index(position) for span, position in zip(box, walk.start, strict=True))
    legs = tuple(Leg(leg.size, leg.axis, leg.step // box[leg.axis].step) for leg in walk.legs)
    return viewed(whole, Walk(start, legs).over(View.contiguous(box_shape(tuple(box))).strides, 0), view.shape)


def _stretch_boxes(grid: Shape, start: int, stop: int) -> Iterator[Box]:
    """At most two for each axis, in order."""
    strides = View.contiguous(grid).strides
    while start < stop:
        axis = next(a for a, stride in enumerate(strides) if start % stride == 0 and start + stride <= stop)
        corner = [start // stride % size for stride, size in zip(strides, grid, strict=True)]
        count = min(grid[axis] - corner[axis], (stop - start) // strides[axis])
        before = (range(position, position + 1) for position in corner[:axis])
        yield *before, range(corner[axis], corner[axis] + count), *whole_box(grid[axis + 1 :])
        start += count * strides[axis]


def _concatenated(operands: tuple[Expression, ...], axis: int, box: Box) -> _Steps:
    parts, start = [], 0
    for operand in operands:
        if span := _shifted(box[axis], start, operand.info.shape[axis]):
            parts.append((yield operand, (*box[:axis], span, *box[axis + 1 :])))
        start += operand.info.shape[axis]
    return joined(parts, axis)


def _padded(source: Expression, op: ops.Pad, box: Box) -> _Steps:
    inner, widths, sides = [], [], op.sides(source.info)
    for span, size, ((before, _), _) in zip(box, source.info.shape, sides, strict=True):
        inner.append(_shifted(span, before, size))
        widths.append((ahead := len(_shifted(span, 0, before)), len(span) - ahead - len(inner[-1])))
    part = yield source, tuple(inner)
    return apply(ops.Pad(widths, [bits for _, bits in sides]), [part]) if np.any(widths) else part


def _shifted(span: range, start: int, size: int) -> range:
    """The part of the span that lies in so many positions from the start, counted from there."""
    (inside,) = overlap((span,), (range(start, start + size),)) or (range(start, start),)
    return range(inside.start - start, inside.stop - start, inside.step)
