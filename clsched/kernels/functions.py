"""Each step of a formula as an expression in OpenCL C, with the macros of lanes.cl.

In a template, `a`, `b` and `c` are the arguments, `T` is the type of their lanes, `U` is unsigned like it, and
`size` is that of their dtype.
"""

import numpy as np

from clsched.tensor import BOOL, FLOAT32, FLOAT64, DType, is_integer

ELEMENTS = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong", 16: "uint4"}

_COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}
_ARITHMETIC = {"add": "+", "subtract": "-", "multiply": "*"}
_ROUNDINGS = "rint", "floor", "ceil", "trunc"
_BUILT_IN = "cbrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"
_CIRCULAR, _HYPERBOLIC = ("sin", "cos", "tan"), ("sinh", "cosh", "tanh")
_SIGN = "{a} > ({T})0 ? ALL({T}, 1) : {a} < ({T})0 ? ALL({T}, -1) : "


def _own(count: int, *names: str) -> dict[str, str]:
    """These are in integers.cl and reals.cl."""
    return {name: f"WIDE({name}_{{T}})({', '.join(['{a}', '{b}'][:count])})" for name in names}


_OF_ALL = {
    **{name: f"TRUTH({{a}} {sign} {{b}})" for name, sign in _COMPARISONS.items()},
    "positive": "{a}",
    "where": "WHERE({T}, {a}, {b}, {c})",
}
# Signed integers must not overflow, so they are worked on without their sign.
OF_INTEGERS = _OF_ALL | {
    **{name: f"AS({{T}}, AS({{U}}, {{a}}) {sign} AS({{U}}, {{b}}))" for name, sign in _ARITHMETIC.items()},
    **{f"{kind}_and": "{a} & {b}" for kind in ("bitwise", "logical")},
    **{f"{kind}_or": "{a} | {b}" for kind in ("bitwise", "logical")},
    **{f"{kind}_xor": "{a} ^ {b}" for kind in ("bitwise", "logical")},
    **dict.fromkeys(("maximum", "fmax"), "{a} > {b} ? {a} : {b}"),
    **dict.fromkeys(("minimum", "fmin"), "{a} < {b} ? {a} : {b}"),
    **dict.fromkeys(_ROUNDINGS, "{a}"),
    **dict.fromkeys(("isnan", "isinf"), "ALL(int, 0)"),
    **_own(1, "negative", "absolute", "bitwise_count"),
    **{name: f"WIDE({name}_{{T}})({{a}}, {{b}}, {{size}})" for name in ("floor_divide", "remainder", "fmod")},
    **_own(2, "power", "gcd", "lcm", "left_shift", "right_shift"),
    "isfinite": "ALL(int, 1)",
    "square": "AS({T}, AS({U}, {a}) * AS({U}, {a}))",
    "reciprocal": "WIDE(absolute_{T})({a}) == ({T})1 ? {a} : ALL({T}, 0)",
    "sign": _SIGN + "{a}",
    "invert": "~{a}",
    "logical_not": "{a} ^ 1",
}
OF_FLOATS = _OF_ALL | {
    **{name: f"{{a}} {sign} {{b}}" for name, sign in _ARITHMETIC.items()},
    **{name: f"SIMPLE({{T}}, {name}, {{a}})" for name in _ROUNDINGS},
    **{name: f"BUILTIN({{T}}, {name}, {{a}})" for name in _BUILT_IN + _HYPERBOLIC},
    **{f"arc{name}": f"BUILTIN({{T}}, a{name}, {{a}})" for name in _CIRCULAR + _HYPERBOLIC},
    **_own(1, *_CIRCULAR),
    **_own(2, "maximum", "minimum"),
    **_own(2, "floor_divide", "remainder", "copysign", "power", "power_by", "logaddexp", "logaddexp2"),
    "divide": "WIDE(divide_{T})({a}, {b}, hurries, &doubts)",
    "sqrt": "WIDE(sqrt_{T})({a}, hurries, &doubts)",
    "square": "{a} * {a}",
    "reciprocal": "WIDE(divide_{T})(ALL({T}, 1), {a}, hurries, &doubts)",
    "negative": "-{a}",
    "absolute": "SIMPLE({T}, fabs, {a})",
    "sign": _SIGN + "{a} == {a} ? ALL({T}, 0) : {a}",
    "heaviside": "{a} == ({T})0 ? {b} : {a} > ({T})0 ? ALL({T}, 1) : {a} < ({T})0 ? ALL({T}, 0) : {a}",
    "fmax": "{a} > {b} || {b} != {b} ? {a} : {b}",
    "fmin": "{a} < {b} || {b} != {b} ? {a} : {b}",
    "isnan": "TRUTH({a} != {a})",
    "isinf": "TRUTH(SIMPLE({T}, fabs, {a}) == ({T})INFINITY)",
    "isfinite": "TRUTH(SIMPLE({T}, fabs, {a}) < ({T})INFINITY)",
    "signbit": "TRUTH(AS(MASK({T}), {a}) < (MASK({T}))0)",
    "deg2rad": "{a} * (PI_{T} / 180)",
    "rad2deg": "{a} * (180 / PI_{T})",
    "fmod": "BUILTIN2({T}, fmod, {a}, {b})",
    "hypot": "BUILTIN2({T}, hypot, {a}, {b})",
    "arctan2": "BUILTIN2({T}, atan2, {a}, {b})",
    "bin": "WIDE(bin_{T})({arguments}, tables)",
}
OF_INTEGERS["bin"] = OF_FLOATS["bin"]

