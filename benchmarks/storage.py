"""python -m benchmarks.storage [PART...] [--memory SIZE]

The parts are large, cold, appends, warm and start. Files go to the temporary folder.
"""

import argparse
import asyncio
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from benchmarks.harness import check, medians, noise, report, server, timed
from clsched.limits import KIB, MIB, format_size, parse_size
from clsched_client import connect

SELECTIONS = {
    "a plane across axis 0": np.s_[77],
    "a plane across axis 2": np.s_[:, :, 77],
    "a box": np.s_[:200, :200, :200],
}


def volume_of(nbytes: int) -> np.ndarray:
    """A cube of 12-bit noise, as a detector gives it."""
    side = -int(-((nbytes // 2) ** (1 / 3)) // 8) * 8
    return noise((side, side, side), np.uint16) >> 4


def zarr_store(path: Path, array: np.ndarray | None = None) -> Any:
    """It has no cache, so every read is cold. New ones have chunks of 64 x 64 x 64, under Zarr's default compressor."""
    spec: dict[str, Any] = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
    if array is None:
        return tensorstore.open(spec).result()
    grid = {"name": "regular", "configuration": {"chunk_shape": [64] * 3}}
    spec |= {"metadata": {"chunk_grid": grid, "codecs": ["bytes", "zstd"]}, "context": {"file_io_sync": False}}
    store = tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape).result()
    store.write(array).result()
    return store


async def large(folder: Path, memory: int) -> None:
    """A volume of four times the device's memory."""
    array = volume_of(4 * memory)
    store = zarr_store(folder / "large.zarr", array)
    with server("--data-root", str(folder), "--memory", str(memory)) as served:
        async with connect(served.address) as client:
            tensor, (device, *_) = await client.open("large.zarr"), await client.devices()
            small = client.tensor(array[:9, :9, :9])
            await client.read([small.max(0), small.downsample(4)])  # A CPU builds their kernels now.
            resting, peak = (served.process.memory_info().rss,) * 2

            async def measured(expression: Any, expected: np.ndarray) -> tuple[float, int]:
                nonlocal peak
                before, reading = (await client.devices())[0], asyncio.ensure_future(timed(expression.read()))
                while not (await asyncio.wait([reading], timeout=0.02))[0]:
                    peak = max(peak, served.process.memory_info().rss)
                check(reading.result()[1], expected)
                return reading.result()[0], (await client.devices())[0].bytes_uploaded - before.bytes_uploaded

            for axis, (name, at) in itertools.product(range(3), (("a first plane", 100), ("its neighbour", 101))):
                index = (*[slice(None)] * axis, at)
                seconds, nbytes = await measured(tensor[index], array[index])
                report(
                    f"{name} across axis {axis}", f"{seconds * 1e3:.0f} ms", f"{nbytes / array.nbytes:.1%} of the file"
                )
            for name, ours, theirs in (
                ("a projection", tensor.max(0), tensorstore.downsample(store, [len(array), 1, 1], "max")[0]),
                ("a preview at a quarter", tensor.downsample(4), tensorstore.downsample(store, [4] * 3, "mean")),
            ):
                baseline, expected = await timed(asyncio.to_thread(lambda each=theirs: each.read().result()))
                seconds, _ = await measured(ours, expected)
                measure = f"{name} of {format_size(array.nbytes)}"
                report(measure, f"{seconds:.2f} s", f"TensorStore {baseline:.2f} s", baseline / seconds)
            report(
                "the server's extra host memory", format_size(max(0, peak - resting - memory * (device.kind == "cpu")))
            )


async def cold(folder: Path, memory: int) -> None:
    """Each read is the first of a newly opened tensor. The files are in the kernel's cache."""
    array = volume_of(memory // 2)
    zarr_store(folder / "cold.zarr", array)
    with server("--data-root", str(folder), "--memory", str(memory)) as served:
        async with connect(served.address) as client:
            for name, index in (SELECTIONS | {"all of it": np.s_[...]}).items():
                times = []
                for _ in range(6):
                    tensor, store = await client.open("cold.zarr"), zarr_store(folder / "cold.zarr")
                    ours, result = await timed(tensor[index].read())
                    theirs, expected = await timed(store[index].read())
                    check(result, expected)
                    times.append((ours, theirs))
                    await tensor.delete()
                ours, theirs = np.median(times[1:], axis=0) * 1e3
                measure = f"cold Zarr of {format_size(array.nbytes)}, {name}"
                report(measure, f"{ours:.0f} ms", f"TensorStore {theirs:.0f} ms", theirs / ours)
    flags = "--state-dir", str(folder / "cold"), "--memory", str(memory)
    with server(*flags) as served:
        async with connect(served.address) as client:
            seconds, tensor = await timed(client.put(array, name="volume"))
            report(f"a durable put of {format_size(array.nbytes)}", f"{array.nbytes / seconds / 1e9:.2f} GB/s")
            for name, index in (SELECTIONS | {"all of it": np.s_[...]}).items():
                times = []
                for _ in range(6):
                    await (await client.zeros(memory * 5 // 8, np.uint8)).delete()  # It evicts the tensor.
                    ours, result = await timed(tensor[index].read())
                    theirs, expected = await timed(zarr_store(folder / "cold.zarr")[index].read())
                    check(result, expected)
                    times.append((ours, theirs))
                ours, theirs = np.median(times[1:], axis=0) * 1e3
                report(
                    f"evicted to the state directory, {name}",
                    f"{ours:.0f} ms",
                    f"TensorStore {theirs:.0f} ms",
                    theirs / ours,
                )


async def appends(folder: Path, memory: int) -> None:
    """2,000 frames fill nine tenths of the memory, while another client reads planes across them."""
    side = -int(-((0.9 * memory / 2000 / 2) ** 0.5))
    side += 2000 * 2 * side * side < 0.9 * memory
    frames = noise((2000, side, side), np.uint16)
    for how, flags in (("on the device", ()), ("durable", ("--state-dir", str(folder / "appends")))):
        with server("--memory", str(memory), *flags) as served:
            async with connect(served.address) as client, connect(served.address) as viewer:
                tensor, times = await client.zeros((0, side, side), np.uint16, name="movie"), []

                async def watch(viewer: Any = viewer) -> None:
                    for y in itertools.cycle(range(side)):
                        seen = await viewer.get("movie")
                        check(await seen[-50:, y].read(), frames[: len(seen)][-50:, y])

                watcher = asyncio.ensure_future(watch())
                for frame in frames:
                    seconds, tensor = await timed(tensor.append(frame[None]))
                    times.append(seconds * 1e3)
                if watcher.done():
                    raise SystemExit(f"a read failed: {watcher.exception()!r}")
                watcher.cancel()
                first, last = statistics.mean(times[:100]), statistics.mean(times[-100:])
                measure = f"the last 100 of 2,000 appends of {format_size(frames[0].nbytes)}, {how}"
                report(measure, f"{last:.2f} ms", f"the first 100 {first:.2f} ms", last / first)
                await tensor[:, 0].read()
                before = (await client.devices())[0].launches
                check(await tensor[:, 1].read(), frames[:, 1])
                launches = (await client.devices())[0].launches - before
                report(f"a plane across them, at {frames.nbytes / memory:.0%} of the memory", f"{launches} launches")


async def warm(folder: Path, memory: int) -> None:
    array = volume_of(memory // 4)
    with server("--memory", str(memory), "--state-dir", str(folder / "warm")) as served:
        async with connect(served.address) as client:
            tensors = [await client.put(array, name=name) for name in ("volume", None)]
            for name, select in (("a row", lambda t, at: t[at, at]), ("a plane", lambda t, at: t[:, at].T)):

                async def read(tensor: Any, select: Callable[..., Any] = select) -> None:
                    for at in range(50):
                        result = await select(tensor, at).read()
                    check(result, select(array, at))

                seconds = await medians({str(n): partial(read, each) for n, each in enumerate(tensors)}, 15)
                durable, other = (each / 50 * 1e3 for each in seconds.values())
                report(f"{name} of a durable tensor", f"{durable:.2f} ms", f"unnamed {other:.2f} ms", durable / other)


async def start(folder: Path, memory: int) -> None:
    flags, arrays = ("--state-dir", str(folder / "start"), "--memory", str(memory)), noise((10_000, KIB))
    with server(*flags) as served:
        async with connect(served.address) as client:
            for first in range(0, len(arrays), 1000):
                await client.keep({str(n): client.tensor(arrays[n]) for n in range(first, first + 1000)}, prefix="t/")
    for name, each in (("none", flags[2:]), ("10,000 stored tensors", flags)):
        began = time.perf_counter()
        with server(*each) as served:
            report(f"from starting to listening, with {name}", f"{time.perf_counter() - began:.2f} s")
            async with connect(served.address) as client:
                for tensor in (await client.tensors())[::500]:
                    check(await tensor.read(), arrays[int(tensor.name[2:])])


async def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--memory", type=parse_size, default=256 * MIB)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        parts = {each.__name__: partial(each, folder, options.memory) for each in (large, cold, appends, warm, start)}
        for part in options.parts or parts:
            await parts[part]()


if __name__ == "__main__":
    asyncio.run(main())
