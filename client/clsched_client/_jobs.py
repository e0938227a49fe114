"""One job, from expressions to results, on one server or whichever is next."""

import asyncio
import itertools
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clsched.errors import Error, InvalidArgument, Unavailable
from clsched.graph.expression import Expression, Flattened
from clsched.limits import CHUNK_BYTES
from clsched.tasks import together, wait_out
from clsched.tensor import Array, raw_bytes
from clsched.wire import clsched_pb2 as pb
from clsched.wire.operators import encode_op
from clsched.wire.pacer import Pacer
from clsched.wire.tensors import encode_info
from clsched_client._arrays import wire_bytes
from clsched_client._leaves import File, Handle
from clsched_client._pipeline import Pending
from clsched_client._retry import is_outage, outage_patience, retry
from clsched_client._servers import Server, Servers
from clsched_client._stripes import Stripes
from clsched_client._values import PRIORITIES, JobTimes, Options, call_back

_QUEUE_LIMITS = ("LIMIT_CLIENT_JOBS", "LIMIT_CLIENT_BUFFER_BYTES", "LIMIT_SERVER_JOBS", "LIMIT_SERVER_BUFFER_BYTES")
_AVOID_SECONDS = 2  # a server that turned a job away gets no one-shot jobs for this long
_STATUS_SECONDS = 0.2  # for a job's own status, which travels on another connection than its chunks
_FRAMING_BYTES = 16 << 10  # of a request, for its header and cancellations
_ids = itertools.count(1)


class Keep(NamedTuple):
    name: str
    id: str

    @staticmethod
    def new(name: str) -> "Keep":
        return Keep(name, os.urandom(12).hex())


Sink = Array | Keep


def overwrites_input(sink: Sink, leaves: Sequence[Expression]) -> bool:
    arrays = (leaf.source for leaf in leaves if isinstance(leaf.source, np.ndarray))
    return isinstance(sink, np.ndarray) and any(np.may_share_memory(sink, array) for array in arrays)


