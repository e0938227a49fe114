"""What a device can do to elements on their way from a source to a destination. These are plain values."""

from enum import Enum
from typing import Literal, NamedTuple

import ml_dtypes
import numpy as np

from clsched.tensor import DType, Shape

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def is_integer(dtype: DType) -> bool:
    """Bool counts as one. The kinds of ml_dtypes' floats vary, so all other real dtypes are floats."""
    return dtype.kind in "biu"


def is_float8(dtype: DType) -> bool:
    return dtype.itemsize == 1 and not is_integer(dtype)


class Formula(Enum):
    """Each operation is rounded by itself."""

    NONE = "x"
    RESCALE = "x * a + b"
    DEQUANTIZE = "(x - b) * a"
    QUANTIZE = "x / a + b, with the quotient rounded to an integer if the result is one"


class Conversion(NamedTuple):
    """One element from each. With no formula it is a cast, which truncates a float on its way to an integer."""

    source: DType
    result: DType
    formula: Formula = Formula.NONE
    precision: DType = FLOAT32
    """That of the formula."""
    terms: bytes = b""
    """The formula's (a, b) in its precision: one pair, or a pair for each position along an axis."""
    saturates: bool = False
    """Whether it rounds to an integer, and stops at a float8's largest value."""
    parameter: int | None = None
    """The value of the graph whose operator gives the terms anew for each run."""

    @property
    def needs_float64(self) -> bool:
        return FLOAT64 in (self.source, self.result, self.precision)

    @property
    def lossless(self) -> bool:
        """Whether it is a cast that keeps every value."""
        source, result = self.source, self.result
        if self.formula is not Formula.NONE or (result.kind == "f" and source.kind in "iu" and source.itemsize == 8):
            return False
        if result in (FLOAT32, FLOAT64) and not is_integer(source):
            return source.itemsize < result.itemsize
        return is_integer(source) and not is_float8(result) and result.kind != "V" and np.can_cast(source, result)

    def then(self, following: "Conversion") -> "Conversion | None":
        """One conversion that gives the same bits as these two, if there is one."""
        if self.result != following.source:
            return None
        # A float truncates on its way to an integer and an integer wraps, so a change of kind would matter there.
        same_way = is_integer(self.source) == is_integer(self.result) or not is_integer(following.result)
        if self.lossless and (same_way or following.formula is not Formula.NONE):
            merged = following._replace(source=self.source)
        elif self.formula is not Formula.NONE and self.result == self.precision and following.formula is Formula.NONE:
            # A kernel that writes float64 also computes in it, and would lose the formula's float32 roundings.
            if is_integer(following.result) or following.result.itemsize > self.precision.itemsize:
                return None
            merged = self._replace(result=following.result, saturates=False)
        else:
            return None
        # The kernels between narrow dtypes are built without float64.
        return None if merged.needs_float64 and max(merged.source.itemsize, merged.result.itemsize) < 4 else merged


class Stencil(NamedTuple):
    """The elements that go into one result, as strides from the first of them."""

    shape: Shape = ()
    strides: tuple[int, ...] = ()


class Reduction(NamedTuple):
    """One element from each place of a stencil. A mean whose result is an integer is exact, and rounds half to even."""

    method: Literal["min", "max", "sum", "mean"]
    source: DType
    result: DType
    skips_nan: bool = False
    stencil: Stencil = Stencil()
    members: int = 0
    """If the stencil covers partial sums, this is how many elements went into them all."""

    @property
    def needs_float64(self) -> bool:
        return self.method in ("sum", "mean") and FLOAT64 in (self.source, self.result)

    def after(self, conversion: Conversion) -> "Reduction | None":
        """One reduction that reads the conversion's source, if that is as good."""
        if self.method in ("min", "max") or conversion.result != self.source or not conversion.lossless:
            return None
        if is_integer(conversion.source):
            reads_it = is_integer(self.result) or self.result in (FLOAT32, FLOAT64)
        else:
            reads_it = self.result == FLOAT32 and conversion.source not in UNREDUCIBLE
        return self._replace(source=conversion.source) if reads_it else None


class Counting(NamedTuple):
    """Adds the histogram of a stencil's elements to the int64 counts in the destination."""

    source: DType
    edges: bytes
    """Bin i has edges[i] <= x < edges[i + 1], and the last bin its upper edge too."""
    precision: DType
    """That of the edges, and of their comparison with the elements."""
    stencil: Stencil = Stencil()

    @property
    def needs_float64(self) -> bool:
        return self.source == FLOAT64


Compute = Conversion | Reduction | Counting

UNREDUCIBLE = tuple(map(np.dtype, (ml_dtypes.float8_e8m0fnu, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz)))
"""One has no zero, and the others have their NaN among the numbers, where the reducing kernels cannot order it."""
