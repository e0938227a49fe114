"""Small jobs that arrive together are one batch: one reservation, and one step that uploads, computes and downloads.

A job is a *row* of its batch, with its own plan, parameters and outcome. If anything goes wrong that may be the fault
of another row, or that tiles could get round, the row is handed back to run alone.
"""

import asyncio
from collections.abc import Callable

from clsched.device import Buffer, CommandQueue
from clsched.device.configured import LAUNCH_COST, WINDOW_LAUNCHES
from clsched.engine.endpoint import JobSpec
from clsched.engine.plans import Run
from clsched.engine.quota import Quotas
from clsched.errors import Cancelled, Error, typed
from clsched.fairness import Flow
from clsched.limits import CHUNK_BYTES, MIB, footprint
from clsched.queue.admission import Booking
from clsched.queue.device_job import DeviceJob
from clsched.queue.placement import expected_seconds
from clsched.queue.policy import Lane
from clsched.queue.worker import Account, Stages, Worker

SHORT_BYTES = 32 * MIB
"""A job that moves more takes the ordinary queues even at high priority, or it would block the urgent one."""

_OnEnd = Callable[[Account | None, Error | None], None]
_ROWS = 64
_PADDING = 64  # Each tensor of a batch starts at a multiple of this.
_BUS_COST = 32  # The bus is about this many times slower than the device's memory.


class Row:
    __slots__ = ("cost", "inputs", "kernels", "label", "on_end", "received", "run", "sent", "spec")

    def __init__(self, spec: JobSpec, label: str, run: Run, on_end: _OnEnd) -> None:
        """`on_end` gets no account if the job has left the batch without an outcome."""
        self.spec, self.label, self.run, self.on_end = spec, label, run, on_end
        self.kernels = run.operator.built()
        """It cannot join a batch without them."""
        self.inputs: list[Buffer] = []
        self.sent, self.received = len(run.tables or b""), 0
        """The bytes that it takes of the staging slot, each way."""
        for number in run.plan.read:
            if data := spec.sources[number].data:
                self.sent += _padded(len(data))
        for info in run.plan.results:
            self.received += _padded(info.nbytes)
        self.cost = run.operator.cost + LAUNCH_COST * len(run.plan.passed) + _BUS_COST * (self.sent + self.received)

    def is_small(self, worker: Worker) -> bool:
        """Its one step holds no more than the compute queue would be given at once anyway."""
        operator = self.run.operator
        most = SHORT_BYTES if self.spec.waiter.flow.priority == "high" else 2 * worker.device.window_cost
        is_few = max(len(self.run.plan.passed), operator.launches) <= WINDOW_LAUNCHES
        is_short = operator.cost <= most and operator.workspace() <= SHORT_BYTES
        return is_few and is_short and max(self.sent, self.received) <= CHUNK_BYTES


class Batches:
    """Owned by the event loop's thread."""

    def __init__(self, quotas: Quotas) -> None:
        self.quotas = quotas
        self.open: dict[tuple[Worker, Flow], Batch] = {}

    def add(self, worker: Worker, flow: Flow, row: Row) -> "Batch":
        if not (batch := self.open.get((worker, flow))) or not batch.has_room(row):
            batch = self.open[worker, flow] = Batch(self, worker, flow)
        batch.add(row)
        return batch


