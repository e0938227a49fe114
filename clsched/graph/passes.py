"""A pass goes over one space, tile by tile: a value on its way to a target, or the operand of a reduction."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clsched import ops
from clsched.boxes import Box, box_shape, whole_box, within
from clsched.graph.cropping import GATHER_SPLITS, Cropper, Leaf, broadcast_box, picks_of
from clsched.graph.expression import Expression, apply, flatten
from clsched.graph.grain import Cut
from clsched.graph.partials import partials_of
from clsched.graph.primitives import Reduce, joined, reshaped
from clsched.reduction import Reduction
from clsched.tensor import Shape, TensorInfo


@dataclass(eq=False)
class Temporary:
    """Device memory that some tiles write, and later ones read in place."""

    info: TensorInfo

    def __post_init__(self) -> None:
        self.value = Leaf(self, whole_box(self.info.shape), in_place=True).of(self.info.dtype)


Destination = int | Temporary
"""A number stands for that sink."""


class Portion(NamedTuple):
    """A value, and the box of a target that it goes to."""

    value: Expression
    target: Destination
    place: Box


class Pass(NamedTuple):
    operand: Expression
    """The value whose positions make up the space."""
    target: Destination | None
    """It is None for several passes together."""
    tile: Callable[[Box], list[Portion]]
    """Gives what a box of the space yields."""
    accumulates: bool = False
    """Whether a tile builds on those before it. Their shape then decides how a sum is rounded."""
    cuts: Sequence[Cut] = ()

    @property
    def space(self) -> Shape:
        return self.operand.info.shape

    @property
    def nbytes(self) -> int:
        """A measure of its work."""
        return self.operand.info.nbytes

    @property
    def resamples(self) -> bool:
        """Its tiles may then read nothing or a great deal, so none is typical."""
        return any(step.op and step.op.resamples for step in flatten([self.operand]).steps)


def copying(value: Expression, target: Destination, place: Box | None = None) -> Pass:
    """By default the value is all of the target."""
    place = place or whole_box(value.info.shape)
    return Pass(value, target, lambda box: [Portion(Cropper().crop(value, box), target, within(place, box))])


def with_levels(over: Pass, levels: Mapping[int, ops.Downsample]) -> Pass:
    """A copying pass whose tiles also give those sinks the blocks that begin in them, of some downsamplings."""

    def tile(box: Box) -> list[Portion]:
        cropper, value = Cropper(), over.operand
        assert over.target is not None
        portions = [Portion(cropper.crop(value, box), over.target, box)]
        for sink, op in levels.items():
            blocks = tuple(range(-(-s.start // f), -(-s.stop // f)) for s, f in zip(box, op.factors, strict=True))
            sides = zip(blocks, op.factors, over.space, strict=True)
            if all(blocks):
                part = cropper.crop(value, tuple(range(s.start * f, min(s.stop * f, n)) for s, f, n in sides))
                portions.append(Portion(apply(op, [part]), sink, blocks))
        return portions

    return over._replace(tile=tile) if levels else over


def computed_once(value: Expression) -> tuple[Pass, Expression]:
    """A pass that computes the value once, and what stands for it afterwards."""
    return copying(value, temporary := Temporary(value.info)), temporary.value


def computed_early(value: Expression, *, float64: bool) -> tuple[Pass, Expression] | None:
    """Likewise for a value that is far smaller than what it reads, and so is best made in the order of its operand."""
    match value.op:
        case Reduce(reduction=Reduction(method="select")):
            return computed_once(value) if value.info.size > 1 else None
        case Reduce() | ops.Histogram() | ops.Bincount() if value.info.size and value.operands[0].info.size:
            return _accumulated(value, float64=float64)
        case ops.Take() | ops.Patches() if value.info.size and value.operands[0].info.ndim:
            return _sorted(value, value.op)
    return None


def _sorted(value: Expression, op: ops.Take | ops.Patches) -> tuple[Pass, Expression] | None:
    """Many picks in no order would each make their tile read from all over the source."""
    (source,) = value.operands
    axis, origins, listed = picks_of(op, source.info)
    order = np.lexsort(origins.T[::-1])
    in_place = all(leaf.source.in_place for leaf in flatten([source]).leaves)
    if in_place or len(order) <= 1 << GATHER_SPLITS or (np.diff(order) > 0).all():
        return None
    picks = ops.Take(origins[order, 0], axis) if isinstance(op, ops.Take) else ops.Patches(origins[order], op.shape)
    gathering, gathered = computed_once(apply(picks, [source]))
    return gathering, apply(ops.Take(np.argsort(order).reshape(listed), axis), [gathered])


def _accumulated(value: Expression, *, float64: bool) -> tuple[Pass, Expression] | None:
    """Each tile of the operand gives a partial result, which is combined with those of the tiles before it."""
    if (partials := partials_of(value, float64=float64)) is None:
        return None
    shape, count = value.info.shape, partials.count
    totals = Temporary(TensorInfo((count, *shape), partials.dtype))

    def each_of(box: Box) -> list[Expression]:
        return [reshaped(Cropper().crop(totals.value, (range(n, n + 1), *box)), box_shape(box)) for n in range(count)]

    def tile(box: Box) -> list[Portion]:
        cropper = Cropper()
        new = partials.of(box, *[cropper.crop(each, broadcast_box(box, each.info.shape)) for each in value.operands])
        kept = [range(1) if axis in partials.axes else span for axis, span in enumerate(box)]
        place = tuple(kept) if isinstance(value.op, Reduce) else (*box[: len(shape) - 1], range(shape[-1]))
        if any(box[axis].start for axis in partials.axes):
            new = partials.merged(each_of(place), new)
        return [
            Portion(joined([reshaped(each, (1, *each.info.shape)) for each in new]), totals, (range(count), *place))
        ]

    return Pass(value.operands[0], totals, tile, accumulates=True), partials.result(*each_of(whole_box(shape)))
