"""The direct port, as a client in another language would use it, and as one might misuse it."""

import asyncio
import contextlib
import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme
import uvloop

from clsched.device import selftest
from clsched.limits import MIB, PIECE_BYTES
from clsched.queue.policy import Lane
from clsched.service import tickets
from clsched.store import stall
from clsched.wire import clsched_pb2 as pb
from clsched.wire import pacer
from clsched.wire.link import Link, Threads
from clsched_client import TLS
from tests.support.arrays import assert_same, noise
from tests.support.messages import info, refusal
from tests.support.servers import as_client, eventually

HEADER = struct.Struct("<QIIQ")
ARRAY = noise((3 * MIB,), "u1")


class Raw:
    """Follows docs/protocol.md."""

    def __init__(self, server, stack):
        self.server, self._stack = server, stack

    def offer(self, connections=1, client="raw"):
        port = int(self.server.address.rpartition(":")[2])
        request = pb.OpenDirectRequest(connections=connections, listener_port=port)
        return self.server.stub.OpenDirect(request, metadata=as_client(client))

    async def dial(self, first_bytes):
        reader, writer = await asyncio.open_connection(*self.server.core.direct.addresses[0].split(":"))
        self._stack.callback(writer.close)
        assert await reader.readexactly(16) == self.server.core.direct.greeting
        writer.write(first_bytes)
        return reader, writer

    async def link(self, client="raw"):
        reader, writer = await self.dial((await self.offer(client=client)).tickets[0])
        assert await reader.readexactly(HEADER.size) == bytes(HEADER.size)
        return reader, writer

    async def submit(self, output):
        """Gives the Pipeline call of job 7, once that has started."""
        call = self.server.stub.Pipeline(metadata=as_client("raw"))
        self._stack.callback(call.cancel)
        job = pb.Job(id=7, direct=True, inputs=[{"streamed": info(ARRAY)}], outputs=[output])
        await call.write(pb.PipelineRequest(jobs=[job]))
        assert (await call.read()).updates[0].HasField("started")
        return call


def frame(start, stop, number=0, job_id=7):
    return HEADER.pack(job_id, number, stop - start, start) + ARRAY[start:stop].tobytes().ljust(stop - start)


async def closes(reader):
    with contextlib.suppress(ConnectionError):
        await reader.read()
    return True


@pytest.fixture
async def raw(start):
    with contextlib.ExitStack() as stack:
        yield Raw(await start(), stack)


async def test_a_round_trip_in_frames(raw):
    (reader, writer), received = await raw.link(), bytearray(ARRAY.nbytes)
    call = await raw.submit({"streamed": {}})
    writer.write(frame(MIB, 3 * MIB) + bytes(HEADER.size) + frame(0, 5, job_id=8) + frame(0, MIB))
    missing = ARRAY.nbytes
    while missing:
        job_id, number, size, offset = HEADER.unpack(await reader.readexactly(HEADER.size))
        assert (job_id, number) == (7 if size else 0, 0)
        received[offset : offset + size], missing = await reader.readexactly(size), missing - size
    assert received == ARRAY.tobytes()
    assert (await call.read()).updates[0].HasField("result")


@pytest.mark.parametrize(
    ("frames", "reason"),
    [
        (lambda: frame(3 * MIB - 4, 3 * MIB + 1), "BAD_LENGTH"),
        (lambda: HEADER.pack(7, 0, 1, 2**64 - 1) + b"x", "BAD_LENGTH"),
        (lambda: frame(0, 100) + frame(99, 200), "BAD_LENGTH"),
        (lambda: frame(0, 100, number=1), "BAD_LENGTH"),
        (lambda: HEADER.pack(7, 0, 2**32 - 1, 0), "CONNECTION_LOST"),
        (lambda: noise((999,), "u1").tobytes(), "CONNECTION_LOST"),
    ],
)
async def test_a_bad_frame_costs_its_link_and_its_job(raw, frames, reason):
    reader, writer = await raw.link()
    call = await raw.submit({"keep": {"name": "never"}})
    writer.write(frames())
    assert (await call.read()).updates[0].failure.reason == reason
    assert await closes(reader)
    await raw.server.empty()
    assert_same(await (await raw.server.client()).tensor(ARRAY).read(), ARRAY)


