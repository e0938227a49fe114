"""Keeps each turn of the event loop short, however many bulk transfers share it."""

import asyncio
from collections import deque

_URGENT_PAUSE_SECONDS = 0.002


class Turnstile:
    """Lets one caller through for each turn of the loop, and next to none while an urgent job is under way.

    Handling a chunk holds the loop for half a millisecond. An urgent job needs several turns, and with sixteen
    transfers in each it would wait tens of milliseconds.
    """

    def __init__(self) -> None:
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._urgent = 0
        self._next: asyncio.Handle | None = None

    async def turn(self) -> None:
        if self._next is None and not self._urgent:
            self._schedule()
            return
        self._waiting.append(future := asyncio.get_running_loop().create_future())
        if self._next is None:
            self._schedule()
        await future

    def count(self, *, urgent: int) -> None:
        self._urgent += urgent
        if not self._urgent and isinstance(self._next, asyncio.TimerHandle):
            self._next.cancel()
            self._schedule()

    def _schedule(self) -> None:
        loop = asyncio.get_running_loop()
        self._next = loop.call_later(_URGENT_PAUSE_SECONDS, self._open) if self._urgent else loop.call_soon(self._open)

    def _open(self) -> None:
        self._next = None
        while self._waiting:
            if not (future := self._waiting.popleft()).done():
                future.set_result(None)
                self._schedule()
                return
