"""Operators that change each element's dtype: astype, rescale, quantize, dequantize and view."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from clsched.compute import FLOAT32, FLOAT64, Conversion, Formula, is_float8, is_integer
from clsched.errors import InvalidArgument, brief
from clsched.ops.base import Operator, Part, check_plain, check_real
from clsched.tensor import MAX_RANK, Array, DType, Quantization, Shape, TensorInfo, is_masked, native_dtype
from clsched.view import View


class Converter(Operator):
    """An operator that makes each element of its result from the same element of its source."""

    dtype: DType

    @abstractmethod
    def conversion(self, source: TensorInfo) -> tuple[Conversion, int | None]:
        """Checks the source. Also gives the axis along which the formula's terms vary, if they do."""

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        self.conversion(sources[0])
        return TensorInfo(sources[0].shape, self.dtype)

    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[Part]:
        conversion, axis = self.conversion(sources[0])
        whole = View.contiguous(result.shape)
        if conversion == Conversion(result.dtype, result.dtype):
            return [Part(0, whole)]
        terms = None if axis is None else View(result.shape, tuple(int(a == axis) for a in range(result.ndim)))
        return [Part(0, whole, compute=conversion, terms=terms)]

    def _by_formula(self, formula: Formula, source: DType, a: ArrayLike, b: ArrayLike) -> Conversion:
        # Float32 would lose some values of these, though dequantizing puts up with that for integers.
        wide = (FLOAT64,) if formula is Formula.DEQUANTIZE else (FLOAT64, np.int32, np.uint32, np.int64, np.uint64)
        precision = FLOAT64 if source in wide or self.dtype in wide else FLOAT32
        with np.errstate(over="ignore"):
            terms = np.stack([np.ravel(a), np.ravel(b)], axis=1).astype(precision)
        return Conversion(source, self.dtype, formula, precision, terms.tobytes(), saturates=True)


@dataclass(frozen=True, init=False)
class AsType(Converter):
    """NumPy's astype. Where that is undefined, a float saturates to the integer's range, and NaN gives 0."""

    name = "astype"
    dtype: DType

    def __init__(self, dtype: DTypeLike) -> None:
        vars(self)["dtype"] = _result_dtype(self.name, dtype)

    def conversion(self, source: TensorInfo) -> tuple[Conversion, int | None]:
        check_plain(source)
        return Conversion(source.dtype, self.dtype), None


@dataclass(frozen=True, init=False)
class Rescale(Converter):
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
        vars(self).update(data=pairs.tobytes(), shape=pairs.shape[:-1], dtype=_result_dtype(self.name, dtype))

    @property
    def pairs(self) -> Array:
        return np.frombuffer(self.data).reshape(-1, 2)

    def conversion(self, source: TensorInfo) -> tuple[Conversion, int | None]:
        check_plain(source)
        added = source.ndim - len(self.shape)
        axis = next((added + a for a, size in enumerate(self.shape) if size != 1), None)
        if added < 0 or (axis is not None and source.shape[axis] != len(self.pairs)):
            raise InvalidArgument(f"a scale or an offset of shape {self.shape} does not broadcast to {source.shape}")
        return self._by_formula(Formula.RESCALE, source.dtype, *self.pairs.T), axis


@dataclass(frozen=True, init=False)
class Quantize(Converter):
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
        self.conversion(sources[0])
        return TensorInfo(sources[0].shape, self.dtype, self.quantization)

    def conversion(self, source: TensorInfo) -> tuple[Conversion, int | None]:
        check_plain(source)
        fitted = TensorInfo(source.shape, self.dtype, self.quantization).quantization
        assert fitted
        zeros = np.asarray(fitted.zero_point, float)
        zeros = np.where(zeros, zeros, -0.0)  # Adding -0.0 changes nothing, not even the sign of a float8's zero.
        return self._by_formula(Formula.QUANTIZE, source.dtype, fitted.scale, zeros), fitted.axis


@dataclass(frozen=True, init=False)
class Dequantize(Converter):
    """ONNX's DequantizeLinear: (x - zero point) * scale, in float32 unless either dtype is float64."""

    dtype: DType

    def __init__(self, dtype: DTypeLike = "float32") -> None:
        result = _result_dtype(self.name, dtype)
        if is_integer(result):
            raise InvalidArgument(f"dequantize: the result must be a float, not {result}", "BAD_DTYPE")
        vars(self)["dtype"] = result

    def conversion(self, source: TensorInfo) -> tuple[Conversion, int | None]:
        check_real(source.dtype)
        if (given := source.quantization) is None:
            raise InvalidArgument("the tensor has no quantization; use rescale or astype", "NOT_QUANTIZED")
        return self._by_formula(Formula.DEQUANTIZE, source.dtype, given.scale, given.zero_point), given.axis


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


def _native_only(what: str, dtype: DTypeLike) -> DType:
    result = native_dtype(dtype)
    if dtype is None or not np.dtype(dtype).isnative:
        raise InvalidArgument(f"{what}: {brief(dtype)} is not a dtype in this machine's byte order", "BAD_DTYPE")
    return result


def _result_dtype(what: str, dtype: DTypeLike) -> DType:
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
