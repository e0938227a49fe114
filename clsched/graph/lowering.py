"""A graph in the few operators of which any box can be taken. Quantization is spelled out, and then forgotten."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from clsched import ops
from clsched.compute import Conversion, Reduction
from clsched.graph.expression import Expression, apply
from clsched.graph.graph import Graph
from clsched.tensor import DType, TensorInfo
from clsched.view import View

_LARGE_BLOCK = 64  # A downsampling by more than this may have to take each block in parts, as a reduction does.


@dataclass(frozen=True)
class Convert(ops.Converter):
    """Any conversion, spelled out. No client sends it. Its terms vary along `axis`, if it has one."""

    given: Conversion
    axis: int | None
    dtype: DType

    def conversion(self, source: TensorInfo) -> tuple[Conversion, int | None]:
        return self.given, self.axis


@dataclass(frozen=True)
class Reduce(ops.Operator):
    """Any reduction, spelled out. No client sends it. The reduced axes stay, with size 1."""

    axes: Sequence[int]
    reduction: Reduction

    def infer(self, *sources: TensorInfo) -> TensorInfo:
        shape = [1 if axis in self.axes else size for axis, size in enumerate(sources[0].shape)]
        return TensorInfo(shape, self.reduction.result)

    def parts(self, sources: Sequence[TensorInfo], result: TensorInfo) -> list[ops.Part]:
        return [ops.Part.reducing(sources[0].shape, self.axes, self.reduction)]


def lowered(graph: Graph, inputs: Sequence[Expression]) -> list[Expression]:
    """Each of the graph's values, over those inputs."""
    values = list(inputs)
    for node, result in zip(graph.nodes, graph.values[len(inputs) :], strict=True):
        operands, source = [values[n] for n in node.operands], graph.values[node.operands[0]]
        values.append(_lowered(node.op, operands, source, result))
    return values


def viewed(operand: Expression, view: View, shape: Sequence[int]) -> Expression:
    """The elements of a view under that shape."""
    if tuple(shape) == operand.info.shape and view.reshape(operand.info.shape) == View.contiguous(operand.info.shape):
        return operand
    return apply(ops.Restride(ops.Selection(view, tuple(shape), None)), [operand])


def reshaped(operand: Expression, shape: Sequence[int]) -> Expression:
    return viewed(operand, View.contiguous(tuple(shape)), shape)


def joined(parts: Sequence[Expression], axis: int = 0) -> Expression:
    return parts[0] if len(parts) == 1 else apply(ops.Concatenate(axis), parts)


def _lowered(op: ops.Operator, operands: list[Expression], source: TensorInfo, result: TensorInfo) -> Expression:
    first = operands[0]
    match op:
        case ops.ViewOperator():
            return viewed(first, op.select(ops.Selection.whole(source)).view, result.shape)
        case ops.Downsample(method="stride"):
            return viewed(first, op.parts([source], result)[0].src, result.shape) if source.size else first
        case ops.Downsample() if source.size and math.prod(map(min, op.factors, source.shape)) > _LARGE_BLOCK:
            return _pooled(first, op, 0, [])
        case ops.Converter() if not isinstance(op, ops.AsType) and not (isinstance(op, ops.Rescale) and not op.shape):
            return apply(Convert(*op.conversion(source), op.dtype), operands)
        case ops.Reducer() if source.size:
            axes = range(source.ndim) if op.axis is None else [axis % source.ndim for axis in op.axis]
            reduction = Reduction(op.method, source.dtype, result.dtype)
            return reshaped(apply(Reduce(axes, reduction), operands), result.shape)
    return apply(op, operands)


def _pooled(source: Expression, op: ops.Downsample, axis: int, runs: list[tuple[int, int, int]]) -> Expression:
    """Along each axis there are whole blocks, then perhaps a ragged one: each run as (start, blocks, extent)."""
    shape, dtype = source.info.shape, source.info.dtype
    if axis < len(shape):
        (blocks, rest), factor = divmod(shape[axis], op.factors[axis]), op.factors[axis]
        choices = [run for run in ((0, blocks, factor), (blocks * factor, 1, rest)) if run[1] and run[2]]
        return joined([_pooled(source, op, axis + 1, [*runs, run]) for run in choices], axis)
    strides = View.contiguous(shape).strides
    legs = [(blocks, extent * stride) for (_, blocks, extent), stride in zip(runs, strides, strict=True) if blocks > 1]
    members = [(extent, stride) for (_, _, extent), stride in zip(runs, strides, strict=True) if extent > 1]
    sizes, steps = zip(*legs, *members, (1, 0), strict=True)
    view = View(sizes, steps, sum(run[0] * stride for run, stride in zip(runs, strides, strict=True)))
    assert op.method != "stride"
    reduce = Reduce(range(len(legs), len(sizes)), Reduction(op.method, dtype, dtype, skips_nan=True))
    return reshaped(apply(reduce, [viewed(source, view, sizes)]), [blocks for _, blocks, _ in runs])
