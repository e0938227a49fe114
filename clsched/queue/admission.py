"""Which jobs may have their memory now. Pure, and part of the policy."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum

from clsched.queue.fairness import Flow

# A flow's further jobs hold no memory until one of these has ended. Four slow ones are enough to overlap the stages.
_RUNNING_PER_FLOW = {True: 64, False: 4}
_HEADROOM_SHARE = 16  # of the memory, which slow jobs leave to quick ones unless they run alone


class State(Enum):
    WAITING = "waiting"
    RUNNING = "running"
    ENDING = "ending"
    """It starts no more steps, but those in flight cannot be stopped."""
    ENDED = "ended"


@dataclass(eq=False, slots=True)
class Ticket:
    """All that the policy knows about a job."""

    flow: Flow
    need: int
    """The memory that it reserves."""
    keeps: int
    """The part of that which stays resident if it succeeds."""
    quick: bool
    """Whether it ends within moments of starting, whatever its client does."""
    state: State = field(default=State.WAITING, init=False)
    age: int = field(default=0, init=False)
    steps_in_flight: int = field(default=0, init=False)

    @property
    def line(self) -> tuple[Flow, bool, bool]:
        """One that needs no memory never stands behind one that does: a running job on another device may await it."""
        return self.flow, self.quick, self.need > 0


@dataclass(slots=True)
class _Line:
    waiting: dict[Ticket, None] = field(default_factory=dict)
    running: int = 0


class Admission:
    """Always resident + reserved <= capacity.

    Only the first job of each flow's line competes for memory, oldest first. A younger one may pass the oldest only if
    that leaves it waiting for nothing but its seniors, so no job starves.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.resident = 0
        self.doomed = 0
        """Resident memory that is deleted, and goes when the jobs that use it have ended."""
        self.reserved = 0
        self.running: set[Ticket] = set()
        self._to_keep = self._slow = self._clock = 0
        self._lines: dict[tuple[Flow, bool, bool], _Line] = defaultdict(_Line)
        self._competing: dict[Ticket, None] = {}  # oldest first

    @property
    def room(self) -> int:
        """The memory that resident tensors leave. A job that needs more is refused."""
        return self.capacity - self.resident + self.doomed

    @property
    def outlook(self) -> int:
        """The room that will be left if all jobs, waiting or running, succeed, and nothing is deleted meanwhile."""
        return self.room - self._to_keep

    def add(self, ticket: Ticket) -> None:
        line = self._lines[ticket.line]
        line.waiting[ticket] = None
        self._to_keep += ticket.keeps
        self._advance(ticket, line)

    def remove(self, ticket: Ticket) -> None:
        """Forgets a ticket, waiting or running."""
        line = self._lines[ticket.line]
        self._to_keep -= ticket.keeps
        if ticket in self.running:
            self.running.remove(ticket)
            self._count(ticket, line, -1)
        else:
            del line.waiting[ticket]
            self._competing.pop(ticket, None)
        self._advance(ticket, line)

    def decisions(self) -> Iterator[tuple[Ticket, bool]]:
        """Each ticket that can now be admitted (True), or never could be (False). Those are forgotten."""
        while self._competing and (decision := self._next()):
            ticket, admitted = decision
            if admitted:
                line = self._lines[ticket.line]
                del line.waiting[ticket], self._competing[ticket]
                self.running.add(ticket)
                self._count(ticket, line, 1)
                self._advance(ticket, line)
            else:
                self.remove(ticket)
            yield decision

    def _next(self) -> tuple[Ticket, bool] | None:
        free, room = self.capacity - self.resident - self.reserved, self.room
        headroom = self.capacity // _HEADROOM_SHARE if self._slow else 0
        oldest, juniors, spare = None, 0, 0
        for ticket in self._competing:
            if ticket.need > room:
                return ticket, False
            fits = ticket.need <= free - (0 if ticket.quick else headroom) or not ticket.need
            if oldest is None:
                if fits:
                    return ticket, True
                oldest = ticket
                passed = [other.need for other in self.running if other.age > ticket.age]
                juniors, spare = len(passed), room - ticket.need - sum(passed) - self.capacity // _HEADROOM_SHARE
            elif fits and (ticket.need <= max(spare, 0) or (ticket.quick and juniors < len(self.running))):
                return ticket, True
        if self.running or oldest is None:
            return None
        # What is in the way is doomed memory that waiting jobs use. Only running one of them can free it.
        return next(((ticket, True) for ticket in self._competing if ticket.need <= free), (oldest, False))

    def _count(self, ticket: Ticket, line: _Line, sign: int) -> None:
        line.running += sign
        self.reserved += sign * ticket.need
        self._slow += sign * (not ticket.quick)

    def _advance(self, member: Ticket, line: _Line) -> None:
        if not line.waiting:
            if not line.running:
                del self._lines[member.line]
        elif (
            line.running < _RUNNING_PER_FLOW[member.quick]
            and (first := next(iter(line.waiting))) not in self._competing
        ):
            self._clock = first.age = self._clock + 1
            self._competing[first] = None
