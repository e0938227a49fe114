"""A job from its acceptance to its end. One Job owns its state, its error and everything that it holds.

A small job is a row of a batch. Any other has one task, which runs `Job._live`:

| What | Held by | From | Until |
|---|---|---|---|
| Resident inputs, shared regions | Their Source or Sink | `Job.__init__` | `_release` |
| The plan's host memory | The Planner's budgets, for the job | `_work` | `_release` |
| The reservation, the quota, buffers and pins | A DeviceJob | Its admission | Its device is idle: `DeviceJob.close` |
| What is to be kept: blocks and segments | The Transaction | `Sink.write` | `_release`; then its tensor's |
| The bytes of the reply | The Sinks | `Sink.write` | `Job.close`, which the submitter calls |

Sources, sinks and calls only ever borrow a buffer, and can reach it only through the DeviceJob's steps. A stopped
DeviceJob starts no more steps, and `_live` waits for those in flight before it frees anything. So whatever happens to
the call that brought a job, no buffer is reused while a device may still touch it.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Literal, NamedTuple

from clsched.engine.batches import Batch, Row
from clsched.engine.endpoint import JobSpec, Sink
from clsched.engine.execution import Execution, Resources, shares_of
from clsched.engine.plans import FormPlan, Run
from clsched.errors import Cancelled, DeadlineExceeded, Error, ResourceExhausted, typed, without_frames
from clsched.graph.form import Form
from clsched.graph.grain import LENDING
from clsched.limits import CHUNK_BYTES, format_size
from clsched.queue.placement import Share
from clsched.queue.waiter import Cause
from clsched.queue.worker import Account, Worker
from clsched.tensor import MAX_BYTES, TensorInfo


class Phase(Enum):
    ACCEPTED = auto()
    """It has no task that has begun."""
    WORKING = auto()
    """It is being planned, waits for memory, or runs. Only in this phase is its task ever cancelled, and only once."""
    ENDING = auto()
    """Its outcome is settled, but its last steps may still be on a device."""
    ENDED = auto()


class Times(NamedTuple):
    """Seconds from a job's arrival to its first command, and that its commands took on the devices."""

    queued: float
    upload: float
    kernel: float
    download: float


class Status(NamedTuple):
    """A job that has not ended, as an operator sees it."""

    state: Literal["waiting", "running", "ending"]
    waiting_for: Cause | None
    progress: float
    memory: int
    device_seconds: float


