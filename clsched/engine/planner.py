"""Gets each job its plan: from a bounded cache, or made on a thread once there is host memory for it.

A plan can be fifty times the size of its request, and lives as long as its job waits. So it is counted before it is
made, by an estimate, and a job that does not fit waits unplanned. Each priority has one budget for ordinary plans and
one for large ones, of which a tenant may hold half and a client a quarter. The smallest plans are not counted, and so
never wait: the limits on jobs bound them.
"""

import asyncio
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from clsched.engine.budget import PlanBudget
from clsched.engine.plans import BYTES_PER_VALUE, DevicePlan, JobPlan, Planned, plan_key
from clsched.engine.spec import JobSpec
from clsched.errors import InvalidArgument
from clsched.graph.graph import scale_count
from clsched.kernels.gpu_shapes import SEARCHED_BYTES
from clsched.limits import KIB, MIB, Limits
from clsched.queue.placement import eligible
from clsched.queue.worker import Worker

_CACHE_BYTES = 32 * MIB
_UNCOUNTED_BYTES, _ORDINARY_BYTES = 32 * KIB, 4 * MIB  # Of one plan.
_ORDINARY_BUDGET, _LARGE_BUDGET = 16 * MIB, 32 * MIB

# What planning takes at its peak, for each value of the graph and each byte of its arguments.
_PEAK_BYTES_PER_VALUE, _PEAK_BYTES_PER_ARGUMENT_BYTE = 2 * BYTES_PER_VALUE, 64
_SLOW_VALUES, _SLOW_ARGUMENT_BYTES = 64, 48 * KIB  # A graph under both is planned within tens of milliseconds.
_TRIVIAL_ARGUMENT_BYTES = 256


