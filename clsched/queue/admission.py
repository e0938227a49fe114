"""Which jobs may have their memory now. Pure, and part of the policy.

A job reserves all of its memory before it starts, so a running job never waits for memory and cannot deadlock.

The waiting jobs stand in order of priority. Within one, tenants take turns by the memory that they ask for over their
weights, and a tenant's jobs stand by age. The first job that does not fit is *blocked*. One behind it may still start
if it fits, as long as that cannot keep the blocked one waiting for ever:

- it is *harmless*: it fits beside the blocked job, so that job waits only for those that ran before it; or
- the blocked job *waits anyway*, for running jobs that rank below the newcomer. Slow jobs rank by priority, and quick
  ones above them all. Nothing ranks below the lowest jobs, so those drain, then the next rank does, and so on.

For example, resident tensors leave 160 MiB. A stalled upload of low priority holds 60 of them, and a job of normal
priority that needs 120 is blocked. Then four more arrive:

| Job | Starts? | Why |
|---|---|---|
| Low, 20 MiB | Yes | It is harmless: 20 + 120 fit in 160, with the headroom of 10 |
| Low, 30 MiB | No | 20 + 30 + 120 do not fit, and nothing ranks below it |
| Normal, 30 MiB | Yes | The blocked job waits anyway, for the 80 MiB that low jobs hold |
| High, 15 MiB | Yes | It stands first, and fits in the 50 MiB that are free |

Priority alone could starve a large job of low priority. So once higher priorities have overtaken it `_MAX_OVERTAKES`
times, the first job of a priority stands before all until it has started.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from itertools import chain
from operator import itemgetter

from clsched.fairness import Flow, Priority, virtual_time

# A flow's further jobs hold no memory until one of these has ended. Four slow ones are enough to overlap the stages.
_QUICK_JOBS_PER_FLOW, _SLOW_JOBS_PER_FLOW = 64, 4
# A flow with a greater share may run up to 16 times as many, but never once all jobs hold a quarter of the room.
_MOST_ADVANTAGE, _ADVANTAGE_SHARE = 16, 4
_HEADROOM_SHARE = 16
_MAX_OVERTAKES = 32

_RANKS: dict[Priority, int] = {"high": 2, "normal": 1, "low": 0}
_QUICK_RANK = 3


class State(Enum):
    WAITING = "waiting"
    RUNNING = "running"
    ENDING = "ending"
    """It starts no more steps, but those in flight cannot be stopped."""
    ENDED = "ended"


@dataclass(eq=False, slots=True)
class Booking:
    """All that the policy knows about a job. Only the policy changes it."""

    flow: Flow
    need: int
    """The memory that it reserves."""
    keeps: int
    """The part of that which stays resident if it succeeds."""
    quick: bool
    """Whether it ends within moments of starting, whatever its client does."""
    kept: int = field(default=0, init=False)
    """What has become resident. It is no longer part of those two."""
    state: State = field(default=State.WAITING, init=False)
    age: int = field(default=0, init=False)
    """When it began to compete for memory. Older bookings have lower numbers."""
    steps_in_flight: int = field(default=0, init=False)
    overtaking: bool = field(default=False, init=False)
    """Whether its kernels in flight are on the overtaking queue."""
    backlog_key: tuple[Flow, bool, bool] = field(init=False)

    def __post_init__(self) -> None:
        # Jobs that need no memory wait in a backlog of their own. A job that runs on another device may be waiting
        # for one of them, so putting it behind a job that waits for memory could deadlock.
        self.backlog_key = self.flow, self.quick, self.need > 0

    @property
    def rank(self) -> int:
        return _QUICK_RANK if self.quick else _RANKS[self.flow.priority]


@dataclass(slots=True)
class _Backlog:
    """One flow's jobs of one kind, in order of arrival. Only the first that waits competes for memory."""

    waiting: dict[Booking, None] = field(default_factory=dict)
    running: int = 0


class _Line:
    """The bookings of one priority that compete for memory. Each gets its place as it joins, so none is starved."""

    def __init__(self) -> None:
        self.starts: dict[Booking, int] = {}
        """On a virtual clock, the earliest first."""
        self.overtakes = 0
        """How often higher priorities have passed the first."""
        self._now = 0
        self._finishes: dict[str, int] = {}  # Of each tenant's last booking.

    def join(self, booking: Booking) -> None:
        _, tenant, _, weight = booking.flow
        last = next(reversed(self.starts.values()), 0)
        start = self.starts[booking] = max(self._now, self._finishes.get(tenant, 0))
        self._finishes[tenant] = start + virtual_time(booking.need, weight)
        if start < last:
            self.starts = dict(sorted(self.starts.items(), key=itemgetter(1)))

    def leave(self, booking: Booking) -> None:
        if booking is next(iter(self.starts), None):
            self.overtakes, self._now = 0, self.starts[booking]
        self.starts.pop(booking, None)
        if not self.starts:  # With nobody waiting, nobody is owed anything.
            self._finishes.clear()


