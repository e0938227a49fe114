"""A job on one device: its booking, its buffers, and the steps that fill, compute and read them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple, TypeVar

from clsched.device import Buffer, CommandQueue, ConfiguredOperator
from clsched.device.configured import LAUNCH_COST, WINDOW_LAUNCHES, Window
from clsched.device.queues import DriverError
from clsched.errors import Cancelled, Error, typed
from clsched.limits import MIB, footprint
from clsched.ops import TensorPack
from clsched.queue.admission import Booking, State
from clsched.queue.block import Block
from clsched.queue.cache import CachedBlock
from clsched.queue.policy import Lane
from clsched.queue.waiter import Cause, Waiter
from clsched.queue.worker import Account, Enqueue, Result, Stages, Worker
from clsched.tasks import for_each, wait_out
from clsched.view import View

T = TypeVar("T")

_PIECES_IN_FLIGHT = 4
_COPY_STEP_BYTES, _POPULATED_BYTES = 256 * MIB, 8 * MIB
_Group = list[tuple["Invocation", Window]]


class Invocation(NamedTuple):
    """An operator with the buffers of one run."""

    operator: ConfiguredOperator
    pack: TensorPack[Buffer]
    tables: Buffer | None = None


class DeviceJob:
    """Owns every buffer that it allocates, until it frees that or `keep` hands it to a Block.

    Its user calls `admit`, then any steps, then `stop`, `idle` and `close` in that order, whatever has happened.
    Steps give futures. If the job is stopped first, they raise its error, and the device may still be at work.
    """

    def __init__(self, worker: Worker, waiter: Waiter, booking: Booking, account: Account, *, urgent: bool) -> None:
        """An urgent job has all of its steps on the urgent queue."""
        self.worker, self.waiter, self.booking, self.account, self.urgent = worker, waiter, booking, account, urgent
        self.scans = False
        """Whether it reads more than the device can cache, and so should pass the cache by."""
        self.is_held_back: Callable[[], bool] = lambda: False
        """It asks whatever is to admit the job, which is its tenant's quota and then its device."""
        self._buffers: dict[Buffer, CachedBlock | None] = {}  # Its own, and those of the blocks that it pins.
        self._imported: tuple[Buffer, ...] = ()
        self._on_close: tuple[Callable[[], None], ...] = ()
        self._permits: asyncio.Semaphore | None = None
        self._submitted = False

    @property
    def memory(self) -> int:
        """What it has reserved by now, with results that no tensor has yet."""
        return self.booking.need + self.booking.kept if self.booking in self.worker.policy.memory.running else 0

    @property
    def waiting_for(self) -> Cause | None:
        if self.booking.state is State.WAITING:
            return "its turn" if self.is_held_back() else "memory"
        if self.booking.steps_in_flight:
            return None
        return "its turn" if self.account.unanswered else next(iter(self.waiter.causes), None)

    async def admit(self) -> None:
        """Returns when the booking's memory is reserved."""
        self._submitted, self.is_held_back = True, partial(self.worker.policy.memory.is_held_back, self.booking)
        self.worker.submit(self.booking, self.account)
        if self.booking.state is State.WAITING:
            self.account.changed = asyncio.get_running_loop().create_future()
            await self.account.changed
        if self.account.error:
            raise self.account.error

    def stop(self, error: Error | None = None) -> None:
        """Starts no more steps."""
        if self._submitted:
            self.worker.stop(self.booking, error or Cancelled("the job has ended"))

    async def idle(self) -> None:
        """Returns when the last step of a stopped job has left the device. A cancellation takes effect only then."""
        if self.booking.state is State.ENDING:
            self.account.changed = asyncio.get_running_loop().create_future()
            await wait_out(self.account.changed)

    def close(self) -> None:
        """Frees the buffers and the reservation of an idle job. It may be called again."""
        assert not self._submitted or self.booking.state is State.ENDED, "the device may still use the buffers"
        for buffer in list(self._buffers):
            try:
                self.free(buffer)
            except Exception as error:  # It is logged, and must not cost the other buffers.
                typed(error, job=self.account.label)
        for callback in self._on_close:
            callback()
        self._imported = self._on_close = ()
        if self._submitted:
            self._submitted = False
            self.worker.release(self.booking)

    async def finish(self, error: Error | None = None) -> None:
        """`stop`, `idle` and `close`, in that order."""
        self.stop(error)
        try:
            await self.idle()
        finally:
            self.close()

    def allocate(self, nbytes: int) -> Buffer:
        self._buffers[buffer := self.worker.pool.allocate(nbytes)] = None
        return buffer

    def pin(self, block: CachedBlock, offset: int = 0, nbytes: int | None = None) -> Buffer | None:
        """Some of a cached block's memory, which may have yet to be loaded. It is None if there is none to spare."""
        if (whole := self.worker.cache.pin(block, self.booking)) is None:
            return None
        self._buffers[buffer := whole.part(offset, block.nbytes if nbytes is None else nbytes)] = block
        return buffer

    def owns(self, buffer: Buffer) -> bool:
        return buffer in self._buffers and not self._buffers[buffer]

    def pins(self, buffer: Buffer) -> bool:
        return self._buffers.get(buffer) is not None

    def free(self, buffer: Buffer) -> None:
        """Gives back a buffer if it owns or pins that. No step that uses it may be in flight."""
        if buffer not in self._buffers:
            return
        if block := self._buffers.pop(buffer):
            self.worker.cache.unpin(block)
            self.worker.obey()
        else:
            buffer.release()

    def when_idle(self, callback: Callable[[], None]) -> None:
        """Gives something back once all steps have ended, even those that nobody awaits any more."""
        if self.booking.state is State.ENDED:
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
        del self._buffers[buffer]
        self.worker.policy.memory.keep(self.booking, footprint(buffer.nbytes))
        return Block(self.worker, buffer)

    def upload(
        self, buffer: Buffer, offset: int, data: memoryview, *, pinned: bool = False, lane: Lane = Lane.UPLOAD
    ) -> "asyncio.Future[None]":
        """Writes up to one chunk through a staging slot, or any amount of pinned memory that outlives the job."""

        def enqueue(queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
            if not pinned:
                slot[: len(data)] = data
            stages.uploads.append(queue.write(buffer, offset, data if pinned else slot[: len(data)]))
            self.worker.bytes_uploaded += len(data)

        return self.step(lane, LAUNCH_COST + len(data), enqueue)

    def upload_views(self, pinned: memoryview, parts: Sequence[tuple[View, Buffer, View]]) -> "asyncio.Future[None]":
        """Copies boxes of pinned memory that outlives the job to boxes of buffers. The views count in bytes."""

        def enqueue(queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
            for source, buffer, view in parts:
                stages.uploads.extend(queue.move_view(buffer, view, pinned, source, upload=True))
                self.worker.bytes_uploaded += view.size

        return self.step(Lane.UPLOAD, LAUNCH_COST + len(pinned), enqueue)

    def download(self, buffer: Buffer, into: Callable[[memoryview], T] | memoryview) -> "asyncio.Future[T]":
        """Reads into pinned memory that outlives the job, or else one chunk into a staging slot, for a function."""

        def enqueue(queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
            stages.downloads.append(queue.read(buffer, 0, (slot if callable(into) else into)[: buffer.nbytes]))
            self.worker.bytes_downloaded += buffer.nbytes

        result = (lambda slot: into(slot[: buffer.nbytes])) if callable(into) else None
        return self.step(Lane.DOWNLOAD, LAUNCH_COST + buffer.nbytes, enqueue, result)

    def download_view(self, buffer: Buffer, view: View, pinned: memoryview) -> "asyncio.Future[None]":
        """Gathers a box of the buffer in pinned memory that outlives the job. The view counts in bytes."""

        def enqueue(queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
            stages.downloads.extend(queue.move_view(buffer, view, pinned, View.contiguous(view.shape), upload=False))
            self.worker.bytes_downloaded += view.size

        return self.step(Lane.DOWNLOAD, LAUNCH_COST + view.size, enqueue)

    async def copy(self, source: Buffer | None, target: Buffer) -> None:
        """Fills the target from a buffer on the same device, or with zeros."""

        def piece(offset: int) -> "asyncio.Future[None]":
            part = target.part(offset, size := min(_COPY_STEP_BYTES, target.nbytes - offset))

            def enqueue(queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
                stages.kernels.append(queue.copy(source.part(offset, size), part) if source else queue.clear(part))

            return self.step(Lane.COMPUTE, LAUNCH_COST + size, enqueue)

        await self.in_pieces(range(0, target.nbytes, _COPY_STEP_BYTES), piece)

    async def populate(self, buffer: Buffer) -> None:
        """A transposition's first window touches every page of its result. The faults would hold up all other jobs."""
        worker = self.worker

        async def piece(offset: int) -> None:
            part = buffer.part(offset, min(_POPULATED_BYTES, buffer.nbytes - offset))
            await worker.paging.run(self.waiter, partial(worker.pool.populate, part), abandon=False)
            worker.pool.count_populated(part)

        if buffer.nbytes > worker.device.window_cost and worker.pool.is_fresh(buffer):
            await for_each(range(0, buffer.nbytes, _POPULATED_BYTES), piece, worker.device.compute_units)

    @contextlib.asynccontextmanager
    async def staging(self, unawaited: Sequence["asyncio.Future[None]"] = ()) -> AsyncIterator[memoryview]:
        """A piece of pinned memory for this job's steps and the caller's threads. Never wait on a peer with it.

        The block either awaits its steps, or adds them to `unawaited`. The piece then goes back when they have ended,
        and the caller must still see to it that their failure fails the job.
        """
        pool = self.worker.staging[self.booking.flow.priority]
        with self.waiter.waiting_for("its turn"):
            piece = await pool.acquire(self.booking.flow)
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
            stages.uploads.append(event)

        def end(queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
            stages.uploads.append(queue.unmap(maps.pop()[1]))
            self.worker.bytes_uploaded += buffer.nbytes

        def abandon() -> None:
            for queue, array in maps:
                with contextlib.suppress(DriverError):
                    queue.unmap(array)

        try:
            await self.step(Lane.UPLOAD, LAUNCH_COST, begin)
            yield memoryview(maps[0][1])
            await self.step(Lane.UPLOAD, LAUNCH_COST, end)
        except BaseException:
            self.when_idle(abandon)
            raise

    def disk_thread(self, *, to_flush: bool = False) -> contextlib.AbstractAsyncContextManager[Executor]:
        """A turn at reading or writing files. Take it before staging memory, never while holding some."""
        return (self.worker.flushing if to_flush else self.worker.disk).lent(self.waiter)

    async def in_pieces(self, pieces: Iterable[T], move: Callable[[T], Awaitable[None]]) -> None:
        """Awaits the move of every piece. Only a few run at once in a job, which bounds its host memory."""
        permits = self._permits = self._permits or asyncio.Semaphore(_PIECES_IN_FLIGHT)

        async def work(piece: T) -> None:
            async with permits:
                await move(piece)

        await for_each(pieces, work, _PIECES_IN_FLIGHT)

    def compute(self, calls: Iterable[Invocation]) -> "list[asyncio.Future[None]]":
        """Runs their kernels in order, after any earlier steps in that lane. Small windows share a step."""
        groups: list[_Group] = []
        cost = launches = 0
        for call in calls:
            for window in call.operator.windows:
                cost, launches = cost + window.cost, launches + len(window.dispatches)
                if not groups or cost > self.worker.device.window_cost or launches > WINDOW_LAUNCHES:
                    groups.append([])
                    cost, launches = window.cost, len(window.dispatches)
                groups[-1].append((call, window))

        def enqueue(group: _Group, queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
            for (operator, pack, tables), window in group:
                operator.enqueue(window, pack, queue, stages.kernels, tables)

        return [self.step(Lane.COMPUTE, sum(w.cost for _, w in group), partial(enqueue, group)) for group in groups]

    def step(self, lane: Lane, cost: int, enqueue: Enqueue, result: Result = None) -> asyncio.Future[Any]:
        """Offers commands that are enqueued together. The future gets what `result` makes of their staging slot."""
        if self.account.error:
            raise self.account.error
        if self._imported:
            enqueue = partial(self._with_imported, enqueue)
        return self.worker.run(self.booking, Lane.URGENT if self.urgent else lane, cost, enqueue, result)

    def _with_imported(self, enqueue: Enqueue, queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
        importer = self.worker.device.importer
        assert importer
        importer.acquire(queue, self._imported)
        try:
            enqueue(queue, slot, stages)
        finally:  # The step ends after the release, so the other process sees all that it wrote.
            events = stages.downloads or stages.kernels or stages.uploads
            events.append(importer.release(queue, self._imported))
            events.append(queue.beacon())  # The release's own event has no valid times.


async def succeeded(steps: Sequence["asyncio.Future[None]"]) -> None:
    """Awaits steps of one kind. They leave the device in order, so beginning with the last saves waking for each.

    The last does not speak for the others: a failure is reported only after a probe, when later steps may have ended.
    """
    for step in reversed(steps):
        await step


@contextlib.asynccontextmanager
async def visiting(worker: Worker, waiter: Waiter, label: str, *, urgent: bool = False) -> AsyncIterator[DeviceJob]:
    """A job that allocates nothing, and so waits for no memory. Its steps use memory that the caller holds."""
    booking = Booking(waiter.flow, need=0, keeps=0, quick=True)
    device_job = DeviceJob(worker, waiter, booking, Account(label, 0.0), urgent=urgent)
    try:
        await device_job.admit()
        yield device_job
    finally:
        await device_job.finish()
