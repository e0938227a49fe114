"""A bound on the host memory of some unfinished jobs' plans."""

import asyncio
from collections import Counter, deque

from clsched.engine.plans import JobPlan


class PlanBudget:
    """Jobs get their bytes in order of arrival. One that needs more than the limit gets them when nothing is held."""

    def __init__(self, limit: int) -> None:
        self.limit, self.held_bytes = limit, 0
        self._jobs: Counter[JobPlan] = Counter()  # A plan counts once, however many jobs share it.
        self._counted: dict[JobPlan, int] = {}
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    def admits(self, plan: JobPlan) -> bool:
        """Whether a job may have this plan, which exists already, without waiting."""
        return not self._waiting and (plan in self._jobs or self._fits(plan.host_bytes))

    async def reserve(self, nbytes: int) -> None:
        """Counts a plan that is yet to be made. Pair with `unreserve`, unless it raises."""
        if not self._waiting and self._fits(nbytes):
            self.held_bytes += nbytes
            return
        self._waiting.append(entry := (nbytes, asyncio.get_running_loop().create_future()))
        try:
            await entry[1]
        except asyncio.CancelledError:
            self.unreserve(0 if entry[1].cancelled() else nbytes)
            raise

    def unreserve(self, nbytes: int) -> None:
        self.held_bytes -= nbytes
        while self._waiting and ((first := self._waiting[0])[1].cancelled() or self._fits(first[0])):
            if not self._waiting.popleft()[1].cancelled():
                self.held_bytes += first[0]
                first[1].set_result(None)

    def hold(self, plan: JobPlan) -> None:
        self._jobs[plan] += 1
        self.held_bytes += plan.host_bytes - self._counted.get(plan, 0)
        self._counted[plan] = plan.host_bytes

    def release(self, plan: JobPlan) -> None:
        self._jobs[plan] -= 1
        if not self._jobs[plan]:
            del self._jobs[plan]
            self.unreserve(self._counted.pop(plan))

    def _fits(self, nbytes: int) -> bool:
        return not self.held_bytes or self.held_bytes + nbytes <= self.limit
