"""What goes wrong around a job: overload, pauses, interrupts, callbacks, and a process that runs out."""

import asyncio
import contextlib
import gc
import resource
import signal
import socket
import sys
import time

import grpc
import numpy as np
import psutil
import pytest

from clsched.limits import MIB
from clsched.store import clients
from clsched.wire import SERVICE
from clsched.wire import clsched_pb2 as pb
from clsched.wire.clsched_pb2_grpc import SchedulerServiceStub
from clsched_client import ResourceExhausted, Unavailable, concatenate, connect, sync
from tests.support.arrays import assert_same, noise
from tests.support.servers import TWO_DEVICES, as_client, eventually

ARRAY, LARGE = noise((30, 20)), noise((2048, 2048))


def expired(server):
    return [entry["client"] for entry in server.log() if entry["message"] == "lease ran out"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["Pipeline", "GetTensor"])
async def test_a_live_client_keeps_its_lease_while_others_hold_every_call(spawn, method):
    server = spawn("--lease", "5", "--limit", "calls=4")
    async with connect(server.address) as client, grpc.aio.insecure_channel(server.address) as channel:
        tensor = await client.put(ARRAY)
        silent_calls = [channel.stream_stream(f"/{SERVICE}/{method}")() for _ in range(600)]
        await eventually(lambda: sum(call.done() for call in silent_calls) >= 597)
        await SchedulerServiceStub(channel).RenewLease(pb.RenewLeaseRequest(), metadata=as_client("silent"))
        assert await eventually(lambda: expired(server)) == ["silent"]
        assert_same(await tensor.read(), ARRAY)


@pytest.mark.slow
@pytest.mark.parametrize("direct", ["127.0.0.1:0", "off"])
async def test_a_pause_of_the_server_costs_no_lease_and_stalls_no_upload(spawn, direct):
    server, paused = spawn("--lease", "4", "--limit", "stall_seconds=4", "--direct", direct), []

    def pause_once(moved, total):
        if not paused:
            paused.append(moved)
            server.process.send_signal(signal.SIGSTOP)
            time.sleep(6)  # The pause itself, which must outlast the lease.
            server.process.send_signal(signal.SIGCONT)

    async with connect(server.address) as client:
        before = await client.put(LARGE)
        during = await client.put(LARGE, progress=pause_once)
        assert_same(await concatenate([before[0], during[0]]).read(), np.tile(LARGE[0], 2))
    assert not expired(server)


@pytest.mark.parametrize(("load", "ticks"), [(0, 11 + 3), (1, 11)])
async def test_a_flood_of_calls_delays_a_lease_for_a_while_but_steady_calls_do_not(start, monkeypatch, load, ticks):
    server = await start(lease_seconds=100)
    await server.stub.RenewLease(pb.RenewLeaseRequest(), metadata=as_client("waiting"))
    monkeypatch.setattr(clients, "_LULL_SECONDS", 1000)
    monkeypatch.setattr(clients, "_FLOODED_LOAD", load)
    for _ in range(ticks):
        assert len(server.engine.clients) == 1
        server.engine.clients._tick()
    assert len(server.engine.clients) == 0


@pytest.mark.slow
async def test_a_burst_of_calls_waits(address):
    async with connect(address) as client, grpc.aio.insecure_channel(address) as channel:
        tensor, stub = await client.put(ARRAY, name="burst"), SchedulerServiceStub(channel)
        await stub.ListDevices(pb.ListDevicesRequest())
        await asyncio.gather(
            *(stub.ListDevices(pb.ListDevicesRequest()) for _ in range(3500)),
            *(client.get("burst") for _ in range(1500)),
        )
        await tensor.delete()


async def test_a_page_of_a_listing_looks_at_no_more_tensors_than_it_gives(start, monkeypatch):
    server, looks = await start(), []
    client, names = await server.client(), [f"{prefix}{n:04}" for prefix in ("a", "shared/", "z") for n in range(1300)]
    unnamed = await client.put(ARRAY)
    await client.keep([unnamed] * len(names), names[::-1])
    monkeypatch.setattr("clsched.store.tensors._position", lambda tensor: looks.append(1) or tensor.position)
    assert [tensor.name for tensor in await client.tensors()] == [None, *names]
    assert len(looks) < 2 * len(names)


async def test_delete_waits_for_a_read_whose_companion_was_cancelled(client):
    for _ in range(5):
        tensor = await client.put(np.arange(100))
        first, second = (asyncio.create_task(tensor[n].read(priority="low")) for n in range(2))
        deletion = asyncio.create_task(tensor.delete())
        await asyncio.sleep(0)
        first.cancel()
        assert await asyncio.gather(second, deletion) == [1, None]