class Job:
    """Made by `Engine.submit`. It ends exactly once, in a later turn of the loop, and then calls `on_end`."""

    def __init__(self, resources: Resources, spec: JobSpec, serial: int, on_end: Callable[["Job"], None]) -> None:
        self.serial, self.id, self.client = serial, spec.id or -serial, spec.client
        """The first tells it from all of the server's jobs, and the second from its client's."""
        resources.clients.add_job(self.client, self.id, self, spec.request_bytes)
        self.flow, self.names, self.label = spec.waiter.flow, spec.names, f"{self.client.id}/{abs(self.id)}"
        self.phase = Phase.ACCEPTED
        self.error: Error | None = None
        """The first thing that went wrong."""
        self.sinks: Sequence[Sink] = spec.sinks
        self.results: tuple[TensorInfo, ...] = ()
        """The outputs' metadata, once it is planned. Likewise `need`, the device memory that it reserves."""
        self.need = self.reply_bytes = 0
        self.routine = True
        """Whether it was over in moments, and kept nothing."""
        self.arrived = time.monotonic()
        self.times: Times
        """It is there once the job has ended."""
        self._resources, self._spec, self._on_end = resources, spec, on_end
        self._planned: tuple[Form, FormPlan] | None = None
        self._row: tuple[Batch, Row] | None = None
        self._execution: Execution | None = None
        self._ended: asyncio.Event | None = None
        self._closed = False
        self._may_batch = not spec.dry_run and all(sink.inline for sink in spec.sinks)
        self._cleanups: list[Callable[[], None]] = []  # `_release` calls them in reverse.
        for endpoint in (*spec.sources, *spec.sinks):
            endpoint.open()
            self._cleanups.append(endpoint.close)
        if (seconds := spec.timeout_seconds) is not None:
            error = DeadlineExceeded(f"the job did not finish within its timeout of {seconds:g} s")
            self._abort_in(seconds, error)
            self.error = error if seconds <= 0 else None
        if self.error or not self._batch_at_once():
            self._task = asyncio.create_task(self._live())

    @property
    def can_abort(self) -> bool:
        return not self.error and self.phase in (Phase.ACCEPTED, Phase.WORKING)

    def status(self) -> Status:
        """A row has an equal part of what its batch takes."""
        if self._row:
            device_jobs = list(filter(None, [self._row[0].job]))
        else:
            device_jobs = self._execution.device_jobs if self._execution else []
        causes: list[Cause] = self._spec.waiter.causes or ["its turn"]
        cause = device_jobs[-1].waiting_for if device_jobs else causes[0]
        return Status(
            ("waiting" if cause else "running") if self.can_abort else "ending",
            cause,
            self._execution.progress if self._execution else 0.0,
            sum(each.memory // max(each.account.jobs, 1) for each in device_jobs),
            sum(sum(each.account.stage_ns) / max(each.account.jobs, 1) for each in device_jobs) / 1e9,
        )

    def runs_on(self, worker: Worker) -> bool:
        return any(each.worker is worker for each in self._execution.device_jobs) if self._execution else False

    async def ended(self) -> None:
        """Returns when the job has ended, well or not. Cancelling this does not cancel the job."""
        if self.phase is not Phase.ENDED:
            self._ended = self._ended or asyncio.Event()
            await self._ended.wait()

    async def succeeded(self) -> None:
        """Likewise, but raises the job's error."""
        await self.ended()
        if self.error:
            raise without_frames(self.error)

    def abort(self, error: Error) -> None:
        """Ends the job as soon as its devices allow. Does nothing if it is ending already."""
        if not self.can_abort:
            return
        self.error = error
        for device_job in self._execution.device_jobs if self._execution else ():
            device_job.stop(error)
        if self._row:
            self._row[0].drop(self._row[1])
        elif self.phase is Phase.WORKING:
            self._task.cancel()

    def close(self, error: Error | None = None) -> None:
        """The submitter has sent the reply, or never will. A job that has not ended is aborted."""
        self._closed = True
        if self.phase is Phase.ENDED:
            self._drop_reply()
        else:
            self.abort(error or Cancelled("the job's call was cancelled or broke off"))

    def _abort_in(self, seconds: float, error: Error) -> None:
        self._cleanups.append(asyncio.get_running_loop().call_later(seconds, self.abort, error).cancel)

    def _limit_time(self) -> None:
        """The time before this was not the job's own doing. A row needs no limit, since it is one short step."""
        if (seconds := self.client.tenant.limits.job_seconds) < MAX_BYTES:
            message = f"the job ran for longer than the limit job_seconds={seconds:g}"
            self._abort_in(seconds, DeadlineExceeded(message, "LIMIT_JOB_SECONDS"))

    def _batch_at_once(self) -> bool:
        """Most small jobs have their plan at hand, and need no task. An error is left for the task to find again."""
        spec, planner = self._spec, self._resources.planner
        if not self._may_batch or not all(each.contents or each.data is not None for each in spec.sources):
            return False
        try:
            self._planned = planned = planner.uncounted(spec)
            worker = planned and self._batch_worker(self._accept(planned[1]), planned[1])
            return bool(planned and worker and self._join(worker, planner.plans.run(*planned, worker, at_once=True)))
        except Exception:
            return False

    def _accept(self, plan: FormPlan) -> list[Share]:
        """Refuses the job if it passes a limit, and places it."""
        spec, limits, reply_bytes = self._spec, self.client.tenant.limits, 0
        limits.check("rank", plan.rank, "the rank of a tensor")
        for info, sink in zip(plan.results, spec.sinks, strict=True):
            limits.check("tensor_bytes", info.nbytes, "the bytes of a tensor")
            reply_bytes += info.nbytes if sink.inline and not spec.dry_run else 0
        if reply_bytes > limits.inline_result_bytes:
            start = f"a result of {format_size(reply_bytes)} is over"
            raise limits.refusal("inline_result_bytes", start, "; fetch it with Download")
        self._resources.clients.buffer(self.client, reply_bytes - self.reply_bytes)
        self.results, self.reply_bytes = plan.results, reply_bytes
        return shares_of(spec, plan, self._resources.store.workers)

    def _batch_worker(self, shares: list[Share], plan: FormPlan) -> Worker | None:
        """A row's inputs all came with it, or lie ready on the device."""
        if not self._may_batch or len(shares) > 1 or self.reply_bytes > CHUNK_BYTES or not plan.may_run_whole:
            return None
        worker = shares[0].worker
        for source in self._spec.sources:
            if source.data is None and source.grain(worker).access not in LENDING:
                return None
        return worker

    def _join(self, worker: Worker, run: Run | None) -> bool:
        if run and (row := Row(self._spec, self.label, run, self._left)).kernels is not None and row.is_small(worker):
            self._row = self._resources.batches.add(worker, self.flow, row), row
        return self._row is not None

    def _left(self, account: Account | None, error: Error | None) -> None:
        self._row, self._may_batch, self.error = None, False, self.error or error
        if account or self.error:
            self._end([account] if account else [])
        else:
            self.phase, self._task = Phase.ACCEPTED, asyncio.create_task(self._live())

    async def _live(self) -> None:
        try:
            if not self.error:
                self.phase = Phase.WORKING
                await self._work()
                if self._row:
                    return
        except asyncio.CancelledError:
            self.error = self.error or Cancelled("the server stopped the job")
        except Exception as error:
            self.error = self.error or typed(error, job=self.label)
        self.phase = Phase.ENDING
        device_jobs = self._execution.device_jobs if self._execution else []
        try:
            for device_job in device_jobs:
                device_job.stop(self.error)
            for device_job in device_jobs:
                await device_job.idle()
            if self._execution and not self.error and not self._spec.dry_run:
                await self._commit(self._execution)
        finally:
            self._end([device_job.account for device_job in device_jobs])

    async def _work(self) -> None:
        spec, planner = self._spec, self._resources.planner
        for source in spec.sources:
            await source.inspect(spec.waiter)
        self._planned = self._planned or planner.uncounted(spec) or await planner.acquire(spec, self._cleanups.append)
        form, plan = self._planned
        if worker := self._batch_worker(shares := self._accept(plan), plan):
            with contextlib.suppress(ResourceExhausted):  # Tiles may need less.
                make = partial(planner.plans.run, form, plan, worker)
                run = make(at_once=True) or await planner.on_thread(spec, make)
                assert run
                self._cleanups.append((await planner.built(spec, worker, run.operator)).clear)
                if self._join(worker, run):
                    return
        execution = self._execution = Execution(self._resources, spec, self.label, self._limit_time)
        self._cleanups.append(execution.transaction.close)
        await execution.run(form, plan, shares)
        self.need = execution.need
        self.routine = execution.transaction.is_empty and all(each.booking.quick for each in execution.device_jobs)

    async def _commit(self, execution: Execution) -> None:
        """The job holds nothing while its changes are folded in, since it may itself have read the older version."""
        try:
            for sink in self._spec.sinks:
                await sink.publish(self._spec.waiter)
            if execution.transaction.is_empty:
                return
            await execution.transaction.commit()
        except Exception as error:
            self.error = typed(error, job=self.label)
            return
        self._release()
        for change in execution.transaction.changes:
            await self._resources.folding.settle(change.tensor, self._spec.waiter)

    def _release(self) -> None:
        """Gives everything back. A step that fails is logged, and keeps none of the others from being taken."""
        # The reservations go last. Waiting jobs are judged then, and must see the memory of replaced tensors as free.
        closes = [each.close for each in self._execution.device_jobs] if self._execution else []
        for cleanup in reversed(closes + self._cleanups):
            try:
                cleanup()
            except Exception as error:
                typed(error, job=self.label)
        self._cleanups.clear()

    def _end(self, accounts: Sequence[Account]) -> None:
        self._release()
        self.times = _times(self.arrived, accounts)
        self.phase, self.error = Phase.ENDED, self.error and self.error.with_traceback(None)
        if self._closed:
            self._drop_reply()
        self._resources.clients.remove_job(self.client, self.id, self._spec.request_bytes)
        on_end, self._planned, self._execution = self._on_end, None, None
        del self._spec, self._on_end  # The limits no longer count what those hold.
        if self._ended:
            self._ended.set()
        on_end(self)

    def _drop_reply(self) -> None:
        self._resources.clients.unbuffer(self.client, self.reply_bytes)
        self.reply_bytes, self.sinks = 0, ()


def _times(arrived: float, accounts: Sequence[Account]) -> Times:
    first, upload, kernel, download = time.monotonic(), 0, 0, 0
    for account in accounts:
        first, stage_ns = min(first, account.first_command or first), account.stage_ns
        upload, kernel, download = upload + stage_ns[0], kernel + stage_ns[1], download + stage_ns[2]
    return Times(first - arrived, upload / 1e9, kernel / 1e9, download / 1e9)
