"""Memory that a client on this host shares with the server, pinned in place so that devices reach it directly.

gRPC cannot pass a descriptor, so an authenticated call issues a ticket, and the client brings it with a memfd to a side
socket. The region lasts as long as that connection, so it goes away with a client that dies.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import mmap
import os
import secrets
import socket
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clsched.device import Buffer
from clsched.device.memory import Pinned
from clsched.device.queues import DriverError
from clsched.errors import Error, InvalidArgument, NotFound, ResourceExhausted, Unauthenticated, brief
from clsched.limits import MIB
from clsched.queue.policy import Lane
from clsched.queue.transfers import Port
from clsched.queue.worker import Worker
from clsched.store.clients import Client
from clsched.wire import clsched_pb2 as pb
from clsched.wire.status import to_failure

_TICKET_SECONDS = 10
_MAX_STRANGERS = 64  # connections that have shown no ticket yet; one more drops the oldest
_PIECE_BYTES = 8 * MIB


class Region:
    """It is unmapped, and leaves the tenant's quota, when its client has let go and no job uses it."""

    def __init__(self, client: Client, size: int, on_free: Callable[["Region"], None]) -> None:
        self.id, self.client, self.size = secrets.token_hex(16), client, size
        self.connection: socket.socket | None = None
        self.views: dict[Worker, memoryview] = {}
        self.open = True
        self._pins: list[Pinned] = []
        self._users, self._on_free = 1, on_free

    def map(self, descriptor: int, workers: Sequence[Worker]) -> None:
        """Blocks. Each device gets its own mapping, since a driver pins one range of addresses only once."""
        try:
            status = os.fstat(descriptor)
            # Touching a mapping past the end of its file, or a huge page that cannot be had, is a fatal SIGBUS.
            if (
                not fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
                or status.st_blksize > mmap.PAGESIZE * 16
            ):
                raise InvalidArgument("shared memory must be an ordinary memfd that is sealed against shrinking")
            for worker in workers:
                memory = np.frombuffer(mmap.mmap(descriptor, self.size), np.uint8)
                if worker.device.kind != "cpu" and not worker.lost:
                    self._pins.append(worker.device._pin(memory))
                self.views[worker] = memory.data
        except (OSError, ValueError) as error:
            raise InvalidArgument(
                f"the descriptor is not a writable, sealed memfd of {self.size} bytes: {error}"
            ) from None
        except DriverError as error:
            raise ResourceExhausted(f"the driver could not pin {self.size} bytes: {error}", "OUT_OF_MEMORY") from None

    def unmap(self) -> None:
        """Blocks."""
        for pin in self._pins:
            with contextlib.suppress(DriverError):  # a lost device
                pin.close()
        self._pins, self.views = [], {}

    def count(self, *, users: int) -> None:
        self._users += users
        if not self._users:
            self._on_free(self)

    def abort(self, error: Error | None = None) -> None:
        if self.open:
            self.open = False
            self.client.belongings.discard(self)
            if self.connection:
                asyncio.get_running_loop().remove_reader(self.connection)
                self.connection.close()
            self.count(users=-1)


class SharedSpan(NamedTuple):
    """An input or an output of a job."""

    region: Region
    offset: int

    async def feed(self, port: Port, buffer: Buffer) -> None:
        await self._move(Lane.UPLOAD, port, buffer)

    async def drain(self, port: Port, buffer: Buffer) -> None:
        await self._move(Lane.DOWNLOAD, port, buffer)

    async def _move(self, lane: Lane, port: Port, buffer: Buffer) -> None:
        view = self.region.views[port.worker][self.offset :]
        await port.in_pieces(
            buffer.nbytes, lambda at, size: port.direct(lane, buffer, at, view[at : at + size]), _PIECE_BYTES
        )


