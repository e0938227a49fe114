"""A job's work on one device, as tiles. A small job is one tile, with the graph as it came."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from clsched.boxes import whole_box
from clsched.engine.plans import FormPlan, Plans, Run
from clsched.errors import ResourceExhausted
from clsched.graph.cropping import Leaf
from clsched.graph.form import Form
from clsched.graph.grain import LENDING, WHOLE, Access, Grain, Grains
from clsched.graph.tiling import Memory, Tile, Tiling
from clsched.limits import footprint
from clsched.queue.worker import Worker

_FIRST_TILES = 2  # The very first may only read.

Planned = tuple[Tile, Run | None]
"""A tile that is only read has no run."""


class Demand(NamedTuple):
    """The inputs and the outputs that take part have a grain."""

    form: Form
    plan: FormPlan
    sources: Grains
    sinks: Grains
    memory: Memory
    worker: Worker

    @property
    def kept(self) -> list[int]:
        """The memory of each result that is to stay on the device."""
        results = self.plan.results
        return [footprint(results[n].nbytes) for n, grain in self.sinks.items() if grain.access is Access.WHOLE]


class Schedule(NamedTuple):
    tiles: list[Planned] | Iterator[Planned]
    """An iterator plans each as it comes, and so blocks."""
    need: int
    """The memory to reserve."""
    budget: int
    """The part of that which the tiles in flight share."""
    lent: Sequence[int]
    """The sources that kernels read in place."""
    work: float
    read_bytes: float
    cost: float
    """About what its kernels move."""
    typical: Sequence[Run] = ()
    """Those of its first tiles, or of all if they are a list."""


def scheduled(plans: Plans, demand: Demand, *, at_once: bool = False) -> Schedule | None:
    """Blocks, unless it is to be `at_once`. Only then may it give None."""
    form, plan, _, sinks, memory, worker = demand
    own: FormPlan | None = plan
    if list(sinks) != list(range(len(form.outputs))):
        form = Form(form.inputs, form.nodes, tuple(form.outputs[n] for n in sinks))
        own = None if at_once else plans.plan(form)
    if own is None:
        return None
    sources = _settled(own, demand)
    with contextlib.suppress(ResourceExhausted):
        if whole := _as_one_tile(plans, Demand(form, own, sources, sinks, memory, worker), at_once=at_once):
            return whole
    if at_once:
        return None

    def run(form: Form) -> Run:
        found = (plan := plans.plan(form)) and plans.run(form, plan, worker)
        assert found
        return found

    def workspace(form: Form) -> float:
        try:
            return run(form).scratch_bytes
        except ResourceExhausted:
            return math.inf

    tiling = Tiling(demand.form.graph(), sources, sinks, memory, workspace)
    tiles: Iterator[Planned] = ((tile, None if tile.direct else run(tile.form)) for tile in tiling)
    lent = [n for n, grain in sources.items() if grain.access is Access.IN_PLACE]
    schedule = Schedule(tiles, tiling.need, tiling.budget, lent, tiling.work, tiling.read_bytes, tiling.work)
    if tiling.is_one_tile:
        few = list(tiles)
        runs = [run for _, run in few if run]
        return schedule._replace(tiles=few, cost=sum(run.operator.cost for run in runs), typical=runs)
    first = list(islice(tiles, _FIRST_TILES))
    runs = [run for _, run in first if run]
    return schedule._replace(tiles=chain(first, tiles), cost=max(tiling.work, memory.tile), typical=runs)


def _taken(plan: FormPlan, sinks: Grains) -> set[int]:
    """The inputs that become resident as they are."""
    kept = (number for number, grain in enumerate(sinks.values()) if grain.access is Access.WHOLE)
    inputs, passed = plan.graph.inputs, plan.passed
    return {passed[n] for n in kept if n in passed and plan.results[n].nbytes == inputs[passed[n]].nbytes}


def _settled(plan: FormPlan, demand: Demand) -> dict[int, Grain]:
    """The sources that have to be read, each either whole or in boxes."""
    read, taken, inputs = set(plan.read), _taken(plan, demand.sinks) if plan.passed else (), demand.form.inputs
    sources = {n: grain for n, grain in demand.sources.items() if n in read or grain.access is Access.WHOLE}
    either = [n for n, grain in sources.items() if grain.access is Access.RATHER_WHOLE]
    sizes = [footprint(inputs[n].nbytes) for n in either if n not in taken]
    roomy = 3 * sum(sizes) <= demand.memory.available and max(sizes, default=0) <= demand.memory.largest
    for n, grain in sources.items():
        if n in taken and grain.access not in LENDING and not grain.order:
            sources[n] = WHOLE
        elif grain.access is Access.RATHER_WHOLE:
            sources[n] = grain._replace(access=Access.WHOLE if roomy else Access.ANY)
    return sources


def _as_one_tile(plans: Plans, demand: Demand, *, at_once: bool) -> Schedule | None:
    """What it needs besides the inputs and the results that must be whole is no more than an ordinary tile."""
    form, plan, sources, sinks, memory, worker = demand
    lent = [n for n, grain in sources.items() if grain.access in LENDING]
    read = {n: footprint(form.inputs[n].nbytes) for n, grain in sources.items() if grain.access is Access.WHOLE}
    if len(lent) + len(read) < len(sources) or not plan.may_run_whole:
        return None
    held, passing, untaken = list(read.values()), 0, set(read)
    for number, grain in enumerate(sinks.values()):
        nbytes, origin = plan.results[number].nbytes, plan.passed.get(number)
        if grain.access is not Access.WHOLE:
            copied = grain.access is not Access.IN_PLACE if origin is None else sources[origin].access is Access.CACHED
            passing += footprint(nbytes) * copied
        elif origin in untaken and nbytes == form.inputs[origin].nbytes:
            untaken.remove(origin)
        else:
            held.append(footprint(nbytes))
    most = min(memory.tile, memory.available - sum(held))
    if passing > most or max(held, default=0) > memory.largest:
        return None
    if not (run := plans.run(form, plan, worker, at_once=at_once)) or (passing := passing + run.scratch_bytes) > most:
        return None
    boxes = [whole_box(info.shape) for info in form.inputs]
    leaves = [Leaf(n if n in sources else None, box, in_place=n not in read) for n, box in enumerate(boxes)]
    targets = [(n, whole_box(info.shape)) for n, info in zip(sinks, plan.results, strict=True)]
    tile = Tile(form, leaves, targets, work=1)
    return Schedule([(tile, run)], sum(held) + passing, passing, lent, 1, sum(read.values()), run.operator.cost, [run])