@pytest.mark.slow
@pytest.mark.parametrize("where", ["wire", "shared memory", "two servers"])
async def test_an_out_that_is_also_an_input_of_another_device(spawn, where):
    several = where == "two servers"
    addresses = [spawn("--shared-memory", env={} if several else TWO_DEVICES).address for _ in range(1 + several)]
    async with connect(addresses) as client:
        new, array = noise((4 * MIB,), "u4", 1), noise((4 * MIB,), "u4", 2)
        places = [{} if several else {"device": n} for n in range(2)]
        news, firsts = [[await client.put(data, **place) for place in places] for data in (new, new[:1])]
        for resident, first in zip(news, firsts[::-1], strict=True):
            assert (resident.server, resident.device) != (first.server, first.device)
            out = await client.shared_array(array.shape, "u4") if where == "shared memory" else np.empty_like(array)
            out[:] = array
            source = client.tensor(out)[::-1] if where == "shared memory" else client.tensor(out[::-1])
            _, old = await client.read([resident, concatenate([first, source])], out=[out, None])
            assert_same(old[1:], array[::-1])
            assert_same(out, new)


@pytest.mark.parametrize("callback", ["progress", "on_times"])
@pytest.mark.parametrize(
    "error", [ZeroDivisionError(), asyncio.InvalidStateError(), Unavailable("mine", "UNREACHABLE"), SystemExit(3)]
)
async def test_what_a_callback_raises_reaches_the_caller_and_nothing_is_kept(start, callback, error):
    server, calls = await start(), []

    def fail(*arguments):
        calls.append(arguments)
        raise error

    def use():
        with sync.connect(server.address) as client:
            with pytest.raises(type(error)) as raised:
                client.put(LARGE, **{callback: fail})
            assert raised.value is error
            gc.collect()
            asyncio.run_coroutine_threadsafe(server.empty(), loop).result()
            assert_same(client.tensor(ARRAY).read(), ARRAY)

    loop = asyncio.get_running_loop()
    await asyncio.to_thread(use)
    assert 1 <= len(calls) <= 4, "each of a transfer's connections may report once, but the job is not repeated"


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("call", ["read", "submit"])
def test_after_ctrl_c_at_any_moment_nothing_writes_to_out(blocking, call):
    tensor, interrupted = blocking.put(np.ones(MIB, "u4")), 0
    for moment in range(1, 1000):
        out, events = np.zeros(MIB, "u4"), iter(range(moment))

        def interrupt(frame, event, argument, events=events):
            in_doorway = frame.f_code.co_filename.endswith(("background.py", "base_events.py", "selector_events.py"))
            if in_doorway and event in ("call", "c_return") and next(events, None) is None:
                sys.setprofile(None)
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            getattr(tensor, call)(out=out)
            sys.setprofile(None)
            break
        except KeyboardInterrupt:
            out[:], interrupted = 0, interrupted + 1
        tensor.read()
        assert not out.any()
    assert interrupted > 10


async def test_a_server_out_of_descriptors_says_so_and_does_not_spin(spawn, tmp_path):
    np.save(tmp_path / "a.npy", ARRAY)
    server = spawn("--shared-memory", "--data-root", tmp_path)
    process = psutil.Process(server.process.pid)
    async with connect(server.address) as client, grpc.aio.insecure_channel(server.address) as channel:
        await client.load("a.npy")
        offer = await SchedulerServiceStub(channel).ShareMemory(pb.ShareMemoryRequest(size=1), metadata=as_client("x"))
        limits = process.rlimit(resource.RLIMIT_NOFILE)
        process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        for call in (client.shared_array(1, "u1"), client.load("a.npy")):
            with pytest.raises(ResourceExhausted, match="the server has run out of file descriptors"):
                await call
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as side:
            side.connect("\0" + offer.sockets[0][1:])
            await client.devices()
            await eventually(lambda: process.status() == psutil.STATUS_SLEEPING)
        process.rlimit(resource.RLIMIT_NOFILE, limits)
        assert (await client.shared_array(1, "u1")).shape == (1,)


@pytest.mark.slow
@pytest.mark.parametrize("size", [MIB // 2, 8 * MIB])
async def test_a_cpu_device_out_of_address_space_says_so_and_goes_on(spawn, size):
    server = spawn("--device", "cpu")
    process, kept = psutil.Process(server.process.pid), []
    async with connect(server.address) as client:
        tensor = await client.put(array := noise((size,), "u1"))
        await tensor[::-1].read()
        process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms + 300 * MIB,) * 2)
        with contextlib.suppress(ResourceExhausted):
            while True:
                kept.append(await tensor[::-1].keep())
        with pytest.raises(ResourceExhausted, match="address space"):
            await client.keep([tensor[n:] for n in range(1, 200)])
        kept.clear()
        assert_same(await tensor[::-1].read(), array[::-1])
