"""Keeps each turn of the event loop short, and bulk transfers out of the way of those with a higher priority."""

import asyncio
import time
from collections import deque

from clsched.limits import CHUNK_BYTES, MIB

_PRIORITIES = ("high", "normal", "low")
_ACTIVE_SECONDS = 5e-3  # After a chunk, another of its priority is expected for this long.
_OUTRANKED_BYTES_PER_SECOND = 256 * MIB  # They slow down but never stop, so that they cannot stall.


class Pacer:
    """Await `turn` before each chunk, on every route.

    Handling a chunk can hold the loop for half a millisecond. An urgent job needs several turns of the loop, and with
    sixteen transfers in each it would wait tens of milliseconds. So each priority handles one chunk in each turn.

    Transfers also share cores, memory and the network, where nothing knows of priority. So while chunks of one priority
    flow, those of the lower ones are spaced out.
    """

    def __init__(self) -> None:
        self._levels = {priority: _Level() for priority in _PRIORITIES}
        self._above = {name: [self._levels[each] for each in _PRIORITIES[:n]] for n, name in enumerate(_PRIORITIES)}

    def expect(self, priority: str) -> None:
        """A chunk of that priority is about to come."""
        self._levels[priority].active_until = time.monotonic() + _ACTIVE_SECONDS

    async def turn(self, priority: str = "normal", nbytes: int = CHUNK_BYTES) -> None:
        level = self._levels[priority]
        if self._outranked_until(priority) > time.monotonic():
            async with level.giving_way:
                while (seconds := min(self._outranked_until(priority), level.spaced_until) - time.monotonic()) > 0:
                    await asyncio.sleep(max(seconds, 1e-3))  # On uvloop, a shorter one would spin.
                level.spaced_until = time.monotonic() + nbytes / _OUTRANKED_BYTES_PER_SECOND
        self.expect(priority)
        await level.turn()

    def _outranked_until(self, priority: str) -> float:
        return max((level.active_until for level in self._above[priority]), default=0.0)


class _Level:
    def __init__(self) -> None:
        self.active_until = self.spaced_until = 0.0
        self.giving_way = asyncio.Lock()
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._taken = False

    async def turn(self) -> None:
        loop = asyncio.get_running_loop()
        if self._taken:
            self._waiting.append(future := loop.create_future())
            await future
        else:
            self._taken = True
            loop.call_soon(self._admit_next)

    def _admit_next(self) -> None:
        while self._waiting:
            if not (future := self._waiting.popleft()).done():
                future.set_result(None)
                asyncio.get_running_loop().call_soon(self._admit_next)
                return
        self._taken = False
