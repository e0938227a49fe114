"""The source and the sink whose bytes the client moves itself, chunk by chunk, over calls of its own.

The job waits in `fill` or `drain`, and lends its buffer to the stream for that long. Meanwhile the calls `push` and
`pull` chunks, each of which is a step of the job. No staging slot is held while a call waits on the network.
"""

import asyncio
import bisect
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, TypeVar

from clsched.device import Buffer
from clsched.engine.spec import Sink, Source
from clsched.errors import DeadlineExceeded, Error, InvalidArgument
from clsched.limits import CHUNK_BYTES, KIB
from clsched.queue.device_job import DeviceJob
from clsched.tensor import TensorInfo

T = TypeVar("T")

_PROGRESS_BYTES = 64 * KIB  # A trickle of less than this for each stall period is a stall.
_CHECKS_PER_STALL = 8
_MAX_GAPS = 4096


class StreamClosed(Exception):
    """The job ended before the chunk could be moved. Its own error tells why."""


class _Loan(NamedTuple):
    device_job: DeviceJob
    buffer: Buffer


class _Stream:
    """One streamed input or output."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.loan: _Loan | None = None
        self.claimed = self.moved = 0
        """The bytes that calls have taken on, and those that have passed."""
        self.complete = asyncio.Event()


class _Input(_Stream):
    def __init__(self, number: int, nbytes: int) -> None:
        super().__init__(number)
        self.nbytes = nbytes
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

    def __init__(self, stall_seconds: float, on_started: Callable[[], None] = lambda: None) -> None:
        """`on_started` is called when the job has memory for its first stream."""
        self.inputs: dict[int, _Input] = {}
        self.outputs: dict[int, _Stream] = {}
        self.awaits_end = False
        """Whether the inputs count as complete only at `end_upload`, so that a surplus chunk can still fail the job."""
        self._ready: deque[tuple[_Stream, _Loan]] = deque()  # Outputs that have chunks left to claim.
        self._claimed_outputs = 0
        self._changed = asyncio.Event()
        self._started = self._closed = False
        self._stall_seconds, self._on_started = stall_seconds, on_started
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
        if (stream := self.inputs.get(number)) is None:
            raise InvalidArgument(f"a chunk is for input {number}, which the job does not stream")
        if len(data) > CHUNK_BYTES:
            raise InvalidArgument(f"a chunk of {len(data)} bytes is over the limit of {CHUNK_BYTES}", "BAD_LENGTH")
        stream.cover(offset, offset + len(data))
        await self._until(lambda: stream.loan is not None)
        assert stream.loan
        await self._move(
            stream, stream.loan, len(data), stream.loan.device_job.upload(stream.loan.buffer, offset, data)
        )

    def end_upload(self) -> None:
        for stream in self.inputs.values():
            if stream.claimed < stream.nbytes:
                message = (
                    f"the upload of input {stream.number} ended after {stream.claimed} of its {stream.nbytes} bytes"
                )
                raise InvalidArgument(message, "BAD_LENGTH")
            stream.complete.set()

    async def pull(self, copy_out: Callable[[int, int, memoryview], T]) -> T | None:
        """Gives copy_out(output, offset, data) for the next chunk that no call has claimed, or None at the end."""
        await self._until(lambda: bool(self._ready) or self._claimed_outputs == len(self.outputs))
        if not self._ready:
            return None
        stream, loan = self._ready[0]
        offset, size = stream.claimed, min(CHUNK_BYTES, loan.buffer.nbytes - stream.claimed)
        stream.claimed += size
        if stream.claimed == loan.buffer.nbytes:
            self._ready.popleft()
            self._output_claimed()
        step = loan.device_job.download(loan.buffer, offset, size, partial(copy_out, stream.number, offset))
        return await self._move(stream, loan, size, step)

    def close(self) -> None:
        self._closed = True
        self._changed.set()

    async def lend(self, stream: _Stream, loan: _Loan) -> None:
        """Returns when all of the buffer's bytes have passed, and raises if the client stalls."""
        stream.loan = loan
        if stream is self.outputs.get(stream.number):
            if loan.buffer.nbytes:
                self._ready.append((stream, loan))
            else:
                self._output_claimed()
        if not self._started:
            self._started = True
            self._on_started()
        self._changed.set()
        # Checks are counted rather than seconds, so that a pause of the server's own is not held against the client.
        mark, checks = self._moved, 0
        while loan.buffer.nbytes and not stream.complete.is_set():
            if checks == _CHECKS_PER_STALL:
                raise stalled(self._stall_seconds)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._stall_seconds / _CHECKS_PER_STALL):
                    await stream.complete.wait()
            if self._moved - mark >= _PROGRESS_BYTES:
                mark, checks = self._moved, 0
            elif not self._on_device:
                checks += 1

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._closed:
                raise StreamClosed
            self._changed.clear()
            await self._changed.wait()

    async def _move(self, stream: _Stream, loan: _Loan, size: int, step: Awaitable[T]) -> T:
        nbytes = loan.buffer.nbytes
        self._on_device += 1
        try:
            result = await step
        finally:
            self._on_device -= 1
        stream.moved += size
        self._moved += size
        if stream.moved == nbytes and not self.awaits_end:
            stream.complete.set()
        return result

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


def stalled(seconds: float) -> Error:
    return DeadlineExceeded(f"the transfer made no progress, and passed the limit stall_seconds={seconds}", "STALLED")
