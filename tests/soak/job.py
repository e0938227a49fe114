"""One run of a workload: its options, its interruption, and the errors that it has a cause for."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable

import numpy as np

from clsched_client import DeadlineExceeded, Error, NotFound, Tensor, Unavailable
from tests.soak.processes import HANG_SECONDS
from tests.soak.world import SMALL, World

_INTERRUPTED = 0.04  # This share of jobs is cancelled, and as many get a deadline.
# Planning costs more than running a small job. So most views repeat, and enough are new to turn the plan cache over.
_FRESH_VIEWS = 0.05
_USUAL_VIEWS = (np.s_[1:, ::-1], (2, 0, 1)), (np.s_[::2, :, 1:], (0, 1, 2)), (np.s_[::-1, 1:, ::2], (1, 2, 0))
_OUTAGES = "UNREACHABLE", "DRAINING", "CONNECTION_LOST", "OUTCOME_UNKNOWN"


class Job:
    def __init__(self, world: World, rng: random.Random) -> None:
        self.world, self.client, self.rng = world, world.client, rng
        self.options = {"priority": rng.choice(("high", "normal", "normal", "low"))}
        self.seconds: float | None = None
        """How long it took, if it was left alone and succeeded."""
        self._epoch = world.processes.epoch

    async def run(self, workload: Callable[["Job"], Awaitable[None]], usual_seconds: float | None) -> str:
        """Gives how it ended. An interruption falls anywhere in the usual time, so that it reaches every step."""
        start, chance, timer = time.monotonic(), self.rng.random() if usual_seconds else 1, None
        task = asyncio.create_task(workload(self))
        if chance < _INTERRUPTED:
            timer = asyncio.get_running_loop().call_later(self.rng.uniform(0, usual_seconds), task.cancel)
        elif chance < 2 * _INTERRUPTED:
            self.options["timeout"] = self.rng.uniform(1e-6, usual_seconds)
        try:
            done, _ = await asyncio.wait([task], timeout=HANG_SECONDS)
            if not done:
                task.print_stack()
                raise AssertionError("a job hung")
        finally:
            task.cancel()
        if task.cancelled():
            assert timer, "a job that nobody cancelled raised CancelledError"
            return "cancelled"
        if error := task.exception():
            if not self._has_cause(error):
                raise error
            return error.reason
        self.seconds = None if self.met_outage() else time.monotonic() - start
        return "right"

    def met_outage(self) -> bool:
        return self.world.processes.was_away_since(self._epoch)

    def remember(self, tensor: Tensor, array: np.ndarray) -> None:
        """The oldest handle is dropped, which must free its tensor."""
        if not self.met_outage():
            self.world.unnamed = [*self.world.unnamed[-24:], (tensor, array)]

    def source(self) -> tuple[Tensor, np.ndarray]:
        """A small tensor of three axes, resident or borrowed."""
        if self.world.unnamed and self.rng.random() < 0.9:
            return self.rng.choice(self.world.unnamed)
        return self.client.tensor(array := self.rng.choice(SMALL)), array

    def view(self, source: tuple[Tensor, np.ndarray] | None = None) -> tuple[Tensor, np.ndarray]:
        (tensor, array), rng = source or self.source(), self.rng
        if rng.random() < _FRESH_VIEWS:
            index = tuple(slice(rng.randrange(size // 2), None, self.step()) for size in array.shape)
            axes = rng.sample(range(3), 3)
        else:
            index, axes = rng.choice(_USUAL_VIEWS)
        return tensor[index].permute(axes), array[index].transpose(axes)

    def step(self) -> int:
        return self.rng.choice((1, 1, 1, -1, 2))

    def _has_cause(self, error: BaseException) -> bool:
        if not isinstance(error, Error):
            return False
        if isinstance(error, DeadlineExceeded):
            return error.reason == "DEADLINE_EXCEEDED" and "timeout" in self.options
        if isinstance(error, NotFound):
            return error.reason == "SERVER_RESTARTED" and self.met_outage()
        return isinstance(error, Unavailable) and error.reason in _OUTAGES and self.met_outage()


def check(result: np.ndarray, *allowed: np.ndarray) -> None:
    """The dtype and the bits count too."""
    found = result.shape, result.dtype, result.tobytes()
    assert any(found == (each.shape, each.dtype, each.tobytes()) for each in allowed), f"wrong: {result}, not {allowed}"
