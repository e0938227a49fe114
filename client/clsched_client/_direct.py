"""Opening direct connections to a server, and knowing when not to try."""

import asyncio
import contextlib
import math
import os
import socket
import time
from collections import defaultdict

from clsched.errors import Error, ResourceExhausted
from clsched.tasks import together
from clsched.wire import HEARTBEAT_SECONDS
from clsched.wire import clsched_pb2 as pb
from clsched.wire.link import HEARTBEAT
from clsched_client._connection import Connection
from clsched_client._links import Links
from clsched_client._retry import is_outage
from clsched_client._values import PRIORITIES, Priority

_LINKS = 4
_CONNECT_SECONDS, _GREETING_SECONDS = 1, 2
_PAUSE_SECONDS = 10


class Direct:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._links: dict[Priority, Links] = {}
        self._opening: dict[Priority, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._has_worked = False
        self._avoided, self._avoid_until = "", 0.0  # The first is a run of the server.

    async def links(self, priority: Priority) -> Links | None:
        """It is None if the transfer is to stay on gRPC."""
        async with self._opening[priority]:
            if (links := self._links.get(priority)) is not None and not links.broken:
                return links
            if os.name != "posix" or (
                self._avoided == self._connection.server_run and time.monotonic() < self._avoid_until
            ):
                return None
            return await self._open(priority)

    async def close(self) -> None:
        for links in self._links.values():
            links.close()
        await asyncio.gather(*(links.task for links in self._links.values()), return_exceptions=True)

    async def _open(self, priority: Priority) -> Links | None:
        connection = self._connection
        host, port = _host_and_port(connection.dialled)
        request = pb.OpenDirectRequest(
            priority=PRIORITIES[priority], connections=_LINKS, listener_port=0 if connection.encrypted else port
        )
        # A port that could never be reached is behind a forward or a firewall, and is not worth another wait.
        pause = _PAUSE_SECONDS if self._has_worked else math.inf
        try:
            offer = await connection.call("OpenDirect", request)
            with contextlib.ExitStack() as on_failure:
                if sockets := await together(_attach(offer, ticket, host, on_failure) for ticket in offer.tickets):
                    connection.check_open()
                    beat_seconds = min(HEARTBEAT_SECONDS, connection.limits.stall_seconds / 4)
                    links = self._links[priority] = Links(sockets, connection.pacer, beat_seconds)
                    self._has_worked = True
                    on_failure.pop_all()
                    return links
        except ResourceExhausted:
            pause = _PAUSE_SECONDS
        except Error as error:
            if is_outage(error) or connection.closed:
                raise
        except OSError:
            pass
        self._avoided, self._avoid_until = connection.server_run, time.monotonic() + pause
        return None


async def _attach(offer: pb.OpenDirectResponse, ticket: bytes, host: str, owner: contextlib.ExitStack) -> socket.socket:
    """The ticket goes only to what has greeted as this server. Its first heartbeat says that the ticket was good."""
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(_CONNECT_SECONDS):
        connection = await _connect(offer.address, host, owner)
    async with asyncio.timeout(_GREETING_SECONDS):
        await _expect(connection, offer.greeting)
        await loop.sock_sendall(connection, ticket)
        await _expect(connection, HEARTBEAT)
    return connection


async def _connect(address: str, dialled_host: str, owner: contextlib.ExitStack) -> socket.socket:
    loop = asyncio.get_running_loop()
    places: list[tuple[int, object]] = [(socket.AF_UNIX, address.removeprefix("unix:"))]
    if not address.startswith("unix:"):
        host, port = _host_and_port(address)
        records = await loop.getaddrinfo(host or dialled_host, port, type=socket.SOCK_STREAM)
        places = [(record[0], record[4]) for record in records]
    for family, place in places:
        with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:
            connection = attempt.enter_context(socket.socket(family))
            connection.setblocking(False)
            await loop.sock_connect(connection, place)  # type: ignore[arg-type]
            owner.push(attempt.pop_all())
            return connection
    raise ConnectionError(f"nothing answers at {address}")


async def _expect(connection: socket.socket, expected: bytes) -> None:
    while expected:
        received = await asyncio.get_running_loop().sock_recv(connection, len(expected))
        if not received or not expected.startswith(received):
            raise ConnectionError("this is not the server's direct port")
        expected = expected[len(received) :]


def _host_and_port(address: str) -> tuple[str, int]:
    """A Unix socket counts as this host, with no port."""
    host, _, port = address.rpartition("/")[2].removeprefix("dns:").rpartition(":")
    return ("localhost", 0) if address.startswith("unix") or not port.isdecimal() else (host.strip("[]"), int(port))
