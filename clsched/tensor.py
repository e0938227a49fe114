"""What is known about a tensor without its data: shape, dtype and quantization."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from clsched.errors import BadIndex, InvalidArgument, brief

Shape = tuple[int, ...]
Array = NDArray[Any]
DType = np.dtype[Any]

MAX_RANK = 32
MAX_BYTES = 1 << 62  # byte offsets stay within a signed 64-bit integer

DTYPES: dict[str, DType] = {
    np.dtype(kind).name: np.dtype(kind)
    for kind in (
        *(np.bool_, np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64),
        *(np.float16, np.float32, np.float64, np.complex64, np.complex128),
        *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
        *(ml_dtypes.float8_e8m0fnu, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz),
    )
}
DTYPE_NAMES: dict[DType, str] = {dtype: name for name, dtype in DTYPES.items()}  # dtype.name is slow
BOOL, INT64, UINT64, FLOAT32, FLOAT64 = (DTYPES[name] for name in ("bool", "int64", "uint64", "float32", "float64"))


def is_integer(dtype: DType) -> bool:
    """Bool counts as one. The kinds of ml_dtypes' floats vary, so all other real dtypes are floats."""
    return dtype.kind in "biu"


def is_float8(dtype: DType) -> bool:
    return dtype.itemsize == 1 and not is_integer(dtype)


def unsigned_like(dtype: DType) -> DType:
    return DTYPES[f"uint{8 * dtype.itemsize}"]


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    rank = max(map(len, shapes))
    sizes = [set(column) - {1} for column in zip(*[(1,) * (rank - len(each)) + each for each in shapes], strict=True)]
    if any(len(each) > 1 for each in sizes):
        raise InvalidArgument(f"shapes {' and '.join(map(str, shapes))} do not broadcast", "BAD_SHAPE")
    return tuple(min(each, default=1) for each in sizes)


def native_dtype(dtype: DTypeLike) -> DType:
    """The supported dtype that holds the same values, in native byte order."""
    try:
        return DTYPES[DTYPE_NAMES.get(given := np.dtype(dtype)) or given.name]
    except (KeyError, TypeError, ValueError):
        supported = ", ".join(DTYPES)
        raise InvalidArgument(f"unsupported dtype {brief(dtype)}; use one of {supported}", "BAD_DTYPE") from None


