"""One Pipeline call. Jobs that are submitted in the same turn of the event loop share a message."""

import asyncio
import contextlib
import itertools
from collections import deque

import grpc

from clsched.errors import Cancelled, Error, Internal, Unavailable, without_frames
from clsched.limits import CHUNK_BYTES, KIB
from clsched.tasks import abandonable, together
from clsched.wire import clsched_pb2 as pb
from clsched.wire.chunks import Parts, field
from clsched.wire.status import from_failure
from clsched_client._transport.connection import WRITE_ERRORS, Connection, closed
from clsched_client._transport.heartbeat import Heartbeat, Heartbeats
from clsched_client._transport.transfer import Progress, Transfer
from clsched_client._transport.values import CallbackFailed

# Well under the server's limit, so that it works on one message while the client fills the next.
_JOBS_PER_MESSAGE = 64
# Each priority has its own part of the client's limits, so that a backlog never holds up an urgent job.
_SHARES = {"high": 4, "normal": 2, "low": 4}
_HEAVY_BYTES = 128 * KIB  # On a slow link, more than this could hold up a ping for too long.

job_ids = itertools.count(1)


class Pending:
    __slots__ = ("answered", "id", "message", "outcome", "progress", "sent", "transfer", "weight")

    def __init__(self, job_id: int, message: bytes, weight: int, transfer: Transfer | None, progress: Progress) -> None:
        self.id, self.message, self.weight = job_id, message, weight
        self.transfer, self.progress = transfer, progress
        self.sent = self.answered = False
        self.outcome: asyncio.Future[pb.JobResult | Error] = asyncio.get_running_loop().create_future()

    def update(self, update: pb.JobUpdate) -> None:
        if update.HasField("progress") and not self.outcome.done():
            try:
                self.progress.tiled(update.progress.done, update.progress.total)
            except CallbackFailed as failure:
                abandonable(self.outcome).set_exception(failure)
        elif self.transfer and update.HasField("wanted"):
            self.transfer.wanted.put_nowait(update.wanted)
        elif self.transfer:
            self.transfer.started.set()

    def end(self, outcome: pb.JobResult | Error) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)
        if self.transfer:
            self.transfer.started.set()


