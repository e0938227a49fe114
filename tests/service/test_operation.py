"""Servers that stop, die, freeze, and are abused."""

import asyncio
import os
import signal
import socket
import subprocess
import sys

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from clsched.limits import MIB
from clsched.wire import clsched_pb2 as pb
from clsched.wire.clsched_pb2_grpc import SchedulerServiceStub
from clsched_client import NotFound, Unavailable, connect
from clsched_client._transport import shared
from tests.support import overload
from tests.support.arrays import assert_same, noise
from tests.support.messages import LARGE, chunks, inline, refusal, upload_job
from tests.support.processes import Served
from tests.support.servers import eventually

ARRAY = noise((20, 30))


async def queued(client):
    return (await client.devices())[0].queued


@pytest.mark.slow
async def test_sigterm_loses_no_accepted_job(spawn):
    server = spawn("--health", "127.0.0.1:0", "--grace", "200", "--memory", "64MiB", "--limit", "stall_seconds=200")
    array = noise((2048, 4096))
    health_address = (await server.logged("serving health"))["address"]
    async with (
        connect(server.address) as client,
        grpc.aio.insecure_channel(server.address) as channel,
        grpc.aio.insecure_channel(health_address) as health_channel,
    ):
        stub, health = SchedulerServiceStub(channel), health_pb2_grpc.HealthStub(health_channel)
        assert (
            await refusal(SchedulerServiceStub(health_channel).ListDevices(pb.ListDevicesRequest()))
        ).reason == "UNIMPLEMENTED"
        upload = stub.Upload()  # it holds the drain open until the end of the test
        await upload.write(upload_job(LARGE, "late"))
        in_the_way = stub.Upload()  # It holds the memory that the jobs need, so that all of them are accepted first.
        await in_the_way.write(upload_job(np.empty(40 * MIB, "u1"), "never"))
        while await queued(client) < 2:
            pass
        jobs = asyncio.gather(*(client.tensor(array).T.read() for _ in range(24)))
        while await queued(client) < 26:
            pass
        server.process.send_signal(signal.SIGTERM)
        assert (await server.logged("draining"))["jobs"] == 26
        in_the_way.cancel()
        assert (await refusal(stub.Run(pb.RunRequest(job=pb.Job(inputs=[inline(ARRAY)]))))).reason == "DRAINING"
        assert (
            await health.Check(health_pb2.HealthCheckRequest())
        ).status == health_pb2.HealthCheckResponse.NOT_SERVING
        for result in await jobs:
            assert_same(result, array.T)
        for chunk in chunks(LARGE):
            await upload.write(chunk)
        await upload.done_writing()
        assert (await upload).result.outputs[0].kept.ref.name == "late"
        await eventually(lambda: server.process.poll() is not None)
    assert server.process.returncode == 0
    assert {entry["level"] for entry in server.log()} == {"info"}


async def test_a_call_in_a_servers_last_moment_is_not_told_that_its_tensor_was_deleted(start):
    server = await start()
    ref = (tensor := await (await server.client()).put(ARRAY))._handle.ref
    server.engine.end_clients(Unavailable("the server stopped", "DRAINING"))
    assert not len(server.engine.store), tensor
    job = pb.Job(inputs=[pb.Input(resident=ref)])
    for call in (server.stub.GetTensor(pb.GetTensorRequest(ref=ref)), server.stub.Run(pb.RunRequest(job=job))):
        assert (await refusal(call)).reason == "DRAINING"


