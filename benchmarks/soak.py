"""python -m benchmarks.soak [JOBS] [--seed N]

Mixed jobs with random cancellations, deadlines, deletions and killed clients. Every result is checked.
"""

import argparse
import asyncio
import contextlib
import random
import subprocess
import sys
from collections import Counter
from collections.abc import Callable

import numpy as np
import psutil

from benchmarks.harness import Served, check, noise, report, server
from clsched.limits import format_size
from clsched_client import Client, DeadlineExceeded, NotFound, ResourceExhausted, concatenate, connect

FLAGS = ("--memory", "96MiB", "--lease", "3", "--shared-memory")

_HANG_SECONDS = 120
_VICTIM = """
import sys, numpy, clsched_client.sync
client = clsched_client.sync.connect(sys.argv[1])
shared = client.shared_array((1500, 1000), "u1")
tensor = client.put(shared)
reads = [tensor.T.submit(priority="low") for _ in range(100)] + [tensor.submit(out=shared)]
print(flush=True)
while True:
    client.put(numpy.zeros(3 << 20, "u1"), priority="low")
"""


class Soak:
    def __init__(self, client: Client, seed: int) -> None:
        self.client, self.rng, self.outcomes = client, random.Random(seed), Counter()
        self.arrays = [
            noise(shape, "u2", seed) for shape in [(9, 8, 7), (40, 30, 20), (64, 64, 17)] * 12 + [(130, 90, 70)]
        ]
        self.resident = []

    async def job(self, scratch: np.ndarray) -> None:
        rng = self.rng
        options = {"priority": rng.choice(("high", "normal", "normal", "low"))}
        if rng.random() < 0.05:
            options["timeout"] = rng.expovariate(200)
        task = asyncio.create_task(self._work(scratch, options))
        if rng.random() < 0.05:
            asyncio.get_running_loop().call_later(rng.expovariate(200), task.cancel)
        if not (await asyncio.wait([task], timeout=_HANG_SECONDS))[0]:
            raise SystemExit("a job hung")
        try:
            self.outcomes[task.result()] += 1
        except (asyncio.CancelledError, DeadlineExceeded, ResourceExhausted) as error:
            self.outcomes[type(error).__name__] += 1
        except NotFound as error:
            assert error.reason == "TENSOR_GONE", error
            self.outcomes["deleted meanwhile"] += 1

    async def _work(self, scratch: np.ndarray, options: dict) -> str:
        rng, client = self.rng, self.client
        kind = rng.choices(("read", "one-shot", "shared", "graph", "put", "keep", "delete"), (50, 15, 5, 10, 8, 4, 8))[
            0
        ]
        if kind == "put" or len(self.resident) < 4:
            array = rng.choice(self.arrays)
            self._remember(await client.put(array, **options), array)
            return "put"
        tensor, array = rng.choice(self.resident)
        index = tuple(slice(rng.choice((None, 1)), None, rng.choice((1, 1, 1, -1, 2))) for _ in range(3))
        axes = rng.sample(range(3), 3)
        lazy = (client.tensor(array) if kind == "one-shot" else tensor)[index].permute(axes)
        expected = array[index].transpose(axes)
        if kind == "delete":
            self.resident = [pair for pair in self.resident if pair[0] is not tensor]
            await tensor.delete()
        elif kind == "keep":
            self._remember(await lazy.keep(**options), expected)
        elif kind == "graph":
            joined, padded = await client.read([concatenate([lazy, lazy], 1), lazy.pad(1)], **options)
            check(joined, np.concatenate([expected, expected], 1))
            check(padded, np.pad(expected, 1))
        else:
            out = scratch[: expected.size].reshape(expected.shape) if kind == "shared" else None
            check(await lazy.read(out=out, **options), expected)
        return kind

    def _remember(self, tensor: object, array: np.ndarray) -> None:
        self.resident = [*self.resident[-24:], (tensor, array)]  # the oldest handle is dropped


async def kill_clients(address: str, killed: list[int]) -> None:
    while True:
        victim = await asyncio.create_subprocess_exec(
            sys.executable, "-c", _VICTIM, address, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        try:
            if await victim.stdout.readline():
                killed.append(victim.pid)
        finally:
            with contextlib.suppress(ProcessLookupError):
                victim.kill()
            await victim.wait()
        await asyncio.sleep(2)


async def soak(served: Served, jobs: int, seed: int, sample: Callable[[int], None] = lambda done: None) -> Counter:
    """Gives how the jobs ended, once the device's memory is back at zero."""
    async with connect(served.address) as client:
        state, numbers, killed = Soak(client, seed), iter(range(1, jobs + 1)), []

        async def work() -> None:
            scratch = await client.shared_array(state.arrays[-1].size, "u2")
            for number in numbers:
                await state.job(scratch)
                sample(number)
            while not killed:
                await state.job(scratch)

        killer = asyncio.create_task(kill_clients(served.address, killed))
        try:
            await asyncio.gather(*(work() for _ in range(16)))
        finally:
            killer.cancel()
            await asyncio.wait([killer])
    async with asyncio.timeout(_HANG_SECONDS), connect(served.address) as client:
        while any(device.memory_used or device.queued for device in await client.devices()):
            await asyncio.sleep(0.05)
    return state.outcomes + Counter({"killed clients": len(killed)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("jobs", type=int, nargs="?", default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with server(*FLAGS) as served:

        def sample(done: int) -> None:
            if done % max(1, args.jobs // 10) == 0:
                client = psutil.Process().memory_info().rss
                report(
                    f"the server after {done} jobs",
                    format_size(served.process.memory_info().rss),
                    f"{served.process.num_threads()} threads; the client {format_size(client)}",
                )

        print(dict(asyncio.run(soak(served, args.jobs, args.seed, sample))), "and device memory is back at zero")
