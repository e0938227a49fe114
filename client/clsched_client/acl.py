"""Arm Compute Library's operators, with dimension 0 the innermost in every list, mask, axis and error message.

A list may be shorter than the rank. Only `perm` and `multiples` may be longer.
"""

import re
from collections.abc import Callable, Sequence
from functools import wraps
from numbers import Integral
from typing import Any, Literal, ParamSpec, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from clsched.errors import BadIndex, Error, InvalidArgument, brief
from clsched.tensor import Quantization, integer, integers, native_dtype
from clsched_client import _lazy
from clsched_client._lazy import L, Lazy

__all__: list[str] = []

P = ParamSpec("P")
R = TypeVar("R")
Ints = Sequence[int]

_REDUCTIONS = {"sum": "sum", "mean_sum": "mean", "mean": "mean", "min": "min", "max": "max"}
_AXIS_OR_SHAPE = re.compile(r"\b(?:axis|position) (-?\d+)|\b(shape|from|to|has) \(([-\d, ]*)\)")


def _in_acl_order(function: Callable[P, R]) -> Callable[P, R]:
    """The operators check their own arguments, so this mirrors the axes and the shapes in their errors."""

    @wraps(function)
    def ported(*args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0] if args else kwargs.get("t", kwargs.get("tensors"))
        tensor = first[0] if function.__name__ == "concatenate" and isinstance(first, Sequence) and first else first
        if not isinstance(tensor, Lazy):
            raise InvalidArgument(f"{function.__name__}: {brief(tensor)} is not a tensor; wrap it with client.tensor")

        def mirrored(match: re.Match[str]) -> str:
            if match[1]:
                return f"dimension {tensor.ndim - 1 - int(match[1])}"
            return f"{match[2]} {tuple(map(int, match[3].replace(',', ' ').split()))[::-1]}"

        try:
            return function(*args, **kwargs)
        except Error as error:
            cause = re.sub(r"^\w+: ", "", _AXIS_OR_SHAPE.sub(mirrored, str(error)))
            raise type(error)(f"{function.__name__}: {cause}", error.reason) from None

    __all__.append(function.__name__)
    return ported


@_in_acl_order
def slice(t: L, starts: Ints, ends: Ints) -> L:
    """Unlike in NumPy, a negative end is inclusive: -1 runs through the last element."""
    if min(integers("starts", starts), default=0) < 0:
        raise InvalidArgument(f"starts {brief(starts)} must be 0 or more")
    return t.slice(_filled("starts", starts, [0] * t.ndim), _filled("ends", ends, t.shape[::-1]))


@_in_acl_order
def strided_slice(
    t: L, starts: Ints, ends: Ints, strides: Ints, begin_mask: int = 0, end_mask: int = 0, shrink_axis_mask: int = 0
) -> L:
    """Whatever the stride's sign, a missing start is 0 and a missing end the size. A shrunk axis is removed."""
    starts = _filled("starts", starts, [0] * t.ndim)
    ends = _filled("ends", ends, t.shape[::-1])
    strides = _filled("strides", strides, [1] * t.ndim)
    if 0 in strides:
        raise InvalidArgument(f"strides {brief(strides[::-1])} hold a zero")
    begin, end, shrink = (_mirrored(mask, t.ndim) for mask in (begin_mask, end_mask, shrink_axis_mask))
    for axis in range(t.ndim):
        if shrink >> axis & 1:  # Unlike TensorFlow's, it heeds the begin mask and takes any stride.
            if begin >> axis & 1:
                starts[axis] = 0 if strides[axis] > 0 else -1
            strides[axis] = 1
    return t.strided_slice(starts, ends, strides, begin, end, shrink)


@_in_acl_order
def permute(t: L, perm: Ints) -> L:
    """Dimension i of the result is dimension `perm[i]` of the source. A longer `perm` adds outer sizes of 1."""
    perm = integers("perm", perm)
    rank = max(t.ndim, len(perm))
    if sorted(full := [*perm, *range(len(perm), rank)]) != list(range(rank)):
        raise InvalidArgument(f"{brief(perm)} is not a permutation of the first {len(perm)} dimensions")
    return t[(None,) * (rank - t.ndim)].permute([rank - 1 - dimension for dimension in reversed(full)])


@_in_acl_order
def reshape(t: L, shape: Ints) -> L:
    return t.reshape(integers("the sizes", shape)[::-1])


@_in_acl_order
def cast(t: L, dtype: DTypeLike, policy: Literal["saturate", "wrap"] = "saturate") -> L:
    """The policy is for one integer to another. A float always truncates and saturates. Quantization is dropped."""
    if (chosen := str(policy).lower()) not in ("saturate", "wrap"):
        raise InvalidArgument(f"the policy must be 'saturate' or 'wrap', not {brief(policy)}")
    stored, result = t.view(t.dtype) if t.quantization else t, native_dtype(dtype)
    if chosen == "wrap" or t.dtype.kind not in "iu" or result.kind not in "iu" or np.can_cast(t.dtype, result):
        return stored.astype(dtype)
    if t.dtype.itemsize == result.itemsize == 8:
        raise InvalidArgument(f"{t.dtype} cannot be saturated to {result} exactly; use the policy 'wrap'", "BAD_DTYPE")
    return stored.rescale(1, dtype=dtype)


