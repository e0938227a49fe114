"""Operators that reduce whole axes, as NumPy's functions of the same names do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from clsched.errors import InvalidArgument, brief
from clsched.formula import Builder, Formula, Term, order_key
from clsched.ops.base import Operator, Part, check_plain, check_real, mixed_axis
from clsched.reduction import Method, Reduction
from clsched.tensor import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    UINT64,
    DType,
    Shape,
    TensorInfo,
    integers,
    is_integer,
    normal_axes,
)
from clsched.view import View

MAX_QUANTILES = 1024

AxisOrAxes = int | Sequence[int] | None


@dataclass(frozen=True, init=False)
class Reducer(Operator):
    """Reduces some axes, or with None all of them. With `skip_nan` it is NumPy's function whose name begins `nan`."""

    method: ClassVar[Method]
    of_nothing: ClassVar[float | None] = math.nan
    """Its result for no elements, if it has one."""
    axis: tuple[int, ...] | None
    keepdims: bool
    skip_nan: bool

    def __init__(self, axis: AxisOrAxes = None, *, keepdims: bool = False, skip_nan: bool = False) -> None:
        axes = None if axis is None else integers(f"{self.name}: axis", axis)
        vars(self).update(axis=axes, keepdims=bool(keepdims), skip_nan=bool(skip_nan))

    def axes(self, source: TensorInfo) -> Sequence[int]:
        return range(source.ndim) if self.axis is None else sorted(normal_axes(self.axis, source.ndim))

    def reduction(self, dtype: DType) -> tuple[Formula, Reduction]:
        """What it makes of each element, and how it reduces those."""
        skips = self.skip_nan and not is_integer(dtype)
        (x,) = (builder := Builder([dtype])).operands
        return builder.formula(self._element(x, skips)), Reduction(self.method, self._dtype(dtype), skips)

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        (source,) = sources
        check_real(source.dtype)
        if not isinstance(self, Min | Max):  # Scales are positive, so stored values are in the order of real ones.
            check_plain(source)
        axes, quantization = self.axes(source), source.quantization
        if self.of_nothing is None and (empty := [a for a in axes if not source.shape[a]]):
            raise InvalidArgument(f"axis {empty[0]} of shape {source.shape} is empty, so it has no {self.name}")
        if quantization and (axis := quantization.axis) is not None:
            if axis in axes:
                raise mixed_axis(axis, "reduced")
            quantization = quantization.moved(axis - sum(a < axis and not self.keepdims for a in axes))
        shape = [1 if a in axes else n for a, n in enumerate(source.shape) if self.keepdims or a not in axes]
        return TensorInfo(shape, self._dtype(source.dtype), quantization)

    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[Part]:
        (source,) = sources
        if not source.size:
            return [Part(np.array(self.of_nothing).astype(result.dtype).tobytes(), View((result.size,), (0,)))]
        formula, reduction = self.reduction(source.dtype)
        return [Part.reducing(formula, source.shape, self.axes(source), reduction)]

    def table_entries(self, sources: Sequence[TensorInfo]) -> int:
        return window_entries(sources[0])

    def _element(self, x: Term, skips_nan: bool) -> Term:
        return x

    def _dtype(self, source: DType) -> DType:
        return FLOAT64 if is_integer(source) else source


class Min(Reducer):
    """NumPy's min. A NaN gives NaN."""

    method, of_nothing = "min", None

    def _dtype(self, source: DType) -> DType:
        return source


class Max(Reducer):
    """NumPy's max. A NaN gives NaN."""

    method, of_nothing = "max", None

    def _dtype(self, source: DType) -> DType:
        return source


class Sum(Reducer):
    """NumPy's sum. That of floats is within 1e-6 of the sum of their magnitudes."""

    method, of_nothing = "sum", 0

    def _dtype(self, source: DType) -> DType:
        return (UINT64 if source.kind == "u" else INT64) if is_integer(source) else source


class Mean(Reducer):
    """NumPy's mean, from the same sum."""

    method = "mean"


