"""One device under the scheduler: carries out the policy's orders, and reports the facts back.

The worker knows bookings and commands, and nothing of the jobs that they belong to. It answers only through futures.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from clsched.device import CommandQueue, Device, selftest
from clsched.device.queues import STAGING_SLOTS, DriverError, Event, failure, span_ns
from clsched.errors import Error, ResourceExhausted, Unavailable, typed
from clsched.lending import lenders
from clsched.limits import MIB, format_size
from clsched.queue.admission import Booking, State
from clsched.queue.cache import Cache
from clsched.queue.policy import Lane, Order, Policy, Step
from clsched.queue.threads import DiskThreads, FairThreads
from clsched.queue.trace import Trace

log = logging.getLogger(__name__)


class Stages(NamedTuple):
    """The events of a step's commands."""

    uploads: list[Event]
    kernels: list[Event]
    downloads: list[Event]


Enqueue = Callable[[CommandQueue, memoryview, Stages], None]
"""Enqueues a step's work, with a staging slot to use, and appends each event to its stage."""

Result = Callable[[memoryview], Any] | None

_KERNEL_STAGE = 1
_PASSING_LANES = Lane.URGENT, Lane.OVERTAKING
_STUCK_SECONDS = 5  # A job that uses deleted memory may be in planning, or on another device, and may yet end.
_LONGEST_REST_SECONDS = 600e-6
_TRANSFER_BUDGET = 32 * MIB
_URGENT_PIECES = 8
_MEASURABLE_COST = 16 * MIB  # A shorter kernel says more about launching than about the device's speed.


@dataclass(eq=False, slots=True)
class Account:
    """The worker's record of one booking, from `submit` to `release`."""

    label: str
    estimate_seconds: float
    jobs: int = 1
    changed: "asyncio.Future[None] | None" = None
    """If someone waits for the booking to be admitted or to retire, this is done when its state has moved on."""
    unanswered: "set[asyncio.Future[Any]]" = field(default_factory=set)
    """The futures of its commands that have not ended."""
    error: Error | None = None
    first_command: float = 0.0
    """On the clock of `time.monotonic`."""
    stage_ns: list[int] = field(default_factory=lambda: [0, 0, 0])
    cost_done: int = 0


@dataclass(eq=False, slots=True)
class _Command(Step):
    """A step with its work. It owns one staging slot from `enqueue` until `result` has returned."""

    enqueue: Enqueue
    result: Result
    future: "asyncio.Future[Any]"


