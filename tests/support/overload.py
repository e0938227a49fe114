"""A normal client and health checks, beside 200 clients that send the largest graphs, never read, or stall."""

import asyncio
import itertools
import random
from collections import Counter
from typing import Any, NamedTuple

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from clsched.limits import MIB
from clsched.wire import CLIENT_HEADER
from clsched.wire import clsched_pb2 as pb
from clsched.wire.clsched_pb2_grpc import SchedulerServiceStub
from clsched_client import connect
from tests.support.arrays import assert_same, noise
from tests.support.processes import Clients, Served, timed

STALL_SECONDS = 3
# The crowd renews no lease, and on a busy machine one of its calls can outlast the usual one.
FLAGS = ("--memory", "256MiB", "--lease", "3600", "--limit", f"stall_seconds={STALL_SECONDS}")

_GRAPHS, _DEAF, _STALLED, _IDLE = 20, 60, 60, 60
SOURCE = pb.Input(resident=pb.TensorRef(name="overload"))


def large_graph(nodes: int) -> pb.Job:
    """A different one each time, so that no cache helps."""
    choices = [
        pb.Node(permute=pb.Permute(axes=[1, 0])),
        pb.Node(flip=pb.Flip(axes=[0])),
        pb.Node(flip=pb.Flip(axes=[1])),
    ]
    return pb.Job(
        inputs=[SOURCE], nodes=[pb.Node(index=pb.Index(text=":8, :8")), *random.choices(choices, k=nodes - 1)]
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
            await call.write(pb.PipelineRequest(jobs=[pb.Job(id=n + 1, inputs=[SOURCE]) for n in range(256)]))
        else:
            call = stub.Download(
                pb.DownloadRequest(job=pb.Job(inputs=[SOURCE], nodes=[{"tile": {"reps": [24, 1]}}])), metadata=metadata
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
    array, reads, checks = noise((1024, 1024), "u1"), [], []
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
                    assert_same(row, array[:, column])
                    reads.append(seconds)
                    checks.append((await timed(health.Check(health_pb2.HealthCheckRequest())))[0])
                    peak, (device, *_) = max(peak, served.process.memory_info().rss), await client.devices()
                    if device.memory_used < 2 * MIB and dropped.is_set():
                        break
                    await asyncio.sleep(0.02)
            finally:
                stop.set()
            return Outcome(reads, checks, peak - before, await asyncio.wrap_future(future))