class Batch:
    """It takes rows until its task starts, in the next turn of the loop."""

    def __init__(self, batches: Batches, worker: Worker, flow: Flow) -> None:
        self._worker, self._flow = worker, flow
        self._rows: dict[Row, None] = {}
        self._sent = self._received = self._cost = self._workspace = self._tables = 0
        self._replies: list[tuple[Row, int, int]] = []  # Each output, with its place in the slot.
        self.job: DeviceJob | None = None
        self._settled = self._enqueued = False  # Once it is settled, no row leaves before the end.
        self._task = asyncio.create_task(self._live(batches))

    def has_room(self, row: Row) -> bool:
        fits = max(self._sent + row.sent, self._received + row.received) <= CHUNK_BYTES
        return fits and self._cost + row.cost <= self._worker.device.window_cost and len(self._rows) < _ROWS

    def add(self, row: Row) -> None:
        self._rows[row] = None
        self._sent += row.sent
        self._received += row.received
        self._cost += row.cost
        self._workspace = max(self._workspace, row.run.operator.workspace())
        self._tables += footprint(len(row.run.tables or b""))

    def drop(self, row: Row) -> None:
        """Its job ends in the next turn, unless the device has it already."""
        if self._settled or row not in self._rows:
            return
        del self._rows[row]
        asyncio.get_running_loop().call_soon(row.on_end, None, None)
        if job := self.job:
            job.account.jobs = len(self._rows)
            if not self._rows:
                job.stop(Cancelled("the batch has no jobs left"))
                self._task.cancel()

    async def _live(self, batches: Batches) -> None:
        worker, flow, rows, error = self._worker, self._flow, self._rows, None
        if batches.open.get((worker, flow)) is self:
            del batches.open[worker, flow]
        if not (first := next(iter(rows), None)):
            return
        need = footprint(self._sent) + footprint(self._received) + footprint(self._workspace) + self._tables
        account = Account(first.label, expected_seconds(worker, 0, self._cost), len(rows))
        booking = Booking(flow, need, 0, quick=True)
        job = self.job = DeviceJob(worker, first.spec.waiter, booking, account, urgent=flow.priority == "high")
        try:
            await batches.quotas.admit(first.spec.client.tenant, job)
            self._borrow(job)
            await job.step(Lane.COMPUTE, LAUNCH_COST + self._cost, self._enqueue, self._answer)
            self._end_rows(account, None)
            await asyncio.sleep(0)  # The replies leave first.
        except (Exception, asyncio.CancelledError) as cause:
            error = typed(cause, job=account.label) if isinstance(cause, Exception) else Cancelled("the server stopped")
        self._settled = True
        try:
            await job.finish(error)
        finally:
            self._end_rows(*(account, error) if self._enqueued and len(rows) == 1 else (None, None))

    def _end_rows(self, account: Account | None, error: Error | None) -> None:
        for row in self._rows:
            row.on_end(account, error)
        self._rows.clear()

    def _borrow(self, job: DeviceJob) -> None:
        """A row whose input has left the device meanwhile runs alone."""
        empty = self._worker.pool.empty
        for row in list(self._rows):
            row.inputs = [empty] * len(sources := row.spec.sources)
            for number in row.run.plan.read:
                if sources[number].data is None:
                    row.inputs[number] = sources[number].lend(job) or empty
                    if row.inputs[number] is empty:
                        self.drop(row)

    def _enqueue(self, queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
        """The downloads reuse the uploads' part of the slot, which is safe in an in-order queue."""
        assert self.job
        self._settled = self._enqueued = True
        sent = self._upload(self.job, queue, slot, stages) if self._sent else 0
        received = self._compute(self.job, queue, slot[sent:], stages)
        if received:
            stages.downloads.append(queue.read(self._outbox, 0, slot[:received]))
        for row in self._rows:
            for number in row.run.plan.passed:
                self._replies.append((row, number, received))
                if (buffer := row.run.passed(number, row.inputs)).nbytes:
                    stages.downloads.append(queue.read(buffer, 0, slot[received : received + buffer.nbytes]))
                    received += _padded(buffer.nbytes)

    def _upload(self, job: DeviceJob, queue: CommandQueue, slot: memoryview, stages: Stages) -> int:
        """Gives the bytes of the slot that the inputs take."""
        inbox, sent = job.allocate(self._sent), 0
        for row in self._rows:
            for number in row.run.plan.read:
                if data := row.spec.sources[number].data:
                    slot[sent : sent + len(data)], row.inputs[number] = data, inbox.part(sent, len(data))
                    sent += _padded(len(data))
                    self._worker.bytes_uploaded += len(data)
        if sent:
            stages.uploads.append(queue.write(inbox, 0, slot[:sent]))
        return sent

    def _compute(self, job: DeviceJob, queue: CommandQueue, free: memoryview, stages: Stages) -> int:
        """Gives the bytes of the outbox that the results take."""
        if not (rows := [row for row in self._rows if row.run.plan.computed]):
            return 0
        self._outbox, workspace, computed = job.allocate(self._received), job.allocate(self._workspace), 0
        for row in rows:
            run, results, tables = row.run, [], None
            if run.tables:
                staged, free = free[: len(run.tables)], free[len(run.tables) :]
                staged[:] = run.tables
                stages.kernels.append(queue.write(tables := job.allocate(len(staged)), 0, staged))
            for number in run.plan.computed:
                results.append(self._outbox.part(computed, nbytes := run.plan.results[number].nbytes))
                self._replies.append((row, number, computed))
                computed += _padded(nbytes)
            for window in run.operator.windows:
                run.operator.enqueue(window, run.pack(row.inputs, results, workspace), queue, stages.kernels, tables)
        return computed

    def _answer(self, slot: memoryview) -> None:
        for row, number, start in self._replies:
            row.spec.sinks[number].data = data = bytes(slot[start : start + row.run.plan.results[number].nbytes])
            self._worker.bytes_downloaded += len(data)
        self._replies.clear()


def _padded(nbytes: int) -> int:
    return -(-nbytes // _PADDING) * _PADDING
