"""A job on one device: its ticket, its buffers, and the steps that fill, compute and read them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Hashable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, TypeVar

from clsched.device import Buffer, CommandQueue, ConfiguredOperator
from clsched.device.configured import LAUNCH_COST, Window
from clsched.device.memory import footprint
from clsched.device.queues import DriverError
from clsched.errors import Cancelled, Error, typed
from clsched.limits import CHUNK_BYTES, MIB
from clsched.ops import TensorPack
from clsched.queue.admission import State, Ticket
from clsched.queue.block import Block
from clsched.queue.cache import CachedBlock
from clsched.queue.fairness import Flow
from clsched.queue.policy import Lane
from clsched.queue.worker import Account, Enqueue, Stages, Worker
from clsched.tasks import together, wait_out
from clsched.view import View

T = TypeVar("T")

_PIECES_IN_FLIGHT = 4
_COPY_STEP_BYTES = 256 * MIB
_BUS_COST = 32  # The bus is about this many times slower than the device's memory.


class DeviceJob:
    """Owns every buffer that it allocates, until `close` frees it or `keep` hands it to a Block.

    Its user calls `admit`, then any steps, then `stop`, `idle` and `close` in that order, whatever has happened.
    Steps give futures. If the job is stopped first, they raise its error, and the device may still be at work.
    """

    __slots__ = (
        "_buffers",
        "_cached",
        "_imported",
        "_on_close",
        "_permits",
        "_submitted",
        "account",
        "ticket",
        "urgent",
        "worker",
    )

    def __init__(self, worker: Worker, ticket: Ticket, account: Account, *, urgent: bool) -> None:
        """An urgent job has all of its steps on the urgent queue."""
        self.worker, self.ticket, self.account, self.urgent = worker, ticket, account, urgent
        self._buffers: list[Buffer] = []
        self._cached: list[CachedBlock] = []
        self._imported: tuple[Buffer, ...] = ()
        self._on_close: tuple[Callable[[], None], ...] = ()
        self._permits: asyncio.Semaphore | None = None
        self._submitted = False

    async def admit(self) -> None:
        """Returns when the ticket's memory is reserved."""
        self._submitted = True
        self.worker.submit(self.ticket, self.account)
        if self.ticket.state is State.WAITING:
            self.account.changed = asyncio.get_running_loop().create_future()
            await self.account.changed
        if self.account.error:
            raise self.account.error

    def stop(self, error: Error | None = None) -> None:
        """Starts no more steps."""
        if self._submitted:
            self.worker.stop(self.ticket, error or Cancelled("the job has ended"))

    async def idle(self) -> None:
        """Returns when the last step of a stopped job has left the device. A cancellation takes effect only then."""
        if self.ticket.state is State.ENDING:
            self.account.changed = asyncio.get_running_loop().create_future()
            await wait_out(self.account.changed)

    def close(self) -> None:
        """Frees the buffers and the reservation of an idle job. It may be called again."""
        if self._submitted:
            assert self.ticket.state is State.ENDED, "the device may still use the buffers"
            self._submitted = False
            while self._buffers:
                try:
                    self._buffers.pop().release()
                except Exception as error:  # It is logged, and must not cost the other buffers.
                    typed(error, job=self.account.label)
            if self._cached:
                self.release_cached()
            for callback in self._on_close:
                callback()
            self._imported = self._on_close = ()
            self.worker.release(self.ticket)

    def allocate(self, nbytes: int) -> Buffer:
        self._buffers.append(buffer := self.worker.pool.allocate(nbytes))
        return buffer

    def use_cached(self, block: CachedBlock, *, scanning: bool = False) -> Buffer:
        """Keeps a block that the ticket covers on the device. Its buffer may be new, and is then yet to be loaded."""
        buffer = self.worker.cache.use(block, self.ticket, scanning=scanning)
        self._cached.append(block)
        return buffer

    def release_cached(self, blocks: Collection[CachedBlock] | None = None) -> None:
        """By default it releases all. No step that uses them may be in flight."""
        for block in list(self._cached) if blocks is None else blocks:
            self._cached.remove(block)
            self.worker.cache.release(block)

    def when_idle(self, callback: Callable[[], None]) -> None:
        """For a job that is failing: gives something back once the steps that nobody awaits any more have ended."""
        if self.ticket.state is State.ENDED:
            callback()
        else:
            self._on_close += (callback,)

    def use(self, buffer: Buffer) -> Buffer:
        """Lets later steps use a buffer that is not the job's, which the caller holds until the job is idle."""
        if buffer.imported and all(buffer.raw is not known.raw for known in self._imported):
            self._imported += (buffer,)
        return buffer

    def keep(self, buffer: Buffer) -> Block:
        """Makes one of its finished buffers resident. The caller gets one hold on the block."""
        self._buffers.remove(buffer)
        self.worker.policy.kept(self.ticket, footprint(buffer.nbytes))
        return Block(self.worker, buffer)

    def upload(self, buffer: Buffer, offset: int, data: memoryview, *, pinned: bool = False) -> "asyncio.Future[None]":
        """Writes up to one chunk through a staging slot, or any amount of pinned memory that outlives the job."""

        def enqueue(queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
            if not pinned:
                slot[: len(data)] = data
            stages[0].append(queue.write(buffer, offset, data if pinned else slot[: len(data)]))
            self.worker.bytes_uploaded += len(data)

        return self._step(Lane.UPLOAD, LAUNCH_COST + len(data), enqueue)

    def upload_view(self, buffer: Buffer, view: View, pinned: memoryview) -> "asyncio.Future[None]":
        """Scatters pinned memory that outlives the job over a box of the buffer. The view counts in bytes."""

        def enqueue(queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
            queue.write_view(buffer, view, pinned, stages[0])
            self.worker.bytes_uploaded += len(pinned)

        return self._step(Lane.UPLOAD, LAUNCH_COST + len(pinned), enqueue)

    def download(
        self, buffer: Buffer, offset: int, size: int, copy_out: Callable[[memoryview], T]
    ) -> "asyncio.Future[T]":
        """Reads up to one chunk into a staging slot, and gives what `copy_out` makes of it before its reuse."""

        def enqueue(queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
            self._read(queue, buffer, offset, slot[:size], stages)

        return self._step(Lane.DOWNLOAD, LAUNCH_COST + size, enqueue, lambda slot: copy_out(slot[:size]))

    def download_into(self, buffer: Buffer, offset: int, pinned: memoryview) -> "asyncio.Future[None]":
        """Reads into pinned memory that outlives the job."""

        def enqueue(queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
            self._read(queue, buffer, offset, pinned, stages)

        return self._step(Lane.DOWNLOAD, LAUNCH_COST + len(pinned), enqueue)

    async def copy(self, source: Buffer | None, target: Buffer) -> None:
        """Fills the target from a buffer on the same device, or with zeros."""

        def step(offset: int, size: int) -> "asyncio.Future[None]":
            def enqueue(queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
                part = target.part(offset, size)
                stages[1].append(queue.copy(source.part(offset, size), part) if source else queue.clear(part))

            return self._step(Lane.COMPUTE, LAUNCH_COST + size, enqueue)

        await self.in_pieces(target.nbytes, step, _COPY_STEP_BYTES)

    @contextlib.asynccontextmanager
    async def staging(self, unawaited: Sequence["asyncio.Future[None]"] = ()) -> AsyncIterator[memoryview]:
        """A piece of pinned memory for this job's steps and the caller's threads. Never wait on a peer with it.

        The block either awaits its steps, or adds them to `unawaited`. The piece then goes back when they have ended,
        and the caller must still see to it that their failure fails the job.
        """
        pool = self.worker.staging[self.ticket.flow.priority]
        piece = await pool.acquire(self.ticket.flow)
        release = partial(pool.release, piece)

        def ended(step: "asyncio.Future[None]") -> None:
            if step.cancelled() or step.exception():  # The device may still be at work on it.
                self.when_idle(release)
            else:
                release()

        try:
            yield piece
        except BaseException:
            self.when_idle(release)
            raise
        if unawaited:  # A job's steps of one kind leave the device in order.
            unawaited[-1].add_done_callback(ended)
        else:
            release()

    @contextlib.asynccontextmanager
    async def mapped(self, buffer: Buffer) -> AsyncIterator[memoryview]:
        """A buffer's memory, for the caller's threads to fill. On a CPU, that saves the copy that an upload is."""
        maps: list[tuple[CommandQueue, Any]] = []

        def begin(queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
            array, event = queue.map(buffer)
            maps.append((queue, array))
            stages[0].append(event)

        def end(queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
            stages[0].append(queue.unmap(maps.pop()[1]))
            self.worker.bytes_uploaded += buffer.nbytes

        def abandon() -> None:
            for queue, array in maps:
                with contextlib.suppress(DriverError):
                    queue.unmap(array)

        try:
            await self._step(Lane.UPLOAD, LAUNCH_COST, begin)
            yield memoryview(maps[0][1])
            await self._step(Lane.UPLOAD, LAUNCH_COST, end)
        except BaseException:
            self.when_idle(abandon)
            raise

    @contextlib.asynccontextmanager
    async def disk_thread(self) -> AsyncIterator[Executor]:
        """A turn at reading or writing files. Take it before staging memory, never while holding some."""
        threads = self.worker.disk[self.ticket.flow.priority]
        thread = await threads.acquire(self.ticket.flow)
        try:
            yield thread
        finally:
            threads.release(thread)

    async def in_pieces(
        self, nbytes: int, move: Callable[[int, int], Awaitable[None]], size: int = CHUNK_BYTES
    ) -> None:
        """Awaits move(offset, size) for every piece. Only a few run at once in a job, which bounds its host memory."""
        permits = self._permits = self._permits or asyncio.Semaphore(_PIECES_IN_FLIGHT)
        offsets = range(0, nbytes, size)
        left = iter(offsets)

        async def work() -> None:
            for offset in left:
                async with permits:
                    await move(offset, min(size, nbytes - offset))

        await together(work() for _ in offsets[:_PIECES_IN_FLIGHT])

    async def compute(
        self, operator: ConfiguredOperator, windows: Sequence[Window], pack: TensorPack[Buffer], source_shift: int = 0
    ) -> None:
        """Runs some of the operator's kernels, with a step for each window."""

        def enqueue(window: Window, queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
            operator.enqueue(window, pack, queue, stages[1], source_shift)

        await succeeded([self._step(Lane.COMPUTE, window.cost, partial(enqueue, window)) for window in windows])

    def all_in_one_step(
        self,
        uploads: Sequence[tuple[Buffer, bytes]],
        operator: ConfiguredOperator,
        pack: TensorPack[Buffer],
        source_shift: int,
        downloads: Sequence[Buffer],
    ) -> "asyncio.Future[list[bytes]]":
        """Uploads, computes and downloads on one queue. The uploads together fit in a slot, as do the downloads."""
        parts: list[memoryview] = []

        def enqueue(queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
            end = 0
            for buffer, data in uploads:
                if data:
                    start, end = end, end + len(data)
                    slot[start:end] = data
                    stages[0].append(queue.write(buffer, 0, slot[start:end]))
            self.worker.bytes_uploaded += end
            for window in operator.windows:
                operator.enqueue(window, pack, queue, stages[1], source_shift)
            end = 0  # The downloads reuse the uploads' part of the slot, which is safe in an in-order queue.
            for buffer in downloads:
                start, end = end, end + buffer.nbytes
                parts.append(slot[start:end])
                if buffer.nbytes:
                    self._read(queue, buffer, 0, parts[-1], stages)

        cost = LAUNCH_COST + operator.cost
        for buffer in (*downloads, *dict(uploads)):
            cost += _BUS_COST * buffer.nbytes
        return self._step(Lane.COMPUTE, cost, enqueue, lambda slot: list(map(bytes, parts)))

    def _read(self, queue: CommandQueue, buffer: Buffer, offset: int, host: memoryview, stages: Stages) -> None:
        stages[2].append(queue.read(buffer, offset, host))
        self.worker.bytes_downloaded += len(host)

    def _step(
        self, lane: Lane, cost: int, enqueue: Enqueue, result: Callable[[memoryview], Any] | None = None
    ) -> "asyncio.Future[Any]":
        if self.account.error:
            raise self.account.error
        if self._imported:
            enqueue = partial(self._with_imported, enqueue)
        return self.worker.run(self.ticket, Lane.URGENT if self.urgent else lane, cost, enqueue, result)

    def _with_imported(self, enqueue: Enqueue, queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
        importer = self.worker.device.importer
        assert importer
        importer.acquire(queue, self._imported)
        try:
            enqueue(queue, slot, stages)
        finally:  # The step ends after the release, so the other process sees all that it wrote.
            events = stages[2] or stages[1] or stages[0]
            events.append(importer.release(queue, self._imported))
            events.append(queue.beacon())  # The release's own event has no valid times.


async def succeeded(steps: Sequence["asyncio.Future[None]"]) -> None:
    """Awaits steps of one kind. They leave the device in order, so beginning with the last saves waking for each.

    The last does not speak for the others: a failure is reported only after a probe, when later steps may have ended.
    """
    for step in reversed(steps):
        await step


@contextlib.asynccontextmanager
async def visiting(
    worker: Worker, flow: Flow, label: str, pins: Mapping[Hashable, int] | None = None, *, urgent: bool = False
) -> AsyncIterator[DeviceJob]:
    """A job that allocates nothing, for steps on memory that the caller holds. Without pins it waits for none."""
    ticket = Ticket(flow, need=0, keeps=0, quick=True, pins=pins)
    device_job = DeviceJob(worker, ticket, Account(label, 0.0), urgent=urgent)
    try:
        await device_job.admit()
        yield device_job
    finally:
        device_job.stop()
        try:
            await device_job.idle()
        finally:
            device_job.close()
