"""Keeps each turn of the event loop short, however many bulk transfers share it."""

import asyncio
from collections import deque


class Pacer:
    """Lets one chunk be handled in each turn of the loop. Await `turn` before each.

    Handling a chunk holds the loop for half a millisecond. An urgent job needs several turns, and with sixteen
    transfers in each it would wait tens of milliseconds.
    """

    def __init__(self) -> None:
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
