"""Upload a volume once, then pull a plane along each axis, and a preview.

python examples/orthogonal_views.py VOLUME.npy [SERVER]
"""

import asyncio
import sys

import numpy as np

from clsched_client import connect


async def main(path: str, address=...) -> None:
    array = np.load(path, mmap_mode="r")
    x, y, z = (size // 2 for size in array.shape)
    views = {"sagittal": np.s_[x], "coronal": np.s_[:, y], "axial": np.s_[:, :, z], "preview": np.s_[::4, ::4, ::4]}
    async with connect(address) as client:
        volume = await client.put(array)
        images = await client.read([volume[index].T for index in views.values()], priority="high")
    for (name, index), image in zip(views.items(), images, strict=True):
        np.testing.assert_array_equal(image, array[index].T)
        print(f"{name}: {image.shape}")


if len(sys.argv) < 2:
    sys.exit(__doc__)
asyncio.run(main(*sys.argv[1:]))
