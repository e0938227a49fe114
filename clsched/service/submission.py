"""One job's way through the server, from its message to its result. Every call that runs a job makes one of these."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Callable
from enum import Flag, auto

from clsched.errors import AlreadyExists, DeadlineExceeded, Error, InvalidArgument, ResourceExhausted, Unavailable
from clsched.graph.graph import Graph
from clsched.limits import format_size
from clsched.queue.fairness import Flow, Priority
from clsched.queue.job import Job
from clsched.queue.placement import eligible
from clsched.queue.worker import Block
from clsched.service.bindings import Bindings
from clsched.service.core import Core, typed
from clsched.service.plans import Planned, Query
from clsched.service.streams import Streams
from clsched.store.clients import Client
from clsched.store.tensors import Claim, Resident
from clsched.wire import clsched_pb2 as pb
from clsched.wire.chunks import Parts, field
from clsched.wire.tensors import encode_info

log = logging.getLogger(__name__)

_PRIORITIES: dict[int, Priority] = {
    pb.PRIORITY_UNSPECIFIED: "normal",
    pb.PRIORITY_LOW: "low",
    pb.PRIORITY_NORMAL: "normal",
    pb.PRIORITY_HIGH: "high",
}
_OPERANDS_PER_NODE = 4  # on average
_INLINE_EFFORT, _SMALL_EFFORT = 10, 200
_serials = itertools.count(1)


class Mode(Flag):
    """What the call that brought a job can do for it."""

    UNARY = 0
    UPLOADS = auto()
    DOWNLOADS = auto()
    VALIDATE = auto()
    PIPELINE = UPLOADS | DOWNLOADS


class Submission:
    """`on_end` is called exactly once, maybe from `start`. Call `settle` when the reply has left, or never will."""

    def __init__(
        self,
        core: Core,
        client: Client,
        message: pb.Job,
        mode: Mode,
        on_end: Callable[["Submission"], None],
        on_started: Callable[["Submission"], None] | None = None,
    ) -> None:
        self.id = message.id if mode is Mode.PIPELINE else -next(_serials)
        self.error: Error | None = None
        self.streams: Streams | None = None
        self.graph: Graph
        self.need = self.reply_bytes = 0
        self.ended = False
        self._core, self._client, self._message, self._mode = core, client, message, mode
        self._on_end, self._on_started = on_end, on_started
        self._priority = _PRIORITIES.get(message.priority, "normal")
        self._label = f"{client.id}/{abs(self.id)}"
        self._bindings = Bindings(core, client, message, self._make_streams)
        self._claims: list[Claim] = []
        self._results: list[bytes | Resident | None] = []
        self._times = [0.0] * 4
        self._job: Job | None = None
        self._planner: asyncio.Task[None] | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._arrived = time.monotonic()
        self._request_bytes = 0
        self._accepted = False

    def start(self) -> None:
        try:
            self._accept()
            self._bindings.bind(stream_outputs=self._mode is Mode.DOWNLOADS, need_data=self._mode is not Mode.VALIDATE)
            if self.streams:
                self._check_streams(self.streams)
            query = None if self._bindings.files else self._query()
            if query and (planned := self._core.plans.cached(query)):
                self._run(planned)
            elif query and query.effort < _INLINE_EFFORT:
                self._run(self._core.plans.make(query))
            else:
                self._planner = asyncio.create_task(self._plan_off_loop(query))
        except Exception as error:
            self.abort(typed(error, job=self._label))

    def abort(self, error: Error) -> None:
        """Ends the job as soon as the device allows. Does nothing if it has ended."""
        if self._job:
            self._job.abort(error)
        elif not self.ended:
            if self._planner:
                self._planner.cancel()
            self._end(error)

    def result(self) -> Parts:
        """The JobResult, with its data spliced in: the protobuf runtime would copy that three more times."""
        parts: Parts = []
        for number, value in enumerate(self._results):
            output = pb.OutputResult()
            if isinstance(value, Resident):
                describe(value, output.kept)
            if self._mode is not Mode.PIPELINE:
                encode_info(self.graph.values[self.graph.outputs[number]], output.info)
            data = field(pb.OutputResult.DATA_FIELD_NUMBER, [value]) if isinstance(value, bytes) else []
            parts += field(pb.JobResult.OUTPUTS_FIELD_NUMBER, [output.SerializeToString(), *data])
        queued, upload, kernel, download = self._times
        times = pb.JobTimes(
            queued_seconds=queued, upload_seconds=upload, kernel_seconds=kernel, download_seconds=download
        )
        return parts + field(pb.JobResult.TIMES_FIELD_NUMBER, [times.SerializeToString()])

    def fill(self, result: pb.JobResult) -> None:
        result.MergeFromString(b"".join(self.result()))

    def settle(self) -> None:
        self._core.discharge(self._client, 0, self.reply_bytes)
        self.reply_bytes, self._results = 0, []

    def _accept(self) -> None:
        core, client, message = self._core, self._client, self._message
        if core.draining:
            raise Unavailable("the server is shutting down", "DRAINING")
        if client.ended:
            raise Unavailable("the client's lease has ended; call again for a new one", "LEASE_EXPIRED")
        if not self.id or self.id in client.jobs:
            raise AlreadyExists(f"job {self.id} is unfinished") if self.id else InvalidArgument("the job needs an id")
        if message.priority not in _PRIORITIES:
            raise InvalidArgument(f"there is no priority {message.priority}")
        if not (inputs := len(message.inputs)):
            raise InvalidArgument("the job has no input")
        size, nodes = message.ByteSize(), len(message.nodes)
        if size > core.limits.graph_nodes:  # a smaller message cannot hold more than that of anything
            for what, count in (("nodes", nodes), ("inputs", inputs), ("outputs", len(message.outputs))):
                core.limits.check("graph_nodes", count, f"the graph's {what}")
            operands = sum(len(node.operands) for node in message.nodes)
            core.limits.check("graph_nodes", operands // _OPERANDS_PER_NODE, "a quarter of the graph's operands")
        core.clients.charge(client, 1, size)
        self._accepted, self._request_bytes, client.jobs[self.id] = True, size, self
        if message.HasField("timeout_seconds"):
            if math.isnan(seconds := message.timeout_seconds):
                raise InvalidArgument("the timeout is not a number")
            error = DeadlineExceeded(f"the job did not finish within its timeout of {seconds:g} s")
            if seconds <= 0:
                raise error
            self._deadline = asyncio.get_running_loop().call_later(seconds, self.abort, error)

    def _make_streams(self) -> Streams:
        def started() -> None:
            if self._on_started:
                self._on_started(self)

        self.streams = self.streams or Streams(self._core.limits.stall_seconds, started, self.abort)
        return self.streams

    def _check_streams(self, streams: Streams) -> None:
        if streams.inputs and not self._mode & (Mode.UPLOADS | Mode.VALIDATE):
            raise InvalidArgument("a job with streamed inputs goes in an Upload or a Pipeline call")
        if streams.outputs and not self._mode & (Mode.DOWNLOADS | Mode.VALIDATE):
            raise InvalidArgument("a job with streamed outputs goes in a Download or a Pipeline call")

    def _query(self) -> Query:
        bindings, workers = self._bindings, eligible(self._core.workers, self._message.device)
        return Query(self._message, bindings.infos, bindings.homes, workers, bindings.keeping)

    async def _plan_off_loop(self, query: Query | None) -> None:
        core = self._core
        try:
            if query is None:
                await asyncio.to_thread(self._bindings.open_files)
                query = self._query()
            kind = "large" if query.effort >= _SMALL_EFFORT else "urgent" if self._priority == "high" else "small"
            async with self._client.planning[kind, self._priority]:  # so clients and priorities take turns
                planned = await asyncio.wrap_future(core.planners[kind].submit(core.plans.find_or_make, query))
            self._planner = None
            self._run(planned)
        except Exception as error:
            self._planner = None
            self.abort(typed(error, job=self._label))

    def _run(self, planned: Planned) -> None:
        core, client, bindings = self._core, self._client, self._bindings
        self.graph = planned.graph
        claims = bindings.fit(planned.graph)
        flow = Flow(self._priority, client.tenant.name, client.id)
        job = Job(self._label, flow, planned.routes, bindings.sources, bindings.sinks, planned.source_shift, self._end)
        self.need = sum([run.need for run in job.runs])
        if claims:
            core.store.check(client, claims)
            core.store.reserve(client, claims)
            self._claims = claims
        client.tenant.limits.check("tenant_memory", self.need, "the bytes that the job needs")
        if self._mode is Mode.VALIDATE:
            for run in job.runs:
                if run.need > run.worker.policy.memory.room:
                    raise run.worker.shortage(run.need)
            self._end(None)
            return
        if bindings.inline_bytes > core.limits.inline_result_bytes:
            raise ResourceExhausted(
                f"a result of {format_size(bindings.inline_bytes)} is over the limit "
                f"inline_result_bytes={core.limits.inline_result_bytes}; fetch it with Download",
                "LIMIT_INLINE_RESULT_BYTES",
            )
        core.clients.charge(client, 0, bindings.inline_bytes)
        self.reply_bytes = bindings.inline_bytes
        self._job = job
        job.start()

    def _end(self, error: Error | None) -> None:
        core, client, job = self._core, self._client, self._job
        self.ended, self._job, self.error = True, None, error
        if self._claims:
            core.store.unreserve(client, self._claims)
        if job:
            self._collect(job)
        self._bindings.release()
        if self._deadline:
            self._deadline.cancel()
        if self.streams:
            self.streams.close(self.error)
        if self._accepted:
            del client.jobs[self.id]
            if client.ended and not client.jobs:
                client.jobs_ended.set()
            core.discharge(client, 1, self._request_bytes)
        self._report(job)
        del self._bindings, self._message  # they hold the request's memory, in a cycle
        self._on_end(self)

    def _collect(self, job: Job) -> None:
        self._times[0] = time.monotonic() - self._arrived
        for run in job.runs:
            if run.first_command:
                self._times[0] = min(self._times[0], run.first_command - self._arrived)
            for stage, nanoseconds in enumerate(run.nanoseconds, 1):
                self._times[stage] += nanoseconds / 1e9
        if self.error:
            return
        if not self._claims:
            self._results = job.results  # type: ignore[assignment]  # it has no blocks
            return
        try:
            blocks = [result for result in job.results if isinstance(result, Block)]
            kept = iter(self._core.store.commit(self._client, self._claims, blocks))
            self._results = [next(kept) if isinstance(result, Block) else result for result in job.results]
        except Error as error:
            self.error = error.with_traceback(None)

    def _report(self, job: Job | None) -> None:
        code, seconds = self.error.code if self.error else "OK", time.monotonic() - self._arrived
        if self._core.metrics:
            self._core.metrics.job_ended(self._priority, code, seconds, self._times[0])
        level = logging.DEBUG if job and job.runs[0].quick and not self.error and not self._claims else logging.INFO
        if log.isEnabledFor(level):
            facts = {"job": self._label, "tenant": self._client.tenant.name, "code": code, "seconds": round(seconds, 6)}
            if self.error:
                facts |= {"reason": self.error.reason, "error": str(self.error)}
            log.log(level, "job ended", extra=facts)


def describe(tensor: Resident, message: pb.Tensor) -> None:
    message.ref.id, message.ref.name, message.ref.server_run = tensor.id, tensor.name, tensor.store.run
    encode_info(tensor.info, message.info)
    message.device = tensor.block.worker.number
    if tensor.expiry:
        message.ttl_seconds = max(0.0, tensor.expiry.when() - asyncio.get_running_loop().time())