def test_no_compiler_takes_the_servers_signals():
    """LLVM's handler deletes the files of a build that is under way."""
    code = """
import ctypes, importlib, os, signal
from clsched.cli import main
handler_of = ctypes.pythonapi.PyOS_getsig
handler_of.restype = ctypes.c_void_p
pythons = handler_of(signal.SIGINT)
def when_serving():
    print([handler_of(number) == pythons for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)], flush=True)
    os._exit(0)
importlib.import_module("clsched.cli.serve").tune_process = when_serving
main(["serve", "--listen", "127.0.0.1:0"])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[True, True, True]\n"


async def test_the_grace_period_bounds_the_drain(spawn):
    server = spawn("--grace", "0.1")
    async with connect(server.address) as client, grpc.aio.insecure_channel(server.address) as channel:
        upload = SchedulerServiceStub(channel).Upload()
        await upload.write(upload_job(LARGE, "never"))
        await eventually(lambda: queued(client))
        server.process.send_signal(signal.SIGTERM)
        assert await upload.code() == grpc.StatusCode.UNAVAILABLE
    assert await asyncio.to_thread(server.process.wait) == 0


@pytest.mark.slow
async def test_the_same_client_works_after_a_restart_and_its_handles_say_so(spawn):
    server = spawn("--shared-memory")
    async with connect(server.address) as client:
        handles = await client.put(ARRAY), await client.put(LARGE, name="scan")
        server.process.kill()
        with pytest.raises(Unavailable, match=server.address):
            await handles[0].read()
        await asyncio.to_thread(spawn, listen=server.address)
        assert_same(await (await client.put(LARGE, name="scan")).read(), LARGE)
        for handle in handles:
            with pytest.raises(NotFound, match="the server restarted") as raised:
                await handle.read()
            assert raised.value.reason == "SERVER_RESTARTED"


@pytest.mark.slow
async def test_a_shared_array_still_works_after_a_restart(spawn):
    server = spawn("--shared-memory")
    async with connect(server.address) as client:
        shared = await client.shared_array(ARRAY.shape, ARRAY.dtype)
        server.process.kill()
        await asyncio.to_thread(spawn, "--shared-memory", listen=server.address)
        assert_same(await client.tensor(ARRAY).read(out=shared), ARRAY)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_server_that_dies_while_memory_is_being_shared_is_unreachable(spawn, monkeypatch, how):
    """A stopped server is killed only once it has been sent the memory."""
    server, make, send = spawn("--shared-memory"), shared._host_memory, socket.send_fds

    def make_memory(size):
        server.process.send_signal(how)
        os.waitid(os.P_PID, server.process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        return make(size)

    monkeypatch.setattr(shared, "_host_memory", make_memory)
    monkeypatch.setattr(socket, "send_fds", lambda *arguments: (send(*arguments), server.process.kill()))
    async with connect(server.address) as client:
        with pytest.raises(Unavailable) as raised:
            await client.shared_array(8, "u1")
    assert raised.value.reason == "UNREACHABLE"


@pytest.mark.slow
async def test_a_frozen_server_does_not_hang_the_client(spawn):
    server = spawn()
    async with connect(server.address) as client:
        tensor = await client.put(ARRAY)
        server.process.send_signal(signal.SIGSTOP)
        for error in await asyncio.gather(tensor.read(), client.put(LARGE), client.devices(), return_exceptions=True):
            assert isinstance(error, Unavailable)
        server.process.send_signal(signal.SIGCONT)
        assert_same(await tensor.read(), ARRAY)


@pytest.mark.slow
async def test_a_server_that_freezes_during_a_transfer_does_not_hang_the_client(spawn):
    server = spawn()
    async with connect(server.address) as client, asyncio.timeout(90):  # under the stripes' own ping timeout
        with pytest.raises(Unavailable):
            await client.put(noise((64, MIB)), progress=lambda *_: server.process.send_signal(signal.SIGSTOP))
        server.process.send_signal(signal.SIGCONT)


def served(server):
    return Served(server.address, psutil.Process(server.process.pid))


def errors(server):
    return [entry for entry in server.log() if entry["level"] not in ("info", "debug")]


@pytest.mark.slow
async def test_a_normal_client_is_served_beside_200_bad_ones(spawn):
    server = spawn(*overload.FLAGS, "--limit", "stall_seconds=1", "--limit", "server_buffer_bytes=256MiB")
    outcome = await overload.overload(served(server))
    assert outcome.read_seconds
    assert outcome.calls["stalled uploads ended with DEADLINE_EXCEEDED"] == 60
    assert outcome.calls["largest graphs run"] >= 20
    assert outcome.extra_bytes < (256 + 256 + 128 + 120 * 4) * MIB  # by the bound in docs/limits.md
    assert not errors(server)


async def test_a_jobs_log_line_has_its_tensors_and_its_callers_trace(start, caplog):
    caplog.set_level("INFO", "clsched")
    server, traces = await start(), [f"00-{digit * 32}-{digit * 16}-01" for digit in "ab"]
    tensor = await (await server.client()).put([1, 2], name="in\x1b", traceparent="malformed")
    await tensor[::-1].keep("out")
    await tensor.read(traceparent=traces[0])
    job = pb.Job(inputs=[pb.Input(resident=pb.TensorRef(name="missing"))])
    with pytest.raises(grpc.aio.AioRpcError):
        await server.stub.Run(pb.RunRequest(job=job), metadata=[("traceparent", traces[1])])
    lines = [(each.tensors, vars(each).get("traceparent")) for each in caplog.records if each.message == "job ended"]
    assert lines == [(["in\x1b"], None), (["in\x1b", "out"], None), (["in\x1b"], traces[0]), (["missing"], traces[1])]


def test_a_server_whose_input_is_closed_stops_cleanly():
    serve = [sys.executable, "-m", "clsched", "serve", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(["sh", "-c", 'exec "$@" <&-', "sh", *serve], stdout=subprocess.PIPE, text=True) as process:
        line = process.stdout.readline()
        process.terminate()
    assert line.startswith("listening on ")
    assert process.returncode == 0
