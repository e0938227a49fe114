"""python -m benchmarks.whole_jobs [--size SIZE] [--memory SIZE] [--rounds N] [JOB...]

Users' jobs from file to file, and to the training step: sinograms, deskew, pyramid and patches. Each peer has all
cores, and writes the same chunks with the same codec.
"""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import tensorstore
import zarr
from scipy import ndimage
from scipy.spatial.transform import Rotation

from benchmarks.harness import check, noise, report, server
from benchmarks.resampling import about, check_near, compare
from benchmarks.zarr_files import created, spec_of
from clsched.limits import GIB, parse_size
from clsched_client import sample, sync

CORES = len(os.sched_getaffinity(0))
SHEAR = np.array([[1, 0, 0, 0], [-0.7, 1, 0, 0], [0, 0, 1, 0]])
Peer = Callable[[Any, list[Any]], object]
"""It takes the input and the arrays to write, as TensorStore has them."""


class Job(NamedTuple):
    ours: Callable[[sync.Tensor], sync.Tensor]
    output: str
    peers: dict[str, Peer]
    tolerance: float


def by_slabs(compute: Callable[[Any, slice], np.ndarray], threads: int = CORES) -> Peer:
    """Each slab is a row of the output's chunks."""

    def run(source: Any, targets: list[Any]) -> None:
        (target,), step = targets, targets[0].chunk_layout.write_chunk.shape[0]
        slabs = [slice(start, min(start + step, target.shape[0])) for start in range(0, target.shape[0], step)]
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda slab: target[slab].write(compute(source, slab)).result(), slabs))

    return run


def sinograms(shape: tuple[int, ...], gpu: bool) -> Job:
    dark, flat = (noise(shape[1:], np.uint16) >> 12).astype("f4") - 16, np.full(shape[1:], 4200, "f4")

    def corrected(scan: Any, rows: slice = slice(None), move: Any = np.asarray) -> Any:
        low, high = move(dark[rows]), move(flat[rows])
        return (-np.log((scan - low) / (high - low))).transpose(1, 0, 2)

    def in_dask(source: Any, targets: list[Any]) -> None:
        scan, target = da.from_zarr(source.kvstore.path), zarr.open_array(targets[0].kvstore.path)
        da.store(corrected(scan).rechunk(target.chunks), target, lock=False)

    peers = {"Dask": in_dask, "TensorStore and NumPy": by_slabs(lambda t, s: corrected(t[:, s].read().result(), s))}
    if gpu:
        from cupy import asarray

        on_card = by_slabs(lambda t, s: corrected(asarray(t[:, s].read().result()), s, asarray).get())
        peers["TensorStore and CuPy"] = on_card
    return Job(corrected, "ours.zarr", peers, 1e-4)


def deskew(shape: tuple[int, ...], gpu: bool) -> Job:
    plane = shape[1] + round(0.7 * shape[0]), shape[2]

    def sheared(transform: Any, move: Any, source: Any, slab: slice) -> Any:
        matrix, part = SHEAR.copy(), move(source[slab].read().result())
        matrix[1, 3] = SHEAR[1, 0] * slab.start
        return transform(part, move(matrix), 0, (len(part), *plane), None, 1, "grid-constant")

    peers = {"TensorStore and SciPy": by_slabs(partial(sheared, ndimage.affine_transform, np.asarray))}
    if gpu:
        from cupy import asarray
        from cupyx.scipy.ndimage import affine_transform

        peers["TensorStore and CuPy"] = by_slabs(lambda t, s: sheared(affine_transform, asarray, t, s).get())
    return Job(lambda stack: stack.resample(SHEAR, (shape[0], *plane)), "ours.zarr", peers, 1)


def pyramid(shape: tuple[int, ...], gpu: bool) -> Job:
    def in_tensorstore(source: Any, targets: list[Any]) -> None:
        """Each level comes from the one before it, which is quicker and rounds again."""
        for level in targets:
            level.write(source).result()
            source = tensorstore.downsample(level, [2, 2, 2], "mean")

    return Job(lambda volume: volume, "ours.ome.zarr", {"TensorStore": in_tensorstore}, 2)


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def arrays_in(output: Path) -> list[Any]:
    return [tensorstore.open(spec_of(path)).result() for path in sorted(output.glob("[0-9]*")) or [output]]