class Planner:
    """Owned by the event loop's thread."""

    def __init__(self, workers: Sequence[Worker], limits: Limits) -> None:
        kinds = [(high, slow) for high in (False, True) for slow in (False, True)]
        self.threads = {kind: ThreadPoolExecutor(1, "clsched-plan") for kind in kinds}
        """By whether the priority is high and whether planning is slow, so that neither waits behind the other kind."""
        self.budgets: weakref.WeakValueDictionary[Hashable, PlanBudget] = weakref.WeakValueDictionary()
        """Each lasts as long as a job holds it or waits for it."""
        self._workers, self._limits = workers, limits
        self._cache: OrderedDict[Hashable, tuple[JobPlan, int]] = OrderedDict()  # With the bytes that it counts for.
        self._cached_bytes = 0
        self._turns: weakref.WeakValueDictionary[Hashable, asyncio.Lock] = weakref.WeakValueDictionary()

    async def acquire(self, spec: JobSpec) -> Planned:
        """Call the result's `releases` at the job's end. A small plan that is cached or trivial comes at once."""
        key, workers = plan_key(spec), eligible(self._workers, spec.device)
        if len(self._workers) > 1:
            workers = _required(spec, workers) or _beside_the_caller(spec, workers)
        planned = self._from_cache(key, spec, workers)
        needed = 0 if planned else _estimate(spec)
        while True:
            if planned:
                if (needed := planned.plan.host_bytes) <= _UNCOUNTED_BYTES:
                    return planned
                budgets = self._budgets(spec, needed)
                if all(budget.admits(planned.plan) for budget in budgets):
                    return _counted(planned, budgets)
                planned = None  # It is not held while the job waits, so it may have to be made again.
            with ExitStack() as reservations:
                budgets = self._budgets(spec, needed) if needed > _UNCOUNTED_BYTES else []
                for budget in budgets:
                    await budget.reserve(needed)
                    reservations.callback(budget.unreserve, needed)
                planned = await self._plan(key, spec, workers)
                if planned.plan.host_bytes <= needed:
                    return _counted(planned, budgets)

    async def close(self) -> None:
        for thread in self.threads.values():
            await asyncio.to_thread(thread.shutdown, cancel_futures=True)

    def _budgets(self, spec: JobSpec, nbytes: int) -> list[PlanBudget]:
        """The narrowest comes first, so that a job which waits for its own client's share holds up no other."""
        large, client = nbytes > _ORDINARY_BYTES, spec.client
        limit = _LARGE_BUDGET if large else _ORDINARY_BUDGET
        shares = [(client, 4), (client.tenant, 2), (None, 1)] if client.tenant.name else [(client, 4), (None, 1)]
        return [self.budgets.setdefault((owner, spec.priority, large), PlanBudget(limit // n)) for owner, n in shares]

    async def _plan(self, key: Hashable, spec: JobSpec, workers: Sequence[Worker]) -> Planned:
        if planned := self._from_cache(key, spec, workers):
            return planned
        slow = _values(spec) >= _SLOW_VALUES or spec.recipe.argument_bytes >= _SLOW_ARGUMENT_BYTES
        maps = [source.block_map for source in spec.sources if source.block_map]
        slow = slow or any(each.fine for each in maps)
        plan = self._cached(key, spec)
        if not slow and not maps and _is_trivial(spec):
            plan = plan or JobPlan(spec, self._limits)
            if not plan.graph.nodes or all(info.nbytes <= SEARCHED_BYTES for info in plan.results):
                return self._adopt(key, spec, *self._make(spec, plan, workers))
        # Only one job of each client and priority queues for a thread, so that they take turns.
        async with self._turns.setdefault((spec.client, spec.priority, slow), asyncio.Lock()):
            if planned := self._from_cache(key, spec, workers):
                return planned
            made = self.threads[spec.priority == "high", slow].submit(self._make, spec, plan, workers)
            return self._adopt(key, spec, *await asyncio.wrap_future(made))

    def _cached(self, key: Hashable, spec: JobSpec) -> JobPlan | None:
        entry = self._cache.get(key)
        return entry[0] if entry and entry[0].shift_for(spec) is not None else None

    def _from_cache(self, key: Hashable, spec: JobSpec, workers: Sequence[Worker]) -> Planned | None:
        try:
            plan, _ = self._cache[key]
            devices = plan.placed(workers)
        except KeyError:
            return None
        self._cache.move_to_end(key)
        return None if (shift := plan.shift_for(spec)) is None else Planned(plan, devices, shift)

    def _make(self, spec: JobSpec, plan: JobPlan | None, workers: Sequence[Worker]) -> tuple[JobPlan, list[DevicePlan]]:
        """Blocks, and changes nothing, so it may run on any thread."""
        plan = plan or JobPlan(spec, self._limits)
        return plan, [plan.by_share.get(share) or DevicePlan(plan.graph, share, spec) for share in plan.shares(workers)]

    def _adopt(self, key: Hashable, spec: JobSpec, plan: JobPlan, devices: list[DevicePlan]) -> Planned:
        for device_plan in devices:
            plan.add(device_plan)
        if replaced := self._cache.pop(key, None):
            self._cached_bytes -= replaced[1]
        if plan.host_bytes <= _CACHE_BYTES // 2:
            self._cache[key] = plan, plan.host_bytes
            self._cached_bytes += plan.host_bytes
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1][1]
        return Planned(plan, devices, plan.shift_for(spec) or 0)


def _counted(planned: Planned, budgets: list[PlanBudget]) -> Planned:
    for budget in budgets:
        budget.hold(planned.plan)
    return planned._replace(releases=[partial(budget.release, planned.plan) for budget in budgets])


def _required(spec: JobSpec, workers: list[Worker]) -> list[Worker]:
    """A job that changes tensors runs on their device."""
    homes = {sink.home for sink in spec.sinks if sink.home}
    if len(homes) > 1 or not homes <= {*workers}:
        raise InvalidArgument("the tensors that one job changes must be on one device, and the job must run there")
    return list(homes)


def _beside_the_caller(spec: JobSpec, workers: list[Worker]) -> list[Worker]:
    """A job with no resident input runs on the card that has the caller's memory, if any does."""
    cards = [each.card.worker for each in (*spec.sources, *spec.sinks) if each.card and each.card.worker in workers]
    return workers if not cards or any(source.contents for source in spec.sources) else cards[:1]


def _values(spec: JobSpec) -> int:
    return len(spec.sources) + spec.recipe.node_count + len(spec.sinks)


def _estimate(spec: JobSpec) -> int:
    return _PEAK_BYTES_PER_VALUE * _values(spec) + _PEAK_BYTES_PER_ARGUMENT_BYTE * spec.recipe.argument_bytes


def _is_trivial(spec: JobSpec) -> bool:
    """Whether the graph is at most one view, which is quicker to build than to hand to a thread."""
    recipe = spec.recipe
    return (
        recipe.node_count <= (recipe.offset is not None)
        and recipe.argument_bytes <= _TRIVIAL_ARGUMENT_BYTES
        and not scale_count([source.info for source in spec.sources])
    )
