"""The decisions for one device, as a state machine with no clock, thread or driver: facts go in, orders come out.

A ticket is submitted, and admitted or refused. While it runs, it offers steps, which start when their lane has room.
Its end, for whatever cause (success, failure, cancellation, a deadline, a lost device), is one fact: `end`. Every
ticket gets exactly one last order, REFUSE or RETIRE, and never while one of its steps is in flight.
"""

from collections import deque
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Any

from clsched.queue.admission import Admission, State, Ticket
from clsched.queue.fairness import FairQueue

_CREDIT_BUDGETS = 8  # what a flow that was briefly away may catch up on, in multiples of its lane's budget


class Lane(IntEnum):
    """A device's command queues."""

    UPLOAD = 0
    COMPUTE = 1
    DOWNLOAD = 2
    URGENT = 3


class Order(Enum):
    ADMIT = "the ticket has its memory"
    REFUSE = "the ticket's memory will never be free"
    START = "enqueue the step"
    RETIRE = "the ticket has ended, and the device no longer uses its memory; `release` it"


@dataclass(eq=False, slots=True)
class Step:
    """Commands that are enqueued together, and cannot be stopped after that."""

    ticket: Ticket
    lane: Lane
    cost: int


@dataclass(slots=True)
class _Queue:
    budget: int
    backlog: FairQueue[Step]
    steps: int = 0
    cost: int = 0


class Policy:
    def __init__(self, capacity: int, budgets: dict[Lane, int], max_steps: int) -> None:
        """A lane starts a step while it has fewer than `max_steps`, and less than its budget of cost, in flight."""
        self.orders: deque[tuple[Order, Any]] = deque()
        """To be taken and carried out by the caller."""
        self.memory = Admission(capacity)
        self._max_steps = max_steps
        self._queues = [_Queue(budgets[lane], FairQueue(_CREDIT_BUDGETS * budgets[lane])) for lane in Lane]

    def submit(self, ticket: Ticket) -> None:
        if ticket.need > self.memory.room:
            self._refuse(ticket)
        else:
            self.memory.add(ticket)
            self._admit()

    def offer(self, step: Step) -> None:
        queue = self._queues[step.lane]
        # A lane with room has no backlog, so there is nobody to be fair to.
        if queue.steps < self._max_steps and queue.cost < queue.budget:
            self._start(step, queue)
        else:
            queue.backlog.push(step.ticket.flow, step, step.cost)

    def step_ended(self, step: Step) -> None:
        queue, ticket = self._queues[step.lane], step.ticket
        queue.steps -= 1
        queue.cost -= step.cost
        ticket.steps_in_flight -= 1
        if ticket.state is State.ENDING and not ticket.steps_in_flight:
            self._retire(ticket)
        while queue.backlog and queue.steps < self._max_steps and queue.cost < queue.budget:
            self._start(queue.backlog.pop(_wanted)[0], queue)

    def end(self, ticket: Ticket) -> None:
        if ticket.state in (State.WAITING, State.RUNNING):
            ticket.state = State.ENDING
            if ticket not in self.memory.running:
                self.memory.remove(ticket)
                self._admit()
            if not ticket.steps_in_flight:
                self._retire(ticket)

    def release(self, ticket: Ticket, kept: int) -> None:
        """A retired ticket's memory has been freed, apart from `kept` bytes that are now resident."""
        if ticket in self.memory.running:
            self.memory.remove(ticket)
            self.memory.resident += kept
            self._admit()

    def doomed(self, nbytes: int) -> None:
        """That much resident memory has been deleted, but jobs still use it."""
        self.memory.doomed += nbytes

    def freed(self, nbytes: int) -> None:
        """That much doomed memory is free."""
        self.memory.doomed -= nbytes
        self.memory.resident -= nbytes
        self._admit()

    def _admit(self) -> None:
        for ticket, admitted in self.memory.decisions():
            if admitted:
                ticket.state = State.RUNNING
                self.orders.append((Order.ADMIT, ticket))
            else:
                self._refuse(ticket)

    def _start(self, step: Step, queue: _Queue) -> None:
        if _wanted(step):
            queue.steps += 1
            queue.cost += step.cost
            step.ticket.steps_in_flight += 1
            self.orders.append((Order.START, step))

    def _refuse(self, ticket: Ticket) -> None:
        ticket.state = State.ENDED
        self.orders.append((Order.REFUSE, ticket))

    def _retire(self, ticket: Ticket) -> None:
        ticket.state = State.ENDED
        self.orders.append((Order.RETIRE, ticket))


def _wanted(step: Step) -> bool:
    return step.ticket.state is State.RUNNING
