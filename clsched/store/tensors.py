"""Resident tensors: their names, owners and lifetimes."""

import asyncio
import heapq
import secrets
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from clsched.errors import AlreadyExists, Error, InvalidArgument, NotFound, PermissionDenied, Unavailable, brief
from clsched.queue.block import Block
from clsched.store.clients import SHARED_PREFIX, Client, Tenant
from clsched.tensor import TensorInfo

_MAX_ID_LENGTH = 64


@dataclass(eq=False)
class Resident:
    store: "Store"
    id: str
    name: str
    info: TensorInfo
    block: Block
    tenant: Tenant
    holder: Client | None
    """The client whose lease an unnamed tensor depends on."""
    expiry: asyncio.TimerHandle | None = None

    def __post_init__(self) -> None:
        self.position = f"{self.name}\0{self.id}"
        """Its place in listings."""

    def abort(self, error: Error) -> None:
        self.store.remove(self)


@dataclass(eq=False)
class Claim:
    """A tensor that a job is to keep."""

    id: str
    name: str
    replace: bool
    ttl_seconds: float | None
    info: TensorInfo
    block: Block | None = None
    """Its data, once that is written. The transaction has one hold on it."""
    tensor: Resident | None = None
    """The result of the commit."""


class Store:
    """Owned by the event loop's thread. To a caller, another tenant's tensor is one that does not exist."""

    def __init__(self) -> None:
        self.server_run = secrets.token_hex(8)
        """It tells this start of the server from every other."""
        self._by_id: dict[Tenant, dict[str, Resident]] = defaultdict(dict)
        self._by_name: dict[Tenant | None, dict[str, Resident]] = defaultdict(dict)  # None has the shared names.
        self._listings: dict[Tenant | Client | None, list[Resident]] = {}  # By position. Clients have the unnamed.

    def __len__(self) -> int:
        return sum(map(len, self._by_id.values()))

    def with_id(self, tenant: Tenant, tensor_id: str) -> Resident | None:
        return self._by_id[tenant].get(tensor_id)

    def named(self, tenant: Tenant, name: str) -> Resident | None:
        return self._by_name[_namespace(tenant, name)].get(name)

    def find(self, client: Client, tensor_id: str, name: str, server_run: str) -> Resident:
        found = self._by_id[client.tenant].get(tensor_id) or self.named(client.tenant, name)
        if found and tensor_id in ("", found.id) and server_run in ("", self.server_run):
            return found
        if not tensor_id and not name:
            raise InvalidArgument("a tensor is referred to by its id or its name, and this has neither")
        if server_run not in ("", self.server_run):
            raise NotFound(f"tensor {brief(name or tensor_id)} is gone: the server restarted", "SERVER_RESTARTED")
        if tensor_id:
            message = f"tensor {brief(name or tensor_id)} was deleted or replaced, or its ttl or lease ran out"
            raise NotFound(message, "TENSOR_GONE")
        raise NotFound(f"no tensor is named {brief(name)}", "NO_SUCH_TENSOR")

    def readable(self, client: Client, tensor_id: str, name: str, server_run: str) -> Resident:
        found = self.find(client, tensor_id, name, server_run)
        if found.block.worker.lost:
            raise Unavailable(
                f"tensor {brief(found.name or found.id)} is lost: {found.block.worker.loss()}", "TENSOR_LOST"
            )
        return found

    def page(self, client: Client, after: str, count: int) -> list[Resident]:
        """The first tensors past a position that the client may see, in a time that depends on `count` alone."""
        listings = [self._listings.get(owner, []) for owner in (client, client.tenant, None)]
        tails = [each[(start := bisect_right(each, after, key=_position)) : start + count] for each in listings]
        return list(heapq.merge(*tails, key=_position))[:count]

    def add(self, client: Client, claim: Claim, block: Block) -> Resident:
        """It takes the name from a tensor that has it."""
        tenant, holder = client.tenant, None if claim.name else client
        tensor = Resident(self, claim.id or secrets.token_hex(16), claim.name, claim.info, block, tenant, holder)
        block.add_tensor()
        if holder:
            holder.resources.add(tensor)
        else:
            if replaced := self.named(tenant, claim.name):
                self.remove(replaced)
            self._by_name[_namespace(tenant, claim.name)][claim.name] = tensor
        self._by_id[tenant][tensor.id] = tensor
        insort(self._listings.setdefault(holder or _namespace(tenant, claim.name), []), tensor, key=_position)
        tenant.tensors += 1
        tenant.memory += claim.info.nbytes
        if claim.ttl_seconds is not None:
            tensor.expiry = asyncio.get_running_loop().call_later(claim.ttl_seconds, self.remove, tensor)
        return tensor

    def delete(self, client: Client, tensors: Sequence[Resident]) -> None:
        for tensor in tensors:
            check_writable(client, tensor.name)
        for tensor in tensors:
            self.remove(tensor)

    def remove(self, tensor: Resident) -> None:
        if self._by_id[tensor.tenant].get(tensor.id) is not tensor:
            return
        del self._by_id[tensor.tenant][tensor.id]
        namespace = _namespace(tensor.tenant, tensor.name)
        if tensor.holder:
            tensor.holder.resources.discard(tensor)
        else:
            del self._by_name[namespace][tensor.name]
        listing = self._listings[tensor.holder or namespace]
        del listing[listing.index(tensor, bisect_left(listing, tensor.position, key=_position))]
        if not listing:
            del self._listings[tensor.holder or namespace]
        if tensor.expiry:
            tensor.expiry.cancel()
        tensor.tenant.tensors -= 1
        tensor.tenant.memory -= tensor.info.nbytes
        tensor.block.remove_tensor()

    def clear(self) -> None:
        for tensor in [tensor for tensors in self._by_id.values() for tensor in tensors.values()]:
            self.remove(tensor)


