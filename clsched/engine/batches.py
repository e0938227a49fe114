"""Small jobs that arrive together are one batch: one reservation, and one step that uploads, computes and downloads.

A job is a *row* of its batch, with its own plan, parameters and outcome. If anything goes wrong that may be the fault
of another row, or that tiles could get round, the row is handed back to run alone.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from clsched.device import Buffer, CommandQueue
from clsched.device.configured import LAUNCH_COST, WINDOW_LAUNCHES
from clsched.engine.plans import Run
from clsched.engine.quota import Quotas
from clsched.engine.spec import JobSpec
from clsched.errors import Cancelled, Error, typed
from clsched.graph.grain import LENDING
from clsched.limits import CHUNK_BYTES, MIB, footprint
from clsched.queue.admission import Ticket
from clsched.queue.device_job import DeviceJob
from clsched.queue.fairness import Flow
from clsched.queue.placement import expected_seconds
from clsched.queue.policy import Lane
from clsched.queue.worker import Account, Stages, Worker
from clsched.store.clients import Tenant

SHORT_BYTES = 32 * MIB
"""A job that moves more takes the ordinary queues even at high priority, or it would block the urgent one."""

_ROWS = 64
_PADDING = 64  # Each tensor of a batch starts at a multiple of this.
_BUS_COST = 32  # The bus is about this many times slower than the device's memory.


@dataclass(eq=False, slots=True)
class Row:
    spec: JobSpec
    label: str
    run: Run
    on_end: Callable[[Account | None, Error | None], None]
    """It gets no account if the job has left the batch without an outcome."""
    sent: int = 0
    """The bytes that it takes of the staging slot. Likewise `received`."""
    received: int = 0
    cost: int = 0


class Batches:
    """Owned by the event loop's thread."""

    def __init__(self, quotas: Quotas) -> None:
        self._quotas = quotas
        self._open: dict[tuple[Worker, Flow], Batch] = {}

    @staticmethod
    def reach(worker: Worker, spec: JobSpec) -> bool:
        """Whether all of a job's inputs came with it, or lie ready on that device."""
        return all(each.data is not None or each.grain(worker).access in LENDING for each in spec.sources)

    def add(self, worker: Worker, flow: Flow, row: Row) -> "Batch | None":
        """It is None if the job is not small."""
        run, sources = row.run, row.spec.sources
        for number in run.plan.read:
            row.sent += _padded(len(sources[number].data or b""))
        row.sent += len(run.tables or b"")
        for info in run.plan.results:
            row.received += _padded(info.nbytes)
        row.cost = run.operator.cost + LAUNCH_COST * len(run.plan.passed) + _BUS_COST * (row.sent + row.received)
        if max(row.sent, row.received) > CHUNK_BYTES or run.operator.cost > SHORT_BYTES:
            return None
        if len(run.operator.windows) > 1 or len(run.plan.passed) > WINDOW_LAUNCHES:
            return None
        if not (batch := self._open.get(key := (worker, flow))) or not batch.add(row):
            batch = self._open[key] = Batch(worker, flow, row.spec.client.tenant, self._quotas, self._open)
            batch.add(row)
        return batch


