"""Resident tensors: their names, owners and lifetimes."""

import asyncio
import heapq
import itertools
import math
import secrets
from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from clsched.errors import AlreadyExists, Error, InvalidArgument, NotFound, PermissionDenied, Unavailable, brief
from clsched.labels import NO_LABELS, Labels, checked_axes
from clsched.queue.block import Block
from clsched.store.clients import SHARED_PREFIX, Client, Tenant
from clsched.tensor import TensorInfo

_MAX_ID_LENGTH, _MAX_SNAPSHOT_ID_LENGTH = 64, 48


@dataclass(eq=False)
class Resident:
    store: "Store"
    id: str
    name: str
    info: TensorInfo
    labels: Labels
    block: Block
    """Any number of tensors may share it."""
    tenant: Tenant
    holder: Client | None
    """The client whose lease an unnamed tensor depends on."""
    expiry: asyncio.TimerHandle | None = None

    def __post_init__(self) -> None:
        self.position = f"{self.name}\0{self.id}"
        """Its place in listings."""

    def abort(self, error: Error) -> None:
        self.store.remove(self)


@dataclass(frozen=True)
class Terms:
    """What a caller asks of a new tensor."""

    name: str = ""
    id: str = ""
    replace: bool = False
    ttl_seconds: float | None = None
    labels: Labels = NO_LABELS

    def __post_init__(self) -> None:
        if self.ttl_seconds is not None and not 0 < self.ttl_seconds < math.inf:
            raise InvalidArgument(f"ttl must be a positive number of seconds, not {self.ttl_seconds}")


@dataclass(eq=False)
class Claim:
    """A tensor that a transaction is to make."""

    terms: Terms
    info: TensorInfo
    shares: Block | None = None
    """Memory that is resident already, and that it is expected to be made of."""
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
        self._shares: Counter[tuple[Tenant, Block]] = Counter()

    def __len__(self) -> int:
        return sum(map(len, self._by_id.values()))

    def with_id(self, tenant: Tenant, tensor_id: str) -> Resident | None:
        return self._by_id[tenant].get(tensor_id)

    def named(self, tenant: Tenant, name: str) -> Resident | None:
        return self._by_name[_namespace(tenant, name)].get(name)

    def shares(self, tenant: Tenant, block: Block | None) -> int:
        """How many of the tenant's tensors are made of the block. It counts against the tenant's memory once."""
        return self._shares[tenant, block] if block else 0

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

    def listed(self, client: Client, prefix: str, after: str = "") -> Iterator[Resident]:
        """The tensors past a position that the client may see. Use it before the store next changes."""

        def tail(listing: list[Resident]) -> Iterator[Resident]:
            start = bisect_right(listing, max(after, prefix), key=_position)
            rest = map(listing.__getitem__, range(start, len(listing)))
            return itertools.takewhile(lambda tensor: tensor.position.startswith(prefix), rest)

        tails = [tail(self._listings.get(owner, [])) for owner in (client, client.tenant, None)]
        return (tensor for tensor in heapq.merge(*tails, key=_position) if tensor.name.startswith(prefix))

    def share(self, client: Client, wanted: Sequence[tuple[Resident, Terms]]) -> list[Resident]:
        """New tensors that are made of the memory of others, all at once or not at all."""
        transaction = Transaction(self, client)
        try:
            for source, terms in wanted:
                claim = transaction.claim(terms, source.info, source.labels, source.block)
                claim.block = source.block
                source.block.hold()
            transaction.reserve()
            transaction.commit()
        finally:
            transaction.close()
        return [claim.tensor for claim in transaction.claims if claim.tensor]

    def snapshot(self, client: Client, prefix: str, snapshot_id: str = "") -> dict[str, Resident]:
        """An unnamed tensor for each named one under the prefix, by the rest of its name."""
        if not client.leased:
            raise InvalidArgument("a snapshot needs a client id, and so a lease")
        if len(snapshot_id) > _MAX_SNAPSHOT_ID_LENGTH:
            raise InvalidArgument(f"the id {brief(snapshot_id)} is over {_MAX_SNAPSHOT_ID_LENGTH} characters")
        snapshot_id = snapshot_id or secrets.token_hex(16)
        for number in itertools.count():
            if not (earlier := self.with_id(client.tenant, f"{snapshot_id}.{number}")) or earlier.name:
                break
            self.remove(earlier)
        sources = [self.readable(client, "", each.name, "") for each in self.listed(client, prefix) if each.name]
        tensors = self.share(client, [(source, Terms(id=f"{snapshot_id}.{n}")) for n, source in enumerate(sources)])
        return {source.name.removeprefix(prefix): tensor for source, tensor in zip(sources, tensors, strict=True)}

    def add(self, client: Client, terms: Terms, info: TensorInfo, block: Block) -> Resident:
        """It takes the name from a tensor that has it."""
        tenant, holder = client.tenant, None if terms.name else client
        tensor_id = terms.id or secrets.token_hex(16)
        tensor = Resident(self, tensor_id, terms.name, info, terms.labels, block, tenant, holder)
        block.add_tensor()
        if holder:
            holder.resources.add(tensor)
        else:
            if replaced := self.named(tenant, terms.name):
                self.remove(replaced)
            self._by_name[_namespace(tenant, terms.name)][terms.name] = tensor
        self._by_id[tenant][tensor.id] = tensor
        insort(self._listings.setdefault(holder or _namespace(tenant, terms.name), []), tensor, key=_position)
        tenant.tensors += 1
        tenant.memory += 0 if self.shares(tenant, block) else info.nbytes
        self._shares[tenant, block] += 1
        if terms.ttl_seconds is not None:
            tensor.expiry = asyncio.get_running_loop().call_later(terms.ttl_seconds, self.remove, tensor)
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
        self._shares[tensor.tenant, tensor.block] -= 1
        if not self.shares(tensor.tenant, tensor.block):
            del self._shares[tensor.tenant, tensor.block]
            tensor.tenant.memory -= tensor.info.nbytes
        tensor.block.remove_tensor()

    def clear(self) -> None:
        for tensor in [tensor for tensors in self._by_id.values() for tensor in tensors.values()]:
            self.remove(tensor)


