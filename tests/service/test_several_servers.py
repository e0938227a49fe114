import asyncio
import contextlib
import json
import socket

import grpc
import numpy as np
import pytest

from clsched.wire import clsched_pb2 as pb
from clsched.wire.clsched_pb2_grpc import SchedulerServiceStub
from clsched_client import AlreadyExists, NotFound, Unavailable, concatenate, connect
from tests.support.arrays import assert_same, noise
from tests.support.messages import inline
from tests.support.servers import closed_port, eventually, running

ARRAY = noise((20, 30))


async def jobs(client):
    return np.array([device.jobs for device in await client.devices()])


@pytest.mark.slow
async def test_one_shot_jobs_spread_evenly_and_outlive_a_killed_server(spawn):
    servers, large = [spawn() for _ in range(3)], noise((1200, 1000))
    async with connect([server.address for server in servers]) as client:
        await asyncio.gather(*(client.tensor(ARRAY).T.read() for _ in range(90)))
        assert (await jobs(client)).tolist() == [30, 30, 30]
        tensors = {tensor.server: tensor for tensor in [await client.put(ARRAY) for _ in range(3)]}
        done = 0

        async def work(array):
            nonlocal done
            while done < 300:
                assert_same(await client.tensor(array).T.read(), array.T)
                if (done := done + 1) == 100:
                    servers[1].process.kill()

        await asyncio.gather(*map(work, [ARRAY, large] * 6))
        with pytest.raises(Unavailable, match=servers[1].address):
            await tensors.pop(servers[1].address).read()
        for result in await client.read(list(tensors.values())):
            assert_same(result, ARRAY)
        assert len(await client.tensors()) == len(await client.devices()) == 2


async def test_delete_waits_for_a_keep_that_is_still_looking_for_its_server(start):
    async with connect([(await start()).address for _ in range(2)]) as client:
        tensor = await client.put(ARRAY)
        kept, _ = await asyncio.gather(tensor.T.keep("kept"), tensor.delete())
        assert_same(await kept.read(), ARRAY.T)


async def test_a_name_always_goes_to_the_same_server(start):
    addresses = [(await start()).address for _ in range(3)]
    async with connect(addresses) as one, connect(addresses[::-1]) as other:
        homes = {name: (await one.put(ARRAY, name=name)).server for name in map(str, range(24))}
        assert len(set(homes.values())) > 1
        assert {tensor.name: tensor.server for tensor in await other.tensors()} == homes
        for name, home in homes.items():
            with pytest.raises(AlreadyExists):
                await other.put(ARRAY, name=name)
            await (await other.get(name)).delete()
            assert (await other.put(ARRAY, name=name)).server == home


async def test_inputs_on_different_servers_are_brought_together(start):
    addresses = [(await start()).address for _ in range(2)]
    async with connect([*addresses, closed_port()]) as client:
        a, b = await client.put(ARRAY), await client.put(ARRAY[::-1])
        assert {a.server, b.server} == set(addresses)
        assert_same(
            await concatenate([a, b[:2], client.tensor(ARRAY[:1])]).T.read(),
            np.concatenate([ARRAY, ARRAY[:-3:-1], ARRAY[:1]]).T,
        )
        assert sum(device.bytes_downloaded for device in await client.devices()) == (2 + 23) * ARRAY[0].nbytes
    async with connect(addresses) as client:
        source = await client.put(ARRAY)
        for row, kept in enumerate(await client.keep(source.unstack(), [f"row {n}" for n in range(20)])):
            assert_same(await (await client.get(kept.name)).read(), ARRAY[row])


async def test_a_dns_name_with_several_addresses(start, monkeypatch):
    port = closed_port().rpartition(":")[2]
    hosts = ["127.0.0.1", "127.0.0.2"]
    for host in hosts:
        await start(listen=(f"{host}:{port}",))
    records = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (host, int(port))) for host in hosts]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments: records)
    async with connect(f"nodes.test:{port}") as client:
        for _ in range(10):
            await client.tensor(ARRAY).read()
        assert (await jobs(client)).tolist() == [5, 5]


async def test_a_stock_client_spreads_calls_with_round_robin(start):
    servers = [await start() for _ in range(3)]
    options = [("grpc.service_config", json.dumps({"loadBalancingConfig": [{"round_robin": {}}]}))]
    async with grpc.aio.insecure_channel("ipv4:" + ",".join(server.address for server in servers), options) as channel:
        for _ in range(60):
            await SchedulerServiceStub(channel).Run(pb.RunRequest(job=pb.Job(inputs=[inline(ARRAY)])))
    assert min(server.worker.jobs for server in servers) > 10


