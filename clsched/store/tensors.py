"""Resident tensors: their names, owners and lifetimes."""

import asyncio
import heapq
import itertools
import math
import secrets
import time
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from clsched.errors import Error, InvalidArgument, NotFound, Unavailable, brief
from clsched.fairness import Flow
from clsched.graph.expression import Expression
from clsched.graph.graph import Graph
from clsched.graph.growth import rows_of, with_rows
from clsched.labels import NO_LABELS, Labels, axes_json, parsed_attrs
from clsched.lending import Lender
from clsched.limits import KIB
from clsched.netcdf import PACKING_ATTRS
from clsched.ops import Index
from clsched.queue.placement import roomiest
from clsched.queue.worker import Worker
from clsched.store.clients import SHARED_PREFIX, Client, Tenant
from clsched.store.contents import Contents
from clsched.store.records import Derivation, Record
from clsched.store.state import StateDirectory
from clsched.store.usage import Usage
from clsched.tensor import TensorInfo

_VALUES_PER_COUNT, _BYTES_PER_COUNT = 64, 64 * KIB


class Resident:
    """A handle keeps the shape that it had. So once the tensor has grown, a handle's id is `id@rows`."""

    def __init__(self, store: "Store", record: Record, contents: Contents, tenant: Tenant) -> None:
        self.store, self.tenant, self._first = store, tenant, record
        self.id, self.name, self.labels, self.expires = record.id, record.name, record.labels, record.expires
        self.first_rows, self.revision, self.generation = record.first_rows, record.revision, record.generation
        self.contents = contents
        """Its latest version. Any number of tensors may share that."""
        self.holder: Client | None = None
        """The client whose lease an unnamed tensor depends on."""
        self.copy_of, self.removed = "", False
        self.timer: asyncio.TimerHandle | None = None
        self.changing = Lender([None])
        """A transaction holds it from when it decides where its data goes until it has committed."""
        self.position = f"{self.name}\0{self.id}"
        """Its place in listings."""

    def __str__(self) -> str:
        if not self.known_as:
            return f"the unnamed tensor {self.info}"
        return f"{'' if self.name else 'the copy of '}tensor {brief(self.known_as)}"

    @property
    def known_as(self) -> str:
        return self.name or self.copy_of

    @property
    def info(self) -> TensorInfo:
        return self.contents.info

    @property
    def count(self) -> int:
        """For how many of its tenant's tensors it counts."""
        return sum(member.definition.count for member in self.family() if isinstance(member, Derived)) or 1

    @property
    def lost(self) -> bool:
        return self.contents.worker.lost and not self.contents.backing

    @property
    def record(self) -> Record:
        return self._first._replace(info=self.info, device=self.contents.worker.number, revision=self.revision)

    def family(self) -> Iterator["Resident"]:
        """Itself, and the parts that come and go with it."""
        yield self

    def has_had(self, rows: int) -> bool:
        return self.first_rows <= rows <= rows_of(self.info)

    def handle_id(self, info: TensorInfo) -> str:
        return self.id if rows_of(info) == self.first_rows else f"{self.id}@{info.shape[0]}"

    def as_seen_by(self, handle_id: str) -> TensorInfo:
        """With no id, it is seen as it is now."""
        info = self.contents.info
        if not handle_id or not self.revision:
            return info
        rows = self.first_rows if handle_id == self.id else int(handle_id.rpartition("@")[2])
        return info if rows == rows_of(info) else Index((slice(rows),)).validate(info)

    def abort(self, error: Error) -> None:
        self.store.remove(self)


@dataclass(eq=False)
class Definition:
    """A derived tensor's graph, which its copies share."""

    graph: Graph
    nbytes: int
    """In a message."""
    latest: tuple[Hashable, Expression] | None = None
    """Its value as a reader last needed it, and the key of the inputs that it had."""

    @property
    def count(self) -> int:
        """Its host memory counts as that many tensors."""
        return 1 + len(self.graph.values) // _VALUES_PER_COUNT + self.nbytes // _BYTES_PER_COUNT


class Derived(Resident):
    """Its contents have no data. Their shape, its revision and its generation are as a Resolver last found them."""

    def __init__(
        self, store: "Store", record: Record, contents: Contents, tenant: Tenant, definition: Definition
    ) -> None:
        super().__init__(store, record, contents, tenant)
        assert record.derivation
        self.derivation: Derivation = record.derivation
        self.definition = definition
        self.parts: Mapping[str, Resident] = {}

    @property
    def lost(self) -> bool:
        return False

    @property
    def record(self) -> Record:
        return self._first

    def family(self) -> Iterator[Resident]:
        yield self
        for part in self.parts.values():
            yield from part.family()

    def has_had(self, rows: int) -> bool:
        """It shrinks if an input is replaced by a shorter one."""
        return bool(self.derivation.growth.inputs) or rows == self.first_rows

    def as_seen_by(self, handle_id: str) -> TensorInfo:
        if not handle_id or handle_id == self.id:
            return self._first.info if handle_id else self.info
        return with_rows(self.info, int(handle_id.rpartition("@")[2]))


