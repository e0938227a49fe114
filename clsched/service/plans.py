"""From a job's message to routes on devices, through a bounded cache."""

import math
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from clsched.graph.graph import Graph, scale_count
from clsched.kernels.gpu import SMALL_BYTES
from clsched.kernels.layout import WIDEST
from clsched.limits import MIB, Limits
from clsched.queue.job import Route
from clsched.queue.placement import Share, place
from clsched.queue.worker import Worker
from clsched.tensor import MAX_RANK, TensorInfo
from clsched.wire import clsched_pb2 as pb
from clsched.wire.graphs import decode_graph, output_values

_CACHE_BYTES = 32 * MIB
_BYTES_PER_VALUE = 1024  # about what the Python objects of one node take
_BYTES_PER_SCALE = 48


class Planned(NamedTuple):
    graph: Graph
    routes: list[Route]
    source_shift: int


class Query:
    """What a job's plan depends on. A single view's key leaves out its offset, apart from the alignment."""

    def __init__(
        self,
        message: pb.Job,
        inputs: Sequence[TensorInfo],
        homes: Sequence[Worker | None],
        workers: Sequence[Worker],
        keeping: bool,
    ) -> None:
        self.message, self.inputs, self.homes, self.workers, self.keeping = message, inputs, homes, workers, keeping
        nodes, outputs = message.nodes, output_values(message)
        self.offset: int | None = None
        if len(nodes) == len(inputs) == 1 and outputs == (1,) and (node := nodes[0]).HasField("restride"):
            view = node.restride
            self.offset = view.offset
            view.offset = self.offset % (WIDEST // inputs[0].dtype.itemsize)
            self.nodes: tuple[bytes, ...] = (node.SerializeToString(),)
            view.offset = self.offset
        else:
            self.nodes = tuple([node.SerializeToString() for node in nodes])
        self.key: Hashable = (*inputs, self.nodes, outputs)
        self.values = len(inputs) + len(self.nodes) + len(outputs)

    @property
    def effort(self) -> int:
        """A rough measure of the time that planning takes: under 10 is a millisecond, and under 100 some tens."""
        stretchable = any(info.quantization and info.quantization.axis is not None for info in self.inputs)
        padded = self.values < 100 and any(node.HasField("pad") for node in self.message.nodes)
        if self.offset is None:
            moved = sum(info.nbytes for info in self.inputs)
        else:
            moved = math.prod(self.message.nodes[0].restride.shape[:MAX_RANK]) * self.inputs[0].dtype.itemsize
        on_gpu = any(worker.device.kind != "cpu" for worker in self.workers)
        tiled = on_gpu and bool(self.nodes) and moved > SMALL_BYTES  # choosing a tile takes some milliseconds
        return 3 * self.values + sum(map(len, self.nodes)) // 256 + 10 * (stretchable + padded + tiled)


class _Entry:
    def __init__(self, query: Query, graph: Graph) -> None:
        self.graph, self.offset = graph, query.offset or 0
        self.routes: dict[Share, Route] = {}
        scales = scale_count(graph.values)
        self.weight = _BYTES_PER_VALUE * query.values + _BYTES_PER_SCALE * scales + 9 * sum(map(len, query.nodes))
        self.shifts = range(1)
        """By how many elements the view can move and stay inside its source."""
        if query.offset is not None and graph.results[0].size:
            extent = graph.nodes[0].op.selection.view.extent()  # type: ignore[attr-defined]
            self.shifts = range(-extent.start, graph.inputs[0].size - extent.stop + 1)


class Plans:
    """Safe from any thread."""

    def __init__(self, limits: Limits) -> None:
        self.weight = 0
        self._limits = limits
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def cached(self, query: Query) -> Planned | None:
        if (entry := self._entry(query)) is None:
            return None
        try:
            return self._planned(query, entry, [entry.routes[share] for share in self._shares(query, entry)])
        except KeyError:
            return None

    def find_or_make(self, query: Query) -> Planned:
        return self.cached(query) or self.make(query)

    def make(self, query: Query) -> Planned:
        old = self._entry(query)
        entry = _Entry(query, old.graph if old else self._decode(query))
        if old:
            entry.offset, entry.routes = old.offset, dict(old.routes)
        routes = [entry.routes.get(share) or Route(entry.graph, share) for share in self._shares(query, entry)]
        entry.routes |= {Share(route.worker, route.inputs, route.outputs): route for route in routes}
        entry.weight += sum(route.configured._weight + _BYTES_PER_VALUE for route in entry.routes.values())
        with self._lock:
            if replaced := self._entries.pop(query.key, None):
                self.weight -= replaced.weight
            if entry.weight <= _CACHE_BYTES // 2:
                self._entries[query.key] = entry
                self.weight += entry.weight
            while self.weight > _CACHE_BYTES:
                self.weight -= self._entries.popitem(last=False)[1].weight
        return self._planned(query, entry, routes)

    def _entry(self, query: Query) -> _Entry | None:
        with self._lock:
            if (entry := self._entries.get(query.key)) is None or (
                query.offset or 0
            ) - entry.offset not in entry.shifts:
                return None
            self._entries.move_to_end(query.key)
            return entry

    def _decode(self, query: Query) -> Graph:
        graph = decode_graph(query.message, query.inputs)
        for value in graph.values:
            self._limits.check("rank", value.ndim, "the rank of a tensor")
        for value in (*graph.inputs, *graph.results):
            self._limits.check("tensor_bytes", value.nbytes, "the bytes of a tensor")
        return graph

    @staticmethod
    def _shares(query: Query, entry: _Entry) -> list[Share]:
        return place(entry.graph, query.homes, query.workers, query.keeping)

    @staticmethod
    def _planned(query: Query, entry: _Entry, routes: list[Route]) -> Planned:
        shift = 0 if query.offset is None else (query.offset - entry.offset) * query.inputs[0].dtype.itemsize
        return Planned(entry.graph, routes, shift)
