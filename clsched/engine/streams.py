"""The source and the sink whose bytes the client moves itself, chunk by chunk, over calls or links of its own.

The job waits in `fill` or `drain`, and lends its buffer to the stream for that long. Meanwhile the calls `push` and
`pull` chunks, each of which is a step of the job. No pinned memory is held while a call waits on the network.
"""

import asyncio
import bisect
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from clsched.device import Buffer
from clsched.engine.spec import Sink, Source
from clsched.engine.stall import StallTimeout
from clsched.errors import InvalidArgument
from clsched.limits import CHUNK_BYTES
from clsched.queue.device_job import DeviceJob
from clsched.store.clients import Client
from clsched.tensor import TensorInfo

T = TypeVar("T")

_MAX_GAPS = 4096


class StreamClosed(Exception):
    """The job ended before the chunk could be moved. Its own error tells why."""


class _Loan(NamedTuple):
    device_job: DeviceJob
    buffer: Buffer


class _Stream:
    """One streamed input or output."""

    def __init__(self, number: int, nbytes: int = 0) -> None:
        """An output's size is known only with its loan."""
        self.number, self.nbytes = number, nbytes
        self.loan: _Loan | None = None
        self.claimed = self.moved = 0
        """The bytes that calls have taken on, and those that have passed."""
        self.complete = asyncio.Event()
        self.error: BaseException | None = None
        """That of a step. It completes the stream too, since nobody else may be awaiting the step."""


class _Input(_Stream):
    def __init__(self, number: int, nbytes: int) -> None:
        super().__init__(number, nbytes)
        self._edges: list[int] = []  # The starts and ends of the ranges that have come, in order.

    def cover(self, start: int, end: int) -> None:
        """Every byte must come once: a gap would leave another job's bytes in the tensor."""
        at = bisect.bisect_right(self._edges, start)
        if end > self.nbytes:
            raise InvalidArgument(
                f"a chunk ends at byte {end}, but input {self.number} has {self.nbytes}", "BAD_LENGTH"
            )
        if at % 2 or (at < len(self._edges) and self._edges[at] < end):
            raise InvalidArgument(
                f"some of bytes {start} to {end} of input {self.number} have come before", "BAD_LENGTH"
            )
        if len(self._edges) > 2 * _MAX_GAPS:
            raise InvalidArgument(f"the chunks of input {self.number} leave more than {_MAX_GAPS} gaps", "BAD_LENGTH")
        low, high = max(at - 1, 0), at + 1
        self._edges[low:high] = sorted({*self._edges[low:high]} ^ {start, end})
        self.claimed += end - start