def adopt_parts(tensors: Sequence[Resident]) -> None:
    """Gives each derived tensor those of the others that are its parts."""
    by_id = {(tensor.tenant, tensor.id): tensor for tensor in tensors if not tensor.name}
    for tensor in tensors:
        if isinstance(tensor, Derived):
            found = (by_id.get((tensor.tenant, each.part)) for each in tensor.derivation.inputs)
            tensor.parts = {part.id: part for part in found if part}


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


class Store:
    """Owned by the event loop's thread. To a caller, another tenant's tensor is one that does not exist.

    Clients change it through a Transaction, which also keeps the state directory in step.
    """

    def __init__(self, workers: Sequence[Worker], state: StateDirectory | None) -> None:
        self.server_run = (f"{state.identity}." if state else "") + secrets.token_hex(8)
        """It tells this start of the server from every other. Before a dot stands its state directory's identity."""
        self.workers, self.state, self.usage = workers, state, Usage()
        self.stopping = False
        """The server has freed its clients' tensors, and may still get their last calls."""
        self.committing = Lender([None])
        """It is held from a durable transaction's last check until the store shows what it did."""
        self._by_id: dict[Tenant, dict[str, Resident]] = defaultdict(dict)
        self._by_name: dict[Tenant | None, dict[str, Resident]] = defaultdict(dict)  # None has the shared names.
        self._listings: dict[Tenant | Client | None, list[Resident]] = {}  # By position. Clients have the unnamed.
        self._orphans: set[Resident] = set()  # Parts of a tensor whose entry is damaged. Their files must stay.

    def __len__(self) -> int:
        return sum(map(len, self._by_id.values()))

    def restore(self, tenant_named: Callable[[str], Tenant], decode: Callable[[bytes], Graph]) -> None:
        """Takes the state directory's tensors. Those of a tenant that has no token any more are kept too."""
        tensors: list[Resident] = []
        while self.state and self.state.found:
            record, backing = self.state.found.pop()
            worker, tenant = self.workers[record.device % len(self.workers)], tenant_named(record.tenant)
            if backing:
                tensors.append(Resident(self, record, Contents.over(backing, worker), tenant))
            elif record.derivation:
                definition = Definition(decode(text := record.derivation.definition), len(text))
                tensors.append(Derived(self, record, Contents(record.info, worker, ()), tenant, definition))
        adopt_parts(tensors)
        for tensor in (named := [tensor for tensor in tensors if tensor.name]):
            self.add(tensor)
        self._orphans = {*tensors}.difference(*(tensor.family() for tensor in named))

    def with_id(self, tenant: Tenant, tensor_id: str) -> Resident | None:
        return self._by_id[tenant].get(tensor_id)

    def named(self, tenant: Tenant, name: str) -> Resident | None:
        return self._by_name[namespace_of(tenant, name)].get(name)

    def generation(self, tenant: Tenant, name: str, info: TensorInfo, labels: Labels) -> int:
        """That of a tensor which takes the name now."""
        if (old := self.named(tenant, name)) is None:
            return 0
        differs = _layout(old.info, old.labels) != _layout(info, labels) or rows_of(info) < rows_of(old.info)
        return old.generation + differs

    def is_elsewhere(self, name: str, server_run: str) -> bool:
        """Whether a handle is of a stored tensor in another state directory than this server's."""
        identity, dot, _ = server_run.partition(".")
        return bool(name and dot) and not self.server_run.startswith(identity + dot)

    def find(self, client: Client, handle_id: str, name: str, server_run: str) -> Resident:
        tenant = client.tenant
        found = self._by_id[tenant].get(handle_id) or self.named(tenant, name)
        found = found or self._by_id[tenant].get(handle_id.rpartition("@")[0])
        same_run = server_run in ("", self.server_run)
        if found and _answers_to(found, handle_id) and (same_run or (self.state and found.name)):
            return found
        if self.stopping:
            raise Unavailable("the server is shutting down", "DRAINING")
        if not handle_id and not name:
            raise InvalidArgument("a tensor is referred to by its id or its name, and this has neither")
        tensor = f"tensor {brief(name)}" if name else "the unnamed tensor"
        if self.is_elsewhere(name, server_run):
            raise NotFound(f"{tensor} lies in a state directory that this server does not have", "SERVER_RESTARTED")
        if not same_run and not (self.state and name):
            raise NotFound(f"{tensor} is gone: the server restarted", "SERVER_RESTARTED")
        if handle_id:
            raise NotFound(f"{tensor} was deleted or replaced, or its ttl or lease ran out", "TENSOR_GONE")
        raise NotFound(f"no tensor is named {brief(name)}", "NO_SUCH_TENSOR")

    def readable(self, client: Client, handle_id: str, name: str, server_run: str) -> Resident:
        return self.on_working_device(self.find(client, handle_id, name, server_run))

    def on_working_device(self, tensor: Resident, subject: object = None) -> Resident:
        """A tensor that lies in files moves on from a lost device to another."""
        if (worker := tensor.contents.worker).lost and not isinstance(tensor, Derived):
            working = [each for each in self.workers if not each.lost]
            if not (backing := tensor.contents.backing) or not working:
                raise Unavailable(f"{subject or tensor} is lost: {worker.loss()}", "TENSOR_LOST")
            self.update(tensor, Contents.over(backing, roomiest(working)))
        return tensor

    def listed(self, client: Client, prefix: str, after: str = "") -> Iterator[Resident]:
        """The tensors past a position that the client may see. Use it before the store next changes."""

        def tail(listing: list[Resident]) -> Iterator[Resident]:
            start = bisect_right(listing, max(after, prefix), key=_position)
            rest = map(listing.__getitem__, range(start, len(listing)))
            return itertools.takewhile(lambda tensor: tensor.position.startswith(prefix), rest)

        tails = [tail(self._listings.get(owner, [])) for owner in (client, client.tenant, None)]
        return (tensor for tensor in heapq.merge(*tails, key=_position) if tensor.name.startswith(prefix))

    def add(self, tensor: Resident) -> None:
        """It takes the name from a tensor that has it."""
        tenant, namespace = tensor.tenant, namespace_of(tensor.tenant, tensor.name)
        for member in tensor.family():
            member.contents.add_tensor()
        if tensor.holder:
            tensor.holder.resources.add(tensor)
        else:
            if replaced := self.named(tenant, tensor.name):
                self.remove(replaced)
            self._by_name[namespace][tensor.name] = tensor
        self._by_id[tenant][tensor.id] = tensor
        insort(self._listings.setdefault(tensor.holder or namespace, []), tensor, key=_position)
        tenant.tensors += tensor.count
        for member in tensor.family():
            self.usage.change(tenant, None, member.contents)
        if tensor.expires is not None:
            tensor.timer = asyncio.get_running_loop().call_later(tensor.expires - time.time(), self._expire, tensor)

    def update(self, tensor: Resident, contents: Contents) -> None:
        old, tensor.contents = tensor.contents, contents
        contents.add_tensor()
        self.usage.change(tensor.tenant, old, contents)
        old.remove_tensor()

    def remove(self, tensor: Resident) -> None:
        """Only from memory."""
        if tensor.removed:
            return
        tensor.removed = True
        del self._by_id[tensor.tenant][tensor.id]
        namespace = namespace_of(tensor.tenant, tensor.name)
        if tensor.holder:
            tensor.holder.resources.discard(tensor)
        else:
            del self._by_name[namespace][tensor.name]
        listing = self._listings[tensor.holder or namespace]
        del listing[listing.index(tensor, bisect_left(listing, tensor.position, key=_position))]
        if not listing:
            del self._listings[tensor.holder or namespace]
        if tensor.timer:
            tensor.timer.cancel()
        tensor.tenant.tensors -= tensor.count
        for member in tensor.family():
            self.usage.change(tensor.tenant, member.contents, None)
            member.contents.remove_tensor()

    async def close(self) -> None:
        """Frees every tensor. The state directory keeps its own."""
        for tensor in [tensor for tensors in self._by_id.values() for tensor in tensors.values()]:
            if tensor.timer:
                tensor.timer.cancel()
        if self.state:
            async with self.committing.lent(Flow("low", "", "")):
                await asyncio.to_thread(self.state.close)
        for tensor in [tensor for tensors in self._by_id.values() for tensor in tensors.values()]:
            self.remove(tensor)

    def _expire(self, tensor: Resident) -> None:
        if self.state and tensor.name:
            self.state.forget([member.record.key for member in tensor.family()])
        self.remove(tensor)


def _layout(info: TensorInfo, labels: Labels) -> object:
    packing = list(map(parsed_attrs(labels.attrs).get, PACKING_ATTRS))
    return info.dtype, info.ndim, info.shape[1:], info.quantization, axes_json(labels.axes), packing


def _answers_to(tensor: Resident, handle_id: str) -> bool:
    if handle_id in ("", tensor.id):
        return True
    own, _, rows = handle_id.rpartition("@")
    is_own = own == tensor.id and rows.isdecimal() and len(rows) < 20
    return is_own and int(rows) != tensor.first_rows and tensor.has_had(int(rows))


def namespace_of(tenant: Tenant, name: str) -> Tenant | None:
    return None if name.startswith(SHARED_PREFIX) else tenant


def _position(tensor: Resident) -> str:
    return tensor.position