def raw_bytes(array: Array) -> memoryview:
    """The memory of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8).data


def is_masked(data: object) -> bool:
    """Whether a masked array hides any value, also inside lists, where NumPy would drop its mask with no word."""
    if isinstance(data, list | tuple):
        nested = any(issubclass(kind, list | tuple | np.ma.MaskedArray) for kind in set(map(type, data)))
        return nested and any(map(is_masked, data))
    return isinstance(data, np.ma.MaskedArray) and bool(np.ma.is_masked(data))


def integers(what: str, values: SupportsIndex | Iterable[SupportsIndex]) -> tuple[int, ...]:
    """One integer or several, as a tuple of Python ints."""
    try:
        if isinstance(values, tuple) or (isinstance(values, Iterable) and getattr(values, "ndim", None) != 0):
            return tuple(map(operator.index, values))
        return (operator.index(values),)  # type: ignore[arg-type]
    except TypeError:
        raise InvalidArgument(f"{what} must be integers, not {brief(values)}") from None


def integer(what: str, value: SupportsIndex) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidArgument(f"{what} must be an integer, not {brief(value)}") from None


def normal_axis(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= integer("an axis", axis) < rank:
        raise BadIndex(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def normal_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    normal = tuple(normal_axis(axis, rank) for axis in axes)
    if len(set(normal)) != len(normal):
        raise InvalidArgument(f"axes {brief(axes)} repeat an axis")
    return normal


@dataclass(frozen=True, init=False)
class Quantization:
    """real = scale * (stored - zero_point), for the whole tensor or for each position along `axis`.

    Per tensor, `scale` and `zero_point` are numbers. Per axis they are tuples; one zero point stands for all.
    """

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...]
    axis: int | None

    def __init__(self, scale: ArrayLike, zero_point: ArrayLike = 0, axis: int | None = None) -> None:
        if is_masked([scale, zero_point]):
            raise InvalidArgument("quantization: the mask of a scale or a zero point would be lost")
        scales, zeros = np.asarray(scale), np.asarray(zero_point)
        if scales.dtype in DTYPE_NAMES and scales.dtype.isbuiltin != 1:  # NumPy gives bfloat16 and float8 no kind.
            scales = scales.astype(float)
        if scales.dtype.kind not in "fiu" or not np.all(np.isfinite(scales) & (scales > 0)):
            raise InvalidArgument(f"quantization: scales must be positive and finite, not {brief(scale)}")
        if zeros.size and (zeros.dtype.kind not in "iu" or zeros.max() >= 1 << 63):
            raise InvalidArgument(f"quantization: zero points must be integers, not {brief(zero_point)}")
        if axis is None:
            if scales.size != 1 or zeros.size != 1:
                raise InvalidArgument("quantization: give one scale and one zero point, or an axis")
            vars(self).update(scale=float(scales.item()), zero_point=zeros.item(), axis=None)
        elif scales.ndim != 1 or zeros.shape not in ((), (1,), scales.shape):
            wanted = f"a list of scales and one or {scales.size} zero points"
            raise InvalidArgument(f"quantization: along an axis, give {wanted}")
        else:
            scales, zeros = scales.astype(float), np.broadcast_to(zeros, scales.shape)
            axis = integer("quantization: axis", axis)
            vars(self).update(scale=tuple(scales.tolist()), zero_point=tuple(zeros.tolist()), axis=axis)

    def moved(self, axis: int) -> "Quantization":
        return self if axis == self.axis else Quantization(self.scale, self.zero_point, axis)

    def picked(self, positions: int | slice | Array, axis: int | None) -> "Quantization":
        """The values at some positions of the quantized axis, which is now `axis`."""
        return Quantization(np.asarray(self.scale)[positions], np.asarray(self.zero_point)[positions], axis)


@dataclass(frozen=True, init=False)
class TensorInfo:
    """The metadata of an immutable, row-major tensor."""

    shape: Shape
    dtype: DType
    quantization: Quantization | None
    size: int = field(repr=False, compare=False)
    nbytes: int = field(repr=False, compare=False)

    def __init__(self, shape: Iterable[int], dtype: DTypeLike, quantization: Quantization | None = None) -> None:
        shape, dtype = integers("a shape's sizes", shape), native_dtype(dtype)
        if len(shape) > MAX_RANK:
            raise InvalidArgument(f"rank {len(shape)} is over the limit of {MAX_RANK}", "LIMIT_RANK")
        if shape and min(shape) < 0:
            raise InvalidArgument(f"shape {brief(shape)} has a negative size", "BAD_SHAPE")
        size = math.prod(shape)
        if (size or math.prod(filter(None, shape))) * dtype.itemsize > MAX_BYTES:
            raise InvalidArgument(f"shape {brief(shape)} of {dtype} overflows: the limit is 2^62 bytes", "BAD_SHAPE")
        if quantization is not None:
            quantization = _fitted(quantization, shape)
        vars(self).update(shape=shape, dtype=dtype, quantization=quantization, size=size, nbytes=size * dtype.itemsize)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def _fitted(quantization: Quantization, shape: Shape) -> Quantization:
    if not isinstance(quantization, Quantization):
        raise InvalidArgument(f"quantization must be a Quantization, not {brief(quantization)}")
    if quantization.axis is None:
        return quantization
    axis = normal_axis(quantization.axis, len(shape))
    if (count := np.size(quantization.scale)) != shape[axis]:
        raise InvalidArgument(f"quantization: {count} scales for axis {axis}, whose size is {shape[axis]}")
    return quantization.moved(axis)