@dataclass(frozen=True, init=False)
class Var(Reducer):
    """NumPy's var. It takes one pass, in float64, and is accurate for data far from zero."""

    method: ClassVar[Method] = "var"
    ddof: float

    def __init__(
        self, axis: AxisOrAxes = None, *, ddof: float = 0, keepdims: bool = False, skip_nan: bool = False
    ) -> None:
        super().__init__(axis, keepdims=keepdims, skip_nan=skip_nan)
        if not isinstance(ddof, Real) or not abs(ddof) < 1 << 63:
            raise InvalidArgument(f"{self.name}: ddof must be a finite number, not {brief(ddof)}")
        vars(self)["ddof"] = float(ddof)

    def reduction(self, dtype: DType) -> tuple[Formula, Reduction]:
        formula, reduction = super().reduction(dtype)
        return formula, reduction._replace(ddof=self.ddof)


class Std(Var):
    """NumPy's std, from the same variance."""

    method = "std"


class ArgMax(Reducer):
    """NumPy's argmax: the first of equal values, or of NaNs. Several axes count as one, in row-major order.

    With `skip_nan`, nothing but NaNs gives -1.
    """

    name, method, of_nothing = "argmax", "argmax", None

    def _element(self, x: Term, skips_nan: bool) -> Term:
        key = order_key(x if is_integer(x.dtype) or x.dtype == FLOAT64 else x.astype(FLOAT32))
        return key + key.literal(1) if skips_nan else key  # A NaN's key goes round from the last to the first.

    def _dtype(self, source: DType) -> DType:
        return INT64


class ArgMin(ArgMax):
    """NumPy's argmin, likewise."""

    name = "argmin"

    def _element(self, x: Term, skips_nan: bool) -> Term:
        if is_integer(x.dtype):
            return super()._element(x.call("invert"), skips_nan)
        return super()._element(x.astype(FLOAT64 if x.dtype == FLOAT64 else FLOAT32).call("negative"), skips_nan)


class AnyOf(Reducer):
    """NumPy's any."""

    name, of_nothing = "any", 0
    method: ClassVar[Method] = "max"

    def _element(self, x: Term, skips_nan: bool) -> Term:
        return x.astype(BOOL)

    def _dtype(self, source: DType) -> DType:
        return BOOL


class AllOf(AnyOf):
    """NumPy's all."""

    name, method, of_nothing = "all", "min", 1


class Selector(Reducer):
    """A reducer that finds values by their ranks. That takes several steps, which graph/quantiles.py spells out."""

    method = "select"
    q: tuple[float, ...] = (0.5,)
    q_shape: Shape = ()

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        each = super().infer(*sources)
        return TensorInfo(self.q_shape + each.shape, each.dtype)


class Median(Selector):
    """NumPy's median."""


@dataclass(frozen=True, init=False)
class Quantile(Selector):
    """NumPy's quantile, by its default method. `q` is a number or an array, whose axes come first in the result."""

    q: tuple[float, ...]
    q_shape: Shape
    q_dtype: str
    """As in NumPy, "int64" keeps the tensor's dtype, and "float64" gives that. It is empty for Python's float."""

    def __init__(
        self, q: ArrayLike, axis: AxisOrAxes = None, *, keepdims: bool = False, skip_nan: bool = False
    ) -> None:
        super().__init__(axis, keepdims=keepdims, skip_nan=skip_nan)
        try:
            given = np.asarray(q)
        except ValueError:
            given = np.array(None)
        if given.dtype.kind not in "biuf" or not np.all((given >= 0) & (given <= 1)):
            raise InvalidArgument(f"quantile: q must be numbers from 0 to 1, not {brief(q)}")
        if given.size > MAX_QUANTILES:
            raise InvalidArgument(f"quantile: {given.size} values of q are over the limit of {MAX_QUANTILES}")
        q_dtype = "" if type(q) is float else "float64" if given.dtype.kind == "f" else "int64"
        vars(self).update(q=tuple(given.astype(float).ravel().tolist()), q_shape=given.shape, q_dtype=q_dtype)

    def _dtype(self, source: DType) -> DType:
        return {"": super()._dtype(source), "int64": source, "float64": FLOAT64}[self.q_dtype]


def window_entries(source: TensorInfo) -> int:
    """A plan lists every window, and a reduction's result says nothing of how many. Tiles bound their number."""
    return min(source.nbytes >> 20, 4096)
