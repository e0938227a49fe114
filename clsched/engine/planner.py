"""Where and when planning happens: at once if that is quick, or else on a thread, once there is host memory for it.

A plan can be fifty times the size of its request, and lives as long as its job waits. So it is counted before it is
made, by an estimate, and a job that does not fit waits unplanned. Each priority has one budget for ordinary plans and
one for large ones, of which a tenant may hold half and a client a quarter. The smallest plans are not counted, and so
never wait: the limits on jobs bound them.
"""

import asyncio
import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from clsched.device import ConfiguredOperator
from clsched.device.program import Kernels
from clsched.engine.endpoint import JobSpec
from clsched.engine.plans import BYTES_PER_VALUE, FormPlan, Plans
from clsched.graph.form import Form
from clsched.limits import KIB, MIB
from clsched.queue.threads import FairThreads
from clsched.queue.waiter import Waiter
from clsched.queue.worker import Worker
from clsched.tasks import Budget

T = TypeVar("T")

_THREADS = 4  # Of each kind. They share one interpreter, but a long plan then only slows other tenants' down.
_UNCOUNTED_BYTES, _ORDINARY_BYTES = 64 * KIB, 4 * MIB  # Of one plan.
_ORDINARY_BUDGET, _LARGE_BUDGET = 16 * MIB, 32 * MIB

# What planning takes at its peak, for each value of the graph and each byte of its arguments.
_PEAK_BYTES_PER_VALUE, _PEAK_BYTES_PER_ARGUMENT_BYTE = 2 * BYTES_PER_VALUE, 64
_SLOW_VALUES, _SLOW_ARGUMENT_BYTES = 64, 48 * KIB  # A graph under both is planned within tens of milliseconds.
_LARGE_VALUES = 1024


class Planner:
    """Owned by the event loop's thread."""

    def __init__(self) -> None:
        self.plans = Plans()
        # Each sort of work has its own, so that none waits behind another sort.
        self._ordinary, self._slow = (FairThreads("plan", "planning", _THREADS, share=1) for _ in range(2))
        # The largest plans take turns, since each thread at work lengthens every wait of the loop for the interpreter.
        self._large = FairThreads("plan", "planning", 1, share=1)
        self._building = FairThreads("build", "a build", _THREADS, share=1)
        self.budgets: weakref.WeakValueDictionary[Hashable, Budget] = weakref.WeakValueDictionary()
        """Each lasts as long as a job holds it or waits for it."""

    def uncounted(self, spec: JobSpec) -> tuple[Form, FormPlan] | None:
        """A job's form and plan, if those are small and at hand."""
        form = self._form(spec, at_once=True) if _estimate(spec) <= _UNCOUNTED_BYTES else None
        plan = self.plans.plan(form, at_once=True) if form else None
        return (form, plan) if form and plan and plan.host_bytes <= _UNCOUNTED_BYTES else None

    async def acquire(self, spec: JobSpec, at_end: Callable[[Callable[[], None]], None]) -> tuple[Form, FormPlan]:
        """`at_end` is given what has to be called when the job has ended."""
        needed = _estimate(spec)
        while True:
            with ExitStack() as reservations:
                for budget in self._budgets(spec, needed) if needed > _UNCOUNTED_BYTES else ():
                    with spec.waiter.waiting_for("memory"):
                        await budget.reserve(needed)
                    reservations.callback(budget.release, needed)
                planned = await self._planned(spec)
                if planned[1].host_bytes <= max(needed, _UNCOUNTED_BYTES):
                    at_end(reservations.pop_all().close)
                    return planned
                # It is not held while the job waits, so it may have to be made again.
                needed = planned[1].host_bytes
                del planned

    async def on_thread(self, spec: JobSpec, work: Callable[[], T]) -> T:
        threads = self._large if _values(spec) >= _LARGE_VALUES else self._slow if _is_slow(spec) else self._ordinary
        return await threads.run(spec.waiter, work)

    async def on_slow_thread(self, waiter: Waiter, work: Callable[[], T]) -> T:
        """For work on a graph that is no job's."""
        return await self._slow.run(waiter, work)

    async def built(self, spec: JobSpec, worker: Worker, operator: ConfiguredOperator) -> list[Kernels]:
        """Hold these while the operator is enqueued. Each build takes a turn of its own."""
        program = worker.device.program
        return [
            program.built(launch) or await self._building.run(spec.waiter, partial(program.build, launch))
            for launch in operator.generated
        ]

    async def close(self) -> None:
        for threads in self._ordinary, self._slow, self._large, self._building:
            await asyncio.to_thread(threads.shutdown, wait=True)

    async def _planned(self, spec: JobSpec) -> tuple[Form, FormPlan]:
        form = self._form(spec, at_once=True) or await self.on_thread(spec, partial(self._form, spec))
        assert form
        plan = self.plans.plan(form, at_once=True) or await self.on_thread(spec, partial(self.plans.plan, form))
        assert plan
        return form, plan

    def _form(self, spec: JobSpec, *, at_once: bool = False) -> Form | None:
        """A large graph's form is remembered, since even building that takes long."""
        recipe, inputs = spec.recipe, tuple([source.info for source in spec.sources])
        key = (recipe.key, inputs) if recipe.key and _is_slow(spec) else None
        form: Form | None = self.plans.recall(key) if key else None
        if not form:
            if at_once and _is_slow(spec):
                return None
            form = Form(inputs, *recipe.build())
            if key:
                self.plans.remember(key, form, _estimate(spec) // 4)
        return form

    def _budgets(self, spec: JobSpec, nbytes: int) -> list[Budget]:
        """The narrowest comes first, so that a job which waits for its own client's share holds up no other."""
        large, client, priority = nbytes > _ORDINARY_BYTES, spec.client, spec.waiter.flow.priority
        limit = _LARGE_BUDGET if large else _ORDINARY_BUDGET
        shares = [(client, 4), (client.tenant, 2), (None, 1)] if client.tenant.name else [(client, 4), (None, 1)]
        return [self.budgets.setdefault((owner, priority, large), Budget(limit // n)) for owner, n in shares]


def _values(spec: JobSpec) -> int:
    return len(spec.sources) + spec.recipe.node_count + len(spec.sinks)


def _is_slow(spec: JobSpec) -> bool:
    return _values(spec) >= _SLOW_VALUES or spec.recipe.argument_bytes >= _SLOW_ARGUMENT_BYTES


def _estimate(spec: JobSpec) -> int:
    return _PEAK_BYTES_PER_VALUE * _values(spec) + _PEAK_BYTES_PER_ARGUMENT_BYTE * spec.recipe.argument_bytes
