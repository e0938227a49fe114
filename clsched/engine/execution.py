"""A job's work on its devices, one after another: where it runs, in which tiles, and with what memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from clsched.engine.batches import SHORT_BYTES, Batches
from clsched.engine.endpoint import JobSpec
from clsched.engine.planner import Planner
from clsched.engine.plans import FormPlan
from clsched.engine.quota import Quotas
from clsched.engine.schedule import Demand, scheduled
from clsched.engine.tiles import TileLoop
from clsched.errors import InvalidArgument, ResourceExhausted
from clsched.graph.form import Form
from clsched.graph.grain import Access
from clsched.graph.tiling import Memory
from clsched.limits import CHUNK_BYTES, MIB, format_size
from clsched.queue.admission import Booking
from clsched.queue.device_job import DeviceJob
from clsched.queue.placement import Share, eligible, expected_seconds, place
from clsched.queue.worker import Account, Worker
from clsched.store.clients import Clients
from clsched.store.folding import PatchFolding
from clsched.store.grid import fits
from clsched.store.tensors import Store
from clsched.store.transaction import Transaction

_KEPT_SHARE = 7 / 8  # Results that would take more of a job's memory go to the state directory, if there is one.
_MAX_LABELS_BYTES = 16 * MIB  # They all go in one reply.
_SHORTAGES = "OUT_OF_MEMORY", "TENSOR_TOO_LARGE", "LIMIT_TENANT_MEMORY"
_CURE = "; a server with --state-dir keeps results of any size"


class Resources(NamedTuple):
    """What all jobs draw on."""

    clients: Clients
    store: Store
    planner: Planner
    quotas: Quotas
    batches: Batches
    folding: PatchFolding


def shares_of(spec: JobSpec, plan: FormPlan, workers: Sequence[Worker]) -> list[Share]:
    """A job that changes tensors runs on their device. One with no resident input follows the caller's memory."""
    choices = eligible(workers, spec.device)
    if len(workers) > 1:
        required = {sink.home for sink in spec.sinks if sink.home and sink.resident}
        if len(required) > 1 or not required <= {*choices}:
            raise InvalidArgument("the tensors that one job changes must be on one device, and the job must run there")
        cards = [each.home for each in (*spec.sources, *spec.sinks) if each.home and each.home in choices]
        choices = list(required) or (choices if any(each.contents for each in spec.sources) else cards[:1] or choices)
    if len(choices) == 1:
        return [Share(choices[0], range(len(spec.sources)), range(len(spec.sinks)))]
    homes = [source.home if source.contents else None for source in spec.sources]
    keeps = [sink.resident for sink in spec.sinks]
    # Inputs that come whole may come in an order of the client's choosing, so one device must take them all at once.
    may_spread = all(keeps) and all(source.grain(choices[0]).access is not Access.WHOLE for source in spec.sources)
    return place(plan.graph, homes, choices, keeping=any(keeps), may_spread=may_spread)


