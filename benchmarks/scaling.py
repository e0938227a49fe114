"""python -m benchmarks.scaling [--device gpu|cpu]

The rate of small one-shot jobs with 1, 2 and 4 servers. Each server has two cores of its own, and a client process runs
on each of the cores that four servers would leave. Needs 12 cores or more.
"""

import argparse
import asyncio
import os
import time
from contextlib import ExitStack
from typing import Any

from benchmarks.harness import Clients, check, noise, report, server
from clsched_client import connect

SECONDS, IN_FLIGHT, CORES_PER_SERVER = 3, 128, 2


async def load(addresses: list[str], cores: list[int], ready: Any) -> int:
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

        await asyncio.gather(*(repeat(time.monotonic() + 0.2) for _ in range(IN_FLIGHT)))
        await asyncio.to_thread(ready.wait)
        count, until = 0, time.monotonic() + SECONDS
        await asyncio.gather(*(repeat(until) for _ in range(IN_FLIGHT)))
    return count


def main(device: str) -> None:
    cores = sorted(os.sched_getaffinity(0))
    client_cores, first = cores[4 * CORES_PER_SERVER :], None
    if len(client_cores) < 4:
        raise SystemExit(f"this needs 12 cores, and has {len(cores)}")
    os.environ["POCL_MAX_PTHREAD_COUNT"] = os.environ["POCL_CPU_MAX_CU_COUNT"] = "1"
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
            rate = sum(future.result() for future in futures) / max(SECONDS, time.monotonic() - start)
            first = first or rate
            report(
                f"1 KiB one-shot jobs, {count} servers on {device}",
                f"{rate:.0f} /s",
                f"a server's CPU {busy:.0f}%",
                rate / first,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
