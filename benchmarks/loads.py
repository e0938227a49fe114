"""Clients in processes of their own that keep a server busy."""

import asyncio
import os
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.harness import Clients, check, noise
from clsched_client import ResourceExhausted, connect

Load = tuple[Any, ...]
"""A coroutine function, and its arguments between the address and the signals."""


async def start_loads(
    pool: Clients, address: str, loads: Sequence[Load]
) -> Callable[[list[float]], Awaitable[np.ndarray]]:
    """Gives a function that stops the loads, and gives the bytes that each moved between some moments."""
    ready, stopped = pool.manager.Barrier(len(loads) + 1), pool.manager.Event()
    futures = [pool.start(function, address, *rest, ready, stopped) for function, *rest in loads]
    for future in futures:
        future.add_done_callback(lambda done: done.exception() and (print(repr(done.exception())), ready.abort()))
    await asyncio.to_thread(ready.wait)
    await asyncio.sleep(0.5)

    async def stop(marks: list[float]) -> np.ndarray:
        stopped.set()
        ends = [np.array(await asyncio.wrap_future(future)).T for future in futures]
        return np.array([np.histogram(times, marks, weights=sizes)[0] for times, sizes in ends])

    return stop


async def permutes(address: str, token: str, name: str, depth: int, ready: Any, stop: Any) -> list[tuple[float, int]]:
    """Keeps and deletes permutes of a tensor, `depth` at a time. Gives when each ended, and its bytes."""
    ends, refusals = [], []
    async with connect(address, token=token) as client:
        large = await client.get(name)

        async def repeat() -> None:
            while not stopped.done():
                try:
                    result = await large.T.keep()
                except ResourceExhausted as error:  # If this process is held up, results fill the card.
                    refusals.append(error.reason)
                    continue
                ends.append((time.monotonic(), large.nbytes))
                await result.delete()

        check(*await client.read([(await large.T.keep())[:, 5, :], large[:, 5, :].T]))
        await client.devices()
        stopped = await _begin(ready, stop)
        await asyncio.gather(*(repeat() for _ in range(depth)))
    if refusals:
        print(f"{len(refusals)} permutes were refused with {refusals[0]}, and {len(ends)} ran", flush=True)
    return ends


async def transfers(
    address: str, options: dict[str, Any], nbytes: int, ready: Any, stop: Any
) -> list[tuple[float, int]]:
    """Uploads and downloads a tensor over and over. Gives when each chunk passed, and its bytes."""
    array, ends, moved = noise((nbytes,)), [], [0]
    out = np.ones_like(array)

    def progress(done: int, total: int) -> None:
        ends.append((time.monotonic(), done - moved[0]))
        moved[0] = done % total

    async with connect(address, **options) as client:
        stopped = await _begin(ready, stop)
        while not stopped.done():
            await (await client.put(array, progress=progress)).read(out=out, progress=progress)
    check(out, array)
    return ends


async def saves(address: str, token: str, name: str, ready: Any, stop: Any) -> list[tuple[float, int]]:
    """Saves a turned tensor as a Zarr, over and over. Gives when each tile ended, and its bytes."""
    ends, moved, path = [], [0], f"{os.getpid()}.zarr"

    def progress(done: int, total: int) -> None:
        ends.append((time.monotonic(), done - moved[0]))
        moved[0] = done % total

    async with connect(address, token=token) as client:
        large, stopped = await client.get(name), await _begin(ready, stop)
        while not stopped.done():
            await large.T.save(path, replace=True, progress=progress)
        check(*await client.read([(await client.open(path))[:, 5, :], large[:, 5, :].T]))
    return ends


async def formulas(address: str, token: str, ready: Any, stop: Any) -> list[tuple[float, int]]:
    """Reads formulas that no cache has. Gives when each ended."""
    array, ends = noise((64, 64), np.uint32), []
    async with connect(address, token=token) as client:
        tensor, stopped = await client.put(array), await _begin(ready, stop)
        while not stopped.done():
            ours, expected = tensor, array
            for function in random.choices([np.add, np.subtract, np.multiply, np.bitwise_xor, np.maximum], k=16):
                ours, expected = function(ours, tensor), function(expected, array)
            check(await ours.read(), expected)
            ends.append((time.monotonic(), 1))
    return ends


async def small_jobs(address: str, token: str, depth: int, ready: Any, stop: Any) -> list[tuple[float, int]]:
    """Keeps that many jobs of 1 KiB in flight, which the client cannot merge. Gives when each ended."""
    array, ends = noise((32, 32)), []
    async with connect(address, token=token) as client:

        async def repeat() -> None:
            while not stopped.done():
                result = await client.tensor(array).T.read()
                ends.append((time.monotonic(), 1))
            check(result, array.T)

        stopped = await _begin(ready, stop)
        await asyncio.gather(*(repeat() for _ in range(depth)))
    return ends


async def _begin(ready: Any, stop: Any) -> asyncio.Future[Any]:
    await asyncio.to_thread(ready.wait)
    return asyncio.ensure_future(asyncio.to_thread(stop.wait))