class Execution:
    """Its user stops and closes the `device_jobs`, whatever has happened."""

    def __init__(self, resources: Resources, spec: JobSpec, label: str, on_start: Callable[[], None]) -> None:
        """`on_start` is called when the job first has memory on a device."""
        self.transaction = Transaction(resources.store, spec.client, spec.waiter)
        self.device_jobs: list[DeviceJob] = []
        self.need = 0
        """The device memory that it reserves."""
        self._resources, self._spec, self._label, self._on_start = resources, spec, label, on_start
        self._loops: list[TileLoop] = []
        self._shares = 1

    @property
    def progress(self) -> float:
        return sum(loop.progress for loop in self._loops) / self._shares

    async def run(self, form: Form, plan: FormPlan, shares: Sequence[Share]) -> None:
        """No device's memory is held while another's is awaited, since two such jobs could deadlock."""
        spec, transaction, self._shares = self._spec, self.transaction, len(shares)
        workers = {number: share.worker for share in shares for number in share.outputs}
        unwritten = set()
        for number, (sink, value) in enumerate(zip(spec.sinks, form.outputs, strict=True)):
            origin = spec.sources[value] if value < len(spec.sources) else None
            if sink.prepare(plan.results[number], workers[number], transaction, origin):
                unwritten.add(number)
        if (nbytes := sum(claim.terms.labels.nbytes for claim in transaction.claims)) > _MAX_LABELS_BYTES:
            message = f"{format_size(nbytes)} of labels in one job are over the limit"
            raise ResourceExhausted(f"{message} of {format_size(_MAX_LABELS_BYTES)}", "LIMIT_ATTRS")
        sinks = () if spec.dry_run else spec.sinks
        for sink in sinks:
            await sink.begin(spec.waiter)
        for worker, inputs, outputs in shares:
            await self._run_share(form, plan, Share(worker, inputs, [n for n in outputs if n in unwritten]))
        for sink in sinks:
            await sink.finish(spec.waiter)
        if not spec.dry_run and not transaction.is_empty:
            await transaction.save(self._label)

    async def _run_share(self, form: Form, plan: FormPlan, share: Share) -> None:
        """If its memory cannot be had, it is planned again: for what is left now, and then with its results spilled."""
        spec, transaction, worker = self._spec, self.transaction, share.worker
        memory, quota = worker.policy.memory, spec.client.tenant.limits.tenant_memory
        available, lends = min(memory.room, quota), True
        first: ResourceExhausted | None = None  # It tells what holds the memory that has gone meanwhile.
        while True:
            demand = self._demand(form, plan, share, available, lends=lends)
            kept = demand.kept
            is_large = sum(kept) > _KEPT_SHARE * available or max(kept, default=0) > worker.pool.largest
            if is_large and transaction.spill():
                continue
            try:
                if not transaction.is_empty:
                    transaction.reserve()
                if not demand.sinks and all(grain.access is not Access.WHOLE for grain in demand.sources.values()):
                    return
                if (loop := await self._admitted(demand, sum(kept))) is None:
                    return
                if lends := loop.borrow():
                    break
            except ResourceExhausted as error:
                if error.reason not in _SHORTAGES:
                    raise
                if (left := memory.capacity - memory.resident) < available:
                    available, first = left, first or error
                elif not transaction.spill():
                    reason = "LIMIT_TENANT_MEMORY" if (error.reason, available) == ("OUT_OF_MEMORY", quota) else None
                    cure = _CURE if kept and not self._resources.store.state else ""
                    raise ResourceExhausted(f"{first or error}{cure}", reason or error.reason) from None
        if not self._loops:
            self._on_start()
        self._loops.append(loop)
        await transaction.begin()
        await loop.run()

    def _demand(self, form: Form, plan: FormPlan, share: Share, available: int, *, lends: bool) -> Demand:
        """Unless the cache `lends` its blocks, they are read like any other source."""
        spec, worker, pool = self._spec, share.worker, share.worker.pool
        sources = {n: spec.sources[n].grain(worker) for n in share.inputs}
        for number in () if lends else [n for n in sources if sources[n].access is Access.CACHED]:
            sources[number] = sources[number]._replace(access=Access.ANY)
        busy = max(available - worker.policy.memory.free - worker.policy.memory.pinned, 0)
        memory = Memory.of(pool.capacity, available, pool.largest, worker.device.program.target.float64, busy)
        return Demand(form, plan, sources, {n: spec.sinks[n].grain(worker) for n in share.outputs}, memory, worker)

    async def _admitted(self, demand: Demand, kept_bytes: int) -> TileLoop | None:
        """It is None in a dry run."""
        spec, planner, worker, flow = self._spec, self._resources.planner, demand.worker, self._spec.waiter.flow
        for earlier in self.device_jobs:
            await earlier.finish()
        make = partial(scheduled, planner.plans, demand)
        schedule = make(at_once=True) or await planner.on_thread(spec, make)
        assert schedule
        self.need += schedule.need
        if spec.dry_run:
            return None
        # A job holds no memory while it waits for the builds that are known by now.
        for run in schedule.typical:
            await planner.built(spec, worker, run.operator)
        sent = [n for n, grain in demand.sinks.items() if grain.access not in (Access.WHOLE, Access.IN_PLACE)]
        moved = int(schedule.read_bytes) + sum([demand.plan.results[n].nbytes for n in sent])
        short = isinstance(schedule.tiles, list) and moved + schedule.cost <= SHORT_BYTES
        # Only a job that waits for no client and no disk is sure to end soon.
        quick = short and moved <= CHUNK_BYTES and all(spec.sinks[n].inline for n in sent)
        quick = quick and all(n in schedule.lent or spec.sources[n].data is not None for n in demand.sources)
        account = Account(self._label, expected_seconds(worker, moved, int(schedule.cost)))
        booking = Booking(flow, schedule.need, kept_bytes, quick)
        job = DeviceJob(worker, spec.waiter, booking, account, urgent=short and flow.priority == "high")
        self.device_jobs.append(job)
        job.scans = not fits(int(schedule.read_bytes), worker)
        await self._resources.quotas.admit(spec.client.tenant, job)
        return TileLoop(job, spec, schedule, planner, moved + schedule.cost)
