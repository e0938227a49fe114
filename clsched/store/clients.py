"""Tenants, their clients, and what each client may have outstanding."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from clsched.errors import Cancelled, Error, InvalidArgument, ResourceExhausted, brief
from clsched.limits import Limits

SHARED_PREFIX = "shared/"

_MAX_ID_LENGTH = 64


@dataclass(eq=False)
class Tenant:
    """A server without tokens has one, with no name."""

    name: str
    limits: Limits
    tensors: int = 0
    """Those resident, and those that accepted jobs will keep. Likewise `memory`."""
    memory: int = 0
    shared_arrays: int = 0
    shared_bytes: int = 0
    clients: int = 0
    calls: int = 0

    def check_share(self, name: str) -> None:
        """A named tenant leaves a quarter of the server's `clients` and `calls` to the others."""
        limit = getattr(self.limits, name)
        if self.name and getattr(self, name) >= limit - limit // 4:
            raise ResourceExhausted(
                f"one tenant may have three quarters of the limit {name}={limit}", f"LIMIT_{name.upper()}"
            )


class Abortable(Protocol):
    def abort(self, error: Error) -> None: ...


@dataclass(eq=False)
class Client:
    tenant: Tenant
    id: str
    leased: bool
    """A caller that gives no id is known by its connection, and only while it has calls or jobs."""
    may_publish: bool
    calls: int = 0
    last_seen: float = 0.0
    ended: bool = False
    jobs: dict[int, Any] = field(default_factory=dict)
    """By id. Jobs that came without one have negative numbers."""
    jobs_ended: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when it has ended, and so has its last job."""
    buffered: int = 0
    """The bytes of its requests and replies in the server's memory."""
    belongings: set[Abortable] = field(default_factory=set)
    """What goes away with the lease, apart from jobs."""
    planning: dict[tuple[str, str], asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))
    """By planner and priority."""
    timer: asyncio.TimerHandle | None = None


class Clients:
    """Owned by the event loop's thread."""

    def __init__(self, limits: Limits, lease_seconds: float, on_expiry: Callable[[Client], None]) -> None:
        self.lease_seconds = lease_seconds
        self.jobs = self.buffered = 0
        self._limits, self._on_expiry = limits, on_expiry
        self._known: dict[tuple[Tenant, bool, bool, str], Client] = {}

    def __len__(self) -> int:
        return len(self._known)

    def enter(self, tenant: Tenant, may_publish: bool, client_id: str | None, peer: str) -> Client:
        """The client that makes a call. Pair with `leave`."""
        if client_id is not None and not 0 < len(client_id) <= _MAX_ID_LENGTH:
            raise InvalidArgument(f"the client id {brief(client_id)} must have 1 to {_MAX_ID_LENGTH} characters")
        tenant.check_share("calls")
        key = tenant, may_publish, client_id is not None, client_id or peer
        if (client := self._known.get(key)) is None:
            self._limits.check("clients", len(self._known) + 1, "clients")
            tenant.check_share("clients")
            tenant.clients += 1
            client = self._known[key] = Client(tenant, client_id or peer, client_id is not None, may_publish)
            if client.leased:
                client.timer = asyncio.get_running_loop().call_later(self.lease_seconds, self._check_lease, client)
        client.calls += 1
        tenant.calls += 1
        client.last_seen = time.monotonic()
        return client

    def leave(self, client: Client) -> None:
        client.calls -= 1
        client.tenant.calls -= 1
        if not client.leased and not client.calls:
            self.end(client, Cancelled("the call has ended"))

    def charge(self, client: Client, jobs: int, nbytes: int) -> None:
        """Counts jobs and buffered bytes, or refuses them. Negative amounts give them back."""
        if jobs > 0 or nbytes > 0:
            limits = self._limits
            if jobs:
                limits.check("client_jobs", len(client.jobs) + jobs, "this client's unfinished jobs")
                self._check_share("server_jobs", self.jobs, jobs, len(client.jobs), "unfinished jobs")
            limits.check("client_buffer_bytes", client.buffered + nbytes, "this client's buffered bytes")
            self._check_share("server_buffer_bytes", self.buffered, nbytes, client.buffered, "buffered bytes")
        client.buffered += nbytes
        self.buffered += nbytes
        self.jobs += jobs

    def end(self, client: Client, error: Error) -> None:
        if client.ended:
            return
        client.ended = True
        client.tenant.clients -= 1
        del self._known[client.tenant, client.may_publish, client.leased, client.id]
        if client.timer:
            client.timer.cancel()
        for item in [*reversed(client.jobs.values()), *client.belongings]:  # newest first, so that none starts now
            item.abort(error)

    def end_all(self, error: Error) -> None:
        for client in list(self._known.values()):
            self.end(client, error)

    def _check_share(self, name: str, total: int, more: int, held: int, what: str) -> None:
        """The second half of a server-wide limit is kept for clients that hold little, so none is locked out."""
        limit = getattr(self._limits, name)
        if 2 * (total + more) > limit:
            self._limits.check(name, total + more, f"the server's {what}")
            if 2 * held * self._limits.clients > limit and total - held > limit // 4:
                raise ResourceExhausted(
                    f"the server's {what} are near the limit {name}={limit}", f"LIMIT_{name.upper()}"
                )

    def _check_lease(self, client: Client) -> None:
        if (left := client.last_seen + self.lease_seconds - time.monotonic()) > 0:
            client.timer = asyncio.get_running_loop().call_later(left, self._check_lease, client)
        else:
            self._on_expiry(client)
            self.end(client, Cancelled("the client's lease ran out", "LEASE_EXPIRED"))
