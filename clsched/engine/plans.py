"""What a job's recipe becomes: a graph, and its shares configured for their devices. Plans hold no tensors."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from clsched.device.memory import footprint
from clsched.engine.spec import JobSpec
from clsched.graph.graph import Graph, Node, scale_count
from clsched.kernels.layout import WIDEST
from clsched.limits import Limits
from clsched.ops import Permute, Restride
from clsched.queue.placement import Share, place
from clsched.queue.worker import Worker
from clsched.tensor import TensorInfo

BYTES_PER_VALUE = 1024
"""About what the Python objects of one node take."""

_BYTES_PER_SCALE = 48
_BYTES_PER_ARGUMENT_BYTE = 9  # An index of one byte is kept as it came, and as an int64.


class DevicePlan:
    """A share of a graph, configured for its device. Making one blocks."""

    def __init__(self, graph: Graph, share: Share) -> None:
        self.worker, self.inputs, self.outputs = share
        self.graph = graph
        self.computed = [n for n in share.outputs if graph.outputs[n] >= len(graph.inputs)]
        """The other outputs are bare inputs, and take those inputs' buffers."""
        for n in share.inputs:
            self.worker.pool.check(graph.inputs[n].nbytes)
        self.operator = self.worker.device.configure_values(graph, [graph.outputs[n] for n in self.computed])
        sizes = [*(info.nbytes for info in self.operator.results), self.operator.workspace()]
        self.need = sum(map(footprint, sizes))
        """The memory of its results and its workspace."""


class Plan:
    """Many jobs may use one at once. Only the event loop's thread changes it."""

    def __init__(self, spec: JobSpec, limits: Limits) -> None:
        """Builds and checks the graph, which blocks."""
        recipe = spec.recipe
        graph = Graph(tuple(source.info for source in spec.sources), tuple(recipe.build()), recipe.outputs)
        for value in graph.values:
            limits.check("rank", value.ndim, "the rank of a tensor")
        for value in (*graph.inputs, *graph.results):
            limits.check("tensor_bytes", value.nbytes, "the bytes of a tensor")
        self.graph = _from_stored_order(graph, [n for n, source in enumerate(spec.sources) if source.transposed])
        self.results = graph.results
        self.by_share: dict[Share, DevicePlan] = {}
        self.host_bytes = (
            BYTES_PER_VALUE * (len(graph.values) + len(graph.outputs))
            + _BYTES_PER_SCALE * scale_count(graph.values)
            + _BYTES_PER_ARGUMENT_BYTE * recipe.argument_bytes
        )
        self._offset, self._shifts = recipe.offset or 0, range(1)
        if recipe.offset is not None and isinstance(view := graph.nodes[0].op, Restride) and view.selection.view.size:
            extent = view.selection.view.extent()
            self._shifts = range(-extent.start, graph.inputs[0].size - extent.stop + 1)

    def shift_for(self, spec: JobSpec) -> int | None:
        """By how many bytes this job's view lies further on than the plan's, or None if it leaves its source."""
        shift = (spec.recipe.offset or 0) - self._offset
        return shift * self.graph.inputs[0].dtype.itemsize if shift in self._shifts else None

    def shares_for(self, spec: JobSpec, workers: Sequence[Worker]) -> list[Share]:
        homes = [source.block.worker if source.block else None for source in spec.sources]
        return place(self.graph, homes, workers, any(sink.resident for sink in spec.sinks))

    def add(self, device_plan: DevicePlan) -> None:
        share = Share(device_plan.worker, device_plan.inputs, device_plan.outputs)
        if self.by_share.setdefault(share, device_plan) is device_plan:
            self.host_bytes += BYTES_PER_VALUE + device_plan.operator.host_bytes


class Planned(NamedTuple):
    """A plan as one job uses it."""

    plan: Plan
    devices: list[DevicePlan]
    source_shift: int


def plan_key(spec: JobSpec) -> Hashable:
    """All that a plan depends on. Kernels are chosen by a view's alignment, but not by the rest of its offset."""
    recipe, inputs = spec.recipe, [(source.info, source.transposed) for source in spec.sources]
    alignment = None if recipe.offset is None else recipe.offset * inputs[0][0].dtype.itemsize % WIDEST
    return recipe.key, recipe.outputs, alignment, *inputs


def _from_stored_order(graph: Graph, transposed: list[int]) -> Graph:
    """The same results from inputs of which some come with their axes reversed: a permute for each goes first."""
    if not transposed:
        return graph
    count, inputs = len(graph.inputs), list(graph.inputs)
    nodes: list[Node] = []
    numbers = [value if value < count else value + len(transposed) for value in range(len(graph.values))]
    for n in transposed:
        numbers[n] = count + len(nodes)
        nodes.append(Node(Permute(range(inputs[n].ndim)[::-1]), (n,)))
        inputs[n] = TensorInfo(inputs[n].shape[::-1], inputs[n].dtype)
    nodes += [node._replace(operands=tuple(numbers[operand] for operand in node.operands)) for node in graph.nodes]
    return Graph(tuple(inputs), tuple(nodes), tuple(numbers[output] for output in graph.outputs))
