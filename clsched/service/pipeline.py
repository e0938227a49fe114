"""The Pipeline call: many jobs in each message, and their updates in whatever order they come."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from clsched.boxes import Box
from clsched.engine.job import Job
from clsched.errors import Cancelled, Error, InvalidArgument, Unauthenticated, Unavailable, typed
from clsched.limits import CHUNK_BYTES
from clsched.service.calls import Call
from clsched.service.decoding import Mode, flow_of
from clsched.service.encoding import encode_result
from clsched.service.state_calls import delete_tensors
from clsched.service.submitting import submit
from clsched.store.stall import StallTimeout
from clsched.tasks import together
from clsched.wire import MAX_JOBS_PER_MESSAGE
from clsched.wire import clsched_pb2 as pb
from clsched.wire.chunks import Parts, field
from clsched.wire.link import lost
from clsched.wire.status import to_failure

_UPDATES, _RESULT = pb.PipelineResponse.UPDATES_FIELD_NUMBER, pb.JobUpdate.RESULT_FIELD_NUMBER
# A message costs the loop as much as a job does. So the answers to a backlog wait for each other, for a small share of
# the time that they have waited already, if that comes to enough seconds.
_PATIENCE, _LEAST_PATIENCE, _MOST_PATIENCE = 1 / 32, 2e-3, 8e-3

_News = Job | Error | pb.JobUpdate
"""The job if it has ended, the error if it was refused, or else any other update."""


class _Updates:
    def __init__(self, post: Callable[[int, _News], None], job_id: int) -> None:
        self._post, self._id = post, job_id
        self._progress: pb.JobUpdate | None = None

    def started(self) -> None:
        self._post(self._id, pb.JobUpdate(started=pb.Streamed()))

    def wanted(self, number: int, stream: int, box: Box) -> None:
        spans = [pb.Range(start=span.start, stop=span.stop, step=span.step) for span in box]
        self._post(self._id, pb.JobUpdate(wanted=pb.Wanted(input=number, stream=stream, box=spans)))

    def progress(self, done: int, total: int) -> None:
        """One that has not left yet is brought up to date. It gets its id as it leaves."""
        if not self._progress or self._progress.job_id:
            self._progress = pb.JobUpdate()
            self._post(self._id, self._progress)
        self._progress.progress.done, self._progress.progress.total = done, total


class Pipeline:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._unfinished: set[Job] = set()
        self._unclosed: dict[Job, None] = {}  # Those, and the ones whose last update has not left; oldest first.
        self._outbox: deque[tuple[int, _News]] = deque()
        self._wake, self._room = asyncio.Event(), asyncio.Event()
        self._reading, self._writing, self._writes = True, False, 0
        self._error: Error | None = None
        self._replied = self._pause = 0.0  # When the last reply left, and how long the next request took to follow.

    async def serve(self) -> None:
        self._call.client.resources.add(self)
        try:
            await together([self._read(), self._write()])
        finally:
            self._call.client.resources.discard(self)
            for job in reversed(self._unclosed):  # Newest first, so that none starts now.
                job.close(self._call.cause_of_end(Cancelled("the job's Pipeline call ended")))

    def abort(self, error: Error) -> None:
        """The client's lease has ended. A new call would get a new one."""
        self._error = error if isinstance(error, Unauthenticated) else Unavailable(str(error), error.reason)
        self._wake.set()

    async def _read(self) -> None:
        while await self._read_one():
            while len(self._outbox) > self._call.core.limits.client_jobs:  # Nothing else counts refusals.
                self._room.clear()
                await self._room.wait()
        self._reading = False
        self._wake.set()

    async def _read_one(self) -> bool:
        call = self._call
        if (raw := await call.read()) is None:
            return False
        self._pause = time.monotonic() - self._replied
        request = await call.parse(pb.PipelineRequest, raw)
        if (count := len(request.jobs) + len(request.deletions)) > MAX_JOBS_PER_MESSAGE:
            raise InvalidArgument(f"a message of {count} jobs is over the limit of {MAX_JOBS_PER_MESSAGE}")
        deletions = request.deletions[:]
        while deletions:
            count = await call.core.turns.take(call.flow, len(deletions))
            for deletion in deletions[:count]:
                await self._delete(deletion)
            del deletions[:count]
        messages, start = request.jobs[:], 0
        while start < len(messages):
            call.flow = flow_of(call.client, messages[start])
            count = await call.core.turns.take(call.flow, len(messages) - start)
            for message in messages[start : (start := start + count)]:
                self._submit(message)
        if messages:  # So that the device is at work while the next read is set up.
            await asyncio.sleep(0)
        for job_id in sorted(call.client.jobs.keys() & request.cancel, reverse=True) if request.cancel else ():
            call.client.jobs[job_id].abort(Cancelled("the job was cancelled"))
        return True

    async def _delete(self, deletion: pb.Deletion) -> None:
        try:
            await delete_tensors(self._call, pb.DeleteTensorsRequest(refs=[deletion.ref]))
            self._post(deletion.id, pb.JobUpdate(result=pb.JobResult()))
        except Error as error:
            self._post(deletion.id, error.with_traceback(None))

    def _submit(self, message: pb.Job) -> None:
        core, client = self._call.core, self._call.client
        try:
            job, streams = submit(self._call, message, Mode.PIPELINE, self._ended, _Updates(self._post, message.id))
        except Error as error:
            self._post(message.id, error.with_traceback(None))
            return
        self._unfinished.add(job)
        self._unclosed[job] = None
        if streams:
            core.pacer.expect(job.flow.priority)
            if not message.direct:
                core.streaming[client, job.id] = job, streams
            elif (group := core.direct.group(client, job.flow.priority)) and group.links:
                group.carry(job, streams)
            else:
                job.abort(lost("the client has no direct connection for this priority"))

    def _ended(self, job: Job) -> None:
        self._call.core.streaming.pop((job.client, job.id), None)
        self._unfinished.remove(job)
        self._post(job.id, job, _PATIENCE * (time.monotonic() - job.arrived) if self._unfinished else 0.0)

    def _post(self, job_id: int, news: _News, patience: float = 0.0) -> None:
        if patience < _LEAST_PATIENCE:
            self._wake.set()
        elif not self._outbox:
            asyncio.get_running_loop().call_later(min(patience, _MOST_PATIENCE), self._wake.set)
        self._outbox.append((job_id, news))

    async def _write(self) -> None:
        async with StallTimeout(self._call.client, lambda: self._writes * CHUNK_BYTES, lambda: not self._writing):
            while self._reading or self._unfinished or self._outbox:
                if self._outbox:
                    await self._write_one()
                elif self._error and not self._unfinished:
                    raise self._error
                else:
                    self._wake.clear()
                    await self._wake.wait()

    async def _write_one(self) -> None:
        response: Parts = []
        answered: list[Job] = []
        size = 0
        for _ in range(min(len(self._outbox), MAX_JOBS_PER_MESSAGE)):
            if isinstance(job := self._outbox[0][1], Job):
                if size and size + job.reply_bytes > CHUNK_BYTES:
                    break
                size += job.reply_bytes
                answered.append(job)
            response += field(_UPDATES, _encode(*self._outbox.popleft()))
        self._writing = True
        await self._call.send(b"".join(response))
        self._writing, self._writes = False, self._writes + 1
        self._room.set()
        for job in answered:
            del self._unclosed[job]
            job.close()
        self._replied = time.monotonic()
        if not self._unfinished:
            self._call.core.spinner.expect(self._pause)
            if answered:
                self._call.core.turns.answered(answered[-1].flow)


def _encode(job_id: int, news: _News) -> Parts:
    if isinstance(news, pb.JobUpdate):
        news.job_id = job_id
        return [news.SerializeToString()]
    message = pb.JobUpdate(job_id=job_id)
    error = news.error if isinstance(news, Job) else news
    if isinstance(news, Job) and not error:
        try:
            result = encode_result(news, with_infos=False)
            return [message.SerializeToString(), *field(_RESULT, result)]
        except Exception as cause:  # It must not cost the call's other jobs their answers.
            error = typed(cause, job=news.label)
    assert error
    message.failure.CopyFrom(to_failure(error))
    return [message.SerializeToString()]
