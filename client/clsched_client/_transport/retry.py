"""Trying again: the one loop, and how long each kind of failure is worth waiting out."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from clsched.errors import Error, Unavailable

T = TypeVar("T")

_OUTAGE_SECONDS = 2.5  # A few of gRPC's attempts to reconnect fit in it.
_OUTAGES = ("UNREACHABLE", "DRAINING", "LEASE_EXPIRED", "DEVICE_LOST")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.2


def is_outage(error: BaseException) -> bool:
    """Whether another attempt, or another server, might do better."""
    return isinstance(error, Unavailable) and error.reason in _OUTAGES


def outage_patience(error: Error) -> float:
    return _OUTAGE_SECONDS if is_outage(error) else 0.0


async def retry(attempt: Callable[[], Awaitable[T]], patience: Callable[[Error], float] = outage_patience) -> T:
    """Repeats something that is safe to repeat. `patience` gives the seconds for which such errors may last."""
    allowed = since = pause = 0.0
    while True:
        try:
            return await attempt()
        except Error as error:
            if (seconds := patience(error)) != allowed:  # It is another kind of failure, so its time starts now.
                allowed, since = seconds, time.monotonic()
            if time.monotonic() - since >= allowed:
                raise
        await asyncio.sleep(pause)
        pause = min(2 * pause + _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
