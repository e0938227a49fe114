"""A pass goes over one space, tile by tile: a value on its way to a target, or the operand of a reduction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clsched import ops
from clsched.boxes import Box, whole_box, within
from clsched.compute import FLOAT32, FLOAT64, Reduction, is_integer
from clsched.graph.cropping import GATHER_SPLITS, Cropper, Leaf, picks_of
from clsched.graph.expression import Expression, apply, flatten
from clsched.graph.grain import Cut
from clsched.graph.lowering import Reduce, joined, reshaped
from clsched.tensor import DTYPES, DType, Shape, TensorInfo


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


def copying(value: Expression, target: Destination, place: Box | None = None) -> Pass:
    """By default the value is all of the target."""
    place = place or whole_box(value.info.shape)
    return Pass(value, target, lambda box: [Portion(Cropper().crop(value, box), target, within(place, box))])


def computed_once(value: Expression) -> tuple[Pass, Expression]:
    """A pass that computes the value once, and what stands for it afterwards."""
    return copying(value, temporary := Temporary(value.info)), temporary.value


def computed_early(value: Expression, *, float64: bool) -> tuple[Pass, Expression] | None:
    """Likewise for a value that is far smaller than what it reads, and so is best made in the order of its operand."""
    match value.op:
        case Reduce() | ops.Histogram() if value.operands[0].info.size:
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
    op, (source,), shape = value.op, value.operands, value.info.shape
    assert op
    last = op.reduction if isinstance(op, Reduce) else Reduction("sum", value.info.dtype, value.info.dtype)
    reduced = op.axes if isinstance(op, Reduce) else range(source.info.ndim)
    members = source.info.size // value.info.size
    if (dtype := _partial_dtype(last, members)) is None:
        return None
    # A float32 sum would lose a rounding with each tile.
    total = FLOAT64 if float64 and last.method in ("sum", "mean") and not is_integer(dtype) else dtype
    each = last._replace(method="sum" if last.method == "mean" else last.method, result=dtype, members=0)
    sums = Temporary(TensorInfo((1, *shape), total))

    def tile(box: Box) -> list[Portion]:
        part, cropper = Cropper().crop(source, box), Cropper()
        partial = apply(Reduce(reduced, each) if isinstance(op, Reduce) else op, [part])
        partial = _cast(reshaped(partial, (1, *partial.info.shape)), total)
        kept = [range(1) if a in reduced else span for a, span in enumerate(box)]
        place = range(1), *(kept if isinstance(op, Reduce) else whole_box(shape))
        if any(box[axis].start for axis in reduced):
            both = joined([cropper.crop(sums.value, place), partial])
            partial = apply(Reduce([0], each._replace(source=total, result=total)), [both])
        return [Portion(partial, sums, place)]

    result = sums.value
    if last.method == "mean":
        mean = last._replace(source=total, result=last.result if is_integer(total) else total)
        result = apply(Reduce([0], mean._replace(members=last.members or members)), [result])
    return Pass(source, sums, tile, accumulates=True), reshaped(_cast(result, last.result), shape)


def _cast(value: Expression, dtype: DType) -> Expression:
    return value if value.info.dtype == dtype else apply(ops.AsType(dtype), [value])


def _partial_dtype(reduction: Reduction, members: int) -> DType | None:
    """It is None for an exact mean whose sum may not fit 64 bits."""
    source = reduction.source
    if reduction.method in ("min", "max"):
        return source
    if not is_integer(source):
        return FLOAT64 if source == FLOAT64 else FLOAT32
    wraps = reduction.method == "sum" and is_integer(reduction.result)
    if wraps or 8 * source.itemsize + members.bit_length() <= 63:
        return DTYPES["int64" if source.kind == "i" else "uint64"]
    return None if is_integer(reduction.result) else reduction.result
