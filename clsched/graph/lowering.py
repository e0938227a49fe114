"""A graph in the few operators of which any box can be taken. Quantization is spelled out, and then forgotten."""

import math
from collections.abc import Sequence

from clsched import ops
from clsched.formula import Formula
from clsched.graph.expression import Expression, apply
from clsched.graph.graph import Graph
from clsched.graph.primitives import TakeSamples, computed, evaluated, joined, reduced, reshaped, viewed
from clsched.graph.quantiles import number_count, selected
from clsched.reduction import Reduction
from clsched.tensor import FLOAT64, TensorInfo
from clsched.view import View

_LARGE_BLOCK = 64  # A downsampling by more than this may have to take each block in parts, as a reduction does.


def lowered(graph: Graph, inputs: Sequence[Expression]) -> list[Expression]:
    """Each of the graph's values, over those inputs."""
    values = list(inputs)
    for node, result in zip(graph.nodes, graph.values[len(inputs) :], strict=True):
        operands, sources = [values[n] for n in node.operands], [graph.values[n] for n in node.operands]
        values.append(_lowered(node.op, operands, sources, result))
    return values


def _lowered(op: ops.Operator, operands: list[Expression], sources: list[TensorInfo], result: TensorInfo) -> Expression:
    first, source = operands[0], sources[0]
    if op.resamples:
        ((formula, *_, sampling),) = op.parts(sources, result)
        assert sampling and isinstance(formula, Formula)
        return computed(formula, reshaped(apply(TakeSamples(sampling), operands), result.shape))
    match op:
        case ops.ViewOperator():
            return viewed(first, op.select(ops.Selection.whole(source)).view, result.shape)
        case ops.Downsample(method="stride"):
            return viewed(first, op.parts([source], result)[0].src, result.shape) if source.size else first
        case ops.Downsample() if source.size and math.prod(map(min, op.factors, source.shape)) > _LARGE_BLOCK:
            formula, reduction = op.reduction(source.dtype)
            return _pooled(computed(formula, first), op.factors, reduction, [])
        case ops.Pointwise():
            return computed(op.formula(sources), *operands)
        case ops.Selector() if source.size and result.size:
            return selected(op, first)
        case ops.Reducer() if source.size and result.size:
            (formula, reduction), axes = op.reduction(source.dtype), op.axes(source)
            if reduction.method != "mean" or not reduction.skips_nan:
                return reshaped(reduced(computed(formula, first), axes, reduction), result.shape)
            total = reduced(evaluated(lambda x: x.astype(FLOAT64), first), axes, Reduction("sum", FLOAT64, True))
            mean = evaluated(lambda a, n: (a / n).astype(result.dtype), total, number_count(first, axes))
            return reshaped(mean, result.shape)
    return apply(op, operands)


def _pooled(source: Expression, factors: Sequence[int], how: Reduction, runs: list[tuple[int, int, int]]) -> Expression:
    """Along each axis there are whole blocks, then perhaps a ragged one: each run as (start, blocks, extent)."""
    shape, axis = source.info.shape, len(runs)
    if axis < len(shape):
        (blocks, rest), factor = divmod(shape[axis], factors[axis]), factors[axis]
        choices = [run for run in ((0, blocks, factor), (blocks * factor, 1, rest)) if run[1] and run[2]]
        return joined([_pooled(source, factors, how, [*runs, run]) for run in choices], axis)
    strides = View.contiguous(shape).strides
    legs = [(blocks, extent * stride) for (_, blocks, extent), stride in zip(runs, strides, strict=True) if blocks > 1]
    members = [(extent, stride) for (_, _, extent), stride in zip(runs, strides, strict=True) if extent > 1]
    sizes, steps = zip(*legs, *members, (1, 0), strict=True)
    view = View(sizes, steps, sum(run[0] * stride for run, stride in zip(runs, strides, strict=True)))
    pooled = reduced(viewed(source, view, sizes), range(len(legs), len(sizes)), how)
    return reshaped(pooled, [blocks for _, blocks, _ in runs])
