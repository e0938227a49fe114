"""python -m benchmarks.zarr_files [--size SIZE] [--memory SIZE] [--rounds N] [PART...]

First reads of Zarr through a server, and saving a pyramid, beside TensorStore on all cores. The parts are plain,
sharded, save and minio, which needs MinIO on the PATH. The volume is 12-bit noise in chunks of 64 x 64 x 64 under
zstd, in the kernel's cache.
"""

import argparse
import asyncio
import contextlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from benchmarks.harness import check, noise, report, server, timed
from clsched.limits import GIB, parse_size
from clsched_client import Client, connect
from tests.support import minio

ZSTD = ["bytes", {"name": "zstd", "configuration": {"level": 1}}]
READS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any] | None]] = {
    **{f"a plane across axis {axis}": (lambda t, a=axis: t[(*[slice(None)] * a, 77)], None) for axis in range(3)},
    "a box of 200^3": (lambda t: t[100:300, 100:300, 100:300], None),
    "all of it": (lambda t: t, None),
    "a projection": (lambda t: t.max(0), lambda t: tensorstore.downsample(t, [t.shape[0], 1, 1], "max")[0]),
    "a preview at a quarter": (lambda t: t.downsample(4), lambda t: tensorstore.downsample(t, [4] * 3, "mean")),
}


def spec_of(path: Path) -> dict[str, Any]:
    """It has no cache, so every read is a first one."""
    return {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}


def created(path: Path, shape: tuple[int, ...], *, sharded: bool) -> Any:
    sharding = {"name": "sharding_indexed", "configuration": {"chunk_shape": [64] * 3, "codecs": ZSTD}}
    grid = {"name": "regular", "configuration": {"chunk_shape": [128, 256, 256] if sharded else [64] * 3}}
    metadata = {"chunk_grid": grid, "codecs": [sharding] if sharded else ZSTD, "shape": shape, "data_type": "uint16"}
    return tensorstore.open(spec_of(path) | {"metadata": metadata}, create=True).result()


def show(measure: str, times: list[tuple[float, float]]) -> None:
    """The first round builds kernels. The ratio is of times."""
    ours, theirs = np.median(times[1:], axis=0) * 1e3
    report(measure, f"{ours:.0f} ms", f"TensorStore {theirs:.0f} ms", ours / theirs)


async def reads(client: Client, path: str, spec: dict[str, Any], rounds: int) -> None:
    for name, (ours, theirs) in READS.items():
        times = []
        for _ in range(rounds + 1):
            tensor, store = await client.open(path), await tensorstore.open(spec)
            seconds, result = await timed(ours(tensor).read())
            baseline, expected = await timed(asyncio.to_thread(lambda t=(theirs or ours)(store): t.read().result()))  # noqa: B008
            check(result, expected)
            times.append((seconds, baseline))
            del result, expected
            await tensor.delete()
        show(f"{path}: {name}", times)


async def save(client: Client, folder: Path, array: np.ndarray, rounds: int) -> None:
    """Both have the volume in their own memory, and both flush what they write."""
    tensor, times = await client.put(array, axes="zyx"), []

    async def theirs(count: int) -> None:
        levels = [tensorstore.downsample(tensorstore.array(array), [1 << n] * 3, "mean") for n in range(count)]
        stores = [created(folder / "theirs" / str(n), each.shape, sharded=True) for n, each in enumerate(levels)]
        for write in [store.write(level) for store, level in zip(stores, levels, strict=True)]:
            await write

    for _ in range(rounds + 1):
        seconds, _ = await timed(tensor.save("ours.ome.zarr"))
        count = len(list((folder / "ours.ome.zarr").glob("[0-9]*")))
        times.append((seconds, (await timed(theirs(count)))[0]))
        for level in range(count):
            pair = [await tensorstore.open(spec_of(folder / name / str(level))) for name in ("ours.ome.zarr", "theirs")]
            check(*[await each[::7].read() for each in pair])
        for name in ("ours.ome.zarr", "theirs"):
            shutil.rmtree(folder / name)
    show(f"saving a pyramid of {count} levels", times)


async def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--size", type=parse_size, default=GIB)
    parser.add_argument("--memory", help="the server's, for the reads")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    side = round((options.size / 2) ** (1 / 3) / 8) * 8
    array = noise((side, side, side), np.uint16) >> 4
    for part in options.parts or ("plain", "sharded", "save"):
        flags = ["--memory", options.memory] if options.memory and part != "save" else []
        async with contextlib.AsyncExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            spec = spec_of(folder / (path := f"{part}.zarr"))
            if part != "save":
                await created(folder / path, array.shape, sharded=part == "sharded").write(array)
            if part == "minio":
                spec["kvstore"] = minio.store_at(
                    await stack.enter_async_context(minio.serving(folder)), f"data/{path}/"
                )
                path, flags = f"store://{path}", [*flags, "--store", "store=s3://bucket/data"]
            served = stack.enter_context(server("--data-root", str(folder), "--writable", *flags))
            client = await stack.enter_async_context(connect(served.address))
            await (
                save(client, folder, array, options.rounds)
                if part == "save"
                else reads(client, path, spec, options.rounds)
            )


if __name__ == "__main__":
    asyncio.run(main())
