"""Shares the event loop among the calls that start jobs. Small jobs are limited by the loop, and not by a device."""

import asyncio
import math
import time
from typing import Protocol

from clsched.fairness import Flow
from clsched.queue.threads import FairExecutor
from clsched.wire.pacer import Turnstile

_JOBS_PER_ROUND = 32
_ALONE, _CONTESTED = (_JOBS_PER_ROUND, 1), (8, 6)  # The jobs and the turns of a round.
_CONTESTED_SECONDS = 1.0
_URGENT_SECONDS = 10e-3  # A busy host needs more than half of this to answer a small job.
_THROTTLED_SECONDS, _THROTTLED_SHARE = 50e-3, 3


class Pausable(Protocol):
    def pause(self) -> None: ...
    def resume(self) -> None: ...


class Throttle:
    """Pauses threads whose calls last about as long as an urgent job does.

    The calls that are under way when one comes still delay it. So after one, fewer threads work for a while.
    """

    def __init__(self, threads: FairExecutor) -> None:
        self._threads = threads
        self._widening: asyncio.TimerHandle | None = None

    def pause(self) -> None:
        if self._widening:
            self._widening.cancel()
        self._threads.allow(0)

    def resume(self) -> None:
        threads = self._threads
        threads.allow(math.ceil(threads.count / _THROTTLED_SHARE))
        self._widening = asyncio.get_running_loop().call_later(_THROTTLED_SECONDS, threads.allow, threads.count)


class JobTurns:
    """An answer takes several turns of the loop, and waits in each for all that others have started.

    So fewer start at a time while several tenants or priorities are at work. A round then lasts as many turns as a call
    needs to read its next message, or the backlog would stand in gRPC's buffers, where nothing knows of weights.

    While urgent jobs are under way, other jobs and all that is `giving_way` pause, for up to `_URGENT_SECONDS` at a
    time. A pause is never lengthened, so nobody waits for ever.
    """

    def __init__(self, *giving_way: Pausable) -> None:
        self._urgent, self._ordinary = (Turnstile(_JOBS_PER_ROUND, credit=8 * _JOBS_PER_ROUND) for _ in range(2))
        self._giving_way = self._ordinary, *giving_way
        self._pause_end: asyncio.TimerHandle | None = None
        self._last: tuple[str, str] | None = None
        self._contested_until = 0.0

    async def take(self, flow: Flow, wanted: int) -> int:
        """Gives how many of that many jobs, or deletions, may be started now."""
        now = time.monotonic()
        if self._last not in (None, owner := (flow.priority, flow.tenant)):
            self._contested_until = now + _CONTESTED_SECONDS
        self._last = owner
        most, self._ordinary.turns = _CONTESTED if now < self._contested_until else _ALONE
        count, is_urgent = min(wanted, most), flow.priority == "high"
        await (self._urgent if is_urgent else self._ordinary).enter(flow, count * _JOBS_PER_ROUND // most)
        if is_urgent and not self._pause_end:
            self._pause_end = asyncio.get_running_loop().call_later(_URGENT_SECONDS, self._resume)
            for each in self._giving_way:
                each.pause()
        return count

    def answered(self, flow: Flow) -> None:
        """A call has answered all of its jobs, of which the last was in that flow."""
        if flow.priority == "high":
            self._resume()

    def _resume(self) -> None:
        if self._pause_end:
            self._pause_end.cancel()
            self._pause_end = None
            for each in self._giving_way:
                each.resume()
