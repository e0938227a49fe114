"""From the arguments of `write` and `append` to a job's output, and the place that it goes to."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from clsched.errors import InvalidArgument, brief
from clsched.graph.expression import Expression, apply
from clsched.graph.growth import rows_of
from clsched.ops import Broadcast, Flip, Reshape, Restride
from clsched.tensor import Array, DType, Shape, is_masked
from clsched.view import Walk
from clsched_client._interop.arrays import AnyArray, as_array
from clsched_client._interop.labelled import check_labels
from clsched_client._transport.encoding import Edit
from clsched_client._transport.leaves import Handle, borrowed

Data = Expression | AnyArray
Editing = Callable[[Expression, Data], tuple[Expression, Edit]]


def as_data(data: Any, dtype: DType) -> AnyArray:
    """An array keeps its dtype. Numbers take the tensor's, unless that would change more than their last digits."""
    if not isinstance(data, numbers.Number | np.generic | list | tuple) or is_masked(data):
        return as_array(data)
    given = np.asarray(as_array(data))
    if given.dtype.kind in "biufcV" and (given.dtype.kind != "c" or dtype.kind == "c") and not given.dtype.names:
        with np.errstate(all="ignore"):
            cast: Array = given.astype(dtype)
            is_whole = dtype.kind in "biu"
            kept = cast.astype(object) == given.astype(object) if is_whole else np.isfinite(cast) == np.isfinite(given)
        if np.all(kept):
            return cast
    raise InvalidArgument(f"{brief(data)} cannot be held by {dtype}", "BAD_DTYPE")


def checked_data(data: Any, target: Expression, kind: object) -> AnyArray:
    check_labels(data, target.axes, rows_of(target.info) if kind is appending else 0)
    return as_data(data, target.info.dtype)


def writing(target: Expression, data: Data) -> tuple[Expression, Edit]:
    """The data as the server takes it: with the tensor's rank, and rising along every axis."""
    tensor = target.operands[0] if isinstance(target.op, Restride) else target
    refusal = InvalidArgument("only a resident tensor or an indexed region of one can be written to", "NOT_A_REGION")
    if not isinstance(tensor.source, Handle):
        raise refusal
    shape, rank = list(tensor.info.shape), tensor.info.ndim
    starts, steps, flipped = [0] * rank, [1] * rank, []
    if isinstance(target.op, Restride) and not target.info.size:
        shape = [0] * rank
    elif isinstance(target.op, Restride):
        if (walk := Walk.of(target.op.selection.view, tensor.info.shape)) is None:
            raise refusal
        axes, sizes = [leg.axis for leg in walk.legs if leg.step], [leg.size for leg in walk.legs]
        if len(axes) < len(sizes) or axes != sorted({*axes}) or sizes != [n for n in target.info.shape if n > 1]:
            raise refusal
        shape, starts = [1] * rank, list(walk.start)
        for size, axis, step in walk.legs:
            shape[axis], steps[axis] = size, abs(step)
            if step < 0:
                starts[axis] += (size - 1) * step
                flipped.append(axis)
    value = _shaped(data, tensor.info.dtype, target.info.shape, tuple(shape))
    return apply(Flip(flipped), [value]) if flipped else value, Edit(tensor.source, starts, steps)


def appending(target: Expression, data: Data) -> tuple[Expression, Edit]:
    if not isinstance(target.source, Handle):
        raise InvalidArgument("only a resident tensor can be appended to, and this is an expression", "NOT_A_REGION")
    value, shape = _expression(data, target.info.dtype), target.info.shape
    if not shape or value.info.ndim != len(shape) or value.info.shape[1:] != shape[1:]:
        cure = "; for one row, append data[None]" if shape and value.info.shape == shape[1:] else ""
        joined = f"data of shape {value.info.shape} cannot be joined to shape {shape} along axis 0"
        raise InvalidArgument(joined + cure, "BAD_SHAPE")
    return value, Edit(target.source, appends=True)


def _shaped(data: Data, dtype: DType, shape: Shape, region: Shape) -> Expression:
    """Broadcasts the data to one shape, and gives it under another, which differs only by axes of size 1."""
    value = _expression(data, dtype)
    given = value.info.shape
    while len(given) > len(shape) and given[0] == 1:  # As in NumPy's assignment.
        given = given[1:]
    if len(given) > len(shape) or any(n not in (1, m) for n, m in zip(given[::-1], shape[::-1], strict=False)):
        raise InvalidArgument(f"data of shape {value.info.shape} does not broadcast to shape {shape}", "BAD_SHAPE")
    if value.info.size != np.prod(shape, dtype=object):
        value = apply(Broadcast(shape), [apply(Reshape(given), [value])])
    elif isinstance(data, np.ndarray):  # On the device, this would be a copy.
        value = borrowed(data.reshape(region))
    return value if value.info.shape == region else apply(Reshape(region), [value])


def _expression(data: Data, dtype: DType) -> Expression:
    value = data if isinstance(data, Expression) else borrowed(data)
    if (given := value.info.dtype) != dtype:
        raise InvalidArgument(f"the data is {given}, but the tensor is {dtype}; convert it with astype", "BAD_DTYPE")
    return value
