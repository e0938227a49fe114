"""A job on the devices: from its reservation of memory, through uploads, kernels and downloads, to its results.

A job owns its buffers until the device has finished with them, whatever happens to the call that brought it.
"""

import asyncio
import copy
import logging
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from typing import Any

from clsched.device import Buffer, CommandQueue
from clsched.device.configured import LAUNCH_COST, Window
from clsched.device.memory import footprint
from clsched.errors import Error, Internal
from clsched.graph.graph import Graph
from clsched.limits import CHUNK_BYTES, MIB
from clsched.ops import TensorPack
from clsched.queue.fairness import Flow
from clsched.queue.placement import Share, expected_seconds
from clsched.queue.policy import Lane
from clsched.queue.transfers import Drainer, Feeder, Port, feed, fetch, nothing
from clsched.queue.worker import Block, Command, Stages
from clsched.tasks import together

log = logging.getLogger(__name__)

_URGENT_BYTES = 32 * MIB  # a larger job of high priority takes the ordinary queues, or it would block the urgent one
_QUICK_TRANSFERS = 16


class Fate(Enum):
    RETURN = "the output's bytes go in the result"
    KEEP = "the output stays resident"


Source = bytes | Block | Feeder
Sink = Fate | Drainer


class Route:
    """A share of a graph, configured for its device. It holds no tensors, so jobs can have it in common."""

    def __init__(self, graph: Graph, share: Share) -> None:
        self.worker, self.inputs, self.outputs = share
        self.graph = graph
        self.computed = [n for n in share.outputs if graph.outputs[n] >= len(graph.inputs)]
        """The other outputs are bare inputs, and take those inputs' buffers."""
        pruned = copy.copy(graph)
        vars(pruned)["outputs"] = tuple(graph.outputs[n] for n in self.computed)
        for n in share.inputs:
            self.worker.pool.check(graph.inputs[n].nbytes)
        self.configured = self.worker.device.configure(pruned)
        self.made = [info.nbytes for info in pruned.results]
        self.need = sum(map(footprint, [*self.made, self.configured.workspace()]))


class Job:
    """`on_end` is called once, after every device has finished. Blocks among the results are valid during that call."""

    def __init__(
        self,
        label: str,
        flow: Flow,
        routes: Sequence[Route],
        sources: Sequence[Source],
        sinks: Sequence[Sink],
        source_shift: int,
        on_end: Callable[[Error | None], None],
    ) -> None:
        """`source_shift` moves every read by that many bytes: one route serves views that differ only in offset."""
        self.label, self.flow, self.sources, self.sinks, self.source_shift = label, flow, sources, sinks, source_shift
        self.results: list[bytes | Block | None] = [None] * len(sinks)
        self.runs = [Run(self, route) for route in routes]
        self._made: list[Block] = []
        self._left, self._on_end = len(routes), on_end
        self._error: Error | None = None
        self._started: list[Run] = []

    def start(self) -> None:
        for run in self.runs:
            self._started.append(run)
            run.worker.submit(run)
            if self._error:
                run.end(self._error)

    def abort(self, error: Error) -> None:
        self._error = self._error or error
        for run in tuple(self._started):
            run.end(error)

    def _run_ended(self, run: "Run", made: list[Block]) -> None:
        self._made += made
        if run.error and not self._error:
            self.abort(run.error)
        self._left -= 1
        if not self._left:
            self._on_end(self._error)
            for block in self._made:
                block.count(users=-1)
            self.runs, self._started, self._on_end = [], [], nothing  # type: ignore[assignment]  # ends the cycles


