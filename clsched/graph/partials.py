"""What each tile of its operand gives towards a reduction, and how those partial results are combined."""

from collections.abc import Sequence
from functools import partial

from clsched import ops
from clsched.boxes import Box
from clsched.formula import Term
from clsched.graph.expression import Expression, apply
from clsched.graph.primitives import Reduce, evaluated, reduced
from clsched.graph.quantiles import number_count
from clsched.reduction import Reduction
from clsched.tensor import FLOAT32, FLOAT64, INT64, UINT64, DType, is_integer
from clsched.view import View


class Partials:
    """Each is `count` tensors of one dtype, with the shape of the result. These are counts, which only add up."""

    count = 1

    def __init__(self, value: Expression, axes: Sequence[int], dtype: DType) -> None:
        self.value, self.axes, self.dtype = value, axes, dtype

    def of(self, box: Box, *operands: Expression) -> list[Expression]:
        """Those of a box, from the operands' parts in it."""
        assert self.value.op
        return [apply(self.value.op, operands)]

    def merged(self, old: list[Expression], new: list[Expression]) -> list[Expression]:
        return [evaluated(lambda a, b: a + b, *old, *new)]

    def result(self, *totals: Expression) -> Expression:
        return totals[0]


class _OfReduction(Partials):
    def __init__(self, value: Expression, dtype: DType) -> None:
        assert isinstance(value.op, Reduce)
        super().__init__(value, value.op.axes, dtype)
        self.reduction, self.source = value.op.reduction, value.operands[0].info


class _Extremes(_OfReduction):
    def merged(self, old: list[Expression], new: list[Expression]) -> list[Expression]:
        method, _, skips_nan, *_ = self.reduction
        return [evaluated(lambda a, b: a.call(f"f{method}" if skips_nan else f"{method}imum", b), *old, *new)]


class _Sums(_OfReduction):
    def of(self, box: Box, *operands: Expression) -> list[Expression]:
        is_narrow = not is_integer(self.source.dtype) and self.source.dtype != FLOAT64
        each = self.reduction._replace(method="sum", result=FLOAT32 if is_narrow else self.dtype, members=0)
        return [_cast(reduced(operands[0], self.axes, each), self.dtype)]

    def result(self, *totals: Expression) -> Expression:
        (total,), last = totals, self.reduction
        if last.method == "mean":
            members = last.members or self.source.size // self.value.info.size
            total = reduced(total, [], last._replace(members=members))
        return _cast(total, last.result)


class _Moments(_OfReduction):
    """They are the count, the mean, and the sum of squared deviations from that."""

    count = 3

    def of(self, box: Box, *operands: Expression) -> list[Expression]:
        x, skips_nan = _cast(operands[0], FLOAT64), self.reduction.skips_nan
        mean, variance = (reduced(x, self.axes, Reduction(method, FLOAT64, skips_nan)) for method in ("mean", "var"))
        if skips_nan:
            count = _cast(number_count(x, self.axes), FLOAT64)
        else:
            count = evaluated(lambda each: each.builder.typed(x.info.size // mean.info.size, FLOAT64), mean)
        squares = evaluated(lambda n, each: (n > 0).choose(n * each, 0), count, variance)
        return [count, evaluated(lambda n, each: (n > 0).choose(each, 0), count, mean), squares]

    def merged(self, old: list[Expression], new: list[Expression]) -> list[Expression]:
        def share(n: Term, added: Term) -> Term:
            return added / (n + added).call("maximum", 1)

        def mean(n: Term, a: Term, added: Term, b: Term) -> Term:
            return a + (b - a) * share(n, added)

        def squares(n: Term, a: Term, old: Term, added: Term, b: Term, new: Term) -> Term:
            return old + new + (b - a) * share(n, added) * n * (b - a)

        count = evaluated(lambda a, b: a + b, old[0], new[0])
        return [count, evaluated(mean, *old[:2], *new[:2]), evaluated(squares, *old, *new)]

    def result(self, *totals: Expression) -> Expression:
        method, dtype, skips_nan, ddof, *_ = self.reduction

        def spread(n: Term, squares: Term) -> Term:
            freedom = (n - ddof).call("maximum", 0)
            variance = (freedom > 0).choose(squares, float("nan")) / freedom if skips_nan else squares / freedom
            return (variance.call("sqrt") if method == "std" else variance).astype(dtype)

        return evaluated(spread, totals[0], totals[2])


class _Positions(_OfReduction):
    """They are the greatest key, and its first position in the whole block."""

    count = 2

    def of(self, box: Box, *operands: Expression) -> list[Expression]:
        (keys,), sizes = operands, tuple([self.source.shape[axis] for axis in self.axes])

        def add_axis(axis: int, inner: int, stride: int, position: Term, so_far: Term | None = None) -> Term:
            own = (position.view(UINT64) // inner % len(box[axis]) + box[axis].start) * stride
            return so_far + own if so_far else own

        position, whole = reduced(keys, self.axes, Reduction("argmax", INT64)), list[Expression]()
        inner = View.contiguous(tuple([len(box[axis]) for axis in self.axes])).strides
        for each in zip(self.axes, inner, View.contiguous(sizes).strides, strict=True):
            whole = [evaluated(partial(add_axis, *each), position, *whole)]
        greatest = _cast(reduced(keys, self.axes, Reduction("max", keys.info.dtype)), UINT64)
        return [greatest, *(whole or [_cast(position, UINT64)])]

    def merged(self, old: list[Expression], new: list[Expression]) -> list[Expression]:
        def position(a: Term, first: Term, b: Term, second: Term) -> Term:
            return ((b > a) | (b.equals(a) & (second < first))).choose(second, first)

        return [evaluated(lambda a, b: a.call("maximum", b), old[0], new[0]), evaluated(position, *old, *new)]

    def result(self, *totals: Expression) -> Expression:
        if self.reduction.skips_nan:
            return evaluated(lambda key, position: key.equals(0).choose(-1, position.astype(INT64)), *totals)
        return _cast(totals[1], INT64)


def partials_of(value: Expression, *, float64: bool) -> Partials | None:
    """It is None for a reduction that needs each block whole."""
    op, source = value.op, value.operands[0].info
    if not isinstance(op, Reduce):
        return Partials(value, range(op.kept if isinstance(op, ops.Bincount) else 0, source.ndim), value.info.dtype)
    method, result, *_ = op.reduction
    if method in ("min", "max"):
        return _Extremes(value, result)
    if method == "argmax":
        return _Positions(value, UINT64)
    if method in ("var", "std"):
        return _Moments(value, FLOAT64)
    if method not in ("sum", "mean") or op.reduction.takes_moments:
        return None
    if not is_integer(source.dtype):  # A float32 sum would lose a rounding with each tile.
        return _Sums(value, FLOAT64 if float64 else FLOAT32)
    if method == "sum" or 8 * source.dtype.itemsize + (source.size // value.info.size).bit_length() <= 63:
        return _Sums(value, INT64 if source.dtype.kind == "i" else UINT64)
    return None if is_integer(result) else _Sums(value, result)


def _cast(value: Expression, dtype: DType) -> Expression:
    return evaluated(lambda each: each.astype(dtype), value)
