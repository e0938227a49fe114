"""What the workloads share: the clients, the files, and a NumPy copy of every tensor."""

import random
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import numpy as np
import safetensors.numpy
import tifffile
import zarr

from clsched_client import Axis, Client, Tensor
from tests.soak.crashes import Writer
from tests.soak.processes import MEMORY_BYTES, Processes
from tests.support.arrays import noise

PREFIX = "soak/"
VOLUME_NAME = PREFIX + "volume"
AXES = Axis("z", 2.5, 1, "millimeter"), Axis("y", 0.5), Axis("x")

SMALL = [noise(shape, "u2", n) for n, shape in enumerate([(9, 8, 7), (12, 16, 10), (20, 15, 12), (40, 30, 20)] * 6)]
VOLUME = noise((40, 160, 150), "u2", 100)
LARGE = noise((100, 200, 150), "u2", 101)
HUGE = noise((MEMORY_BYTES * 5 // 4 // (512 * 512 * 2), 512, 512), "u2", 102)
CHECKPOINT = {f"layer{n}": array for n, array in enumerate(SMALL[:4])}
FILES = {"volume.npy": VOLUME, "fortran.npy": SMALL[3], "stack.tif": SMALL[2], "chunks.zarr": SMALL[3]}


def write_files(root: Path) -> None:
    np.save(root / "volume.npy", VOLUME)
    np.save(root / "fortran.npy", np.asfortranarray(SMALL[3]))
    np.save(root / "huge.npy", HUGE)
    tifffile.imwrite(root / "stack.tif", SMALL[2], compression="zlib")
    zarr.create_array(root / "chunks.zarr", data=SMALL[3], chunks=(16, 16, 16))
    safetensors.numpy.save_file(CHECKPOINT, root / "model.safetensors")


@dataclass(eq=False)
class Named:
    handle: Tensor
    states: list[np.ndarray]
    """What the tensor may hold. A change that was interrupted leaves two, since it may have taken effect."""


class World:
    def __init__(self, processes: Processes, client: Client, unix_client: Client, http: aiohttp.ClientSession) -> None:
        self.processes, self.client, self.unix_client, self.http = processes, client, unix_client, http
        self._names = 0
        self.forget_all()

    async def fill(self, rng: random.Random) -> None:
        self.volume = await self.client.put(VOLUME, name=VOLUME_NAME, axes=AXES, attrs={"kvp": 120})
        self.huge = await self.client.open("huge.npy", name=PREFIX + "huge")
        self.idle_writers = [Writer(self.new_name() + "/", rng) for _ in range(2)]

    def new_name(self) -> str:
        self._names += 1
        return f"{PREFIX}{self._names}"

    def forget_unnamed(self) -> None:
        """A restart ends these."""
        self.unnamed: list[tuple[Tensor, np.ndarray]] = []
        self.idle_shared: list[np.ndarray] = []

    def forget_all(self) -> None:
        self.forget_unnamed()
        self.named: set[Named] = set()
        self.idle_named: list[Named] = []
        self.deleted_names: list[str] = []
