"""python -m benchmarks.remote [--scale N]

Whole calls on a resident 1 GiB volume, beside NumPy and TensorStore with the volume in the client's own memory.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorstore

from benchmarks.harness import check, noise, report, server
from benchmarks.kernels.peers import array_program
from clsched_client import sync

WINDOW = {"scale": 0.0625, "offset": -10.0, "dtype": "uint8"}


def median_seconds(run: Callable[[], Any]) -> tuple[float, Any]:
    """Of the runs that fit in half a second. The first is left out, unless it is the only one."""
    seconds: list[float] = []
    while sum(seconds) < 0.5 or (len(seconds) == 1 and seconds[0] < 1):
        start, result = time.perf_counter(), run()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:] or seconds), result


def main(client: sync.Client, scale: int) -> None:
    array = noise((536 // scale, 1000, 1000), np.uint16)
    volume, stored = client.put(array), tensorstore.array(array, copy=False)

    def shrunk(factors: list[int], method: str) -> dict[str, Callable[[], Any]]:
        return {
            "NumPy": lambda: array_program(np, array, "downsample", {"factors": factors, "method": method}),
            "TensorStore": lambda: tensorstore.downsample(stored, factors, method).read().result(),
        }

    def counted() -> Any:
        """np.histogram takes about five times as long."""
        return sum(np.bincount(rows >> 8, minlength=256) for rows in array.reshape(-1, 50_000))

    projection = shrunk([len(array), 1, 1], "max") | {"NumPy": lambda: array.max(0)}
    cases = {
        "maximum projection along z": (volume.max(0), projection),
        "mean along x": (volume.mean(2), {"NumPy": lambda: array.mean(2)}),
        "half-size copy": (volume.downsample(2), shrunk([2, 2, 2], "mean")),
        "eighth-size preview": (volume.downsample(8), shrunk([8, 8, 8], "mean")),
        "histogram": (volume.histogram(256, (0, 65536)), {"NumPy": counted}),
        "windowed plane across x": (
            volume[:, :, 500].rescale(**WINDOW),
            {"NumPy": lambda: array_program(np, array[:, :, 500], "rescale", WINDOW)},
        ),
    }
    for name, (tensor, peers) in cases.items():
        tensor.read()
        ours, result = median_seconds(tensor.read)
        for who, peer in peers.items():
            theirs, expected = median_seconds(peer)
            check(result, expected.reshape(result.shape))
            report(name, f"{ours * 1e3:.2f} ms", f"{who} {theirs * 1e3:.1f} ms", theirs / ours)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--scale", type=int, default=1, help="divides the size, for a small machine")
    arguments = parser.parse_args()
    with server() as served, sync.connect(served.address) as connected:
        main(connected, arguments.scale)
