"""What jobs borrow for a moment: pinned host memory, threads, and the right to change something."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Sequence
from typing import Generic, TypeVar

from clsched.fairness import FairQueue, Flow, Priority

T = TypeVar("T")


class Lender(Generic[T]):
    """When all items are lent, they are handed out in fair order. Owned by the event loop's thread."""

    def __init__(self, items: Sequence[T]) -> None:
        self.free = list(items)
        """The last to come back is the first to go, so a lone transfer touches few."""
        self._count = len(items)
        self._waiting: FairQueue[asyncio.Future[T]] | None = None  # Each tensor has a lender, and few need a queue.

    async def acquire(self, flow: Flow) -> T:
        if self.free:
            return self.free.pop()
        granted: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        if self._waiting is None:
            self._waiting = FairQueue(credit=self._count)
        self._waiting.push(flow, granted, cost=1)
        try:
            return await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self.release(granted.result())
            raise

    @contextlib.asynccontextmanager
    async def lent(self, flow: Flow) -> AsyncIterator[T]:
        item = await self.acquire(flow)
        try:
            yield item
        finally:
            self.release(item)

    def release(self, item: T) -> None:
        while self._waiting:
            if not (granted := self._waiting.pop()).cancelled():
                granted.set_result(item)
                return
        self.free.append(item)


def lenders(items: Sequence[T], urgent: int) -> dict[Priority, Lender[T]]:
    """So many of the items are for high priority alone, which then never waits for other work to give one back."""
    ordinary = Lender(items[urgent:])
    return {"high": Lender(items[:urgent]), "normal": ordinary, "low": ordinary}


class Shares:
    """Bounds what one tenant has of something that it may keep for long, and apart from that what its urgent work has.

    On a server with no tenants, the bound is each client's.
    """

    def __init__(self, ordinary: int, urgent: int) -> None:
        self._counts = {False: ordinary, True: urgent}
        self._lenders: weakref.WeakValueDictionary[tuple[bool, str], Lender[None]] = weakref.WeakValueDictionary()

    def of(self, flow: Flow) -> Lender[None]:
        """It lasts as long as somebody holds it."""
        key = (is_urgent := flow.priority == "high"), flow.tenant or flow.client
        if (lender := self._lenders.get(key)) is None:
            lender = self._lenders[key] = Lender([None] * self._counts[is_urgent])
        return lender
