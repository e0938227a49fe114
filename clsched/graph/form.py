"""A graph apart from its parameters. Jobs and tiles that have one form share one plan."""

from collections import Counter
from collections.abc import Hashable, Sequence

from clsched.graph.graph import Graph, Node
from clsched.ops import Operator, Restride
from clsched.tensor import TensorInfo

ALIGNMENT = 16
"""Kernels are chosen by how a view is aligned, up to this many bytes, and not by the rest of its offset."""


class Form:
    """Nothing has been checked yet. The parameters are the offsets of the `views`, and the arrays of the `arguments`.

    Forms are equal if they differ only in those.
    """

    __slots__ = ("_hash", "_key", "arguments", "inputs", "nodes", "outputs", "views")

    def __init__(self, inputs: tuple[TensorInfo, ...], nodes: Sequence[Node], outputs: tuple[int, ...]) -> None:
        self.inputs, self.nodes, self.outputs = inputs, nodes, outputs
        self.views: dict[int, int] = {}
        """The offset of each value that is a view of an input. Several that are alike are one launch, and not here."""
        self.arguments: dict[Operator, int] = {}
        """The first value of each different operator that has indices, origins or numbers."""
        alike = Counter(_view_key(node, inputs) for node in nodes) if len(nodes) > 1 else None
        key: list[Hashable] = [inputs, outputs]
        for value, node in enumerate(nodes, len(inputs)):
            op = node.op
            if (view_key := _view_key(node, inputs)) and (alike is None or alike[view_key] == 1):
                assert isinstance(op, Restride)
                view, shape, quantization = op.selection
                self.views[value] = view.offset
                key += view_key, shape, quantization, view.offset * inputs[node.operands[0]].dtype.itemsize % ALIGNMENT
            elif (structure := op.structure) is not None:
                key += op.name, structure, self.arguments.setdefault(op, value), node.operands
            else:
                key += op, node.operands
        self._key = tuple(key)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Form) and self._key == other._key

    def node(self, value: int) -> Node:
        return self.nodes[value - len(self.inputs)]

    def graph(self) -> Graph:
        return Graph(self.inputs, tuple(self.nodes), self.outputs)


def _view_key(node: Node, inputs: Sequence[TensorInfo]) -> Hashable:
    op, operands, _ = node
    if isinstance(op, Restride) and len(operands) == 1 and 0 <= operands[0] < len(inputs):
        view = op.selection.view
        return None if 0 in view.shape else (operands, view.shape, view.strides)
    return None
