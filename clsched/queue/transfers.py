"""Moving bytes between the host and a running job's buffers, one scheduled step at a time."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

from clsched.device import Buffer, CommandQueue
from clsched.device.configured import LAUNCH_COST
from clsched.device.frames import Loan
from clsched.errors import Cancelled
from clsched.limits import CHUNK_BYTES
from clsched.queue.admission import State
from clsched.queue.fairness import Flow
from clsched.queue.policy import Lane
from clsched.queue.worker import Block, Command, Stages, Tenancy, Worker
from clsched.tasks import together

T = TypeVar("T")

_PIECES_IN_FLIGHT = 4


class Port(Tenancy):
    """A tenancy whose steps can be awaited. They raise the job's error if it ends first."""

    def __init__(
        self, worker: Worker, label: str, flow: Flow, need: int, keeps: int, quick: bool, urgent: bool
    ) -> None:
        super().__init__(worker, label, flow, need, keeps, quick)
        self.urgent = urgent
        self._awaited: set[asyncio.Future[Any]] = set()
        self._permits: asyncio.Semaphore | None = None

    def upload(self, buffer: Buffer, offset: int, data: memoryview) -> "asyncio.Future[None]":
        """Writes up to one chunk, through a staging slot."""

        def enqueue(queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
            slot[: len(data)] = data
            stages[0].append(queue.write(buffer, offset, slot[: len(data)]))
            self.worker.bytes_uploaded += len(data)

        return self.step(Lane.UPLOAD, LAUNCH_COST + len(data), enqueue, nothing)

    def download(
        self, buffer: Buffer, offset: int, size: int, head: bytes = b"", tail: bytes = b""
    ) -> "asyncio.Future[bytes]":
        """Reads up to one chunk, and gives it between `head` and `tail`: in a frame, or else out of a staging slot."""
        loan: Loan | None = None  # the command holds this until the device has finished, even if the job ends first

        def enqueue(queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
            nonlocal loan
            loan = self.worker.device._frames.lend(head, size, tail)
            stages[2].append(queue.read(buffer, offset, loan.data if loan else slot[:size]))
            self.worker.bytes_downloaded += size

        def message(slot: memoryview) -> bytes:
            return loan.message if loan else b"".join([head, slot[:size], tail])

        return self.step(Lane.DOWNLOAD, LAUNCH_COST + size, enqueue, message)

    def direct(self, lane: Lane, buffer: Buffer, offset: int, pinned: memoryview) -> "asyncio.Future[None]":
        """Uploads from or downloads to pinned memory, which must outlive the job."""

        def enqueue(queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
            if lane is Lane.UPLOAD:
                stages[0].append(queue.write(buffer, offset, pinned))
                self.worker.bytes_uploaded += len(pinned)
            else:
                stages[2].append(queue.read(buffer, offset, pinned))
                self.worker.bytes_downloaded += len(pinned)

        return self.step(lane, LAUNCH_COST + len(pinned), enqueue, nothing)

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

    def step(
        self,
        lane: Lane,
        cost: int,
        enqueue: Callable[[CommandQueue, memoryview, Stages], None],
        result: Callable[[memoryview], T],
    ) -> "asyncio.Future[T]":
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        def finish(slot: memoryview) -> None:
            if not future.done():
                future.set_result(result(slot))
            self._awaited.discard(future)

        if self.state is not State.RUNNING:
            raise self.error or Cancelled("the job has ended")
        self._awaited.add(future)
        self.worker.offer(Command(self, Lane.URGENT if self.urgent else lane, cost, enqueue, finish))
        return future

    def retire(self) -> None:
        for future in self._awaited:
            if not future.done():
                future.set_exception(self.error or Cancelled("the job has ended"))
                future.exception()  # the job reports it; nobody need await this


def nothing(slot: memoryview) -> None:
    return None


class Feeder(Protocol):
    async def feed(self, port: Port, buffer: Buffer) -> None:
        """Writes all of an input's buffer."""


class Drainer(Protocol):
    async def drain(self, port: Port, buffer: Buffer) -> None:
        """Reads all of an output's buffer."""


async def feed(source: bytes | Block | Feeder, port: Port, buffer: Buffer) -> None:
    if isinstance(source, bytes):
        data = memoryview(source)
        await port.in_pieces(len(data), lambda offset, size: port.upload(buffer, offset, data[offset : offset + size]))
    elif isinstance(source, Block):
        await _Relay(source, port).copy_to(buffer)
    else:
        await source.feed(port, buffer)


async def fetch(port: Port, buffer: Buffer) -> bytes:
    """All of a small buffer."""
    offsets = range(0, buffer.nbytes, CHUNK_BYTES)
    return b"".join([await port.download(buffer, at, min(CHUNK_BYTES, buffer.nbytes - at)) for at in offsets])


class _Relay(Port):
    """Brings a tensor from another device through the host, since the two share no context."""

    def __init__(self, block: Block, target: Port) -> None:
        super().__init__(block.worker, target.label, target.flow, 0, 0, True, target.urgent)
        self._block, self._target = block, target
        self._begun: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._awaited.add(self._begun)

    async def copy_to(self, buffer: Buffer) -> None:
        async def move(offset: int, size: int) -> None:
            data = await self.download(self._block.buffer, offset, size)
            await self._target.upload(buffer, offset, memoryview(data))

        self._block.count(users=1)
        self.worker.submit(self)
        try:
            await self._begun
            await self._target.in_pieces(buffer.nbytes, move)
        finally:
            self.end()

    def begin(self) -> None:
        if not self._begun.done():
            self._begun.set_result(None)

    def retire(self) -> None:
        super().retire()
        self.worker.policy.release(self, 0)
        self._block.count(users=-1)
