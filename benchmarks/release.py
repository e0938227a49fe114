"""python -m benchmarks.release CHECKOUT

Small jobs on this server and on another checkout's, such as the last release. One client takes turns on the two.
"""

import argparse
import asyncio
import itertools
import os
import statistics
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from benchmarks.harness import check, noise, report, server, timed
from clsched.limits import KIB, MIB
from clsched_client import connect

ROUNDS, PROCESSES = 8, 3
ARRAY = noise((16 * MIB,))
_offsets = itertools.count(0, 977)


async def read(tensor: Any, **options: Any) -> float:
    at = next(_offsets) % (len(ARRAY) - KIB)
    seconds, result = await timed(tensor[at : at + KIB].read(**options))
    check(result, ARRAY[at : at + KIB])
    return seconds


async def lone(tensor: Any) -> float:
    return statistics.median([await read(tensor) for _ in range(200)])


async def unmerged(tensor: Any) -> float:
    """The client merges no reads that ask for their times."""

    async def repeat() -> None:
        for _ in range(6):
            await read(tensor, on_times=lambda times: None)

    return (await timed(asyncio.gather(*(repeat() for _ in range(128)))))[0] / (6 * 128)


async def main(checkout: Path) -> None:
    other = {"cwd": checkout, "env": os.environ | {"PYTHONPATH": f"{checkout}/client:{os.getenv('PYTHONPATH', '')}"}}
    async with AsyncExitStack() as stack:
        tensors = []
        for options in [{}, other] * PROCESSES:  # Processes differ by some percent, with where their memory lies.
            address = stack.enter_context(server("--memory", "1GiB", **options)).address
            tensors.append(await (await stack.enter_async_context(connect(address))).put(ARRAY))
        for name, measure in (("a lone 1 KiB read, p50", lone), ("1 KiB jobs, 128 in flight, each", unmerged)):
            rounds = [[await measure(tensor) for tensor in tensors] for _ in range(ROUNDS + 1)][1:]
            ours, theirs = (statistics.median(s for times in rounds for s in times[n::2]) * 1e6 for n in (0, 1))
            report(name, f"{ours:.0f} us", f"{checkout.name} {theirs:.0f} us", ours / theirs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("checkout", type=Path)
    asyncio.run(main(parser.parse_args().checkout.absolute()))
