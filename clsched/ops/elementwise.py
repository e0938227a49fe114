"""Operators that make each element of their result from the same element of their operands, by a formula."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from clsched.errors import InvalidArgument, brief
from clsched.formula import UFUNCS, Builder, Formula, Term, stand_in
from clsched.ops.base import Operator, Part, check_plain, formula_shape
from clsched.tensor import BOOL, DTYPE_NAMES, DTYPES, FLOAT64, TensorInfo, is_integer, native_dtype
from clsched.view import View

_MOST_NUMBER_BITS = 1023  # No dtype holds a longer integer.


class Pointwise(Operator):
    @abstractmethod
    def build(self, sources: Sequence[TensorInfo]) -> Formula:
        """Checks the sources."""

    @property
    def is_uniform(self) -> bool:
        """Whether it treats all positions alike, so that a view of its result is its result on views."""
        return False

    def formula(self, sources: Sequence[TensorInfo]) -> Formula:
        """A job asks for the same one several times."""
        latest: tuple[Sequence[TensorInfo], Formula] | None = vars(self).get("_latest")
        if latest is None or latest[0] != tuple(sources):
            latest = vars(self)["_latest"] = tuple(sources), self.build(sources)
        return latest[1]

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        formula = self.formula(sources)
        return TensorInfo(formula_shape(formula, sources), formula.dtype)

    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[Part]:
        formula = self.formula(sources)
        is_copy = len(sources) == len(formula.steps) == 1
        return [Part(0 if is_copy else formula, View.contiguous(result.shape))]


class Number(NamedTuple):
    """A number that equals only one of the same type and bits."""

    dtype: str
    """It is empty for Python's own, which NumPy gives the dtype of the other operands."""
    exact: int | str
    """An integer, or a float in hexadecimal."""

    @staticmethod
    def of(given: Any) -> "Number":
        if isinstance(given, bool | np.generic) or (isinstance(given, np.ndarray) and not given.shape):
            if (dtype := native_dtype(np.asarray(given).dtype)).kind != "c":
                return Number(DTYPE_NAMES[dtype], int(given) if is_integer(dtype) else float(given).hex())
        elif isinstance(given, float):
            return Number("", given.hex())
        elif isinstance(given, int):
            if given.bit_length() > _MOST_NUMBER_BITS:
                raise InvalidArgument(f"a number of {given.bit_length()} bits is outside every dtype", "BAD_NUMBER")
            return Number("", int(given))
        raise InvalidArgument(f"{brief(given)} is not a real number", "BAD_DTYPE")

    @property
    def value(self) -> Any:
        number = float.fromhex(self.exact) if isinstance(self.exact, str) else self.exact
        return DTYPES[self.dtype].type(number) if self.dtype else number


@dataclass(frozen=True, init=False)
class Elementwise(Pointwise):
    """One of NumPy's ufuncs, or `where`, `clip`, `round` or `nan_to_num`, with NumPy's broadcasting and dtypes.

    Each argument is a number, or `...` for the next tensor, as in `Elementwise("subtract", 1, ...)`. With none given,
    all are tensors. `round` takes the decimals, and `nan_to_num` the values for NaN, infinity and minus infinity.
    """

    variadic = True
    function: str
    numbers: tuple[Number | None, ...]
    """One for each argument. A tensor has None."""

    def __init__(self, function: str | np.ufunc, *arguments: Any) -> None:
        name = function.__name__ if isinstance(function, np.ufunc) else function
        if not isinstance(name, str) or (name not in UFUNCS and name not in _COMPOSITES):
            raise InvalidArgument(f"elementwise: {brief(function)} is not a function that a device has", "BAD_FUNCTION")
        count = _COMPOSITES[name][0] if name in _COMPOSITES else getattr(np, name).nin
        if len(arguments) not in (0, count):
            raise InvalidArgument(f"{name} takes {count} arguments, not {len(arguments)}")
        try:
            numbers = tuple([None if each is ... else Number.of(each) for each in arguments or [...] * count])
        except InvalidArgument as error:
            raise error.within(name) from None
        vars(self).update(function=name, numbers=numbers, name=name)

    @property
    def is_uniform(self) -> bool:
        return True

    @property
    def structure(self) -> Hashable:
        kinds = [each and (each.dtype, isinstance(each.exact, int)) for each in self.numbers]
        return tuple(kinds) if any(kinds) else None

    def build(self, sources: Sequence[TensorInfo]) -> Formula:
        if len(sources) != self.numbers.count(None):
            raise InvalidArgument(f"takes {self.numbers.count(None)} tensors, not {len(sources)}")
        for source in sources:
            check_plain(source)
        tensors = iter((builder := Builder([source.dtype for source in sources])).operands)
        arguments = [number.value if number else next(tensors) for number in self.numbers]
        if self.function in UFUNCS:
            return builder.formula(builder.call(self.function, *arguments))
        try:
            return builder.formula(_COMPOSITES[self.function][1](builder, *arguments))
        except TypeError:
            raise InvalidArgument(f"NumPy does not define it for {brief(sources)}", "BAD_DTYPE") from None


def _where(builder: Builder, condition: Any, then: Any, otherwise: Any) -> Term:
    return builder.typed(condition, BOOL).choose(then, otherwise)


def _clip(builder: Builder, x: Any, low: Any, high: Any) -> Term:
    dtype = np.clip(*map(stand_in, (x, low, high))).dtype
    if dtype.kind in "iu":  # A bound that no value can pass need not fit the dtype.
        low = max(low, np.iinfo(dtype).min) if type(low) is int else low
        high = min(high, np.iinfo(dtype).max) if type(high) is int else high
    value, least, most = (builder.typed(each, dtype) for each in (x, low, high))
    return value.call("maximum", least).call("minimum", most)


def _round(builder: Builder, x: Any, decimals: Any) -> Term:
    if not isinstance(x, Term) or not isinstance(decimals, int | np.integer):
        raise InvalidArgument("takes a tensor, and the decimals as an integer")
    if not decimals or (x.dtype.kind in "iu" and decimals > 0):
        return x if x.dtype.kind in "iu" else x.call("rint")
    if x.dtype == BOOL:
        raise TypeError
    factor = 10.0 ** min(abs(int(decimals)), 308)
    if decimals > 0:
        return (x * factor).call("rint") / factor
    return ((x.astype(FLOAT64 if is_integer(x.dtype) else x.dtype) / factor).call("rint") * factor).astype(x.dtype)


def _nan_to_num(builder: Builder, x: Any, *replacements: Any) -> Term:
    if not isinstance(x, Term):
        raise InvalidArgument("takes a tensor first")
    if is_integer(x.dtype):
        return x
    nan, above, below = (builder.typed(each, x.dtype) for each in replacements)
    return x.call("isnan").choose(nan, x.call("isinf").choose(x.call("signbit").choose(below, above), x))


_COMPOSITES: dict[str, tuple[int, Callable[..., Term]]] = {
    "where": (3, _where),
    "clip": (3, _clip),
    "round": (2, _round),
    "nan_to_num": (4, _nan_to_num),
}
