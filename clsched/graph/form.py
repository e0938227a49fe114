"""A graph apart from its parameters. Jobs and tiles that have one form share one plan."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from clsched.errors import Error
from clsched.graph.graph import Graph, Node
from clsched.ops import Operator, Restride
from clsched.sampling import LONGEST_AXIS
from clsched.tensor import TensorInfo
from clsched.view import View

ALIGNMENT = 16
"""Kernels are chosen by how a view is aligned, up to this many bytes, and not by the rest of its offset."""


class Volume(NamedTuple):
    """An input, or a view of one, that is only ever resampled."""

    info: TensorInfo
    holder: int
    view: View


class Form:
    """Nothing has been checked yet. Forms are equal if they differ only in their parameters.

    Those are the offsets of the `views`, the arrays of the `arguments`, and the sizes and strides of the `volumes`.
    """

    __slots__ = ("_hash", "_key", "arguments", "inputs", "nodes", "outputs", "views", "volumes")

    def __init__(self, inputs: tuple[TensorInfo, ...], nodes: Sequence[Node], outputs: tuple[int, ...]) -> None:
        self.inputs, self.nodes, self.outputs = inputs, nodes, outputs
        self.views: dict[int, int] = {}
        """The offset of each value that is a view of an input. Several that are alike are one launch, and not here."""
        self.arguments: dict[Operator, int] = {}
        """The first value of each different operator that has indices, origins or numbers."""
        alike = Counter(_view_key(node, inputs) for node in nodes) if len(nodes) > 1 else None
        key: list[Hashable] = [inputs, outputs]
        volumes = self.volumes = _volumes(inputs, nodes, outputs) if any(node.op.resamples for node in nodes) else {}
        first: dict[Hashable, int] = {}  # A plan takes equal nodes for one.
        if volumes:
            key[0] = tuple([_kind(info) if n in volumes else info for n, info in enumerate(inputs)])
        for value, node in enumerate(nodes, len(inputs)):
            op = node.op
            if value in volumes:
                key += _kind(volumes[value].info), node.operands, first.setdefault(node[:2], value)
            elif (view_key := _view_key(node, inputs)) and (alike is None or alike[view_key] == 1):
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


def _volumes(inputs: Sequence[TensorInfo], nodes: Sequence[Node], outputs: Sequence[int]) -> dict[int, Volume]:
    found, used = dict[int, Volume](), set(outputs)  # By anything but a resampling.
    for value, (op, operands, _) in reversed(list(enumerate(nodes, len(inputs)))):
        if isinstance(op, Restride) and value not in used and len(operands) == 1 and 0 <= operands[0] < len(inputs):
            with contextlib.suppress(Error):
                info = op.validate(inputs[operands[0]])
                if max(info.shape, default=0) <= LONGEST_AXIS and (view := op.selection.view.reshape(info.shape)):
                    found[value] = Volume(info, operands[0], view)
        if not op.resamples and value not in found:
            used.update(operands)
    for number, info in enumerate(inputs):
        if number not in used and max(info.shape, default=0) <= LONGEST_AXIS:
            found[number] = Volume(info, number, View.contiguous(info.shape))
    return found


def _kind(info: TensorInfo) -> Hashable:
    return info.dtype.num, info.quantization