class SharedMemory:
    """Owned by the event loop's thread."""

    def __init__(self, workers: Sequence[Worker], paths: Sequence[str]) -> None:
        """Listens at the paths, and in the abstract namespace, which reaches as far as loopback does."""
        self.sockets = [f"@clsched-{secrets.token_hex(8)}", *paths]
        self._workers = workers
        self._regions: dict[str, Region] = {}
        self._tickets: dict[bytes, Region] = {}  # by digest, so that the time of a look-up tells nothing
        self._strangers: dict[socket.socket, None] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._listeners = [self._listen(address) for address in self.sockets]

    def offer(self, client: Client, size: int) -> tuple[Region, bytes]:
        tenant = client.tenant
        if not client.leased or not size:
            raise InvalidArgument("shared memory needs a client id, and a size of one byte or more")
        tenant.limits.check("tenant_shared_arrays", tenant.shared_arrays + 1, "the tenant's shared arrays")
        tenant.limits.check(
            "tenant_shared_bytes", tenant.shared_bytes + size, "the bytes of the tenant's shared arrays"
        )
        tenant.shared_arrays += 1
        tenant.shared_bytes += size
        region, ticket = Region(client, size, self._free), secrets.token_bytes(32)
        digest = hashlib.sha256(ticket).digest()
        self._tickets[digest] = region
        client.belongings.add(region)
        asyncio.get_running_loop().call_later(_TICKET_SECONDS, self._expire, digest)
        return region, ticket

    def find(self, client: Client, place: pb.SharedPlace) -> SharedSpan:
        region = self._regions.get(place.region)
        if region is None or region.client is not client or not region.open:
            raise NotFound(
                f"the shared region {brief(place.region)} is closed, or is not this client's", "NO_SUCH_REGION"
            )
        return SharedSpan(region, place.offset)

    async def close(self) -> None:
        """Call it when all clients have ended."""
        for connection in (*self._listeners, *self._strangers):
            asyncio.get_running_loop().remove_reader(connection)
            connection.close()
        for path in self.sockets[1:]:
            Path(path).unlink(missing_ok=True)
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _listen(self, address: str) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        if not address.startswith("@"):
            Path(address).unlink(missing_ok=True)
        listener.bind("\0" + address[1:] if address.startswith("@") else address)
        listener.listen()
        asyncio.get_running_loop().add_reader(listener, self._accept, listener)
        return listener

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            connection = listener.accept()[0]
            connection.setblocking(False)
            if len(self._strangers) == _MAX_STRANGERS:
                self._unwatch(next(iter(self._strangers))).close()
            self._strangers[connection] = None
            asyncio.get_running_loop().add_reader(
                connection, lambda: self._spawn(self._register(self._unwatch(connection)))
            )

    def _unwatch(self, connection: socket.socket) -> socket.socket:
        del self._strangers[connection]
        asyncio.get_running_loop().remove_reader(connection)
        return connection

    async def _register(self, connection: socket.socket) -> None:
        descriptors: list[int] = []
        region = None
        try:
            ticket, descriptors, _, _ = socket.recv_fds(connection, 64, 1)
            region = self._tickets.pop(hashlib.sha256(ticket).digest(), None)
            if region is None or not region.open or not descriptors:
                raise Unauthenticated("the shared-memory socket needs a fresh ticket and a descriptor")
            region.count(users=1)
            try:
                await asyncio.to_thread(region.map, descriptors[0], self._workers)
                if not region.open:
                    raise Unauthenticated("the client's lease has ended")
            finally:
                region.count(users=-1)
            connection.send(pb.Failure(code="OK").SerializeToString())
            region.connection, self._regions[region.id] = connection, region
            asyncio.get_running_loop().add_reader(connection, region.abort)
        except (Error, OSError) as error:
            with connection, contextlib.suppress(OSError):
                connection.send(to_failure(error).SerializeToString() if isinstance(error, Error) else b"")
            if region:
                region.abort()
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _expire(self, digest: bytes) -> None:
        if region := self._tickets.pop(digest, None):
            region.abort()

    def _free(self, region: Region) -> None:
        self._regions.pop(region.id, None)
        region.client.tenant.shared_arrays -= 1
        region.client.tenant.shared_bytes -= region.size
        self._spawn(asyncio.to_thread(region.unmap))

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
