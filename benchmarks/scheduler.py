"""python -m benchmarks.scheduler [--timeline PICTURE] [PART...]

The parts are `urgency`, for urgent reads beside each kind of load, `fairness`, `weights` and `backlog`, for overtaking
and cancelling one. By default all run. On a CPU the tensors are smaller, and one client makes each load.
"""

import argparse
import asyncio
import gc
import json
import random
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import Clients, check, medians, noise, report, server, timed
from benchmarks.loads import Load, formulas, permutes, saves, small_jobs, start_loads, transfers
from clsched import Permute, TensorInfo, TensorPack, Tile
from clsched.device import open_devices
from clsched.limits import GIB, MIB, format_size
from clsched.queue.policy import Lane
from clsched_client import Client, Tensor, connect

SECONDS = 6
CUBE, REPEATS = (512, 512, 512), (2, 4, 4)  # of uint16: 256 MiB, and on a GPU tiled to 8 GiB
TOKENS = "viewer viewer publish=true\nbulk bulk\nlight light\nheavy heavy weight=3\n"


class Bench:
    def __init__(self, address: str, client: Client, cube: np.ndarray, pool: Clients, *, is_gpu: bool) -> None:
        self.address, self.client, self.cube, self.pool, self.is_gpu = address, client, cube, pool, is_gpu

    async def enlarge(self, repeats: tuple[int, ...]) -> Tensor:
        """Makes the tensor that the loads permute."""
        cube = await self.client.get("shared/cube")
        return await (cube.tile(repeats) if self.is_gpu else cube[:128]).keep("shared/large", replace=True)

    async def urgent_reads(self, seconds: float) -> np.ndarray:
        """About 150 a second, as from a few viewers. Gives each one's milliseconds: in all, queued, on the device."""
        volume, latencies, times, until = await self.client.get("shared/cube"), [], [], time.monotonic() + seconds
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

    async def rates(self, *loads: Load, seconds: float = 0) -> np.ndarray:
        """Each load's bytes a second, with all of them running."""
        stop, start = await start_loads(self.pool, self.address, loads), time.monotonic()
        await asyncio.sleep(seconds or (SECONDS / 4 if self.is_gpu else SECONDS))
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
    await device.close()
    return 40 * info.nbytes / seconds


async def urgency(bench: Bench) -> None:
    # It comes first, since the server keeps all the memory that its loads have used.
    raw = await back_to_back(tuple(np.multiply(CUBE, REPEATS).tolist())) / 1e9 if bench.is_gpu else 0
    gc.collect()  # Freeing that device takes a third of a second, which would fall into an urgent read.
    await bench.enlarge(REPEATS)
    clients = 4 if bench.is_gpu else 1
    await bench.urgent_reads(0.5)
    idle, idle_p99 = np.percentile((await bench.urgent_reads(SECONDS))[:, 0], (50, 99))
    report("urgent 512 KiB read, idle, p99", f"{idle_p99:.2f} ms", f"idle p50 {idle:.2f} ms", idle_p99 / idle)
    for name, loads, unit in (
        ("permutes", [(permutes, "bulk", "shared/large", 1)] * clients, "GB"),
        ("transfers", [(transfers, {"token": "bulk"}, GIB if bench.is_gpu else 128 * MIB)] * clients, "GB"),
        ("a tiled save", [(saves, "bulk", "shared/cube")], "GB"),
        ("new formulas", [(formulas, "bulk")] * clients, "jobs"),
        ("small jobs", [(small_jobs, "bulk", 256)] * clients, "jobs"),
    ):
        alone, beside, latencies = await bench.under(loads, SECONDS)
        p50, p99 = np.percentile(latencies[:, 0], (50, 99))
        measure = f"urgent 512 KiB read beside {name}, p99"
        report(measure, f"{p99:.2f} ms", f"idle p99 {idle_p99:.2f} ms (loaded p50 {p50:.2f})", p99 / idle_p99)
        whole, queued, on_device = latencies[latencies[:, 0] >= p99].mean(axis=0)
        parts = f"{queued:.2f} ms queued, {on_device:.2f} ms in commands"
        report(f"the slowest 1% of those {len(latencies)}, mean", f"{whole:.2f} ms", parts)
        alone, beside = (each.sum() / (1e9 if unit == "GB" else 1) for each in (alone, beside))
        report(f"{name} beside urgent reads", f"{beside:.2f} {unit}/s", f"alone {alone:.2f}", beside / alone)
        if name == "permutes" and raw:
            report(f"{name} alone", f"{alone:.0f} GB/s", f"back to back {raw:.0f} GB/s", alone / raw)


