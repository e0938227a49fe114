"""Operators that take values at positions which a matrix gives: resample, sample and resize."""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from clsched.errors import BadIndex, InvalidArgument, brief
from clsched.formula import Builder
from clsched.ops.base import Operator, Part, check_plain, check_real, integer_array, mixed_axis
from clsched.ops.conversion import precision, real_dtype, saturated
from clsched.ops.elementwise import Number
from clsched.sampling import Sampling
from clsched.tensor import BOOL, Array, DType, Shape, TensorInfo, integer, integers, is_integer, is_masked
from clsched.view import View

Mode = Literal["constant", "edge"]

_MOST_AXES = 3  # That are interpolated along.


@dataclass(frozen=True, init=False)
class Resample(Operator):
    """The result at index i is the source at the position `matrix @ (*i, 1)` along its last axes, one for each row.

    Its other axes are carried along in front. A stack of matrices gives a result for each, along a new first axis.
    """

    resamples = True
    data: bytes = field(repr=False)
    """The matrices as float64."""
    matrix_shape: Shape
    shape: Shape
    order: int
    fill: Number | None
    """It is None for the mode "edge"."""
    dtype: DType | None

    def __init__(
        self,
        matrix: ArrayLike,
        shape: Sequence[int],
        *,
        order: int = 1,
        mode: Mode = "constant",
        fill: Any = 0,
        dtype: DTypeLike | None = None,
    ) -> None:
        try:
            shape = integers("shape", shape)
            array = _matrices(matrix, len(shape))
            if not isinstance(mode, str) or mode not in ("constant", "edge"):
                raise InvalidArgument(f"the mode must be 'constant' or 'edge', not {brief(mode)}")
            vars(self).update(data=array.tobytes(), matrix_shape=array.shape, shape=shape, order=_order(order))
            vars(self).update(fill=Number.of(fill) if mode == "constant" else None, _is_whole=not (array % 1).any())
        except InvalidArgument as error:
            raise error.within(self.name) from None
        vars(self)["dtype"] = None if dtype is None else real_dtype(self.name, dtype)

    @property
    def matrices(self) -> Array:
        return np.frombuffer(self.data).reshape(-1, *self.matrix_shape[-2:])

    @property
    def which(self) -> Array:
        return np.zeros(len(self.matrices), np.int64)

    @property
    def structure(self) -> Hashable:
        return self.matrix_shape, self.shape, self.order, vars(self)["_is_whole"], self.fill is None, str(self.dtype)

    def with_shape(self, shape: Shape) -> "Resample":
        vars(other := copy.copy(self))["shape"] = shape
        return other

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        first, rows = sources[0], self.matrix_shape[-2]
        if rows > first.ndim:
            raise InvalidArgument(f"a matrix of {rows} rows needs as many axes, and the tensor is {first}", "BAD_SHAPE")
        for source in sources:
            check_alike(source, first)
            if source.shape[:-rows] != first.shape[:-rows]:
                difference = f"shapes {first.shape} and {source.shape} may differ only along the last {rows} axes"
                raise InvalidArgument(difference, "BAD_SHAPE")
        shape = *self.matrix_shape[:-2], *first.shape[:-rows], *self.shape
        return sampled_info(sources, shape, self.order, self.fill, self.dtype)

    def table_entries(self, sources: Sequence[TensorInfo]) -> int:
        return len(self.matrices) * (sources[0].ndim + len(self.shape)) * sources[0].ndim

    def sampling(self, sources: Sequence[TensorInfo]) -> Sampling:
        source, given = sources[0], self.matrices
        carried = source.ndim - given.shape[1]
        matrices = np.zeros((len(given), source.ndim, carried + given.shape[2]))
        matrices[:, :carried, :carried], matrices[:, carried:, carried:] = np.eye(carried), given
        shape, axes = (*source.shape[:carried], *self.shape), range(carried, source.ndim)
        order = 0 if vars(self)["_is_whole"] else self.order
        return sampling_of(source, matrices, self.which, shape, axes, order, self.fill, self.dtype)

    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[Part]:
        return [sampled_part(self.sampling(sources), result)]


@dataclass(frozen=True, init=False)
class Sample(Resample):
    """A Resample in which matrix n applies to source `which[n]`. The sources may differ in size."""

    variadic = True
    picks: bytes = field(repr=False)
    """`which`, as int64."""

    def __init__(self, which: ArrayLike, matrices: ArrayLike, shape: Sequence[int], **options: Any) -> None:
        super().__init__(matrices, shape, **options)
        picks = integer_array("sample: which", which)
        if picks.ndim != 1 or picks.shape != self.matrix_shape[:-2]:
            given = f"`which` has shape {brief(picks.shape)} and the matrices {brief(self.matrix_shape)}"
            raise InvalidArgument(f"sample: it takes a list with a tensor's number for each matrix, but {given}")
        vars(self)["picks"] = picks.tobytes()

    @property
    def which(self) -> Array:
        return np.frombuffer(self.picks, np.int64)

    def check_picks(self, count: int) -> None:
        if (outside := (self.which < 0) | (self.which >= count)).any():
            raise BadIndex(f"there is no tensor {self.which[outside.argmax()]} in a list of {count}")

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        self.check_picks(len(sources))
        return super().infer(*sources)


