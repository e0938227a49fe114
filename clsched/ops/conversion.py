"""Operators that change each element's dtype: astype, rescale, quantize, dequantize and view."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from clsched.errors import InvalidArgument, brief
from clsched.formula import Builder, Formula, Term
from clsched.ops.base import Operator, Part, check_plain, check_real
from clsched.ops.elementwise import Pointwise
from clsched.tensor import (
    FLOAT32,
    FLOAT64,
    MAX_RANK,
    Array,
    DType,
    Quantization,
    Shape,
    TensorInfo,
    is_float8,
    is_integer,
    is_masked,
    native_dtype,
)
from clsched.view import View


@dataclass(frozen=True, init=False)
class AsType(Pointwise):
    """NumPy's astype. Where that is undefined, a float saturates to the integer's range, and NaN gives 0."""

    name = "astype"
    dtype: DType

    def __init__(self, dtype: DTypeLike) -> None:
        vars(self)["dtype"] = real_dtype(self.name, dtype)

    @property
    def is_uniform(self) -> bool:
        return True

    def build(self, sources: Sequence[TensorInfo]) -> Formula:
        check_plain(sources[0])
        builder = Builder([sources[0].dtype])
        return builder.formula(builder.operands[0].astype(self.dtype))


@dataclass(frozen=True, init=False)
class Rescale(Pointwise):
    """x * scale + offset, as two rounded steps. To an integer it rounds half to even; to that or float8 it saturates.

    It works in float32, or in float64 if either dtype is that or an integer of 32 bits or more. `scale` and `offset`
    are numbers, or arrays that broadcast against the tensor and vary along one axis.
    """

    data: bytes = field(repr=False)
    """The (scale, offset) pairs, as float64."""
    shape: Shape
    """What the two broadcast to, with each other."""
    dtype: DType

    def __init__(self, scale: ArrayLike, offset: ArrayLike = 0, *, dtype: DTypeLike = "float32") -> None:
        scales, offsets = _numbers("scale", scale), _numbers("offset", offset)
        rank = max(scales.ndim, offsets.ndim)
        sizes = {(a - each.ndim, n) for each in (scales, offsets) for a, n in enumerate(each.shape) if n != 1}
        if len(sizes) > 1 or rank > MAX_RANK:
            given = f"a scale of shape {brief(scales.shape)} and an offset of shape {brief(offsets.shape)}"
            raise InvalidArgument(f"rescale: {given} do not broadcast along one axis")
        pairs = np.stack(np.broadcast_arrays(scales, offsets), axis=-1)
        vars(self).update(data=pairs.tobytes(), shape=pairs.shape[:-1], dtype=real_dtype(self.name, dtype))

    @property
    def pairs(self) -> Array:
        return np.frombuffer(self.data).reshape(-1, 2)

    @property
    def is_uniform(self) -> bool:
        return not self.shape

    @property
    def structure(self) -> Hashable:
        return self.shape, self.dtype.num

    def build(self, sources: Sequence[TensorInfo]) -> Formula:
        check_plain(source := sources[0])
        added = source.ndim - len(self.shape)
        axis = next((added + a for a, size in enumerate(self.shape) if size != 1), None)
        if added < 0 or (axis is not None and source.shape[axis] != len(self.pairs)):
            raise InvalidArgument(f"a scale or an offset of shape {self.shape} does not broadcast to {source.shape}")
        x, scale, offset = _terms(source, precision(source.dtype, self.dtype), axis, *self.pairs.T)
        return saturated(x * scale + offset, self.dtype)


@dataclass(frozen=True, init=False)
class Quantize(Pointwise):
    """ONNX's QuantizeLinear: x / scale, rounded half to even, plus the zero point, saturated."""

    quantization: Quantization
    dtype: DType

    def __init__(self, quantization: Quantization, dtype: DTypeLike) -> None:
        if not isinstance(quantization, Quantization):
            raise InvalidArgument(f"quantize: quantization must be a Quantization, not {brief(quantization)}")
        result = native_dtype(dtype)
        if result.kind not in "iu" and not is_float8(result):
            raise InvalidArgument(f"quantize: the result must be an integer or a float8, not {result}", "BAD_DTYPE")
        zeros = np.ravel(quantization.zero_point)
        if result.kind in "iu" and (zeros.astype(result).astype(object) != zeros.astype(object)).any():
            raise InvalidArgument(f"quantize: the zero point {brief(quantization.zero_point)} is not a {result}")
        vars(self).update(quantization=quantization, dtype=result)

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        self.formula(sources)
        return TensorInfo(sources[0].shape, self.dtype, self.quantization)

    def build(self, sources: Sequence[TensorInfo]) -> Formula:
        check_plain(source := sources[0])
        fitted = TensorInfo(source.shape, self.dtype, self.quantization).quantization
        assert fitted
        zeros = np.asarray(fitted.zero_point, float)
        zeros = np.where(zeros, zeros, -0.0)  # Adding -0.0 changes nothing, not even the sign of a float8's zero.
        x, scale, zero = _terms(source, precision(source.dtype, self.dtype), fitted.axis, fitted.scale, zeros)
        return saturated(((x / scale).call("rint") if is_integer(self.dtype) else x / scale) + zero, self.dtype)


