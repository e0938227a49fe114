"""Gets each job its plan: from a bounded cache, or made on a thread once there is host memory for it.

A plan can be fifty times the size of its request, and lives as long as its job waits. So a job that would take its
lane past `_LANE_BYTES` waits unplanned, and holds only its request. A plan that is larger than that runs alone.
"""

import asyncio
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from clsched.engine.plans import BYTES_PER_VALUE, DevicePlan, Plan, Planned, plan_key
from clsched.engine.spec import JobSpec
from clsched.graph.graph import scale_count
from clsched.kernels.gpu import SMALL_BYTES
from clsched.limits import KIB, MIB, Limits
from clsched.queue.placement import eligible
from clsched.queue.worker import Worker

_CACHE_BYTES = 32 * MIB
_LANE_BYTES = 32 * MIB

# What planning takes at its peak, for each value of the graph and each byte of its arguments.
_PEAK_BYTES_PER_VALUE, _PEAK_BYTES_PER_ARGUMENT_BYTE = 2 * BYTES_PER_VALUE, 64
_LARGE_VALUES, _LARGE_ARGUMENT_BYTES = 64, 48 * KIB  # A graph under both is planned within tens of milliseconds.
_TRIVIAL_ARGUMENT_BYTES = 256


class Lane:
    """A planning thread, and the memory of the unfinished jobs that went through it."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "clsched-plan")
        self.turn = asyncio.Lock()
        self.held_bytes = 0
        self.released: asyncio.Event | None = None
        """It is there while the job whose turn it is waits for room."""

    def has_room(self, nbytes: int) -> bool:
        return not self.held_bytes or self.held_bytes + nbytes <= _LANE_BYTES


@dataclass(slots=True)
class _Use:
    """A plan is counted once, however many jobs share it."""

    lane: Lane
    nbytes: int = 0
    jobs: int = 0


class Planner:
    """Owned by the event loop's thread."""

    def __init__(self, workers: Sequence[Worker], limits: Limits) -> None:
        self.lanes = {(urgent, large): Lane() for urgent in (False, True) for large in (False, True)}
        """A small graph never waits for large ones, nor an urgent one for a backlog."""
        self._workers, self._limits = workers, limits
        self._cache: OrderedDict[Hashable, tuple[Plan, int]] = OrderedDict()  # With the bytes that it counts for.
        self._cached_bytes = 0
        self._uses: dict[Plan, _Use] = {}
        self._flow_turns: weakref.WeakValueDictionary[Hashable, asyncio.Lock] = weakref.WeakValueDictionary()

    async def acquire(self, spec: JobSpec) -> Planned:
        """Pair with `release`. It does not suspend if the plan is cached or trivial."""
        recipe, key, workers = spec.recipe, plan_key(spec), eligible(self._workers, spec.device)
        values = len(spec.sources) + recipe.node_count + len(spec.sinks)
        large = values >= _LARGE_VALUES or recipe.argument_bytes >= _LARGE_ARGUMENT_BYTES
        lane = self.lanes[spec.priority == "high", large]
        if planned := self._from_cache(key, spec, workers):
            return self._hold(planned, lane)

        peak = _PEAK_BYTES_PER_VALUE * values + _PEAK_BYTES_PER_ARGUMENT_BYTE * recipe.argument_bytes
        plan = self._cached(key, spec)
        if not large and lane.has_room(peak) and _builds_at_once(spec):
            plan = plan or Plan(spec, self._limits)
            if _configures_at_once(plan, workers):
                return self._adopt(key, spec, lane, *self._make(spec, plan, workers))

        # Only one job of each client and priority queues for the lane, so that they take turns.
        async with self._flow_turns.setdefault((lane, spec.client, spec.priority), asyncio.Lock()), lane.turn:
            while not (planned := self._from_cache(key, spec, workers)) and not lane.has_room(peak):
                lane.released = asyncio.Event()
                await lane.released.wait()
            if planned:
                return self._hold(planned, lane)
            made = lane.thread.submit(self._make, spec, plan or self._cached(key, spec), workers)
            return self._adopt(key, spec, lane, *await asyncio.wrap_future(made))

    def release(self, planned: Planned) -> None:
        use = self._uses[planned.plan]
        use.jobs -= 1
        if not use.jobs:
            del self._uses[planned.plan]
            use.lane.held_bytes -= use.nbytes
            if released := use.lane.released:
                use.lane.released = None
                released.set()

    async def close(self) -> None:
        for lane in self.lanes.values():
            await asyncio.to_thread(lane.thread.shutdown, cancel_futures=True)

    def _cached(self, key: Hashable, spec: JobSpec) -> Plan | None:
        entry = self._cache.get(key)
        return entry[0] if entry and entry[0].shift_for(spec) is not None else None

    def _from_cache(self, key: Hashable, spec: JobSpec, workers: Sequence[Worker]) -> Planned | None:
        try:
            plan, _ = self._cache[key]
            devices = [plan.by_share[share] for share in plan.shares(workers)]
        except KeyError:
            return None
        self._cache.move_to_end(key)
        return None if (shift := plan.shift_for(spec)) is None else Planned(plan, devices, shift)

    def _make(self, spec: JobSpec, plan: Plan | None, workers: Sequence[Worker]) -> tuple[Plan, list[DevicePlan]]:
        """Blocks, and changes nothing, so it may run on any thread."""
        plan = plan or Plan(spec, self._limits)
        return plan, [plan.by_share.get(share) or DevicePlan(plan.graph, share, spec) for share in plan.shares(workers)]

    def _adopt(self, key: Hashable, spec: JobSpec, lane: Lane, plan: Plan, devices: list[DevicePlan]) -> Planned:
        for device_plan in devices:
            plan.add(device_plan)
        if replaced := self._cache.pop(key, None):
            self._cached_bytes -= replaced[1]
        if plan.host_bytes <= _CACHE_BYTES // 2:
            self._cache[key] = plan, plan.host_bytes
            self._cached_bytes += plan.host_bytes
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1][1]
        return self._hold(Planned(plan, devices, plan.shift_for(spec) or 0), lane)

    def _hold(self, planned: Planned, lane: Lane) -> Planned:
        use = self._uses.get(planned.plan) or self._uses.setdefault(planned.plan, _Use(lane))
        use.jobs += 1
        use.lane.held_bytes += planned.plan.host_bytes - use.nbytes
        use.nbytes = planned.plan.host_bytes
        return planned


def _builds_at_once(spec: JobSpec) -> bool:
    """Whether the graph is at most one view, which is quicker to build than to hand to a thread."""
    recipe = spec.recipe
    return (
        recipe.node_count <= (recipe.offset is not None)
        and recipe.argument_bytes <= _TRIVIAL_ARGUMENT_BYTES
        and not scale_count([source.info for source in spec.sources])
    )


def _configures_at_once(plan: Plan, workers: Sequence[Worker]) -> bool:
    """Choosing a GPU's tile, as a large copy needs, would hold up the event loop."""
    tiled = bool(plan.graph.nodes) and any(info.nbytes > SMALL_BYTES for info in plan.results)
    return not tiled or all(worker.device.kind == "cpu" for worker in workers)
