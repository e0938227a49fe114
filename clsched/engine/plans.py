"""What a job's recipe becomes: a graph, and its shares configured for their devices. Plans hold no tensors."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from clsched.device.memory import footprint
from clsched.engine.paging import Paging
from clsched.engine.spec import Endpoint, JobSpec, Sink, Source
from clsched.graph.cropping import cropped
from clsched.graph.graph import Graph, Node, scale_count
from clsched.kernels.layout import WIDEST
from clsched.limits import CHUNK_BYTES, MIB, Limits
from clsched.ops import Permute, Restride
from clsched.queue.admission import Ticket
from clsched.queue.cache import CachedBlock
from clsched.queue.device_job import DeviceJob
from clsched.queue.fairness import Flow
from clsched.queue.placement import Share, expected_seconds, place
from clsched.queue.worker import Account, Worker
from clsched.tensor import TensorInfo

BYTES_PER_VALUE = 1024
"""About what the Python objects of one node take."""

_URGENT_BYTES = 32 * MIB
_QUICK_TRANSFERS = 16
_BYTES_PER_SCALE = 48
_BYTES_PER_ARGUMENT_BYTE = 9  # An index of one byte is kept as it came, and as an int64.


class DevicePlan:
    """A share of a graph, configured for its device, and what a job that runs it asks of that device."""

    def __init__(self, graph: Graph, share: Share, spec: JobSpec) -> None:
        """Blocks. It uses only those facts of the job that are in its `plan_key`."""
        self.share, self.worker = share, share.worker
        sources, sinks, worker = spec.sources, spec.sinks, share.worker
        values = {n: graph.outputs[n] for n in share.outputs}
        here = {n for n in share.inputs if _home(sources[n]) is worker}
        self.shared = {n: values.pop(n) for n in share.outputs if sinks[n].shares and graph.outputs[n] in here}
        """The outputs that are made of an input's own blocks, with that input."""
        read = {*values.values(), *(operand for node in graph.nodes for operand in node.operands)}
        self.inputs = [n for n in share.inputs if n in read or n not in here]
        maps = {n: block_map for n in self.inputs if n in here and (block_map := sources[n].block_map)}
        self.whole = [n for n in self.inputs if n in here and n not in maps]
        """The inputs that the store has on this device, each in one block."""
        self.cached = [n for n in self.whole if isinstance(sources[n].whole, CachedBlock)]
        for n in {*self.inputs} - here:
            worker.pool.check(graph.inputs[n].nbytes)
        # Only one tensor can take an input's buffer over, and only if that is the job's own.
        takers = {value: n for n, value in values.items() if sinks[n].resident and value not in here}
        computed = [
            n
            for n, value in values.items()
            if value >= len(graph.inputs) or value in maps or (sinks[n].resident and takers.get(value) != n)
        ]
        self.operator = worker.device.configure_values(graph, [values[n] for n in computed], maps)
        self.paging = Paging(self.operator, sources, worker) if maps else None
        self.outputs = values | {n: position for position, n in enumerate(computed, len(graph.inputs))}
        """Each output's place among the inputs' buffers and then the results'. A bare input is not copied."""
        # An input that is also an output must be copied, since its buffer is kept, or drained into what it overlaps.
        self.read_in_place = {n for n in share.inputs if _in_place(spec.sources[n]) is self.worker} - {*values.values()}
        self.written_in_place = {
            self.outputs[n]: n for n in computed if _written_in_place(spec.sinks[n], spec.sources) is self.worker
        }
        """The outputs that go straight into the caller's memory on this card, by their buffers' places."""
        at_hand = self.read_in_place | here
        self.filled = {n: graph.inputs[n].nbytes for n in share.inputs if n not in at_hand}
        """The sizes of the inputs that have yet to be brought to this device."""

        results = enumerate(self.operator.results, len(graph.inputs))
        allocated = self.filled | {place: info.nbytes for place, info in results if place not in self.written_in_place}
        unfinished = [n for n in values if self.outputs[n] not in self.written_in_place]
        kept = {self.outputs[n] for n in values if spec.sinks[n].resident}
        scratch = [sources[n].scratch_bytes for n in self.filled]
        self.need = sum(map(footprint, [*allocated.values(), *scratch, self.operator.workspace()]))
        self.need += self.paging.need if self.paging else 0
        self.keeps = sum(footprint(allocated.get(place, 0)) for place in kept)

        sent = [n for n in unfinished if not spec.sinks[n].resident]
        self.transferred = sum(self.filled.values()) + sum(graph.values[values[n]].nbytes for n in sent)
        self.short = self.transferred + self.operator.cost <= _URGENT_BYTES
        """A longer job of high priority takes the ordinary queues, or it would block the urgent one."""
        self.quick = (
            all(spec.sources[n].data is not None for n in self.filled)
            and all(spec.sinks[n].inline for n in sent)
            and self.transferred <= CHUNK_BYTES
            and len(self.filled) + len(sent) <= _QUICK_TRANSFERS
            and len(self.operator.windows) <= 1
            and not (self.paging and self.paging.loads)
            and self.operator.cost <= _URGENT_BYTES
        )
        """Whether it is a single step. That step gives the `replies`, and the other outputs are `drained`."""
        self.replies = sent if self.quick else []
        self.drained = [n for n in unfinished if not self.quick or spec.sinks[n].resident]

    def pins(self, sources: Sequence[Source]) -> dict[Hashable, int] | None:
        """The large cached blocks that a job reads, with their sizes."""
        if not self.cached and not self.paging:
            return None
        pins: dict[Hashable, int] = {block: footprint(block.nbytes) for n in self.cached if (block := sources[n].whole)}
        return pins | self.paging.pins(sources) if self.paging else pins

    def fits(self, sources: Sequence[Source]) -> bool:
        """Whether those blocks leave room for the job, and no input that lies in files belongs to another device."""
        if any((contents := sources[n].contents) and contents.backing for n in self.filled):
            return False
        return not (pins := self.pins(sources)) or self.need + sum(pins.values()) <= self.worker.policy.memory.room

    def new_job(self, sources: Sequence[Source], flow: Flow, label: str) -> DeviceJob:
        """Nothing is reserved or allocated yet."""
        account = Account(label, expected_seconds(self.worker, self.transferred, self.operator.cost))
        ticket = Ticket(flow, self.need, self.keeps, self.quick, self.pins(sources))
        return DeviceJob(self.worker, ticket, account, urgent=self.short and flow.priority == "high")


