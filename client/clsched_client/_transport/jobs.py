"""One job, from expressions to results, on one server or whichever is next."""

import asyncio
import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress

import numpy as np

from clsched.errors import Error, Unavailable
from clsched.graph.expression import Expression, Flattened, flatten
from clsched.tasks import in_thread, together, wait_out
from clsched.wire import clsched_pb2 as pb
from clsched.wire.link import lost
from clsched_client._interop.arrays import AnyArray, destination, overlapping, wire_bytes, write_bytes
from clsched_client._interop.cuda_array import CudaArray
from clsched_client._transport.encoding import Edit, Encoded, Keep, Remote, Save, Sink, Work
from clsched_client._transport.links import Links
from clsched_client._transport.pipeline import Pending, Pipeline
from clsched_client._transport.retry import is_outage, outage_patience, retry
from clsched_client._transport.servers import Server, Servers
from clsched_client._transport.stand_ins import Lent
from clsched_client._transport.transfer import Transfer
from clsched_client._transport.values import JobTimes, call_back

_QUEUE_LIMITS = ("LIMIT_CLIENT_JOBS", "LIMIT_CLIENT_BUFFER_BYTES", "LIMIT_SERVER_JOBS", "LIMIT_SERVER_BUFFER_BYTES")
_AVOID_SECONDS = 2  # A server that turned a job away gets no one-shot jobs for this long.
_TRANSFER_ATTEMPTS = 3  # The last is always on gRPC.
_WHOLE_SHARE = 4  # Arrays that take no more of a device than this share may be on it whole.
_ARRAYS = np.ndarray, CudaArray


def _over_inputs(sinks: Sequence[Sink], leaves: Sequence[Expression]) -> dict[int, AnyArray]:
    """The sinks that overlap an input, by their numbers."""
    inputs = [leaf.source for leaf in leaves if isinstance(leaf.source, _ARRAYS)]
    arrays = {n: sink for n, sink in enumerate(sinks) if not isinstance(sink, Remote)}
    return dict(compress(arrays.items(), overlapping(arrays.values(), inputs)))


@contextlib.contextmanager
def sparing_inputs(outputs: Sequence[Expression], sinks: Sequence[Sink], jobs: int) -> Iterator[list[Sink]]:
    """The sinks for work that is split into jobs. One job must not overwrite an input that another has yet to read."""
    risky = _over_inputs(sinks, flatten(outputs).leaves) if jobs > 1 else {}
    stand_ins = {n: destination(None, outputs[n].info) for n in risky}
    yield [stand_ins.get(n, sink) for n, sink in enumerate(sinks)]
    for n, array in risky.items():
        write_bytes(array, 0, wire_bytes(stand_ins[n]))