@dataclass(frozen=True, init=False)
class Dequantize(Pointwise):
    """ONNX's DequantizeLinear: (x - zero point) * scale, in float32 unless either dtype is float64."""

    dtype: DType

    def __init__(self, dtype: DTypeLike = "float32") -> None:
        result = real_dtype(self.name, dtype)
        if is_integer(result):
            raise InvalidArgument(f"dequantize: the result must be a float, not {result}", "BAD_DTYPE")
        vars(self)["dtype"] = result

    def build(self, sources: Sequence[TensorInfo]) -> Formula:
        check_real((source := sources[0]).dtype)
        if (given := source.quantization) is None:
            raise InvalidArgument("the tensor has no quantization; use rescale or astype", "NOT_QUANTIZED")
        working = FLOAT64 if FLOAT64 in (source.dtype, self.dtype) else FLOAT32
        x, scale, zero = _terms(source, working, given.axis, given.scale, given.zero_point)
        return saturated((x - zero) * scale, self.dtype)


@dataclass(frozen=True, init=False)
class ViewAs(Operator):
    """NumPy's view: the same bytes as another dtype, with no quantization. Another size changes the last axis."""

    name = "view"
    dtype: DType

    def __init__(self, dtype: DTypeLike) -> None:
        vars(self)["dtype"] = _native_only(self.name, dtype)

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        (source,) = sources
        if source.dtype.itemsize == self.dtype.itemsize:
            return TensorInfo(source.shape, self.dtype)
        if not source.shape or source.shape[-1] * source.dtype.itemsize % self.dtype.itemsize:
            raise InvalidArgument(f"the last axis of {source} does not hold a whole number of {self.dtype}")
        last = source.shape[-1] * source.dtype.itemsize // self.dtype.itemsize
        return TensorInfo((*source.shape[:-1], last), self.dtype)

    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[Part]:
        return [Part(0, View.contiguous(result.shape))]


def precision(*dtypes: DType) -> DType:
    """Float32 would lose some values of the wider integers."""
    return FLOAT64 if any(each == FLOAT64 or (is_integer(each) and each.itemsize >= 4) for each in dtypes) else FLOAT32


def _terms(source: TensorInfo, working: DType, axis: int | None, *constants: ArrayLike) -> list[Term]:
    """The source's element and the constants, in that dtype. The constants vary along the axis, if there is one."""
    builder, shape = Builder([source.dtype]), () if axis is None else (-1, *[1] * (source.ndim - 1 - axis))
    arrays = [np.asarray(each, float).reshape(shape) for each in constants]
    return [builder.typed(each, working) for each in (*builder.operands, *arrays)]


def saturated(x: Term, dtype: DType) -> Formula:
    """It rounds to an integer, and stops at a float8's largest values."""
    if dtype.kind in "iu":
        x = x.call("rint")
    elif is_float8(dtype):
        limits = ml_dtypes.finfo(dtype)
        x = x.call("maximum", x.literal(float(limits.min))).call("minimum", x.literal(float(limits.max)))
    return x.builder.formula(x.astype(dtype))


def _native_only(what: str, dtype: DTypeLike) -> DType:
    result = native_dtype(dtype)
    if dtype is None or not np.dtype(dtype).isnative:
        raise InvalidArgument(f"{what}: {brief(dtype)} is not a dtype in this machine's byte order", "BAD_DTYPE")
    return result


def real_dtype(what: str, dtype: DTypeLike) -> DType:
    if (result := _native_only(what, dtype)).kind == "c":
        raise InvalidArgument(f"{what}: the result must be real, not {result}", "BAD_DTYPE")
    return result


def _numbers(what: str, values: ArrayLike) -> Array:
    if is_masked(values):
        raise InvalidArgument(f"rescale: the {what} is masked, and the mask would be lost; give its .filled(VALUE)")
    try:
        return np.asarray(float(values) if isinstance(values, int) else values).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError, OverflowError):
        raise InvalidArgument(f"rescale: the {what} must be real numbers, not {brief(values)}") from None
