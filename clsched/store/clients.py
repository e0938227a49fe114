"""Tenants, their clients, and what each client may have outstanding."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from typing import Protocol

from clsched.errors import Cancelled, Error, InvalidArgument, PermissionDenied, brief
from clsched.fairness import Flow, Priority
from clsched.limits import Limits

log = logging.getLogger(__name__)

SHARED_PREFIX = "shared/"

_MAX_ID_LENGTH = 64
_TICKS_PER_LEASE = 10
_LULL_SECONDS = 0.02  # A server that takes no new call for this long has none waiting.
_FLOODED_LOAD = 0.3  # Nor has one whose event loop works less than this share of the time.
_FLOOD_SECONDS = 30  # About how long the most calls that can wait take to be served.


@dataclass(eq=False)
class Tenant:
    """A server without tokens has one, with no name."""

    name: str
    limits: Limits
    weight: int = 1
    tensors: int = 0
    """Those resident, and those that accepted jobs will keep. Likewise `memory` and `disk_bytes`."""
    memory: int = 0
    disk_bytes: int = 0
    shared_arrays: int = 0
    shared_bytes: int = 0
    clients: int = 0
    calls: int = 0
    direct_connections: int = 0
    waiting_seconds: float = 0
    """The time that its ended jobs took, less that of their own commands."""

    def check_share(self, name: str) -> None:
        """A named tenant leaves a quarter of the server's clients, calls or direct connections to the others."""
        limit = getattr(self.limits, name)
        if self.name and getattr(self, name) >= limit - limit // 4:
            raise self.limits.refusal(name, "one tenant may have three quarters of")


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
    heartbeats: int = 0
    """It counts the signs that the client is at work on its transfers."""
    silent_ticks: int = 0
    excused_seconds: float = 0
    """Of its silence, while the server was flooded."""
    ended: bool = False
    jobs: dict[int, Abortable] = field(default_factory=dict)
    """By id. Jobs that came without one have negative numbers."""
    jobs_ended: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when it has ended, and so has its last job."""
    buffered: int = 0
    """The bytes of its requests and replies in the server's memory."""
    resources: set[Abortable] = field(default_factory=set)
    """What else ends with the lease: unnamed tensors, shared regions, direct connections and open-ended calls."""

    def check_may_write(self, name: str) -> None:
        if name.startswith(SHARED_PREFIX) and not self.may_publish:
            raise PermissionDenied(f"only a token marked publish=true may write {brief(name)}", "NOT_A_PUBLISHER")

    def flow(self, priority: Priority = "normal") -> Flow:
        return Flow(priority, self.tenant.name, self.id, self.tenant.weight)

    def heard(self) -> None:
        self.silent_ticks = self.excused_seconds = 0

    def heard_heartbeat(self) -> None:
        self.heartbeats += 1
        self.heard()