class Admission:
    """Always resident + reserved <= capacity."""

    def __init__(self, capacity: int, devices: int = 1, ample: int = 0) -> None:
        """A flow may run more jobs at once if the memory is that of several devices.

        Jobs that together hold `ample` memory have work enough for a backlog at the device.
        """
        self.capacity, self._devices, self._ample = capacity, devices, ample
        self.resident = 0
        self.deleted = 0
        """The part of `resident` that jobs use and no tensor owns, being deleted or yet to be committed."""
        self.reserved = 0
        self.running: set[Booking] = set()
        self.pinned = 0
        """The part of `reserved` that is cached blocks, which running jobs use for a moment."""
        self._to_keep = self._slow_running = self._clock = 0
        self._backlogs: dict[tuple[Flow, bool, bool], _Backlog] = defaultdict(_Backlog)
        self._backlogged: dict[tuple[Priority, bool], Counter[tuple[str, int]]] = defaultdict(Counter)
        """By priority and quickness, how many backlogs with waiting jobs each tenant has, by its name and weight."""
        self._lines = {priority: _Line() for priority in _RANKS}
        self._competing = 0

    @property
    def room(self) -> int:
        """The memory that resident tensors leave. A job that needs more is refused."""
        return self.capacity - self.resident + self.deleted

    @property
    def free(self) -> int:
        return self.capacity - self.resident - self.reserved

    @property
    def projected_room(self) -> int:
        """The room that will be left if all jobs, waiting or running, succeed, and nothing is deleted meanwhile."""
        return self.room - self._to_keep

    @property
    def stuck(self) -> Booking | None:
        """The first booking that waits although nothing runs, for deleted memory that jobs still use."""
        return None if self.running or not self._backlogs else next(iter(self._in_order()), None)

    def is_held_back(self, booking: Booking) -> bool:
        """Whether a waiting booking's flow has as many jobs running as it may, so that memory would not help."""
        first = next(iter(self._backlogs[booking.backlog_key].waiting), None)
        return first not in self._lines[booking.flow.priority].starts

    def add(self, booking: Booking) -> bool:
        """Gives True if the booking is admitted at once, as most are: none waits, and it leaves the headroom free."""
        backlog = self._backlogs[booking.backlog_key]
        self._to_keep += booking.keeps
        is_first = not self._competing and self._may_run_more(booking, backlog)
        if is_first and booking.need + self.room // _HEADROOM_SHARE <= self.free:
            self._clock = booking.age = self._clock + 1
            self.running.add(booking)
            self._count(booking, backlog, 1)
            return True
        if not backlog.waiting:
            self._count_backlog(booking, 1)
        backlog.waiting[booking] = None
        self._advance(booking, backlog)
        return False

    def remove(self, booking: Booking) -> None:
        """Forgets a booking, waiting or running."""
        backlog = self._backlogs[booking.backlog_key]
        self._to_keep -= booking.keeps
        if booking in self.running:
            self.running.remove(booking)
            self._count(booking, backlog, -1)
        else:
            self._stop_waiting(booking, backlog)
        self._advance(booking, backlog)

    def keep(self, booking: Booking, nbytes: int) -> None:
        """Turns that much of a running booking's reservation into resident memory."""
        booking.need -= nbytes
        booking.keeps -= nbytes
        booking.kept += nbytes
        self.reserved -= nbytes
        self._to_keep -= nbytes
        self.resident += nbytes

    def pin(self, nbytes: int) -> bool:
        """Reserves that much more for cached blocks, unless they would be in a booking's way. A job can do without."""
        waiting = next(iter(self._in_order()), None)
        if waiting and self._with_headroom(waiting) <= self.free + self.pinned:
            return False
        if nbytes and nbytes + self.room // _HEADROOM_SHARE > self.free:
            return False
        self.pinned += nbytes
        self.reserved += nbytes
        return True

    def unpin(self, nbytes: int) -> None:
        self.pinned -= nbytes
        self.reserved -= nbytes

    def decide(self) -> tuple[Booking, bool] | None:
        """A booking that is admitted now (True), or that never could be and is forgotten (False), if there is one."""
        if not self._competing or not (decision := self._next()):
            return None
        booking, admitted = decision
        if admitted:
            self._admit(booking)
        else:
            self.remove(booking)
        return decision

    def _next(self) -> tuple[Booking, bool] | None:
        room, free = self.room, self.free
        blocked: _Blocked | None = None
        for booking in self._in_order():
            if booking.need > room:
                return booking, False
            if not booking.need:
                return booking, True
            if self._with_headroom(booking) <= free and (blocked is None or blocked.lets_pass(booking)):
                return booking, True
            blocked = blocked or _Blocked(booking, self.running, room)
        if self.running:
            return None
        # Nothing runs, so what is in the way is deleted memory that waiting jobs use. Only running one can free it.
        return next(((booking, True) for booking in self._in_order() if booking.need <= free), None)

    def _with_headroom(self, booking: Booking) -> int:
        """Slow jobs may stall, so together they leave some of the room to quick and to urgent ones."""
        return booking.need + self.room // _HEADROOM_SHARE * (self._slow_running > 0 and booking.rank < _RANKS["high"])

    def _in_order(self) -> Iterable[Booking]:
        lines = self._lines.values()
        overdue = [next(iter(line.starts)) for line in lines if line.overtakes >= _MAX_OVERTAKES]
        return chain(sorted(overdue, key=lambda booking: booking.age), *(line.starts for line in lines))

    def _admit(self, booking: Booking) -> None:
        backlog = self._backlogs[booking.backlog_key]
        self._stop_waiting(booking, backlog)
        self.running.add(booking)
        self._count(booking, backlog, 1)
        self._advance(booking, backlog)
        for priority, line in self._lines.items():
            if line.starts and _RANKS[priority] < _RANKS[booking.flow.priority]:
                line.overtakes += 1

    def _stop_waiting(self, booking: Booking, backlog: _Backlog) -> None:
        del backlog.waiting[booking]
        if not backlog.waiting:
            self._count_backlog(booking, -1)
        self._competing -= booking in (line := self._lines[booking.flow.priority]).starts
        line.leave(booking)

    def _count(self, booking: Booking, backlog: _Backlog, sign: int) -> None:
        backlog.running += sign
        self.reserved += sign * booking.need
        self._slow_running += sign * (not booking.quick)

    def _advance(self, member: Booking, backlog: _Backlog) -> None:
        """Lets the backlog's first waiting booking compete, if its flow may run one more."""
        if not backlog.waiting:
            if not backlog.running:
                del self._backlogs[member.backlog_key]
        elif self._may_run_more(member, backlog):
            first, line = next(iter(backlog.waiting)), self._lines[member.flow.priority]
            if first not in line.starts:
                self._clock = first.age = self._clock + 1
                self._competing += 1
                line.join(first)

    def _may_run_more(self, member: Booking, backlog: _Backlog) -> bool:
        usual = self._devices * (_QUICK_JOBS_PER_FLOW if member.quick else _SLOW_JOBS_PER_FLOW)
        if backlog.running < usual or not backlog.waiting:
            return backlog.running < usual
        held = self.reserved + next(iter(backlog.waiting)).need
        is_little = held <= min(self._ample, self.room // _ADVANTAGE_SHARE)
        return is_little and backlog.running < round(usual * self._advantage(member))

    def _advantage(self, member: Booking) -> float:
        """A flow's share over the least among those that have such jobs waiting.

        Short jobs spend their time on the host, and no lane gets a backlog that its fair order could divide. Each flow
        then gets through jobs in proportion to how many it runs at once.
        """
        flow, backlogs = member.flow, self._backlogged[member.flow.priority, member.quick]
        least = min(weight / count for (_, weight), count in backlogs.items())
        return min(flow.weight / backlogs[flow.tenant, flow.weight] / least, _MOST_ADVANTAGE)

    def _count_backlog(self, member: Booking, sign: int) -> None:
        flow, backlogs = member.flow, self._backlogged[member.flow.priority, member.quick]
        backlogs[key := (flow.tenant, flow.weight)] += sign
        if not backlogs[key]:
            del backlogs[key]


class _Blocked:
    """The first booking in the order that does not fit, and which others may pass it."""

    def __init__(self, booking: Booking, running: set[Booking], room: int) -> None:
        self.booking, self._running = booking, running
        self._slack = room - booking.need - room // _HEADROOM_SHARE
        """What other jobs may hold while it starts."""

    @cached_property
    def _held_by_younger(self) -> int:
        return sum(other.need for other in self._running if other.age > self.booking.age)

    @cached_property
    def _held_by_rank(self) -> list[int]:
        held = [0] * (_QUICK_RANK + 1)
        for other in self._running:
            held[other.rank] += other.need
        return held

    def lets_pass(self, newcomer: Booking) -> bool:
        if self._held_by_younger + newcomer.need <= self._slack:
            return True
        # A slow job of a lower priority could stall, and outlast those that the blocked job waits for now.
        if newcomer.rank < _RANKS[self.booking.flow.priority]:
            return False
        return sum(self._held_by_rank[: newcomer.rank]) > max(self._slack, 0)
