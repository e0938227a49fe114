"""Formulas: what is computed for one element, as steps with NumPy's names and dtypes. They are plain values."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from clsched.errors import InvalidArgument, brief
from clsched.tensor import BOOL, FLOAT32, FLOAT64, Array, DType, Shape, is_integer, unsigned_like

COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
_LOGICAL = {"logical_and", "logical_or", "logical_xor", "logical_not"}
_DIVIDING = {"divide", "floor_divide", "remainder", "fmod", "reciprocal", "sqrt"}
_COSTLY = {
    *("power", "cbrt", "hypot", "gcd", "lcm", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "logaddexp"),
    *("logaddexp2", "sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2"),
    *("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
}
_SYNONYMS = {"float_power": "power", "fabs": "absolute", "conjugate": "positive"}
_SYNONYMS |= {"radians": "deg2rad", "degrees": "rad2deg"}
_OF_BOOLS = {"invert": "logical_not", "add": "logical_or"}
UFUNCS = {
    *("add", "subtract", "multiply", "square", "negative", "positive", "absolute", "sign", "copysign", "heaviside"),
    *("minimum", "maximum", "fmin", "fmax", "rint", "floor", "ceil", "trunc", "deg2rad", "rad2deg"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift", "bitwise_count"),
    *("isnan", "isinf", "isfinite", "signbit", *COMPARISONS, *_LOGICAL, *_DIVIDING, *_COSTLY, *_SYNONYMS),
}
"""NumPy's ufuncs that a device can compute."""

LEAVES = "operand", "constant", "scalar", "literal"
_WEIGHTS = dict.fromkeys((*LEAVES, "view"), 0) | dict.fromkeys(_DIVIDING, 2) | dict.fromkeys((*_COSTLY, "power_by"), 8)


class Step(NamedTuple):
    """One value. The function is a ufunc, `where`, `cast`, `view`, or one of these leaves:

    | Leaf | Its argument |
    |---|---|
    | `operand` | The number of a tensor |
    | `constant` | The number of one of the formula's constants. A plan makes it an operand or a scalar |
    | `scalar` | Where one number lies among a plan's constants, in bytes |
    | `literal` | The bits of a number that is compiled in, and so never one that a client gave |
    """

    function: str
    dtype: DType
    arguments: tuple[int, ...]
    """Earlier steps, which have the dtypes that the function works in."""


class Constant(NamedTuple):
    """A number, or an array that broadcasts against the operands."""

    dtype: DType
    shape: Shape
    data: bytes

    @staticmethod
    def of(array: Array) -> "Constant":
        return Constant(array.dtype, array.shape, array.tobytes())

    @property
    def array(self) -> Array:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class Formula(NamedTuple):
    steps: tuple[Step, ...]
    results: tuple[int, ...]
    """One step. A reduction may take a second, such as a weight."""
    constants: tuple[Constant, ...] = ()

    @property
    def dtype(self) -> DType:
        return self.steps[self.results[0]].dtype

    @property
    def operands(self) -> list[DType]:
        return [step.dtype for step in self.steps if step.function == "operand"]

    @property
    def weight(self) -> int:
        """Its work for one element, in simple operations."""
        return sum(_WEIGHTS.get(step.function, 1) for step in self.steps)

    @property
    def needs_float64(self) -> bool:
        return any(step.dtype == FLOAT64 for step in self.steps)


def _operator(name: str) -> Callable[["Term", Any], "Term"]:
    return lambda term, other: term.builder.call(name, term, other)


class Term:
    """A step of a formula that is being built. Its operators are NumPy's, and numbers become constants."""

    __slots__ = ("builder", "dtype", "number")

    def __init__(self, builder: "Builder", number: int, dtype: DType) -> None:
        self.builder, self.number, self.dtype = builder, number, dtype

    __add__, __sub__, __mul__ = _operator("add"), _operator("subtract"), _operator("multiply")
    __truediv__, __floordiv__, __mod__ = _operator("divide"), _operator("floor_divide"), _operator("remainder")
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")
    __lt__, __le__, __gt__ = _operator("less"), _operator("less_equal"), _operator("greater")
    __rshift__, equals = _operator("right_shift"), _operator("equal")

    def call(self, function: str, *others: Any) -> "Term":
        return self.builder.call(function, self, *others)

    def astype(self, dtype: DType) -> "Term":
        """Where NumPy's is undefined, a float saturates to the integer's range, and NaN gives 0."""
        return self if dtype == self.dtype else self.builder.step("cast", dtype, self)

    def view(self, dtype: DType) -> "Term":
        return self if dtype == self.dtype else self.builder.step("view", dtype, self)

    def literal(self, value: float) -> "Term":
        """A number of its dtype, to be compiled in."""
        bits = np.array(value).astype(self.dtype).view(unsigned_like(self.dtype))
        return self.builder.leaf("literal", self.dtype, int(bits))

    def choose(self, then: Any, otherwise: Any) -> "Term":
        """NumPy's where."""
        dtype = np.where(True, *map(stand_in, (then, otherwise))).dtype
        choices = (self.builder.typed(each, dtype) for each in (then, otherwise))
        return self.builder.step("where", dtype, self.astype(BOOL), *choices)


