"""python -m benchmarks.data_plane [small] [bulk] [shared] [memory] [break-even] [--scale N]

--scale divides the sizes, for a small machine.
"""

import argparse
import asyncio
import itertools
import statistics
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import psutil
import pyopencl as cl

from benchmarks.data_plane.baselines import Bare, Flight
from benchmarks.harness import Served, check, listening, noise, report, server, timed
from clsched.device import open_devices
from clsched.device.memory import Pinned
from clsched.limits import GIB, KIB, MIB, format_size
from clsched_client import Client, connect


async def medians(runs: dict[str, Callable[[], Awaitable[Any]]], rounds: int) -> dict[str, float]:
    """The runs take turns, so that a noisy moment falls on all of them. The first round is left out."""
    seconds = [{name: (await timed(run()))[0] for name, run in runs.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(times[name] for times in seconds[1:]) for name in runs}


async def small(client: Client, served: Served, scale: int) -> None:
    array = noise((64 * MIB // scale,))
    tensor, offsets = await client.put(array), itertools.count(0, 977)
    with listening("benchmarks.data_plane.baselines", "grpc") as other:
        bare, payload, results = Bare(other.address), array[:KIB].tobytes(), []
        stream = bare.echo_stream()

        async def read() -> None:
            at = next(offsets) % (len(array) - KIB)
            results.append((at, await tensor[at : at + KIB].read()))

        async def stream_echo() -> None:
            await stream.write(payload)
            await stream.read()

        async def flood(request: Callable[[], Awaitable[Any]], each: int = 20) -> None:
            async def repeat() -> None:
                for _ in range(each):
                    await request()

            await asyncio.gather(*(repeat() for _ in range(256)))

        ours, theirs = [], []
        for _ in range(5):
            ours += [(await timed(read()))[0] for _ in range(300)]
            theirs += [(await timed(stream_echo()))[0] for _ in range(300)]
        ours, theirs = statistics.median(ours) * 1e6, statistics.median(theirs) * 1e6
        report("1 KiB read, p50", f"{ours:.0f} us", f"stream echo {theirs:.0f} us", ours / theirs)
        seconds = await medians({"ours": lambda: flood(read), "bare": lambda: flood(lambda: bare.echo(payload))}, 3)
        ours, theirs = (256 * 20 / seconds[name] for name in ("ours", "bare"))
        report("1 KiB reads, 256 in flight", f"{ours:.0f} /s", f"unary echoes {theirs:.0f} /s", ours / theirs)
        stream.cancel()
    for at, result in results:
        check(result, array[at : at + KIB])


async def bulk(client: Client, served: Served, scale: int) -> None:
    array = noise((GIB // scale,))
    tensor, out = await client.put(array), np.ones_like(array)
    for kind, name, peer_type in (("grpc", "bare grpc.aio", Bare), ("flight", "Arrow Flight", Flight)):
        if kind == "flight" and not find_spec("pyarrow"):
            continue
        with listening("benchmarks.data_plane.baselines", kind) as other:
            peer = peer_type(other.address)
            for direction, theirs, ours in (
                ("upload", lambda peer=peer: peer.upload(array), lambda: client.put(array)),
                ("download", lambda peer=peer: peer.download(out), lambda: tensor.read(out=out)),
            ):
                rates = {
                    k: array.nbytes / s / 1e9 for k, s in (await medians({"peer": theirs, "ours": ours}, 3)).items()
                }
                baseline = f"{name} {rates['peer']:.2f} GB/s"
                report(
                    f"{format_size(array.nbytes)} {direction}",
                    f"{rates['ours']:.2f} GB/s",
                    baseline,
                    rates["ours"] / rates["peer"],
                )
        check(out, array)


async def shared(client: Client, served: Served, scale: int) -> None:
    source, out = [await client.shared_array(GIB // scale, np.uint8) for _ in range(2)]
    source[:] = noise(source.shape)
    tensor, (device, *_) = await client.put(source), await open_devices()
    pinned, buffer, queue = (
        Pinned(device.context, source.nbytes),
        device.allocate(source.nbytes),
        device.compute.raw,
    )
    pinned.bytes[:] = source
    for direction, ours, ends in (
        ("put", lambda: client.put(source), (buffer.raw, pinned.bytes)),
        ("read", lambda: tensor.read(out=out), (pinned.bytes, buffer.raw)),
    ):
        runs = {"ours": ours, "bus": lambda ends=ends: asyncio.to_thread(cl.enqueue_copy, queue, *ends)}
        rates = {name: source.nbytes / seconds / 1e9 for name, seconds in (await medians(runs, 7)).items()}
        measure = f"{format_size(source.nbytes)} {direction} through shared memory"
        report(
            measure, f"{rates['ours']:.1f} GB/s", f"pinned PCIe {rates['bus']:.1f} GB/s", rates["ours"] / rates["bus"]
        )
    check(out, source)

    shape = (512 // scale, 512, 512)
    volume = source[: 256 * MIB // scale].view(np.uint16).reshape(shape)
    result, expected = out[: volume.nbytes].view(np.uint16).reshape(shape[::-1]), np.ones(shape[::-1], np.uint16)
    peers = {"NumPy": lambda: np.copyto(expected, volume.T)}
    if device.kind == "gpu" and find_spec("torch"):
        peers |= _torch_round_trips(volume)
    ours = (await medians({"": lambda: client.tensor(volume).T.read(out=result)}, 9))[""]
    for name, run in peers.items():
        theirs = (await medians({"": lambda run=run: asyncio.to_thread(run)}, 1 if name == "NumPy" else 5))[""]
        measure = f"{format_size(volume.nbytes)} volume reversed, host to host"
        report(measure, f"{ours * 1e3:.1f} ms", f"{name} {theirs * 1e3:.1f} ms", theirs / ours)
    check(result, expected)


def _torch_round_trips(volume: np.ndarray) -> dict[str, Callable[[], Any]]:
    import torch

    plain = torch.from_numpy(volume.view(np.int16).copy())
    ends = {"PyTorch": (plain, torch.ones_like(plain)), "PyTorch, pinned": (plain.pin_memory(), plain.pin_memory())}
    return {name: lambda a=a, b=b: b.copy_(a.cuda().permute(2, 1, 0).contiguous()) for name, (a, b) in ends.items()}


async def memory(client: Client, served: Served, scale: int) -> None:
    array = noise((4 * GIB // scale,))
    out, processes = np.ones_like(array), (psutil.Process(), served.process)
    on_host = array.nbytes * ((await client.devices())[0].kind == "cpu")
    before = [process.memory_info().rss for process in processes]
    peaks, done = before.copy(), threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            peaks[:] = [max(peak, process.memory_info().rss) for peak, process in zip(peaks, processes, strict=True)]

    watcher = asyncio.create_task(asyncio.to_thread(watch))
    await (await client.put(array)).read(out=out)
    done.set()
    await watcher
    check(out, array)
    for side, extra in (("client", peaks[0] - before[0]), ("server", peaks[1] - before[1] - on_host)):
        report(f"extra memory of the {side} for {format_size(array.nbytes)} up and down", format_size(max(extra, 0)))


async def break_even(client: Client, served: Served, scale: int) -> None:
    """Reversing the axes of a uint16 cube, here and remotely."""
    print(f"{'size':>10} {'NumPy ms':>10} {'resident ms':>12} {'one-shot ms':>12} {'shared ms':>10}")
    for side in (32, 50, 64, 100, 128, 200, 256, 400)[: None if scale == 1 else -1]:
        array = noise((side,) * 3, np.uint16)
        tensor, expected, out = await client.put(array), np.ones_like(array), np.ones_like(array)
        source, result = [await client.shared_array(array.shape, array.dtype) for _ in range(2)]
        source[:] = array

        async def local(array: np.ndarray = array, expected: np.ndarray = expected) -> None:
            np.copyto(expected, array.T)

        runs = (local, partial(tensor.T.read, out=out), partial(client.tensor(array).T.read, out=out))
        runs += (partial(client.tensor(source).T.read, out=result),)
        times = [(await medians({"": run}, 9 if side < 250 else 3))[""] * 1e3 for run in runs]
        check(out, expected)
        check(result, expected)
        print(f"{format_size(array.nbytes):>10} {times[0]:10.2f} {times[1]:12.2f} {times[2]:12.2f} {times[3]:10.2f}")


PARTS = {"memory": memory, "small": small, "bulk": bulk, "shared": shared, "break-even": break_even}


async def main(parts: list[str], scale: int) -> None:
    with server("--shared-memory") as served:
        async with connect(served.address) as client:
            print((await client.devices())[0].name)
            for part in parts:
                await PARTS[part](client, served, scale)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--scale", type=int, default=1)
    args = parser.parse_args()
    asyncio.run(main(args.parts or list(PARTS), args.scale))