class Streams:
    """All the streams of one job, since a call may carry chunks of any. Owned by the event loop's thread."""

    def __init__(self, client: Client, on_started: Callable[[], None] = lambda: None) -> None:
        """`on_started` is called when the job has memory for its first stream."""
        self.inputs: dict[int, _Input] = {}
        self.outputs: dict[int, _Stream] = {}
        self.awaits_end = False
        """Whether the inputs count as complete only at `end_upload`, so that a surplus chunk can still fail the job."""
        self._ready: deque[tuple[_Stream, _Loan]] = deque()  # Outputs that have chunks left to claim.
        self._claimed_outputs = 0
        self._changed = asyncio.Event()
        self._started = self._closed = False
        self._client, self._on_started = client, on_started
        self._moved = self._on_device = 0  # Bytes that have passed, and chunks that wait for the server.

    def source(self, number: int, info: TensorInfo) -> Source:
        self.inputs[number] = _Input(number, info.nbytes)
        return _StreamedSource(self, self.inputs[number], info)

    def sink(self, number: int) -> Sink:
        self.outputs[number] = _Stream(number)
        return _StreamedSink(self, self.outputs[number])

    async def started(self) -> None:
        await self._until(lambda: self._started)

    async def push(self, number: int, offset: int, data: memoryview) -> None:
        """Returns when the chunk is on the device."""
        stream = self._input(number)
        if len(data) > CHUNK_BYTES:
            raise InvalidArgument(f"a chunk of {len(data)} bytes is over the limit of {CHUNK_BYTES}", "BAD_LENGTH")
        stream.cover(offset, offset + len(data))
        device_job, buffer = await self._loan(stream)
        await self._move(stream, len(data), device_job.upload(buffer, offset, data))

    async def push_staged(self, number: int, offset: int, receive: Callable[[memoryview], Awaitable[int]]) -> None:
        """Uploads what `receive` writes straight into pinned memory. That gives how many bytes, and is prompt.

        It does not wait for the device, so the next chunk is received while this one crosses the bus.
        """
        device_job, buffer = await self._loan(stream := self._input(number))
        uploads: list[asyncio.Future[None]] = []
        async with self._staging(device_job, uploads) as memory:
            if size := await receive(memory):
                stream.cover(offset, offset + size)
                uploads.append(self._move(stream, size, device_job.upload(buffer, offset, memory[:size], pinned=True)))

    def end_upload(self) -> None:
        for stream in self.inputs.values():
            if stream.claimed < stream.nbytes:
                message = (
                    f"the upload of input {stream.number} ended after {stream.claimed} of its {stream.nbytes} bytes"
                )
                raise InvalidArgument(message, "BAD_LENGTH")
            stream.complete.set()

    async def next_output(self) -> int:
        """Waits for an output with chunks that no call has claimed, and gives its size. At the end it gives 0."""
        await self._until(lambda: bool(self._ready) or self._claimed_outputs == len(self.outputs))
        return self._ready[0][0].nbytes if self._ready else 0

    async def pull(self, copy_out: Callable[[int, int, memoryview], T]) -> T | None:
        """Gives copy_out(output, offset, data) for the next chunk that no call has claimed, or None at the end."""
        if not await self.next_output():
            return None
        stream, (device_job, buffer), offset, size = self._claim(CHUNK_BYTES)
        step = device_job.download(buffer, offset, size, partial(copy_out, stream.number, offset))
        return await self._move(stream, size, step)

    async def pull_staged(self, most: int, send: Callable[[int, int, memoryview], Awaitable[None]]) -> None:
        """Awaits send(output, offset, data) for a chunk that is ready now, if any. It reads pinned memory."""
        if self._ready:
            stream, (device_job, buffer), offset, size = self._claim(most)
            async with self._staging(device_job) as memory:
                await self._move(stream, size, device_job.download_into(buffer, offset, memory[:size]))
                await send(stream.number, offset, memory[:size])

    def close(self) -> None:
        self._closed = True
        self._changed.set()

    async def lend(self, stream: _Stream, loan: _Loan) -> None:
        """Returns when all of the buffer's bytes have passed, and raises if a step fails or the client stalls."""
        stream.loan, stream.nbytes = loan, loan.buffer.nbytes
        if stream is self.outputs.get(stream.number):
            if loan.buffer.nbytes:
                self._ready.append((stream, loan))
            else:
                self._output_claimed()
        if not self._started:
            self._started = True
            self._on_started()
        self._changed.set()
        if loan.buffer.nbytes:
            async with StallTimeout(self._client, lambda: self._moved, lambda: self._on_device > 0):
                await stream.complete.wait()
        if stream.error:
            raise stream.error

    def _input(self, number: int) -> _Input:
        if (stream := self.inputs.get(number)) is None:
            raise InvalidArgument(f"a chunk is for input {number}, which the job does not stream", "BAD_LENGTH")
        return stream

    async def _loan(self, stream: _Stream) -> _Loan:
        await self._until(lambda: stream.loan is not None)
        assert stream.loan
        return stream.loan

    @contextlib.asynccontextmanager
    async def _staging(
        self, device_job: DeviceJob, unawaited: Sequence["asyncio.Future[None]"] = ()
    ) -> AsyncIterator[memoryview]:
        """Other jobs' uploads may hold every piece, and the wait for one is not the client's stall."""
        async with contextlib.AsyncExitStack() as stack:
            self._on_device += 1
            try:
                memory = await stack.enter_async_context(device_job.staging(unawaited))
            finally:
                self._on_device -= 1
            yield memory

    def _claim(self, most: int) -> tuple[_Stream, _Loan, int, int]:
        stream, loan = self._ready[0]
        offset, size = stream.claimed, min(most, stream.nbytes - stream.claimed)
        stream.claimed += size
        if stream.claimed == stream.nbytes:
            self._ready.popleft()
            self._output_claimed()
        return stream, loan, offset, size

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._closed:
                raise StreamClosed
            self._changed.clear()
            await self._changed.wait()

    def _move(self, stream: _Stream, size: int, step: "asyncio.Future[T]") -> "asyncio.Future[T]":
        """Counts the step's bytes, or passes on its error, whether or not anybody awaits it."""

        def ended(_: object) -> None:
            self._on_device -= 1
            if step.cancelled():
                return
            if error := step.exception():
                stream.error = error
                stream.complete.set()
            else:
                stream.moved += size
                self._moved += size
                if stream.moved == stream.nbytes and not self.awaits_end:
                    stream.complete.set()

        self._on_device += 1
        step.add_done_callback(ended)
        return step

    def _output_claimed(self) -> None:
        self._claimed_outputs += 1
        self._changed.set()


class _StreamedSource(Source):
    reads_caller = True  # The client reads its array while the job runs, and writes the job's other streams as well.

    def __init__(self, streams: Streams, stream: _Input, info: TensorInfo) -> None:
        self._streams, self._stream, self.info = streams, stream, info

    def close(self) -> None:
        self._streams.close()

    async def fill(self, device_job: DeviceJob, buffer: Buffer) -> None:
        await self._streams.lend(self._stream, _Loan(device_job, buffer))


class _StreamedSink(Sink):
    def __init__(self, streams: Streams, stream: _Stream) -> None:
        self._streams, self._stream = streams, stream

    def close(self) -> None:
        self._streams.close()

    async def drain(self, device_job: DeviceJob, buffer: Buffer) -> None:
        await self._streams.lend(self._stream, _Loan(device_job, buffer))