class JobPlan:
    """Many jobs may use one at once. Only the event loop's thread changes it."""

    def __init__(self, spec: JobSpec, limits: Limits) -> None:
        """Builds and checks the graph, which blocks."""
        recipe = spec.recipe
        graph = Graph(tuple(source.info for source in spec.sources), tuple(recipe.build()), recipe.outputs)
        for value in graph.values:
            limits.check("rank", value.ndim, "the rank of a tensor")
        narrow, self.boxes = cropped(graph, [n for n, source in enumerate(spec.sources) if source.croppable])
        for value in (*narrow.inputs, *graph.results):
            limits.check("tensor_bytes", value.nbytes, "the bytes of a tensor")
        self.graph = _from_stored_order(
            narrow, {n: source.order for n, source in enumerate(spec.sources) if source.order}
        )
        self.results = graph.results
        self.reads_files = any(source.contents and source.contents.backing for source in spec.sources)
        self.keeps_tensors = any(sink.resident for sink in spec.sinks)
        self.reply_bytes = sum(info.nbytes for info, sink in zip(self.results, spec.sinks, strict=True) if sink.inline)
        self._homes = [_home(source) for source in spec.sources]
        self.by_share: dict[Share, DevicePlan] = {}
        self.host_bytes = (
            BYTES_PER_VALUE * (len(graph.values) + len(graph.outputs))
            + _BYTES_PER_SCALE * scale_count(graph.values)
            + _BYTES_PER_ARGUMENT_BYTE * recipe.argument_bytes
        )
        self._offset, self._shifts = recipe.offset or 0, range(1)
        self._alone: dict[Worker, list[DevicePlan]] = {}  # With no choice of device, placement never changes.
        movable = recipe.offset is not None and self.graph is graph and not spec.sources[0].block_map
        if movable and isinstance(view := graph.nodes[0].op, Restride) and view.selection.view.size:
            extent = view.selection.view.extent()
            self._shifts = range(-extent.start, graph.inputs[0].size - extent.stop + 1)

    def shift_for(self, spec: JobSpec) -> int | None:
        """By how many bytes this job's view lies further on than the plan's, or None if it leaves its source."""
        shift = (spec.recipe.offset or 0) - self._offset
        return shift * self.graph.inputs[0].dtype.itemsize if shift in self._shifts else None

    def shares(self, workers: Sequence[Worker]) -> list[Share]:
        """Where a job should run now."""
        return place(self.graph, self._homes, workers, self.keeps_tensors)

    def placed(self, workers: Sequence[Worker]) -> list[DevicePlan]:
        """The plans of those shares. Raises KeyError if one has not been made."""
        if len(workers) > 1:
            return [self.by_share[share] for share in self.shares(workers)]
        if (worker := workers[0]) not in self._alone:
            self._alone[worker] = [self.by_share[share] for share in self.shares(workers)]
        return self._alone[worker]

    def add(self, device_plan: DevicePlan) -> None:
        if self.by_share.setdefault(device_plan.share, device_plan) is device_plan:
            self.host_bytes += BYTES_PER_VALUE + device_plan.operator.host_bytes


