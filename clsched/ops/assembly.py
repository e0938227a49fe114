"""Operators whose result is put together from several copies: concatenate, pad, take and patches."""

import contextlib
import numbers
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from clsched.errors import BadIndex, InvalidArgument, brief
from clsched.ops.base import Operator, Part, Picks, integer_array, mixed_axis
from clsched.ops.elementwise import Number
from clsched.ops.resampling import sampled_info, sampled_part, sampling_of
from clsched.sampling import Sampling
from clsched.tensor import Array, DType, Quantization, Shape, TensorInfo, integer, integers, is_masked, normal_axis
from clsched.view import View


@dataclass(frozen=True)
class Concatenate(Operator):
    """NumPy's concatenate, without dtype promotion."""

    axis: int = 0
    variadic = True

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        first = sources[0]
        axis = normal_axis(self.axis, first.ndim)
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for number, source in enumerate(sources):
            if source.dtype != first.dtype:
                dtypes = f"tensor {number} is {source.dtype} but tensor 0 is {first.dtype}"
                raise InvalidArgument(f"{dtypes}; dtypes are not promoted")
            if source.ndim != first.ndim or (source.shape[:axis], source.shape[axis + 1 :]) != (before, after):
                shapes = f"tensor {number} has shape {source.shape} and tensor 0 has {first.shape}"
                raise InvalidArgument(f"{shapes}; they may differ only on axis {axis}")
        size = sum(source.shape[axis] for source in sources)
        return TensorInfo((*before, size, *after), first.dtype, _joined([s.quantization for s in sources], axis))

    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[Part]:
        axis, whole = self.axis % result.ndim, View.contiguous(result.shape)
        parts, start = [], 0
        for number, source in enumerate(sources):
            parts.append(Part(number, View.contiguous(source.shape), whole.narrow(axis, start, source.shape[axis])))
            start += source.shape[axis]
        return parts


def _joined(quantizations: list[Quantization | None], axis: int) -> Quantization | None:
    along = [q for q in quantizations if q is not None and q.axis == axis]
    if len(along) == len(quantizations):
        zero_points = np.hstack([np.asarray(q.zero_point, np.int64) for q in along])
        return Quantization(np.hstack([q.scale for q in along]), zero_points, axis)
    first = quantizations[0]
    for number, other in enumerate(quantizations):
        if other != first:
            raise InvalidArgument(f"tensor {number} has quantization {brief(other)} but tensor 0 has {brief(first)}")
    return first


@dataclass(frozen=True, init=False)
class Pad(Operator):
    """NumPy's constant pad. `widths` and `constant_values` each broadcast to one (before, after) pair per axis.

    The constants are stored values, also for a quantized tensor.
    """

    widths: tuple[tuple[int, int], ...]
    constants: tuple[tuple[Any, Any], ...]
    """Numbers, or each element's bits."""
    _bits: str = field(repr=False)  # tells -0.0 from 0.0, which compare equal

    def __init__(self, widths: ArrayLike, constant_values: Any = 0) -> None:
        if is_masked([widths, constant_values]):
            raise InvalidArgument("pad: a tensor has no mask, so neither the widths nor the constants may be masked")
        pairs, constants = _pairs("widths", widths), _pairs("constant_values", constant_values)
        pairs = tuple((integer("pad: a width", before), integer("pad: a width", after)) for before, after in pairs)
        vars(self).update(widths=pairs, constants=constants, _bits=repr(constants))

    def sides(self, source: TensorInfo) -> list[tuple[tuple[int, int], tuple[bytes, bytes]]]:
        """For each axis, its two widths and the bits of its two constants."""
        for what, pairs in (("widths", self.widths), ("constant_values", self.constants)):
            if len(pairs) not in (1, source.ndim):
                raise InvalidArgument(f"{what} has {len(pairs)} pairs, for a tensor of rank {source.ndim}")
        bits = [(_bits(before, source.dtype), _bits(after, source.dtype)) for before, after in self.constants]
        return [(self.widths[axis % len(self.widths)], bits[axis % len(bits)]) for axis in range(source.ndim)]

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        (source,) = sources
        widths = [pair for pair, _ in self.sides(source)]
        if any(min(pair) < 0 for pair in widths):
            raise InvalidArgument(f"widths {brief(self.widths)} must be 0 or more")
        if source.quantization and (axis := source.quantization.axis) is not None and any(widths[axis]):
            raise mixed_axis(axis, "padded with positions that have no scale")
        shape = [size + sum(pair) for size, pair in zip(source.shape, widths, strict=True)]
        return TensorInfo(shape, source.dtype, source.quantization)

    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[Part]:
        (source,) = sources
        parts, rest = [], View.contiguous(result.shape)
        # As in NumPy, a corner takes the constant of its last padded axis.
        for axis, ((before, after), bits) in reversed(list(enumerate(self.sides(source)))):
            borders = rest.narrow(axis, 0, before), rest.narrow(axis, before + source.shape[axis], after)
            for border, constant in zip(borders, bits, strict=True):
                parts.append(Part(constant, View(border.shape, (0,) * result.ndim), border))
            rest = rest.narrow(axis, before, source.shape[axis])
        return [Part(0, View.contiguous(source.shape), rest), *parts]


def _pairs(what: str, values: Any) -> tuple[tuple[Any, Any], ...]:
    try:
        table = np.array(values, dtype=object, ndmin=2)
        return tuple(map(tuple, np.broadcast_to(table, (len(table), 2)))) if table.size else ()
    except ValueError:
        wanted = "a number, a pair, or a pair per axis"
        raise InvalidArgument(f"pad: {what} must be {wanted}, not {brief(values)}") from None


