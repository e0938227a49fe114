"""The source and the sink whose bytes the client moves itself, chunk by chunk, over calls or links of its own.

The job waits in `read` or `write`, and lends its buffer to the stream for that long. Meanwhile the calls `push` and
`pull` chunks, each of which is a step of the job. No pinned memory is held while a call waits on the network.

An output's chunks carry their offsets in the whole output. An input either comes whole under its own number, or the
client is asked for each box that the job wants, under a new number.
"""

import asyncio
import bisect
import contextlib
import itertools
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Protocol, TypeVar

from clsched.boxes import BOX_NUMBERS, Box, box_size, run_from, runs, view_of, whole_box
from clsched.device import Buffer
from clsched.engine.endpoint import Endpoint, Sink, Source
from clsched.errors import InvalidArgument
from clsched.graph.grain import STREAMED, WHOLE, Access, Grain
from clsched.limits import CHUNK_BYTES
from clsched.queue.device_job import DeviceJob
from clsched.queue.worker import Worker
from clsched.region import Region
from clsched.store.clients import Client
from clsched.store.stall import StallTimeout
from clsched.tensor import TensorInfo

T = TypeVar("T")
_Announce = Callable[[], None] | None
_Steps = Sequence[asyncio.Future[None]]

_MAX_GAPS = 4096
_TRAILER_BYTES = 8
_IN_RUNS = Grain(run_bytes=CHUNK_BYTES // 8)  # Each is a chunk of its own.

_bad_length = partial(InvalidArgument, reason="BAD_LENGTH")


class StreamClosed(Exception):
    """The job ended before the chunk could be moved. Its own error tells why."""


class Listener(Protocol):
    def started(self) -> None:
        """The job has memory for its first stream."""

    def wanted(self, number: int, stream: int, box: Box) -> None:
        """The job waits for a box of an input, in the chunks of that stream."""


class _Loan:
    """One buffer on its way in or out."""

    device_job: DeviceJob
    buffer: Buffer | None = None

    def __init__(self, number: int, nbytes: int) -> None:
        self.number, self.nbytes = number, nbytes
        self.claimed = self.moved = 0
        """The bytes that calls have taken on, and those that have passed."""
        self.complete = asyncio.Event()
        self.error: BaseException | None = None
        """That of a step. It completes the loan too, since nobody else may be awaiting the step."""


class _Output(_Loan):
    def __init__(self, number: int, info: TensorInfo, box: Box, *, in_boxes: bool) -> None:
        """Its chunks are contiguous in the output, unless they may be boxes."""
        super().__init__(number, box_size(box) * info.dtype.itemsize)
        self._info, self._box, self._in_boxes = info, box, in_boxes

    def claim(self, most: int) -> tuple[Buffer, int, int, bytes]:
        """The next chunk, with the number and the offset that it is sent under, and a box's trailer."""
        shape, itemsize = self._info.shape, self._info.dtype.itemsize
        run, start = runs(self._box, shape)[0], self.claimed // itemsize
        if is_box := self._in_boxes and run * itemsize < min(most // 2, self.nbytes):
            part = run_from(self._box, start, (most - _TRAILER_BYTES) // itemsize)
            size = box_size(part)
        else:
            part, size = run_from(self._box, start, 1), min(-(-most // itemsize), run - start % run)
        assert self.buffer
        chunk, extent = self.buffer.part(self.claimed, size * itemsize), view_of(part, whole_box(shape)).extent()
        self.claimed += chunk.nbytes
        trailer = (extent[-1] * itemsize).to_bytes(_TRAILER_BYTES, "little") if is_box else b""
        return chunk, self.number + BOX_NUMBERS * is_box, extent[0] * itemsize, trailer


class _Input(_Loan):
    def __init__(self, number: int, nbytes: int) -> None:
        super().__init__(number, nbytes)
        self._edges: list[int] = []  # The starts and ends of the ranges that have come, in order.

    def cover(self, start: int, end: int) -> None:
        """Every byte must come once: a gap would leave another job's bytes in the tensor."""
        at = bisect.bisect_right(self._edges, start)
        if end > self.nbytes:
            raise _bad_length(f"a chunk ends at byte {end}, but input {self.number} has {self.nbytes}")
        if at % 2 or (at < len(self._edges) and self._edges[at] < end):
            raise _bad_length(f"some of bytes {start} to {end} of input {self.number} have come before")
        if len(self._edges) > 2 * _MAX_GAPS:
            raise _bad_length(f"the chunks of input {self.number} leave more than {_MAX_GAPS} gaps")
        low, high = max(at - 1, 0), at + 1
        self._edges[low:high] = sorted({*self._edges[low:high]} ^ {start, end})
        self.claimed += end - start


class Streams:
    """All the streams of one job, since a call may carry chunks of any. Owned by the event loop's thread."""

    def __init__(self, client: Client, listener: Listener | None = None) -> None:
        self.inputs: dict[int, _Input] = {}
        self.outputs: set[int] = set()
        """Those of which some bytes have yet to be claimed."""
        self.awaits_end = False
        """Whether the inputs count as complete only at `end_upload`, so that a surplus chunk can still fail the job."""
        self._ready: deque[_Output] = deque()  # Those that have chunks left to claim.
        self._unclaimed: dict[int, int] = {}  # The bytes of each output.
        self._changed = asyncio.Event()
        self._started = self._closed = False
        self._client, self._listener, self._box_numbers = client, listener, itertools.count(BOX_NUMBERS)
        self._moved = self._on_device = 0  # Bytes that have passed, and chunks that wait for the server.

    def source(self, number: int, info: TensorInfo, grain: Grain | None) -> Source:
        """With a grain, the listener is asked for its boxes. With none, it comes whole and unasked."""
        if grain is None:
            self.inputs[number] = _Input(number, info.nbytes)
        (source := _StreamedSource(self, number, grain or WHOLE)).info = info
        return source

    def sink(self, number: int, *, in_order: bool, boxes: bool) -> Sink:
        self.outputs.add(number)
        return _StreamedSink(self, number, Grain(Access.IN_ORDER) if in_order else STREAMED if boxes else _IN_RUNS)

    async def started(self) -> None:
        await self._until(lambda: self._started)

    async def push(self, number: int, offset: int, data: memoryview) -> None:
        """Returns when the chunk is on the device."""
        stream = self._input(number)
        if len(data) > CHUNK_BYTES:
            raise _bad_length(f"a chunk of {len(data)} bytes is over the limit of {CHUNK_BYTES}")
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
                message = f"the upload of input {stream.number} ended after {stream.claimed}"
                raise _bad_length(f"{message} of its {stream.nbytes} bytes")
            stream.complete.set()

    async def next_output(self) -> int:
        """Waits for a buffer with chunks that no call has claimed, and gives its size. At the end it gives 0."""
        await self._until(lambda: bool(self._ready) or not self.outputs)
        return self._ready[0].nbytes if self._ready else 0

    async def pull(self, copy_out: Callable[[int, int, memoryview], T]) -> T | None:
        """Gives copy_out(output, offset, data) for the next chunk that no call has claimed, or None at the end."""
        if not await self.next_output():
            return None
        loan, buffer, number, offset, trailer = self._claim(CHUNK_BYTES)

        def copy(data: memoryview) -> T:
            return copy_out(number, offset, memoryview(b"".join([data, trailer])) if trailer else data)

        return await self._move(loan, buffer.nbytes, loan.device_job.download(buffer, copy))

    async def pull_staged(self, most: int, send: Callable[[int, int, memoryview], Awaitable[None]]) -> None:
        """Awaits send(output, offset, data) for a chunk that is ready now, if any. It reads pinned memory."""
        if self._ready:
            loan, buffer, number, offset, trailer = self._claim(most)
            async with self._staging(loan.device_job) as memory:
                await self._move(loan, buffer.nbytes, loan.device_job.download(buffer, memory))
                memory[buffer.nbytes : (size := buffer.nbytes + len(trailer))] = trailer
                await send(number, offset, memory[:size])

    def close(self) -> None:
        self._closed = True
        self._changed.set()

    async def receive(self, device_job: DeviceJob, number: int, box: Box, buffer: Buffer) -> None:
        if number in self.inputs:
            await self._lend(self.inputs[number], device_job, buffer)
            return
        assert self._listener
        loan = self.inputs[stream := next(self._box_numbers)] = _Input(number, buffer.nbytes)
        await self._lend(loan, device_job, buffer, partial(self._listener.wanted, number, stream, box))
        del self.inputs[stream]

    async def send(self, device_job: DeviceJob, loan: _Output, output_bytes: int, buffer: Buffer) -> None:
        self._unclaimed.setdefault(loan.number, output_bytes)
        if buffer.nbytes:
            self._ready.append(loan)
        else:
            self.outputs.remove(loan.number)
        await self._lend(loan, device_job, buffer)

    async def _lend(self, loan: _Loan, device_job: DeviceJob, buffer: Buffer, announce: _Announce = None) -> None:
        """Returns when all of the buffer's bytes have passed, and raises if a step fails or the client stalls."""
        loan.device_job, loan.buffer = device_job, buffer
        if self._listener and not self._started:
            self._listener.started()
        self._started = True
        self._changed.set()
        if buffer.nbytes:
            if announce:
                announce()
            with device_job.waiter.waiting_for("its reader" if isinstance(loan, _Output) else "its sender"):
                async with StallTimeout(self._client, lambda: self._moved, lambda: self._on_device > 0):
                    await loan.complete.wait()
        if loan.error:
            raise loan.error

    def _input(self, number: int) -> _Input:
        if (stream := self.inputs.get(number)) is None:
            raise _bad_length(f"a chunk is for input {number}, which the job does not stream")
        return stream

    async def _loan(self, stream: _Input) -> tuple[DeviceJob, Buffer]:
        await self._until(lambda: stream.buffer is not None)
        assert stream.buffer
        return stream.device_job, stream.buffer

    @contextlib.asynccontextmanager
    async def _staging(self, device_job: DeviceJob, unawaited: _Steps = ()) -> AsyncIterator[memoryview]:
        """Other jobs' uploads may hold every piece, and the wait for one is not the client's stall."""
        async with contextlib.AsyncExitStack() as stack:
            self._on_device += 1
            try:
                memory = await stack.enter_async_context(device_job.staging(unawaited))
            finally:
                self._on_device -= 1
            yield memory

    def _claim(self, most: int) -> tuple[_Output, Buffer, int, int, bytes]:
        chunk = (loan := self._ready[0]).claim(most)
        if loan.claimed == loan.nbytes:
            self._ready.popleft()
        self._unclaimed[loan.number] -= chunk[0].nbytes
        if not self._unclaimed[loan.number]:
            self.outputs.remove(loan.number)
            self._changed.set()
        return loan, *chunk

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._closed:
                raise StreamClosed
            self._changed.clear()
            await self._changed.wait()

    def _move(self, stream: _Loan, size: int, step: "asyncio.Future[T]") -> "asyncio.Future[T]":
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


class _Streamed(Endpoint):
    def __init__(self, streams: Streams, number: int, grain: Grain) -> None:
        self._streams, self._number, self._grain = streams, number, grain

    def close(self) -> None:
        self._streams.close()

    def grain(self, worker: Worker) -> Grain:
        return self._grain


class _StreamedSource(_Streamed, Source):
    async def read(self, device_job: DeviceJob, box: Box, buffer: Buffer, region: Region) -> None:
        await self._streams.receive(device_job, self._number, box, buffer)


class _StreamedSink(_Streamed, Sink):
    async def write(self, device_job: DeviceJob, box: Box, buffer: Buffer) -> None:
        loan = _Output(self._number, self.info, box, in_boxes=self._grain is STREAMED)
        await self._streams.send(device_job, loan, self.info.nbytes, buffer)