class Job:
    """Safe to cancel: when `run` has returned or raised, nothing reads its arrays or writes to them."""

    def __init__(self, work: Work) -> None:
        self._flat, self._outputs, self._sinks, self._options = work
        self._fits_in_queue, self._broken_transfers = True, 0
        self._array_bytes = sum([leaf.info.nbytes for leaf in work.flat.leaves if isinstance(leaf.source, _ARRAYS)])

    async def run(self, servers: Servers, server: Server | None) -> tuple[Server, pb.JobResult]:
        cuda_inputs = [leaf.source for leaf in self._flat.leaves if isinstance(leaf.source, CudaArray)]
        cuda_outputs = [sink for sink in self._sinks if isinstance(sink, CudaArray)]

        async def attempt() -> tuple[Server, pb.JobResult]:
            servers.refresh()
            chosen = server or servers.next()
            if not cuda_inputs and not cuda_outputs:
                return chosen, await self._attempt(chosen, {})
            async with chosen.stand_ins.lend(cuda_inputs, cuda_outputs) as stand_ins:
                return chosen, await self._attempt(chosen, stand_ins)

        return await retry(attempt, self._patience)

    def _patience(self, error: Error) -> float:
        """A full queue will empty, and a job whose shared region has gone can go over the wire."""
        if (error.reason in _QUEUE_LIMITS and self._fits_in_queue) or error.reason == "NO_SUCH_REGION":
            return math.inf
        if error.reason == "CONNECTION_LOST":
            return math.inf if self._broken_transfers < _TRANSFER_ATTEMPTS else 0.0
        return outage_patience(error)

    async def _attempt(self, server: Server, stand_ins: Lent) -> pb.JobResult:
        if server.lease.dropped:
            await server.free_dropped()
        if self._array_bytes > server.device_memory // _WHOLE_SHARE:
            self._flat = await in_thread(partial(self._with_host_copies, server, stand_ins))
        encoded, links = Encoded(server, Work(self._flat, self._outputs, self._sinks, self._options), stand_ins), None
        if encoded.transfer and self._broken_transfers < _TRANSFER_ATTEMPTS - 1:
            links = await server.direct.links(self._options.priority)
        pipeline, limits = server.pipeline(self._options.priority), server.limits
        pending = encoded.pending(direct=bool(links))
        self._fits_in_queue = pending.weight <= min(limits.client_buffer_bytes, limits.server_buffer_bytes)
        pipeline.submit(pending)
        try:
            if encoded.transfer:
                await _carry(server, links, encoded.transfer, pipeline, pending)
            if isinstance(result := await pending.outcome, Error):
                raise result
            for number, array in encoded.inline:
                write_bytes(array, 0, memoryview(result.outputs[number].data))
            if self._options.progress is not None:
                encoded.progress.finish(sum(output.info.nbytes for output in self._outputs))
            if (on_times := self._options.on_times) is not None:
                stages = {stage: getattr(result.times, f"{stage}_seconds") for stage in JobTimes.__annotations__}
                call_back(on_times, JobTimes(**stages))
            return result
        except BaseException as error:
            ended = pipeline.cancel(pending)
            for sink in self._sinks:
                if isinstance(sink, Keep) and not sink.name and pending.sent:  # It may have been kept after all.
                    ended.add_done_callback(lambda _, tensor_id=sink.id: server.lease.drop(tensor_id))  # type: ignore[misc]
            self._sinks = [sink.unnamed() if isinstance(sink, Keep) and not sink.name else sink for sink in self._sinks]
            if encoded.regions:
                await wait_out(ended)
            if isinstance(error, Error):
                self._learn_from(error, server, encoded, pending)
            raise

    def _with_host_copies(self, server: Server, stand_ins: Lent) -> Flattened:
        """A device takes an input whole if an output may overwrite it, or if it lies on a card that is out of reach.

        A copy on the host can be read in tiles instead.
        """
        leaves, outputs = list(self._flat.leaves), [sink for sink in self._sinks if isinstance(sink, _ARRAYS)]
        inputs = {n: leaf.source for n, leaf in enumerate(leaves) if isinstance(leaf.source, _ARRAYS)}
        for (number, array), is_overwritten in zip(inputs.items(), overlapping(inputs.values(), outputs), strict=True):
            is_far = isinstance(array, CudaArray) and (array, False) not in stand_ins and not server.regions.find(array)
            if is_overwritten or is_far:
                write_bytes(copy := destination(None, leaves[number].info), 0, wire_bytes(array))
                leaves[number] = Expression(leaves[number].info, source=copy)
        return self._flat._replace(leaves=leaves)

    def _learn_from(self, error: Error, server: Server, encoded: Encoded, pending: Pending) -> None:
        """Prepares for another attempt, or raises an error that rules one out."""
        if pending.sent and not pending.answered and isinstance(sink := self._sinks[0], Edit | Save):
            what = (
                "tensor may or may not have been changed" if isinstance(sink, Edit) else "file may or may not be there"
            )
            raise Unavailable(f"{error}; the {what}", "OUTCOME_UNKNOWN") from None
        if error.reason == "NO_SUCH_REGION":
            server.regions.forget(encoded.regions)
            return
        if error.reason == "CONNECTION_LOST":
            self._broken_transfers += 1
        elif is_outage(error):
            server.avoid_until = asyncio.get_running_loop().time() + _AVOID_SECONDS
            if self._options.replace and pending.sent and error.reason == "UNREACHABLE":
                raise Unavailable(f"{error}; the name may or may not have been replaced", "OUTCOME_UNKNOWN") from None
        else:
            return
        if pending.sent and _over_inputs(self._sinks, self._flat.leaves):
            raise Unavailable(f"{error}; out is also an input, and may be half written", "OUTCOME_UNKNOWN") from None


async def _carry(server: Server, links: Links | None, transfer: Transfer, pipeline: Pipeline, pending: Pending) -> None:
    """Returns when the job has succeeded and all its data has moved.

    It raises CONNECTION_LOST only once the job is known to have kept nothing, so that any job is then safe to repeat.
    """

    async def succeeded() -> None:
        if isinstance(outcome := await asyncio.shield(pending.outcome), Error):
            raise outcome

    try:
        if links:
            await together([links.carry(transfer, pending), succeeded()])
        else:  # The server hears these heartbeats even while the stripes' own are stuck behind chunks.
            with server.heartbeats.on(pipeline.channel):
                await together([server.stripes.carry(transfer, pending), succeeded()])
        if transfer.missing:
            raise lost("the result came only in part")
    except Error as error:
        if error.reason != "CONNECTION_LOST":
            raise
        server.check_open()
        # The job's own error says more, unless it is only this cancellation.
        outcome = await asyncio.shield(pending.outcome if pending.outcome.done() else pipeline.cancel(pending))
        if isinstance(outcome, Error) and outcome.reason not in ("CANCELLED", "CONNECTION_LOST"):
            raise outcome from None
        if isinstance(outcome, Error) or transfer.missing:
            raise Unavailable(str(error), error.reason) from None
