"""python -m benchmarks.release CHECKOUT [MEASURE...] [--rounds N]

Small jobs with this client and server, taking turns with those of another checkout, such as the last release.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import check, noise, report, server, timed
from clsched_client import connect

PROCESSES = 2  # Of each version. Processes differ by some percent, with where their memory lies.
SIDE, IN_FLIGHT = 256, 128
VOLUME = noise((SIDE,) * 3, np.uint16, seed=0)

Case = tuple[Any, Callable[[], np.ndarray]]
"""An expression, and what gives NumPy's answer."""


class Measures:
    """Each public method gives the seconds of one job."""

    def __init__(self, client: Any, volume: Any) -> None:
        self._client, self._volume, self._random = client, volume, np.random.default_rng()

    async def lone_read(self) -> float:
        return await self._one_by_one([self._view(np.s_[z, y : y + 2]) for z, y in self._origins(200, 2)])

    async def lone_plane(self) -> float:
        return await self._one_by_one([self._view(np.s_[:, y]) for (y,) in self._origins(100, 1)])

    async def five_kinds(self) -> float:
        kinds = itertools.cycle([self._plane, self._transposed, self._reduced, self._rescaled, self._taken])
        return await self._in_flight([next(kinds)(*origin) for origin in self._origins(5 * IN_FLIGHT, 3)])

    async def one_shape(self) -> float:
        return await self._in_flight([self._view(np.s_[z, y : y + 2]) for z, y in self._origins(16 * IN_FLIGHT, 2)])

    async def one_shape_unmerged(self) -> float:
        """The client merges no reads that ask for their times."""
        cases = [self._view(np.s_[z, y : y + 2]) for z, y in self._origins(6 * IN_FLIGHT, 2)]
        return await self._in_flight(cases, on_times=lambda times: None)

    async def one_shot(self) -> float:
        arrays = [VOLUME[z, :16, :32].copy() for (z,) in self._origins(6 * IN_FLIGHT, 1)]
        return await self._in_flight([(self._client.tensor(array).T, array.transpose) for array in arrays])

    async def patches_repeated(self) -> float:
        return await self._one_by_one([self._patches()] * 30)

    async def patches_new(self) -> float:
        return await self._one_by_one([self._patches() for _ in range(30)])

    async def take_repeated(self) -> float:
        return await self._one_by_one([self._rows(1024)] * 30)

    async def take_new(self) -> float:
        return await self._one_by_one([self._rows(1024) for _ in range(30)])

    async def small_keep(self) -> float:
        return statistics.median([(await timed(self._volume[z].T.keep("kept", replace=True)))[0] for z in range(50)])

    async def append(self) -> float:
        movie = await self._client.zeros((0, SIDE, SIDE), np.uint16, name="movie", replace=True)
        return statistics.median([(await timed(movie.append(frame[None])))[0] for frame in VOLUME[:50]])

    async def plane_across_appends(self) -> float:
        await self.append()
        movie = await self._client.get("movie")
        return await self._one_by_one([(movie[:, y], lambda y=y: VOLUME[:50, y]) for (y,) in self._origins(50, 1)])

    async def sent_with_the_job(self) -> float:
        return await self._one_by_one([(self._client.tensor(VOLUME[:32]).T, VOLUME[:32].transpose)] * 10)

    def _origins(self, count: int, rank: int) -> list[list[int]]:
        return self._random.integers(0, SIDE - 64, (count, rank)).tolist()

    def _view(self, index: Any) -> Case:
        return self._volume[index], lambda: VOLUME[index]

    def _plane(self, z: int, y: int, x: int) -> Case:
        return self._view(np.s_[z : z + 64, y, x : x + 64])

    def _transposed(self, z: int, y: int, x: int) -> Case:
        index = np.s_[z : z + 16, y : y + 16, x : x + 16]
        return self._volume[index].T, lambda: VOLUME[index].T

    def _reduced(self, z: int, y: int, x: int) -> Case:
        index = np.s_[z : z + 16, y : y + 32, x : x + 32]
        return self._volume[index].max(0), lambda: VOLUME[index].max(0)

    def _rescaled(self, z: int, y: int, x: int) -> Case:
        index, scale = np.s_[z, y : y + 32, x : x + 32], np.float32(self._random.random())
        return self._volume[index].rescale(scale, z), lambda: VOLUME[index] * scale + np.float32(z)

    def _taken(self, *_: int) -> Case:
        return self._rows(16)

    def _rows(self, count: int) -> Case:
        rows = self._random.integers(0, SIDE * SIDE, count)
        return self._volume.reshape(-1, SIDE).take(rows, 0), lambda: VOLUME.reshape(-1, SIDE)[rows]

    def _patches(self) -> Case:
        origins, windows = np.array(self._origins(1024, 3)), np.lib.stride_tricks.sliding_window_view(VOLUME, (8, 8, 8))
        return self._volume.patches(origins, (8, 8, 8)), lambda: windows[tuple(origins.T)]

    async def _one_by_one(self, cases: list[Case]) -> float:
        seconds, results = zip(*[await timed(tensor.read()) for tensor, _ in cases], strict=True)
        for result, (_, expected) in zip(results, cases, strict=True):
            check(result, expected())
        return statistics.median(seconds)

    async def _in_flight(self, cases: list[Case], **options: Any) -> float:
        left, results = enumerate(cases), {}

        async def work() -> None:
            for number, (tensor, _) in left:
                results[number] = await tensor.read(**options)

        seconds, _ = await timed(asyncio.gather(*(work() for _ in range(IN_FLIGHT))))
        for number, (_, expected) in enumerate(cases):
            check(results[number], expected())
        return seconds / len(cases)


async def measure_on_demand() -> None:
    """Runs in the process of one version. It reads the names of measures, and prints their seconds."""
    with server("--memory", "1GiB") as served:
        async with connect(served.address) as client:
            measures = Measures(client, await client.put(VOLUME))
            while name := (await asyncio.to_thread(sys.stdin.readline)).strip():
                print(await getattr(measures, name)(), flush=True)


def compare(checkout: Path, names: list[str], rounds: int) -> None:
    def ask(process: Any, name: str) -> float:
        print(name, file=process.stdin, flush=True)
        return 1e6 * float(process.stdout.readline())

    with contextlib.ExitStack() as stack:
        processes, medians = [], {}
        for root in (checkout, Path(__file__).parent.parent) * PROCESSES:
            environment = os.environ | {"PYTHONPATH": f"{root}:{root}/client:{os.getenv('PYTHONPATH', '')}"}
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes.append(
                stack.enter_context(subprocess.Popen([sys.executable, __file__], cwd=root, env=environment, **pipes))
            )
        times = [{name: [ask(process, name) for process in processes] for name in names} for _ in range(rounds + 1)]
        for name in names:
            theirs, ours = (statistics.median(us for each in times[1:] for us in each[name][n::2]) for n in range(2))
            report(name.replace("_", " "), f"{ours:.0f} us", f"{checkout.name} {theirs:.0f} us", ours / theirs)
            medians[name] = ours
            if repeat := medians.get(name.replace("_new", "_repeated")) if name.endswith("_new") else None:
                report(name.replace("_", " "), f"{ours:.0f} us", f"its repeat {repeat:.0f} us", ours / repeat)


if __name__ == "__main__" and not __package__:
    asyncio.run(measure_on_demand())
elif __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("measures", nargs="*", default=[name for name in vars(Measures) if not name.startswith("_")])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    compare(options.checkout.absolute(), options.measures, options.rounds)
