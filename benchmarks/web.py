"""A resident volume over HTTP, beside TensorStore, neuroglancer and static files: python -m benchmarks.web

The volume is a cube of uint16: a smooth pattern under 7 bits of noise, so that compressing it is real work. Every side
reads the same boxes of it, and every result is checked.
"""

import argparse
import asyncio
import os
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import numcodecs
import numpy as np
import tensorstore
import zarr
from aiohttp import web

from benchmarks.harness import check, listening, noise, report, server
from clsched.limits import MIB, format_size
from clsched_client import sync

CORES = len(os.sched_getaffinity(0))
CONNECTIONS = 6  # A browser opens this many to one host.
CHUNKS_BY_LEVEL = {"1": 192, "2": 48, "3": 12}
LEVEL_0_BYTES = 256 * MIB


def make_volume(side: int) -> np.ndarray:
    volume, wave = np.empty((side,) * 3, np.uint16), 1 + np.sin(np.linspace(0, 9, side))
    pattern, grain = (400 * np.outer(wave, wave)).astype(np.uint16), noise((2 * side * side,), np.uint16, 0) >> 9

    def fill(z: int) -> None:
        start = z * 7919 % pattern.size
        np.add(pattern + np.uint16(500 * wave[z]), grain[start : start + pattern.size].reshape(side, side), volume[z])

    with ThreadPoolExecutor(CORES) as threads:
        list(threads.map(fill, range(side)))
    return volume


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def downsampled(array: np.ndarray, factor: int) -> np.ndarray:
    return tensorstore.downsample(tensorstore.array(array, copy=False), [factor] * 3, "mean").read().result()


def last_level(url: str) -> np.ndarray:
    group = zarr.open_group(url, mode="r")
    return group[group.attrs["ome"]["multiscales"][0]["datasets"][-1]["path"]][...]


def overview(url: str, volume: np.ndarray) -> None:
    """It counts the metadata with its histogram, and all of the coarsest level. Nothing has read the volume before."""
    ours, level = timed(partial(last_level, url))
    factor, measure = len(volume) // len(level), f"The first overview, {list(level.shape)}"
    theirs, expected = timed(partial(downsampled, volume, factor))
    check(level, expected)
    report(measure, f"{1000 * ours:.0f} ms", f"TensorStore {1000 * theirs:.0f} ms", theirs / ours)
    with ThreadPoolExecutor(CORES) as threads:
        slabs = np.split(volume, len(level))
        theirs, parts = timed(lambda: list(threads.map(partial(downsampled, factor=factor), slabs)))
    check(np.concatenate(parts), expected)
    report(
        measure, f"{1000 * ours:.0f} ms", f"the same, in slabs on {CORES} threads {1000 * theirs:.0f} ms", theirs / ours
    )


async def fetch_all(urls: Sequence[str], decode: Callable[[bytes], Any]) -> tuple[float, list[Any]]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=CONNECTIONS), raise_for_status=True
    ) as session:

        async def fetch(url: str) -> Any:
            async with session.get(url) as response:
                return decode(await response.read())

        start = time.perf_counter()
        results = await asyncio.gather(*map(fetch, urls))
        return time.perf_counter() - start, results


