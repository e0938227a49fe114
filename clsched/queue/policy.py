"""The decisions for one device, as a state machine with no clock, thread or driver: facts go in, orders come out.

A booking is submitted, and admitted or refused. While it runs, it offers steps, which start when their lane has room.
Its end, for whatever cause (success, failure, cancellation, a deadline, a lost device), is one fact: `end`. Every
booking gets exactly one last order, REFUSE or RETIRE, and never while one of its steps is in flight.
"""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Any

from clsched.fairness import FairQueue, Flow
from clsched.queue.admission import Admission, Booking, State

_CREDIT_BUDGETS = 8  # What a flow that was away may catch up on, in multiples of its lane's budget.
_YIELDING_STEPS = 12  # The others start fewer windows than this while a client takes an answer and asks again.
_REST_RATIO = 2  # The others rest for so many times the cost of the kernels that they have yielded to.
_AMPLE_BUDGETS = 4  # Jobs that hold so many times the compute lane's budget give that lane a backlog.


class Lane(IntEnum):
    """A device's command queues."""

    UPLOAD = 0
    COMPUTE = 1
    DOWNLOAD = 2
    URGENT = 3
    OVERTAKING = 4
    """Steps are not offered to it. The policy moves some there from COMPUTE."""


class Order(Enum):
    ADMIT = "the booking has its memory"
    REFUSE = "the booking's memory will never be free"
    START = "enqueue the step"
    REST = "call `rested` after the time that kernels of this cost take, or sooner"
    RETIRE = "the booking has ended, and the device no longer uses its memory; `release` it"


@dataclass(eq=False, slots=True)
class Step:
    """Commands that are enqueued together, and cannot be stopped after that."""

    booking: Booking
    lane: Lane
    cost: int
    owed: bool = field(default=False, init=False)
    """Whether its flow was owed service when it started."""


@dataclass(slots=True)
class LaneState:
    budget: int
    backlog: FairQueue[Step]
    steps: int = 0
    """Those in flight. Likewise `cost`."""
    cost: int = 0


