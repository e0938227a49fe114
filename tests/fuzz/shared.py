"""Cases for shared memory and its side socket. They follow the proto's comments, without the client's code."""

import asyncio
import contextlib
import mmap
import os
import random
import socket

from clsched import memfd
from clsched.errors import Error
from clsched.tensor import DTYPES, TensorInfo
from clsched.wire import clsched_pb2 as pb
from tests.fuzz import oracle
from tests.fuzz.requests import plausible_job
from tests.fuzz.session import Session, assert_typed
from tests.fuzz.spoiling import NUMBERS, spoil_some

_REGION_BYTES = 3 * mmap.PAGESIZE + 5


async def handover(session: Session) -> str:
    """A wrong ticket or a wrong descriptor must get a typed error, and must leave no region."""
    rng = session.rng
    with contextlib.ExitStack() as stack:
        offer = await _offer(session)
        ticket, descriptors = offer.ticket, [_memfd(stack, _REGION_BYTES)]
        session.sent = fault = rng.choice(("ticket", "used ticket", "descriptor", "no descriptor", "leaving"))
        match fault:
            case "ticket":
                ticket = rng.choice((ticket[:-1], ticket + b"\0", ticket[::-1], b"", rng.randbytes(5000)))
                descriptors *= rng.choice((1, 2, 200))
            case "used ticket":
                assert (await _hand_over(stack, offer, ticket, descriptors)).code == "OK"
            case "descriptor":
                descriptors = [_wrong_descriptor(stack, rng), *descriptors * rng.randrange(2)]
            case "no descriptor":
                descriptors = []
            case "leaving":
                side = _connect(stack, offer)
                if rng.random() < 0.7:
                    socket.send_fds(side, [ticket], descriptors)
                return "left"
        answer = await _hand_over(stack, offer, ticket, descriptors)
        assert answer.code != "OK", "a wrong handover was accepted"
        assert_typed(answer.code, answer.message)
        if fault != "used ticket":
            await _assert_no_region(session, offer)
        if fault == "ticket":
            good = await _hand_over(stack, offer, offer.ticket, descriptors[:1])
            assert good.code == "OK", "a stranger spoilt another's ticket"
    return "right"


async def job(session: Session) -> str:
    """A job reads and writes one region, at places that may overlap or lie outside it. No other byte may change."""
    rng, meaning = session.rng, pb.Job(inputs=[{}])
    while not meaning.inputs[0].HasField("inline") or meaning.outputs:
        meaning = plausible_job(rng)
    given = meaning.inputs[0].inline
    if rng.random() < 0.1:
        spoil_some(given.info, rng)
    source, target = _offset(len(given.data), rng), _offset(len(given.data), rng)

    with contextlib.ExitStack() as stack:
        offer, descriptor = await _offer(session), _memfd(stack, _REGION_BYTES)
        assert (await _hand_over(stack, offer, offer.ticket, [descriptor])).code == "OK"
        memory = stack.enter_context(mmap.mmap(descriptor, _REGION_BYTES))
        memory[:] = before = rng.randbytes(_REGION_BYTES)
        session.sent = sent = pb.Job(
            inputs=[{"shared": {"info": given.info, "place": {"region": offer.region, "offset": source}}}],
            nodes=meaning.nodes,
            outputs=[{"shared": {"region": offer.region, "offset": target}}],
        )
        try:
            result = await session.run(sent)
        except Error:
            assert memory[:] == before, "a refused job changed the memory"
            raise
        after = memory[:]

    source_end, target_end = source + _nbytes(given.info), target + _nbytes(result.info)
    assert max(source_end, target_end) <= _REGION_BYTES, "a place outside the region was accepted"
    assert (after[:target], after[target_end:]) == (before[:target], before[target_end:]), "other bytes changed"
    given.data, result.data = before[source:source_end], after[target:target_end]
    return "right" if oracle.check(meaning, [result]) else "answered"


def _offset(nbytes: int, rng: random.Random) -> int:
    hostile = rng.choice([number for number in NUMBERS if number >= 0])
    return rng.choice((0, rng.randrange(64), rng.randrange(4096), _REGION_BYTES - nbytes + rng.randrange(2), hostile))


def _nbytes(info: pb.TensorInfo) -> int:
    return TensorInfo(tuple(info.shape), DTYPES[info.dtype]).nbytes


def _memfd(stack: contextlib.ExitStack, size: int, sealed: bool = True) -> int:
    stack.callback(os.close, descriptor := memfd.create())
    os.ftruncate(descriptor, size)
    if sealed:
        memfd.seal_size(descriptor)
    return descriptor


def _wrong_descriptor(stack: contextlib.ExitStack, rng: random.Random) -> int:
    def opened(path: str, flags: int) -> int:
        stack.callback(os.close, descriptor := os.open(path, flags))
        return descriptor

    makers = (
        lambda: _memfd(stack, _REGION_BYTES, sealed=False),
        lambda: _memfd(stack, rng.choice((0, 1, _REGION_BYTES - 1))),
        lambda: opened(f"/proc/self/fd/{_memfd(stack, _REGION_BYTES)}", rng.choice((os.O_RDONLY, os.O_PATH))),
        lambda: opened(rng.choice((__file__, "/", "/dev/zero")), os.O_RDONLY),
        lambda: stack.enter_context(socket.socket(socket.AF_UNIX)).fileno(),
    )
    return rng.choice(makers)()


async def _offer(session: Session) -> pb.ShareMemoryResponse:
    (offer,) = await session.call("ShareMemory", [pb.ShareMemoryRequest(size=_REGION_BYTES).SerializeToString()])
    return offer


def _connect(stack: contextlib.ExitStack, offer: pb.ShareMemoryResponse) -> socket.socket:
    side = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    side.connect(offer.sockets[0].replace("@", "\0"))
    side.setblocking(False)
    return side


async def _hand_over(
    stack: contextlib.ExitStack, offer: pb.ShareMemoryResponse, ticket: bytes, descriptors: list[int]
) -> pb.Failure:
    socket.send_fds(side := _connect(stack, offer), [ticket], descriptors)
    return pb.Failure.FromString(await asyncio.get_running_loop().sock_recv(side, 4096))


async def _assert_no_region(session: Session, offer: pb.ShareMemoryResponse) -> None:
    shared = {"info": {"shape": [1], "dtype": "uint8"}, "place": {"region": offer.region}}
    try:
        await session.run(pb.Job(inputs=[{"shared": shared}]))
    except Error as error:
        assert error.reason == "NO_SUCH_REGION", error
    else:
        raise AssertionError("a region can be read although its handover was refused")
