"""The one graph type: what both front ends build, the wire carries and the planner reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from clsched.errors import Error, InvalidArgument, ResourceExhausted, brief
from clsched.ops import Operator
from clsched.tensor import TensorInfo

_MAX_SCALES = 1 << 23


class Node(NamedTuple):
    op: Operator
    operands: tuple[int, ...]
    name: str = ""


@dataclass(frozen=True)
class Graph:
    """A validated graph of operators. Made by `Stream.finalize`.

    Values are numbered: first the inputs, then one for each node. A node uses only values that come before its own.
    """

    inputs: tuple[TensorInfo, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    device: int | str | None = field(default=None, compare=False)
    """A hint: the index, kind or name of the device to run on."""
    values: tuple[TensorInfo, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        values = list(self.inputs)
        total = len(values) + len(self.nodes)
        scales = 0
        for number, node in enumerate(self.nodes):
            try:
                for operand in node.operands:
                    _check_reference(operand, total)
                    if operand >= len(values):
                        fault = f"uses value {operand}, which is not computed before it"
                        raise InvalidArgument(f"{fault}: a cycle, or nodes out of order", "CYCLE")
                sources = [values[operand] for operand in node.operands]
                scales = _count_scales(scales, sources)
                values.append(node.op.validate(sources))
                scales = _count_scales(scales + node.op.table_entries(sources), values[-1:])
            except Error as error:
                raise error.within(node_label(number, node.name)) from None
        for output in self.outputs:
            _check_reference(output, total)
        vars(self)["values"] = tuple(values)
        _count_scales(scales, self.results)

    @staticmethod
    def of(op: Operator, sources: Sequence[TensorInfo]) -> "Graph":
        return Graph(tuple(sources), (Node(op, tuple(range(len(sources)))),), (len(sources),))

    @property
    def results(self) -> tuple[TensorInfo, ...]:
        """The outputs' metadata."""
        return tuple([self.values[output] for output in self.outputs])

    def label(self, value: int) -> str:
        number = value - len(self.inputs)
        return f"input {value}" if number < 0 else node_label(number, self.nodes[number].name)

    def components(self) -> list[int]:
        """For each value, a label that it shares with exactly the values that it is connected to."""
        parents = list(range(len(self.values)))

        def root(value: int) -> int:
            while parents[value] != value:
                parents[value] = parents[parents[value]]
                value = parents[value]
            return value

        for value, node in enumerate(self.nodes, len(self.inputs)):
            for operand in node.operands:
                parents[root(operand)] = root(value)
        return [root(value) for value in range(len(parents))]


def node_label(number: int, name: str) -> str:
    return f"node {brief(name) if name else number}"


def scale_count(infos: Sequence[TensorInfo]) -> int:
    """The per-axis quantization values that these hold."""
    return sum([info.shape[q.axis] for info in infos if (q := info.quantization) and q.axis is not None])


def _count_scales(count: int, infos: Sequence[TensorInfo]) -> int:
    """Per-axis values are copied from node to node, which a small request could use to fill a server's memory."""
    count += scale_count(infos)
    if count > _MAX_SCALES:
        message = f"the graph handles more than {_MAX_SCALES} per-axis scales and bins, which is the limit"
        raise ResourceExhausted(message)
    return count


def _check_reference(value: int, total: int) -> None:
    if not 0 <= value < total:
        raise InvalidArgument(f"value {value} does not exist: the graph has {total} values", "DANGLING_REFERENCE")
