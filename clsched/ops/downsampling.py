"""The operator that reduces each block of a grid."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import ml_dtypes
import numpy as np

from clsched.errors import InvalidArgument, ResourceExhausted, brief
from clsched.formula import Builder, Formula
from clsched.ops.base import Operator, Part, check_plain, check_real, mixed_axis
from clsched.ops.reduction import window_entries
from clsched.ops.selection import Selection
from clsched.reduction import Reduction
from clsched.tensor import DType, TensorInfo, is_integer
from clsched.view import View

DownsampleMethod = Literal["mean", "min", "max", "mode", "stride"]

_MAX_RAGGED_AXES = 8  # Each doubles the launches.
_MAX_WIDE_BLOCK = 1 << 24  # The exact mean of 64-bit integers cannot be taken from tiles' partial sums.
_MAX_MODE_BLOCK = 1 << 16  # A block is read once for each different value in it.


@dataclass(frozen=True)
class Downsample(Operator):
    """TensorStore's downsample, with a factor for each axis. Blocks start at 0, and a ragged edge uses what is there.

    The dtype stays, and an integer mean rounds half to even. Methods "min" and "max" pass over NaNs, and "mode" gives
    the least of the commonest values.
    """

    factors: Sequence[int]
    method: DownsampleMethod = "mean"

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        (source,) = sources
        if not isinstance(self.method, str) or self.method not in get_args(DownsampleMethod):
            methods = "'mean', 'min', 'max', 'mode' or 'stride'"
            raise InvalidArgument(f"the method must be {methods}, not {brief(self.method)}")
        if len(self.factors) != source.ndim or not all(1 <= factor < 1 << 63 for factor in self.factors):
            wanted = f"one number of 1 or more for each axis of shape {source.shape}"
            raise InvalidArgument(f"factors {brief(self.factors)} must be {wanted}")
        if self.method != "stride":
            check_real(source.dtype)
            if self.method == "mean":
                check_plain(source)
            quantized = source.quantization.axis if source.quantization else None
            if quantized is not None and self.factors[quantized] > 1:
                raise mixed_axis(quantized, "reduced")
            if (ragged := self._ragged_axes(source)) > _MAX_RAGGED_AXES:
                raise ResourceExhausted(f"{ragged} axes with a ragged edge are over the limit of {_MAX_RAGGED_AXES}")
            block = math.prod(map(min, self.factors, source.shape))
            if self.method == "mean" and source.dtype in (np.int64, np.uint64) and block > _MAX_WIDE_BLOCK:
                raise ResourceExhausted(f"a block of {block} {source.dtype} is over the limit of {_MAX_WIDE_BLOCK}")
            if self.method == "mode" and block > _MAX_MODE_BLOCK:
                raise ResourceExhausted(f"the mode of a block of {block} is over the limit of {_MAX_MODE_BLOCK}")
        strided = self._strided(source)
        return TensorInfo(strided.shape, source.dtype, strided.quantization)

    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[Part]:
        (source,) = sources
        firsts, whole = self._strided(source).view, View.contiguous(result.shape)
        if self.method == "stride" or set(self.factors) <= {1}:
            return [Part(0, firsts)]
        formula, reduction = self.reduction(source.dtype)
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
            parts.append(Part(formula, view, dst, aggregate=reduction, reduced=source.ndim))
        return parts

    def reduction(self, dtype: DType) -> tuple[Formula, Reduction]:
        assert self.method != "stride"
        (x,) = (builder := Builder([dtype])).operands
        if self.method in ("min", "max") and not is_integer(dtype):  # A NaN becomes the value that never wins.
            limit = getattr(ml_dtypes.finfo(dtype), "min" if self.method == "max" else "max")
            infinity = np.array(math.copysign(math.inf, limit)).astype(dtype)
            x = x.call(f"f{self.method}", x.literal(float(infinity if np.isinf(infinity) else limit)))
        return builder.formula(x), Reduction(self.method, dtype)

    def table_entries(self, sources: Sequence[TensorInfo]) -> int:
        return window_entries(sources[0]) + (1024 << self._ragged_axes(sources[0]))

    def _strided(self, source: TensorInfo) -> Selection:
        return Selection.whole(source).index([slice(None, None, factor) for factor in self.factors])

    def _ragged_axes(self, source: TensorInfo) -> int:
        pairs = zip(source.shape, self.factors, strict=True)
        return 0 if self.method == "stride" else sum(size > factor and size % factor > 0 for size, factor in pairs)
