"""A job on one device: its ticket, its buffers, and the steps that fill, compute and read them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from clsched.device import Buffer, CommandQueue, ConfiguredOperator
from clsched.device.configured import LAUNCH_COST, Window
from clsched.device.memory import footprint
from clsched.errors import Cancelled, Error, typed
from clsched.limits import CHUNK_BYTES
from clsched.ops import TensorPack
from clsched.queue.admission import State, Ticket
from clsched.queue.block import Block
from clsched.queue.policy import Lane
from clsched.queue.worker import Account, Enqueue, Stages, Worker
from clsched.tasks import together, wait_out

T = TypeVar("T")

_PIECES_IN_FLIGHT = 4
_BUS_COST = 32  # The bus is about this many times slower than the device's memory.


class DeviceJob:
    """Owns every buffer that it allocates, until `close` frees it or `keep` hands it to a Block.

    Its user calls `admit`, then any steps, then `stop`, `idle` and `close` in that order, whatever has happened.
    Steps give futures. If the job is stopped first, they raise its error, and the device may still be at work.
    """

    __slots__ = (
        "_blocks",
        "_buffers",
        "_imported",
        "_permits",
        "_pieces",
        "_submitted",
        "_urgent",
        "account",
        "ticket",
        "worker",
    )

    def __init__(self, worker: Worker, ticket: Ticket, account: Account, *, urgent: bool) -> None:
        """An urgent job has all of its steps on the urgent queue."""
        self.worker, self.ticket, self.account, self._urgent = worker, ticket, account, urgent
        self._buffers: list[Buffer] = []
        self._blocks: dict[Buffer, Block] = {}  # The resident buffers that it reads or has kept. It owns none.
        self._imported: tuple[Buffer, ...] = ()
        self._pieces: tuple[memoryview, ...] = ()  # Staging memory that its abandoned steps may still use.
        self._permits: asyncio.Semaphore | None = None
        self._submitted = False

    def beside(self, worker: Worker) -> "DeviceJob":
        """A job of the same flow that needs no memory, for reading what is resident on another device."""
        ticket = Ticket(self.ticket.flow, need=0, keeps=0, quick=True)
        return DeviceJob(worker, ticket, Account(self.account.label, 0.0), urgent=self._urgent)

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
            self._blocks.clear()
            for piece in self._pieces:
                self.worker.staging[self.ticket.flow.priority].release(piece)
            self._imported = self._pieces = ()
            self.worker.release(self.ticket)

    def allocate(self, nbytes: int) -> Buffer:
        self._buffers.append(buffer := self.worker.pool.allocate(nbytes))
        return buffer

    def borrow(self, block: Block) -> Buffer:
        """A resident buffer to read. The caller holds the block until this job is idle."""
        self._blocks[block.buffer] = block
        return block.buffer

    def use(self, buffer: Buffer) -> Buffer:
        """Lets later steps use a buffer that is not the job's, which the caller holds until the job is idle."""
        if buffer.imported and all(buffer.raw is not known.raw for known in self._imported):
            self._imported += (buffer,)
        return buffer

    def keep(self, buffer: Buffer) -> Block:
        """Makes a finished buffer resident, if it is not yet. The caller gets one hold on the block."""
        if (block := self._blocks.get(buffer)) is None:
            self._buffers.remove(buffer)
            self.worker.policy.kept(self.ticket, footprint(buffer.nbytes))
            block = self._blocks[buffer] = Block(self.worker, buffer)
        block.hold()
        return block

    def upload(self, buffer: Buffer, offset: int, data: memoryview, *, pinned: bool = False) -> "asyncio.Future[None]":
        """Writes up to one chunk through a staging slot, or any amount of pinned memory that outlives the job."""

        def enqueue(queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
            if not pinned:
                slot[: len(data)] = data
            stages[0].append(queue.write(buffer, offset, data if pinned else slot[: len(data)]))
            self.worker.bytes_uploaded += len(data)

        return self._step(Lane.UPLOAD, LAUNCH_COST + len(data), enqueue)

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

    def copy(self, source: Buffer, target: Buffer) -> "asyncio.Future[None]":
        def enqueue(queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
            stages[1].append(queue.copy(source, target))

        return self._step(Lane.COMPUTE, LAUNCH_COST + source.nbytes, enqueue)

    @contextlib.asynccontextmanager
    async def staging(self) -> AsyncIterator[memoryview]:
        """A piece of pinned memory for this job's steps and the caller's threads. Never wait on a peer with it."""
        pool = self.worker.staging[self.ticket.flow.priority]
        piece = await pool.acquire(self.ticket.flow)
        try:
            yield piece
        except BaseException:
            if self.ticket.state is not State.ENDED:  # A step that nobody awaits any more may yet use it.
                self._pieces += (piece,)
            else:
                pool.release(piece)
            raise
        pool.release(piece)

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

    async def compute(self, operator: ConfiguredOperator, pack: TensorPack[Buffer], source_shift: int) -> None:
        """Runs the kernels, with a step for each window."""

        def enqueue(window: Window, queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
            operator.enqueue(window, pack, queue, stages[1], source_shift)

        if steps := [self._step(Lane.COMPUTE, window.cost, partial(enqueue, window)) for window in operator.windows]:
            await steps[-1]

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
        return self.worker.run(self.ticket, Lane.URGENT if self._urgent else lane, cost, enqueue, result)

    def _with_imported(self, enqueue: Enqueue, queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
        importer = self.worker.device.importer
        assert importer
        importer.acquire(queue, self._imported)
        try:
            enqueue(queue, slot, stages)
        finally:  # The step ends with the release, so the other process sees all that it wrote.
            (stages[2] or stages[1] or stages[0]).append(importer.release(queue, self._imported))