@pytest.mark.slow
async def test_a_read_in_place_is_not_repeated_on_half_written_input(spawn):
    server, array = spawn(), noise((8192, 4096))

    def progress(done, total):
        if 2 * done > total:
            server.process.kill()

    async with connect(server.address) as client:
        with pytest.raises(Unavailable, match="half written"):
            await client.tensor(array)[::-1].read(out=array, progress=progress)


@pytest.fixture
def dns(monkeypatch):
    """The hosts that every name stands for, which a test may change."""
    hosts, real = [], socket.getaddrinfo

    def getaddrinfo(host, port, *arguments):
        if not host.endswith(".test"):
            return real(host, port, *arguments)
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (each, int(port))) for each in hosts]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr("clsched_client._transport.servers._RESOLVE_SECONDS", 0)
    return hosts


async def test_a_name_that_goes_from_one_address_to_two(start, dns):
    port, large = closed_port().rpartition(":")[2], noise((1500, 1000))
    await start(listen=(f"127.0.0.2:{port}",))
    dns.append("127.0.0.2")
    async with connect(f"nodes.test:{port}") as client:
        tensor = await client.put(large)
        assert tensor.server == f"nodes.test:{port}"
        await start(listen=(f"127.0.0.1:{port}",))
        dns.insert(0, "127.0.0.1")

        async def found():
            return len(await client.devices()) == 2

        await eventually(found)
        for priority in ("high", "normal", "low") * 2:
            assert_same(await tensor.read(priority=priority), large)
            assert_same(await client.tensor(ARRAY).read(priority=priority), ARRAY)
        assert min(await jobs(client)) > 0


async def test_handles_follow_a_server_that_comes_back_at_another_address(dns, tmp_path):
    port = closed_port().rpartition(":")[2]
    async with contextlib.AsyncExitStack() as stack:
        async with running(listen=(f"127.0.0.1:{port}",), state_dir=tmp_path):
            dns.append("127.0.0.1")
            client = await stack.enter_async_context(connect(f"nodes.test:{port}"))
            tensor = await client.put(ARRAY, name="t")
        async with running(listen=(f"127.0.0.2:{port}",), state_dir=tmp_path):
            dns[:] = ["127.0.0.2"]
            assert_same(await tensor.read(), ARRAY)
            assert len(await client.devices()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("later", [["127.0.0.2", "127.0.0.1"], ["127.0.0.3", "127.0.0.4"], ["127.0.0.4", "127.0.0.3"]])
async def test_each_handle_finds_its_own_state_directory(dns, tmp_path, later):
    port = closed_port().rpartition(":")[2]

    @contextlib.asynccontextmanager
    async def pods(hosts):
        async with contextlib.AsyncExitStack() as stack:
            for number, host in enumerate(hosts):
                await stack.enter_async_context(running(listen=(f"{host}:{port}",), state_dir=tmp_path / str(number)))
            dns[:] = hosts
            yield

    async with contextlib.AsyncExitStack() as stack:
        async with pods(["127.0.0.1", "127.0.0.2"]):
            client = await stack.enter_async_context(connect(f"nodes.test:{port}"))
            tensors = [await client.put(ARRAY + n, name=str(n)) for n in range(30)]
            assert len({tensor.server for tensor in tensors}) == 2
        async with pods(later):
            await eventually(lambda: all_answer(client))
            for n, tensor in enumerate(tensors[:10]):
                assert_same(await tensor.read(), ARRAY + n)
            for tensor in tensors[10:20]:
                await tensor.write(0)
            await client.delete(tensors[20:])
            assert sorted(int(tensor.name) for tensor in await client.tensors()) == list(range(20))
            assert not (await (await client.get("15")).read()).any()


async def all_answer(client):
    with contextlib.suppress(Unavailable):
        return len(await client.devices()) == 2


async def test_a_handle_is_not_deleted_by_a_server_with_another_state_directory(tmp_path):
    address = closed_port()
    async with contextlib.AsyncExitStack() as stack:
        async with running(listen=(address,), state_dir=tmp_path / "own"):
            tensor = await (await stack.enter_async_context(connect(address))).put(ARRAY, name="t")
        async with running(listen=(address,), state_dir=tmp_path / "other"):
            for call in (tensor.read, tensor.delete):
                with pytest.raises(NotFound, match="state directory that this server does not have"):
                    await call()
