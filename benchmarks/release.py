"""python -m benchmarks.release CHECKOUT

Small jobs on this server and on another checkout's, such as the last release. One client takes turns on the two.
"""

import argparse
import asyncio
import itertools
import statistics
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import check, noise, report, server, server_of, timed
from clsched.limits import KIB, MIB
from clsched_client import connect

ROUNDS, PROCESSES = 6, 3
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
    """The released server always spins after a quick client's answer, which this one does with `--spin`."""
    flags = "--memory", "1GiB"
    kinds = partial(server_of, checkout, *flags), partial(server, *flags, "--spin"), partial(server, *flags)
    async with AsyncExitStack() as stack:
        tensors = []
        for kind in kinds * PROCESSES:  # Processes differ by some percent, with where their memory lies.
            address = stack.enter_context(kind()).address
            tensors.append(await (await stack.enter_async_context(connect(address))).put(ARRAY))
        for name, measure in (("a lone 1 KiB read, p50", lone), ("1 KiB jobs, 128 in flight, each", unmerged)):
            rounds = [[await measure(tensor) for tensor in tensors] for _ in range(ROUNDS + 1)][1:]
            theirs, *ours = (statistics.median(s for times in rounds for s in times[n::3]) * 1e6 for n in range(3))
            for how, each in zip(("with --spin", "by default"), ours, strict=True):
                report(f"{name}, {how}", f"{each:.0f} us", f"{checkout.name} {theirs:.0f} us", each / theirs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("checkout", type=Path)
    asyncio.run(main(parser.parse_args().checkout.absolute()))
