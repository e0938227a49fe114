"""Transfers over networks that reset, go silent or crawl, on both routes."""

import asyncio
import contextlib
import gc
import socket
import sys
import tracemalloc

import pytest

from clsched.limits import MIB
from clsched.service.tickets import TICKET_BYTES
from clsched_client import Cancelled, DeadlineExceeded, Unavailable, connect
from clsched_client._transport import direct as opening
from tests.support.arrays import assert_same, noise
from tests.support.proxy import HOST, Proxy
from tests.support.servers import eventually, skip_ahead

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has more than one loopback address")

LARGE = noise((32 * MIB,), "u1")


def port_of(address):
    return int(address.rpartition(":")[2])


class Network:
    """A server, and a client that reaches it through a proxy."""

    def __init__(self, server, proxy, client, route):
        self.server, self.proxy, self.client = server, proxy, client
        self._port = port_of(server.core.direct.addresses[0] if route == "direct" else server.address)

    @property
    def carried(self):
        """The bytes that have taken the route under test."""
        return self.proxy.carried(self._port)


@pytest.fixture(params=["direct", "gRPC"])
async def network(start, request):
    async with contextlib.AsyncExitStack() as stack:

        async def make(**limits):
            server = await start(direct=None if request.param == "direct" else "off", **limits)
            proxy = stack.enter_context(Proxy(map(port_of, [server.address, *server.core.direct.addresses])))
            client = await stack.enter_async_context(connect(f"{HOST}:{port_of(server.address)}"))
            return Network(server, proxy, client, request.param)

        yield make


@pytest.mark.parametrize("way", ["up", "replace", "down"])
async def test_a_reset_connection_is_retried(network, way):
    net = await network()
    tensor = await net.client.put(LARGE if way == "down" else LARGE[:1], name="old")
    for connection in net.proxy.connections:
        connection.carried = [0, 0]
    net.proxy.resets_after = [MIB]
    if way != "down":
        tensor = await net.client.put(LARGE, name="old" if way == "replace" else "new", replace=way == "replace")
    assert_same(await tensor.read(), LARGE)
    assert not net.proxy.resets_after
    assert net.carried > LARGE.nbytes
    assert len(net.server.engine.store) == 1 + (way == "up")


@pytest.mark.parametrize("network", ["direct"], indirect=True)
@pytest.mark.parametrize("way", ["up", "down"])
async def test_a_job_whose_links_break_before_it_is_sent_is_retried(network, way):
    """The limit leaves the client one job of this priority, so the second waits in the client."""
    net, array = await network(client_jobs=2), LARGE[: 2 * MIB]
    tensor, port = await net.client.put(array), port_of(net.server.core.direct.addresses[0])
    with net.server.held():
        first = asyncio.create_task(tensor[:9][::-1].keep())
        await net.server.queued(1)
        second = asyncio.create_task(net.client.put(array) if way == "up" else tensor.read())
        await net.client.devices()  # By its end the second job waits.
        connections = len(net.proxy.connections)
        net.proxy.reset(port)
        await eventually(lambda: second.done() or len(net.proxy.connections) > connections)
    assert_same(await (await first).read(), array[:9][::-1])
    assert_same(await (await second).read() if way == "up" else await second, array)


async def test_connections_that_keep_breaking_give_an_error_and_keep_nothing(network):
    net = await network()
    net.proxy.resets_after = [MIB] * 100
    with pytest.raises(Unavailable) as raised:
        await net.client.put(LARGE, name="never")
    assert raised.value.reason == "CONNECTION_LOST"
    await net.server.empty()


@pytest.mark.slow
async def test_connections_that_went_silent_are_replaced(network):
    net = await network()
    tensor = await net.client.put(LARGE)

    def silence_once(moved, total):
        if not any(connection.silent for connection in net.proxy.connections):
            net.proxy.go_silent()

    assert_same(await tensor.read(progress=silence_once), LARGE)
    assert any(connection.silent for connection in net.proxy.connections)


@pytest.mark.slow
async def test_an_upload_that_silent_connections_took_whole_is_sent_again(network):
    """The sockets' buffers have room for all of it, so no send is left waiting."""
    net, array = await network(), LARGE[: 2 * MIB]
    await net.client.put(array)
    net.proxy.go_silent()
    assert_same(await (await net.client.put(array)).read(), array)


@pytest.mark.slow
async def test_a_slow_link_is_no_stall(network):
    """Each way takes longer than the stall limit, and no chunk passes within it."""
    net, array = await network(stall_seconds=2), LARGE[: MIB + 1]
    net.proxy.bytes_per_second = 300_000
    assert_same(await (await net.client.put(array)).read(), array)
    assert net.carried > 2 * array.nbytes


