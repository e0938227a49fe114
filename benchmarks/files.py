"""Loading a cached file, beside a plain threaded read of it: python -m benchmarks.files

Both sides fill memory that they have used before, as the server's pool gives it, and a second line has the plain read
into new memory, as a program gets it. The plain read has four or eight threads, whichever is faster. The sides take
turns, and each figure is the median.
"""

import argparse
import asyncio
import itertools
import os
import statistics
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import safetensors.numpy

from benchmarks.harness import check, noise, report, server, timed
from clsched.limits import MIB, format_size, parse_size
from clsched_client import Client, connect

THREADS, PIECE_BYTES = (4, 8), 4 * MIB


def plain_read(path: Path, out: np.ndarray, threads: ThreadPoolExecutor) -> None:
    with path.open("rb") as file:
        starts = range(0, len(out), PIECE_BYTES)
        list(threads.map(lambda at: os.preadv(file.fileno(), [out[at : at + PIECE_BYTES]], at), starts))


async def compare(client: Client, path: Path, arrays: dict[str, np.ndarray], rounds: int) -> None:
    size = path.stat().st_size
    used, seconds = np.ones(size, np.uint8), defaultdict(list)
    pools = {count: ThreadPoolExecutor(count) for count in THREADS}
    for number in range(rounds + 1):
        took, tensors = await timed(client.load_all(path.name, None))
        seconds["load", 0].append(took)
        for key, array in arrays.items() if number == rounds else ():
            check(await tensors[key].read(), array)
        await client.delete(tensors)
        for kind, count in itertools.product(("used", "new"), THREADS):
            out = used if kind == "used" else np.empty(size, np.uint8)
            seconds[kind, count].append((await timed(asyncio.to_thread(plain_read, path, out, pools[count])))[0])
    check(used, np.fromfile(path, np.uint8))
    rates = defaultdict(float)
    for (kind, _), times in seconds.items():
        rates[kind] = max(rates[kind], size / statistics.median(times[1:]) / 1e9)
    for kind in ("used", "new"):
        measure = f"{path.name}, {format_size(size)} in {len(arrays)} tensors"
        peer = f"plain read into {kind} memory {rates[kind]:.2f} GB/s"
        report(measure, f"{rates['load']:.2f} GB/s", peer, rates["load"] / rates[kind])


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default="1GiB")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    array = noise((64, options.size // 128), np.uint16)
    weights = {f"layer{number}": row for number, row in enumerate(array)}
    with tempfile.TemporaryDirectory() as folder:
        np.save(volume := Path(folder, "volume.npy"), array)
        safetensors.numpy.save_file(weights, model := Path(folder, "model.safetensors"))
        os.sync()
        with server("--data-root", folder, "--memory", str(2 * options.size)) as served:
            async with connect(served.address) as client:
                await compare(client, volume, {"": array}, options.rounds)
                await compare(client, model, weights, options.rounds)


if __name__ == "__main__":
    asyncio.run(main())