class Batch:
    """It takes rows until its task starts, in the next turn of the loop."""

    def __init__(
        self, worker: Worker, flow: Flow, tenant: Tenant, quotas: Quotas, open_ones: dict[tuple[Worker, Flow], "Batch"]
    ) -> None:
        self._worker, self._flow = worker, flow
        self._rows: dict[Row, None] = {}
        self._sent = self._received = self._cost = 0
        self._job: DeviceJob | None = None
        self._settled = self._enqueued = False  # Once it is settled, no row leaves before the end.
        self._task = asyncio.get_running_loop().create_task(self._live(tenant, quotas, open_ones))

    def add(self, row: Row) -> bool:
        sent, received, cost = self._sent + row.sent, self._received + row.received, self._cost + row.cost
        is_full = (
            max(sent, received) > CHUNK_BYTES or cost > self._worker.device.window_cost or len(self._rows) == _ROWS
        )
        if self._rows and is_full:
            return False
        self._rows[row], self._sent, self._received, self._cost = None, sent, received, cost
        return True

    def drop(self, row: Row) -> None:
        """Its job ends in the next turn, unless the device has it already."""
        if self._settled or row not in self._rows:
            return
        del self._rows[row]
        asyncio.get_running_loop().call_soon(row.on_end, None, None)
        if job := self._job:
            job.account.jobs = len(self._rows)
            if not self._rows:
                job.stop(Cancelled("the batch has no jobs left"))
                self._task.cancel()

    async def _live(self, tenant: Tenant, quotas: Quotas, open_ones: dict[tuple[Worker, Flow], "Batch"]) -> None:
        worker, flow, rows, error = self._worker, self._flow, self._rows, None
        if open_ones.get((worker, flow)) is self:
            del open_ones[worker, flow]
        if not rows:
            return
        workspace = max([row.run.operator.workspace() for row in rows])
        need = footprint(self._sent) + footprint(self._received) + footprint(workspace)
        need += sum([footprint(len(row.run.tables)) for row in rows if row.run.tables])
        account = Account(next(iter(rows)).label, expected_seconds(worker, 0, self._cost), len(rows))
        job = self._job = DeviceJob(worker, Ticket(flow, need, 0, quick=True), account, urgent=flow.priority == "high")
        try:
            await quotas.admit(tenant, job)
            await self._step(job, job.allocate(workspace))
        except (Exception, asyncio.CancelledError) as cause:
            error = typed(cause, job=account.label) if isinstance(cause, Exception) else Cancelled("the server stopped")
        self._settled = True
        try:
            job.stop(error)
            await job.idle()
        finally:
            job.close()
            has_outcome = not error or (self._enqueued and len(rows) == 1)
            for row in rows:
                row.on_end(account if has_outcome else None, error if has_outcome else None)

    def _step(self, job: DeviceJob, workspace: Buffer) -> "asyncio.Future[None]":
        """The downloads reuse the uploads' part of the slot, which is safe in an in-order queue."""
        inbox, outbox, empty = job.allocate(self._sent), job.allocate(self._received), job.worker.pool.empty
        inputs: dict[Row, list[Buffer]] = {}
        for row in list(self._rows):
            buffers = inputs[row] = [empty] * len(sources := row.spec.sources)
            for number in row.run.plan.read:
                if sources[number].data is None:
                    buffers[number] = sources[number].lend(job) or empty
                    if buffers[number] is empty:
                        self.drop(row)
        replies: list[tuple[Row, int, int]] = []  # Each output, with its place in the slot.

        def enqueue(queue: CommandQueue, slot: memoryview, stages: Stages) -> None:
            self._settled = self._enqueued = True
            sent = computed = 0
            for row in self._rows if self._sent else ():
                for number in row.run.plan.read:
                    if data := row.spec.sources[number].data:
                        slot[sent : sent + len(data)], inputs[row][number] = data, inbox.part(sent, len(data))
                        sent += _padded(len(data))
            if sent:
                stages[0].append(queue.write(inbox, 0, slot[:sent]))
            for row in self._rows:
                run, results, tables = row.run, [], None
                if run.tables:
                    slot[sent : (end := sent + len(run.tables))] = run.tables
                    stages[1].append(queue.write(tables := job.allocate(len(run.tables)), 0, slot[sent:end]))
                    sent = end
                for number in run.plan.computed:
                    results.append(outbox.part(computed, nbytes := run.plan.results[number].nbytes))
                    replies.append((row, number, computed))
                    computed += _padded(nbytes)
                for window in run.operator.windows:
                    run.operator.enqueue(
                        window, run.call(inputs[row], results, workspace, None).pack, queue, stages[1], tables
                    )
            if received := computed:
                stages[2].append(queue.read(outbox, 0, slot[:computed]))
            for row in self._rows:
                for number in row.run.plan.passed:
                    replies.append((row, number, received))
                    if (buffer := row.run.passed(number, inputs[row])).nbytes:
                        stages[2].append(queue.read(buffer, 0, slot[received : received + buffer.nbytes]))
                        received += _padded(buffer.nbytes)

        def answer(slot: memoryview) -> None:
            for row, number, start in replies:
                row.spec.sinks[number].data = data = bytes(slot[start : start + row.run.plan.results[number].nbytes])
                job.worker.bytes_downloaded += len(data)
            for row in self._rows if self._sent else ():
                job.worker.bytes_uploaded += sum([len(row.spec.sources[n].data or b"") for n in row.run.plan.read])

        return job.step(Lane.COMPUTE, LAUNCH_COST + self._cost, enqueue, answer)


def _padded(nbytes: int) -> int:
    return -(-nbytes // _PADDING) * _PADDING
