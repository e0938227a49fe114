"""Split a GPT-2 checkpoint for tensor parallelism, publish it as a group, save each rank, and merge them back.

python examples/reshard_checkpoint.py model.safetensors RANKS OUTPUT_FOLDER [SERVER]
"""

import asyncio
import sys
from pathlib import Path

from safetensors.numpy import load_file, save_file

from clsched_client import Tensor, concatenate, connect

# The axis that is split, and how many matrices lie side by side on it: c_attn holds Q, K and V. The rest is replicated.
SPLITS = {
    "c_attn.weight": (1, 3),
    "c_attn.bias": (0, 3),
    "c_fc.weight": (1, 1),
    "c_fc.bias": (0, 1),
    "c_proj.weight": (0, 1),
}


def split_of(key: str) -> tuple[int, int] | None:
    return SPLITS.get(".".join(key.split(".")[-2:]))


def shard(key: str, weight: Tensor, ranks: int) -> list[Tensor]:
    if not (split := split_of(key)):
        return [weight] * ranks
    axis, fused = split
    parts = weight.split(fused * ranks, axis)
    return [concatenate(parts[rank::ranks], axis) for rank in range(ranks)]


def merge(key: str, shards: list[Tensor]) -> Tensor:
    if not (split := split_of(key)):
        return shards[0]
    axis, fused = split
    return concatenate([part.split(fused, axis)[matrix] for matrix in range(fused) for part in shards], axis)


async def main(path: str, count: str, folder: str, address=...) -> None:
    weights, ranks = load_file(path), int(count)
    files = [Path(folder, f"rank{rank}.safetensors") for rank in range(ranks)]
    Path(folder).mkdir(parents=True, exist_ok=True)
    async with connect(address) as client:
        model = await client.keep({key: client.tensor(weight) for key, weight in weights.items()})
        shards = {key: shard(key, weight, ranks) for key, weight in model.items()}
        # Every rank's tensors get their names at one instant, so no reader finds half of a new version.
        group = {f"rank{rank}/{key}": parts[rank] for key, parts in shards.items() for rank in range(ranks)}
        published = await client.keep(group, prefix="resharded/", replace=True)
        for rank, file in enumerate(files):  # Each rank's own process could do this, with its own client.
            save_file(await client.read(await client.snapshot(f"resharded/rank{rank}/")), file)
        await client.delete(published)

        saved = [load_file(file) for file in files]
        merged = await client.read({key: merge(key, [client.tensor(rank[key]) for rank in saved]) for key in weights})
    for key, weight in weights.items():
        assert (merged[key].shape, merged[key].tobytes()) == (weight.shape, weight.tobytes()), key
    print(f"{len(weights)} tensors went to {ranks} ranks, and came back bit for bit")


if len(sys.argv) < 4:
    sys.exit(__doc__)
asyncio.run(main(*sys.argv[1:]))