def run_peer(peer: Peer, folder: Path, ours: list[Any], tolerance: float) -> float:
    specs = [
        spec_of(folder / "theirs" / str(n)) | {"metadata": a.spec().to_json()["metadata"]} for n, a in enumerate(ours)
    ]
    theirs = [tensorstore.open(spec, create=True).result() for spec in specs]
    seconds = seconds_of(partial(peer, *arrays_in(folder / "input.zarr"), theirs))
    for pair in zip(ours, theirs, strict=True):
        mine, other = (each[len(each.domain[0]) // 3].read().result().astype("f8") for each in pair)
        check(np.abs(mine - other)[:-1, :-1].max() <= tolerance, True)
    shutil.rmtree(folder / "theirs")
    return seconds


def file_to_file(client: sync.Client, folder: Path, name: str, job: Job, rounds: int) -> None:
    def ours() -> None:
        job.ours(tensor := client.open("input.zarr", axes="zyx")).save(job.output)
        tensor.delete()

    times = []
    for number in range(rounds + 1):  # The first round builds kernels, so it has only those who have some.
        own, arrays = seconds_of(ours), arrays_in(folder / job.output)
        peers = [peer for who, peer in job.peers.items() if number or "CuPy" in who]
        times.append([own, *(run_peer(peer, folder, arrays, job.tolerance) for peer in peers)])
        shutil.rmtree(folder / job.output)
    own, *others = np.median(times[1:], axis=0)
    for peer, seconds in zip(job.peers, others, strict=True):
        report(name, f"{own:.2f} s", f"{peer} {seconds:.2f} s", seconds / own)


def patches(rounds: int) -> None:
    """Into host memory. `benchmarks.resampling` has the same into CUDA memory, beside PyTorch."""
    rng, shape, steps = np.random.default_rng(0), (96, 96, 96), 3
    arrays = [noise(tuple(rng.integers(100, 140, 3)), np.int16) >> 4 for _ in range(200)]

    def draw() -> tuple[np.ndarray, np.ndarray]:
        which, turns = rng.integers(len(arrays), size=32), Rotation.random(32, rng=rng).as_matrix()
        centres = [np.divide(arrays[n].shape, 2) for n in which]
        return which, np.stack([about(turn, centre, shape) for turn, centre in zip(turns, centres, strict=True)])

    def in_scipy(n: int, matrix: np.ndarray) -> np.ndarray:
        return (ndimage.affine_transform(arrays[n], matrix, 0, shape, "f4", 1, "grid-constant") - 40) / 1024

    with server() as served, sync.connect(served.address) as client, ThreadPoolExecutor(CORES) as pool:
        tensors = [client.put(array) for array in arrays]

        def batch(which: np.ndarray, matrices: np.ndarray) -> sync.Tensor:
            return (sample(tensors, which, matrices, shape, dtype="float32") - 40) / 1024

        def ours() -> None:
            for _ in client.prefetch(batch(*draw()) for _ in range(steps)):
                pass

        which, matrices = draw()
        check_near(batch(which, matrices).read()[5] * 1024 + 40, arrays[which[5]], matrices[5])
        peers = {"SciPy": lambda: [np.stack(list(pool.map(in_scipy, *draw()))) for _ in range(steps)]}
        compare(f"{steps} batches of 32 turned patches of 96^3", ours, peers, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("jobs", nargs="*", default=["sinograms", "deskew", "pyramid", "patches"])
    parser.add_argument("--size", type=parse_size, default=GIB)
    parser.add_argument("--memory", help="the server's, for the jobs from file to file")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    shape = (round((options.size / 2) ** (1 / 3) / 8) * 8,) * 3
    with tempfile.TemporaryDirectory() as root:
        created((folder := Path(root)) / "input.zarr", shape, sharded=False).write(noise(shape, "u2") >> 4).result()
        flags = "--data-root", root, "--writable", *(["--memory", options.memory] if options.memory else [])
        with server(*flags) as served, sync.connect(served.address) as client:
            for make in (each for each in (sinograms, deskew, pyramid) if each.__name__ in options.jobs):
                file_to_file(
                    client, folder, make.__name__, make(shape, client.devices()[0].kind == "gpu"), options.rounds
                )
    if "patches" in options.jobs:
        patches(options.rounds)


if __name__ == "__main__":
    main()