class Transaction:
    """The tensors that one job keeps. They appear together or not at all. Once it has claims, it must be closed."""

    __slots__ = ("_client", "_reserved", "_store", "claims")

    def __init__(self, store: Store, client: Client) -> None:
        self.claims: list[Claim] = []
        self._store, self._client, self._reserved = store, client, False

    def reserve(self) -> None:
        """Counts the claims against the tenant's quotas, or refuses them, before the job does its work."""
        self._check()
        store, tenant = self._store, self._client.tenant
        if new := [claim.info.nbytes for claim in self.claims if not store.with_id(tenant, claim.id)]:
            held = [store.named(tenant, claim.name) for claim in self.claims if claim.replace]
            replaced = [tensor for tensor in held if tensor and tensor.tenant is tenant]
            tenant.limits.check("tenant_tensors", tenant.tensors + len(new) - len(replaced), "the tenant's tensors")
            after = tenant.memory + sum(new) - sum(tensor.info.nbytes for tensor in replaced)
            tenant.limits.check("tenant_memory", after, "the bytes of the tenant's tensors")
        self._count(1)

    def commit(self) -> None:
        """A claim whose id exists already gets that tensor, which makes a job safe to repeat."""
        self._check()
        for claim in self.claims:
            claim.tensor = self._store.with_id(self._client.tenant, claim.id)
        for claim in self.claims:
            assert claim.block, "every output has been written"
            claim.tensor = claim.tensor or self._store.add(self._client, claim, claim.block)

    def close(self) -> None:
        """Frees the blocks that no tensor has taken."""
        if self._reserved:
            self._count(-1)
        for claim in self.claims:
            if block := claim.block:
                claim.block = None
                block.release()

    def _count(self, sign: int) -> None:
        self._reserved = sign > 0
        self._client.tenant.tensors += sign * len(self.claims)
        self._client.tenant.memory += sign * sum(claim.info.nbytes for claim in self.claims)

    def _check(self) -> None:
        store, client = self._store, self._client
        for what in ("id", "name"):
            if len(given := [getattr(claim, what) for claim in self.claims if getattr(claim, what)]) != len(set(given)):
                raise InvalidArgument(f"two outputs of the job are to be kept with one {what}")
        for claim in self.claims:
            client.tenant.limits.check("name_length", len(claim.name), "the length of a name")
            if len(claim.id) > _MAX_ID_LENGTH:
                raise InvalidArgument(f"the tensor id {brief(claim.id)} is over {_MAX_ID_LENGTH} characters")
            if not claim.name and not client.leased:
                raise InvalidArgument("a tensor that is kept needs a name, or a client id and so a lease")
            if not claim.name and client.ended:
                raise Unavailable("the client's lease has ended; call again for a new one", "LEASE_EXPIRED")
            check_writable(client, claim.name)
            if repeated := store.with_id(client.tenant, claim.id):
                if (repeated.name, repeated.info) != (claim.name, claim.info):
                    raise AlreadyExists(f"a different tensor has the id {brief(claim.id)}", "ID_TAKEN")
            elif (holder := store.named(client.tenant, claim.name)) and not (claim.replace or holder.block.worker.lost):
                raise AlreadyExists(
                    f"a tensor is already named {brief(claim.name)}; replace=True or --replace swaps it",
                    "NAME_TAKEN",
                )


def check_writable(client: Client, name: str) -> None:
    if name.startswith(SHARED_PREFIX) and not client.may_publish:
        raise PermissionDenied(f"only a token marked publish=true may write {brief(name)}", "NOT_A_PUBLISHER")


def _namespace(tenant: Tenant, name: str) -> Tenant | None:
    return None if name.startswith(SHARED_PREFIX) else tenant


def _position(tensor: Resident) -> str:
    return tensor.position
