"""What a reduction computes, whatever its geometry: which part of accumulators.cl it takes, and with what around it."""

import struct
from typing import NamedTuple

import numpy as np

from clsched.formula import Builder, Formula, Term
from clsched.kernels.functions import lane_dtype, lane_type
from clsched.kernels.layout import divisor
from clsched.reduction import Reduction
from clsched.tensor import DTYPES, FLOAT64, INT64, UINT64, DType, is_integer

_KINDS = "EXTREME", "FIRST_GREATEST", "FLOAT_SUM", "MOMENTS", "SHORT_SUM", "LONG_SUM"


class Accumulator(NamedTuple):
    kind: str
    formula: Formula
    """It gives the values in the lanes that are accumulated."""
    outcome: DType
    sums_bytes: int
    value_bytes: int
    total_bytes: int
    """These three are the sizes of one lane's Sums, of a Value and of a Total."""

    @staticmethod
    def of(formula: Formula, reduction: Reduction) -> "Accumulator":
        builder, (x,) = Builder.continuing(formula)
        method, lanes = reduction.method, lane_dtype(x.dtype)

        def taking(x: Term, kind: str, outcome: DType, *lanes: int) -> Accumulator:
            return Accumulator(kind, builder.formula(x), outcome, *(n * lane_dtype(x.dtype).itemsize for n in lanes))

        if method in ("min", "max"):
            return taking(x, "EXTREME", lanes, 1, 1, 1)
        if method == "argmax":
            keys = UINT64 if x.dtype == UINT64 else DTYPES["uint32"]
            position = builder.leaf("operand", DTYPES["uint32"], len(formula.operands)).astype(keys)
            accumulator = taking(x := x.astype(keys), "FIRST_GREATEST", INT64, 2, 2, 2)
            return accumulator._replace(formula=builder.formula(x, position))
        if reduction.takes_moments:
            return taking(x.astype(FLOAT64), "MOMENTS", FLOAT64, 4, 4, 4)
        if not is_integer(x.dtype):
            return taking(x, "FLOAT_SUM", lanes, 2, 1, 2)
        outcome = UINT64 if is_integer(reduction.result) else FLOAT64
        if x.dtype.itemsize < 4:
            return taking(x, "SHORT_SUM", outcome, 1, 1, 2)
        if (method, outcome) == ("sum", UINT64):
            return taking(x.astype(UINT64), "SHORT_SUM", outcome, 1, 1, 1)
        return taking(x.astype(INT64 if x.dtype.kind == "i" else UINT64), "LONG_SUM", outcome, 2, 2, 2)

    def ending(self, reduction: Reduction) -> Formula:
        (outcome,) = (builder := Builder([self.outcome])).operands
        return builder.formula(
            (outcome.call("sqrt") if reduction.method == "std" else outcome).astype(reduction.result)
        )

    def settings(self, reduction: Reduction) -> dict[str, object]:
        method, dtype = reduction.method, self.formula.dtype
        settings: dict[str, object] = {kind: number for number, kind in enumerate(_KINDS)}
        settings |= {"ACCUMULATOR": self.kind, "T": lane_type(dtype), "IS_FLOAT": not is_integer(reduction.result)}
        settings |= {"IS_LEAST": method == "min", "IS_MEAN": method == "mean", "SKIPS_NAN": reduction.skips_nan}
        settings["IS_SINGLE"] = dtype.itemsize <= 4
        if is_integer(dtype):
            limits = np.iinfo(lane_dtype(dtype))
            return settings | {"NEUTRAL": f"{(limits.max if method == 'min' else limits.min) % (1 << 64):#x}UL"}
        return settings | {"NEUTRAL": "NAN" if reduction.skips_nan else "INFINITY" if method == "min" else "-INFINITY"}

    def finish(self, reduction: Reduction, members: int) -> bytes:
        """The struct."""
        count, dtype = (reduction.members or members) if reduction.method == "mean" else 1, self.formula.dtype
        is_small = dtype.itemsize < 4 and count < 1 << 31 - 8 * dtype.itemsize
        bias = 1 << 8 * dtype.itemsize - 1 if is_small and dtype.kind == "i" else 0
        return struct.pack("=Qd4I", count, reduction.ddof, *(divisor(count) if is_small else (0, 0, 0)), bias)
