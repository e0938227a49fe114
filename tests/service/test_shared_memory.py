import asyncio
import os
import socket
import sys

import numpy as np
import pytest

from clsched import memfd
from clsched.queue.policy import Lane
from clsched.wire import clsched_pb2 as pb
from clsched_client import Cancelled, PermissionDenied, Unavailable
from clsched_client._transport.shared import Regions
from tests.support.arrays import assert_same, noise
from tests.support.messages import info, refusal
from tests.support.servers import as_client, eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")

ARRAY = noise((3000, 2000))


@pytest.fixture
async def server(start):
    return await start(shared_memory=True)


def shared_bytes(server):
    return next(iter(server.engine.clients._known.values())).tenant.shared_bytes


async def test_shared_arrays_and_their_views_never_touch_the_wire(client, monkeypatch):
    source, out = await client.shared_array(ARRAY.shape, ARRAY.dtype), await client.shared_array((2, 2000, 3000), "u2")
    monkeypatch.setattr("clsched_client._transport.encoding.Transfer", None)
    source[:] = ARRAY
    await client.tensor(source).T.read(out=out[1])
    assert_same(out[1], ARRAY.T)
    assert not out[0].any()
    assert_same(await (await client.put(source[100:].T))[5].read(), ARRAY[100:, 5])
    monkeypatch.undo()
    assert_same(await client.tensor(source[:, ::2]).read(), ARRAY[:, ::2])
    assert (await client.shared_array((0, 3), "f4")).shape == (0, 3)


async def test_it_is_off_by_default(start):
    with pytest.raises(PermissionDenied, match="--shared-memory"):
        await (await (await start()).client()).shared_array(4, "u1")


async def test_a_region_is_freed_with_its_last_view(server):
    client = await server.client()
    view = (await client.shared_array(1000, "u1"))[10:]
    await client.tensor(view).read()
    assert shared_bytes(server) == 1000
    del view
    await eventually(lambda: not shared_bytes(server))


@pytest.mark.parametrize("closing", [False, True])
async def test_a_call_ends_only_when_the_device_no_longer_writes(server, closing):
    client = await server.client()
    tensor, out = await client.put(ARRAY), await client.shared_array(ARRAY.shape, ARRAY.dtype)
    with server.held(Lane.DOWNLOAD):
        job = asyncio.ensure_future(tensor.read(out=out))
        await eventually(lambda: server.worker.policy.lanes[Lane.DOWNLOAD].steps)
        closed = asyncio.ensure_future(client.close() if closing else asyncio.sleep(0, job.cancel()))
        await eventually(lambda: next(iter(server.engine.jobs)).error)
        await (await server.client()).devices()
        assert not job.done()
    await asyncio.wait([job, closed])
    assert job.cancelled() or isinstance(job.exception(), Cancelled)
    assert not server.worker.accounts


async def test_a_ticket_that_lapsed_with_its_lease_is_replaced(server, monkeypatch):
    client, register, clients, offers = await server.client(), Regions._register, server.engine.clients, []

    async def late(regions, side, offer, *rest):
        if not offers:
            clients.end_all(Unavailable("the lease ran out", "LEASE_EXPIRED"))
        offers.append(offer)
        await register(regions, side, offer, *rest)

    monkeypatch.setattr(Regions, "_register", late)
    assert not (await client.shared_array(8, "u1")).any()
    assert len(offers) == 2


async def register(server, size=4096, sealed=True, ticket=None):
    offer = await server.stub.ShareMemory(pb.ShareMemoryRequest(size=4096), metadata=as_client("raw"))
    descriptor, side = memfd.create(), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    os.pwrite(descriptor, bytes(range(256)) * (size // 256), 0)
    if sealed:
        memfd.seal_size(descriptor)
    side.connect("\0" + offer.sockets[0][1:])
    socket.send_fds(side, [ticket or offer.ticket], [descriptor])
    os.close(descriptor)
    return offer, side, pb.Failure.FromString(await asyncio.to_thread(side.recv, 4096)).code


def reading(region, offset=0):
    source = {"shared": {"info": info(np.zeros(4096, "u1")), "place": {"region": region, "offset": offset}}}
    return pb.RunRequest(job=pb.Job(inputs=[source]))


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"sealed": False}, "INVALID_ARGUMENT"),
        ({"size": 256}, "INVALID_ARGUMENT"),
        ({"ticket": b"guess"}, "UNAUTHENTICATED"),
    ],
)
async def test_the_side_socket_refuses_what_could_hurt_the_server(server, options, code):
    offer, side, answer = await register(server, **options)
    side.close()
    assert answer == code
    assert (await refusal(server.stub.Run(reading(offer.region), metadata=as_client("raw")))).reason == "NO_SUCH_REGION"


async def test_a_region_is_its_clients_alone_and_outlives_it_until_its_jobs_end(server):
    offer, side, answer = await register(server)
    assert answer == "OK"
    assert (
        await refusal(server.stub.Run(reading(offer.region), metadata=as_client("other")))
    ).reason == "NO_SUCH_REGION"
    assert (
        await refusal(server.stub.Run(reading(offer.region, 1), metadata=as_client("raw")))
    ).reason == "OUT_OF_BOUNDS"
    with server.held(Lane.UPLOAD):
        call = server.stub.Run(reading(offer.region), metadata=as_client("raw"))
        await server.queued(1)
        side.close()
        await eventually(lambda: not server.core.shared._grants[offer.region].open)
    assert (await call).result.outputs[0].data == bytes(range(256)) * 16
    await eventually(lambda: not shared_bytes(server))
