"""`clsched bench`: a load generator."""

import asyncio
import math
import random
import time
from typing import Annotated, Any

import numpy as np
from typer import Option

from clsched.cli.options import Remote, with_remote
from clsched.errors import Internal, InvalidArgument, brief
from clsched.limits import format_size, parse_size
from clsched.tasks import together
from clsched_client import connect

_MARGIN = 64  # each job takes its crop from another place


@with_remote(embedded=False)
def bench(
    remote: Remote,
    size: Annotated[str, Option(help="Of each job's result.")] = "64KiB",
    concurrency: Annotated[str, Option(help="The numbers of jobs in flight to try.")] = "1,4,16,64,256",
    seconds: Annotated[float, Option(min=0.01, help="For each number.")] = 2.0,
    priority: Annotated[str, Option(help="high, normal or low.")] = "normal",
    one_shot: Annotated[bool, Option("--one-shot", help="Send each job's input with it.")] = False,
) -> None:
    """Read transposed crops of a resident tensor, check them, and print throughput and latency."""
    if not all(word.strip().isdecimal() and int(word) for word in concurrency.split(",")):
        raise InvalidArgument(f"--concurrency: {brief(concurrency)} is not a list of positive integers, such as 1,4,16")
    side = max(1, math.isqrt(parse_size(size) // 4))
    asyncio.run(_sweep(remote, side, [int(word) for word in concurrency.split(",")], seconds, priority, one_shot))


async def _sweep(remote: Remote, side: int, levels: list[int], seconds: float, priority: Any, one_shot: bool) -> None:
    rng = np.random.default_rng()
    array = rng.integers(0, 1 << 32, (side + _MARGIN, side + _MARGIN), np.uint32)
    async with connect(remote.address, token=remote.token, tls=remote.tls) as client:
        resident = None if one_shot else await client.put(array)

        async def work(until: float, latencies: list[float]) -> None:
            while (start := time.perf_counter()) < until or not latencies:
                y, x = random.randrange(_MARGIN), random.randrange(_MARGIN)
                crop = np.s_[y : y + side, x : x + side]
                result = await (client.tensor(array[crop]) if resident is None else resident[crop]).T.read(
                    priority=priority
                )
                latencies.append(time.perf_counter() - start)
                if len(latencies) % 16 == 1 and not np.array_equal(result, array[crop].T):  # all would slow the load
                    raise Internal("the server gave a wrong result")

        await work(0, [])
        print(f"{'in flight':>9} {'jobs/s':>9} {'results/s':>12} {'p50 ms':>9} {'p99 ms':>9}")
        for level in levels:
            latencies: list[float] = []
            began = time.perf_counter()
            await together(work(began + seconds, latencies) for _ in range(level))
            rate, (p50, p99) = len(latencies) / (time.perf_counter() - began), np.percentile(latencies, (50, 99)) * 1000
            print(f"{level:9} {rate:9.0f} {format_size(rate * 4 * side**2):>12} {p50:9.2f} {p99:9.2f}", flush=True)
