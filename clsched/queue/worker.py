"""One device under the scheduler: carries out the policy's orders, and reports the facts back."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from clsched.device import Buffer, CommandQueue, Device, selftest
from clsched.device.memory import footprint
from clsched.device.queues import STAGING_SLOTS, DriverError, Event, failure, span_ns
from clsched.errors import Error, Internal, ResourceExhausted, Unavailable
from clsched.limits import MIB, format_size
from clsched.queue.admission import State, Ticket
from clsched.queue.fairness import Flow
from clsched.queue.policy import Lane, Order, Policy, Step
from clsched.queue.trace import Trace

log = logging.getLogger(__name__)

Stages = tuple[list[Event], list[Event], list[Event]]
"""The events of a command's uploads, kernels and downloads."""

_TRANSFER_BUDGET = 32 * MIB
_MEASURABLE_COST = 16 * MIB  # a shorter kernel says more about launching than about the device's speed


class Command(Step):
    """A step with its work. It owns one staging slot from `enqueue` to `finish`."""

    __slots__ = ("enqueue", "finish", "slot", "stages")
    ticket: "Tenancy"

    def __init__(
        self,
        ticket: "Tenancy",
        lane: Lane,
        cost: int,
        enqueue: Callable[[CommandQueue, memoryview, Stages], None],
        finish: Callable[[memoryview], None],
    ) -> None:
        self.ticket, self.lane, self.cost, self.enqueue, self.finish = ticket, lane, cost, enqueue, finish
        self.stages: Stages = ([], [], [])
        self.slot: memoryview


class Tenancy(Ticket, ABC):
    """A job's stay on one device."""

    def __init__(self, worker: "Worker", label: str, flow: Flow, need: int, keeps: int, quick: bool) -> None:
        super().__init__(flow, need, keeps, quick)
        self.worker, self.label = worker, label
        self.error: Error | None = None
        self.estimate = 0.0
        """The seconds of device time that it is expected to take."""
        self.first_command = 0.0
        self.nanoseconds = [0, 0, 0]

    def end(self, error: Error | None = None) -> None:
        """Starts nothing more. `retire` follows when the device has finished. Only the first call counts."""
        if self.state in (State.WAITING, State.RUNNING):
            self.error = error
            self.worker.policy.end(self)
            self.worker.obey()

    @abstractmethod
    def begin(self) -> None:
        """The memory is reserved."""

    @abstractmethod
    def retire(self) -> None:
        """Called once, last. Frees the buffers, and tells the policy."""


