"""Small jobs and bulk data over sockets."""

import asyncio
import itertools
import random
import statistics
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import psutil

from benchmarks.data_plane.baselines import Bare, Flight, Sockets
from benchmarks.harness import (
    Clients,
    Served,
    check,
    listening,
    medians,
    noise,
    report,
    server,
    timed,
    tls_server,
)
from benchmarks.loads import start_loads, transfers
from clsched.limits import GIB, KIB, MIB, format_size
from clsched_client import TLS, Client, connect
from tests.support.proxy import HOST, Proxy

_SMALL_SERVER = "--memory", "16GiB"
_URGENT_SECONDS = 5


async def small(client: Client, scale: int) -> None:
    array = noise((64 * MIB // scale,))
    tensor, offsets = await client.put(array), itertools.count(0, 977)
    with listening("benchmarks.data_plane.baselines", "grpc") as other:
        bare, payload, results = Bare(other.address), array[:KIB].tobytes(), []
        stream = bare.echo_stream()

        async def read(**options: Any) -> None:
            at = next(offsets) % (len(array) - KIB)
            results.append((at, await tensor[at : at + KIB].read(**options)))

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
        requests = {
            "merged by the client": read,
            "each its own job": partial(read, timeout=60),  # The client merges no reads that have a timeout.
            "echo": partial(bare.echo, payload),
        }
        seconds = await medians({name: partial(flood, request) for name, request in requests.items()}, 3)
        theirs = 256 * 20 / seconds.pop("echo")
        for how, ours in ((how, 256 * 20 / each) for how, each in seconds.items()):
            report(
                f"1 KiB reads, 256 in flight, {how}", f"{ours:.0f} /s", f"unary echoes {theirs:.0f} /s", ours / theirs
            )
        stream.cancel()
    for at, result in results:
        check(result, array[at : at + KIB])


async def bulk(client: Client, scale: int) -> None:
    array = noise((GIB // scale,))
    out, uploads, downloads = np.ones_like(array), {}, {}
    async with AsyncExitStack() as stack:
        for name, kind, peer_type in (("plain sockets", "sockets", Sockets), ("Arrow Flight", "flight", Flight)):
            if kind == "sockets" or find_spec("pyarrow"):
                peer = peer_type(stack.enter_context(listening("benchmarks.data_plane.baselines", kind)).address)
                uploads[name], downloads[name] = partial(peer.upload, array), partial(peer.download, out)
        peers = list(uploads)
        on_grpc = stack.enter_context(server("--direct", "off", *_SMALL_SERVER))
        encrypted, tls = stack.enter_context(tls_server(*_SMALL_SERVER))
        clients = {
            "direct": client,
            "on gRPC": await stack.enter_async_context(connect(on_grpc.address)),
            "under TLS": await stack.enter_async_context(connect(encrypted.address, tls=tls)),
        }
        for name, each in clients.items():
            uploads[name], downloads[name] = partial(each.put, array), partial((await each.put(array)).read, out=out)
            out[:] = 1
            check(await downloads[name](), array)
        for direction, runs in (("upload", uploads), ("download", downloads)):
            rates = {name: array.nbytes / seconds / 1e9 for name, seconds in (await medians(runs, 5)).items()}
            for name, peer in itertools.product(clients, peers):
                measure, baseline = f"{format_size(array.nbytes)} {direction}, {name}", f"{peer} {rates[peer]:.2f} GB/s"
                report(measure, f"{rates[name]:.2f} GB/s", baseline, rates[name] / rates[peer])


async def urgent(served: Served, scale: int) -> None:
    """A viewer asks for one 8 MiB plane after another, with 5 ms between."""
    array = noise((2048, 32 // scale, 2048), np.uint16)

    async def latencies(address: str, tls: bool | TLS = False, seconds: float = _URGENT_SECONDS / 2) -> np.ndarray:
        async with connect(address, tls=tls) as client:
            volume, times, until = await client.put(array), [], 0.0
            while len(times) < 10 or time.monotonic() < until:
                y = random.randrange(array.shape[1])
                latency, plane = await timed(volume[:, y].read(priority="high"))
                check(plane, array[:, y])
                if len(times) == 5:  # The first reads open connections, and are left out.
                    until = time.monotonic() + seconds
                times.append(latency * 1e3)
                await asyncio.sleep(0.005)
        return np.array(times[5:])

    with tls_server(*_SMALL_SERVER) as (encrypted, tls), Clients(4) as pool:
        for how, address, security in (("direct", served.address, False), ("under TLS", encrypted.address, tls)):
            idle = np.median(await latencies(address, security))
            stop = await start_loads(pool, address, [(transfers, {"tls": security}, GIB // scale)] * 4)
            start, loaded = time.monotonic(), await latencies(address, security, _URGENT_SECONDS)
            seconds = time.monotonic() - start
            rate, (p50, p99) = (await stop([start, start + seconds])).sum() / seconds, np.percentile(loaded, (50, 99))
            baseline = f"idle p50 {idle:.2f} ms (loaded {p50:.2f}; the load moved {rate / 1e9:.1f} GB/s)"
            report(f"urgent 8 MiB plane beside transfers, {how}, p99", f"{p99:.2f} ms", baseline, p99 / idle)


async def far(scale: int) -> None:
    """Through a proxy that adds a round trip of 50 ms, and keeps as much in flight as a TCP connection would."""
    array = noise((512 * MIB // scale,))
    for how, flags in (("direct", ()), ("on gRPC", ("--direct", "off"))):
        with server(*flags, *_SMALL_SERVER) as served:
            ports = [each.laddr.port for each in served.process.net_connections() if each.status == "LISTEN"]
            with Proxy(ports, round_trip=0.05):
                async with connect(served.address.replace("127.0.0.1", HOST)) as client:
                    await client.tensor(array[: 16 * MIB]).read()
                    up, tensor = await timed(client.put(array))
                    down, result = await timed(tensor.read())
        check(result, array)
        rates = " and ".join(f"{array.nbytes / seconds / 1e6:.0f}" for seconds in (up, down))
        report(f"{format_size(array.nbytes)} up and down over 50 ms, {how}", f"{rates} MB/s")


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
