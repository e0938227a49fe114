"""python -m benchmarks.overload

A normal client and health checks, beside 200 clients that send the largest graphs, never read, or stall in uploads.
Also how quickly requests over a limit are refused.
"""

import asyncio
import contextlib
import itertools
import random
import time
from collections import Counter
from typing import Any, NamedTuple

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.harness import Clients, Served, check, noise, report, server, timed
from clsched.limits import MIB, format_size
from clsched.wire import CLIENT_HEADER
from clsched.wire import clsched_pb2 as pb
from clsched.wire.clsched_pb2_grpc import SchedulerServiceStub
from clsched_client import ResourceExhausted, connect

STALL_SECONDS = 3
# The crowd renews no lease, and on a busy machine one of its calls can outlast the usual one.
FLAGS = ("--memory", "256MiB", "--lease", "3600", "--limit", f"stall_seconds={STALL_SECONDS}")

_GRAPHS, _DEAF, _STALLED, _IDLE = 20, 60, 60, 60
_SOURCE = pb.Input(resident=pb.TensorRef(name="overload"))


def large_graph(nodes: int) -> pb.Job:
    """A different one each time, so that no cache helps."""
    choices = [
        pb.Node(permute=pb.Permute(axes=[1, 0])),
        pb.Node(flip=pb.Flip(axes=[0])),
        pb.Node(flip=pb.Flip(axes=[1])),
    ]
    return pb.Job(
        inputs=[_SOURCE], nodes=[pb.Node(index=pb.Index(text=":8, :8")), *random.choices(choices, k=nodes - 1)]
    )


async def crowd(address: str, dropped: Any, stop: Any) -> Counter:
    """Gives how the calls ended. Those that stall or never read hold on until `stop`."""
    outcomes, stopped = Counter(), asyncio.ensure_future(asyncio.to_thread(stop.wait))
    graphs = [pb.RunRequest(job=large_graph(4096)) for _ in range(_GRAPHS)]

    async def graph_sender(stub: Any, metadata: Any, number: int) -> None:
        for name in itertools.count():
            graphs[number % _GRAPHS].job.nodes[0].name = str(name)
            await stub.Run(graphs[number % _GRAPHS], metadata=metadata)
            outcomes["largest graphs run"] += 1
            if stopped.done():
                return

    async def deaf(stub: Any, metadata: Any, number: int) -> None:
        if number % 2:
            call = stub.Pipeline(metadata=metadata)
            await call.write(pb.PipelineRequest(jobs=[pb.Job(id=n + 1, inputs=[_SOURCE]) for n in range(256)]))
        else:
            call = stub.Download(
                pb.DownloadRequest(job=pb.Job(inputs=[_SOURCE], nodes=[{"tile": {"reps": [24, 1]}}])), metadata=metadata
            )
        await stopped
        call.cancel()

    async def staller(stub: Any, metadata: Any, number: int) -> None:
        call, source = stub.Upload(metadata=metadata), pb.Input(streamed=pb.TensorInfo(shape=[16 * MIB], dtype="uint8"))
        job = pb.Job(inputs=[source], nodes=[{"index": {"text": ":1"}}])
        await call.write(pb.UploadRequest(job=job, data=bytes(MIB)))
        outcomes[f"stalled uploads ended with {(await call.code()).name}"] += 1
        if sum(count for outcome, count in outcomes.items() if "stalled" in outcome) == _STALLED:
            await asyncio.to_thread(dropped.set)

    async def idler(stub: Any, metadata: Any, number: int) -> None:
        call = stub.Pipeline(metadata=metadata)
        await stopped
        call.cancel()

    async def one(number: int, behaviour: Any) -> None:
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.http2.bdp_probe", 0)]  # so that the deaf buffer little
        async with grpc.aio.insecure_channel(address, options) as channel:
            await behaviour(SchedulerServiceStub(channel), [(CLIENT_HEADER, f"crowd{number}")], number)

    roles = [graph_sender] * _GRAPHS + [deaf] * _DEAF + [staller] * _STALLED + [idler] * _IDLE
    await asyncio.gather(*itertools.starmap(one, enumerate(roles)))
    return outcomes


class Outcome(NamedTuple):
    read_seconds: list[float]
    health_seconds: list[float]
    extra_bytes: int
    """The server's peak resident memory, over what it had before."""
    calls: Counter


async def overload(served: Served) -> Outcome:
    """Lasts until the server has dropped every stalled and deaf client's jobs."""
    array, reads, checks = noise((1024, 1024)), [], []
    with Clients(1) as pool:
        async with connect(served.address) as client, grpc.aio.insecure_channel(served.address) as channel:
            tensor, health = await client.put(array, name="overload", replace=True), health_pb2_grpc.HealthStub(channel)
            before = peak = served.process.memory_info().rss
            dropped, stop = pool.manager.Event(), pool.manager.Event()
            future = pool.start(crowd, served.address, dropped, stop)
            try:
                while not (future.done() or (await client.devices())[0].queued):
                    await asyncio.sleep(0.02)
                while not future.done():
                    seconds, row = await timed(tensor[:, (column := random.randrange(1024))].read())
                    check(row, array[:, column])
                    reads.append(seconds)
                    checks.append((await timed(health.Check(health_pb2.HealthCheckRequest())))[0])
                    peak, (device, *_) = max(peak, served.process.memory_info().rss), await client.devices()
                    if device.memory_used < 2 * MIB and dropped.is_set():
                        break
                    await asyncio.sleep(0.02)
            finally:
                stop.set()
            return Outcome(reads, checks, peak - before, await asyncio.wrap_future(future))


async def refusals(address: str) -> None:
    async with connect(address) as client, grpc.aio.insecure_channel(address) as channel:
        stub, tensor = SchedulerServiceStub(channel), await client.get("overload")
        flood = pb.RunRequest(job=pb.Job(inputs=[_SOURCE], nodes=[pb.Node()] * 500_000)).SerializeToString()
        for what, attempt in {
            "a graph of 4,097 nodes": lambda request=pb.RunRequest(job=large_graph(4097)): stub.Run(request),  # noqa: B008
            "a graph of 500,000 nodes": lambda: channel.unary_unary("/clsched.v1.SchedulerService/Run")(flood),
            "a message of 16 MiB": lambda raw=bytes(16 * MIB): channel.unary_unary("/clsched.v1.SchedulerService/Run")(
                raw
            ),
            "a tile of 1 TiB": lambda: tensor.tile((1024, 1024)).keep(),
            "an upload of 1 TiB": lambda: client.put(np.broadcast_to(np.uint8(0), 1 << 40)),
        }.items():
            start = time.perf_counter()
            with contextlib.suppress(ResourceExhausted, grpc.aio.AioRpcError):
                await attempt()
                raise SystemExit(f"{what} was not refused")
            report(f"refusing {what}", f"{(time.perf_counter() - start) * 1e3:.1f} ms")


if __name__ == "__main__":
    with server(*FLAGS) as served:
        outcome = asyncio.run(overload(served))
        for what, seconds in (
            ("a normal client's read", outcome.read_seconds),
            ("a health check", outcome.health_seconds),
        ):
            p50, p99 = np.percentile(seconds, (50, 99)) * 1e3
            report(
                f"{what}, p99 of {len(seconds)}",
                f"{p99:.1f} ms",
                f"p50 {p50:.1f} ms, worst {max(seconds) * 1e3:.0f} ms",
            )
        report("the server's extra memory at its peak", format_size(outcome.extra_bytes), str(dict(outcome.calls)))
        asyncio.run(refusals(served.address))
