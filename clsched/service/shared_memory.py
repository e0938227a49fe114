"""The side sockets on which clients hand over the memory that they share.

gRPC cannot pass a descriptor, so an authenticated call issues a ticket, and the client brings it with a memfd to a side
socket. The region lasts as long as that connection, so it goes away with a client that dies.
"""

import asyncio
import contextlib
import hashlib
import os
import secrets
import socket
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any

from clsched.errors import Error, NotFound, Unauthenticated, brief, typed
from clsched.queue.worker import Worker
from clsched.store.clients import Client
from clsched.store.shared import Region
from clsched.wire import clsched_pb2 as pb
from clsched.wire.status import to_failure

_TICKET_SECONDS = 10
_MAX_STRANGERS = 64  # Of connections that have shown no ticket yet. One more drops the oldest.
_SPARE_DESCRIPTORS = 8  # Shared arrays leave these for connections and files.
_ACCEPT_PAUSE_SECONDS = 0.5


class _Grant:
    """A client's own hold on a region. It ends with the side connection, the lease, or a ticket that is not used."""

    def __init__(self, region: Region) -> None:
        self.region, self.open = region, True
        self.connection: socket.socket | None = None
        region.client.resources.add(self)

    def abort(self, error: Error | None = None) -> None:
        if self.open:
            self.open = False
            self.region.client.resources.discard(self)
            if self.connection:
                asyncio.get_running_loop().remove_reader(self.connection)
                self.connection.close()
            self.region.release()


class SharedMemory:
    """Owned by the event loop's thread."""

    def __init__(self, workers: Sequence[Worker], paths: Sequence[str]) -> None:
        """Listens at the paths, and in the abstract namespace, which reaches as far as loopback does."""
        self.sockets = [f"@clsched-{secrets.token_hex(8)}", *paths]
        self._workers = workers
        self._grants: dict[str, _Grant] = {}  # Those whose region is mapped, by its id.
        self._tickets: dict[bytes, _Grant] = {}  # By digest, so that the time of a look-up tells nothing.
        self._strangers: dict[socket.socket, None] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._listeners = [self._listen(address) for address in self.sockets]

    def offer(self, client: Client, size: int) -> tuple[Region, bytes]:
        # This call can carry an error that names the cause, which a connection that cannot be accepted never would.
        self._check_descriptors()
        grant, ticket = _Grant(Region(client, size, self._unmap)), secrets.token_bytes(32)
        digest = hashlib.sha256(ticket).digest()
        self._tickets[digest] = grant
        asyncio.get_running_loop().call_later(_TICKET_SECONDS, self._expire, digest)
        return grant.region, ticket

    def find(self, client: Client, region_id: str) -> Region:
        grant = self._grants.get(region_id)
        if grant is None or grant.region.client is not client or not grant.open:
            raise NotFound(f"the shared region {brief(region_id)} is closed, or is not this client's", "NO_SUCH_REGION")
        return grant.region

    async def close(self) -> None:
        """Call it when all clients have ended."""
        for connection in (*self._listeners, *self._strangers):
            asyncio.get_running_loop().remove_reader(connection)
            connection.close()
        for path in self.sockets[1:]:
            Path(path).unlink(missing_ok=True)
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _check_descriptors(self) -> None:
        """A region takes its connection, the memfd, and one more for each device's mapping."""
        with contextlib.ExitStack() as opened:
            for _ in range(2 + len(self._workers) + _SPARE_DESCRIPTORS):
                opened.enter_context(self._listeners[0].dup())

    def _listen(self, address: str) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        if not address.startswith("@"):
            Path(address).unlink(missing_ok=True)
        listener.bind("\0" + address[1:] if address.startswith("@") else address)
        listener.listen(socket.SOMAXCONN)
        self._watch(listener)
        return listener

    def _watch(self, listener: socket.socket) -> None:
        if listener.fileno() >= 0:
            asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        try:
            connection = listener.accept()[0]
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # Out of descriptors, the listener stays readable, and the loop would spin on it.
            loop.remove_reader(listener)
            loop.call_later(_ACCEPT_PAUSE_SECONDS, self._watch, listener)
            return
        connection.setblocking(False)
        if len(self._strangers) == _MAX_STRANGERS:
            self._unwatch(next(iter(self._strangers))).close()
        self._strangers[connection] = None
        loop.add_reader(connection, lambda: self._spawn(self._register(self._unwatch(connection))))

    def _unwatch(self, connection: socket.socket) -> socket.socket:
        del self._strangers[connection]
        asyncio.get_running_loop().remove_reader(connection)
        return connection

    async def _register(self, connection: socket.socket) -> None:
        descriptors: list[int] = []
        grant = None
        try:
            ticket, descriptors, flags, _ = socket.recv_fds(connection, 64, 1)
            grant = self._tickets.pop(hashlib.sha256(ticket).digest(), None)
            if grant and flags & socket.MSG_CTRUNC:  # The kernel drops a descriptor that it has no number for.
                self._check_descriptors()
            if grant is None or not grant.open or not descriptors:
                raise Unauthenticated("the shared-memory socket needs a fresh ticket and a descriptor")
            grant.region.hold()
            try:
                await asyncio.to_thread(grant.region.map, descriptors[0], self._workers)
                if not grant.open:
                    raise Unauthenticated("the client's lease has ended")
            finally:
                grant.region.release()
            connection.send(pb.Failure(code="OK").SerializeToString())
            grant.connection, self._grants[grant.region.id] = connection, grant
            asyncio.get_running_loop().add_reader(connection, grant.abort)
        except Exception as error:
            with connection, contextlib.suppress(OSError):
                if not isinstance(error, ConnectionError):
                    connection.send(to_failure(typed(error)).SerializeToString())
            if grant:
                grant.abort()
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _expire(self, digest: bytes) -> None:
        if grant := self._tickets.pop(digest, None):
            grant.abort()

    def _unmap(self, region: Region) -> None:
        self._grants.pop(region.id, None)
        self._spawn(asyncio.to_thread(region.unmap))

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
