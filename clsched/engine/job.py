"""A job from its acceptance to its end. One Job owns its state, its error and everything that it holds.

One task runs `Job._live`. Only it, and the tasks that it awaits, take or give back anything in the job's name:

| What | Held by | From | Until |
|---|---|---|---|
| Resident inputs, shared regions | Their Source or Sink | `Job.__init__` | `_release` |
| The plan | The Planner's budgets, for the job | `_prepare` | `_release` |
| The tenant's quota | The Quotas, for the job | `_prepare` | `_release` |
| Buffers: inputs, results, workspace | The DeviceJob | `execute` | Its device is idle: `DeviceJob.close` |
| Cached blocks | The Cache, pinned by the DeviceJob | Their stage | Its end, or `DeviceJob.close` |
| A buffer that is to be kept | A Block, held by the Transaction | `DeviceJob.keep` | `_release`; then its tensor's |
| The bytes of the reply | The Sinks | `execute` | `Job.close`, which the submitter calls |

Sources, sinks and calls only ever borrow a buffer, and can reach it only through the DeviceJob's steps. A stopped
DeviceJob starts no more steps, and `_live` waits for those in flight before it frees anything. So whatever happens to
the call that brought a job, no buffer is reused while a device may still touch it.

On several devices, each DeviceJob but the last is closed as soon as it has finished. A resident input on another device
is read through a DeviceJob of its own, which allocates nothing and ends inside `ContentsSource.fill`. So is a
result that goes to the state directory, inside `Transaction.save`.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from clsched.engine.execution import execute
from clsched.engine.planner import Planner
from clsched.engine.plans import DevicePlan, Planned
from clsched.engine.quota import Quotas
from clsched.engine.sources import on_one_device
from clsched.engine.spec import JobSpec, Sink
from clsched.errors import Cancelled, DeadlineExceeded, Error, ResourceExhausted, typed
from clsched.limits import MIB, format_size
from clsched.queue.admission import Ticket
from clsched.queue.device_job import DeviceJob
from clsched.queue.fairness import Flow
from clsched.queue.worker import Worker
from clsched.store.clients import Clients
from clsched.store.folding import Folder
from clsched.store.tensors import Store
from clsched.store.transaction import Transaction
from clsched.tasks import together
from clsched.tensor import TensorInfo

_MAX_LABELS_BYTES = 16 * MIB  # They all go in one reply.


class Phase(Enum):
    ACCEPTED = auto()
    """Its task has not begun."""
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


class Resources(NamedTuple):
    """What all jobs draw on."""

    clients: Clients
    store: Store
    planner: Planner
    quotas: Quotas
    folder: Folder


class Job:
    """Made by `Engine.submit`. It ends exactly once, in a later turn of the loop, and then calls `on_end`."""

    def __init__(self, resources: Resources, spec: JobSpec, job_id: int, on_end: Callable[["Job"], None]) -> None:
        client = spec.client
        resources.clients.add_job(client, job_id, self, spec.request_bytes)
        self.id, self.client, self.priority = job_id, client, spec.priority
        self.label = f"{client.id}/{abs(job_id)}"
        self._flow = Flow(self.priority, client.tenant.name, client.id)
        self.phase = Phase.ACCEPTED
        self.error: Error | None = None
        """The first thing that went wrong."""
        self.sinks: Sequence[Sink] = spec.sinks
        self.results: tuple[TensorInfo, ...] = ()
        """The outputs' metadata, once it is planned. Likewise `need`, the device memory that it reserves."""
        self.need = self.reply_bytes = 0
        self.quick = False
        """Whether it is a single step on each of its devices."""
        self.arrived = time.monotonic()
        self.times: Times
        """It is there once the job has ended."""
        self._resources, self._transaction = resources, Transaction(resources.store, client)
        self._device_jobs: list[DeviceJob] = []
        self._closed = False
        self._cleanups: list[Callable[[], None]] = []  # `_release` calls them in reverse.
        for endpoint in (*spec.sources, *spec.sinks):
            endpoint.open()
            self._cleanups.append(endpoint.close)
        loop = asyncio.get_running_loop()
        if (seconds := spec.timeout_seconds) is not None:
            error = DeadlineExceeded(f"the job did not finish within its timeout of {seconds:g} s")
            self._cleanups.append(loop.call_later(seconds, self.abort, error).cancel)
            self.error = error if seconds <= 0 else None
        self._task = loop.create_task(self._live(spec, on_end))

    @property
    def kept(self) -> bool:
        return bool(self._transaction.claims or self._transaction.changes)

    def runs_on(self, worker: Worker) -> bool:
        return any(device_job.worker is worker for device_job in self._device_jobs)

    async def ended(self) -> None:
        """Returns when the job has ended, well or not. Cancelling this does not cancel the job."""
        if self.phase is not Phase.ENDED:
            await asyncio.wait([self._task])

    async def succeeded(self) -> None:
        """Likewise, but raises the job's error."""
        await self.ended()
        if self.error:
            raise type(self.error)(str(self.error), self.error.reason)

    def abort(self, error: Error) -> None:
        """Ends the job as soon as its devices allow. Does nothing if it is ending already."""
        if self.error or self.phase in (Phase.ENDING, Phase.ENDED):
            return
        self.error = error
        for device_job in self._device_jobs:
            device_job.stop(error)
        if self.phase is Phase.WORKING:
            self._task.cancel()

    def close(self, error: Error | None = None) -> None:
        """The submitter has sent the reply, or never will. A job that has not ended is aborted."""
        self._closed = True
        if self.phase is Phase.ENDED:
            self._drop_reply()
        else:
            self.abort(error or Cancelled("the job's call was cancelled or broke off"))

    async def _live(self, spec: JobSpec, on_end: Callable[["Job"], None]) -> None:
        try:
            if not self.error:
                self.phase = Phase.WORKING
                planned = await self._prepare(spec)
                if not spec.dry_run:
                    await self._run(spec, planned)
                    if planned.plan.keeps_tensors:
                        await self._transaction.save(self._flow, self.label)
        except asyncio.CancelledError:
            self.error = self.error or Cancelled("the server stopped the job")
        except Exception as error:
            self.error = self.error or typed(error, job=self.label)
        self.phase = Phase.ENDING
        try:
            for device_job in self._device_jobs:
                device_job.stop(self.error)
            for device_job in self._device_jobs:
                await device_job.idle()
            if not self.error and not spec.dry_run and self.kept:
                await self._commit()
        finally:
            self._release()
            self._finish(spec)
            on_end(self)

    async def _commit(self) -> None:
        """The job holds nothing while its changes are folded in, since it may itself have read the older version."""
        try:
            await self._transaction.commit()
        except Exception as error:
            self.error = typed(error, job=self.label)
            return
        self._release()
        for change in self._transaction.changes:
            await self._resources.folder.settle(change.tensor, self._flow)

    async def _prepare(self, spec: JobSpec) -> Planned:
        """Plans the job, refuses it if it could never run, and waits for its tenant's quota."""
        client, clients, quotas = self.client, self._resources.clients, self._resources.quotas
        for source in spec.sources:
            await source.inspect()
        planned = await self._plan(spec)
        self._cleanups += planned.releases
        self.results = planned.plan.results
        for number, box in planned.plan.boxes.items():
            spec.sources[number].crop(box)
        for sink, info, value in zip(spec.sinks, self.results, spec.recipe.outputs, strict=True):
            sink.prepare(info, self._transaction, spec.sources[value] if value < len(spec.sources) else None)
        if planned.plan.keeps_tensors:
            self._cleanups.append(self._transaction.close)
            self._reserve_tensors(spec, planned)

        flow, limits = self._flow, client.tenant.limits
        self.quick = True
        for plan in planned.devices:
            self._device_jobs.append(plan.new_job(spec.sources, flow, self.label))
            self.need, self.quick = self.need + plan.need, self.quick and plan.quick
        limits.check("tenant_memory", self.need, "the bytes that the job needs")
        if spec.dry_run:
            for plan in planned.devices:
                if plan.need > plan.worker.policy.memory.room:
                    raise plan.worker.shortage(plan.need)
            return planned
        if (reply_bytes := planned.plan.reply_bytes) > limits.inline_result_bytes:
            raise ResourceExhausted(
                f"a result of {format_size(reply_bytes)} is over the limit "
                f"inline_result_bytes={limits.inline_result_bytes}; fetch it with Download",
                "LIMIT_INLINE_RESULT_BYTES",
            )
        clients.buffer(client, reply_bytes)
        self.reply_bytes = reply_bytes
        if quotas.binds(client.tenant):
            ticket = Ticket(flow, self.need, keeps=0, quick=self.quick)
            self._cleanups.append(partial(quotas.release, client.tenant, ticket))
            await quotas.acquire(client.tenant, ticket)
        return planned

    async def _plan(self, spec: JobSpec) -> Planned:
        """A job that cannot run as its inputs lie is planned again, for as long as they can be arranged otherwise."""
        planner, workers = self._resources.planner, self._resources.store.workers
        while True:
            try:
                planned = await planner.acquire(spec)
            except ResourceExhausted:
                if not (other := _rearranged(spec, workers)):
                    raise
            else:
                fits = not planned.plan.reads_files or all(plan.fits(spec.sources) for plan in planned.devices)
                if fits or not (other := _rearranged(spec, workers)):
                    return planned
                for release in planned.releases:
                    release()
            spec = other

    def _reserve_tensors(self, spec: JobSpec, planned: Planned) -> None:
        claims = self._transaction.claims
        if (nbytes := sum(claim.terms.labels.nbytes for claim in claims)) > _MAX_LABELS_BYTES:
            raise ResourceExhausted(
                f"{format_size(nbytes)} of labels in one job are over the limit of {format_size(_MAX_LABELS_BYTES)}",
                "LIMIT_ATTRS",
            )
        sharing = {n for plan in planned.devices for n in plan.shared}
        for claim, number in zip(claims, (n for n, sink in enumerate(spec.sinks) if sink.shares), strict=True):
            claim.shares = claim.shares if number in sharing else None
        self._transaction.reserve()

    def _run(self, spec: JobSpec, planned: Planned) -> Awaitable[None]:
        if len(planned.devices) > 1:
            return self._run_on_several(spec, planned)
        return execute(self._device_jobs[0], spec, planned.devices[0], planned.source_shift)

    async def _run_on_several(self, spec: JobSpec, planned: Planned) -> None:
        """No device's memory is held while another's is awaited, since two such jobs could deadlock.

        An output may overwrite an input in the caller's memory. Placement gives all such inputs to one device, so the
        others start only when that one has read them.
        """
        inputs_read, unfinished = asyncio.Event(), len(planned.devices)
        if not any(source.reads_caller for source in spec.sources):
            inputs_read.set()

        async def run(device_job: DeviceJob, plan: DevicePlan) -> None:
            nonlocal unfinished
            if not any(spec.sources[n].reads_caller for n in plan.inputs):
                await inputs_read.wait()
            await execute(device_job, spec, plan, planned.source_shift, inputs_read.set)
            if unfinished := unfinished - 1:
                device_job.stop()
                await device_job.idle()
                device_job.close()

        await together(map(run, self._device_jobs, planned.devices))

    def _release(self) -> None:
        """Gives everything back. A step that fails is logged, and keeps none of the others from being taken."""
        # The reservations go last. Waiting jobs are judged then, and must see the memory of replaced tensors as free.
        # Cached blocks go first, since an input that is let go of may drop its own.
        for device_job in self._device_jobs:
            device_job.release_cached()
        for cleanup in reversed([device_job.close for device_job in self._device_jobs] + self._cleanups):
            try:
                cleanup()
            except Exception as error:
                typed(error, job=self.label)
        self._cleanups.clear()

    def _finish(self, spec: JobSpec) -> None:
        self.times = _times(self.arrived, self._device_jobs)
        self.phase, self.error = Phase.ENDED, self.error and self.error.with_traceback(None)
        if self._closed:
            self._drop_reply()
        self._resources.clients.remove_job(self.client, self.id, spec.request_bytes)

    def _drop_reply(self) -> None:
        self._resources.clients.unbuffer(self.client, self.reply_bytes)
        self.reply_bytes, self.sinks = 0, ()


def _rearranged(spec: JobSpec, workers: Sequence[Worker]) -> JobSpec | None:
    """The inputs that lie in files come to one device first. If that is not enough, they are read in small blocks."""
    if moved := on_one_device(spec, workers):
        return moved
    return spec if any([source.refine() for source in spec.sources]) else None  # noqa: C419


def _times(arrived: float, jobs: Sequence[DeviceJob]) -> Times:
    first, upload, kernel, download = time.monotonic(), 0, 0, 0
    for device_job in jobs:
        first, stage_ns = min(first, device_job.account.first_command or first), device_job.account.stage_ns
        upload, kernel, download = upload + stage_ns[0], kernel + stage_ns[1], download + stage_ns[2]
    return Times(first - arrived, upload / 1e9, kernel / 1e9, download / 1e9)
