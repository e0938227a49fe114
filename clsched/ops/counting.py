"""Operators that count elements by their values: histogram and bincount."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from clsched.errors import InvalidArgument, brief
from clsched.formula import Builder, Constant
from clsched.ops.base import Operator, Part, check_plain
from clsched.ops.reduction import window_entries
from clsched.reduction import Counting
from clsched.tensor import DTYPES, FLOAT64, INT64, Array, DType, TensorInfo, broadcast_shape, integer, is_integer
from clsched.view import View

MAX_BINS = 1 << 20
MAX_LABELS = 1 << 30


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
        builder, counting = Builder([source.dtype]), Counting(self.bins, Constant.of(self._edges(source.dtype)))
        formula = builder.formula(*builder.operands)
        return [_zeros(result), Part.reducing(formula, source.shape, range(source.ndim), counting)]

    def table_entries(self, sources: Sequence[TensorInfo]) -> int:
        return self.bins + window_entries(sources[0])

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


@dataclass(frozen=True)
class Bincount(Operator):
    """How often each label from 0 to `length` - 1 occurs, as int64. Other labels are ignored.

    With a second tensor, which broadcasts to the first, it gives the sum of those weights for each label, as float64.
    """

    variadic = True
    length: int

    @property
    def kept(self) -> int:
        """How many of the first axes are counted apart."""
        return 0

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        labels, *weights = sources
        for source in sources:
            check_plain(source)
        if not 0 <= self.length <= MAX_LABELS:
            raise InvalidArgument(f"the length must be from 0 to {MAX_LABELS}, not {brief(self.length)}", "BAD_BINS")
        if not is_integer(labels.dtype):
            raise InvalidArgument(f"the labels must be integers, not {labels.dtype}", "BAD_DTYPE")
        if len(weights) > 1 or broadcast_shape([source.shape for source in sources]) != labels.shape:
            raise InvalidArgument(f"takes one tensor of weights, which broadcasts to shape {labels.shape}", "BAD_SHAPE")
        return TensorInfo((*labels.shape[: self.kept], self.length), FLOAT64 if weights else INT64)

    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[Part]:
        labels, *weights = (builder := Builder([source.dtype for source in sources])).operands
        formula, shape = builder.formula(labels, *[each.astype(FLOAT64) for each in weights]), sources[0].shape
        return [_zeros(result), Part.reducing(formula, shape, range(self.kept, len(shape)), Counting(self.length))]

    def table_entries(self, sources: Sequence[TensorInfo]) -> int:
        return window_entries(sources[0])


def _zeros(result: TensorInfo) -> Part:
    return Part(bytes(8), View((result.size,), (0,)))
