"""Quantiles and medians, as the steps that find the two values beside each and interpolate between them.

A short block is searched by one kernel. A long one is not read by a single work-group, and may not fit the device. Its
values are found a digit at a time: each pass counts the next digit of those keys that begin with the digits so far.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from clsched import ops
from clsched.formula import Term, from_order_key, order_key
from clsched.graph.expression import Expression, apply
from clsched.graph.primitives import CountEach, Reduce, evaluated, reduced, reshaped, viewed
from clsched.reduction import Reduction
from clsched.tensor import FLOAT32, FLOAT64, INT64, UINT64, Array, DType, is_integer
from clsched.view import View

SHORT_BLOCK = 1 << 18
_DIGIT_BITS = 8
_DIGITS = np.arange(1 << _DIGIT_BITS)


def selected(op: ops.Selector, source: Expression) -> Expression:
    """Neither the source nor the result is empty."""
    result, axes = op.validate(source.info), op.axes(source.info)
    x = apply(ops.Permute([a for a in range(source.info.ndim) if a not in axes] + list(axes)), [source])
    block = range(x.info.ndim - len(axes), x.info.ndim)
    members, whole = math.prod(x.info.shape[block.start :]), is_integer(x.info.dtype)
    # A formula needs an operand, so a tensor that can have no NaN lends its first element, which is not looked at.
    numbers = viewed(x, View((), ()), ()) if whole else number_count(x, block)
    q = np.reshape(op.q, (-1, *[1] * x.info.ndim))

    def last(n: Term) -> Term:
        return ((n if op.skip_nan and not whole else n.builder.typed(members, INT64)) - 1).call("maximum", 0)

    def ranks(n: Term) -> Term:
        below = (last(n) * q).astype(INT64)
        return (below + np.arange(2).reshape(2, *[1] * q.ndim)).call("minimum", last(n))

    def between(low: Term, high: Term, n: Term) -> Term:
        place = last(n) * q
        fraction = place - place.call("floor")
        value = (_middle if isinstance(op, ops.Median) else _interpolated)(low, high, fraction, result.dtype)
        return value if whole or op.skip_nan else (n < members).choose(math.nan, value)

    wanted = evaluated(ranks, numbers)
    if members <= SHORT_BLOCK:
        found = apply(Reduce([a + 2 for a in block], Reduction("select", x.info.dtype)), [x, wanted])
    else:
        found = _by_digits(x, wanted, block.start)
    return reshaped(evaluated(between, *(apply(ops.Index((n,)), [found]) for n in range(2)), numbers), result.shape)


def number_count(x: Expression, axes: Sequence[int]) -> Expression:
    """How many elements are no NaN."""
    return reduced(evaluated(lambda each: each.equals(each), x), axes, Reduction("sum", INT64))


def _middle(low: Term, high: Term, fraction: Term, dtype: DType) -> Term:
    low, high = (each.astype(FLOAT64 if dtype == FLOAT64 else FLOAT32) for each in (low, high))
    return (fraction > 0).choose((low + high) / 2, low).astype(dtype)


def _interpolated(low: Term, high: Term, fraction: Term, dtype: DType) -> Term:
    """Each rounding is NumPy's. Unlike there, the difference of two integers cannot overflow."""
    if is_integer(dtype):
        return low
    gap = (high.astype(UINT64) - low.astype(UINT64) if is_integer(low.dtype) else high - low).astype(dtype)
    rising = low.astype(dtype) + gap * fraction.astype(dtype)
    falling = high.astype(dtype) - gap * fraction.builder.call("subtract", 1, fraction).astype(dtype)
    return (fraction < 0.5).choose(rising, falling)


def _by_digits(x: Expression, ranks: Expression, kept: int) -> Expression:
    """The axes after the first `kept` make a block. Each rank counts among the keys that begin with its prefix."""
    keys, single = evaluated(order_key, x), (*ranks.info.shape[:2], *x.info.shape[:kept])
    spread = (*single, *[1] * (x.info.ndim - kept))
    ranks = apply(ops.Broadcast((*single, 1)), [reshaped(ranks, (*ranks.info.shape[: 2 + kept], 1))])
    prefix: list[Expression] = []
    last_axis = [len(single)]
    for shift in reversed(range(0, 8 * keys.info.dtype.itemsize, _DIGIT_BITS)):
        digits = evaluated(partial(_digit, shift), keys, *[reshaped(each, spread) for each in prefix])
        counts = apply(CountEach(len(_DIGITS), kept + 2 * bool(prefix)), [digits])
        earlier = evaluated(_if_earlier, reshaped(counts, (*counts.info.shape[:-1], 1, len(_DIGITS))))
        before = reshaped(reduced(earlier, [counts.info.ndim], Reduction("sum", INT64)), counts.info.shape)
        prefix = [reduced(evaluated(_longer, before, ranks, *prefix), last_axis, Reduction("max", UINT64))]
        rest = evaluated(lambda n, rank: (n <= rank).choose(rank - n, rank), before, ranks)
        ranks = reduced(rest, last_axis, Reduction("min", INT64))
    return evaluated(lambda key: from_order_key(key.astype(keys.info.dtype), x.info.dtype), reshaped(prefix[0], spread))


def _digit(shift: int, key: Term, prefix: Term | None = None) -> Term:
    """It is past the last digit if the key has another prefix."""
    return (key >> shift) ^ (prefix.astype(key.dtype) * key.literal(len(_DIGITS))) if prefix else key >> shift


def _if_earlier(count: Term) -> Term:
    digit: Array = _DIGITS[:, None]
    return (count.builder.typed(_DIGITS, INT64) < digit).choose(count, count.literal(0))


def _longer(before: Term, rank: Term, prefix: Term | None = None) -> Term:
    """The greatest of these has the last digit that has no more keys before it than the rank."""
    digit = (before <= rank).choose(_DIGITS, before.literal(0)).astype(UINT64)
    return prefix * prefix.literal(len(_DIGITS)) + digit if prefix else digit