class Builder:
    """Equal steps are made once."""

    def __init__(self, operands: Sequence[DType] = ()) -> None:
        self._steps: dict[Step, int] = {}
        self._constants: list[Constant] = []
        self.operands = [self.leaf("operand", dtype, number) for number, dtype in enumerate(operands)]

    @staticmethod
    def continuing(formula: Formula) -> tuple["Builder", list[Term]]:
        """A builder that has the formula's steps, and its results."""
        builder = Builder()
        return builder, builder.include(formula)

    def formula(self, *results: Term) -> Formula:
        return Formula(tuple(self._steps), tuple([term.number for term in results]), tuple(self._constants))

    def leaf(self, kind: str, dtype: DType, argument: int) -> Term:
        return self._term(Step(kind, dtype, (argument,)))

    def step(self, function: str, dtype: DType, *arguments: Term) -> Term:
        return self._term(Step(function, dtype, tuple([term.number for term in arguments])))

    def include(self, formula: Formula, leaf: Callable[[Step], Term | None] = lambda step: None) -> list[Term]:
        """Adds another formula's steps, and gives its results. `leaf` may give what stands for each of its leaves."""
        terms: list[Term] = []
        for step in formula.steps:
            if step.function in LEAVES:
                terms.append(leaf(step) or self._term(step))
            else:
                terms.append(self.step(step.function, step.dtype, *[terms[n] for n in step.arguments]))
        return [terms[n] for n in formula.results]

    def typed(self, value: Any, dtype: DType) -> Term:
        """A term, a number or an array in that dtype. A Python integer must fit it."""
        if isinstance(value, Term):
            return value.astype(dtype)
        try:
            with np.errstate(all="ignore"):
                given = float(value) if type(value) is int and not is_integer(dtype) else value
                array = np.array(given, dtype) if type(given) is int else np.asarray(given).astype(dtype)
        except OverflowError:
            raise InvalidArgument(f"the number {brief(value)} is outside the range of {dtype}", "BAD_NUMBER") from None
        self._constants.append(Constant.of(array))
        return self.leaf("constant", dtype, len(self._constants) - 1)

    def call(self, function: str, *arguments: Any) -> Term:
        """A ufunc of terms, numbers and arrays, in the dtypes that NumPy would take."""
        if function in _LOGICAL:
            return self.step(function, BOOL, *[self.typed(each, BOOL) for each in arguments])
        kinds: list[Any] = [type(each) if type(each) in (int, float) else each.dtype for each in arguments]
        *dtypes, result = _loop(function, *kinds)
        if function in COMPARISONS and is_integer(dtypes[0]):
            return self._compare_integers(function, arguments, dtypes)
        function, last = _SYNONYMS.get(function, function), arguments[-1]
        if function == "power" and not isinstance(last, Term):
            if is_integer(result) and last < 0:
                raise InvalidArgument("integers cannot be raised to a negative power; use astype first", "BAD_NUMBER")
            function = function if is_integer(result) else "power_by"
        function = _OF_BOOLS.get(function, function) if result == BOOL else function
        return self.step(function, result, *map(self.typed, arguments, dtypes))

    def _compare_integers(self, function: str, arguments: Sequence[Any], dtypes: Sequence[DType]) -> Term:
        """NumPy compares them exactly, whatever their signs and sizes."""
        limits = np.iinfo(dtypes[0]) if dtypes[0] != BOOL else np.iinfo(np.int8)
        if any(type(each) is int and not limits.min <= each <= limits.max for each in arguments):
            beyond = [(math.inf if each > 0 else -math.inf) if type(each) is int else each for each in arguments]
            return self.step(function, BOOL, *[self.typed(each, FLOAT32) for each in beyond])
        first, second = map(self.typed, arguments, dtypes)
        if first.dtype == second.dtype:
            return self.step(function, BOOL, first, second)
        signed, unsigned = (first, second) if first.dtype.kind == "i" else (second, first)
        usual = self.step(function, BOOL, first.astype(unsigned.dtype), second.astype(unsigned.dtype))
        if_negative = getattr(np, function)(signed is second, signed is first)
        return (signed < signed.literal(0)).choose(usual.literal(if_negative), usual)

    def _term(self, step: Step) -> Term:
        return Term(self, self._steps.setdefault(step, len(self._steps)), step.dtype)


def stand_in(value: Any) -> Any:
    """Something small that NumPy promotes as it would the term or the number."""
    return type(value)() if type(value) in (int, float) else np.zeros(1, value.dtype)


def order_key(x: Term) -> Term:
    """An unsigned integer in the order of the values. Both zeros have one key, and every NaN has the last."""
    if x.dtype.kind in "bu":
        return x.astype(unsigned_like(x.dtype))
    x = x.astype(_ordered_as(x.dtype))
    bits = x.view(unsigned_like(x.dtype))
    sign = bits.literal(1 << 8 * x.dtype.itemsize - 1)
    if is_integer(x.dtype):
        return bits ^ sign
    key = (x < x.literal(0)).choose(bits.call("invert"), bits | sign)
    return x.call("isnan").choose(bits.literal(-1), key)


def from_order_key(key: Term, dtype: DType) -> Term:
    if dtype.kind in "bu":
        return key.astype(dtype)
    sign = key.literal(1 << 8 * key.dtype.itemsize - 1)
    bits = key ^ sign if is_integer(dtype) else (key < sign).choose(key.call("invert"), key ^ sign)
    return bits.view(_ordered_as(dtype)).astype(dtype)


def _ordered_as(dtype: DType) -> DType:
    """Some floats of one byte have their NaN among the numbers, or have no sign."""
    return np.dtype("bfloat16") if dtype.itemsize == 1 and not is_integer(dtype) else dtype


@lru_cache(1024, typed=True)
def _loop(function: str, *given: Any) -> tuple[DType, ...]:
    try:
        return getattr(np, function).resolve_dtypes((*given, None))  # type: ignore[no-any-return]
    except TypeError:
        names = " and ".join(f"a Python {each.__name__}" if isinstance(each, type) else str(each) for each in given)
        raise InvalidArgument(f"NumPy does not define it for {names}", "BAD_DTYPE") from None