@dataclass(frozen=True, init=False)
class Resize(Operator):
    """The same extent in another number of samples, as PyTorch's `interpolate` with `align_corners=False`."""

    resamples = True
    shape: Shape
    order: int
    dtype: DType | None

    def __init__(self, shape: Sequence[int], *, order: int = 1, dtype: DTypeLike | None = None) -> None:
        vars(self).update(shape=integers("resize: shape", shape), order=_order(order))
        vars(self)["dtype"] = None if dtype is None else real_dtype(self.name, dtype)

    @property
    def structure(self) -> Hashable:
        return self.shape, self.order, str(self.dtype)

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        (source,) = sources
        if len(self.shape) != source.ndim or not source.ndim:
            raise InvalidArgument(f"shape {brief(self.shape)} needs a size for each axis of {source}", "BAD_SHAPE")
        if len(self._changed(source)) > _MOST_AXES:
            raise InvalidArgument(f"from {source.shape} to {self.shape}, over {_MOST_AXES} axes change", "BAD_SHAPE")
        return sampled_info(sources, self.shape, self.order, None, self.dtype)

    def sampling(self, sources: Sequence[TensorInfo]) -> Sampling:
        (source,) = sources
        steps, changed = np.divide(source.shape, np.maximum(self.shape, 1)), self._changed(source)
        matrices, which = np.column_stack([np.diag(steps), (steps - 1) / 2])[None], np.zeros(1, np.int64)
        order = self.order if changed else 0
        return sampling_of(source, matrices, which, self.shape, changed or [0], order, None, self.dtype)

    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[Part]:
        return [sampled_part(self.sampling(sources), result)]

    def _changed(self, source: TensorInfo) -> list[int]:
        return [axis for axis, size in enumerate(source.shape) if size != self.shape[axis]]


def check_alike(source: TensorInfo, first: TensorInfo) -> None:
    if (source.dtype, source.ndim, source.quantization) != (first.dtype, first.ndim, first.quantization):
        raise InvalidArgument(f"the tensors must have one dtype, rank and quantization, unlike {first} and {source}")


def sampled_info(
    sources: Sequence[TensorInfo], shape: Shape, order: int, fill: Number | None, dtype: DType | None
) -> TensorInfo:
    """Checks what all resampling operators have in common."""
    source = sources[0]
    check_plain(source) if order or dtype is not None else check_real(source.dtype)
    if source.quantization and source.quantization.axis is not None:
        raise mixed_axis(source.quantization.axis, "resampled")
    result = TensorInfo(shape, source.dtype if dtype is None else dtype, source.quantization)
    if order and BOOL in (source.dtype, result.dtype):
        raise InvalidArgument(
            "bools have no values between them; take the nearest, which is order=0, or convert them", "BAD_DTYPE"
        )
    if fill is None and result.size and not all(each.size for each in sources):
        raise InvalidArgument("an empty tensor has no edge to take values from", "BAD_SHAPE")
    if fill is not None and is_integer(result.dtype):
        low, high = (0, 1) if result.dtype == BOOL else (np.iinfo(result.dtype).min, np.iinfo(result.dtype).max)
        if not low <= (number := _exact(fill)) <= high or number % 1:
            raise InvalidArgument(f"the fill {brief(number)} is not a value of {result.dtype}", "BAD_NUMBER")
    return result


def sampling_of(
    source: TensorInfo,
    matrices: Array,
    which: Array,
    shape: Shape,
    axes: Sequence[int],
    order: int,
    fill: Number | None,
    dtype: DType | None,
) -> Sampling:
    is_copy = not order and (dtype is None or dtype == source.dtype)
    working = source.dtype if is_copy else precision(source.dtype, source.dtype if dtype is None else dtype)
    with np.errstate(all="ignore"):
        number = fill and (int if is_integer(working) else float)(_exact(fill))
        value = None if number is None else np.array(number, working if is_integer(working) else None).astype(working)
    return Sampling(matrices, which, shape, tuple(axes), bool(order), value, working)


def sampled_part(sampling: Sampling, result: TensorInfo) -> Part:
    (x,) = (builder := Builder([sampling.dtype])).operands
    formula = builder.formula(x) if sampling.dtype == result.dtype else saturated(x, result.dtype)
    return Part(formula, View.contiguous(result.shape), sampling=sampling)


def _exact(number: Number) -> float:
    return float.fromhex(number.exact) if isinstance(number.exact, str) else number.exact


def _order(order: int) -> int:
    if (order := integer("the order", order)) not in (0, 1):
        raise InvalidArgument(f"the order must be 0 for the nearest value or 1 for linear interpolation, not {order}")
    return order


def _matrices(matrix: ArrayLike, rank: int) -> Array:
    try:
        array = np.asarray(matrix).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError, OverflowError):
        raise InvalidArgument(f"a matrix must be an array of real numbers, not {brief(matrix)}", "BAD_MATRIX") from None
    if array.ndim not in (2, 3) or not 1 <= array.shape[-2] <= _MOST_AXES or array.shape[-1] != rank + 1:
        wanted = f"1 to {_MOST_AXES} rows of {rank + 1} numbers, for a shape of {rank} axes and an offset"
        cure = "; leave out its last row, [0, 0, 0, 1]" if array.shape[-2:] == (4, 4) and rank == 3 else ""
        raise InvalidArgument(f"a matrix needs {wanted}, and this has shape {brief(array.shape)}{cure}", "BAD_MATRIX")
    if is_masked(matrix) or not np.isfinite(array).all():
        raise InvalidArgument("a matrix must not hold NaN, infinity or masked values", "BAD_MATRIX")
    return array
