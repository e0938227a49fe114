"""Operations that stand for several nodes, shared by both front ends."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from clsched.errors import InvalidArgument
from clsched.graph.expression import Expression, apply
from clsched.ops import Concatenate, ExpandDims, Index, Operator, Restride, Selection, ViewAs
from clsched.tensor import Quantization, integer, integers, normal_axis


def stack(operands: Sequence[Expression], axis: int, name: str = "") -> Expression:
    for number, operand in enumerate(operands):
        if (shape := operand.info.shape) != (first := operands[0].info.shape):
            raise InvalidArgument(f"stack: tensor {number} has shape {shape} but tensor 0 has {first}")
    axis = normal_axis(axis, operands[0].info.ndim + 1) if operands else 0
    expanded = [apply(ExpandDims((axis,)), [operand]) for operand in operands]
    if len({operand.info.quantization for operand in operands}) > 1:
        expanded = [_quantized_along(operand, axis) for operand in expanded]
    return apply(Concatenate(axis), expanded, name)


def _quantized_along(operand: Expression, axis: int) -> Expression:
    """Per-tensor values restated for an axis of size 1, so that differing ones can be joined along it."""
    if (old := operand.info.quantization) is None or old.axis is not None:
        return operand
    quantization = Quantization(np.ravel(old.scale), old.zero_point, axis)
    return apply(Restride(Selection.whole(operand.info).quantized(quantization)), [operand])


def resampled(make: Callable[[Any], Operator], operands: Sequence[Expression], fill: Any) -> Expression:
    """`make` gives the operator for a fill. Complex values are resampled as their two parts."""
    if not operands or (dtype := operands[0].info.dtype).kind != "c" or not (op := make(np.real(fill))).resamples:
        return apply(make(fill), operands)
    if getattr(op, "dtype", None) is not None:
        raise InvalidArgument(f"{op.name}: {dtype} stays as it is; leave out dtype", "BAD_DTYPE")
    real = ViewAs(f"f{dtype.itemsize // 2}")
    pairs = [apply(real, [apply(ExpandDims((-1,)), [operand])]) for operand in operands]
    parts = [
        apply(own, [_along(pair, pair.info.ndim - 1, number) for pair in pairs])
        for number, own in enumerate((op, make(np.imag(fill))))
    ]
    return _along(apply(ViewAs(dtype), [stack(parts, -1)]), parts[0].info.ndim, 0)


def split(operand: Expression, sections: int | Sequence[int], axis: int, *, even: bool) -> list[Expression]:
    """NumPy's split if `even`, and its array_split otherwise."""
    axis = normal_axis(axis, operand.info.ndim)
    size = operand.info.shape[axis]
    if isinstance(sections, Iterable) and getattr(sections, "ndim", None) != 0:
        cuts = [0, *integers("split: indices", sections), size]
    else:
        count = integer("split: sections", sections)  # type: ignore[arg-type]
        if count < 1 or (even and size % count):
            raise InvalidArgument(f"split: axis {axis}, whose size is {size}, does not divide into {count} sections")
        cuts = [n * (size // count) + min(n, size % count) for n in range(count + 1)]
    return [_along(operand, axis, slice(start, stop)) for start, stop in pairwise(cuts)]


def unstack(operand: Expression, axis: int) -> list[Expression]:
    axis = normal_axis(axis, operand.info.ndim)
    return [_along(operand, axis, position) for position in range(operand.info.shape[axis])]


def _along(operand: Expression, axis: int, item: int | slice) -> Expression:
    return apply(Index((*[slice(None)] * axis, item)), [operand])
