"""python -m benchmarks.tiles [--memory SIZE] [--rounds N]

Transposes a .npy file of ten times the device's memory into the state directory, beside a plain read of that file and
a plain, flushed write of as many bytes. Each has one thread or eight, whichever is faster. The file is in the
kernel's cache.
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

from benchmarks.harness import check, noise, report, server, timed
from clsched.limits import MIB, format_size, parse_size
from clsched_client import connect

THREADS, PIECE_BYTES, PLANE = (1, 8), 8 * MIB, (1000, 1100)
ORDERS = (1, 0, 2), (2, 1, 0)


def plain_read(path: Path, threads: int) -> None:
    def read(first: int) -> None:
        memory = np.empty(PIECE_BYTES, np.uint8)
        for offset in range(first * PIECE_BYTES, path.stat().st_size, threads * PIECE_BYTES):
            os.preadv(file.fileno(), [memory], offset)

    with path.open("rb") as file, ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(threads)))


def plain_write(folder: Path, nbytes: int, threads: int) -> None:
    def write(number: int) -> None:
        with (folder / f"plain{number}").open("wb", buffering=0) as file:
            for _ in range(nbytes // PIECE_BYTES // threads):
                file.write(piece)
            os.fsync(file.fileno())

    piece = noise((PIECE_BYTES,))
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(write, range(threads)))


async def emptied(folder: Path) -> None:
    """Waits until the disk has finished with the last round's files."""
    for file in folder.glob("plain*"):
        file.unlink()
    while any(len(file.name) == 32 for file in (folder / "state").rglob("*")):
        await asyncio.sleep(0.05)
    os.sync()


async def main(folder: Path, memory: int, rounds: int) -> None:
    shape = -(-10 * memory // (2 * PLANE[0] * PLANE[1])), *PLANE
    array = np.lib.format.open_memmap(path := folder / "scan.npy", "w+", np.uint16, shape)
    for plane in array:
        plane[...] = noise(PLANE, np.uint16)
    array.flush()
    seconds = defaultdict(list)
    with server("--data-root", str(folder), "--state-dir", str(folder / "state"), "--memory", str(memory)) as served:
        async with connect(served.address) as client:
            for _ in range(rounds):
                for threads in THREADS:
                    await emptied(folder)
                    seconds["read", threads].append((await timed(asyncio.to_thread(plain_read, path, threads)))[0])
                    writing = asyncio.to_thread(plain_write, folder, array.nbytes, threads)
                    seconds["write", threads].append((await timed(writing))[0])
                for axes in ORDERS:
                    await emptied(folder)
                    took, kept = await timed((await client.open(path.name)).permute(axes).keep("turned"))
                    seconds[axes].append(took)
                    for index in itertools.permutations([7, slice(None, None, 97), slice(None)]):
                        check(await kept[index].read(), array.transpose(axes)[index])
                    await kept.delete()
    read, write = (min(statistics.median(seconds[kind, n]) for n in THREADS) for kind in ("read", "write"))
    for axes in ORDERS:
        ours, peers = statistics.median(seconds[axes]), f"reading {read:.2f} s, writing {write:.2f} s"
        report(f"{format_size(array.nbytes)} to the axes {axes}", f"{ours:.2f} s", peers, ours / max(read, write))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--memory", type=parse_size, default=256 * MIB)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(main(Path(name), options.memory, options.rounds))
