"""The servers of one client: which there are, and which gets a job."""

import asyncio
import contextlib
import hashlib
import ipaddress
import itertools
import random
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from clsched.errors import InvalidArgument, Unavailable, brief
from clsched.tasks import outcome
from clsched.wire import clsched_pb2 as pb
from clsched_client._transport.connection import Connection, Dialer
from clsched_client._transport.direct import Direct
from clsched_client._transport.heartbeat import Heartbeats
from clsched_client._transport.pipeline import Pipeline
from clsched_client._transport.retry import is_outage, retry
from clsched_client._transport.shared import Regions
from clsched_client._transport.stand_ins import StandIns
from clsched_client._transport.stripes import Stripes

T = TypeVar("T")

_RESOLVE_SECONDS, _OUTAGE_RESOLVE_SECONDS = 10, 0.5


class Server(Connection):
    def __init__(self, dialer: Dialer, address: str, host: str | None) -> None:
        super().__init__(dialer, address, host)
        self.regions, self.heartbeats, self.direct = Regions(self), Heartbeats(self), Direct(self)
        self.stripes, self.stand_ins = Stripes(self, self.heartbeats), StandIns(self, self.regions)
        self.avoid_until = 0.0
        self._pipelines: dict[str, Pipeline] = {}

    @property
    def healthy(self) -> bool:
        return self.lease.reachable and self.avoid_until < time.monotonic()

    def pipeline(self, priority: str) -> Pipeline:
        if (pipeline := self._pipelines.get(priority)) is None or pipeline.broken:
            greeted = not pipeline and any(each.greeted and not each.broken for each in self._pipelines.values())
            pipeline = self._pipelines[priority] = Pipeline(self, self.heartbeats, priority, greeted=greeted)
        return pipeline

    async def delete(self, refs: Sequence[pb.TensorRef]) -> None:
        """A name may have to be flushed, which no job should wait behind."""
        if len(refs) == 1 and not refs[0].name:
            await self.pipeline("normal").delete(refs[0])
        else:
            await self.call("DeleteTensors", pb.DeleteTensorsRequest(refs=refs))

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
        self._departed: list[Server] = []  # Their handles wait for them to come back, at whatever address.
        self._resolved_at: float | None = None  # It is None while no target is a DNS name.
        self._other_family = False
        self._resolver: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Succeeds if any server answers."""

        async def attempt() -> None:
            await self._resolve()
            try:
                await self.ask_all(Server.greet)
            except Unavailable:  # A name may have IPv4 and IPv6 addresses, and the server listen on only one kind.
                self._other_family = not self._other_family
                raise

        try:
            await retry(attempt)
        except Unavailable as error:
            if self.all and (advice := await self.all[0].tls_advice()):
                raise Unavailable(f"the server at {self.all[0].address} {advice}", error.reason) from None
            raise

    @property
    def only(self) -> Server | None:
        """The server that every handle belongs to, if there is just one."""
        return self.all[0] if len(self.all) == 1 and not self._departed else None

    def next(self) -> Server:
        """The healthy servers take turns."""
        servers = [server for server in self.all if server.healthy] or self.all
        return servers[next(self._turns) % len(servers)]

    def home(self, name: str) -> Server:
        """Rendezvous hashing: every client picks the same, and a change in the list moves few names."""
        return max(self.all, key=lambda server: hashlib.sha256(f"{server.address} {name}".encode()).digest())

    async def ask_all(self, question: Callable[[Server], Awaitable[T]]) -> dict[Server, T]:
        """The answers of the servers that can be reached. Raises if none can, or on any other error."""
        self.refresh()
        servers = [server for server in self.all if server.lease.reachable] or list(self.all)
        answers: list[Any] = await asyncio.gather(*map(question, servers), return_exceptions=True)
        errors = [answer for answer in answers if isinstance(answer, BaseException)]
        for error in errors:
            if not is_outage(error):
                raise error
        if len(errors) == len(servers):
            raise errors[0]
        answered = [pair for pair in zip(servers, answers, strict=True) if not isinstance(pair[1], BaseException)]
        return dict({pair[0].server_run or pair[0]: pair for pair in answered}.values())  # Two may be one server.

    async def close(self) -> None:
        """A cancellation takes effect only at the end, since open links would keep a lease alive."""
        if self._resolver:
            self._resolver.cancel()
        await outcome(asyncio.gather(*(server.close() for server in self.all + self._departed)))

    def refresh(self) -> None:
        """Looks the names up again, in the background, if that is due."""
        if self._resolved_at is not None:
            well = not self._departed and all(server.lease.reachable for server in self.all)
            if time.monotonic() - self._resolved_at > (_RESOLVE_SECONDS if well else _OUTAGE_RESOLVE_SECONDS):
                self._resolved_at = time.monotonic()
                self._resolver = asyncio.create_task(self._resolve())

    async def _resolve(self) -> None:
        listed: dict[str, tuple[str, str | None]] = {}  # By what is dialled: what users see, and the name's host.
        for target in self._targets:
            found = await _addresses(target, other_family=self._other_family)
            listed |= {address: (address if len(found) > 1 else target, host) for address, host in found.items()}
            if found:
                self._resolved_at = time.monotonic()
            elif not self.all or any(server.dialled == target for server in self.all):
                listed[target] = target, None
        if not listed:
            return
        if listed.keys() - {server.dialled for server in self.all}:  # It may be one of these at a new address.
            await asyncio.gather(*(server.probe() for server in self.all if server.dialled not in listed))
        everyone = self.all + self._departed
        gone = [server for server in everyone if server.dialled not in listed and not server.lease.reachable]
        known = {server.dialled: server for server in everyone if server not in gone}
        moves = []
        for address, (shown, host) in listed.items():
            if address not in known:
                known[address] = gone.pop(0) if gone else Server(self._dialer, address, host)
                moves += [(known[address], address, host)] if known[address].dialled != address else []
            known[address].address = shown
        self.all, self._departed = list(known.values()), gone
        for server, address, host in moves:
            await server.move(address, host)


async def _addresses(target: str, *, other_family: bool) -> dict[str, str]:
    """Each address of a DNS name, with that name.

    Even a lone one is dialled by address. gRPC would resolve the name for each channel, and they could reach different
    servers once a second has appeared.
    """
    host, _, port = target.removeprefix("dns:///").rpartition(":")
    with contextlib.suppress(ValueError):
        if target.startswith("unix:") or host == "localhost" or ipaddress.ip_address(host.strip("[]")):
            return {}
    try:
        records = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return {}
    # One server may have an address in each family.
    families = ((socket.AF_INET, "{}:{}"), (socket.AF_INET6, "[{}]:{}"))
    found = [{form.format(*record[4]) for record in records if record[0] == family} for family, form in families]
    first, second = sorted(found, key=len, reverse=True)
    return dict.fromkeys(sorted(second if other_family and second else first), host)
