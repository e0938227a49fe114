"""Giving up on a client that has stopped moving data, and on no other."""

import asyncio
from collections.abc import Callable
from typing import Any

from clsched.errors import DeadlineExceeded
from clsched.limits import KIB
from clsched.store.clients import Client

_PROGRESS_BYTES = 64 * KIB  # A trickle of less than this for each stall period is a stall.
_CHECKS_PER_STALL = 8
_MOST_CHECKS = 30 * _CHECKS_PER_STALL


class StallTimeout:
    """Like `asyncio.timeout`, with the client's `stall_seconds`, which start again whenever bytes have moved.

    Checks are counted rather than seconds, so that a pause of the server's own is not held against the client.

    On a slow link that several transfers share, one of them may get no whole chunk through for minutes. So a heartbeat
    starts the period again too, but only up to thirty periods without progress.
    """

    def __init__(
        self, client: Client, moved: Callable[[], int] = lambda: 0, server_is_busy: Callable[[], bool] = lambda: False
    ) -> None:
        self._client, self._moved, self._server_is_busy = client, moved, server_is_busy
        self._seconds = client.tenant.limits.stall_seconds
        self._mark, self._heartbeats = moved(), client.heartbeats
        self._without_progress = self._without_heartbeat = 0
        self._timeout = asyncio.timeout(None)

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        self._schedule()

    async def __aexit__(self, *exception: Any) -> None:
        self._timer.cancel()
        try:
            await self._timeout.__aexit__(*exception)
        except TimeoutError:
            message = f"the transfer made no progress, and passed the limit stall_seconds={self._seconds}"
            raise DeadlineExceeded(message, "STALLED") from None

    def _schedule(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._seconds / _CHECKS_PER_STALL, self._check)

    def _check(self) -> None:
        if self._moved() - self._mark >= _PROGRESS_BYTES:
            self._mark, self._without_progress, self._without_heartbeat = self._moved(), 0, 0
        elif not self._server_is_busy():
            self._without_progress += 1
            self._without_heartbeat = 0 if self._heartbeats != self._client.heartbeats else self._without_heartbeat + 1
        self._heartbeats = self._client.heartbeats
        if self._without_heartbeat == _CHECKS_PER_STALL or self._without_progress == _MOST_CHECKS:
            self._timeout.reschedule(0)
        else:
            self._schedule()
