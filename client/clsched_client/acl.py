"""Arm Compute Library's operators, with dimension 0 the innermost in every list, mask, axis and error message.

A list may be shorter than the rank. Only `perm` and `multiples` may be longer.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from numbers import Integral
from typing import Any, Literal, ParamSpec, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from clsched.errors import BadIndex, Error, InvalidArgument, brief
from clsched.formula import COMPARISONS
from clsched.tensor import Quantization, integer, integers, native_dtype
from clsched_client import _lazy
from clsched_client._lazy import L, Lazy

__all__: list[str] = []

P = ParamSpec("P")
R = TypeVar("R")
Ints = Sequence[int]

_REDUCTIONS = {"sum": "sum", "mean_sum": "mean", "mean": "mean", "min": "min", "max": "max"}
_REDUCTIONS |= {"arg_idx_min": "argmin", "arg_idx_max": "argmax"}
_POLICIES = {"saturate": True, "wrap": False}
_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "min": np.minimum,
    "max": np.maximum,
    "power": np.power,
    "div": lambda a, b: a // b if a.dtype.kind in "iu" else a / b,
    "squared_diff": lambda a, b: np.square(a - b),
    "prelu": lambda a, b: np.where(a > 0, a, a * b),
}
_UNARY: dict[str, Callable[[Any], Any]] = {
    "exp": np.exp,
    "neg": np.negative,
    "log": np.log,
    "abs": np.absolute,
    "sin": np.sin,
    "round": np.rint,
    "floor": np.floor,
    "rsqrt": lambda t: 1 / np.sqrt(t),
}
_COMPARISONS = {name: getattr(np, name) for name in sorted(COMPARISONS)}
_BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}
_LOGICAL = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor, "not": np.logical_not}
_AXIS_OR_SHAPE = re.compile(r"\b(?:axis|position) (-?\d+)|\b(shapes?|and|from|to|has) \(([-\d, ]*)\)")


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
    saturates = _chosen(_POLICIES, policy, "policy")
    stored, result = t.view(t.dtype) if t.quantization else t, native_dtype(dtype)
    if not saturates or t.dtype.kind not in "iu" or result.kind not in "iu" or np.can_cast(t.dtype, result):
        return stored.astype(dtype)
    return stored.clip(np.iinfo(result).min, np.iinfo(result).max).astype(dtype)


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
    """`op` is "sum", "mean_sum" (or "mean"), "min", "max", "arg_idx_min" or "arg_idx_max". The dtype is NumPy's."""
    return getattr(t, _chosen(_REDUCTIONS, op))(_axes(t, axis), keepdims=keep_dims)  # type: ignore[no-any-return]


@_in_acl_order
def arithmetic(t: L, other: Any, op: str, policy: Literal["saturate", "wrap"] = "saturate") -> L:
    """`op` is "add", "sub" or "mul". The policy is for integers, which saturate only if they have under 64 bits."""
    function, saturates = _chosen(_ARITHMETIC, op), _chosen(_POLICIES, policy, "policy")
    result: L = function(t, other)
    if not saturates or result.dtype.kind not in "iu":
        return result
    if result.dtype.itemsize == 8:
        raise InvalidArgument(f"{result.dtype} cannot be saturated; use the policy 'wrap'", "BAD_DTYPE")
    limits, unsigned = np.iinfo(result.dtype), result.dtype.kind == "u" and function is np.multiply
    wide = np.dtype(f"{'u' if unsigned else 'i'}{max(2 * result.dtype.itemsize, 4)}")
    exact: L = function(t.astype(wide), other)
    return exact.clip(limits.min, limits.max).astype(result.dtype)


@_in_acl_order
def elementwise(t: L, other: Any, op: str) -> L:
    """`op` is "min", "max", "div", "squared_diff", "power" or "prelu". Integers divide to the floor."""
    return _chosen(_BINARY, op)(t, other)  # type: ignore[no-any-return]


@_in_acl_order
def elementwise_unary(t: L, op: str) -> L:
    """`op` is "rsqrt", "exp", "neg", "log", "abs", "sin", "round" or "floor"."""
    return _chosen(_UNARY, op)(t)  # type: ignore[no-any-return]


@_in_acl_order
def comparison(t: L, other: Any, op: str) -> L:
    """`op` is "Equal", "NotEqual", "Greater", "GreaterEqual", "Less" or "LessEqual". True is 255, in uint8."""
    return _chosen(_COMPARISONS, op)(t, other).astype("uint8") * 255  # type: ignore[no-any-return]


@_in_acl_order
def bitwise(t: L, other: Any, op: str) -> L:
    """`op` is "and", "or" or "xor", or "not" with None as the other."""
    return _chosen(_BITWISE, op)(*(each for each in (t, other) if each is not None))  # type: ignore[no-any-return]


@_in_acl_order
def logical(t: L, other: Any, op: str) -> L:
    """Likewise. True is 1, in uint8."""
    operands = (each for each in (t, other) if each is not None)
    return _chosen(_LOGICAL, op)(*operands).astype("uint8")  # type: ignore[no-any-return]


@_in_acl_order
def select(t: L, x: Any, y: Any) -> L:
    """`x` where `t` is not zero, and `y` elsewhere. A condition of rank 1 goes along the outermost dimension."""
    return t._elementwise("where", t.reshape(-1, *[1] * (np.ndim(x) - 1)) if t.ndim == 1 else t, x, y)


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


def _chosen(choices: Mapping[str, Any], name: str, what: str = "operation") -> Any:
    """Case and underscores do not count, so ACL's own names serve."""
    plain = {key.replace("_", ""): value for key, value in choices.items()}
    if (found := plain.get(str(name).lower().replace("_", ""))) is None:
        raise InvalidArgument(f"the {what} must be one of {', '.join(choices)}, not {brief(name)}")
    return found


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
