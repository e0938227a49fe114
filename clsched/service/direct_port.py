"""Where direct connections arrive, and which client's they are."""

import asyncio
import contextlib
import math
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from clsched.errors import InvalidArgument
from clsched.fairness import Priority
from clsched.limits import Limits
from clsched.queue.threads import FairExecutor
from clsched.service import listeners
from clsched.service.direct_links import LinkGroup
from clsched.service.settings import Settings, address_of, host_and_port, unix_path
from clsched.service.tickets import TICKET_BYTES, Acceptor, Tickets
from clsched.store.clients import Client
from clsched.tasks import Background, together
from clsched.wire import HEARTBEAT_SECONDS
from clsched.wire.link import Link, Threads
from clsched.wire.pacer import Pacer

_MOST_LINKS = 16  # In one group.
_MOST_THREADS = 32  # Each call in a thread has a piece of staging memory, so more would seldom be used.
_WILDCARDS = ("0.0.0.0", "::")


class DirectPort:
    """Owned by the event loop's thread. With no listener, it offers nothing."""

    def __init__(self, limits: Limits, pacer: Pacer) -> None:
        self.greeting = b"clsched1" + secrets.token_bytes(8)
        """It tells a client that it has reached this very server, before the client shows a ticket."""
        self.addresses: list[str] = []
        self.connections = 0
        """Those that are open, and those that have a ticket."""
        self._limits, self._pacer = limits, pacer
        self._named: str | None = None  # What `--direct` gave, as clients are told it.
        self._beside: dict[int, int] = {}  # By default, the direct port for the port of each gRPC listener.
        self._groups: dict[tuple[Client, Priority], LinkGroup] = {}
        self._acceptor, self._tickets = Acceptor(self._admit, self.greeting), Tickets[LinkGroup](self._uncount)
        self._tasks = Background()
        # Bulk transfers could keep every core busy copying, and then urgent ones would wait for the kernel's scheduler.
        bulk = self.bulk = FairExecutor(max(4, 3 * (os.cpu_count() or 1) // 8), "bulk")
        urgent, slow = (FairExecutor(_MOST_THREADS, name) for name in ("urgent", "slow"))
        self._threads = {"high": (urgent, urgent), "normal": (bulk, slow), "low": (bulk, slow)}

    def listen(self, settings: Settings, served: Sequence[str], cleanup: contextlib.ExitStack) -> None:
        """`served` has the gRPC listeners' addresses."""
        if settings.direct is None:
            for host, port in (host_and_port(each) for each in served if not settings.tls_cert and not unix_path(each)):
                self._beside[port] = self._bind(host, self._beside.get(port, 0))
        elif path := unix_path(settings.direct):
            self._acceptor.add(listeners.unix_listener(path, cleanup))
            self._named = f"unix:{Path(path).absolute()}"
            self.addresses.append(self._named)
        elif settings.direct != "off":
            host, port = host_and_port(settings.direct)
            port = self._bind(host, port)
            self._named = f":{port}" if host in _WILDCARDS else self.addresses[0]

    def address_for(self, listener_port: int) -> str | None:
        """A client that dialled another port than the server's came through a proxy, and is not sent round it."""
        return self._named or (f":{self._beside[listener_port]}" if listener_port in self._beside else None)

    def offer(self, client: Client, priority: Priority, count: int) -> list[bytes]:
        """Tickets for a new group, which replaces the one that the client had for this priority."""
        if not client.leased or not 0 < count <= _MOST_LINKS:
            raise InvalidArgument(f"direct connections need a client id, and come 1 to {_MOST_LINKS} at a time")
        if replaced := self._groups.get(key := (client, priority)):
            replaced.close()
        self._limits.check("direct_connections", self.connections + count, "the server's direct connections")
        client.tenant.check_share("direct_connections")
        group = self._groups[key] = LinkGroup(client, priority, self._pacer, lambda: self._groups.pop(key))
        self.connections += count
        client.tenant.direct_connections += count
        return [self._tickets.issue(group) for _ in range(count)]

    def group(self, client: Client, priority: Priority) -> LinkGroup | None:
        return self._groups.get((client, priority))

    async def flush(self, seconds: float) -> None:
        """Gives the network that long to take what slow links have yet to send."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await together(link.flushed() for group in self._groups.values() for link in group.links)

    async def close(self) -> None:
        self._acceptor.close()
        for group in list(self._groups.values()):
            group.close()
        await asyncio.gather(*self._tasks)
        for pool in {pool for threads in self._threads.values() for pool in threads}:
            await asyncio.to_thread(pool.shutdown)

    def _bind(self, host: str, port: int) -> int:
        self._acceptor.add(listener := listeners.tcp_listener(host, port))
        port = int(listener.getsockname()[1])
        self.addresses.append(address_of(host, port))
        return port

    def _admit(self, connection: socket.socket) -> None:
        """A ticket is far smaller than a packet, and the first thing sent, so it comes in one piece."""
        group = None
        with contextlib.suppress(OSError):
            group = self._tickets.redeem(connection.recv(TICKET_BYTES))
        if group is None:
            connection.close()
        else:
            self._tasks.start(self._serve(group, connection))

    async def _serve(self, group: LinkGroup, connection: socket.socket) -> None:
        """A link may be silent for any time. Its jobs then stall, and it goes with the lease or is replaced."""

        def submit(executor: FairExecutor, call: Callable[[], Any]) -> Future[Any]:
            return executor.submit(group.client.flow(group.priority), call)

        threads = Threads(*(partial(submit, executor) for executor in self._threads[group.priority]))
        try:
            await group.serve(Link(connection, threads, HEARTBEAT_SECONDS, patience=math.inf))
        except OSError:  # It was reset before its options were set.
            connection.close()
        finally:
            self._uncount(group)

    def _uncount(self, group: LinkGroup) -> None:
        self.connections -= 1
        group.client.tenant.direct_connections -= 1