def coarse_chunks(url: str, volume: np.ndarray) -> None:
    """LocalVolume sends raw bytes, which spares it its default zlib, and may go past its default of level 2."""
    import neuroglancer

    neuroglancer.local_volume.encode_raw = np.ndarray.tobytes  # Its own calls a method that NumPy has removed.
    neuroglancer.set_server_bind_address("127.0.0.1")
    local, viewer = neuroglancer.LocalVolume(volume, volume_type="image", max_downsampling=512), neuroglancer.Viewer()
    with viewer.txn() as state:
        state.layers["volume"] = neuroglancer.ImageLayer(source=local)
    peer = f"{viewer.get_viewer_url().partition('/v/')[0]}/neuroglancer/raw/{viewer.token}.{local.token}"

    group, random, totals = zarr.open_group(url, mode="r"), np.random.default_rng(0), np.zeros(3)
    for level in sorted(set(CHUNKS_BY_LEVEL) & set(group.array_keys())):
        array, factor = group[level], 2 ** int(level)
        positions = random.permutation(list(np.ndindex(array.cdata_shape)))[: CHUNKS_BY_LEVEL[level]]
        boxes = [(position * array.chunks, (position + 1) * array.chunks) for position in positions]
        own_urls = [f"{url}/{level}/c/{'/'.join(map(str, position))}" for position in positions]
        peer_urls = ["/".join([peer, *(",".join(map(str, each)) for each in ([factor] * 3, *box))]) for box in boxes]
        ours, chunks = asyncio.run(fetch_all(own_urls, numcodecs.Blosc().decode))
        theirs, peer_chunks = asyncio.run(fetch_all(peer_urls, bytes))

        sources = [volume[tuple(map(slice, start * factor, stop * factor))] for start, stop in boxes]
        with ThreadPoolExecutor(CORES) as threads:
            expected = list(threads.map(partial(downsampled, factor=factor), sources))
        for own, other, right in zip(chunks, peer_chunks, expected, strict=True):
            check(np.frombuffer(own, np.uint16), right.ravel())
            # neuroglancer rounds its means down.
            check(right.ravel() - np.frombuffer(other, np.uint16) <= 1, np.ones(right.size, bool))
        totals += (1, ours / len(boxes), theirs / len(boxes))
        report_rates(f"Random chunks of level {level}, {list(array.chunks)}", len(boxes), ours, theirs)
    report_rates("The same, with an equal number from each level", *totals)
    neuroglancer.stop()


def report_rates(measure: str, count: float, ours: float, theirs: float) -> None:
    report(measure, f"{count / ours:.0f} /s", f"LocalVolume {count / theirs:.1f} /s", theirs / ours)


def level_0(url: str, volume: np.ndarray, rounds: int) -> None:
    """The static chunks lie in the page cache, as clsched sends them and raw. Each side gets its best concurrency."""
    arrays = {"clsched": zarr.open_array(f"{url}/0", mode="r")}
    part = volume[: LEVEL_0_BYTES // volume[0].nbytes]
    with tempfile.TemporaryDirectory() as folder, listening("benchmarks.web", "--static", folder) as static:
        for name, compressors in (("compressed", arrays["clsched"].compressors), ("raw", None)):
            path = Path(folder, name)
            zarr.create_array(path, data=part, chunks=arrays["clsched"].chunks, compressors=compressors)
            arrays[name] = zarr.open_array(f"{static.address}/{name}", mode="r")
        rates = dict.fromkeys(arrays, 0.0)
        for concurrency in (10, 32):
            seconds: dict[str, list[float]] = {name: [] for name in arrays}
            for name in [*arrays] * rounds:
                with zarr.config.set({"async.concurrency": concurrency}):
                    took, result = timed(partial(arrays[name].__getitem__, slice(len(part))))
                check(result, part)
                seconds[name].append(took)
            rates = {name: max(rates[name], part.nbytes / statistics.median(seconds[name]) / 1e9) for name in arrays}
    for name in ("compressed", "raw"):
        measure, peer = (
            f"zarr-python reads {format_size(part.nbytes)} of level 0",
            f"static, {name} {rates[name]:.2f} GB/s",
        )
        report(measure, f"{rates['clsched']:.2f} GB/s", peer, rates["clsched"] / rates[name])


def serve_static(folder: str) -> None:
    application, listener = web.Application(), socket.create_server(("127.0.0.1", 0))
    application.router.add_static("/", folder)
    print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    web.run_app(application, sock=listener, access_log=None, print=None, shutdown_timeout=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=2048, choices=[256, 512, 1024, 2048], help="2048 makes 16 GiB")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--static", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.static:
        serve_static(options.static)
        return
    with ThreadPoolExecutor(1) as thread:
        making = thread.submit(make_volume, options.side)
        with (
            server() as served,
            sync.connect(served.address) as client,
            listening("clsched", "web", "--server", served.address) as site,
        ):
            # A small tensor goes first, so that no figure counts the imports and connections of a new process.
            client.put(make_volume(256), name="small")
            last_level(f"{site.address}ome/small.zarr")
            client.put(volume := making.result(), name="volume")
            print(f"{format_size(volume.nbytes)} on {client.devices()[0].name}, with {CORES} cores", flush=True)
            url = f"{site.address}ome/volume.zarr"
            overview(url, volume)
            coarse_chunks(url, volume)
            level_0(url, volume, options.rounds)


if __name__ == "__main__":
    main()