class Planned(NamedTuple):
    """A plan as one job uses it."""

    plan: JobPlan
    devices: list[DevicePlan]
    source_shift: int
    releases: Sequence[Callable[[], None]] = ()
    """Each gives back what the plan counts for in one budget."""


def plan_key(spec: JobSpec) -> Hashable:
    """All that a plan depends on. Kernels are chosen by a view's alignment, but not by the rest of its offset."""
    recipe, sources = spec.recipe, spec.sources
    key: list[Hashable] = [recipe.key, recipe.outputs]
    key.append(None if recipe.offset is None else recipe.offset * sources[0].info.dtype.itemsize % WIDEST)
    for source in sources:
        info = source.info
        key += info.shape, info.dtype, info.quantization, source.order, source.croppable
        key += source.data is None, _home(source), source.card and _in_place(source)
        key += source.block_map, source.contents and not source.contents.backing
    for sink in spec.sinks:
        key += sink.resident, sink.shares, sink.inline, sink.card and _written_in_place(sink, sources)
    return tuple(key)


def _home(source: Source) -> Worker | None:
    return source.contents.worker if source.contents else None


def _in_place(endpoint: Endpoint) -> Worker | None:
    """The device whose kernels can use the caller's own memory. They need it aligned as their own buffers are."""
    return endpoint.card.worker if endpoint.card and endpoint.card.offset % WIDEST == 0 else None


def _written_in_place(sink: Sink, sources: Sequence[Source]) -> Worker | None:
    """Kernels must not write what they read. The output's size is not known yet, so it must start after every input."""
    if not (place := sink.card):
        return None
    ends = [each.card.offset + each.info.nbytes for each in sources if each.card and each.card.region is place.region]
    return _in_place(sink) if max(ends, default=0) <= place.offset else None


def _from_stored_order(graph: Graph, transposed: dict[int, tuple[int, ...]]) -> Graph:
    """The same results from inputs of which some come with their axes in another order, by a permute for each."""
    if not transposed:
        return graph
    count, inputs = len(graph.inputs), list(graph.inputs)
    nodes: list[Node] = []
    numbers = [value if value < count else value + len(transposed) for value in range(len(graph.values))]
    for n, order in transposed.items():
        numbers[n] = count + len(nodes)
        nodes.append(Node(Permute([order.index(axis) for axis in range(len(order))]), (n,)))
        inputs[n] = TensorInfo([inputs[n].shape[axis] for axis in order], inputs[n].dtype)
    nodes += [node._replace(operands=tuple(numbers[operand] for operand in node.operands)) for node in graph.nodes]
    return Graph(tuple(inputs), tuple(nodes), tuple(numbers[output] for output in graph.outputs))
