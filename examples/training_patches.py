"""Feed a PyTorch training step with random, normalised 3-D patches of a resident volume, without leaving the GPU.

python examples/training_patches.py [STEPS [SERVER]]     (a SERVER needs --shared-memory, and --memory to leave room)
"""

import sys

import numpy as np
import torch

from clsched_client import sync

BATCH, PATCH = 64, (32, 32, 32)


def main(steps: str = "200", address=...) -> None:
    rng = np.random.default_rng()
    z, y, x = np.ogrid[:300, :300, :300]
    scan = (1000 + 400 * np.sin(z / 9) * np.sin(y / 13) * np.sin(x / 17)).astype(np.int16)
    layers = torch.nn.Conv3d(1, 8, 3, padding=1), torch.nn.ReLU(), torch.nn.Conv3d(8, 1, 3, padding=1)
    denoiser = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.Adam(denoiser.parameters(), 3e-3)
    with sync.connect(address) as client:
        volume = client.put(scan)
        mean, spread = float(volume.mean()), float(volume.max()) - float(volume.min())
        batch = torch.from_dlpack(client.cuda_array((BATCH, 1, *PATCH), "float32"))
        for step in range(int(steps)):
            origins = rng.integers(0, np.subtract(volume.shape, PATCH) + 1, (BATCH, 3))
            # The read waits for the last step's kernels, which still use the batch, and is complete when it returns.
            volume.patches(origins, PATCH).rescale(4 / spread, -4 * mean / spread)[:, None].read(out=batch)
            loss = torch.nn.functional.mse_loss(denoiser(batch + 0.3 * torch.randn_like(batch)), batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 20 == 0:
                print(f"step {step}: loss {loss.item():.4f}")


main(*sys.argv[1:])