class Transaction:
    """The tensors that one job or call makes. They appear together or not at all. With claims, it must be closed."""

    __slots__ = ("_client", "_reserved", "_store", "claims")

    def __init__(self, store: Store, client: Client) -> None:
        self.claims: list[Claim] = []
        self._store, self._client = store, client
        self._reserved = 0, 0  # Tensors, and bytes.

    def claim(self, terms: Terms, info: TensorInfo, inherited: Labels, shares: Block | None) -> Claim:
        """A tensor that is an input as it stands inherits its labels, and shares its memory if that is resident."""
        if (labels := terms.labels.over(inherited)).axes:
            checked_axes(labels.axes, info.ndim)
        self.claims.append(claim := Claim(replace(terms, labels=labels), info, shares))
        return claim

    def reserve(self) -> None:
        """Counts the claims against the tenant's quotas, or refuses them, before the job does its work."""
        self._check()
        store, tenant = self._store, self._client.tenant
        sizes = {claim: 0 if store.shares(tenant, claim.shares) else claim.info.nbytes for claim in self.claims}
        if new := [size for claim, size in sizes.items() if not store.with_id(tenant, claim.terms.id)]:
            held = [store.named(tenant, claim.terms.name) for claim in self.claims if claim.terms.replace]
            replaced = [tensor for tensor in held if tensor and tensor.tenant is tenant]
            tenant.limits.check("tenant_tensors", tenant.tensors + len(new) - len(replaced), "the tenant's tensors")
            leaving = Counter(tensor.block for tensor in replaced)
            leaving.subtract(claim.shares for claim in self.claims if claim.shares)
            freed = {t.block: t.info.nbytes for t in replaced if leaving[t.block] == store.shares(tenant, t.block)}
            if any(new):
                after = tenant.memory + sum(new) - sum(freed.values())
                tenant.limits.check("tenant_memory", after, "the bytes of the tenant's tensors")
        self._count(len(sizes), sum(sizes.values()))

    def commit(self) -> None:
        """A claim whose id exists already gets that tensor, which makes a job safe to repeat."""
        self._check()
        for claim in self.claims:
            claim.tensor = self._store.with_id(self._client.tenant, claim.terms.id)
        for claim in self.claims:
            assert claim.block, "every output has been written"
            claim.tensor = claim.tensor or self._store.add(self._client, claim.terms, claim.info, claim.block)

    def close(self) -> None:
        """Frees the blocks that no tensor has taken."""
        self._count(0, 0)
        for claim in self.claims:
            if block := claim.block:
                claim.block = None
                block.release()

    def _count(self, tensors: int, nbytes: int) -> None:
        self._client.tenant.tensors += tensors - self._reserved[0]
        self._client.tenant.memory += nbytes - self._reserved[1]
        self._reserved = tensors, nbytes

    def _check(self) -> None:
        store, client = self._store, self._client
        for what in ("id", "name"):
            if len(given := [value for claim in self.claims if (value := getattr(claim.terms, what))]) != len({*given}):
                raise InvalidArgument(f"two outputs of the job are to be kept with one {what}")
        for claim in self.claims:
            terms = claim.terms
            client.tenant.limits.check("name_length", len(terms.name), "the length of a name")
            if len(terms.id) > _MAX_ID_LENGTH:
                raise InvalidArgument(f"the tensor id {brief(terms.id)} is over {_MAX_ID_LENGTH} characters")
            if not terms.name and not client.leased:
                raise InvalidArgument("a tensor that is kept needs a name, or a client id and so a lease")
            if not terms.name and client.ended:
                raise Unavailable("the client's lease has ended; call again for a new one", "LEASE_EXPIRED")
            check_writable(client, terms.name)
            if repeated := store.with_id(client.tenant, terms.id):
                if (repeated.name, repeated.info) != (terms.name, claim.info):
                    raise AlreadyExists(f"a different tensor has the id {brief(terms.id)}", "ID_TAKEN")
            elif (holder := store.named(client.tenant, terms.name)) and not (terms.replace or holder.block.worker.lost):
                raise AlreadyExists(
                    f"a tensor is already named {brief(terms.name)}; replace=True or --replace swaps it",
                    "NAME_TAKEN",
                )


def check_writable(client: Client, name: str) -> None:
    if name.startswith(SHARED_PREFIX) and not client.may_publish:
        raise PermissionDenied(f"only a token marked publish=true may write {brief(name)}", "NOT_A_PUBLISHER")


def _namespace(tenant: Tenant, name: str) -> Tenant | None:
    return None if name.startswith(SHARED_PREFIX) else tenant


def _position(tensor: Resident) -> str:
    return tensor.position
