"""What one launch of a reduction computes, whatever its geometry: the struct of reduction.cl."""

import struct
from typing import NamedTuple

import ml_dtypes
import numpy as np

from clsched.compute import Reduction, is_integer
from clsched.kernels.formats import bits_of, pack_format
from clsched.kernels.layout import divisor
from clsched.tensor import DType


class SourceAxis(NamedTuple):
    size: int
    src: int
    """In elements, and never negative."""
    dst: int
    """In bytes."""
    reduced: bool


class Arithmetic(NamedTuple):
    reduction: Reduction
    source: DType
    result: DType
    """Either may be the dtype of partial results, and not the reduction's own."""
    divide_by: int = 1

    @property
    def method(self) -> str:
        """As it stands in a kernel's name."""
        if self.reduction.method in ("min", "max"):
            return "greatest"
        return "sum" if is_integer(self.source) else "float_sum"

    def pack(self) -> bytes:
        source, result, count = self.source, self.result, self.divide_by
        small = is_integer(result) and result == source and 1 < count < 1 << 31 - 8 * min(source.itemsize, 3)
        head = struct.pack("=4Q", count, *_key_terms(self.reduction, source))
        tail = struct.pack("=4I", *(divisor(count) if small else (0, 0, 0)), result.itemsize)
        return head + pack_format(source) + pack_format(result) + tail


def _key_terms(reduction: Reduction, dtype: DType) -> tuple[int, int, int]:
    """The `neutral`, `flip` and `rotation` of reduction.cl."""
    if reduction.method in ("sum", "mean"):
        return 0, 0, 0
    width, least = 8 * dtype.itemsize, reduction.method == "min"
    ones, sign = (1 << width) - 1, 0 if dtype.kind in "bu" else 1 << width - 1
    flip = sign ^ (ones if least else 0)
    neutral, rotation = flip, 0
    if not is_integer(dtype):
        # Above the largest magnitude that is no NaN, all are NaNs. As keys they lie beyond both ends of the numbers.
        finite = bits_of(ml_dtypes.finfo(dtype).max, dtype)
        largest = finite + bool(np.isinf(np.asarray(np.inf).astype(dtype)))
        neutral, nans = largest | (0 if least else sign), sign - 1 - largest
        rotation = ((nans if reduction.skips_nan else -nans) & ones) << max(32 - width, 0)
    repeat = (1 << 64) // ones if width < 64 else 1
    return neutral * repeat, flip * repeat, rotation
