"""The calls that run one job, or carry its chunks."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from clsched.errors import Cancelled, Error, InvalidArgument, NotFound
from clsched.service.calls import Call
from clsched.service.streams import Streams
from clsched.service.submission import Mode, Submission
from clsched.tasks import together
from clsched.wire import clsched_pb2 as pb
from clsched.wire.chunks import decode_chunk
from clsched.wire.tensors import encode_info


async def run(call: Call, request: pb.RunRequest) -> pb.RunResponse:
    response = pb.RunResponse()
    with _OwnJob(call, request.job, Mode.UNARY) as job:
        (await job.succeeded()).fill(response.result)
    return response


async def validate(call: Call, request: pb.ValidateRequest) -> pb.ValidateResponse:
    with _OwnJob(call, request.job, Mode.VALIDATE) as job:
        submission = await job.succeeded()
    response = pb.ValidateResponse(memory_bytes=submission.need)
    for info in submission.graph.results:
        encode_info(info, response.outputs.add())
    return response


async def upload(call: Call) -> pb.UploadResponse:
    first, data = decode_chunk(pb.UploadRequest, await call.in_time(call.read()) or b"")
    response = pb.UploadResponse()
    if not first.HasField("job"):
        with _joined(call, first) as streams:
            await _receive(call, streams, first, data)
        return response

    with _OwnJob(call, first.job, Mode.UPLOADS) as job:

        async def receive() -> None:
            if streams := job.submission.streams:
                streams.awaits_end = True
                await _receive(call, streams, first, data)
                streams.end_upload()
            elif data:
                raise InvalidArgument("the call has a chunk, but its job streams no input")

        await together([job.succeeded(), receive()])  # the job may end, as on a stall, while the call waits for a chunk
        job.submission.fill(response.result)
    return response


async def download(call: Call, request: pb.DownloadRequest) -> None:
    if not request.HasField("job"):
        with _joined(call, request) as streams:
            await _send(call, streams)
        return

    first, last = pb.DownloadResponse(), pb.DownloadResponse()
    with _OwnJob(call, request.job, Mode.DOWNLOADS) as job:
        submission = job.submission
        await (submission.streams.started() if submission.streams else job.succeeded())
        for info in submission.graph.results:
            encode_info(info, first.outputs.add())
        await call.write(first.SerializeToString())
        if submission.streams:
            await _send(call, submission.streams)
        (await job.succeeded()).fill(last.result)
        await call.write(last.SerializeToString())


class _OwnJob:
    """A job that lasts no longer than the call that brought it."""

    def __init__(self, call: Call, message: pb.Job, mode: Mode) -> None:
        self._ended = asyncio.Event()
        self._abandoned = False
        self.submission = Submission(call.core, call.client, message, mode, self._on_end)

    def __enter__(self) -> "_OwnJob":
        self.submission.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._abandoned = True
        if self.submission.ended:
            self.submission.settle()
        else:
            self.submission.abort(_cause(error))

    async def succeeded(self) -> Submission:
        await self._ended.wait()
        if self.submission.error:
            raise self.submission.error
        return self.submission

    def _on_end(self, submission: Submission) -> None:
        self._ended.set()
        if self._abandoned:
            submission.settle()


@contextmanager
def _joined(call: Call, request: pb.UploadRequest | pb.DownloadRequest) -> Iterator[Streams]:
    """The streams of a Pipeline's job. If this call breaks, some of the job's bytes are lost, so the job fails."""
    if not request.HasField("job_id"):
        raise InvalidArgument("the call's first message needs a job, or the id of one")
    submission: Submission | None = call.client.jobs.get(request.job_id)
    if submission is None or submission.streams is None:
        raise NotFound(f"this client has no unfinished job {request.job_id} that streams", "NO_SUCH_JOB")
    try:
        yield submission.streams
    except BaseException as error:
        submission.abort(_cause(error))
        raise


def _cause(error: BaseException | None) -> Error:
    return error if isinstance(error, Error) else Cancelled("the job's call was cancelled or broke off")


async def _receive(call: Call, streams: Streams, message: pb.UploadRequest, data: memoryview) -> None:
    ends: dict[int, int] = defaultdict(int)
    while True:
        if data:
            offset = message.offset if message.HasField("offset") else ends[message.input]
            await streams.push(message.input, offset, data)
            ends[message.input] = offset + len(data)
        await call.core.turnstile.turn()
        if (raw := await call.read()) is None:
            return
        message, data = decode_chunk(pb.UploadRequest, raw)


async def _send(call: Call, streams: Streams) -> None:
    """A call has one chunk at a time. The socket's buffer and the job's other calls keep the network busy."""
    while (chunk := await streams.pull()) is not None:
        await call.core.turnstile.turn()
        await call.write(chunk)
        del chunk  # frees its frame for the next one