async def test_an_upload_with_a_gap_keeps_nothing(raw):
    _, writer = await raw.link()
    call = await raw.submit({"keep": {"name": "never"}})
    writer.write(frame(0, MIB) + frame(MIB + 1, 3 * MIB))
    writer.write_eof()
    assert (await call.read()).updates[0].failure.reason == "CONNECTION_LOST"
    await raw.server.empty()


async def test_another_clients_link_cannot_fill_a_job(raw):
    (_, own), (other_reader, other) = await raw.link(), await raw.link("other")
    call = await raw.submit({"keep": {"name": "x"}})
    other.write(HEADER.pack(7, 0, MIB, 0) + bytes(MIB))
    other.write_eof()
    assert await closes(other_reader)
    own.write(frame(0, 3 * MIB))
    assert (await call.read()).updates[0].HasField("result")
    assert_same(await (await (await raw.server.client()).get("x")).read(), ARRAY)


async def test_a_wrong_used_or_old_ticket_and_silence_are_turned_away(raw, monkeypatch):
    used = (await raw.offer()).tickets[0]
    await (await raw.dial(used))[0].readexactly(HEADER.size)
    monkeypatch.setattr(tickets, "_TICKET_SECONDS", 0.05)
    old = (await raw.offer(client="late")).tickets[0]
    await eventually(lambda: raw.server.core.direct.connections == 1)
    for shown in (used, old, bytes(32), b"GET / HTTP/1.1\r\n\r\n", b""):
        reader, _ = await raw.dial(shown)
        with contextlib.suppress(ConnectionError):
            assert await reader.read() == b""
    assert raw.server.core.direct.connections == 1


@pytest.mark.slow
async def test_a_silent_link_stalls_its_job_and_goes_with_the_lease(start):
    with contextlib.ExitStack() as stack:
        raw = Raw(await start(stall_seconds=1, lease_seconds=4), stack)
        reader, _ = await raw.link()
        call = await raw.submit({"keep": {"name": "never"}})
        assert (await call.read()).updates[0].failure.reason == "STALLED"
        assert await closes(reader)
        await eventually(lambda: not raw.server.core.direct.connections)


async def test_hundreds_of_idle_connections_are_bounded(raw):
    direct = raw.server.core.direct
    with contextlib.ExitStack() as stack:
        for _ in range(600):
            stack.enter_context(socket.create_connection(direct.addresses[0].split(":")))
            await asyncio.sleep(0)
            assert len(direct._acceptor._strangers) <= 128
        assert_same(await (await raw.server.client()).tensor(ARRAY).read(), ARRAY)
        assert direct.connections == 4


async def test_at_the_limit_of_connections_a_client_stays_on_grpc(start):
    with contextlib.ExitStack() as stack:
        raw = Raw(await start(direct_connections=5), stack)
        await raw.offer(5)
        assert "direct_connections=5" in str(await refusal(raw.offer(client="other")))
        assert (await refusal(raw.offer(17))).code == "INVALID_ARGUMENT"
        assert_same(await (await raw.server.client()).tensor(ARRAY).read(), ARRAY)


@pytest.mark.parametrize(("direct", "connections"), [(None, 0), ("127.0.0.1:0", 4)])
async def test_under_tls_nothing_is_in_the_clear_unless_asked_for(start, tmp_path, direct, connections):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "pem")
    server = await start(tls_cert=pem, tls_key=pem, direct=direct)
    client = await server.client(tls=TLS(authority.cert_pem.bytes()))
    assert_same(await client.tensor(ARRAY).read(), ARRAY)
    assert (len(server.core.direct.addresses), server.core.direct.connections) == (bool(direct), connections)


