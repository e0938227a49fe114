"""Keeps each turn of the event loop short, and bulk transfers out of the way of those with a higher priority."""

import asyncio
import time
from typing import NamedTuple

from clsched.fairness import FairQueue, Flow
from clsched.lending import Lender
from clsched.limits import CHUNK_BYTES, MIB

_PRIORITIES = ("high", "normal", "low")
_ACTIVE_SECONDS = 5e-3  # After a chunk, another of its priority is expected for this long.
_OUTRANKED_BYTES_PER_SECOND = 256 * MIB  # They slow down but never stop, so that they cannot stall.
_CREDIT_BYTES = 32 * MIB
_RETURN_SECONDS = 5e-4  # gRPC hands over a message that has already come within this time.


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
        self.ordinary = [self._levels[priority].turnstile for priority in _PRIORITIES[1:]]
        """What all chunks pass but the urgent ones."""

    def expect(self, priority: str) -> None:
        """A chunk of that priority is about to come."""
        self._levels[priority].active_until = time.monotonic() + _ACTIVE_SECONDS

    async def turn(self, flow: Flow, nbytes: int = CHUNK_BYTES) -> None:
        level = self._levels[priority := flow.priority]
        if self._outranked_until(priority) > time.monotonic():
            async with level.giving_way.lent(flow):
                while (seconds := min(self._outranked_until(priority), level.spaced_until) - time.monotonic()) > 0:
                    await asyncio.sleep(max(seconds, 1e-3))  # On uvloop, a shorter one would spin.
                level.spaced_until = time.monotonic() + nbytes / _OUTRANKED_BYTES_PER_SECOND
        self.expect(priority)
        await level.turnstile.enter(flow, max(nbytes, CHUNK_BYTES))

    def _outranked_until(self, priority: str) -> float:
        return max((level.active_until for level in self._above[priority]), default=0.0)


class _Level:
    def __init__(self) -> None:
        self.active_until = self.spaced_until = 0.0
        self.giving_way = Lender([None])
        self.turnstile = Turnstile(CHUNK_BYTES, credit=_CREDIT_BYTES)


class _Entry(NamedTuple):
    entered: "asyncio.Future[None]"
    flow: Flow
    cost: int


class Turnstile:
    """Lets work through in fair order, in each round until its cost has reached the allowance.

    A caller that has been let through needs a moment to come back with more, and others would pass it meanwhile.
    So where a round has several turns, it keeps its place for that moment, and nobody behind that gets through.
    """

    def __init__(self, allowance: int, credit: int) -> None:
        self.turns = 1
        """How many turns of the event loop a round lasts."""
        self._allowance = self._left = allowance
        self._waiting: FairQueue[_Entry] = FairQueue(credit)
        self._places: dict[Flow, asyncio.Future[None]] = {}
        self._kept_until = 0.0
        self._next: asyncio.Handle | None = None

    async def enter(self, flow: Flow, cost: int) -> None:
        if self._left > 0 and self.turns == 1 and not self._waiting:
            self._spend(cost)
        else:
            if place := self._places.pop(flow, None):
                place.cancel()
            self._waiting.push(flow, _Entry(entered := asyncio.get_running_loop().create_future(), flow, cost), cost)
            self._admit()
            await entered

    def pause(self) -> None:
        """Lets nothing more through until `resume`."""
        if self._next:
            self._next.cancel()
        self._left = 0

    def resume(self) -> None:
        self._begin_round()

    def _spend(self, cost: int) -> None:
        self._left -= cost
        self._next = self._next or asyncio.get_running_loop().call_soon(self._count_down, self.turns)

    def _count_down(self, turns: int) -> None:
        is_blocked = len(self._waiting) > len(self._places) > 0 and time.monotonic() < self._kept_until
        if turns > 1 or is_blocked:
            self._next = asyncio.get_running_loop().call_soon(self._count_down, turns - 1)
        else:
            self._begin_round()

    def _begin_round(self) -> None:
        self._left, self._next = self._allowance, None
        while self._places:
            self._places.popitem()[1].cancel()
        self._admit()

    def _admit(self) -> None:
        while self._waiting and self._left > 0:
            (entered, flow, cost), _ = self._waiting.peek()
            if entered is self._places.get(flow):
                return
            self._waiting.pop(charged=not entered.done())
            if not entered.done():
                entered.set_result(None)
                self._spend(cost)
                if self.turns > 1:
                    self._keep_place(flow)

    def _keep_place(self, flow: Flow) -> None:
        self._kept_until = time.monotonic() + _RETURN_SECONDS
        if flow not in self._places:
            place = self._places[flow] = asyncio.get_running_loop().create_future()
            self._waiting.push(flow, _Entry(place, flow, 0), 0)
