"""The side sockets on which clients hand over the memory that they share.

gRPC cannot pass a descriptor, so an authenticated call issues a ticket, and the client brings it with the descriptor of
its memory to a side socket. The region lasts as long as that connection, so it goes away with a client that dies.
"""

import asyncio
import contextlib
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from clsched.errors import Error, NotFound, Unauthenticated, brief, typed
from clsched.queue.threads import FairThreads
from clsched.queue.waiter import Waiter
from clsched.queue.worker import Worker
from clsched.service.tickets import Acceptor, Tickets
from clsched.store.clients import Client
from clsched.store.shared import CardRegion, HostRegion, SharedRegion
from clsched.tasks import Background
from clsched.wire import clsched_pb2 as pb
from clsched.wire.status import to_failure

_THREADS = 4
_SPARE_DESCRIPTORS = 8  # Shared arrays leave these for connections and files.


class _Grant:
    """A client's own hold on a region. It ends with the side connection, the lease, or a ticket that is not used."""

    def __init__(self, region: HostRegion | CardRegion) -> None:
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
        self._tickets = Tickets[_Grant](_Grant.abort)
        self._tasks, self._threads = Background(), FairThreads("map", "memory", _THREADS, share=1)
        self._acceptor = Acceptor(lambda connection: self._tasks.start(self._register(connection)))
        for address in self.sockets:
            self._acceptor.add(_listener(address))

    def offer(self, client: Client, size: int, card_uuid: bytes) -> tuple[SharedRegion, bytes]:
        """With no card, it is for the host's memory."""
        # This call can carry an error that names the cause, which a connection that cannot be accepted never would.
        self._check_descriptors()
        if card_uuid:
            grant = _Grant(CardRegion(client, size, [self._card(card_uuid)], self._unmap))
        else:
            grant = _Grant(HostRegion(client, size, self._workers, self._unmap))
        return grant.region, self._tickets.issue(grant)

    def find(self, client: Client, region_id: str) -> HostRegion | CardRegion:
        grant = self._grants.get(region_id)
        if grant is None or grant.region.client is not client or not grant.open:
            raise NotFound(f"the shared region {brief(region_id)} is closed, or is not this client's", "NO_SUCH_REGION")
        return grant.region

    async def close(self) -> None:
        """Call it when all clients have ended."""
        self._acceptor.close()
        for path in self.sockets[1:]:
            Path(path).unlink(missing_ok=True)
        while self._tasks:
            await asyncio.wait(self._tasks)
        self._threads.shutdown()

    def _check_descriptors(self) -> None:
        """A region takes its connection, the memfd, and one more for each device's mapping."""
        with contextlib.ExitStack() as opened:
            for _ in range(2 + len(self._workers) + _SPARE_DESCRIPTORS):
                opened.enter_context(self._acceptor.listeners[0].dup())

    def _card(self, uuid: bytes) -> Worker:
        for worker in self._workers:
            if worker.device.importer and worker.device.importer.uuid == uuid:
                if worker.lost:
                    raise worker.loss()
                return worker
        raise NotFound(f"this server does not run on the card {uuid[:16].hex()}, or cannot share it", "NO_SUCH_CARD")

    async def _register(self, connection: socket.socket) -> None:
        descriptors: list[int] = []
        grant = None
        try:
            ticket, descriptors, flags, _ = socket.recv_fds(connection, 64, 1)
            grant = self._tickets.redeem(ticket)
            if grant and flags & socket.MSG_CTRUNC:  # The kernel drops a descriptor that it has no number for.
                self._check_descriptors()
            if grant is None or not grant.open or not descriptors:
                raise Unauthenticated("the shared-memory socket needs a fresh ticket and a descriptor")
            grant.region.hold()
            try:
                await self._on_thread(grant.region, partial(grant.region.map, descriptors[0]))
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

    def _unmap(self, region: SharedRegion) -> None:
        self._grants.pop(region.id, None)
        self._tasks.start(self._on_thread(region, region.unmap))

    async def _on_thread(self, region: SharedRegion, work: Callable[[], None]) -> None:
        """Pinning gigabytes takes seconds."""
        await self._threads.run(Waiter(region.client.flow()), work)


def _listener(address: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if not address.startswith("@"):
        Path(address).unlink(missing_ok=True)
    listener.bind("\0" + address[1:] if address.startswith("@") else address)
    return listener
