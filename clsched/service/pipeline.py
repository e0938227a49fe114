"""The Pipeline call: many jobs in each message, and their updates in whatever order they come."""

import asyncio
import time
from collections import deque

from clsched.errors import Cancelled, Error, InvalidArgument, Unavailable
from clsched.limits import CHUNK_BYTES
from clsched.service.calls import Call
from clsched.service.submission import Mode, Submission
from clsched.tasks import together
from clsched.wire import MAX_JOBS_PER_MESSAGE
from clsched.wire import clsched_pb2 as pb
from clsched.wire.chunks import Parts, field
from clsched.wire.status import to_failure

_JOBS_PER_TURN = 32  # of the event loop; it also lets the first replies leave while the other jobs start
_COPY_BYTES = 64 << 10


class Pipeline:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._unfinished: set[Submission] = set()
        self._outbox: deque[tuple[Submission, bool]] = deque()  # with whether this is the job's last update
        self._sending: list[Submission] = []
        self._wake, self._room = asyncio.Event(), asyncio.Event()
        self._reading = self._open = True
        self._error: Error | None = None
        self._replied = self._pause = 0.0  # when the last reply left, and how long the next request took to follow

    async def serve(self) -> None:
        self._call.client.belongings.add(self)
        try:
            await together([self._read(), self._write()])
        finally:
            self._call.client.belongings.discard(self)
            self._open = False
            # Newest first, so that none starts now.
            for submission in sorted(self._unfinished, key=lambda submission: -submission.id):
                submission.abort(Cancelled("the job's Pipeline call ended"))
            for submission in (*self._sending, *(submission for submission, last in self._outbox if last)):
                submission.settle()

    def abort(self, error: Error) -> None:
        """The client's lease has ended. A new call would get a new one."""
        self._error = Unavailable(str(error), error.reason)
        self._wake.set()

    async def _read(self) -> None:
        call = self._call
        while (raw := await call.read()) is not None:
            self._pause = time.monotonic() - self._replied
            request = await call.parse(pb.PipelineRequest, raw)
            if len(request.jobs) > MAX_JOBS_PER_MESSAGE:
                raise InvalidArgument(
                    f"{len(request.jobs)} jobs in one message are over the limit of {MAX_JOBS_PER_MESSAGE}"
                )
            for count, job in enumerate(request.jobs, 1):
                # A job's message keeps all of its request in memory, and only its own size is counted.
                own = pb.Job.FromString(job.SerializeToString()) if len(raw) > _COPY_BYTES else job
                submission = Submission(call.core, call.client, own, Mode.PIPELINE, self._ended, self._started)
                self._unfinished.add(submission)
                submission.start()
                if count % _JOBS_PER_TURN == 0:
                    await asyncio.sleep(0)
            for job_id in sorted(call.client.jobs.keys() & request.cancel, reverse=True) if request.cancel else ():
                if cancelled := call.client.jobs.get(job_id):
                    cancelled.abort(Cancelled("the job was cancelled"))
            while len(self._outbox) > call.core.limits.client_jobs:  # refusals are not counted anywhere else
                self._room.clear()
                await self._room.wait()
        self._reading = False
        self._wake.set()

    async def _write(self) -> None:
        while self._reading or self._unfinished or self._outbox:
            if self._outbox:
                await self._call.write(self._next_response())
                self._room.set()
                while self._sending:
                    self._sending.pop().settle()
                self._replied = time.monotonic()
                if not self._unfinished:
                    self._call.core.vigil.expect(self._pause)
            elif self._error and not self._unfinished:
                raise self._error
            else:
                self._wake.clear()
                await self._wake.wait()

    def _next_response(self) -> bytes:
        response: Parts = []
        size = 0
        for _ in range(min(len(self._outbox), MAX_JOBS_PER_MESSAGE)):
            submission, last = self._outbox[0]
            if size and size + submission.reply_bytes > CHUNK_BYTES:
                break
            self._outbox.popleft()
            update, result = pb.JobUpdate(job_id=submission.id), []
            if not last:
                update.started.SetInParent()
            else:
                size += submission.reply_bytes
                self._sending.append(submission)
                if submission.error:
                    update.failure.CopyFrom(to_failure(submission.error))
                else:
                    result = field(pb.JobUpdate.RESULT_FIELD_NUMBER, submission.result())
            response += field(pb.PipelineResponse.UPDATES_FIELD_NUMBER, [update.SerializeToString(), *result])
        return b"".join(response)

    def _started(self, submission: Submission) -> None:
        self._outbox.append((submission, False))
        self._wake.set()

    def _ended(self, submission: Submission) -> None:
        self._unfinished.remove(submission)
        if self._open:
            self._outbox.append((submission, True))
            self._wake.set()
        else:
            submission.settle()
