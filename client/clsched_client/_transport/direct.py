"""Opening direct connections to a server, and knowing when not to try."""

import asyncio
import math
import os
import socket
import time
from contextlib import ExitStack, suppress

from clsched.errors import Error, ResourceExhausted
from clsched.fairness import Priority
from clsched.tasks import abandonable, peer_timeout, together
from clsched.wire import HEARTBEAT_SECONDS
from clsched.wire import clsched_pb2 as pb
from clsched.wire.link import HEARTBEAT
from clsched_client._transport.connection import Connection, closed, host_and_port
from clsched_client._transport.links import Links
from clsched_client._transport.retry import is_outage
from clsched_client._transport.values import PRIORITIES

_LINKS = 4
_CONNECT_SECONDS, _GREETING_SECONDS = 1, 2
_PAUSE_SECONDS = 10


class Direct:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._links: dict[Priority, Links] = {}
        self._opening: dict[Priority, asyncio.Task[Links | None]] = {}
        self._was_greeted = False
        self._avoided, self._avoid_until = "", 0.0  # The first is a run of the server.

    async def links(self, priority: Priority) -> Links | None:
        """It is None if the transfer is to stay on gRPC."""
        if (links := self._links.get(priority)) is not None and not links.broken:
            return links
        is_avoided = self._avoided == self._connection.server_run and time.monotonic() < self._avoid_until
        if os.name != "posix" or is_avoided:
            return None
        # The attempt outlives its caller. Otherwise calls with short timeouts would never learn that the port is mute.
        if (opening := self._opening.get(priority)) is None or opening.done():
            opening = self._opening[priority] = abandonable(asyncio.create_task(self._open(priority)))
        await asyncio.wait([opening])
        if opening.cancelled():
            raise closed()
        return opening.result()

    async def close(self) -> None:
        for opening in self._opening.values():
            opening.cancel()
        await asyncio.gather(*self._opening.values(), return_exceptions=True)
        for links in self._links.values():
            links.close()
        await asyncio.gather(*(links.task for links in self._links.values()), return_exceptions=True)

    async def _open(self, priority: Priority) -> Links | None:
        connection = self._connection
        host, port = host_and_port(connection.dialled)
        port = 0 if connection.encrypted else port
        request = pb.OpenDirectRequest(priority=PRIORITIES[priority], connections=_LINKS, listener_port=port)
        refused_for_now = False
        try:
            offer = await connection.call("OpenDirect", request)
            with ExitStack() as on_failure:
                if sockets := await together(self._attach(offer, ticket, host, on_failure) for ticket in offer.tickets):
                    connection.check_open()
                    beat_seconds = min(HEARTBEAT_SECONDS, connection.limits.stall_seconds / 4)
                    links = self._links[priority] = Links(sockets, connection.pacer, beat_seconds)
                    on_failure.pop_all()
                    return links
        except ResourceExhausted:
            refused_for_now = True
        except Error as error:
            if is_outage(error) or connection.closed:
                raise
        except OSError:
            pass
        # A port that could never be reached is behind a forward or a firewall, and is not worth another wait.
        pause = _PAUSE_SECONDS if self._was_greeted or refused_for_now else math.inf
        self._avoided, self._avoid_until = connection.server_run, time.monotonic() + pause
        return None

    async def _attach(self, offer: pb.OpenDirectResponse, ticket: bytes, host: str, owner: ExitStack) -> socket.socket:
        """The ticket goes only to what has greeted as this server. A heartbeat says that the ticket was good."""
        loop = asyncio.get_running_loop()
        async with peer_timeout(_CONNECT_SECONDS):
            connection = await _connect(offer.address, host, owner)
        async with peer_timeout(_GREETING_SECONDS):
            await _expect(connection, offer.greeting)
            self._was_greeted = True
            await loop.sock_sendall(connection, ticket)
            await _expect(connection, HEARTBEAT)
        return connection


async def _connect(address: str, dialled_host: str, owner: ExitStack) -> socket.socket:
    loop = asyncio.get_running_loop()
    places: list[tuple[int, object]] = [(socket.AF_UNIX, address.removeprefix("unix:"))]
    if not address.startswith("unix:"):
        host, port = host_and_port(address)
        records = await loop.getaddrinfo(host or dialled_host, port, type=socket.SOCK_STREAM)
        places = [(record[0], record[4]) for record in records]
    for family, place in places:
        with suppress(OSError), ExitStack() as attempt:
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
