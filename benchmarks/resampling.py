"""python -m benchmarks.resampling [MEASURE...]

Whole calls that resample, beside SciPy on a CPU, and beside CuPy and PyTorch on a GPU. The peers have the data in their
own process. The measures are `volumes`, `planes`, and on a GPU `batches` and `training`.
"""

import itertools
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from benchmarks.harness import check, noise, report, server
from clsched_client import sample, sync

BATCH, PATCH, VOLUMES = 32, (96, 96, 96), 200
STEP_SECONDS, STEPS = 0.05, 60

rng = np.random.default_rng(0)


def medians(runs: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """In milliseconds. The runs take turns, and the first round is left out."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _, (name, run) in itertools.product(range(rounds + 1), runs.items()):
        start = time.perf_counter()
        run()
        times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(each[1:]) for name, each in times.items()}


def compare(measure: str, ours: Callable[[], Any], peers: dict[str, Callable[[], Any]], rounds: int) -> None:
    times = medians({"": ours, **peers}, rounds)
    for name in peers:
        report(measure, f"{times['']:.2f} ms", f"{name} {times[name]:.2f} ms", times[name] / times[""])


def about(linear: np.ndarray, centre: Any, shape: tuple[int, ...]) -> np.ndarray:
    """The matrix that puts the middle of a result of that shape at the centre."""
    return np.column_stack([linear, centre - linear @ np.subtract(shape, 1) / 2])


def check_near(result: np.ndarray, array: np.ndarray, matrix: np.ndarray) -> None:
    """Compares some samples with SciPy's, to the rounding of an integer."""
    indices = rng.integers(result.shape, size=(2000, result.ndim)).T
    expected = ndimage.map_coordinates(array, matrix @ [*indices, np.ones(2000)], "f8", 1, "grid-constant")
    check(abs(result[tuple(indices)] - expected).max() < 0.55, True)


def in_pytorch(volume: Any, matrix: np.ndarray, shape: tuple[int, ...]) -> Any:
    """Its grids count from -1 to 1, with the last axis first, and it interpolates only floats."""
    import torch

    linear = matrix[:, :3] * np.subtract(shape, 1) / 2
    theta = np.column_stack([linear, linear.sum(1) + matrix[:, 3]]) * 2 / np.subtract(volume.shape, 1)[:, None]
    theta = torch.tensor((theta - [0, 0, 0, 1])[None, ::-1, [2, 1, 0, 3]].astype("f4"), device=volume.device)
    grid = torch.nn.functional.affine_grid(theta, [1, 1, *shape], align_corners=True)
    return torch.nn.functional.grid_sample(volume[None, None].float(), grid, align_corners=True)[0, 0]


def gpu_peers(array: np.ndarray, matrix: np.ndarray, shape: tuple[int, ...]) -> dict[str, Callable[[], Any]]:
    import cupy
    import torch
    from cupyx.scipy.ndimage import affine_transform

    own, out, on_card = cupy.asarray(array), cupy.empty(shape, array.dtype), cupy.asarray(matrix)
    volume, target = torch.from_dlpack(own), cupy.empty_like(own)
    check_near(in_pytorch(volume, matrix, shape).cpu().numpy() / 8, array / np.float32(8), matrix)
    peers = {
        "CuPy": lambda: affine_transform(own, on_card, 0, shape, out, 1, "grid-constant"),
        "PyTorch": lambda: in_pytorch(volume, matrix, shape).to(volume.dtype),
        "a copy of the source": lambda: cupy.copyto(target, own),
    }
    return {name: lambda peer=peer: (peer(), torch.cuda.synchronize()) for name, peer in peers.items()}


def volumes(client: sync.Client, gpu: bool) -> None:
    side = 768 if gpu else 256
    cube, stack = (side,) * 3, (side, side // 2, side)
    turn = about(Rotation.from_rotvec([0.3, 0.4, 0.5]).as_matrix(), (side - 1) / 2, cube)
    deskew, deskewed = np.array([[1, 0, 0, 0], [-0.7, 1, 0, 0], [0, 0, 1, 0]]), (side, side * 6 // 5, side)
    cases = [("turned", "f4", cube, turn, cube), ("turned", "u2", cube, turn, cube)]
    for name, dtype, source, matrix, shape in [*cases, ("deskewed", "u2", stack, deskew, deskewed)]:
        volume = client.put(array := (noise(source, np.uint16) >> 4).astype(dtype))
        check_near(volume.resample(matrix, shape).read(), array, matrix)
        kept: list[sync.Tensor] = []

        def ours(tensor: sync.Tensor = volume.resample(matrix, shape), kept: list[Any] = kept) -> None:  # noqa: B008
            kept.append(tensor.keep())

        on_host = {"SciPy": partial(ndimage.affine_transform, array, matrix, 0, shape, None, 1, "grid-constant")}
        peers = gpu_peers(array, matrix, shape) if gpu else on_host
        client.delete([volume.resample(matrix, shape).keep() for _ in range(8)])  # The pool then has the memory.
        compare(f"{side}^3 of {array.dtype}, {name} and kept", ours, peers, 7 if gpu else 3)
        if gpu:  # Taking turns leaves the server idle before each call, and never the peers.
            client.delete([kept.pop() for _ in range(len(kept))])
            own, theirs = (medians({"": run}, 7)[""] for run in (ours, peers["CuPy"]))
            report("the same, each right after the last", f"{own:.2f} ms", f"CuPy {theirs:.2f} ms", theirs / own)
        client.delete([volume, *kept])


def planes(client: sync.Client, gpu: bool) -> None:
    volume, shape = client.put(array := noise((1024 if gpu else 256, 1024, 1024), np.uint16) >> 4), (1024, 1024)

    def matrix() -> np.ndarray:
        return about(Rotation.random(rng=rng).as_matrix()[:, :2], np.divide(array.shape, 2), shape)

    check_near(volume.resample(own := matrix(), shape).read(), array, own)
    matrices = iter([matrix() for _ in range(101)])
    along = {"a plane along an axis": lambda: volume[int(rng.integers(len(array)))].read()}
    compare("a new oblique plane of 1024 x 1024", lambda: volume.resample(next(matrices), shape).read(), along, 100)
    volume.delete()


class Training:
    def __init__(self, client: sync.Client) -> None:
        import torch

        self.arrays = [noise(tuple(rng.integers(128, 224, 3)), np.int16) >> 4 for _ in range(VOLUMES)]
        self.tensors = [client.put(array) for array in self.arrays]
        self.own = [torch.from_numpy(array).cuda().float() for array in self.arrays]
        self.draws = itertools.cycle([self._draw() for _ in range(100)])

    def _draw(self) -> tuple[np.ndarray, np.ndarray]:
        which, turns = rng.integers(VOLUMES, size=BATCH), Rotation.random(BATCH, rng=rng).as_matrix()
        centres = [rng.uniform(0.3, 0.7, 3) * self.arrays[n].shape for n in which]
        return which, np.stack([about(turn, centre, PATCH) for turn, centre in zip(turns, centres, strict=True)])

    def ours(self, which: np.ndarray, matrices: np.ndarray) -> sync.Tensor:
        return (sample(self.tensors, which, matrices, PATCH, dtype="float32") - 40) / 1024

    def theirs(self, which: np.ndarray, matrices: np.ndarray) -> Any:
        import torch

        patches = [in_pytorch(self.own[n], each, PATCH) for n, each in zip(which, matrices, strict=True)]
        return torch.stack(patches).sub_(40).div_(1024)


def batches(client: sync.Client, gpu: bool) -> None:
    import torch

    data, out = Training(client), client.cuda_array((BATCH, *PATCH), "float32")
    data.ours(*(draw := next(data.draws))).read(out=out)
    check(torch.allclose(torch.from_dlpack(out), data.theirs(*draw), atol=1e-3), True)

    def ours() -> None:
        data.ours(*next(data.draws)).read(out=out)

    peers = {"PyTorch": lambda: (data.theirs(*next(data.draws)), torch.cuda.synchronize())}
    compare(f"{BATCH} turned, normalised patches of 96^3", ours, peers, 30)
    start = time.process_time()
    for _ in range(200):
        ours()
    report("the client's CPU time for one of those batches", f"{(time.process_time() - start) * 5:.2f} ms")
    client.delete(data.tensors)


def training(client: sync.Client, gpu: bool) -> None:
    import torch

    data, weights = Training(client), torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")

    def step(batch: Any, products: int) -> None:
        torch.from_dlpack(batch).sum()
        for _ in range(products):
            weights @ weights

    def loop(source: Any, products: int) -> None:
        for batch in source:
            step(batch, products)
        torch.cuda.synchronize()

    fixed = data.theirs(*next(data.draws))
    products = round(STEP_SECONDS * 1e3 * 500 / medians({"": lambda: loop([fixed], 500)}, 3)[""])

    def fed() -> None:
        loop(client.prefetch((data.ours(*next(data.draws)) for _ in range(STEPS)), cuda=True), products)

    compare(
        f"{STEPS} training steps with prefetch", fed, {"one batch reused": lambda: loop([fixed] * STEPS, products)}, 2
    )
    client.delete(data.tensors)


def main() -> None:
    measures = {each.__name__: each for each in (volumes, planes, batches, training)}
    with server("--shared-memory", "--memory", "24GiB") as served, sync.connect(served.address) as client:
        gpu = client.devices()[0].kind == "gpu"
        for name in sys.argv[1:] or list(measures)[: 4 if gpu else 2]:
            measures[name](client, gpu)


if __name__ == "__main__":
    main()
