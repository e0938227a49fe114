"""Train a small 3-D segmentation model on turned patches of many volumes, which never leave the GPU.

python examples/training_patches.py [STEPS [SERVER]]     (a SERVER needs --shared-memory, and --memory to leave room)

The volumes have names, so several trainers that use one server share one copy of them.
"""

import contextlib
import sys

import numpy as np
import torch
from torch import nn

from clsched_client import AlreadyExists, NotFound, sample, sync

VOLUMES, BATCH, PATCH = 24, 8, (32, 32, 32)


def scan(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A noisy volume with some balls in it, and their labels. It stands in for a file of yours."""
    rng = np.random.default_rng(seed)
    places = np.indices(shape := rng.integers(48, 80, 3)).T
    balls = np.any([np.linalg.norm(places - rng.uniform(0, shape), axis=-1) < 12 for _ in range(10)], axis=0).T
    return rng.normal(1000 + 150 * balls, 150).astype(np.int16), balls.astype(np.uint8)


def resident(client: sync.Client, number: int) -> list[sync.Tensor]:
    names = f"balls/images/{number}", f"balls/labels/{number}"
    with contextlib.suppress(NotFound):
        return [client.get(name) for name in names]
    with contextlib.suppress(AlreadyExists):  # Another trainer may have been quicker.
        client.keep([client.tensor(array) for array in scan(number)], names)
    return [client.get(name) for name in names]


def random_matrix(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """It turns and scales a patch, and puts its centre well inside a volume."""
    linear = np.linalg.qr(rng.normal(size=(3, 3))).Q * rng.uniform(0.8, 1.25)
    return np.column_stack([linear, rng.uniform(0.3, 0.7, 3) * shape - linear @ np.subtract(PATCH, 1) / 2])


def batches(images: list[sync.Tensor], labels: list[sync.Tensor], steps: int):
    rng = np.random.default_rng()
    for _ in range(steps):
        which = rng.integers(len(images), size=BATCH)
        matrices = [random_matrix(rng, images[n].shape) for n in which]
        x = (sample(images, which, matrices, PATCH, fill=1000, dtype="float32") - 1000) / 200
        yield x[:, None], sample(labels, which, matrices, PATCH, order=0)[:, None].astype("float32")


def main(steps: str = "200", address=...) -> None:
    cuda = torch.cuda.is_available()
    down = nn.Conv3d(1, 8, 4, 2, 1), nn.ReLU(), nn.Conv3d(8, 8, 3, padding=1), nn.ReLU()
    model = nn.Sequential(*down, nn.ConvTranspose3d(8, 1, 4, 2, 1)).to("cuda" if cuda else "cpu")
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    with sync.connect(address) as client:
        images, labels = zip(*(resident(client, number) for number in range(VOLUMES)), strict=True)
        for step, batch in enumerate(client.prefetch(batches(images, labels, int(steps)), cuda=cuda)):
            x, y = map(torch.from_dlpack, batch)
            loss = nn.functional.binary_cross_entropy_with_logits(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 20 == 0:
                print(f"step {step}: loss {loss.item():.4f}")


main(*sys.argv[1:])