async def fairness(bench: Bench) -> None:
    """A client is due the lesser of its rate alone and half the card's."""
    large = await bench.enlarge((1, 4, 4))  # 4 GiB, which leaves room for results that await deletion.
    heavy = (permutes, "bulk", large.name, 200 if bench.is_gpu else 20)
    (card,) = await bench.rates(heavy) / 1e9
    for name, depth in (("shared/large", 1), ("shared/cube", 4), ("shared/cube", 1)):
        (alone,) = await bench.rates(load := (permutes, "bulk", name, depth)) / 1e9
        light, other = await bench.rates(load, heavy) / 1e9
        what = f"{format_size((await bench.client.get(name)).nbytes)} jobs, {depth} at a time, beside a backlog"
        report(what, f"{light:.4g} GB/s", f"alone {alone:.4g}, the card {card:.4g}", light / min(alone, card / 2))
        report("the client with the backlog", f"{other:.4g} GB/s", f"half the card {card / 2:.4g}", other / (card / 2))


async def weights(bench: Bench) -> None:
    """Each ratio should be 3."""
    cube, depth = await bench.client.get("shared/cube"), 40
    # On a GPU, the device sets the pace for the first, and the host for the second.
    for tensor in await bench.enlarge((1, 4, 4)), cube if bench.is_gpu else cube[:64]:
        name = (await tensor.keep("shared/weighed", replace=True)).name
        loads = (permutes, "light", name, 5 * depth), (permutes, "heavy", name, depth)
        light, heavy = await bench.rates(*loads, seconds=2 * SECONDS) / 1e9  # The lighter's jobs end in long waves.
        measure = f"permutes of {format_size(tensor.nbytes)} at weight 3"
        report(measure, f"{heavy:.4g} GB/s", f"at weight 1 {light:.4g}", heavy / light)
    light, heavy = await bench.rates((small_jobs, "light", 1000), (small_jobs, "heavy", 200))
    report("small jobs at weight 3", f"{heavy:.0f} /s", f"at weight 1 {light:.0f}", heavy / light)


async def backlog(bench: Bench) -> None:
    client, cube = bench.client, bench.cube
    volume, firsts, laters = await client.get("shared/cube"), [], []

    async def permute() -> None:
        await (await volume.T.keep()).delete()

    async def urgent(y: int) -> float:
        latency, row = await timed(volume[0, y].read(priority="high"))
        check(row, cube[0, y])
        return latency

    one = (await medians({"permute": permute}, 5))["permute"]
    for number in range(10):
        jobs = asyncio.gather(*(permute() for _ in range(30)))
        await asyncio.sleep(0.002 * number)
        firsts.append(await urgent(0))
        laters += [await urgent(y) for y in range(20)]
        start = time.perf_counter()
        jobs.cancel()
        while (await client.devices())[0].queued:
            pass
        freed = time.perf_counter() - start
        await asyncio.gather(jobs, return_exceptions=True)
    for measure, seconds in (
        ("the first urgent read behind 30 permutes, worst of 10", max(firsts)),
        ("the same, median", float(np.median(firsts))),
        ("later ones, median", float(np.median(laters))),
        ("cancelling the backlog, until the device is idle", freed),
    ):
        report(measure, f"{seconds * 1e3:.1f} ms", f"one permute {one * 1e3:.1f} ms", seconds / one)


PARTS = {part.__name__: part for part in (urgency, backlog, fairness, weights)}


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


async def main(timeline: Path | None, parts: list[str]) -> None:
    with tempfile.TemporaryDirectory() as directory, Clients(4) as pool:
        trace, tokens = Path(directory, "trace.json"), Path(directory, "tokens")
        tokens.write_text(TOKENS)
        flags = "--token-file", str(tokens), "--data-root", directory, "--writable"
        with server(*flags, *(["--trace", str(trace)] if timeline else [])) as served:
            async with connect(served.address, token="viewer") as client:
                (device, *_), cube = await client.devices(), noise(CUBE, np.uint16)
                print(device.name)
                await client.put(cube, name="shared/cube")
                bench = Bench(served.address, client, cube, pool, is_gpu=device.kind == "gpu")
                for part in sorted(parts or PARTS, key=list(PARTS).index):
                    await PARTS[part](bench)
                if timeline:
                    moving = ((transfers, {"token": "bulk"}, n * MIB) for n in (64, 48))
                    await bench.under([(permutes, "bulk", (await bench.enlarge((1, 4, 4))).name, 16), *moving], 0.5)
        if timeline:
            draw(trace, timeline)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--timeline", type=Path)
    parser.add_argument("parts", nargs="*")
    arguments = parser.parse_args()
    asyncio.run(main(arguments.timeline, arguments.parts))
