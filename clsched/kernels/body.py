"""The generator: a formula as one OpenCL C function, with a numbered value for each step.

Only the names of known functions and dtypes reach the source. A client's numbers are scalars, which kernels load.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from clsched.formula import LEAVES, Builder, Formula, Step
from clsched.kernels.functions import (
    ELEMENTS,
    EXACT,
    OF_FLOATS,
    OF_INTEGERS,
    cast,
    from_bits,
    lane_dtype,
    lane_type,
    to_bits,
)
from clsched.kernels.layout import Tables
from clsched.tensor import BOOL, FLOAT32, is_integer, unsigned_like

_TRIVIAL_WEIGHT, _LIGHT_WEIGHT = 4, 16


class Body(NamedTuple):
    """A formula apart from where its numbers lie."""

    formula: Formula
    """Its scalars are numbered in their order."""
    scalar_places: bytes
    """The struct that tells where they lie."""

    @staticmethod
    def of(formula: Formula, tables: Tables) -> "Body":
        steps, starts = list(formula.steps), list[int]()
        for number, (function, dtype, (argument, *_)) in enumerate(formula.steps):
            if function in ("scalar", "constant"):
                steps[number] = Step("scalar", dtype, (len(starts),))
                starts.append(argument if function == "scalar" else tables.append(formula.constants[argument].data))
        places = struct.pack(f"={len(starts)}I", *starts).ljust(len(starts) // 2 * 8 + 8, b"\0")
        return Body(Formula(tuple(steps), formula.results), places)

    @property
    def sizes(self) -> list[int]:
        return [dtype.itemsize for dtype in self.formula.operands]

    @property
    def is_light(self) -> bool:
        """A kernel has many copies of a light formula, to keep loads in flight. A heavy one would be slow to build."""
        return self.formula.weight <= _LIGHT_WEIGHT

    @property
    def is_trivial(self) -> bool:
        """Whether a GPU works it out in much less time than its operands take to load."""
        return self.formula.weight <= _TRIVIAL_WEIGHT

    def cost(self, count: int, family: str) -> int:
        """The bytes that a plain copy would write in the time that computing so many elements takes."""
        return count * self.formula.weight // (4 if family == "gpu" else 1)


def as_bits(formula: Formula) -> Formula:
    """The same formula, with a result that can be stored as it is."""
    builder, (result,) = Builder.continuing(formula)
    return builder.formula(result.view(unsigned_like(result.dtype)))


def formula_source(formula: Formula) -> str:
    """Defines Scalars, Values, and FORMULA(BITS), where BITS(n, type) is to give the bits of operand n."""
    scalars = [ELEMENTS[step.dtype.itemsize] for step in formula.steps if step.function == "scalar"]
    operands = [ELEMENTS[dtype.itemsize] for dtype in formula.operands]
    results = zip(formula.results, ("first", "second"), strict=False)
    scalar_fields = "".join(f"{element} s{n}; " for n, element in enumerate(scalars))
    value_fields = "".join(f"V({lane_type(formula.steps[n].dtype)}) {name}; " for n, name in results)
    loads = "".join(f"*TABLE({element}, places->at[{n}]), " for n, element in enumerate(scalars))
    parameters = "".join(f"V({element}) x{n}, " for n, element in enumerate(operands))
    arguments = "".join(f"BITS({n}, {element}), " for n, element in enumerate(operands))
    parameters += "".join(f"{element} s{n}, " for n, element in enumerate(scalars))
    arguments += "".join(f"scalars.s{n}, " for n in range(len(scalars)))
    names = "".join([*(f"x{n}, " for n in range(len(operands))), *(f"s{n}, " for n in range(len(scalars)))])
    lines = [
        f"typedef struct {{ {scalar_fields}uchar none; }} Scalars;",
        f"typedef struct {{ {value_fields}bool doubts; }} Values;",
        "INLINE Scalars load_scalars(global const uchar *tables, const ScalarPlaces *places) {",
        f"    return (Scalars){{{loads}0}};",
        "}",
        f"#define OPERANDS {parameters}global const uchar *tables",
        f"#define OPERANDS_OF(BITS) {arguments}tables",
        f"#define OPERAND_NAMES {names}tables",
        "INLINE Values formula(OPERANDS, const bool hurries) {",
        *_statements(formula, takes_bits=True),
        f"    return (Values){{{', '.join(f'v{n}' for n in formula.results)}, doubts}};",
        "}",
        "#define FORMULA(BITS) formula(OPERANDS_OF(BITS), false)",
    ]
    return "\n".join(lines) + "\n"


def ending_source(formula: Formula) -> str:
    """Defines `ending`, which takes the value of its one operand, and gives the bits of its result."""
    head = f"INLINE {ELEMENTS[formula.dtype.itemsize]} ending({lane_type(formula.operands[0])} x0) {{"
    statements = "    const bool hurries = false;", *_statements(formula, takes_bits=False)
    return "\n".join([head, *statements, f"    return b{formula.results[0]};", "}\n"])


def _statements(formula: Formula, *, takes_bits: bool) -> Iterator[str]:
    """Step n has its value in vn, and its bits in bn. The compiler drops whichever is not used."""
    yield "    bool doubts = false;"
    for n, step in enumerate(formula.steps):
        function, dtype, (argument, *_) = step
        element, value, bits = ELEMENTS[dtype.itemsize], None, None
        if function == "operand" and not takes_bits:
            value = f"x{argument}"
        elif function in LEAVES or function == "view":
            names = {
                "operand": f"x{argument}",
                "view": f"b{argument}",
                "scalar": f"ALL({element}, s{argument})",
            }
            bits = names.get(function) or f"ALL({element}, {argument:#x}UL)"
        elif _is_exact(step):
            value = _expression(step, formula)
        else:
            bits = to_bits(dtype, f"({_expression(step, formula)})")
        value_line = f"const V({lane_type(dtype)}) v{n} = {value or from_bits(dtype, f'b{n}')};"
        bits_line = f"const V({element}) b{n} = {bits or to_bits(dtype, f'v{n}')};"
        yield f"    {value_line} {bits_line}" if value else f"    {bits_line} {value_line}"


def _is_exact(step: Step) -> bool:
    """Whether its expression always gives a value that its dtype has."""
    function, dtype, _ = step
    return dtype in (BOOL, lane_dtype(dtype)) or function in EXACT or (function == "absolute" and not is_integer(dtype))


def _expression(step: Step, formula: Formula) -> str:
    function, dtype, arguments = step
    first, typical = formula.steps[arguments[0]], formula.steps[arguments[-1 if function == "where" else 0]]
    if function == "cast":
        rounds = (first.function, first.dtype) == ("rint", FLOAT32) and dtype.kind in "iu" and dtype.itemsize < 4
        return cast(first.dtype, dtype, f"v{first.arguments[0] if rounds else arguments[0]}", rounds=rounds)
    names, lanes = [f"v{n}" for n in arguments], lane_type(typical.dtype)
    template = (OF_INTEGERS if is_integer(typical.dtype) else OF_FLOATS)[function]
    unsigned = ELEMENTS[lane_dtype(typical.dtype).itemsize]
    named = dict(zip("abc", names, strict=False), arguments=", ".join(names))
    return template.format(T=lanes, U=unsigned, size=typical.dtype.itemsize, **named)