class Job:
    """Safe to cancel: when `run` has returned or raised, nothing reads its arrays or writes to them."""

    def __init__(
        self, flat: Flattened, outputs: Sequence[Expression], sinks: Sequence[Sink], options: Options, pacer: Pacer
    ) -> None:
        self._outputs, self._sinks, self._options, self._pacer = outputs, sinks, options, pacer
        self._flat = flat
        self._fits_in_queue = True

    async def run(self, servers: Servers, server: Server | None) -> tuple[Server, pb.JobResult]:
        async def attempt() -> tuple[Server, pb.JobResult]:
            chosen = server or servers.next()
            return chosen, await self._attempt(chosen)

        return await retry(attempt, self._patience)

    def _patience(self, error: Error) -> float:
        """A full queue will empty, and a job whose shared region has gone can go over the wire."""
        if (error.reason in _QUEUE_LIMITS and self._fits_in_queue) or error.reason == "NO_SUCH_REGION":
            return math.inf
        return outage_patience(error)

    async def _attempt(self, server: Server) -> pb.JobResult:
        if server.lease.dropped:
            await server.free_dropped()
        pipeline, pending = server.pipeline(self._options.priority), self._encode(server)
        stripes = self._stripes
        pipeline.submit(pending)
        try:
            if stripes:
                pending.started = asyncio.Event()
                await pending.started.wait()
                if not pending.outcome.done():
                    await self._carry(stripes, server, pending)
            if isinstance(result := await pending.outcome, Error):
                raise result
            if stripes and stripes.moved != stripes.total:
                raise Unavailable(f"the transfer with {server.address} broke off", "UNREACHABLE")
            for number, array in self._inline:
                raw_bytes(array)[:] = result.outputs[number].data
            if on_times := self._options.on_times:
                stages = {stage: getattr(result.times, f"{stage}_seconds") for stage in JobTimes.__annotations__}
                call_back(on_times, JobTimes(**stages))
            return result
        except BaseException as error:
            ended = pipeline.cancel(pending)
            for sink in self._sinks:
                if isinstance(sink, Keep) and not sink.name and pending.sent:  # It may have been kept after all.
                    ended.add_done_callback(lambda _, tensor_id=sink.id: server.lease.drop(tensor_id))  # type: ignore[misc]
            self._sinks = [Keep.new("") if isinstance(sink, Keep) and not sink.name else sink for sink in self._sinks]
            if self._regions:
                await wait_out(ended)
            if isinstance(error, Error):
                self._learn_from(error, server, pending)
            raise

    def _learn_from(self, error: Error, server: Server, pending: Pending) -> None:
        """Prepares for another attempt, or raises an error that rules one out."""
        if error.reason == "NO_SUCH_REGION":
            server.regions.forget(self._regions)
        elif is_outage(error):
            server.avoid_until = asyncio.get_running_loop().time() + _AVOID_SECONDS
            if self._options.replace and pending.sent and error.reason == "UNREACHABLE":
                raise Unavailable(f"{error}; the name may or may not have been replaced", "OUTCOME_UNKNOWN") from None
            if pending.sent and any(overwrites_input(sink, self._flat.leaves) for sink in self._sinks):
                raise Unavailable(
                    f"{error}; out is also an input, and may be half written", "OUTCOME_UNKNOWN"
                ) from None

    async def _carry(self, stripes: Stripes, server: Server, pending: Pending) -> None:
        async def watch() -> None:  # the job's stream finds a frozen server long before the stripes would
            if isinstance(outcome := await asyncio.shield(pending.outcome), Unavailable):
                raise outcome

        try:
            await together([stripes.carry(server, self._pacer, pending.id), watch()])
        except Unavailable:  # gRPC may lose the status of a call that ends during a write, and the job's own is better
            if not (await asyncio.wait([pending.outcome], timeout=_STATUS_SECONDS))[0]:
                raise

    def _encode(self, server: Server) -> Pending:
        options, limits, (leaves, steps, numbers) = self._options, server.limits, self._flat
        message = pb.Job(id=next(_ids), priority=PRIORITIES[options.priority])
        if options.timeout is not None:
            message.timeout_seconds = options.timeout
        if options.device is not None:
            message.device = str(options.device)
        self._stripes: Stripes | None = None
        self._regions: list[str] = []
        self._inline: list[tuple[int, Array]] = []

        room = budget = min(
            CHUNK_BYTES, limits.inline_result_bytes, limits.client_buffer_bytes // 4, limits.server_buffer_bytes // 4
        )
        for number, leaf in enumerate(leaves):
            room -= self._encode_input(server, number, leaf, message.inputs.add(), room)
        for step in steps:
            node = message.nodes.add()
            if len(numbers) > 2 or len(step.operands) > 1:
                node.operands.extend([numbers[operand] for operand in step.operands])
            if step.name:
                node.name = step.name
            encode_op(step.op, step.operands[0].info, node)  # type: ignore[arg-type]
        room = budget
        for number, (output, sink) in enumerate(zip(self._outputs, self._sinks, strict=True)):
            room -= self._encode_output(server, number, sink, message.outputs.add(value=numbers[output]), room)

        raw = message.SerializeToString()
        if len(raw) + _FRAMING_BYTES > limits.request_bytes:  # gRPC would refuse it by ending the whole Pipeline call
            limits.check("graph_nodes", len(steps), "the graph's nodes")
            limits.check("request_bytes", len(raw) + _FRAMING_BYTES, "the bytes of the job's graph and indices")
        pending = Pending(message.id, raw, budget - room)
        self._fits_in_queue = pending.weight <= min(limits.client_buffer_bytes, limits.server_buffer_bytes)
        return pending

    def _encode_input(self, server: Server, number: int, leaf: Expression, message: pb.Input, room: int) -> int:
        """Gives the bytes that it put inline."""
        source = leaf.source
        if isinstance(source, Handle):
            message.resident.CopyFrom(source.ref)
        elif isinstance(source, File):
            message.file.CopyFrom(pb.FileRef(path=source.path, key=source.key))
        elif source.shape != leaf.info.shape or source.dtype.itemsize != leaf.info.dtype.itemsize:
            raise InvalidArgument(
                f"a borrowed array has changed from {leaf.info} to {source.dtype}{list(source.shape)}"
            )
        elif place := server.regions.find(source):
            message.shared.place.CopyFrom(place)
            encode_info(leaf.info, message.shared.info)
            self._regions.append(place.region)
        elif source.nbytes <= room:
            message.inline.data = bytes(wire_bytes(source))
            encode_info(leaf.info, message.inline.info)
            return leaf.info.nbytes
        else:
            encode_info(leaf.info, message.streamed)
            self._striped().inputs[number] = source
        return 0

    def _encode_output(self, server: Server, number: int, sink: Sink, message: pb.Output, room: int) -> int:
        """Gives the bytes that will come inline."""
        if isinstance(sink, Keep):
            options = self._options
            message.keep.CopyFrom(
                pb.Keep(id=sink.id, name=sink.name, replace=bool(options.replace), ttl_seconds=options.ttl)
            )
        elif place := server.regions.find(sink):
            message.shared.CopyFrom(place)
            self._regions.append(place.region)
        elif sink.nbytes <= room:
            self._inline.append((number, sink))
            return sink.nbytes
        else:
            message.streamed.SetInParent()
            self._striped().outputs[number] = sink
        return 0

    def _striped(self) -> Stripes:
        self._stripes = self._stripes or Stripes(self._options.progress)
        return self._stripes
