"""What is known of a tensor without running anything, and how an expression is made of it."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Self

from clsched import ops
from clsched.errors import BadIndex, InvalidArgument, brief
from clsched.graph.expression import Expression, apply
from clsched.labels import Attrs, Axis, parsed_attrs
from clsched.tensor import DType, Quantization, Shape
from clsched_client._transport.leaves import Handle

AxisLike = int | str
"""An axis's number, or the name in its label."""
Axes = AxisLike | Sequence[AxisLike]


def _from_info(name: str) -> Any:
    return property(attrgetter(f"_expression.info.{name}"))


class Described:
    __slots__ = ("__weakref__", "_expression", "_session")

    shape: Shape = _from_info("shape")
    dtype: DType = _from_info("dtype")
    ndim: int = _from_info("ndim")
    size: int = _from_info("size")
    nbytes: int = _from_info("nbytes")
    quantization: Quantization | None = _from_info("quantization")

    def __init__(self, session: Any, expression: Expression) -> None:
        self._session, self._expression = session, expression

    @property
    def axes(self) -> tuple[Axis | None, ...]:
        """A label for each axis, or None. Labels follow the operators."""
        return self._expression.axes

    @property
    def attrs(self) -> Attrs:
        """A copy of a resident tensor's attrs. An expression has none."""
        return parsed_attrs(self._handle.attrs if self._handle else "")

    @property
    def name(self) -> str | None:
        return (self._handle.ref.name or None) if self._handle else None

    @property
    def version(self) -> str | None:
        """A resident tensor's, as this client last saw it. It changes with every replace, write and append.

        That of a derived tensor changes with those of its inputs.
        """
        return f"{self._handle.ref.id}.{self._handle.revision}" if self._handle else None

    @property
    def generation(self) -> int:
        """How often its name has passed to a tensor of another dtype, shape, scale or axes. More rows do not count."""
        return self._handle.generation if self._handle else 0

    @property
    def made_from(self) -> tuple[str, ...] | None:
        """For a derived tensor, the names of those of its inputs that this tenant may see."""
        return self._handle.made_from if self._handle else None

    @property
    def server(self) -> str | None:
        """The address of the server that holds a resident tensor."""
        return self._handle.address if self._handle else None

    @property
    def device(self) -> int | None:
        """The number of the device that holds a resident tensor."""
        return self._handle.device if self._handle else None

    @property
    def _handle(self) -> Handle | None:
        return source if isinstance(source := self._expression.source, Handle) else None

    @property
    def _attached(self) -> Any:
        if self._session is None:
            raise InvalidArgument("this tensor was unpickled; use client.attach, or to_dask on a Dask cluster")
        return self._session

    def _numbered(self, axes: Any) -> Any:
        """The same axis or axes, with numbers for names."""
        if isinstance(axes, str):
            if axes not in (names := [axis and axis.name for axis in self.axes]):
                raise BadIndex(f"no axis is named {brief(axes)}; the names are {brief(names)}")
            return names.index(axes)
        return [self._numbered(axis) for axis in axes] if isinstance(axes, list | tuple) else axes

    def _apply(self, op: ops.Operator) -> Self:
        return self._with(apply(op, (self._expression,)))

    def _with(self, expression: Expression) -> Self:
        return type(self)(self._session, expression)
