"""What every operator is: a frozen value that checks metadata and describes its work as views."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields
from functools import cache
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from clsched.errors import BadIndex, Error, InvalidArgument, brief
from clsched.formula import Formula
from clsched.reduction import Aggregate
from clsched.sampling import Sampling
from clsched.tensor import Array, DType, Shape, TensorInfo, broadcast_shape, integer, integers, is_masked
from clsched.view import View


class Picks(NamedTuple):
    """Boxes of a source, stacked along a new axis at position `axis`."""

    axis: int
    origins: Array
    """A row for each box, with its start on the axes from `axis` on. It starts at 0 on those that have no column."""
    box: Shape


class Part(NamedTuple):
    """A share of an operator's result: the elements of `src`, in row-major order, go to `dst`."""

    source: int | bytes | Formula
    """What `src` is a view of: an operand, the bits of one element, or a formula of all the operands, broadcast."""
    src: View
    """If nothing is computed, it counts in elements of the result's size, whatever the operand's."""
    dst: View | None = None
    """A view of the result, or None for all of it."""
    picks: Picks | None = None
    """What to take of `src`, which is then the whole operand."""
    aggregate: Aggregate | None = None
    reduced: int = 0
    """For an aggregate, whose source is a formula: how many of the last axes of `src` make up a block."""
    sampling: Sampling | None = None
    """With one, the formula's only operand is the samples that it takes of the operands."""

    @staticmethod
    def reducing(formula: Formula, shape: Shape, axes: Sequence[int], aggregate: Aggregate) -> "Part":
        """Each block spans those axes of the formula's value, which has that shape."""
        order = [axis for axis in range(len(shape)) if axis not in axes] + sorted(axes)
        return Part(formula, View.contiguous(shape).permute(order), aggregate=aggregate, reduced=len(axes))


class Operator(ABC):
    """Subclasses are frozen dataclasses. Fields that hold integers take any sequence, and become tuples."""

    variadic: ClassVar[bool] = False
    name: ClassVar[str]
    resamples = False
    """Whether it has a `sampling`. The shapes and views of its sources are then parameters too."""

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name") or re.sub(r"(?<=.)(?=[A-Z])", "_", cls.__name__).lower()

    def __post_init__(self) -> None:
        for name, convert in self._conversions():
            vars(self)[name] = convert(f"{self.name}: {name}", vars(self)[name])

    @classmethod
    @cache
    def _conversions(cls) -> list[tuple[str, Callable[[str, Any], object]]]:
        by_type: dict[object, Callable[[str, Any], object]] = {int: integer, Sequence[int]: integers}
        return [(field.name, by_type[field.type]) for field in fields(cls) if field.type in by_type]  # type: ignore[arg-type]

    def validate(self, src: TensorInfo | Sequence[TensorInfo], dst: TensorInfo | None = None) -> TensorInfo:
        """The result's metadata. Raises InvalidArgument if it does not apply to `src`, or cannot give `dst`."""
        sources = src if isinstance(src, Sequence) else (src,)
        try:
            if not sources or (len(sources) > 1 and not self.variadic):
                raise InvalidArgument(f"takes {'at least ' * self.variadic}one tensor, not {len(sources)}")
            if not all(isinstance(source, TensorInfo) for source in sources):
                raise InvalidArgument(f"takes a TensorInfo, not {brief(src)}")
            result = self.infer(*sources)
            for aspect in ("shape", "dtype", "quantization") if dst is not None else ():
                if (wanted := getattr(dst, aspect)) != (actual := getattr(result, aspect)):
                    difference = f"{aspect} is {brief(wanted)}, but the result's is {brief(actual)}"
                    raise InvalidArgument(f"the destination's {difference}")
        except Error as error:
            raise error.within(self.name) from None
        return result

    @abstractmethod
    def infer(self, *sources: TensorInfo) -> TensorInfo:
        """Checks the arguments against the sources, and gives the result's metadata."""

    @abstractmethod
    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[Part]:
        """The copies that together write each element of a validated, non-empty result once."""

    def sampling(self, sources: Sequence[TensorInfo]) -> Sampling:
        """Where it takes its samples of validated sources."""
        raise NotImplementedError

    def table_entries(self, sources: Sequence[TensorInfo]) -> int:
        """About how many numbers its plan holds that its arguments do not. A graph bounds their sum."""
        return 0

    @property
    def structure(self) -> Hashable:
        """If it has parameters, which a plan takes anew for each run: whatever else its plan depends on."""
        return None


def formula_shape(formula: Formula, sources: Sequence[TensorInfo]) -> Shape:
    return broadcast_shape([*(each.shape for each in sources), *(c.shape for c in formula.constants if c.shape)])


B = TypeVar("B")


class TensorPack(Generic[B]):
    """Maps an operator's slots to buffers. `src` and `dst` are each one buffer, or a list for a graph."""

    __slots__ = ("dst", "src", "workspace")

    def __init__(self, src: B | Sequence[B], dst: B | Sequence[B], workspace: B | None = None) -> None:
        self.src: Sequence[B] = src if isinstance(src, list | tuple) else (src,)
        self.dst: Sequence[B] = dst if isinstance(dst, list | tuple) else (dst,)
        self.workspace = workspace


def check_real(dtype: DType) -> None:
    if dtype.kind == "c":
        raise InvalidArgument(f"the tensor is {dtype}, and must be real; view gives its parts as floats", "BAD_DTYPE")


def check_plain(source: TensorInfo) -> None:
    """Refuses a tensor whose elements are not the real numbers that they stand for."""
    check_real(source.dtype)
    if source.quantization:
        raise InvalidArgument("the tensor is quantized; dequantize it, or view it as its stored values", "QUANTIZED")


def mixed_axis(axis: int, how: str) -> InvalidArgument:
    return InvalidArgument(f"axis {axis} is quantized per position, and would be {how}", "QUANTIZED_AXIS")


def integer_array(what: str, values: ArrayLike) -> Array:
    if is_masked(values):
        raise BadIndex(f"{what} are masked, and the mask would be lost; give their .compressed() or .filled(VALUE)")
    with contextlib.suppress(ValueError):  # The rows may be ragged.
        array = np.asarray(values)
        if not array.size or (array.dtype.kind in "iu" and array.max() < 1 << 63):
            return array.astype("<i8", copy=False)
    raise BadIndex(f"{what} must be an array of integers, not {brief(values)}")
