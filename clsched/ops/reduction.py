"""Operators that make each element of their result from many: min, max, sum, mean, downsample and histogram."""

import itertools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Literal

import numpy as np

from clsched.compute import FLOAT64, UNREDUCIBLE, Counting, Reduction, is_integer
from clsched.errors import InvalidArgument, ResourceExhausted, brief
from clsched.ops.base import Operator, Part, check_plain, check_real, mixed_axis
from clsched.ops.selection import Selection
from clsched.tensor import DTYPES, Array, DType, TensorInfo, integer, integers, normal_axes
from clsched.view import View

MAX_BINS = 1 << 20

_MAX_RAGGED_AXES = 8  # Each doubles the launches.
_MAX_WIDE_BLOCK = 1 << 24  # The exact mean of 64-bit integers cannot be taken from partial sums.


@dataclass(frozen=True, init=False)
class Reducer(Operator):
    """Reduces some axes, or with None all of them."""

    method: ClassVar[Literal["min", "max", "sum", "mean"]]
    axis: tuple[int, ...] | None
    keepdims: bool

    def __init__(self, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> None:
        axes = None if axis is None else integers(f"{self.name}: axis", axis)
        vars(self).update(axis=axes, keepdims=bool(keepdims))

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        (source,) = sources
        _check_reducible(source, self.method)
        axes, quantization = self._axes(source), source.quantization
        if self.method in ("min", "max") and (empty := [a for a in axes if not source.shape[a]]):
            raise InvalidArgument(f"axis {empty[0]} of shape {source.shape} is empty, so it has no {self.method}")
        if quantization and (axis := quantization.axis) is not None:
            if axis in axes:
                raise mixed_axis(axis, "reduced")
            quantization = quantization.moved(axis - sum(a < axis and not self.keepdims for a in axes))
        shape = [1 if a in axes else n for a, n in enumerate(source.shape) if self.keepdims or a not in axes]
        return TensorInfo(shape, self._dtype(source.dtype), quantization)

    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[Part]:
        (source,) = sources
        if not source.size:
            nothing = np.array(np.nan if self.method == "mean" else 0).astype(result.dtype)
            return [Part(nothing.tobytes(), View(result.shape, (0,) * result.ndim))]
        return [Part.reducing(source.shape, self._axes(source), Reduction(self.method, source.dtype, result.dtype))]

    def table_entries(self, sources: Sequence[TensorInfo]) -> int:
        return _window_entries(sources[0])

    def _axes(self, source: TensorInfo) -> Sequence[int]:
        return range(source.ndim) if self.axis is None else normal_axes(self.axis, source.ndim)

    def _dtype(self, source: DType) -> DType:
        if not is_integer(source) or self.method in ("min", "max"):
            return source
        return FLOAT64 if self.method == "mean" else DTYPES["uint64" if source.kind == "u" else "int64"]


class Min(Reducer):
    """NumPy's min. A NaN gives NaN."""

    method = "min"


class Max(Reducer):
    """NumPy's max. A NaN gives NaN."""

    method = "max"


class Sum(Reducer):
    """NumPy's sum. That of floats is within 1e-6 of the sum of their magnitudes."""

    method = "sum"


class Mean(Reducer):
    """NumPy's mean, from the same sum."""

    method = "mean"


@dataclass(frozen=True)
class Downsample(Operator):
    """TensorStore's downsample, with a factor for each axis. Blocks start at 0, and a ragged edge uses what is there.

    The dtype stays, and an integer mean rounds half to even. Methods "min" and "max" pass over NaNs.
    """

    factors: Sequence[int]
    method: Literal["mean", "min", "max", "stride"] = "mean"

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        (source,) = sources
        if not isinstance(self.method, str) or self.method not in ("mean", "min", "max", "stride"):
            raise InvalidArgument(f"the method must be 'mean', 'min', 'max' or 'stride', not {brief(self.method)}")
        if len(self.factors) != source.ndim or not all(1 <= factor < 1 << 63 for factor in self.factors):
            wanted = f"one number of 1 or more for each axis of shape {source.shape}"
            raise InvalidArgument(f"factors {brief(self.factors)} must be {wanted}")
        if self.method != "stride":
            _check_reducible(source, self.method)
            quantized = source.quantization.axis if source.quantization else None
            if quantized is not None and self.factors[quantized] > 1:
                raise mixed_axis(quantized, "reduced")
            if (ragged := self._ragged_axes(source)) > _MAX_RAGGED_AXES:
                raise ResourceExhausted(f"{ragged} axes with a ragged edge are over the limit of {_MAX_RAGGED_AXES}")
            block = math.prod(map(min, self.factors, source.shape))
            if self.method == "mean" and source.dtype in (np.int64, np.uint64) and block > _MAX_WIDE_BLOCK:
                raise ResourceExhausted(f"a block of {block} {source.dtype} is over the limit of {_MAX_WIDE_BLOCK}")
        strided = self._strided(source)
        return TensorInfo(strided.shape, source.dtype, strided.quantization)

    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[Part]:
        (source,) = sources
        firsts, whole = self._strided(source).view, View.contiguous(result.shape)
        if self.method == "stride" or set(self.factors) <= {1}:
            return [Part(0, firsts)]
        reduction = Reduction(self.method, source.dtype, source.dtype, skips_nan=True)
        # Along each axis there are whole blocks, then perhaps a ragged one: each as (first, count, extent).
        runs = [
            [run for run in ((0, size // factor, factor), (size // factor, 1, size % factor)) if run[1] and run[2]]
            for size, factor in zip(source.shape, self.factors, strict=True)
        ]
        parts = []
        for choice in itertools.product(*runs):
            src, dst = firsts, whole
            for axis, (first, count, _) in enumerate(choice):
                src, dst = src.narrow(axis, first, count), dst.narrow(axis, first, count)
            block = tuple(extent for _, _, extent in choice)
            view = View(src.shape + block, src.strides + View.contiguous(source.shape).strides, src.offset)
            parts.append(Part(0, view, dst, compute=reduction, reduced=source.ndim))
        return parts

    def table_entries(self, sources: Sequence[TensorInfo]) -> int:
        return _window_entries(sources[0]) + (1024 << self._ragged_axes(sources[0]))

    def _strided(self, source: TensorInfo) -> Selection:
        return Selection.whole(source).index([slice(None, None, factor) for factor in self.factors])

    def _ragged_axes(self, source: TensorInfo) -> int:
        pairs = zip(source.shape, self.factors, strict=True)
        return 0 if self.method == "stride" else sum(size > factor and size % factor > 0 for size, factor in pairs)


@dataclass(frozen=True, init=False)
class Histogram(Operator):
    """The counts of NumPy's histogram, as int64, for a number of equal bins over a range."""

    bins: int
    range: tuple[float, float]
    range_dtype: str
    """That of the ends that are NumPy's scalars, which moves NumPy's edges by a rounding. It is empty if none is."""

    def __init__(self, bins: int, range: Sequence[float]) -> None:
        bins = integer("histogram: bins", bins)
        if not 1 <= bins <= MAX_BINS:
            raise InvalidArgument(f"histogram: bins must be from 1 to {MAX_BINS}, not {brief(bins)}", "BAD_BINS")
        try:
            ends: list[Any] = [np.asarray(end)[()] if hasattr(end, "__array__") else end for end in range]
            dtypes = (end.dtype for end in ends if not isinstance(end, Real))
            if any(dtype not in DTYPES.values() or dtype.kind == "c" for dtype in dtypes):
                raise TypeError
            low, high = map(float, ends)
        except (TypeError, ValueError, AttributeError, OverflowError):
            low = high = math.nan
        if not -math.inf < low <= high < math.inf:
            raise InvalidArgument(f"histogram: the range must be two finite numbers in order, not {brief(range)}")
        typed = [end for end in ends if isinstance(end, np.generic)]
        vars(self).update(bins=bins, range=(low, high), range_dtype=np.result_type(*typed).name if typed else "")

    @staticmethod
    def typed_ends(range: Sequence[float], dtype: DType) -> list[Any]:
        """The ends as they were given. One that the dtype cannot hold exactly was a Python number."""
        with np.errstate(all="ignore"):
            cast = np.array(range).astype(dtype)
        return [typed if float(typed) == end else end for typed, end in zip(cast, range, strict=True)]

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        check_plain(sources[0])
        self._edges(sources[0].dtype)
        return TensorInfo((self.bins,), np.int64)

    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[Part]:
        (source,) = sources
        edges = self._edges(source.dtype)
        counting = Counting(source.dtype, edges.tobytes(), edges.dtype)
        return [Part(bytes(8), View(result.shape, (0,))), Part.reducing(source.shape, range(source.ndim), counting)]

    def table_entries(self, sources: Sequence[TensorInfo]) -> int:
        return self.bins + _window_entries(sources[0]) * (1 + self.bins // 1024)

    def _edges(self, source: DType) -> Array:
        """NumPy rounds the edges to a float tensor's dtype. Where it refuses that as too coarse, they are float64."""
        ends: Any = self.typed_ends(self.range, DTYPES[self.range_dtype]) if self.range_dtype else self.range
        for dtype, given in ((FLOAT64 if source.kind == "b" else source, ends), (FLOAT64, self.range)):
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                try:
                    edges = np.histogram_bin_edges(np.empty(0, dtype), self.bins, given)
                except (ValueError, TypeError):
                    continue
                for at, end in ((0, given[0]), (-1, given[1])):
                    if type(end) is float and given[0] != given[1]:  # NumPy compares such an end in the tensor's dtype.
                        edges[at] = end if is_integer(dtype) else dtype.type(end)
                if np.isfinite(edges).all() and (edges[:-1] < edges[1:]).all():
                    return edges
        raise InvalidArgument(f"the range {self.range} cannot be divided into {self.bins} bins", "BAD_BINS")


def _check_reducible(source: TensorInfo, method: str) -> None:
    if method in ("min", "max"):  # Scales are positive, so stored values are in the order of real ones.
        check_real(source.dtype)
    else:
        check_plain(source)
    if source.dtype in UNREDUCIBLE:
        raise InvalidArgument(f"{source.dtype} cannot be reduced; use astype('bfloat16') first", "BAD_DTYPE")


def _window_entries(source: TensorInfo) -> int:
    """A plan lists every window, and a reduction's result says nothing of how many. Tiles bound their number."""
    return min(source.nbytes >> 20, 4096)
