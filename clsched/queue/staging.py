"""Pinned host memory that jobs borrow, for a thread to fill from a socket or a file, or to send on."""

import asyncio
from collections.abc import Sequence

from clsched.queue.fairness import FairQueue, Flow


class StagingPool:
    """When all pieces are lent, they are handed out in fair order. Owned by the event loop's thread."""

    def __init__(self, pieces: Sequence[memoryview]) -> None:
        self.free = list(pieces)
        """The last to come back is the first to go, so a lone transfer touches few."""
        self._waiting: FairQueue[asyncio.Future[memoryview]] = FairQueue(credit=len(pieces))

    async def acquire(self, flow: Flow) -> memoryview:
        if self.free:
            return self.free.pop()
        granted: asyncio.Future[memoryview] = asyncio.get_running_loop().create_future()
        self._waiting.push(flow, granted, cost=1)
        try:
            return await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self.release(granted.result())
            raise

    def release(self, piece: memoryview) -> None:
        while self._waiting:
            if not (granted := self._waiting.pop()).cancelled():
                granted.set_result(piece)
                return
        self.free.append(piece)
