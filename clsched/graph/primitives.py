"""The operators that the server restates graphs in, of which any box can be taken. No client sends them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from clsched import ops
from clsched.formula import Builder, Formula, Term
from clsched.graph.expression import Expression, apply
from clsched.ops.resampling import sampled_part
from clsched.reduction import Reduction
from clsched.sampling import Sampling
from clsched.tensor import TensorInfo, broadcast_shape
from clsched.view import View


@dataclass(frozen=True)
class Evaluate(ops.Pointwise):
    """Any formula."""

    variadic = True
    given: Formula

    @property
    def is_uniform(self) -> bool:
        return not any(constant.shape for constant in self.given.constants)

    @property
    def structure(self) -> Hashable:
        steps, results, constants = self.given
        return (steps, results, tuple([constant.shape for constant in constants])) if constants else None

    def build(self, sources: Sequence[TensorInfo]) -> Formula:
        return self.given


@dataclass(frozen=True)
class Reduce(ops.Operator):
    """Any reduction. The reduced axes stay, with size 1. A selection's ranks are a second operand."""

    variadic = True
    axes: Sequence[int]
    reduction: Reduction

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        shape = broadcast_shape([source.shape for source in sources])
        return TensorInfo([1 if axis in self.axes else size for axis, size in enumerate(shape)], self.reduction.result)

    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[ops.Part]:
        builder, shape = Builder([each.dtype for each in sources]), broadcast_shape([each.shape for each in sources])
        return [ops.Part.reducing(builder.formula(*builder.operands), shape, self.axes, self.reduction)]


@dataclass(frozen=True)
class CountEach(ops.Bincount):
    """A bincount for each position along some first axes."""

    first_axes: int

    @property
    def kept(self) -> int:
        return self.first_axes


@dataclass(frozen=True)
class TakeSamples(ops.Operator):
    """Any sampling. Its results are stacked, and have the dtype of its samples."""

    variadic = resamples = True
    given: Sampling

    @property
    def structure(self) -> Hashable:
        return self.given.structure

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        return TensorInfo((len(self.given.which), *self.given.shape), self.given.dtype)

    def sampling(self, sources: Sequence[TensorInfo]) -> Sampling:
        return self.given

    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[ops.Part]:
        return [sampled_part(self.given, result)]


def computed(formula: Formula, *operands: Expression) -> Expression:
    return operands[0] if len(formula.steps) == 1 else apply(Evaluate(formula), operands)


def evaluated(write: Callable[..., Term], *operands: Expression) -> Expression:
    """The value of the formula that a function makes of a term for each operand."""
    builder = Builder([operand.info.dtype for operand in operands])
    return computed(builder.formula(write(*builder.operands)), *operands)


def reduced(operand: Expression, axes: Sequence[int], reduction: Reduction) -> Expression:
    return apply(Reduce(axes, reduction), [operand])


def viewed(operand: Expression, view: View, shape: Sequence[int]) -> Expression:
    """The elements of a view under that shape."""
    if tuple(shape) == operand.info.shape and view.reshape(operand.info.shape) == View.contiguous(operand.info.shape):
        return operand
    return apply(ops.Restride(ops.Selection(view, tuple(shape), None)), [operand])


def reshaped(operand: Expression, shape: Sequence[int]) -> Expression:
    return viewed(operand, View.contiguous(tuple(shape)), shape)


def joined(parts: Sequence[Expression], axis: int = 0) -> Expression:
    return parts[0] if len(parts) == 1 else apply(ops.Concatenate(axis), parts)
