"""What every operator is: a frozen value that checks metadata and describes its work as views."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import cache
from typing import Any, ClassVar, NamedTuple

from clsched.errors import Error, InvalidArgument, brief
from clsched.tensor import Array, TensorInfo, integer, integers
from clsched.view import View


class Part(NamedTuple):
    """A share of an operator's result: the elements of `src`, in row-major order, go to `dst`."""

    source: int | bytes
    """Which operand `src` is a view of, or the bits of one constant element."""
    src: View
    dst: View | None = None
    """A view of the result, or None for all of it."""
    picks: tuple[int, Array] | None = None
    """An axis of `src`, and the positions to take along it."""


class Operator(ABC):
    """Subclasses are frozen dataclasses. Fields that hold integers take any sequence, and become tuples."""

    variadic: ClassVar[bool] = False
    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.name = re.sub(r"(?<=.)(?=[A-Z])", "_", cls.__name__).lower()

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
                    raise InvalidArgument(
                        f"the destination's {aspect} is {brief(wanted)}, but the result's is {brief(actual)}"
                    )
        except Error as error:
            raise error.within(self.name) from None
        return result

    @abstractmethod
    def infer(self, *sources: TensorInfo) -> TensorInfo:
        """Checks the arguments against the sources, and gives the result's metadata."""

    @abstractmethod
    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[Part]:
        """The copies that together write each element of a validated, non-empty result once."""


def mixed_axis(axis: int, how: str) -> InvalidArgument:
    return InvalidArgument(f"axis {axis} is quantized per position, and would be {how}", "QUANTIZED_AXIS")
