"""A PyTorch DataLoader whose workers read random, normalised crops of a resident volume, a batch in each job.

python examples/data_loader.py [SERVER]
"""

import sys
from functools import cached_property

import numpy as np
import torch

from clsched_client import sync, to_torch

CROP = (16, 32, 32)


class Crops(torch.utils.data.Dataset):
    """It holds only an address and a name, so it pickles. Each worker connects when it first reads."""

    def __init__(self, address: str, name: str, origins: np.ndarray) -> None:
        self.address, self.name, self.origins = address, name, origins

    @cached_property
    def volume(self) -> sync.Tensor:
        return sync.connect(self.address).get(self.name)

    def __len__(self) -> int:
        return len(self.origins)

    def __getitems__(self, numbers: list[int]) -> torch.Tensor:
        return to_torch(self.volume.patches(self.origins[numbers], CROP).rescale(1 / 4096).read())


def main(address: str = "127.0.0.1:50051") -> None:
    rng = np.random.default_rng()
    array = rng.integers(0, 4096, (64, 128, 128), np.uint16)
    origins = rng.integers(0, np.subtract(array.shape, CROP), (64, 3))
    with sync.connect(address) as client:
        volume = client.put(array, name="loader-example", replace=True)
        loader = torch.utils.data.DataLoader(
            Crops(address, "loader-example", origins),
            batch_size=16,
            collate_fn=torch.as_tensor,  # The batch comes whole.
            num_workers=2,
            multiprocessing_context="spawn",  # gRPC's threads do not survive a fork.
            persistent_workers=True,
        )
        for batch, (z, y, x) in zip(loader, origins[::16], strict=True):
            assert np.array_equal(batch[0], array[z:, y:, x:][:16, :32, :32] / 4096)
            print("batch", tuple(batch.shape))
        volume.delete()


if __name__ == "__main__":
    main(*sys.argv[1:])
