"""Keep a data set of NHWC images resident, and draw shuffled NCHW batches of 1,024, each sample with its own crop.

python examples/shuffled_batches.py [IMAGES [SIDE [SERVER]]]
"""

import asyncio
import sys

import numpy as np

from clsched_client import connect, stack

BATCH = 1024


async def main(count: str = "4096", side: str = "96", address=...) -> None:
    rng, crop = np.random.default_rng(), int(side) * 7 // 8
    array = rng.integers(0, 256, (int(count), int(side), int(side), 3), np.uint8)
    async with connect(address) as client:
        images, order = await client.put(array), rng.permutation(len(array))
        for start in range(0, len(order), BATCH):
            samples = order[start : start + BATCH]
            corners = rng.integers(0, int(side) - crop + 1, (len(samples), 2))
            crops = [np.s_[n, y : y + crop, x : x + crop] for n, (y, x) in zip(samples, corners, strict=True)]
            batch = await stack([images[index] for index in crops]).transpose(0, 3, 1, 2).read()
            assert np.array_equal(batch, np.stack([array[index] for index in crops]).transpose(0, 3, 1, 2))
            print(f"batch {batch.shape}; launches so far: {sum(device.launches for device in await client.devices())}")


asyncio.run(main(*sys.argv[1:]))