EXACT = {"where", "positive", "maximum", "minimum", "fmax", "fmin", "bitwise_and", "bitwise_or", "bitwise_xor"}
"""Their results need no cutting or rounding to the dtype."""


def lane_dtype(dtype: DType) -> DType:
    """What a value is held in."""
    return dtype if dtype.itemsize >= 4 else np.dtype(np.int32) if is_integer(dtype) else FLOAT32


def lane_type(dtype: DType) -> str:
    lane = lane_dtype(dtype)
    return {"i": ("int", "long"), "u": ("uint", "ulong"), "f": ("float", "double")}[lane.kind][lane.itemsize // 8]


def is_small_float(dtype: DType) -> bool:
    return dtype.itemsize < 4 and not is_integer(dtype)


def from_bits(dtype: DType, bits: str) -> str:
    """`bits` are unsigned, and of the dtype's size."""
    if dtype == BOOL:
        return f"TRUTH({bits} != (uchar)0)"
    if is_small_float(dtype):
        return f"WIDE(decode_{dtype.name})(TO(uint, {bits}))"
    if dtype.itemsize >= 4:
        return f"AS({lane_type(dtype)}, {bits})"
    return f"TO(int, AS({ELEMENTS[dtype.itemsize][1:]}, {bits}))" if dtype.kind == "i" else f"TO(int, {bits})"


def to_bits(dtype: DType, value: str) -> str:
    """An integer wraps around, and a float is rounded."""
    element = ELEMENTS[dtype.itemsize]
    if is_small_float(dtype):
        return f"TO({element}, WIDE(encode_{dtype.name})({value}))"
    return f"{'TO' if is_integer(dtype) else 'AS'}({element}, {value})"


def cast(source: DType, result: DType, value: str, *, rounds: bool = False) -> str:
    """It has yet to be cut or rounded to a dtype narrower than its lanes. With `rounds`, `rint` comes first."""
    own, lanes = lane_type(source), lane_type(result)
    if result == BOOL:
        return f"TRUTH({value} != ({own})0)"
    if is_small_float(result) and (source == FLOAT64 or (is_integer(source) and source.itemsize >= 4)):
        return f"WIDE(sticky_{own})({value})"
    if is_integer(source) or not is_integer(result):
        return f"TO({lanes}, {value})"
    limits, working = np.iinfo(result), lane_dtype(source).type
    high = working(limits.max)
    high = np.nextafter(high, working(0)) if int(high) > limits.max else high
    suffix = "f" if own == "float" else ""
    bounded = f"WIDE(bounded_{own})({value}, {float(limits.min).hex()}{suffix}, {float(high).hex()}{suffix})"
    if rounds:  # After this addition the last place is 1, so the adder rounds, and the low bits are the integer.
        return f"AS(int, {bounded} + 0x1.8p23f)"
    if int(high) == limits.max:
        return f"TO({lanes}, {bounded})"
    return (
        f"WHERE({lanes}, {value} > {float(high).hex()}{suffix}, ALL({lanes}, {limits.max}UL), TO({lanes}, {bounded}))"
    )
