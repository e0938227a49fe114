"""The calls that run one job, or carry its chunks.

Each drops its request once the job is submitted. The limits count a request's bytes, and parsed it may be far larger.
"""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from clsched.endpoints.stream import StreamClosed, Streams
from clsched.engine.job import Job
from clsched.errors import Cancelled, Error, InvalidArgument, NotFound
from clsched.service.calls import Call
from clsched.service.decoding import Mode, flow_of
from clsched.service.encoding import result_message
from clsched.service.submitting import submit
from clsched.tasks import together
from clsched.wire import clsched_pb2 as pb
from clsched.wire.chunks import decode_chunk, encode_chunk
from clsched.wire.tensors import encode_info


async def run(call: Call, request: pb.RunRequest) -> pb.RunResponse:
    job, _ = await _start(call, request.job, Mode.UNARY)
    del request
    async with _carrying(call, job):
        await job.succeeded()
        return pb.RunResponse(result=result_message(job))


async def validate(call: Call, request: pb.ValidateRequest) -> pb.ValidateResponse:
    job, _ = await _start(call, request.job, Mode.VALIDATE)
    del request
    async with _carrying(call, job):
        await job.succeeded()
    response = pb.ValidateResponse(memory_bytes=job.need)
    for info in job.results:
        encode_info(info, response.outputs.add())
    return response


async def upload(call: Call) -> pb.UploadResponse:
    first, data = decode_chunk(pb.UploadRequest, await call.in_time(call.read()) or b"")
    if not first.HasField("job"):
        job, joined = _streaming_job(call, first)
        async with _carrying(call, job, owns=False):
            await _receive(call, job, joined, first, data)
        return pb.UploadResponse()

    job, streams = await _start(call, first.job, Mode.UPLOADS)
    first = pb.UploadRequest(input=first.input, offset=first.offset)

    async def receive() -> None:
        if streams:
            streams.awaits_end = True
            await _receive(call, job, streams, first, data)
            streams.end_upload()
        elif data:
            raise InvalidArgument("the call has a chunk, but its job streams no input")

    async with _carrying(call, job):
        await together([job.succeeded(), receive()])  # The job may end, as on a stall, while the call awaits a chunk.
        return pb.UploadResponse(result=result_message(job))


async def download(call: Call, request: pb.DownloadRequest) -> None:
    if not request.HasField("job"):
        job, joined = _streaming_job(call, request)
        async with _carrying(call, job, owns=False):
            await _send(call, job, joined)
        return

    job, streams = await _start(call, request.job, Mode.DOWNLOADS)
    del request
    async with _carrying(call, job):
        await (streams.started() if streams else job.succeeded())
        first = pb.DownloadResponse()
        for info in job.results:
            encode_info(info, first.outputs.add())
        await call.write(first.SerializeToString())
        if streams:
            await _send(call, job, streams)
        await job.succeeded()
        await call.write(pb.DownloadResponse(result=result_message(job)).SerializeToString())


async def _start(call: Call, message: pb.Job, mode: Mode) -> tuple[Job, Streams | None]:
    await call.core.turns.take(flow_of(call.client, message), 1)
    return submit(call, message, mode)


@asynccontextmanager
async def _carrying(call: Call, job: Job, *, owns: bool = True) -> AsyncIterator[None]:
    """If a call breaks, some of its job's bytes are lost, so the job fails. A job that fails fails its calls.

    A job lasts no longer than a call that `owns` it.
    """
    try:
        try:
            yield
        except StreamClosed:
            await job.succeeded()
            raise
    except BaseException as error:
        broke = call.cause_of_end(Cancelled("the job's call was cancelled or broke off", "CONNECTION_LOST"))
        (job.close if owns else job.abort)(error if isinstance(error, Error) else broke)
        raise
    if owns:
        job.close()
        call.core.turns.answered(job.flow)


def _streaming_job(call: Call, request: pb.UploadRequest | pb.DownloadRequest) -> tuple[Job, Streams]:
    if not request.HasField("job_id"):
        raise InvalidArgument("the call's first message needs a job, or the id of one")
    if (found := call.core.streaming.get((call.client, request.job_id))) is None:
        raise NotFound(f"this client has no unfinished job {request.job_id} that streams", "NO_SUCH_JOB")
    return found


async def _receive(call: Call, job: Job, streams: Streams, message: pb.UploadRequest, data: memoryview) -> None:
    ends: dict[int, int] = defaultdict(int)
    while True:
        if data:
            offset = message.offset if message.HasField("offset") else ends[message.input]
            await streams.push(message.input, offset, data)
            ends[message.input] = offset + len(data)
        await call.core.pacer.turn(job.flow)
        if (raw := await call.read()) is None:
            return
        message, data = decode_chunk(pb.UploadRequest, raw)


async def _send(call: Call, job: Job, streams: Streams) -> None:
    """A call has one chunk at a time. The socket's buffer and the job's other calls keep the network busy."""

    def encode(output: int, offset: int, data: memoryview) -> bytes:
        return encode_chunk(pb.DownloadResponse(output=output, offset=offset), data)

    while (chunk := await streams.pull(encode)) is not None:
        await call.core.pacer.turn(job.flow)
        await call.write(chunk)
