"""A histogram's bins as a step of a formula: the arguments of bins.cl."""

import numpy as np

from clsched.formula import Formula, Term
from clsched.kernels.functions import is_small_float, lane_dtype
from clsched.kernels.layout import Tables
from clsched.tensor import DTYPES, FLOAT32, FLOAT64, Array, DType, is_integer, unsigned_like


def bin_of(x: Term, edges: Array, tables: Tables) -> Term:
    """Outside the edges it is no bin's number."""
    dtype, edges = lane_dtype(x.dtype), edges.astype(FLOAT32) if is_small_float(edges.dtype) else edges
    keys, number = _least_keys(dtype, edges), DTYPES["uint32"]
    last = np.array(np.iinfo(dtype).max if is_integer(dtype) else np.inf, dtype)
    if len(keys) == len(edges) and keys[-1]:
        keys, (last,) = keys[:-1], _key_values(keys[-1:] - 1, dtype)
    estimate = [x.builder.typed(each, FLOAT32) for each in _estimate(dtype, keys, edges)]
    table = [x.builder.typed(each, number) for each in (tables.append(_key_values(keys, dtype)), len(keys))]
    return x.builder.step("bin", number, x, *estimate, *table, x.builder.typed(last, dtype))


def margin_scalar(formula: Formula) -> int:
    """Which of the scalars of a body with that step is its margin."""
    (step,) = (step for step in formula.steps if step.function == "bin")
    return formula.steps[step.arguments[4]].arguments[0]


def _edges_reached(values: Array, edges: Array) -> Array:
    """NumPy compares in the edges' dtype. The last edge belongs to the last bin, so only passing it reaches it."""
    with np.errstate(invalid="ignore"):
        rounded, edges = values.astype(edges.dtype).astype(FLOAT64), edges.astype(FLOAT64)
    return np.searchsorted(edges[:-1], rounded, side="right") + ~(rounded <= edges[-1])  # type: ignore[no-any-return]


def _key_values(keys: Array, dtype: DType) -> Array:
    """Keys are unsigned, and in the order of the values that they stand for."""
    sign = keys.dtype.type(1 << 8 * dtype.itemsize - 1)
    if dtype.kind == "u":
        return keys
    return (keys ^ sign if is_integer(dtype) else np.where(keys & sign, keys ^ sign, ~keys)).view(dtype)


def _least_keys(dtype: DType, edges: Array) -> Array:
    """For each edge that any value reaches, the least key that does. They are all found by one bisection."""
    unsigned, ones = unsigned_like(dtype), (1 << 8 * dtype.itemsize) - 1
    top = ones if is_integer(dtype) else int(np.array(np.inf, dtype).view(unsigned)) | (ones + 1) // 2
    count = int(_edges_reached(_key_values(np.array([top], unsigned), dtype), edges)[0])
    low, high = np.full(count, ones - top, unsigned), np.full(count, top, unsigned)
    wanted = np.append(edges[:-1].astype(FLOAT64), np.nextafter(float(edges[-1]), np.inf))[:count]
    for _ in range(8 * dtype.itemsize):
        middle = low + (high - low) // 2
        reached = _key_values(middle, dtype).astype(edges.dtype).astype(FLOAT64) >= wanted
        low, high = np.where(reached, low, middle + 1), np.where(reached, middle, high)
    return high


def _estimate(dtype: DType, keys: Array, edges: Array) -> tuple[float, ...]:
    """The estimate's `low`, `scale`, `offset` and `margin`.

    It never falls as the element rises. So it is enough to see how it misses at the two values beside each edge.
    """
    with np.errstate(all="ignore"):
        low, scale = np.float32(edges[0]), np.float32((len(edges) - 1) / (np.float64(edges[-1]) - np.float64(edges[0])))
        numbers, under = np.arange(len(keys)), keys > 0

        def misses(keys: Array, numbers: Array) -> Array:
            values = _key_values(keys, dtype)
            finite = np.isfinite(values)
            return ((values.astype(np.float32) - low) * scale - numbers)[finite]

        least = misses(keys, numbers).min(initial=0.5)
        most = misses(keys[under] - 1, numbers[under]).max(initial=-0.5)
        # Half the gap is what an estimate may be off by. The rest allows for the rounding of its last addition.
        doubt = (most - least) / 2 + (len(edges) + 2) * 2.0**-22
        if not (doubt < 0.25 and 0 < scale < np.inf):
            return 0, 0, 0, -1
        return float(low), float(scale), 0.5 - (most + least) / 2, 0.5 - doubt
