"""A bound on the memory of some jobs' plans, or of a job's tiles."""

import asyncio
from collections import deque


class Budget:
    """Callers get their bytes in order of arrival. One that needs over the limit gets them when nothing is held."""

    def __init__(self, limit: int) -> None:
        self.limit, self.held_bytes = limit, 0
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def reserve(self, nbytes: int) -> None:
        """Pair with `release`, unless it raises."""
        if not self._waiting and self._fits(nbytes):
            self.held_bytes += nbytes
            return
        self._waiting.append(entry := (nbytes, asyncio.get_running_loop().create_future()))
        try:
            await entry[1]
        except asyncio.CancelledError:
            self.release(0 if entry[1].cancelled() else nbytes)
            raise

    def release(self, nbytes: int) -> None:
        self.held_bytes -= nbytes
        while self._waiting and ((first := self._waiting[0])[1].cancelled() or self._fits(first[0])):
            if not self._waiting.popleft()[1].cancelled():
                self.held_bytes += first[0]
                first[1].set_result(None)

    def _fits(self, nbytes: int) -> bool:
        return not self.held_bytes or self.held_bytes + nbytes <= self.limit
