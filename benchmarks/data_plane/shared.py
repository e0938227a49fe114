"""Shared host memory, and the sizes from which a remote job beats NumPy."""

import asyncio
import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import pyopencl as cl

from benchmarks.harness import check, medians, noise, report
from clsched.device import open_devices
from clsched.device.memory import Pinned
from clsched.limits import GIB, format_size
from clsched_client import Client


async def shared(client: Client, scale: int) -> None:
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

    shape = (515 // scale, 511, 510)  # Sides that are powers of two would be NumPy's worst case.
    volume = source[: 2 * math.prod(shape)].view(np.uint16).reshape(shape)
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
    out = torch.ones(volume.shape[::-1], dtype=plain.dtype)
    ends = {"PyTorch": (plain, out), "PyTorch, pinned": (plain.pin_memory(), out.pin_memory())}
    return {name: lambda a=a, b=b: b.copy_(a.cuda().permute(2, 1, 0).contiguous()) for name, (a, b) in ends.items()}


async def break_even(client: Client, scale: int) -> None:
    """Reversing the axes of a uint16 cube, here and remotely."""
    print(f"{'size':>10} {'NumPy ms':>10} {'resident ms':>12} {'one-shot ms':>12} {'shared ms':>10}")
    for side in (30, 50, 70, 100, 130, 200, 250, 400)[: None if scale == 1 else -1]:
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
