"""python -m benchmarks.derived

A plane of a derived tensor, beside the same expression sent by the client. Each plane is a new one, and its time
includes the indexing.
"""

import asyncio
import itertools
from functools import partial

import numpy as np

from benchmarks.harness import check, medians, noise, report, server
from clsched_client import Tensor, connect

SHAPE = 320, 512, 512
SKEW = [[1, 0, 0, 0], [0, 1, 0, 0], [-0.7, 0, 1, 0]]


async def compare(what: str, expression: Tensor, index: tuple[slice, ...]) -> None:
    derived = await expression.keep("derived", lazy=True, replace=True)
    check(await derived[*index, 5].read(), await expression[*index, 5].read())
    planes = itertools.count()

    async def read(tensor: Tensor) -> None:
        await tensor[*index, next(planes)].read()

    runs = {"derived": partial(read, derived), "sent": partial(read, expression)}
    times = await medians(runs, SHAPE[0] // 2 - 1)
    report(
        what, f"{times['derived'] * 1e3:.2f} ms", f"sent {times['sent'] * 1e3:.2f} ms", times["derived"] / times["sent"]
    )


async def main() -> None:
    with server() as served:
        async with connect(served.address) as client:
            raw = await client.put(noise(SHAPE, np.uint16), name="raw")
            dark = await client.put(noise(SHAPE[1:], np.uint16).astype("f4") / 64, name="dark")
            flat = await client.put(noise(SHAPE[1:], np.uint16).astype("f4") + 2000, name="flat")
            corrected = (raw - dark) / (flat - dark)
            deskewed = corrected.resample(SKEW, (*SHAPE[:2], 736))
            for name, expression in ("flat-fielded", corrected), ("and deskewed", deskewed):
                await compare(f"{name}, a plane across z", expression, ())
                await compare(f"{name}, a plane across y", expression, (slice(None),))
            await compare("flat-fielded, a plane of 64 x 64", corrected[:, :64, :64], ())


if __name__ == "__main__":
    asyncio.run(main())