@_in_acl_order
def quantize(t: L, quantization: Quantization, dtype: DTypeLike) -> L:
    """The quantization's axis is a dimension. A tensor that is quantized already is quantized anew."""
    if isinstance(quantization, Quantization) and quantization.axis is not None:
        quantization = quantization.moved(_axis(t, quantization.axis))
    return (t.dequantize() if t.quantization else t).quantize(quantization, dtype)


@_in_acl_order
def dequantize(t: L, dtype: DTypeLike = "float32") -> L:
    return t.dequantize(dtype)


@_in_acl_order
def reduce(t: L, axis: int | Ints, op: str, keep_dims: bool = True) -> L:
    """`op` is "sum", "mean_sum" (or "mean"), "min" or "max". The result's dtype is NumPy's."""
    if (method := _REDUCTIONS.get(str(op).lower())) is None:
        raise InvalidArgument(f"the operation must be one of {', '.join(_REDUCTIONS)}, not {brief(op)}")
    return getattr(t, method)(_axes(t, axis), keepdims=keep_dims)  # type: ignore[no-any-return]


@_in_acl_order
def concatenate(tensors: Sequence[L], axis: int) -> L:
    """An axis past the tensors' rank adds outer sizes of 1, as it does for those of a lower rank than the others."""
    rank = max(min(integer("the axis", axis), 32) + 1, *(getattr(t, "ndim", 0) for t in tensors))
    padded = [t[(None,) * (rank - t.ndim)] if isinstance(t, Lazy) else t for t in tensors]
    try:
        return _lazy.concatenate(padded, _axis(padded[0], axis))
    except InvalidArgument as error:  # The added axes come first, and the caller counts from its own tensor's.
        added = rank - tensors[0].ndim
        message = re.sub(r"axis (\d+)", lambda match: f"axis {int(match[1]) - added}", str(error))
        raise type(error)(message, error.reason) from None


@_in_acl_order
def pad(t: L, padding: Sequence[Ints], constant_value: Any = 0) -> L:
    """`padding` has a (before, after) pair for each dimension."""
    listed = isinstance(padding, Sequence | np.ndarray)
    pairs = [integers("a pair of widths", pair) for pair in padding] if listed else [()]
    if len(pairs) > t.ndim or any(len(pair) != 2 or min(pair) < 0 for pair in pairs):
        raise InvalidArgument(f"{brief(padding)} must be up to {t.ndim} pairs of widths of 0 or more")
    return t.pad([*pairs, *[(0, 0)] * (t.ndim - len(pairs))][::-1], constant_value) if pairs else t


@_in_acl_order
def gather(t: L, indices: ArrayLike, axis: int = 0) -> L:
    """The indices are a host array, whose axes take the place of the dimension."""
    return t.take(indices, _axis(t, axis))


@_in_acl_order
def reverse(t: L, axes: int | Ints, use_inverted_axis: bool = False) -> L:
    """With `use_inverted_axis`, axes count from the outermost."""
    chosen = _axes(t, axes)
    return t.flip([t.ndim - 1 - axis for axis in chosen] if use_inverted_axis else chosen)


@_in_acl_order
def tile(t: L, multiples: Ints) -> L:
    if min(integers("multiples", multiples), default=1) < 0:
        raise InvalidArgument(f"multiples {brief(multiples)} must be 0 or more")
    return t.tile(integers("multiples", multiples)[::-1])


@_in_acl_order
def split(t: L, sections: int | Ints, axis: int = 0) -> list[L]:
    """`sections` is a number of equal parts, or each part's size."""
    along = _axis(t, axis)
    if isinstance(sections, Integral):
        return t.split(sections, along)
    if sum(sizes := integers("the sizes", sections)) != t.shape[along] or min(sizes, default=-1) < 0:
        raise InvalidArgument(f"sizes {brief(sections)} do not add up to {t.shape[along]}, the size of axis {along}")
    return t.split(np.cumsum(sizes)[:-1].tolist(), along)


def _axis(t: Lazy, dimension: int) -> int:
    if not -t.ndim <= integer("a dimension", dimension) < t.ndim:
        raise BadIndex(f"dimension {dimension} is out of range for rank {t.ndim}")
    return t.ndim - 1 - int(dimension) % t.ndim


def _axes(t: Lazy, dimensions: int | Ints) -> list[int]:
    axes = [_axis(t, dimension) for dimension in integers("the dimensions", dimensions)]
    if len(set(axes)) < len(axes):
        raise InvalidArgument(f"dimensions {brief(dimensions)} repeat one")
    return axes


def _filled(what: str, values: Ints, defaults: Ints) -> list[int]:
    """One value for each axis, in NumPy's order."""
    if len(values := integers(what, values)) > len(defaults):
        raise InvalidArgument(f"{what} {brief(values)} are too many for rank {len(defaults)}")
    return [*values, *defaults[len(values) :]][::-1]


def _mirrored(mask: int, rank: int) -> int:
    return sum((integer("a mask", mask) >> dimension & 1) << rank - 1 - dimension for dimension in range(rank))
