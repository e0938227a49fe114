"""Resident tensors: their names, owners and lifetimes."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from clsched.errors import AlreadyExists, Error, InvalidArgument, NotFound, PermissionDenied, Unavailable, brief
from clsched.queue.worker import Block
from clsched.store.clients import SHARED_PREFIX, Client, Tenant
from clsched.tensor import TensorInfo

_MAX_ID_LENGTH = 64


class Claim(NamedTuple):
    """A tensor that a job is to keep."""

    id: str
    name: str
    replace: bool
    ttl_seconds: float | None
    info: TensorInfo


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

    def abort(self, error: Error) -> None:
        self.store.remove(self)


class Store:
    """Owned by the event loop's thread. To a caller, another tenant's tensor is one that does not exist."""

    def __init__(self) -> None:
        self.run = secrets.token_hex(8)
        self._by_id: dict[Tenant, dict[str, Resident]] = defaultdict(dict)
        self._by_name: dict[Tenant | None, dict[str, Resident]] = defaultdict(dict)  # None holds the shared names

    def __len__(self) -> int:
        return sum(map(len, self._by_id.values()))

    def find(self, client: Client, tensor_id: str, name: str, run: str) -> Resident:
        found = self._by_id[client.tenant].get(tensor_id) or self._names(client.tenant, name).get(name)
        if found and tensor_id in ("", found.id) and run in ("", self.run):
            return found
        if not tensor_id and not name:
            raise InvalidArgument("a tensor is referred to by its id or its name, and this has neither")
        if run not in ("", self.run):
            raise NotFound(f"tensor {brief(name or tensor_id)} is gone: the server restarted", "SERVER_RESTARTED")
        if tensor_id:
            message = f"tensor {brief(name or tensor_id)} was deleted or replaced, or its ttl or lease ran out"
            raise NotFound(message, "TENSOR_GONE")
        raise NotFound(f"no tensor is named {brief(name)}", "NO_SUCH_TENSOR")

    def readable(self, client: Client, tensor_id: str, name: str, run: str) -> Resident:
        found = self.find(client, tensor_id, name, run)
        if found.block.worker.lost:
            raise Unavailable(
                f"tensor {brief(found.name or found.id)} is lost: {found.block.worker.loss()}", "TENSOR_LOST"
            )
        return found

    def visible(self, client: Client) -> Iterator[Resident]:
        named = *self._by_name[client.tenant].values(), *self._by_name[None].values()
        held = (item for item in client.belongings if isinstance(item, Resident))
        return (tensor for tensor in (*named, *held) if not tensor.block.worker.lost)

    def check(self, client: Client, claims: Sequence[Claim]) -> None:
        """Refuses claims that could not be committed now."""
        for what in ("id", "name"):
            if len(given := [getattr(claim, what) for claim in claims if getattr(claim, what)]) != len(set(given)):
                raise InvalidArgument(f"two outputs of the job are to be kept with one {what}")
        for claim in claims:
            client.tenant.limits.check("name_length", len(claim.name), "the length of a name")
            if len(claim.id) > _MAX_ID_LENGTH:
                raise InvalidArgument(f"the tensor id {brief(claim.id)} is over {_MAX_ID_LENGTH} characters")
            if not claim.name and not client.leased:
                raise InvalidArgument("a tensor that is kept needs a name, or a client id and so a lease")
            self._check_writable(client, claim.name)
            if repeated := self._by_id[client.tenant].get(claim.id):
                if (repeated.name, repeated.info) != (claim.name, claim.info):
                    raise AlreadyExists(f"a different tensor has the id {brief(claim.id)}", "ID_TAKEN")
            elif (
                (holder := self._names(client.tenant, claim.name).get(claim.name))
                and not claim.replace
                and not holder.block.worker.lost
            ):
                raise AlreadyExists(
                    f"a tensor is already named {brief(claim.name)}; replace=True or --replace swaps it",
                    "NAME_TAKEN",
                )

    def reserve(self, client: Client, claims: Sequence[Claim]) -> None:
        """Counts the claims against the tenant's quotas until `unreserve`."""
        tenant = client.tenant
        if new := [claim.info.nbytes for claim in claims if claim.id not in self._by_id[tenant]]:
            held = [self._names(tenant, claim.name).get(claim.name) for claim in claims if claim.replace]
            replaced = [tensor for tensor in held if tensor and tensor.tenant is tenant]
            tenant.limits.check("tenant_tensors", tenant.tensors + len(new) - len(replaced), "the tenant's tensors")
            after = tenant.memory + sum(new) - sum(tensor.info.nbytes for tensor in replaced)
            tenant.limits.check("tenant_memory", after, "the bytes of the tenant's tensors")
        tenant.tensors += len(claims)
        tenant.memory += sum(claim.info.nbytes for claim in claims)

    def unreserve(self, client: Client, claims: Sequence[Claim]) -> None:
        client.tenant.tensors -= len(claims)
        client.tenant.memory -= sum(claim.info.nbytes for claim in claims)

    def commit(self, client: Client, claims: Sequence[Claim], blocks: Sequence[Block]) -> list[Resident]:
        """Makes all of the tensors, or none."""
        self.check(client, claims)
        repeated = [self._by_id[client.tenant].get(claim.id) for claim in claims]
        return [
            old or self._add(client, claim, block) for old, claim, block in zip(repeated, claims, blocks, strict=True)
        ]

    def delete(self, client: Client, tensors: Sequence[Resident]) -> None:
        for tensor in tensors:
            self._check_writable(client, tensor.name)
        for tensor in tensors:
            self.remove(tensor)

    def remove(self, tensor: Resident) -> None:
        if self._by_id[tensor.tenant].get(tensor.id) is not tensor:
            return
        del self._by_id[tensor.tenant][tensor.id]
        if tensor.holder:
            tensor.holder.belongings.discard(tensor)
        else:
            del self._names(tensor.tenant, tensor.name)[tensor.name]
        if tensor.expiry:
            tensor.expiry.cancel()
        tensor.tenant.tensors -= 1
        tensor.tenant.memory -= tensor.info.nbytes
        tensor.block.count(owners=-1)

    def clear(self) -> None:
        for tensor in [tensor for tensors in self._by_id.values() for tensor in tensors.values()]:
            self.remove(tensor)

    def _add(self, client: Client, claim: Claim, block: Block) -> Resident:
        tenant, holder = client.tenant, None if claim.name else client
        tensor = Resident(self, claim.id or secrets.token_hex(16), claim.name, claim.info, block, tenant, holder)
        block.count(owners=1)
        if holder:
            holder.belongings.add(tensor)
        else:
            names = self._names(tenant, claim.name)
            if claim.name in names:
                self.remove(names[claim.name])
            names[claim.name] = tensor
        self._by_id[tenant][tensor.id] = tensor
        tenant.tensors += 1
        tenant.memory += claim.info.nbytes
        if claim.ttl_seconds is not None:
            tensor.expiry = asyncio.get_running_loop().call_later(claim.ttl_seconds, self.remove, tensor)
        return tensor

    def _names(self, tenant: Tenant, name: str) -> dict[str, Resident]:
        return self._by_name[None if name.startswith(SHARED_PREFIX) else tenant]

    def _check_writable(self, client: Client, name: str) -> None:
        if name.startswith(SHARED_PREFIX) and not client.may_publish:
            raise PermissionDenied(f"only a token marked publish=true may write {brief(name)}", "NOT_A_PUBLISHER")
