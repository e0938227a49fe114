"""Each limit, passed by one."""

import asyncio
import re
from pathlib import Path

import grpc
import numpy as np
import pytest

from clsched.limits import MIB, Limits, parse_size
from clsched.wire import clsched_pb2 as pb
from clsched_client import Error
from tests.support.arrays import assert_same, noise
from tests.support.messages import LARGE, inline, refusal, upload_job
from tests.support.servers import as_client, eventually

BYTES = np.zeros(1024, "u1")


def padded(tensor, times):
    for _ in range(times):
        tensor = tensor.pad(1)
    return tensor


def each(count, call):
    return asyncio.gather(*(call() for _ in range(count)))


# For each limit: a small value for it, and a call that is within it when given that value.
THROUGH_THE_CLIENT = {
    "rank": (3, lambda client, n: client.put(np.zeros((1,) * n))),
    "graph_nodes": (5, lambda client, n: padded(client.tensor(BYTES), n).read()),
    "name_length": (8, lambda client, n: client.put(BYTES, name="é" * n)),
    "tensor_bytes": (2000, lambda client, n: client.tensor(BYTES[:1]).tile(n).read()),
    "tenant_tensors": (3, lambda client, n: client.keep([client.tensor(BYTES)] * n)),
    "tenant_memory": (4096, lambda client, n: client.put(np.zeros(n, "u1"))),
    "tenant_shared_arrays": (2, lambda client, n: each(n, lambda: client.shared_array(1, "u1"))),
    "tenant_shared_bytes": (5000, lambda client, n: client.shared_array(n, "u1")),
}
TESTED_BELOW = {
    "job_seconds",  # In test_jobs.py.
    "request_bytes",
    "inline_result_bytes",
    "client_jobs",
    "server_jobs",
    "client_buffer_bytes",
    "server_buffer_bytes",
}
TESTED_BELOW |= {"clients", "calls", "stall_seconds"}
TESTED_BELOW |= {"direct_connections", "tenant_disk_bytes"}  # These are in test_direct.py and test_state.py.


def test_the_manual_lists_every_limit_with_its_default_and_each_has_a_test():
    rows = dict(re.findall(r"^\| `(\w+)` \| ([^|]+) \|", Path("docs/limits.md").read_text(), re.MULTILINE))
    listed = {name: 1 << 62 if value == "none" else parse_size(value.replace(",", "")) for name, value in rows.items()}
    assert listed == vars(Limits())
    assert THROUGH_THE_CLIENT.keys() | TESTED_BELOW == listed.keys()


@pytest.mark.parametrize("name", THROUGH_THE_CLIENT)
async def test_a_limit_is_exact_and_named(start, name):
    value, call = THROUGH_THE_CLIENT[name]
    server = await start(shared_memory=True, **{name: value})
    async with await server.client() as client:
        await call(client, value)
    with pytest.raises(Error, match=f"{name}={value}") as raised:
        await call(await server.client(), value + 1)
    assert raised.value.code in ("RESOURCE_EXHAUSTED", "INVALID_ARGUMENT")


def run(server, client, array=BYTES, **job):
    return server.stub.Run(pb.RunRequest(job=pb.Job(inputs=[inline(array)], **job)), metadata=as_client(client))


async def test_request_bytes(start):
    server = await start(request_bytes=2 * MIB)
    assert (await refusal(run(server, "a", np.zeros(2 * MIB, "u1")))).code == "RESOURCE_EXHAUSTED"
    tensor = await (await server.client()).put(LARGE.ravel())
    refused, result = await asyncio.gather(
        tensor.take(np.arange(10**6)).read(), tensor[:9].read(), return_exceptions=True
    )
    assert "request_bytes=2097152" in str(refused)
    assert_same(result, LARGE[0, :9])


async def test_inline_result_bytes(start):
    server = await start(inline_result_bytes=1023)
    assert "inline_result_bytes=1023; fetch it with Download" in str(await refusal(run(server, "a")))
    assert_same(await (await server.client()).tensor(BYTES).read(), BYTES)


@pytest.mark.parametrize(
    ("name", "value"),
    [("client_jobs", 3), ("server_jobs", 3), ("client_buffer_bytes", 7000), ("server_buffer_bytes", 7000)],
)
async def test_a_raw_client_is_refused_at_a_queue_limit_where_the_library_waits(start, name, value):
    server = await start(**{name: value})
    with server.held():
        calls = [run(server, "a") for _ in range(3)]
        await server.queued(3)
        assert f"{name}={value}" in str(await refusal(run(server, "a")))
    await asyncio.gather(*calls)
    clients, array = [await server.client() for _ in range(2)], noise((20, 20))
    for result in await asyncio.gather(*(client.tensor(array).T.read() for client in clients * 20)):
        assert_same(result, array.T)
    await server.empty()


async def test_busy_clients_cannot_take_all_of_a_servers_limit(start):
    server = await start(server_jobs=12)
    with server.held():
        calls = [run(server, name) for name in "ab" * 8]
        await eventually(lambda: sum(call.done() for call in calls) + server.worker.queued == len(calls))
        assert (await run(server, "new", priority="PRIORITY_HIGH")).result.outputs


async def test_clients(start):
    server = await start(clients=2)
    first, _ = await server.client(), await server.client()
    with pytest.raises(Error, match="clients=2"):
        await server.client()
    await first.close()
    await server.client()


async def test_calls(start):
    server = await start(calls=2)
    with server.held():
        calls = [run(server, "a") for _ in range(2)]
        await server.queued(2)
        assert "calls=2" in str(await refusal(run(server, "b")))
    await asyncio.gather(*calls)


async def test_stall_seconds(start):
    server = await start(stall_seconds=1)
    silent, upload = server.stub.Upload(), server.stub.Upload()
    await upload.write(upload_job(LARGE, "stalled"))
    download = server.stub.Download(
        pb.DownloadRequest(job=pb.Job(inputs=[inline(BYTES)], nodes=[{"tile": {"reps": [10**5]}}]))
    )
    await server.queued(2)
    assert_same(await (await server.client()).tensor(LARGE).T.read(), LARGE.T)
    for call in (silent, upload):
        assert (await call.code(), "stall_seconds=1" in await call.details()) == (
            grpc.StatusCode.DEADLINE_EXCEEDED,
            True,
        )
    await server.empty()
    download.cancel()