class Run(Port):
    """One route of one job. A quick run is a single step on one queue; any other is a coroutine of many."""

    def __init__(self, job: Job, route: Route) -> None:
        self.job, self.route = job, route
        worker, graph = route.worker, route.graph
        self._brought: list[int] = []
        self._sent: list[int] = []
        self._kept: list[int] = []
        need, transferred, cost, inline = route.need, 0, route.configured._cost, True
        for n in route.inputs:
            if not isinstance(source := job.sources[n], Block) or source.worker is not worker:
                self._brought.append(n)
                need += footprint(graph.inputs[n].nbytes)
                transferred += graph.inputs[n].nbytes
                inline &= isinstance(source, bytes)
        for n in route.outputs:
            if job.sinks[n] is Fate.KEEP:
                self._kept.append(n)
            else:
                self._sent.append(n)
                transferred += graph.values[graph.outputs[n]].nbytes
                inline &= job.sinks[n] is Fate.RETURN
        quick = (
            inline
            and transferred <= CHUNK_BYTES
            and len(self._brought) + len(self._sent) <= _QUICK_TRANSFERS
            and len(route.configured._windows) <= 1
            and cost <= _URGENT_BYTES
        )
        urgent = job.flow.priority == "high" and transferred + cost <= _URGENT_BYTES
        super().__init__(worker, job.label, job.flow, need, self._kept_bytes() if self._kept else 0, quick, urgent)
        self.estimate = expected_seconds(worker, transferred, cost)
        self._cost = LAUNCH_COST + cost + 32 * transferred  # the bus is that much slower than the device's memory
        self._owned: list[Buffer] = []
        self._buffers: dict[int, Buffer] = {}  # by output
        self._driver: asyncio.Task[None] | None = None

    def begin(self) -> None:
        job, route, graph = self.job, self.route, self.route.graph
        sources: list[Any] = [source.buffer if isinstance(source, Block) else None for source in job.sources]
        for n in self._brought:
            sources[n] = self._allocate(graph.inputs[n].nbytes)
        results = [self._allocate(nbytes) for nbytes in route.made]
        workspace = route.configured.workspace()
        self._pack: TensorPack[Buffer] = TensorPack(sources, results, self._allocate(workspace) if workspace else None)
        self._buffers = dict(zip(route.computed, results, strict=True))
        if len(results) < len(route.outputs):
            self._buffers |= {n: sources[graph.outputs[n]] for n in route.outputs if n not in self._buffers}
        if self.quick:
            lane = Lane.URGENT if self.urgent else Lane.COMPUTE
            self.worker.offer(Command(self, lane, self._cost, self._enqueue_all, self._collect))
        else:
            self._driver = asyncio.create_task(self._drive())

    def retire(self) -> None:
        super().retire()
        if self._driver:
            self._driver.cancel()
        job, worker = self.job, self.worker
        made: dict[Buffer, Block] = {}
        for n in () if self.error else self._kept:
            buffer, value = self._buffers[n], self.route.graph.outputs[n]
            source = job.sources[value] if value < len(job.sources) else None
            if isinstance(source, Block) and source.buffer is buffer:
                job.results[n] = source
            else:
                job.results[n] = made.setdefault(buffer, Block(worker, buffer))
        for buffer in self._owned:
            if buffer not in made:
                buffer.release()
        worker.jobs += 1
        worker.policy.release(self, 0 if self.error else self.keeps)
        job._run_ended(self, list(made.values()))

    def _kept_bytes(self) -> int:
        graph = self.route.graph
        values = [graph.outputs[n] for n in self._kept]
        fresh = [value for value in values if value >= len(graph.inputs)] + list(set(values) & set(self._brought))
        return sum(footprint(graph.values[value].nbytes) for value in fresh)

    def _allocate(self, nbytes: int) -> Buffer:
        self._owned.append(self.worker.pool.allocate(nbytes))
        return self._owned[-1]

    def _launch(self, window: Window, queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
        self.route.configured._enqueue(window, self._pack, queue, stages[1], self.job.source_shift)

    def _enqueue_all(self, queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
        """The outputs reuse the inputs' part of the slot, which is safe in an in-order queue."""
        end = 0
        for n in self._brought:
            if isinstance(data := self.job.sources[n], bytes) and data:
                start, end = end, end + len(data)
                slot[start:end] = data
                stages[0].append(queue.write(self._pack.src[n], 0, slot[start:end]))
        self.worker.bytes_uploaded += end
        for window in self.route.configured._windows:
            self._launch(window, queue, slot, stages)
        end = 0
        for n in self._sent:
            if nbytes := self._buffers[n].nbytes:
                start, end = end, end + nbytes
                stages[2].append(queue.read(self._buffers[n], 0, slot[start:end]))
        self.worker.bytes_downloaded += end

    def _collect(self, slot: memoryview) -> None:
        end = 0
        for n in self._sent:
            start, end = end, end + self._buffers[n].nbytes
            self.job.results[n] = bytes(slot[start:end])
        self.end()

    async def _drive(self) -> None:
        try:
            await together(feed(self.job.sources[n], self, self._pack.src[n]) for n in self._brought)
            windows = self.route.configured._windows
            if steps := [self.step(Lane.COMPUTE, w.cost, partial(self._launch, w), nothing) for w in windows]:
                await steps[-1]
            await together(map(self._drain, self._sent))
            error = None
        except Error as cause:
            error = cause.with_traceback(None)
        except Exception:
            log.exception("job failed unexpectedly", extra={"job": self.label})
            error = Internal("the server failed while it ran the job")
        self._driver = None
        self.end(error)

    async def _drain(self, n: int) -> None:
        if isinstance(sink := self.job.sinks[n], Fate):
            self.job.results[n] = await fetch(self, self._buffers[n])
        else:
            await sink.drain(self, self._buffers[n])
