"""A job's streamed inputs and outputs: where the chunks of Upload and Download calls meet its buffers."""

import asyncio
import bisect
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeVar

from clsched.device import Buffer
from clsched.errors import DeadlineExceeded, Error, InvalidArgument
from clsched.limits import CHUNK_BYTES, KIB
from clsched.queue.transfers import Port
from clsched.wire.chunks import around_download

T = TypeVar("T")

_PROGRESS_BYTES = 64 * KIB  # a trickle of less than this for each stall period is a stall
_MAX_GAPS = 4096


class Stream:
    """One streamed input or output. The job's side waits in `feed` or `drain` until every byte has passed."""

    def __init__(self, streams: "Streams", number: int, nbytes: int = 0) -> None:
        self.number, self.nbytes = number, nbytes
        self.port: Port | None = None
        self.buffer: Buffer
        self.claimed = self.moved = 0
        self.edges: list[int] = []
        """The starts and ends of the ranges of an input that have come, in order."""
        self.complete = asyncio.Event()
        self._streams = streams

    async def feed(self, port: Port, buffer: Buffer) -> None:
        self.port, self.buffer, self.nbytes = port, buffer, buffer.nbytes
        await self._streams._attend(self)

    async def drain(self, port: Port, buffer: Buffer) -> None:
        self._streams._ready.append(self)
        await self.feed(port, buffer)

    def cover(self, start: int, end: int) -> None:
        """Every byte must come once: a gap would leave another job's bytes in the tensor."""
        at = bisect.bisect_right(self.edges, start)
        if end > self.nbytes:
            raise InvalidArgument(
                f"a chunk ends at byte {end}, but input {self.number} has {self.nbytes}", "BAD_LENGTH"
            )
        if at % 2 or (at < len(self.edges) and self.edges[at] < end):
            raise InvalidArgument(
                f"some of bytes {start} to {end} of input {self.number} have come before", "BAD_LENGTH"
            )
        if len(self.edges) > 2 * _MAX_GAPS:
            raise InvalidArgument(f"the chunks of input {self.number} leave more than {_MAX_GAPS} gaps", "BAD_LENGTH")
        low, high = max(at - 1, 0), at + 1
        self.edges[low:high] = sorted({*self.edges[low:high]} ^ {start, end})
        self.claimed += end - start


class Streams:
    """Owned by the event loop's thread. No staging slot is held while a call waits on the network."""

    def __init__(self, stall_seconds: float, on_started: Callable[[], None], on_stall: Callable[[Error], None]) -> None:
        self.inputs: dict[int, Stream] = {}
        self.outputs: dict[int, Stream] = {}
        self._ready: deque[Stream] = deque()  # outputs that have chunks left to claim
        self.awaits_end = False
        """Whether the inputs count as complete only at `end_upload`, so that a surplus chunk can still fail the job."""
        self._drained = 0
        self._changed = asyncio.Event()
        self._started = self._closed = False
        self._error: Error | None = None
        self._stall_seconds, self._on_started, self._on_stall = stall_seconds, on_started, on_stall
        self._attended = self._moving = self._recent_bytes = 0
        self._progressed = 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def started(self) -> None:
        await self._until(lambda: self._started)

    async def push(self, number: int, offset: int, data: memoryview) -> None:
        """Returns when the chunk is on the device."""
        if (stream := self.inputs.get(number)) is None:
            raise InvalidArgument(f"a chunk is for input {number}, which the job does not stream")
        if len(data) > CHUNK_BYTES:
            raise InvalidArgument(f"a chunk of {len(data)} bytes is over the limit of {CHUNK_BYTES}", "BAD_LENGTH")
        stream.cover(offset, offset + len(data))
        self._moving += 1  # a wait for the job's memory is no stall of the client's
        try:
            await self._until(lambda: stream.port is not None)
        finally:
            self._moving -= 1
        assert stream.port
        await self._move(stream, len(data), stream.port.upload(stream.buffer, offset, data))

    def end_upload(self) -> None:
        for stream in self.inputs.values():
            if stream.claimed < stream.nbytes:
                message = (
                    f"the upload of input {stream.number} ended after {stream.claimed} of its {stream.nbytes} bytes"
                )
                raise InvalidArgument(message, "BAD_LENGTH")
            stream.complete.set()

    async def pull(self) -> bytes | None:
        """The next chunk that no call has claimed, as a serialized DownloadResponse, or None if there is none."""
        while self._drained < len(self.outputs):
            await self._until(lambda: bool(self._ready) or self._drained == len(self.outputs))
            while self._ready:
                stream = self._ready[0]
                offset, size = stream.claimed, min(CHUNK_BYTES, stream.nbytes - stream.claimed)
                stream.claimed += size
                if stream.claimed == stream.nbytes:
                    self._ready.popleft()
                    self._drained += 1
                if size and stream.port:
                    head, tail = around_download(stream.number, offset, size)
                    return await self._move(stream, size, stream.port.download(stream.buffer, offset, size, head, tail))
        return None

    def close(self, error: Error | None) -> None:
        self._closed, self._error = True, error
        self._changed.set()
        if self._timer:
            self._timer.cancel()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not self._closed and not condition():
            self._changed.clear()
            await self._changed.wait()
        if self._error:
            raise self._error

    async def _attend(self, stream: Stream) -> None:
        if not self._started:
            self._started = True
            self._on_started()
            self._timer = asyncio.get_running_loop().call_later(self._stall_seconds, self._check_progress)
        self._changed.set()
        self._progressed = time.monotonic()
        self._attended += 1
        try:
            if stream.nbytes:
                await stream.complete.wait()
        finally:
            self._attended -= 1

    async def _move(self, stream: Stream, size: int, step: Awaitable[T]) -> T:
        self._moving += 1
        try:
            result = await step
        finally:
            self._moving -= 1
        stream.moved += size
        self._recent_bytes += size
        if stream.moved == stream.nbytes and not self.awaits_end:
            stream.complete.set()
        if self._recent_bytes >= _PROGRESS_BYTES:
            self._recent_bytes, self._progressed = 0, time.monotonic()
        return result

    def _check_progress(self) -> None:
        left = self._progressed + self._stall_seconds - time.monotonic()
        if left <= 0 and self._attended and not self._moving:  # otherwise the job waits on the device, not the client
            self._on_stall(stalled(self._stall_seconds))
        else:
            self._timer = asyncio.get_running_loop().call_later(left if left > 0 else 1, self._check_progress)


def stalled(seconds: float) -> Error:
    return DeadlineExceeded(f"the transfer made no progress, and passed the limit stall_seconds={seconds}", "STALLED")