class Policy:
    def __init__(self, capacity: int, budgets: dict[Lane, int], max_steps: int) -> None:
        """A lane starts a step while it has fewer than `max_steps`, and less than its budget of cost, in flight."""
        self.orders: deque[tuple[Order, Any]] = deque()
        """To be taken and carried out by the caller."""
        self.memory = Admission(capacity, ample=_AMPLE_BUDGETS * budgets[Lane.COMPUTE])
        self.lanes = [LaneState(budgets[lane], FairQueue(_CREDIT_BUDGETS * budgets[lane])) for lane in Lane]
        self._max_steps = max_steps
        self._compute, self._overtaking = self.lanes[Lane.COMPUTE], self.lanes[Lane.OVERTAKING]
        self._behind: Flow | None = None  # The last flow that was owed service, until it catches up or stays away.
        self._yielding = 0  # The steps that others may start before it counts as away.
        self._owed_cost = 0  # Of the owed steps that have started since a yielding step last ended.
        self._rests = 0  # Those under way.

    def submit(self, booking: Booking) -> None:
        if booking.need > self.memory.room:
            self._refuse(booking)
        elif self.memory.add(booking):
            self._run(booking)
        else:
            self._admit()

    def offer(self, step: Step) -> None:
        lane = self.lanes[step.lane]
        # With no backlog, there is nobody to be fair to.
        if not lane.backlog and self._try_start(step, owed=False):
            return
        if lane.backlog.push(step.booking.flow, step, step.cost):
            self._start_backlog(lane.backlog)

    def step_ended(self, step: Step) -> None:
        lane, booking = self.lanes[step.lane], step.booking
        lane.steps -= 1
        lane.cost -= step.cost
        booking.steps_in_flight -= 1
        if booking.state is State.ENDING and not booking.steps_in_flight:
            self._retire(booking)
        if lane is self._compute or lane is self._overtaking:
            self._consider_rest(step)
            lane = self._compute
        self._start_backlog(lane.backlog)

    def rested(self) -> None:
        self._rests -= 1
        self._start_backlog(self._compute.backlog)

    def end(self, booking: Booking) -> None:
        if booking.state in (State.WAITING, State.RUNNING):
            booking.state = State.ENDING
            if booking not in self.memory.running:
                self.memory.remove(booking)
                self._admit()
            if not booking.steps_in_flight:
                self._retire(booking)

    def release(self, booking: Booking) -> None:
        """What a retired booking still reserved has been freed."""
        if booking in self.memory.running:
            self.memory.remove(booking)
            self._admit()

    def waited_in_vain(self, booking: Booking) -> None:
        """The booking has been stuck for long enough to conclude that the jobs in its way are waiting for it."""
        self.memory.remove(booking)
        self._refuse(booking)
        self._admit()

    def unpinned(self, nbytes: int) -> None:
        """No job uses that much of the cached blocks any more."""
        self.memory.unpin(nbytes)
        self._admit()

    def freed(self, nbytes: int) -> None:
        """That much deleted memory is free."""
        self.memory.deleted -= nbytes
        self.memory.resident -= nbytes
        self._admit()

    def _admit(self) -> None:
        while decision := self.memory.decide():
            booking, admitted = decision
            if admitted:
                self._run(booking)
            else:
                self._refuse(booking)

    def _start_backlog(self, backlog: FairQueue[Step]) -> None:
        while backlog:
            step, owed = backlog.peek()
            if not self._try_start(step, owed=owed):
                return
            backlog.pop(charged=_wanted(step))

    def _try_start(self, step: Step, *, owed: bool) -> bool:
        """Gives False if the step must wait. One whose job has ended is dropped."""
        if not _wanted(step):
            return True
        if step.lane is Lane.COMPUTE:
            if (chosen := self._compute_lane(step.booking, owed=owed)) is None:
                return False
            step.lane, step.owed, step.booking.overtaking = chosen, owed, chosen is Lane.OVERTAKING
            self._note_start(step)
        elif not self._has_room(self.lanes[step.lane]):
            return False
        lane = self.lanes[step.lane]
        lane.steps += 1
        lane.cost += step.cost
        step.booking.steps_in_flight += 1
        self.orders.append((Order.START, step))
        return True

    def _compute_lane(self, booking: Booking, *, owed: bool) -> Lane | None:
        """Where a job's next kernels may start now, if anywhere.

        Fair order decides only what starts next, and a full compute queue holds over a millisecond of others' work.
        A client that waits for each answer would lose that time again with every job. So a flow that is owed service
        runs beside that work, on a second queue. It counts against the compute queue's budget, so the others yield.
        Until it has caught up, those of no higher priority start a step only on an idle device, and not during a rest.
        """
        compute, overtaking = self._compute, self._overtaking
        if not owed and self._yields(booking.flow) and (compute.steps or overtaking.steps or self._rests):
            return None
        fits = self._has_room(compute) and compute.cost + overtaking.cost < compute.budget
        # A job's kernels depend on each other, and only one queue keeps them in order.
        overtakes = booking.overtaking if booking.steps_in_flight else owed and compute.steps > 0
        if overtakes:
            return Lane.OVERTAKING if (owed or fits) and self._has_room(overtaking) else None
        return Lane.COMPUTE if fits else None

    def _yields(self, flow: Flow) -> bool:
        return self._behind is not None and self._behind != flow and not flow.outranks(self._behind)

    def _note_start(self, step: Step) -> None:
        self._yielding -= 1
        if step.owed:
            self._behind, self._yielding = step.booking.flow, _YIELDING_STEPS
            self._owed_cost += step.cost
        elif self._yielding <= 0 or step.booking.flow == self._behind:
            self._behind, self._owed_cost = None, 0

    def _consider_rest(self, ended: Step) -> None:
        """Short jobs spend most of their time on the event loop, and a backlog's windows and jobs compete for that.

        A rest leaves the loop to them. Only the end of a yielding step begins one, so rests cannot starve the backlog.
        """
        if not ended.owed and self._yields(ended.booking.flow):
            cost, self._owed_cost = self._owed_cost, 0
            # Flows that have filled the lane meanwhile are limited by the device, and would gain nothing.
            if 0 < cost < self._compute.budget and self._compute.backlog:
                self.orders.append((Order.REST, _REST_RATIO * cost))
                self._rests += 1

    def _has_room(self, lane: LaneState) -> bool:
        return lane.steps < self._max_steps and lane.cost < lane.budget

    def _run(self, booking: Booking) -> None:
        booking.state = State.RUNNING
        self.orders.append((Order.ADMIT, booking))

    def _refuse(self, booking: Booking) -> None:
        booking.state = State.ENDED
        self.orders.append((Order.REFUSE, booking))

    def _retire(self, booking: Booking) -> None:
        booking.state = State.ENDED
        self.orders.append((Order.RETIRE, booking))


def _wanted(step: Step) -> bool:
    return step.booking.state is State.RUNNING