class Worker:
    """Owned by the event loop's thread."""

    def __init__(self, number: int, device: Device, trace: Trace | None, on_lost: Callable[["Worker"], None]) -> None:
        self.number, self.device, self.pool = number, device, device.pool
        # A GPU's queue must outlast a busy turn of the event loop. A CPU's windows are far longer than that.
        windows = device.window_cost * (2 if device.kind == "cpu" else 3)
        budgets = dict.fromkeys(Lane, _TRANSFER_BUDGET) | {Lane.COMPUTE: windows, Lane.OVERTAKING: windows}
        self.policy = Policy(self.pool.capacity, budgets, STAGING_SLOTS)
        self.longest_rest = 0.0 if device.kind == "cpu" else _LONGEST_REST_SECONDS
        """A CPU's long windows leave the event loop enough turns as it is."""
        self.cache = Cache(self.pool, self.policy)
        self.staging = lenders(device.pieces, _URGENT_PIECES)
        self.disk, self.flushing = DiskThreads(), DiskThreads()
        self.paging = FairThreads("pages", "memory", count := max(device.compute_units // 2, 1), share=count)
        self.lost = False
        self.accounts: dict[Booking, Account] = {}
        self.backlog_seconds = 0.0
        self.bytes_per_second = device.compute_units * (3e9 if device.kind == "cpu" else 1e10)
        """How fast its kernels write: a guess, until some have been measured."""
        self.jobs = self.bytes_uploaded = self.bytes_downloaded = self.kernel_ns = 0
        self.tenant_ns: Counter[str] = Counter()
        """The time that each tenant's commands have taken."""
        self._trace, self._on_lost = trace, on_lost
        self._loop = asyncio.get_running_loop()
        self._stuck_timer: asyncio.TimerHandle | None = None
        self._probe: asyncio.Future[bool] | None = None

    @property
    def queued(self) -> int:
        """The jobs that wait or run."""
        return sum(account.jobs for account in self.accounts.values())

    def submit(self, booking: Booking, account: Account) -> None:
        """Pair with `stop`, and with `release` once the booking has ended."""
        self.accounts[booking] = account
        self.backlog_seconds += account.estimate_seconds
        self.policy.submit(booking)
        if self.lost:
            self.stop(booking, self.loss())
        self.obey()

    def run(self, booking: Booking, lane: Lane, cost: int, enqueue: Enqueue, result: Result) -> asyncio.Future[Any]:
        """Schedules a step of a running booking. The future gets what `result` makes of the slot, or its error.

        Cancelling the future does not stop the step.
        """
        future = self._loop.create_future()
        self.accounts[booking].unanswered.add(future)
        self.policy.offer(_Command(booking, lane, cost, enqueue, result, future))
        self.obey()
        return future

    def stop(self, booking: Booking, error: Error) -> None:
        """Starts no more of the booking's steps, and fails those that are unanswered. Only the first call counts."""
        if booking.state in (State.WAITING, State.RUNNING):
            account = self.accounts[booking]
            account.error = error
            while account.unanswered:
                if not (future := account.unanswered.pop()).done():
                    future.set_exception(error)
                    future.exception()  # The job reports the error, so nobody has to await this future.
            self.policy.end(booking)
            self.obey()

    def release(self, booking: Booking) -> None:
        """Forgets an ended booking, whose buffers are free."""
        account = self.accounts.pop(booking)
        self.backlog_seconds = self.backlog_seconds - account.estimate_seconds if self.accounts else 0.0
        self.jobs += account.jobs
        self.policy.release(booking)
        self.obey()

    def obey(self) -> None:
        """Call this after telling `policy` a fact."""
        while self.policy.orders:
            order, subject = self.policy.orders.popleft()
            if order is Order.START:
                self._start(subject)
                continue
            if order is Order.REST:
                self._rest(time.perf_counter() + min(subject / self.bytes_per_second, self.longest_rest))
                continue
            account = self.accounts[subject]
            if order is Order.REFUSE:
                account.error = self.shortage(subject.need)
            if account.changed and not account.changed.done():
                account.changed.set_result(None)
        if self.policy.memory.deleted and not self._stuck_timer and (booking := self.policy.memory.stuck):
            self._stuck_timer = self._loop.call_later(_STUCK_SECONDS, self._give_up, booking)

    async def discard_staging(self) -> None:
        """On a CPU, staging memory gets its pages as it is first used, so each new peak of load would add to them."""
        pools = [lender.free for lender in set(self.staging.values())] + [queue.slots for queue in self.device.queues]
        for free in pools:
            for idle in free:  # The list may change meanwhile, but whatever it gives is free at that moment.
                self.pool.discard(idle)
                await asyncio.sleep(0)

    def close(self) -> None:
        self.disk.close()
        self.flushing.close()
        self.paging.shutdown()

    def loss(self) -> Unavailable:
        return Unavailable(f"device {self.number} ({self.device.name}) is lost", "DEVICE_LOST")

    def shortage(self, need: int) -> ResourceExhausted:
        memory = self.policy.memory
        holders, left = "resident", memory.room
        if need <= left:
            holders, left = "resident and deleted", left - memory.deleted
        needs = f"the job needs {format_size(need)} of memory, and {holders} tensors leave {format_size(left)}"
        return ResourceExhausted(f"{needs} of the device's {format_size(self.pool.capacity)}", "OUT_OF_MEMORY")

    def _give_up(self, booking: Booking) -> None:
        self._stuck_timer = None
        if booking is self.policy.memory.stuck:
            self.policy.waited_in_vain(booking)
        self.obey()

    def _rest(self, until: float) -> None:
        if time.perf_counter() < until:
            self._loop.call_soon(self._rest, until)  # The loop's timers count whole milliseconds.
        else:
            self.policy.rested()
            self.obey()

    def _start(self, command: _Command) -> None:
        queue, account = self.device.queues[command.lane], self.accounts[command.booking]
        account.first_command = account.first_command or time.monotonic()
        slot, refusal = queue.slots.pop(), None
        stages = Stages([], [], [])
        try:
            command.enqueue(queue, slot, stages)
            if command.lane in _PASSING_LANES and stages.kernels and not stages.downloads:
                stages.kernels.append(queue.beacon())
        except Exception as error:  # What was enqueued before the error must still be waited out.
            refusal = _reported(error, account)

        def completed(error: Error | None) -> None:
            if cause := refusal or error:
                self._diagnose(cause, lambda error: self._complete(command, slot, stages, error))
            else:
                self._complete(command, slot, stages, None)

        # A long step behind others keeps the device busy, so there is no hurry to see those end.
        poll = command.cost < _MEASURABLE_COST or self.policy.lanes[command.lane].steps == 1
        queue.watch(stages.uploads + stages.kernels + stages.downloads, completed, poll=poll)

    def _complete(self, command: _Command, slot: memoryview, stages: Stages, error: Error | None) -> None:
        booking, account, future = command.booking, self.accounts[command.booking], command.future
        if error is None and booking.state is State.RUNNING:
            try:
                self._measure(command, account, stages)
                if not future.done():
                    future.set_result(command.result and command.result(slot))
                account.unanswered.remove(future)
            except Exception as cause:
                error = _reported(cause, account)
        if error:
            self.stop(booking, error)
        self.device.queues[command.lane].slots.append(slot)
        self.policy.step_ended(command)
        self.obey()

    def _measure(self, command: _Command, account: Account, stages: Stages) -> None:
        account.cost_done += command.cost
        for stage, events in enumerate(stages):
            if events and (span := span_ns(events, (stages.downloads or events)[-1])):
                start, end = span
                account.stage_ns[stage] += end - start
                self.tenant_ns[command.booking.flow.tenant] += end - start
                if stage == _KERNEL_STAGE:
                    self.kernel_ns += end - start
                    if command.cost >= _MEASURABLE_COST and end > start:
                        self.bytes_per_second += (1e9 * command.cost / (end - start) - self.bytes_per_second) / 16
                if self._trace:
                    self._trace.add(self.number, command.lane, stage, account.label, command.booking.flow, start, end)

    def _diagnose(self, error: Error, then: Callable[[Error], None]) -> None:
        """After a failure, a context may be fine or ruined. Finds out which, and passes on the error to report."""

        def probed(probe: "asyncio.Future[bool]") -> None:
            # A probe that could not run, as for want of a thread, says nothing against the device.
            if not probe.cancelled() and not probe.exception() and not probe.result() and not self.lost:
                log.error("device lost", extra={"device": self.number, "cause": str(error)})
                self.lost = True
                for booking in reversed(self.accounts):
                    self.stop(booking, self.loss())
                self._on_lost(self)
            then(self.loss() if self.lost else error)

        if isinstance(error, ResourceExhausted):
            self.pool.trim(0)
        if self._probe is None or (self._probe.done() and not self.lost):
            self._probe = asyncio.ensure_future(asyncio.to_thread(selftest.responds, self.device))
        self._probe.add_done_callback(probed)


def _reported(error: Exception, account: Account) -> Error:
    """Whatever goes wrong in a job's own code costs only that job."""
    return failure(error.code, error.routine) if isinstance(error, DriverError) else typed(error, job=account.label)
