"""Letting connections in beside gRPC: an authenticated call issues a ticket, which the connection then shows."""

import asyncio
import hashlib
import secrets
import socket
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

TICKET_BYTES = 32

_TICKET_SECONDS = 10
_MAX_STRANGERS = 128
_ACCEPT_PAUSE_SECONDS = 0.5


class Tickets(Generic[T]):
    """Each is good once, for a few seconds, and stands for a value."""

    def __init__(self, on_expiry: Callable[[T], None]) -> None:
        self._on_expiry = on_expiry
        # They are kept by digest, so that the time of a look-up tells nothing.
        self._unused: dict[bytes, tuple[T, asyncio.TimerHandle]] = {}

    def issue(self, value: T) -> bytes:
        ticket = secrets.token_bytes(TICKET_BYTES)
        digest = hashlib.sha256(ticket).digest()
        self._unused[digest] = value, asyncio.get_running_loop().call_later(_TICKET_SECONDS, self._expire, digest)
        return ticket

    def redeem(self, ticket: bytes) -> T | None:
        if (found := self._unused.pop(hashlib.sha256(ticket).digest(), None)) is None:
            return None
        found[1].cancel()
        return found[0]

    def _expire(self, digest: bytes) -> None:
        self._on_expiry(self._unused.pop(digest)[0])


class Acceptor:
    """Accepts connections, and holds each until it has something to show.

    Such a stranger costs a descriptor and no more. It is dropped when no ticket that it could have is good any longer,
    or when it is the oldest of too many.
    """

    def __init__(self, on_readable: Callable[[socket.socket], None], greeting: bytes = b"") -> None:
        """`on_readable` takes the connection over, which does not block."""
        self.listeners: list[socket.socket] = []
        self._on_readable, self._greeting = on_readable, greeting
        self._strangers: dict[socket.socket, asyncio.TimerHandle] = {}
        self._loop = asyncio.get_running_loop()

    def add(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        listener.listen(socket.SOMAXCONN)
        self.listeners.append(listener)
        self._watch(listener)

    def close(self) -> None:
        while self.listeners:
            self._loop.remove_reader(listener := self.listeners.pop())
            listener.close()
        for connection in list(self._strangers):
            self._drop(connection)

    def _watch(self, listener: socket.socket) -> None:
        if listener.fileno() >= 0:
            self._loop.add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection = listener.accept()[0]
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # Out of descriptors, the listener stays readable, and the loop would spin on it.
            self._loop.remove_reader(listener)
            self._loop.call_later(_ACCEPT_PAUSE_SECONDS, self._watch, listener)
            return
        if len(self._strangers) == _MAX_STRANGERS:
            self._drop(next(iter(self._strangers)))
        self._strangers[connection] = self._loop.call_later(_TICKET_SECONDS, self._drop, connection)
        self._loop.add_reader(connection, lambda: self._on_readable(self._unwatch(connection)))
        try:
            connection.setblocking(False)
            if self._greeting:
                connection.send(self._greeting)
        except OSError:
            self._drop(connection)

    def _unwatch(self, connection: socket.socket) -> socket.socket:
        self._strangers.pop(connection).cancel()
        self._loop.remove_reader(connection)
        return connection

    def _drop(self, connection: socket.socket) -> None:
        self._unwatch(connection).close()
