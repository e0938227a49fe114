"""python -m benchmarks.scheduler [--timeline PICTURE] [--fairness]

On a GPU: urgent reads beside bulk work, bulk throughput, and fairness. On a CPU: overtaking and cancelling a backlog.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Clients, check, noise, report, server, timed
from benchmarks.loads import Load, permutes, start_loads, transfers
from clsched import Permute, TensorInfo, TensorPack, Tile
from clsched.device import open_devices
from clsched.limits import GIB, MIB
from clsched.queue.policy import Lane
from clsched_client import Client, connect

SECONDS = 6
CUBE, REPEATS = (512, 512, 512), (2, 4, 4)  # of uint16: 256 MiB, and tiled to 8 GiB


class Bench:
    def __init__(self, address: str, client: Client, cube: np.ndarray, pool: Clients) -> None:
        self.address, self.client, self.cube, self.pool = address, client, cube, pool

    async def urgent_reads(self, seconds: float) -> np.ndarray:
        """About 150 a second, as from a few viewers. Gives each one's milliseconds: in all, queued, on the device."""
        volume, latencies, times, until = await self.client.get("cube"), [], [], time.monotonic() + seconds
        while time.monotonic() < until:
            y = random.randrange(CUBE[1])
            latency, plane = await timed(volume[:, y, :].read(priority="high", on_times=times.append))
            latencies.append((latency, times[-1].queued, times[-1].kernel + times[-1].download))
            check(plane, self.cube[:, y, :])
            await asyncio.sleep(0.005)
        return np.array(latencies) * 1e3

    async def under(self, loads: list[Load], seconds: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each load's bytes a second, first alone and then beside urgent reads; and those reads' latencies.

        The two conditions alternate, so that a load's slow swings fall on both.
        """
        stop = await start_loads(self.pool, self.address, loads)
        marks, latencies = [time.monotonic()], []
        for _ in range(10):
            await asyncio.sleep(seconds / 10)
            marks.append(time.monotonic())
            latencies.append(await self.urgent_reads(seconds / 10))
            marks.append(time.monotonic())
        moved = await stop(marks)
        alone, beside = (moved[:, n::2].sum(axis=1) / np.diff(marks)[n::2].sum() for n in (0, 1))
        return alone, beside, np.concatenate(latencies)

    async def rates(self, *loads: Load) -> np.ndarray:
        """Each load's bytes a second, with all of them running."""
        stop, start = await start_loads(self.pool, self.address, loads), time.monotonic()
        await asyncio.sleep(SECONDS / 4)
        end = time.monotonic()
        return (await stop([start, end]))[:, 0] / (end - start)


async def back_to_back(shape: tuple[int, ...]) -> float:
    """The bytes a second of the same permute, enqueued with no scheduler."""
    (device, *_), info = await open_devices(), TensorInfo(shape, np.uint16)
    pack = TensorPack(device.allocate(info.nbytes), device.allocate(info.nbytes))
    cube = TensorInfo(CUBE, np.uint16)
    await device.configure(Tile(REPEATS), cube).run(
        TensorPack(await device.upload(noise(CUBE, np.uint16)), pack.src), device.compute
    )
    configured = device.configure(Permute((2, 1, 0)), info)
    await configured.run(pack, device.compute)
    seconds, _ = await timed(asyncio.gather(*(configured.run(pack, device.compute) for _ in range(40))))
    return 40 * info.nbytes / seconds


async def on_gpu(address: str, client: Client, only_fairness: bool) -> None:
    cube = noise(CUBE, np.uint16)
    large = await (await client.put(cube, name="cube")).tile(REPEATS).keep("large")
    with Clients(4) as pool:
        bench = Bench(address, client, cube, pool)
        if not only_fairness:
            await urgency(bench, large.shape)
        await large[:512].keep("large", replace=True)  # 4 GiB, which leaves room for results that await deletion.
        await fairness(bench)
        if not only_fairness:  # This load is the one that the timeline shows.
            await bench.under([(permutes, "large", 16), *((transfers, n * MIB, False) for n in (64, 48))], 0.5)


async def urgency(bench: Bench, shape: tuple[int, ...]) -> None:
    idle, idle_p99 = np.percentile((await bench.urgent_reads(SECONDS))[:, 0], (50, 99))
    report("urgent 512 KiB read, idle, p99", f"{idle_p99:.2f} ms", f"idle p50 {idle:.2f} ms", idle_p99 / idle)
    for name, load in (("8 GiB permutes", (permutes, "large", 1)), ("1 GiB transfers", (transfers, GIB, False))):
        alone, beside, latencies = await bench.under([load] * 4, SECONDS)
        p50, p99 = np.percentile(latencies[:, 0], (50, 99))
        measure = f"urgent 512 KiB read beside {name}, p99"
        report(measure, f"{p99:.2f} ms", f"idle p50 {idle:.2f} ms (loaded {p50:.2f})", p99 / idle)
        report(measure, f"{p99:.2f} ms", f"idle p99 {idle_p99:.2f} ms", p99 / idle_p99)
        whole, queued, on_device = latencies[latencies[:, 0] >= p99].mean(axis=0)
        parts = f"{queued:.2f} ms queued, {on_device:.2f} ms in commands"
        report(f"the slowest 1% of those {len(latencies)}, mean", f"{whole:.2f} ms", parts)
        alone, beside = alone.sum() / 1e9, beside.sum() / 1e9
        report(f"{name} beside urgent reads", f"{beside:.2f} GB/s", f"alone {alone:.2f} GB/s", beside / alone)
        if load[0] is permutes:
            raw = await back_to_back(shape) / 1e9
            report(f"{name} alone", f"{alone:.0f} GB/s", f"back to back {raw:.0f} GB/s", alone / raw)


async def fairness(bench: Bench) -> None:
    """A client is due the lesser of its rate alone and half the card's."""
    heavy = (permutes, "large", 200)
    (card,) = await bench.rates(heavy) / 1e9
    for name, depth in (("large", 1), ("cube", 4), ("cube", 1)):
        (alone,) = await bench.rates((permutes, name, depth)) / 1e9
        light, other = await bench.rates((permutes, name, depth), heavy) / 1e9
        what = f"{'4 GiB' if name == 'large' else '256 MiB'} jobs, {depth} at a time, beside 200 of 4 GiB"
        report(what, f"{light:.0f} GB/s", f"alone {alone:.0f}, the card {card:.0f}", light / min(alone, card / 2))
        report("the client with 200", f"{other:.0f} GB/s", f"half the card {card / 2:.0f}", other / (card / 2))


async def on_cpu(client: Client) -> None:
    cube = noise((256, 512, 512), np.uint16)
    volume = await client.put(cube)

    async def permute() -> None:
        await (await volume.T.keep()).delete()

    def backlog() -> asyncio.Future[Any]:
        return asyncio.gather(*(permute() for _ in range(150)))

    whole, _ = await timed(backlog())
    jobs, latencies = backlog(), []
    for y in range(20):
        await asyncio.sleep(whole / 100)
        latency, plane = await timed(volume[0, y].read(priority="high"))
        latencies.append(latency)
        check(plane, cube[0, y])
    report(
        "urgent read behind a backlog, worst of 20",
        f"{max(latencies) * 1e3:.1f} ms",
        f"backlog {whole:.2f} s",
        max(latencies) / whole,
    )
    start = time.perf_counter()
    jobs.cancel()
    while (await client.devices())[0].queued:
        pass
    freed = time.perf_counter() - start
    report(
        "cancelling the backlog, until the device is idle",
        f"{freed * 1e3:.1f} ms",
        f"backlog {whole:.2f} s",
        freed / whole,
    )
    await asyncio.gather(jobs, return_exceptions=True)


def draw(trace: Path, picture: Path) -> None:
    from matplotlib.figure import Figure

    spans = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    start = [span["ts"] for span in spans if span["args"]["priority"] == "high"][-8] - 1000
    spans = [span for span in spans if start < span["ts"] < start + 25_000]
    clients = list(dict.fromkeys(span["args"]["client"] for span in spans))
    figure = Figure(figsize=(10, 2.4), layout="constrained")
    axes = figure.subplots()
    for span in spans:
        colour = f"C{clients.index(span['args']['client'])}"
        axes.barh(
            span["tid"], max(span["dur"], 30) / 1e3, 0.7, (span["ts"] - start) / 1e3, color=colour, ec="white", lw=0.3
        )
    axes.set_yticks(range(1, len(Lane) + 1), [lane.name.lower() for lane in Lane])
    axes.set(xlim=(0, 25), ylim=(len(Lane) + 0.6, 0.4), xlabel="milliseconds; each colour is a client")
    figure.savefig(picture, dpi=90)


async def main(timeline: Path | None, only_fairness: bool) -> None:
    with tempfile.TemporaryDirectory() as directory:
        trace = Path(directory, "trace.json")
        with server(*(["--trace", str(trace)] if timeline else [])) as served:
            async with connect(served.address) as client:
                (device, *_) = await client.devices()
                print(device.name)
                await (on_cpu(client) if device.kind == "cpu" else on_gpu(served.address, client, only_fairness))
        if timeline:
            draw(trace, timeline)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--timeline", type=Path)
    parser.add_argument("--fairness", action="store_true", help="measure nothing else")
    arguments = parser.parse_args()
    asyncio.run(main(arguments.timeline, arguments.fairness))
