"""python -m benchmarks.scaling [--device gpu|cpu]

The rate of small one-shot jobs with 1, 2 and 4 servers. Each server has two cores of its own, and a client process runs
on each of the cores that four servers would leave. Needs 12 cores or more.
"""

import argparse
import asyncio
import os
import statistics
import time
from contextlib import ExitStack
from typing import Any

from benchmarks.harness import Clients, check, noise, report, server
from clsched_client import connect

SECONDS, CORES_PER_SERVER = 3, 2
IN_FLIGHT = 128  # from each client to each server


async def load(addresses: list[str], cores: list[int], ready: Any) -> tuple[int, float]:
    """Gives the jobs that ended, and the share of a core that this process took."""
    os.sched_setaffinity(0, cores)
    array, count = noise((16, 16), "u4"), 0
    expected = array.T.tobytes()
    async with connect(addresses) as client:

        async def repeat(until: float) -> None:
            nonlocal count
            while time.monotonic() < until:
                if (result := await client.tensor(array).T.read()).tobytes() != expected:
                    check(result, array.T)
                count += 1

        await asyncio.gather(*(repeat(time.monotonic() + 0.2) for _ in range(IN_FLIGHT * len(addresses))))
        await asyncio.to_thread(ready.wait)
        count, until, used = 0, time.monotonic() + SECONDS, time.thread_time()
        await asyncio.gather(*(repeat(until) for _ in range(IN_FLIGHT * len(addresses))))
        return count, (time.thread_time() - used) / SECONDS


async def plain_python(core: int, ready: Any) -> int:
    """The rounds of some work in a second. It shares nothing with other processes but the hardware."""
    os.sched_setaffinity(0, [core])
    ready.wait(60)
    rounds, until = 0, time.monotonic() + 1
    while time.monotonic() < until:
        sorted({str(n): [n] for n in range(1000)})
        rounds += 1
    return rounds


def crowding(cores: list[int]) -> None:
    """Virtual cores may be threads of one real core, which would bound any scaling."""
    with Clients(len(cores)) as pool:
        rates = []
        for busy in (cores[:1], cores):
            ready = pool.manager.Barrier(len(busy))
            futures = [pool.start(plain_python, core, ready) for core in busy]
            rates.append(statistics.mean(future.result() for future in futures))
    report(
        "plain Python on a core, with all cores busy",
        f"{rates[1]:.0f} /s",
        f"alone {rates[0]:.0f} /s",
        rates[1] / rates[0],
    )


def main(device: str) -> None:
    cores = sorted(os.sched_getaffinity(0))
    client_cores, first = cores[4 * CORES_PER_SERVER :], None
    if len(client_cores) < 4:
        raise SystemExit(f"this needs 12 cores, and has {len(cores)}")
    os.environ["POCL_MAX_PTHREAD_COUNT"] = os.environ["POCL_CPU_MAX_CU_COUNT"] = "1"
    crowding(cores)
    with ExitStack() as stack, Clients(len(client_cores)) as pool:
        shares = [cores[n * CORES_PER_SERVER : (n + 1) * CORES_PER_SERVER] for n in range(4)]
        servers = [stack.enter_context(server("--device", device, cores=share)) for share in shares]
        for count in (1, 2, 4):
            ready = pool.manager.Barrier(len(client_cores) + 1)
            futures = [
                pool.start(load, [s.address for s in servers[:count]], client_cores, ready) for _ in client_cores
            ]
            ready.wait(60)
            start, busy = time.monotonic(), servers[0].process.cpu_percent(SECONDS - 0.2)
            counts, loads = zip(*(future.result() for future in futures), strict=True)
            rate = sum(counts) / max(SECONDS, time.monotonic() - start)
            first = first or rate
            report(
                f"1 KiB one-shot jobs, {count} servers on {device}",
                f"{rate:.0f} /s",
                f"a server's CPU {busy:.0f}%, a client's {statistics.mean(loads):.0%}",
                rate / first,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