class Clients:
    """Owned by the event loop's thread.

    A lease must run out only if the client was silent, and not because the server could not listen. So it is counted
    in ticks of a timer, and not in seconds: a pause of any length is one tick. And while calls pour in without a lull,
    a renewal may be waiting among them, so such ticks do not count, up to `_FLOOD_SECONDS`.
    """

    def __init__(self, limits: Limits, lease_seconds: float) -> None:
        self.lease_seconds = lease_seconds
        self.jobs = self.buffered = self.calls = 0
        self._limits = limits
        self._known: dict[tuple[Tenant, bool, bool, str], Client] = {}
        self._emptied = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._last_call, self._had_lull, self._tick_began = 0.0, True, 0.0

    def __len__(self) -> int:
        return len(self._known)

    def enter(
        self, tenant: Tenant, may_publish: bool, client_id: str | None, peer: str, *, limited: bool = True
    ) -> Client:
        """The client that makes a call. Pair with `leave`. Even a call that is refused renews the lease."""
        if client_id is not None and not 0 < len(client_id) <= _MAX_ID_LENGTH:
            raise InvalidArgument(f"the client id {brief(client_id)} must have 1 to {_MAX_ID_LENGTH} characters")
        self._note_lull()
        self._last_call = time.monotonic()
        key = tenant, may_publish, client_id is not None, client_id or peer
        if client := self._known.get(key):
            client.heard()
        if limited:
            self._limits.check("calls", self.calls + 1, "the server's open calls")
            tenant.check_share("calls")
        if client is None:
            self._limits.check("clients", len(self._known) + 1, "clients")
            tenant.check_share("clients")
            tenant.clients += 1
            client = self._known[key] = Client(tenant, client_id or peer, client_id is not None, may_publish)
            if client.leased and not self._timer:
                self._schedule_tick()
        client.calls += 1
        tenant.calls += 1
        self.calls += 1
        return client

    def leave(self, client: Client) -> None:
        client.calls -= 1
        client.tenant.calls -= 1
        self.calls -= 1
        if not client.leased and not client.calls:
            self.end(client, Cancelled("the call has ended"))

    def add_job(self, client: Client, job_id: int, job: Abortable, request_bytes: int) -> None:
        """Counts a job and its request, or refuses them."""
        self._limits.check("client_jobs", len(client.jobs) + 1, "this client's unfinished jobs")
        self._check_client_share("server_jobs", self.jobs, 1, len(client.jobs), "unfinished jobs")
        self.buffer(client, request_bytes)
        client.jobs[job_id] = job
        self.jobs += 1

    def remove_job(self, client: Client, job_id: int, request_bytes: int) -> None:
        del client.jobs[job_id]
        self.jobs -= 1
        if client.ended and not client.jobs:
            client.jobs_ended.set()
        self.unbuffer(client, request_bytes)

    def buffer(self, client: Client, nbytes: int) -> None:
        """Counts bytes that the server holds for a client, or refuses them."""
        if nbytes:
            self._limits.check("client_buffer_bytes", client.buffered + nbytes, "this client's buffered bytes")
            self._check_client_share("server_buffer_bytes", self.buffered, nbytes, client.buffered, "buffered bytes")
            client.buffered += nbytes
            self.buffered += nbytes

    def unbuffer(self, client: Client, nbytes: int) -> None:
        client.buffered -= nbytes
        self.buffered -= nbytes
        if not self.jobs and not self.buffered:
            self._emptied.set()

    async def quiet(self) -> None:
        """Returns when there is no job and no unsent reply."""
        while self.jobs or self.buffered:
            self._emptied.clear()
            await self._emptied.wait()

    def end(self, client: Client, error: Error) -> None:
        if client.ended:
            return
        client.ended = True
        client.tenant.clients -= 1
        del self._known[client.tenant, client.may_publish, client.leased, client.id]
        for item in [*reversed(client.jobs.values()), *client.resources]:  # Newest first, so that none starts now.
            item.abort(error)

    def end_all(self, error: Error) -> None:
        for client in list(self._known.values()):
            self.end(client, error)
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _check_client_share(self, name: str, total: int, more: int, held: int, what: str) -> None:
        """The second half of a server-wide limit is kept for clients that hold little, so none is locked out."""
        limit = getattr(self._limits, name)
        if 2 * (total + more) > limit:
            self._limits.check(name, total + more, f"the server's {what}")
            if 2 * held * self._limits.clients > limit and total - held > limit // 4:
                raise self._limits.refusal(name, f"the server's {what} are near")

    def _note_lull(self) -> None:
        self._had_lull |= time.monotonic() - self._last_call >= _LULL_SECONDS

    def _schedule_tick(self) -> None:
        self._tick_began = time.thread_time()
        self._timer = asyncio.get_running_loop().call_later(self.lease_seconds / _TICKS_PER_LEASE, self._tick)

    def _tick(self) -> None:
        self._note_lull()
        seconds = self.lease_seconds / _TICKS_PER_LEASE
        flooded = not self._had_lull and time.thread_time() - self._tick_began >= _FLOODED_LOAD * seconds
        self._had_lull, self._timer = False, None
        if leased := [client for client in self._known.values() if client.leased]:
            self._schedule_tick()
        for client in leased:
            if flooded and client.excused_seconds < _FLOOD_SECONDS:
                client.excused_seconds += seconds
            else:
                client.silent_ticks += 1
            if client.silent_ticks >= _TICKS_PER_LEASE + 1:  # The first tick may have come at once.
                log.info("lease ran out", extra={"tenant": client.tenant.name, "client": client.id})
                self.end(client, Cancelled("the client's lease ran out", "LEASE_EXPIRED"))