def _bits(constant: Any, dtype: DType) -> bytes:
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        number = constant.item() if isinstance(constant, np.generic) and constant.dtype != dtype else constant
        if isinstance(number, bytes | numbers.Number | np.generic):
            bits = number if isinstance(number, bytes) else np.array(number, dtype).tobytes()
            if len(bits) == dtype.itemsize:
                return bits
    raise InvalidArgument(f"the constant {brief(constant)} is not a value of {dtype}")


@dataclass(frozen=True, init=False)
class Take(Operator):
    """NumPy's take along an axis. The indices are part of the operator, so they are checked before anything runs."""

    data: bytes = field(repr=False)
    """The indices as little-endian int64."""
    shape: Shape
    axis: int

    def __init__(self, indices: ArrayLike, axis: int = 0) -> None:
        array = integer_array("take: indices", indices)
        vars(self).update(data=array.tobytes(), shape=array.shape, axis=integer("take: axis", axis))

    @property
    def indices(self) -> Array:
        return np.frombuffer(self.data, "<i8")

    @property
    def structure(self) -> Hashable:
        return self.shape, self.axis

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        (source,) = sources
        axis, indices, quantization = normal_axis(self.axis, source.ndim), self.indices, source.quantization
        size = source.shape[axis]
        if (outside := (indices < -size) | (indices >= size)).any():
            raise BadIndex(f"index {indices[outside.argmax()]} is out of range for axis {axis}, whose size is {size}")
        if quantization and quantization.axis == axis:
            if len(self.shape) > 1:
                raise mixed_axis(axis, f"spread over the {len(self.shape)} axes of the indices")
            quantization = quantization.picked(indices, axis if self.shape else None)
        elif quantization and quantization.axis is not None and quantization.axis > axis:
            quantization = quantization.moved(quantization.axis + len(self.shape) - 1)
        return TensorInfo((*source.shape[:axis], *self.shape, *source.shape[axis + 1 :]), source.dtype, quantization)

    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[Part]:
        shape = sources[0].shape
        axis = self.axis % len(shape)
        picks = Picks(axis, (self.indices % shape[axis])[:, None], (*shape[:axis], 1, *shape[axis + 1 :]))
        return [Part(0, View.contiguous(shape), picks=picks)]


@dataclass(frozen=True, init=False)
class Patches(Operator):
    """The stack of the boxes of one shape that start at each row of `origins`, an array of n x rank integers.

    With a `fill`, a box may reach outside the tensor.
    """

    data: bytes = field(repr=False)
    """The origins as little-endian int64."""
    count: int
    shape: Shape
    fill: Number | None

    def __init__(self, origins: ArrayLike, shape: Sequence[int], fill: Any = None) -> None:
        shape, array = integers("patches: shape", shape), integer_array("patches: origins", origins)
        if array.shape != (0,) and array.shape[1:] != (len(shape),):
            wanted = f"n x {len(shape)} for shape {brief(shape)}"
            raise InvalidArgument(f"patches: origins of shape {brief(array.shape)} must be {wanted}")
        vars(self).update(data=array.tobytes(), count=len(array), shape=shape)
        vars(self).update(fill=None if fill is None else Number.of(fill), resamples=fill is not None and bool(shape))

    @property
    def origins(self) -> Array:
        return np.frombuffer(self.data, "<i8").reshape(self.count, len(self.shape))

    @property
    def structure(self) -> Hashable:
        return self.shape, self.count, self.resamples

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        (source,) = sources
        if self.resamples:
            if len(self.shape) != source.ndim:
                raise BadIndex(f"a patch of shape {brief(self.shape)} needs a size for each axis of {source}")
            return sampled_info(sources, (self.count, *self.shape), 0, self.fill, None)
        origins, quantization = self.origins, source.quantization
        sizes = zip(self.shape, source.shape, strict=True)
        if len(self.shape) != source.ndim or not all(0 <= size <= room for size, room in sizes):
            raise BadIndex(f"a patch of shape {brief(self.shape)} does not fit in shape {source.shape}")
        if (outside := ((origins < 0) | (origins > np.subtract(source.shape, self.shape))).any(axis=1)).any():
            number = int(outside.argmax())
            patch = f"patch {number}, of shape {self.shape} at {tuple(origins[number].tolist())}"
            raise BadIndex(f"{patch}, reaches outside shape {source.shape}")
        if quantization and (axis := quantization.axis) is not None:
            start = int(origins[0, axis]) if self.count else 0
            if (origins[:, axis] != start).any():
                raise mixed_axis(axis, "cut at different places")
            quantization = quantization.picked(slice(start, start + self.shape[axis]), axis + 1)
        return TensorInfo((self.count, *self.shape), source.dtype, quantization)

    def table_entries(self, sources: Sequence[TensorInfo]) -> int:
        return self.count * len(self.shape) ** 2 * self.resamples

    def sampling(self, sources: Sequence[TensorInfo]) -> Sampling:
        matrices = np.tile(np.eye(rank := len(self.shape), rank + 1), (self.count, 1, 1))
        matrices[..., -1] = self.origins
        which = np.zeros(self.count, np.int64)
        return sampling_of(sources[0], matrices, which, self.shape, range(rank), 0, self.fill, None)

    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[Part]:
        if self.resamples:
            return [sampled_part(self.sampling(sources), result)]
        if not self.shape:
            return [Part(0, View(result.shape, (0,)))]
        return [Part(0, View.contiguous(sources[0].shape), picks=Picks(0, self.origins, self.shape))]
