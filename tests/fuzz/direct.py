"""Cases for the direct port. They speak the protocol as docs/protocol.md gives it, without the client's code."""

import asyncio
import contextlib
import itertools
import random
import struct
from collections.abc import Callable

from clsched.limits import MIB
from clsched.wire import clsched_pb2 as pb
from tests.fuzz.session import HOST, Session, assert_typed
from tests.fuzz.spoiling import NUMBERS

_HEADER = struct.Struct("<QIIQ")
_HEARTBEAT = bytes(_HEADER.size)
_LARGEST_FRAME_BYTES = 8 * MIB
_HARMLESS = "none", "heartbeats", "another job's"

_Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


async def ticket(session: Session) -> str:
    """A wrong or a used ticket must close the connection, and must get no byte."""
    rng = session.rng
    async with contextlib.AsyncExitStack() as stack:
        offer = await _offer(session, 1, pb.PRIORITY_NORMAL)
        (good,) = offer.tickets
        if used := rng.random() < 0.3:
            await _admitted(stack, offer, good)
        wrong = good[: rng.randrange(1, len(good))], good[::-1], rng.randbytes(rng.choice((32, 33, 5000))), _HEARTBEAT
        session.sent = shown = good if used else rng.choice(wrong)
        reader, _ = await _connect(stack, offer, shown)
        with contextlib.suppress(ConnectionError):
            assert not await reader.read(1), "a bad ticket was let in"
        if not used:
            await _admitted(stack, offer, good)
    return "right"


async def frames(session: Session) -> str:
    """A job reverses its streamed input, and one of the input's frames may be replaced."""
    rng = session.rng
    data, priority = rng.randbytes(rng.choice((1, 1000, 1000, 70_000, 3 * MIB // 2))), rng.randrange(1, 4)
    job = pb.Job(id=rng.randrange(1, 1 << 60), priority=priority, direct=True, outputs=[{"streamed": {}}])
    job.inputs.add(streamed={"shape": [len(data)], "dtype": "uint8"})
    job.nodes.add(flip={"axes": [0]})
    edges = sorted({0, len(data), *(rng.randrange(len(data)) for _ in range(rng.randrange(5)))})
    pieces = [(start, data[start:end]) for start, end in itertools.pairwise(edges)]
    rng.shuffle(pieces)
    faults = _faults(job.id, *pieces.pop(), len(data), rng)
    fault = rng.choice(list(faults))
    sent = [_frame(job.id, 0, *piece) for piece in pieces]
    sent.insert(len(sent) if fault == "cut short" else rng.randint(0, len(sent)), faults[fault]())
    session.sent = fault, [(each[: _HEADER.size].hex(), len(each)) for each in sent]

    async with contextlib.AsyncExitStack() as stack:
        offer = await _offer(session, rng.randint(1, 3), priority)
        connections = [await _admitted(stack, offer, each) for each in offer.tickets]
        call = session.start("Pipeline", [pb.PipelineRequest(jobs=[job]).SerializeToString()])
        stack.callback(call.cancel)
        updates = (update for reply in call for update in pb.PipelineResponse.FromString(reply).updates)
        if (update := await asyncio.to_thread(next, updates, pb.JobUpdate())).HasField("started"):
            for each in sent:
                rng.choice(connections)[1].write(each)
            # A job that lacks bytes waits for them. Mostly the connections end, and sometimes it is left to stall.
            if fault in ("missing", "cut short", "noise before") and rng.random() < 0.9:
                for _, writer in connections:
                    with contextlib.suppress(OSError):
                        writer.write_eof()
            update = await asyncio.to_thread(next, updates, pb.JobUpdate())
        if update.HasField("failure"):
            assert_typed(update.failure.code, update.failure.message)
            assert fault not in _HARMLESS or update.failure.code != "INVALID_ARGUMENT", update.failure
            return update.failure.reason
        assert update.HasField("result"), "the call ended before its job"
        assert fault in (*_HARMLESS, "twice", "noise before"), "a job succeeded without all of its input"
        whole = await _receive(connections, job.id, data[::-1])
        assert whole or fault not in _HARMLESS, "a job succeeded, but some of its output never came"
    return "right" if whole else "answered"


def _faults(job_id: int, at: int, data: bytes, total: int, rng: random.Random) -> dict[str, Callable[[], bytes]]:
    """What may be sent in place of the frame that has this data."""
    good, hostile = _frame(job_id, 0, at, data), rng.choice([n for n in NUMBERS if n > 0])
    return {
        "none": lambda: good,
        "heartbeats": lambda: _HEARTBEAT * 50 + good + _HEARTBEAT,
        "another job's": lambda: _frame(job_id + 1, hostile % 2**32, hostile, data[::-1]) + good,
        "twice": lambda: good * 2,
        "noise before": lambda: rng.randbytes(rng.choice((1, 24, 100))) + good,
        "missing": lambda: b"",
        "cut short": lambda: good[: rng.randrange(len(good))],
        "wrong input": lambda: _frame(job_id, hostile % 2**32 or 1, at, data),
        "wrong offset": lambda: _frame(job_id, 0, min(at + hostile, 2**64 - 1), data),
        "past the end": lambda: _frame(job_id, 0, total, data),
        "too large": lambda: _HEADER.pack(job_id, 0, rng.choice((_LARGEST_FRAME_BYTES + 1, 2**32 - 1)), at) + data,
    }


def _frame(job_id: int, number: int, offset: int, data: bytes) -> bytes:
    return _HEADER.pack(job_id, number, len(data), offset) + data


async def _offer(session: Session, count: int, priority: int) -> pb.OpenDirectResponse:
    request = pb.OpenDirectRequest(priority=priority, connections=count, listener_port=session.ports.grpc)
    (offer,) = await session.call("OpenDirect", [request.SerializeToString()])
    assert len(offer.tickets) == count
    return offer


async def _connect(stack: contextlib.AsyncExitStack, offer: pb.OpenDirectResponse, shown: bytes) -> _Connection:
    reader, writer = await asyncio.open_connection(HOST, int(offer.address.removeprefix(":")))
    stack.callback(writer.transport.abort)
    assert await reader.readexactly(len(offer.greeting)) == offer.greeting
    writer.write(shown)
    return reader, writer


async def _admitted(stack: contextlib.AsyncExitStack, offer: pb.OpenDirectResponse, good: bytes) -> _Connection:
    reader, writer = await _connect(stack, offer, good)
    assert await reader.readexactly(_HEADER.size) == _HEARTBEAT
    return reader, writer


async def _receive(connections: list[_Connection], job_id: int, expected: bytes) -> bool:
    """Checks the frames that come, and gives whether they all did before the connections ended."""
    pieces: list[range] = []

    async def read(reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while sum(map(len, pieces)) < len(expected):
                if (header := await reader.readexactly(_HEADER.size)) != _HEARTBEAT:
                    *target, size, offset = _HEADER.unpack(header)
                    assert target == [job_id, 0], "a frame came for another job"
                    assert await reader.readexactly(size) == expected[offset : offset + size], "wrong data"
                    assert not any(offset < each.stop and each.start < offset + size for each in pieces), "a repeat"
                    pieces.append(range(offset, offset + size))
            for _, writer in connections:  # This ends the other readers.
                writer.transport.abort()

    await asyncio.gather(*(read(reader) for reader, _ in connections))
    return sum(map(len, pieces)) == len(expected)
