"""Graphs as the front ends grow them: one operator at a time, with chains of views folded on the way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from clsched.errors import Error
from clsched.graph.axes import result_axes
from clsched.graph.graph import Graph, Node
from clsched.labels import Axes
from clsched.limits import Limits
from clsched.ops import Operator, Pointwise, Restride, Selection, ViewOperator
from clsched.tensor import Shape, TensorInfo, broadcast_shape
from clsched.view import View

_MAX_PASSED = 24  # So that a long chain of views and formulas is still built in linear time.
# Each view in a row keeps the one before it alive. A derived tensor needs them all, and may have no more than this.
_MOST_REMEMBERED = Limits.graph_nodes


class Written(NamedTuple):
    """A view as it was asked for. Folding bakes its operand's shape in, and this does not."""

    op: ViewOperator
    operands: tuple["Expression", ...]
    depth: int


@dataclass(eq=False, repr=False, slots=True)
class Expression:
    """An immutable value in a graph: an operator on other expressions, or a leaf that stands for some `source`."""

    info: TensorInfo
    op: Operator | None = None
    operands: tuple["Expression", ...] = ()
    name: str = ""
    source: Any = None
    labels: Axes | None = None
    """None if no axis has a label, so that one test spares such a tensor all work on them."""
    written: Written | None = None

    def __post_init__(self) -> None:
        self.labels = self.labels if self.labels and any(self.labels) else None

    @property
    def axes(self) -> Axes:
        return self.labels or (None,) * self.info.ndim


def apply(op: Operator, operands: Sequence[Expression], name: str = "") -> Expression:
    """Validates `op` on the operands. A view of a view becomes one node."""
    result = _folded(op, operands, name)
    # Labels are worked out here because folding forgets the steps. An operator that joins keeps only common ones.
    if operands[0].labels or (len(operands) > 1 and any(operand.labels for operand in operands)):
        axes = result_axes(op, [each.info for each in operands], [each.axes for each in operands], result.info.ndim)
        result.labels = axes if any(axes) else None
    return result


def _folded(op: Operator, operands: Sequence[Expression], name: str) -> Expression:
    if not isinstance(op, ViewOperator) or len(operands) != 1:
        return Expression(op.validate([operand.info for operand in operands]), op, tuple(operands), name)
    (operand,) = operands
    try:
        selection = op.select(Selection.whole(operand.info))
        info = TensorInfo(selection.shape, operand.info.dtype, selection.quantization)
    except Error as error:
        raise error.within(op.name) from None
    # The view goes in front of formulas that treat all elements alike. Then only what it keeps is ever computed,
    # even where a formula cannot fuse with what comes before it, and one plan serves all of its offsets.
    may_pass = _is_uniform(operand) and 0 < info.size <= operand.info.size and not info.quantization
    result = (may_pass and _passed(operand, selection, name)) or _restrided(operand, selection, info, name)
    result.written = _written(op, operand, selection)
    return result


def _written(op: ViewOperator, operand: Expression, selection: Selection) -> Written:
    """In a long run of views, the last one that is remembered takes in all that follow it."""
    if (last := operand.written) and last.depth >= _MOST_REMEMBERED:
        before = Restride(last.op.select(Selection.whole(last.operands[0].info)))
        if folded := before.then(selection):
            return last._replace(op=folded)
    return Written(op, (operand,), last.depth + 1 if last else 1)


def _restrided(operand: Expression, selection: Selection, info: TensorInfo, name: str) -> Expression:
    if isinstance(operand.op, Restride) and (folded := operand.op.then(selection)):
        return Expression(info, folded, operand.operands, name or operand.name)
    return Expression(info, Restride(selection), (operand,), name)


def _passed(value: Expression, selection: Selection, name: str) -> Expression | None:
    """The same formula of a selection from each of its operands."""
    done: dict[Expression, Expression | None] = {}
    selections: dict[Shape, Selection | None] = {value.info.shape: selection}

    def select(step: Expression) -> Expression | None:
        if step not in done and len(done) < _MAX_PASSED:
            done[step] = None
            done[step] = inside(step) if _is_uniform(step) else from_operand(step)
        return done.get(step)

    def inside(step: Expression) -> Expression | None:
        if len(operands := [found for each in step.operands if (found := select(each))]) < len(step.operands):
            return None
        info = TensorInfo(broadcast_shape([each.info.shape for each in operands]), step.info.dtype)
        return Expression(info, step.op, tuple(operands), step.name)

    def from_operand(step: Expression) -> Expression | None:
        if (shape := step.info.shape) not in selections:
            selections[shape] = _of_broadcast(selection, shape, value.info.shape)
        own = selections[shape]
        return own and _restrided(step, own, TensorInfo(own.shape, step.info.dtype), name)

    result = select(value)
    return result if result and result.info.shape == selection.shape else None


def _of_broadcast(selection: Selection, shape: Shape, whole: Shape) -> Selection | None:
    """What a selection from the whole takes of an operand of that shape. What is only broadcast stays as small."""
    folded = Restride(Selection(View.contiguous(shape).broadcast(whole), whole, None)).then(selection)
    own = folded.selection if folded else None
    if own and (view := own.view.reshape(own.shape)):
        sizes = tuple([size if stride else 1 for size, stride in zip(view.shape, view.strides, strict=True)])
        return Selection(view._replace(shape=sizes), sizes, None)
    return own


def _is_uniform(step: Expression) -> bool:
    return isinstance(step.op, Pointwise) and step.op.is_uniform


class Flattened(NamedTuple):
    """Expressions, numbered as a Graph numbers its values."""

    leaves: list[Expression]
    steps: list[Expression]
    numbers: dict[Expression, int]

    def graph(self, outputs: Sequence[Expression], device: int | str | None = None) -> Graph:
        nodes = (Node(s.op, tuple(self.numbers[o] for o in s.operands), s.name) for s in self.steps if s.op)
        inputs = tuple(leaf.info for leaf in self.leaves)
        return Graph(inputs, tuple(nodes), tuple(self.numbers[output] for output in outputs), device)


def flatten(outputs: Sequence[Expression], *, as_written: bool = False) -> Flattened:
    """All that the outputs depend on, operands first. Leaves are in the order in which they are met."""
    leaves: list[Expression] = []
    steps: list[Expression] = []
    seen: set[Expression] = set()
    stack = [(output, False) for output in reversed(outputs)]  # no recursion: chains may be thousands deep
    while stack:
        expression, expanded = stack.pop()
        if expanded:
            steps.append(expression)
        elif expression not in seen:
            seen.add(expression)
            if expression.op is None:
                leaves.append(expression)
            else:
                stack.append((expression, True))
                step = (as_written and expression.written) or expression
                stack += [(operand, False) for operand in reversed(step.operands)]
    return Flattened(leaves, steps, {expression: n for n, expression in enumerate(leaves + steps)})


def replaced(outputs: Sequence[Expression], stand_ins: dict[Expression, Expression]) -> list[Expression]:
    """The same values, computed from the stand-ins of some of their parts."""
    values = dict(stand_ins)
    for step in flatten(outputs).steps if stand_ins else ():
        if step not in values and any(operand in values for operand in step.operands):
            assert step.op
            values[step] = apply(step.op, [values.get(operand, operand) for operand in step.operands], step.name)
    return [values.get(output, output) for output in outputs]


def substitute(graph: Graph, inputs: Sequence[Expression]) -> list[Expression]:
    """The graph's outputs as expressions over other inputs."""
    values = list(inputs)
    for node in graph.nodes:
        values.append(apply(node.op, [values[operand] for operand in node.operands], node.name))
    return [values[output] for output in graph.outputs]
