"""What a process holds while no job runs, and whether that grows."""

import statistics
from typing import NamedTuple

import psutil

from clsched.limits import MIB

_WARM_UP_JOBS = 30_000  # Pools of memory and of threads fill on demand, so shorter runs grow without a leak.


class Usage(NamedTuple):
    resident_bytes: int
    threads: int
    descriptors: int

    @staticmethod
    def of(process: psutil.Process) -> "Usage":
        return Usage(process.memory_info().rss, process.num_threads(), process.num_fds())

    def __str__(self) -> str:
        return f"{self.resident_bytes // MIB} MiB, {self.threads} threads, {self.descriptors} descriptors"


_SLACK = Usage(32 * MIB, 8, 8)


def growth(samples: dict[int, Usage], first_job: int = 0) -> list[str] | None:
    """Compares the last third with the peak of the first. The keys count jobs. Gives None if there are too few."""
    third = len(samples) // 3
    if not third or list(samples)[third - 1] - first_job < _WARM_UP_JOBS:
        return None
    return [
        f"{name} rose from {max(values[:third]):,} to {late:,}"
        for name, slack, *values in zip(Usage._fields, _SLACK, *samples.values(), strict=True)
        if (late := statistics.median_low(values[-third:])) > max(values[:third]) + slack
    ]