@pytest.mark.slow
@pytest.mark.parametrize("direct", [None, "off"])
async def test_an_urgent_result_passes_bulk_chunks(start, monkeypatch, direct):
    """Here bulk chunks wait for as long as urgent ones are expected, so a far smaller bulk read must end later."""
    monkeypatch.setattr(pacer, "_OUTRANKED_BYTES_PER_SECOND", 1)
    monkeypatch.setattr(pacer, "_ACTIVE_SECONDS", 1000)
    client, started = await (await start(direct=direct)).client(), asyncio.Event()
    tensor = await client.put(ARRAY)
    urgent = asyncio.create_task(tensor.tile(80).read(priority="high", progress=lambda *_: started.set()))
    await started.wait()
    bulk = asyncio.create_task(tensor.read())
    assert ((await urgent).reshape(80, -1) == ARRAY).all()
    assert not bulk.done()
    bulk.cancel()
    await asyncio.wait([bulk])


async def test_a_flood_of_heartbeats_does_not_hold_the_event_loop(raw):
    _, writer = await raw.link()
    (group,) = raw.server.core.direct._groups.values()
    writer.write(bytes(1000 * HEADER.size))
    while (heard := group.client.heartbeats) < 1000:
        await asyncio.sleep(0)
        assert group.client.heartbeats - heard <= 1


async def test_a_link_moves_whole_pieces_under_uvloop():
    """That loop makes a socket non-blocking whenever it begins to watch it."""

    async def blocks_after_waiting():
        ours, theirs = socket.socketpair()
        with theirs, ThreadPoolExecutor(1) as pool:
            link = Link(ours, Threads(pool.submit, pool.submit), beat_seconds=60, patience=600)
            waiting = asyncio.create_task(link.next_frame())
            await asyncio.sleep(0)
            theirs.send(HEADER.pack(0, 0, 0, 0))
            await waiting
            try:
                return os.get_blocking(ours.fileno())
            finally:
                link.close()

    assert await asyncio.to_thread(uvloop.run, blocks_after_waiting())


async def test_pieces_are_received_while_earlier_ones_wait_for_the_device(start):
    server, array = await start(), noise((6 * PIECE_BYTES,), "u1")
    client, staging = await server.client(), server.worker.staging["normal"]
    idle = len(staging.free)
    with server.held(Lane.UPLOAD):
        putting = asyncio.create_task(client.put(array))
        await eventually(lambda: len(staging.free) <= idle - 6)  # There are four connections.
        assert not putting.done()
    tensor = await putting
    assert_same(await tensor.read(), array)
    await tensor.delete()
    await server.empty()


async def test_an_upload_that_fails_on_the_device_fails_its_job_at_once(raw, monkeypatch):
    """No later frame comes, which could have met the error."""
    _, writer = await raw.link()
    call = await raw.submit({"keep": {"name": "never"}})
    monkeypatch.setattr(selftest, "responds", lambda device: True)
    monkeypatch.setattr(raw.server.worker.device.queues[Lane.UPLOAD], "write", lambda *_: 1 / 0)
    writer.write(frame(0, 3 * MIB))
    assert (await call.read()).updates[0].failure.code == "INTERNAL"
    await raw.server.empty()


@pytest.mark.parametrize("way", ["up", "down"])
async def test_a_wait_for_staging_memory_is_no_stall(start, monkeypatch, way):
    server, checks, check = await start(stall_seconds=1), [], stall.StallTimeout._check
    client, staging = await server.client(), server.worker.staging["normal"]
    tensor = await client.put(ARRAY)
    await eventually(lambda: len(staging.free) == 16)
    taken, staging.free = staging.free, []
    moving = asyncio.create_task(client.put(ARRAY) if way == "up" else tensor.read())
    await eventually(lambda: staging._waiting)
    monkeypatch.setattr(stall, "_MOST_CHECKS", 4)
    monkeypatch.setattr(stall.StallTimeout, "_check", lambda timeout: checks.append(1) or check(timeout))
    await eventually(lambda: len(checks) > 8 or moving.done())
    monkeypatch.undo()
    for piece in taken:
        staging.release(piece)
    assert_same(await (await moving).read() if way == "up" else await moving, ARRAY)