@pytest.mark.slow
async def test_cancelled_and_timed_out_transfers_leak_nothing(network):
    net = await network()
    tensor = await net.client.put(LARGE)

    async def interrupt(times):
        for call in (tensor.read, lambda **options: net.client.put(LARGE, **options)) * times:
            started = asyncio.Event()
            task = asyncio.create_task(call(progress=lambda *_, started=started: started.set()))
            await started.wait()
            task.cancel()
            await asyncio.wait([task])
            with pytest.raises(DeadlineExceeded):
                await call(timeout=0.003)
        await tensor.read()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = await interrupt(1), await interrupt(10)
    finally:
        tracemalloc.stop()
    assert after - before < 4 * MIB
    await tensor.delete()
    await net.server.empty()


@pytest.mark.parametrize("direct_port", ["closed", "not asked for"])
async def test_a_client_that_cannot_reach_the_direct_port_tries_once(start, monkeypatch, direct_port):
    server, offers = await start(), []
    offer = server.core.direct.offer
    monkeypatch.setattr(server.core.direct, "offer", lambda *arguments: offers.append(1) or offer(*arguments))
    if direct_port == "not asked for":  # As through a port-forward, the client dials a port that is not the server's.
        monkeypatch.setattr(server.core.direct, "_beside", {})
    with Proxy([port_of(server.address)]) as proxy:
        async with connect(f"{HOST}:{port_of(server.address)}") as client:
            for _ in range(3):
                assert_same(await client.tensor(LARGE[: 3 * MIB]).read(), LARGE[: 3 * MIB])
        assert proxy.carried(port_of(server.address)) > 18 * MIB
    assert len(offers) == (direct_port == "closed")


async def test_calls_that_give_up_early_still_learn_that_the_direct_port_is_mute(start):
    server = await start()
    with (
        Proxy([port_of(server.address)]),
        socket.create_server((HOST, port_of(server.core.direct.addresses[0]))),
    ):
        async with connect(f"{HOST}:{port_of(server.address)}") as client:
            tensor = client.tensor(LARGE[: 2 * MIB])
            impatient = asyncio.create_task(tensor.read())
            await eventually(lambda: server.core.direct._groups)
            offered = list(server.core.direct._groups.values())
            impatient.cancel()
            await asyncio.wait([impatient])
            assert_same(await tensor.read(), LARGE[: 2 * MIB])
            assert list(server.core.direct._groups.values()) == offered


async def test_closing_a_client_ends_its_wait_for_the_direct_port(start):
    server = await start()
    with (
        Proxy([port_of(server.address)]),
        socket.create_server((HOST, port_of(server.core.direct.addresses[0]))),
    ):
        async with connect(f"{HOST}:{port_of(server.address)}") as client:
            waiting = asyncio.create_task(client.put(LARGE))
            await eventually(lambda: server.core.direct._groups)
        with pytest.raises(Cancelled, match="the client is closed"):
            await waiting


async def test_a_reset_after_the_first_greeting_does_not_rule_the_direct_port_out(start, monkeypatch):
    monkeypatch.setattr(opening, "_PAUSE_SECONDS", 0)
    server, array = await start(), LARGE[: 2 * MIB]
    port = port_of(server.core.direct.addresses[0])
    with Proxy([port_of(server.address)]), Proxy([port]) as direct:
        direct.resets_after = [TICKET_BYTES]
        async with connect(f"{HOST}:{port_of(server.address)}") as client:
            for _ in range(2):
                assert_same(await client.tensor(array).read(), array)
        assert not direct.resets_after
        assert direct.carried(port) > 2 * array.nbytes


@pytest.mark.parametrize("step", ["_connect", "_expect"])
async def test_a_pause_of_the_client_does_not_rule_the_direct_port_out(start, monkeypatch, step):
    server, array, real = await start(), LARGE[: 2 * MIB], getattr(opening, step)

    async def after_a_pause(*arguments):
        monkeypatch.setattr(opening, step, real)
        skip_ahead(monkeypatch, 3)
        for _ in range(3):  # A timer that is due takes effect within these turns.
            await asyncio.sleep(0)
        return await real(*arguments)

    monkeypatch.setattr(opening, step, after_a_pause)
    port = port_of(server.core.direct.addresses[0])
    with Proxy([port_of(server.address), port]) as proxy:
        async with connect(f"{HOST}:{port_of(server.address)}") as client:
            assert_same(await client.tensor(array).read(), array)
        assert proxy.carried(port) > 2 * array.nbytes