class Pipeline:
    """Waits at the server's limits instead of passing them. Once `broken`, it has failed its jobs and takes no more."""

    def __init__(self, connection: Connection, heartbeats: Heartbeats, priority: str, *, greeted: bool) -> None:
        """`greeted` says that another is open to this run of the server, which saves a first urgent job a call."""
        self.broken, self.greeted = False, greeted
        self.channel = "urgent" if priority == "high" else "main"
        self._connection, self._heartbeats, self._priority = connection, heartbeats, priority
        self._unsent: deque[Pending] = deque()
        self._deletions: deque[Pending] = deque()  # They pass any jobs that wait, perhaps for their memory.
        self._sent: dict[int, Pending] = {}
        self._cancels: list[int] = []
        self._weight = 0
        self._heartbeat: Heartbeat | None = None
        self._while_busy = contextlib.ExitStack()
        self._wake, self._expecting = asyncio.Event(), asyncio.Event()
        self.task = asyncio.create_task(self._run())

    def submit(self, pending: Pending) -> None:
        self._unsent.append(pending)
        self._wake.set()

    async def delete(self, ref: pb.TensorRef) -> None:
        """A server takes on calls more slowly than jobs, so with a call each, deletions would fall behind."""
        deletion = pb.Deletion(id=next(job_ids), ref=ref)
        self._deletions.append(pending := Pending(deletion.id, deletion.SerializeToString(), 0, None, Progress(None)))
        self._wake.set()
        if isinstance(outcome := await pending.outcome, Error):
            raise outcome

    def cancel(self, pending: Pending) -> "asyncio.Future[pb.JobResult | Error]":
        """Gives a future that is done when the server has finished with the job, or can no longer be reached."""
        pending.progress.callback = None
        if pending.id in self._sent:
            pending.outcome = asyncio.get_running_loop().create_future()
            self._cancels.append(pending.id)
            self._wake.set()
        else:  # A cancelled future would pass for a cancellation of the task that awaits it.
            pending.end(Cancelled("the job was cancelled before it was sent"))
        return pending.outcome

    async def _run(self) -> None:
        connection = self._connection
        error: Error = closed()
        try:
            if not self.greeted:  # The limits may have changed, and nothing is sent to a server that is not there.
                await connection.greet()
                self.greeted = True
            call = connection.method("stream_stream", "Pipeline", self.channel)(metadata=connection.metadata)
            call.add_done_callback(lambda _: self._expecting.set())
            try:
                with connection.typed_errors(), self._while_busy:
                    await together([self._read(call), self._write(call)])
            finally:
                call.cancel()
        except Error as cause:
            error = cause
        except Exception as cause:
            error = Internal(f"the client failed: {cause!r}")
        finally:
            self.broken = True
            for pending in (*self._sent.values(), *self._unsent, *self._deletions):
                pending.end(without_frames(error))
            self._sent.clear()

    async def _read(self, call: grpc.aio.StreamStreamCall[bytes, bytes]) -> None:
        while isinstance(raw := await call.read(), bytes):
            for update in pb.PipelineResponse.FromString(raw).updates:
                self._pass_on(update)
            if self._unsent:
                self._wake.set()
            elif not self._sent:
                if self._heartbeat:
                    self._heartbeat = None
                    self._while_busy.close()
                # The next read is set up while the server works, and not while the callers wait for their results.
                if not call.done():
                    self._expecting.clear()
                    await self._expecting.wait()
        raise Unavailable(f"the server at {self._connection.address} ended the call", "UNREACHABLE")

    def _pass_on(self, update: pb.JobUpdate) -> None:
        if (state := update.WhichOneof("state")) in ("result", "failure"):
            pending = self._sent.pop(update.job_id)
            self._weight -= pending.weight
            pending.answered = True
            pending.end(update.result if state == "result" else from_failure(update.failure))
        else:
            self._sent[update.job_id].update(update)

    async def _write(self, call: grpc.aio.StreamStreamCall[bytes, bytes]) -> None:
        with contextlib.suppress(*WRITE_ERRORS):
            while True:
                if request := self._next_request():
                    if self._weight > _HEAVY_BYTES and not self._heartbeat:
                        self._heartbeat = self._while_busy.enter_context(self._heartbeats.on(self.channel))
                        await self._heartbeat.flowing()
                    self._expecting.set()
                    await call.write(request)
                else:
                    self._wake.clear()
                    await self._wake.wait()

    def _next_request(self) -> bytes:
        limits, share = self._connection.limits, _SHARES[self._priority]
        max_jobs, max_weight = limits.client_jobs // share, limits.client_buffer_bytes // share
        parts: Parts = []
        size = 0
        while self._deletions and len(parts) < 2 * _JOBS_PER_MESSAGE:
            pending = self._deletions.popleft()
            self._sent[pending.id] = pending
            parts += field(pb.PipelineRequest.DELETIONS_FIELD_NUMBER, [pending.message])
        while self._unsent and len(parts) < 2 * _JOBS_PER_MESSAGE:
            pending = self._unsent[0]
            if not pending.outcome.done():
                full = len(self._sent) >= max_jobs or self._weight + pending.weight > max_weight
                if (self._sent and full) or (size and size + len(pending.message) > CHUNK_BYTES):
                    break
                parts += field(pb.PipelineRequest.JOBS_FIELD_NUMBER, [pending.message])
                size += len(pending.message)
                self._weight += pending.weight
                self._sent[pending.id], pending.sent, pending.message = pending, True, b""
            self._unsent.popleft()
        if self._cancels:
            parts.append(pb.PipelineRequest(cancel=self._cancels).SerializeToString())
            self._cancels = []
        return b"".join(parts)
