"""A graph with one output whose inputs gain rows: which of them it grows with, and its value for any number of rows.

Whether a step leaves axis 0 whole and in place is found by trying it on far more rows than any argument speaks of.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clsched import ops
from clsched.errors import Error
from clsched.graph.expression import Expression, apply
from clsched.graph.graph import Graph
from clsched.tensor import MAX_BYTES, TensorInfo
from clsched.view import coalesce

_MANY_ROWS = (1 << 31) - 1


class Growth(NamedTuple):
    inputs: tuple[int, ...]
    """Those whose rows become the output's."""
    broadcasts: bool
    """Whether they meet only in formulas, where one that has a single row can serve for all."""


def growth_of(graph: Graph, able: Collection[int]) -> Growth:
    """`able` has the inputs that may gain rows. One that any step takes in another way keeps the rows that it has."""
    widest = max(with_rows(_plain(info), 1).nbytes if info.ndim else 1 for info in graph.values)
    rows = min(_MANY_ROWS, MAX_BYTES // 4 // max(widest, 1))
    growing = {n for n in able if graph.inputs[n].ndim and getattr(graph.inputs[n].quantization, "axis", None) != 0}
    while True:
        carried = [{n} & growing for n in range(len(graph.inputs))]
        fixed, broadcasts = set[int](), True
        for value, (op, operands, _) in enumerate(graph.nodes, len(graph.inputs)):
            result = graph.values[value]
            alike = [n for n in operands if carried[n] and _has_rows_of(graph.values[n], result, len(operands))]
            alike = alike if alike and _keeps_rows(graph, value, alike, rows) else []
            carried.append(set().union(*(carried[n] for n in alike)))
            fixed.update(*(carried[n] for n in operands if n not in alike))
            broadcasts &= len(alike) < 2 or isinstance(op, ops.Pointwise)
        if not fixed:
            return Growth(tuple(sorted(carried[graph.outputs[0]])), broadcasts)
        growing -= fixed


def grown(graph: Graph, inputs: Sequence[Expression]) -> Expression:
    """The output, from inputs of which those that it grows with may have other numbers of rows than the graph's."""
    values = list(inputs)
    for (op, operands, _), result in zip(graph.nodes, graph.values[len(inputs) :], strict=True):
        if (now := values[operands[0]].info.shape[:1]) != graph.values[operands[0]].shape[:1]:
            op = _restated(op, result, *now)
        values.append(apply(op, [values[n] for n in operands]))
    return values[graph.outputs[0]]


def rows_of(info: TensorInfo) -> int:
    return info.shape[0] if info.shape else 0


def with_rows(info: TensorInfo, rows: int) -> TensorInfo:
    return (
        info if info.shape[:1] in ((), (rows,)) else TensorInfo((rows, *info.shape[1:]), info.dtype, info.quantization)
    )


def _plain(info: TensorInfo) -> TensorInfo:
    return TensorInfo(info.shape, info.dtype)


def _has_rows_of(operand: TensorInfo, result: TensorInfo, operands: int) -> bool:
    return operand.shape[:1] == result.shape[:1] and (operands == 1 or operand.ndim == result.ndim)


def _keeps_rows(graph: Graph, value: int, growing: Sequence[int], rows: int) -> bool:
    (op, operands, _), result = graph.nodes[value - len(graph.inputs)], graph.values[value]
    try:
        sources = [with_rows(graph.values[n], rows) if n in growing else graph.values[n] for n in operands]
        if (op := _restated(op, result, rows)).validate(sources) != with_rows(result, rows):
            return False
    except Error:
        return False
    if not isinstance(op, ops.ViewOperator) or not with_rows(result, 1).size:
        return True
    # The view's first axis may have merged with the next ones.
    (view,), row_size = coalesce(op.select(ops.Selection.whole(sources[0])).view), sources[0].size // rows
    each, rest = divmod(view.shape[0], rows)
    return not rest and view.strides[0] * each == row_size and view.narrow(0, 0, each).fits(row_size)


def _restated(op: ops.Operator, result: TensorInfo, rows: int) -> ops.Operator:
    """Some operators spell out the shape of their result."""
    shape = rows, *result.shape[1:]
    match op:
        case ops.Reshape() | ops.Broadcast():
            return replace(op, shape=shape)
        case ops.Resize():
            return ops.Resize(shape, order=op.order, dtype=op.dtype)
        case ops.Resample() if len(op.matrix_shape) == 2 and len(op.shape) == result.ndim:
            if np.array_equal(op.matrices[0, 0], np.eye(1, result.ndim + 1)[0]):
                return op.with_shape(shape)
    return op
