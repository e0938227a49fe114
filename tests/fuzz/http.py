"""HTTP by hand, since a client would mend or refuse the bad requests."""

import asyncio
import contextlib
import http.client
import io
import random
from types import SimpleNamespace
from typing import NamedTuple

from tests.fuzz.session import HOST

_HEADERS = "If-None-Match: *", 'If-None-Match: "', "Range: bytes=9-1", "Accept-Encoding: \xff", "Upgrade: websocket"
_HEADERS += ("Content-Length: -1", "Expect: 100", "no colon", "X: " + "x" * 9000)


class Reply(NamedTuple):
    status: int
    content_type: str
    body: bytes


def spoil(head: bytes, rng: random.Random) -> bytes:
    """Changes one byte of a request's head, or adds a hostile header."""
    at = rng.randrange(len(head))
    garbled = head[:at] + rng.randbytes(1) + head[at + 1 :]
    return rng.choice((garbled, head + b"\r\n" + rng.choice(_HEADERS).encode("latin-1")))


async def exchange(port: int, request: bytes, has_body: bool = True) -> Reply:
    reader, writer = await asyncio.open_connection(HOST, port, limit=1 << 20)
    with contextlib.closing(writer):
        writer.write(request)
        head = io.BytesIO(await reader.readuntil(b"\r\n\r\n"))
        reply = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: head))
        reply.begin()
        body = b""
        if has_body:
            body = await (reader.read() if reply.length is None else reader.readexactly(reply.length))
        return Reply(reply.status, reply.headers.get_content_type(), body)


async def leave(port: int, request: bytes, rng: random.Random) -> None:
    """Sends all of a request or its beginning, and does not wait for the answer."""
    _, writer = await asyncio.open_connection(HOST, port)
    with contextlib.closing(writer):
        writer.write(request[: rng.choice((None, rng.randrange(len(request))))])
        await asyncio.sleep(rng.uniform(0, 0.005))
