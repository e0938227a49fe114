"""The servers of one client: which there are, and which gets a job."""

import asyncio
import hashlib
import ipaddress
import itertools
import random
import socket
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from clsched.errors import InvalidArgument, brief
from clsched_client._connection import Connection, Dialer
from clsched_client._direct import Direct
from clsched_client._heartbeat import Heartbeats
from clsched_client._pipeline import Pipeline
from clsched_client._retry import is_outage, retry
from clsched_client._shared import Regions
from clsched_client._stand_ins import StandIns
from clsched_client._stripes import Stripes

T = TypeVar("T")

_RESOLVE_SECONDS = 10


class Server(Connection):
    def __init__(self, dialer: Dialer, address: str, host: str | None) -> None:
        super().__init__(dialer, address, host)
        self.regions, self.heartbeats, self.direct = Regions(self), Heartbeats(self), Direct(self)
        self.stripes, self.stand_ins = Stripes(self, self.heartbeats), StandIns(self, self.regions)
        self.avoid_until = 0.0
        self._pipelines: dict[str, Pipeline] = {}
        weakref.finalize(self, self.lease.stop)

    @property
    def healthy(self) -> bool:
        return self.lease.reachable and self.avoid_until < time.monotonic()

    def pipeline(self, priority: str) -> Pipeline:
        if (pipeline := self._pipelines.get(priority)) is None or pipeline.broken:
            pipeline = self._pipelines[priority] = Pipeline(self, self.heartbeats, priority)
        return pipeline

    async def close(self) -> None:
        await super().close()
        self.stand_ins.close()
        await self.direct.close()
        await self.heartbeats.close()
        await asyncio.gather(*(pipeline.task for pipeline in self._pipelines.values()), return_exceptions=True)


class Servers:
    def __init__(self, dialer: Dialer, targets: Sequence[str]) -> None:
        if not targets or not all(isinstance(target, str) and ":" in target for target in targets):
            raise InvalidArgument(f"an address is HOST:PORT or unix:PATH, or a list of those, not {brief(targets)}")
        self.all: list[Server] = []
        self._dialer, self._targets = dialer, targets
        self._turns = itertools.count(random.randrange(1 << 16))
        self._resolve_at = float("inf")
        self._resolver: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Succeeds if any server answers."""
        await self._resolve()
        await retry(lambda: self.ask_all(Server.greet))

    def next(self) -> Server:
        """The healthy servers take turns."""
        if len(self.all) == 1:
            return self.all[0]
        self._refresh()
        servers = [server for server in self.all if server.healthy] or self.all
        return servers[next(self._turns) % len(servers)]

    def home(self, name: str) -> Server:
        """Rendezvous hashing: every client picks the same, and a change in the list moves few names."""
        return max(self.all, key=lambda server: hashlib.sha256(f"{server.address} {name}".encode()).digest())

    async def ask_all(self, question: Callable[[Server], Awaitable[T]]) -> dict[Server, T]:
        """The answers of the servers that can be reached. Raises if none can, or on any other error."""
        self._refresh()
        servers = [server for server in self.all if server.lease.reachable] or list(self.all)
        answers: list[Any] = await asyncio.gather(*map(question, servers), return_exceptions=True)
        errors = [answer for answer in answers if isinstance(answer, BaseException)]
        for error in errors:
            if not is_outage(error):
                raise error
        if len(errors) == len(servers):
            raise errors[0]
        by_run = {
            s.server_run or s: (s, a) for s, a in zip(servers, answers, strict=True) if not isinstance(a, BaseException)
        }
        return dict(by_run.values())  # two addresses may lead to one server

    async def close(self) -> None:
        if self._resolver:
            self._resolver.cancel()
        await asyncio.gather(*(server.close() for server in self.all))

    def _refresh(self) -> None:
        if time.monotonic() > self._resolve_at:
            self._resolve_at = time.monotonic() + _RESOLVE_SECONDS
            self._resolver = asyncio.create_task(self._resolve())

    async def _resolve(self) -> None:
        listed: dict[str, str | None] = {}
        for target in self._targets:
            if found := await _addresses(target, expand=self._resolve_at < float("inf")):
                listed |= found
            elif not self.all:
                listed[target] = None
        if any(listed.values()):
            self._resolve_at = time.monotonic() + _RESOLVE_SECONDS
        known = {server.address for server in self.all}
        self.all += [Server(self._dialer, address, host) for address, host in listed.items() if address not in known]
        for server in [
            s for s in self.all if listed and s.address not in (*listed, *self._targets) and not s.lease.reachable
        ]:
            self.all.remove(server)
            await server.close()


async def _addresses(target: str, *, expand: bool) -> dict[str, str]:
    """Each address of a DNS name that stands for several servers, with that name. gRPC can do the rest by itself."""
    host, _, port = target.removeprefix("dns:///").rpartition(":")
    try:
        if target.startswith("unix:") or host == "localhost" or ipaddress.ip_address(host.strip("[]")):
            return {}
    except ValueError:
        pass
    try:
        records = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return {}
    # One server may have an address in each family.
    families = ((socket.AF_INET, "{}:{}"), (socket.AF_INET6, "[{}]:{}"))
    found = max(
        ({form.format(*record[4]) for record in records if record[0] == family} for family, form in families), key=len
    )
    return dict.fromkeys(sorted(found), host) if len(found) > 1 or expand else {}
