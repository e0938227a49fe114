"""python -m benchmarks.overload

A normal client and health checks, beside 200 clients that send the largest graphs, never read, or stall in uploads.
Also how quickly requests over a limit are refused.
"""

import asyncio
import contextlib
import time

import grpc
import numpy as np

from benchmarks.harness import report, server
from clsched.limits import MIB, format_size
from clsched.wire import clsched_pb2 as pb
from clsched.wire.clsched_pb2_grpc import SchedulerServiceStub
from clsched_client import ResourceExhausted, connect
from tests.support.overload import FLAGS, SOURCE, large_graph, overload


async def refusals(address: str) -> None:
    async with connect(address) as client, grpc.aio.insecure_channel(address) as channel:
        stub, tensor = SchedulerServiceStub(channel), await client.get("overload")
        flood = pb.RunRequest(job=pb.Job(inputs=[SOURCE], nodes=[pb.Node()] * 500_000)).SerializeToString()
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