class Worker:
    """Owned by the event loop's thread. After telling `policy` a fact, call `obey`."""

    def __init__(self, number: int, device: Device, trace: Trace | None, on_lost: Callable[[], None]) -> None:
        self.number, self.device, self.pool = number, device, device._pool
        # A GPU's queue must outlast a busy turn of the event loop. A CPU's windows are far longer than that.
        windows = device._window_cost * (2 if device.kind == "cpu" else 4)
        budgets = dict.fromkeys(Lane, _TRANSFER_BUDGET) | {Lane.COMPUTE: windows}
        self.policy = Policy(self.pool.capacity, budgets, STAGING_SLOTS)
        self.lost = False
        self.tenancies: set[Tenancy] = set()
        self.backlog_seconds = 0.0
        self.bytes_per_second = device._units * (3e9 if device.kind == "cpu" else 1e10)
        """How fast its kernels write: a guess, until some have been measured."""
        self.jobs = self.bytes_uploaded = self.bytes_downloaded = self.kernel_ns = 0
        self._trace, self._on_lost = trace, on_lost
        self._obeying = False
        self._probe: asyncio.Future[bool] | None = None

    def submit(self, tenancy: Tenancy) -> None:
        self.tenancies.add(tenancy)
        self.backlog_seconds += tenancy.estimate
        self.policy.submit(tenancy)
        if self.lost:
            tenancy.end(self.loss())
        self.obey()

    def offer(self, command: Command) -> None:
        self.policy.offer(command)
        self.obey()

    def obey(self) -> None:
        if self._obeying:  # carrying out an order makes new facts; their orders wait their turn
            return
        self._obeying = True
        try:
            while self.policy.orders:
                order, subject = self.policy.orders.popleft()
                if order is Order.START:
                    self._start(subject)
                elif order is not Order.ADMIT:
                    self._retire(subject, refused=order is Order.REFUSE)
                elif subject.state is State.RUNNING and (error := self._attempt(subject, subject.begin)):
                    self._diagnose(error, subject.end)
        finally:
            self._obeying = False

    def loss(self) -> Unavailable:
        return Unavailable(f"device {self.number} ({self.device.name}) is lost", "DEVICE_LOST")

    def shortage(self, need: int) -> ResourceExhausted:
        room, total = format_size(self.policy.memory.room), format_size(self.pool.capacity)
        message = (
            f"the job needs {format_size(need)} of memory, and resident tensors leave {room} of the device's {total}"
        )
        return ResourceExhausted(message, "OUT_OF_MEMORY")

    def _retire(self, tenancy: Tenancy, *, refused: bool) -> None:
        if refused:
            tenancy.error = self.shortage(tenancy.need)
        self.tenancies.remove(tenancy)
        self.backlog_seconds = self.backlog_seconds - tenancy.estimate if self.tenancies else 0.0
        tenancy.retire()

    def _start(self, command: Command) -> None:
        queue, tenancy = self.device._queues[command.lane], command.ticket
        tenancy.first_command = tenancy.first_command or time.monotonic()
        command.slot = queue.slots.pop()
        refusal = self._attempt(tenancy, command.enqueue, queue, command.slot, command.stages)

        def completed(error: Error | None) -> None:
            if cause := refusal or error:
                self._diagnose(cause, lambda error: self._complete(command, error))
            else:
                self._complete(command, None)

        uploads, kernels, downloads = command.stages
        queue.watch(uploads + kernels + downloads, completed)

    def _complete(self, command: Command, error: Error | None) -> None:
        tenancy = command.ticket
        if error is None and tenancy.state is State.RUNNING:
            error = self._attempt(tenancy, self._finish, command)
        if error:
            tenancy.end(error)
        self.device._queues[command.lane].slots.append(command.slot)
        self.policy.step_ended(command)
        self.obey()

    def _finish(self, command: Command) -> None:
        for stage, events in enumerate(command.stages):
            if events and (span := span_ns(events)):
                start, end = span
                command.ticket.nanoseconds[stage] += end - start
                if stage == Lane.COMPUTE:
                    self.kernel_ns += end - start
                    if command.cost >= _MEASURABLE_COST and end > start:
                        self.bytes_per_second += (1e9 * command.cost / (end - start) - self.bytes_per_second) / 16
                if self._trace:
                    self._trace.add(self.number, command.lane, stage, command.ticket, start, end)
        command.finish(command.slot)

    def _attempt(self, tenancy: Tenancy, action: Callable[..., None], *args: Any) -> Error | None:
        """Whatever goes wrong in a job's own code costs only that job."""
        try:
            action(*args)
        except Error as error:
            return error
        except DriverError as error:
            return failure(error.code, error.routine)
        except Exception:
            log.exception("job failed unexpectedly", extra={"job": tenancy.label})
            return Internal("the server failed while it ran the job")
        return None

    def _diagnose(self, error: Error, then: Callable[[Error], None]) -> None:
        """After a failure, a context may be fine or ruined. Finds out which, and passes on the error to report."""

        def probed(probe: "asyncio.Future[bool]") -> None:
            if not probe.result() and not self.lost:
                log.error("device lost", extra={"device": self.number, "cause": str(error)})
                self.lost = True
                for tenancy in list(self.tenancies):
                    tenancy.end(self.loss())
                self._on_lost()
            then(self.loss() if self.lost else error)

        if isinstance(error, ResourceExhausted):
            self.pool.trim(0)
        if self._probe is None or (self._probe.done() and not self.lost):
            self._probe = asyncio.ensure_future(asyncio.to_thread(selftest.responds, self.device))
        self._probe.add_done_callback(probed)


class Block:
    """Resident memory. It is freed when no tensor owns it and no job uses it."""

    __slots__ = ("_doomed", "_owners", "_users", "buffer", "worker")

    def __init__(self, worker: Worker, buffer: Buffer) -> None:
        """The job that made it is its first user."""
        self.worker, self.buffer = worker, buffer
        self._owners, self._users, self._doomed = 0, 1, False

    def count(self, *, owners: int = 0, users: int = 0) -> None:
        self._owners += owners
        self._users += users
        if self._owners and not self._doomed:
            return
        size, policy = footprint(self.buffer.nbytes), self.worker.policy
        policy.doomed(size * ((not self._owners) - self._doomed))
        self._doomed = not self._owners
        if self._doomed and not self._users:
            self.buffer.release()
            policy.freed(size)
            self.worker.obey()
