"""What one job or call does to the store. It happens all at once or not at all, and with a state directory, durably."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from clsched.boxes import whole_box
from clsched.errors import (
    AlreadyExists,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    Unavailable,
    brief,
    name_taken,
    without_frames,
)
from clsched.graph.growth import rows_of
from clsched.labels import Labels, checked_axes
from clsched.queue.block import Block
from clsched.queue.device_job import visiting
from clsched.queue.waiter import Waiter
from clsched.queue.worker import Worker
from clsched.store.backing import Backing
from clsched.store.changes import Append, Change
from clsched.store.clients import Client
from clsched.store.contents import Contents
from clsched.store.grid import Grid, fits
from clsched.store.records import Derivation, Record
from clsched.store.resolving import Resolver
from clsched.store.saving import Draft, Visit, saved
from clsched.store.segments import Segment, disk_full
from clsched.store.state import Update
from clsched.store.stored import Stored
from clsched.store.tensors import Definition, Derived, Resident, Store, Terms, adopt_parts
from clsched.store.usage import stored_of
from clsched.tasks import for_each, outcome
from clsched.tensor import MAX_BYTES, TensorInfo

_MAX_ID_LENGTH = 64
_SAVED_AT_ONCE = 8
_SPILLED_SHARE = 0.5  # An unnamed tensor that grows past this share of its device moves to the state directory.


class Claim(Draft):
    """A tensor that a transaction is to make."""

    def __init__(self, terms: Terms, info: TensorInfo, worker: Worker, copy_of: str) -> None:
        super().__init__(worker, info, whole_box(info.shape))
        self.terms, self.copy_of = terms, copy_of
        self.shares: Contents | None = None
        """What exists already, and it is made of."""
        self.contents: Contents | None = None
        """Its data, once that is there. The transaction has one hold on it."""
        self.stored: Stored | None = None
        """A copy of that in the state directory, if it needs one."""
        self.tensor: Resident | None = None
        """The result of the commit."""
        self.part_of: Claim | None = None
        self.derived: tuple[Derivation, Definition] | None = None

    @property
    def owner(self) -> "Claim":
        return self.part_of.owner if self.part_of else self

    @property
    def count(self) -> int:
        return self.derived[1].count if self.derived else 0 if self.part_of else 1

    @property
    def needs_saving(self) -> bool:
        """If there is a state directory."""
        return bool(self.owner.terms.name) and not self.derived and not (self.shares and self.shares.backing)

    def derive(self, derivation: Derivation, definition: Definition) -> None:
        self.derived = derivation, definition
        self._hold(Contents(self.info, self.worker, ()))

    def share(self, contents: Contents) -> bool:
        """Takes its rows of them, unless they are only on another device."""
        if contents.worker is not self.worker and not contents.backing:
            return False
        self.shares = contents
        self._hold(contents if contents.info == self.info else contents.first_rows(self.info))
        if contents.worker is not self.worker and self.contents and self.contents.backing:
            self._hold(Contents.over(self.contents.backing, self.worker))
        return True

    async def finish(self, visit: Visit) -> None:
        """Makes contents of what has been written."""
        if self.block:
            self._hold(Contents.of(self.info, self.block))
        elif self.spilled_to:
            self._hold(Contents.over(await self.saved(visit, Stored(self.spilled_to, self.info)), self.worker))
        super().close()

    def close(self) -> None:
        super().close()
        self.stored = None
        self._hold(None)

    def _hold(self, contents: Contents | None) -> None:
        old, self.contents = self.contents, contents
        if contents:
            contents.hold()
        if old:
            old.release()


class Transaction:
    """Its claims, changes and removals come first. Then come `reserve`, `begin`, the data, `save` and `commit`.

    `close` comes last, whatever has happened.
    """

    __slots__ = ("_client", "_locked", "_reserved", "_store", "_waiter", "changes", "claims", "removals")

    def __init__(self, store: Store, client: Client, waiter: Waiter | None = None) -> None:
        self.claims: list[Claim] = []
        self.changes: list[Change] = []
        self.removals: Sequence[Resident] = ()
        self._store, self._client, self._waiter = store, client, waiter or Waiter(client.flow())
        self._reserved = 0, 0, 0  # Tensors, and bytes of memory and of disk.
        self._locked: tuple[Resident, ...] = ()

    @property
    def is_empty(self) -> bool:
        return not self.claims and not self.changes

    def claim(self, terms: Terms, info: TensorInfo, worker: Worker, inherited: Labels, copy_of: str) -> Claim:
        """A copy of a tensor inherits its labels. If it has no name, errors call it by the other's."""
        terms = replace(terms, labels=terms.labels.over(inherited)) if any(inherited) else terms
        if terms.labels.axes:
            checked_axes(terms.labels.axes, info.ndim)
        self.claims.append(claim := Claim(terms, info, worker, copy_of))
        return claim

    def change(self, change: Change) -> None:
        if change.tensor.tenant is not self._client.tenant:
            raise PermissionDenied(f"{change.tensor} is another tenant's, and only that may change it", "NOT_THE_OWNER")
        if any(other.tensor is change.tensor for other in self.changes):
            raise InvalidArgument(f"two outputs of the job are to change {change.tensor}")
        self.changes.append(change)

    def spill(self) -> bool:
        """Has the data that is yet to come go straight to the state directory. Gives whether that changes anything."""
        if not (state := self._store.state):
            return False
        drafts = [*(claim for claim in self.claims if not claim.shares), *self.changes]
        for draft in (drafts := [each for each in drafts if not (each.block or each.spilled_to)]):
            draft.spilled_to = state.folder
        return bool(drafts)

    def reserve(self) -> None:
        """Counts what is to come against the tenant's quotas, or refuses it. It may be called again after `spill`."""
        self._count(0, 0, 0)
        self._check()
        store, tenant = self._store, self._client.tenant
        new = [claim for claim in self.claims if not store.with_id(tenant, claim.owner.terms.id)]
        held = [store.named(tenant, claim.terms.name) for claim in new if claim.terms.replace]
        going = [tensor for tensor in held if tensor and tensor.tenant is tenant]
        replaced, count = [each.contents for tensor in going for each in tensor.family()], sum(c.count for c in new)
        memory = disk = 0
        shared: list[Contents] = []
        for claim in new:
            if claim.spilled_to or (store.state and claim.needs_saving):
                disk += claim.info.nbytes
            elif claim.shares:
                shared.append(claim.shares)
            elif not claim.derived:
                memory += claim.info.nbytes
        for change in self.changes:
            if change.spilled_to or change.tensor.contents.backing:
                disk += change.data.nbytes
            else:
                memory += change.data.nbytes
        if new:
            total = tenant.tensors + count - sum(tensor.count for tensor in going)
            tenant.limits.check("tenant_tensors", total, "the tenant's tensors")
        for name, used, added, parts, what in (
            ("tenant_memory", tenant.memory, memory, _blocks, "the bytes of the tenant's tensors"),
            ("tenant_disk_bytes", tenant.disk_bytes, disk, _segments, "the bytes of the tenant's stored tensors"),
        ):
            if getattr(tenant.limits, name) < MAX_BYTES and (added or store.usage.growth(tenant, parts(shared), ())):
                added += store.usage.growth(tenant, parts(shared), parts(replaced))
                tenant.limits.check(name, used + added, what)
        if store.state and any(each.spilled_to for each in (*new, *self.changes)) and disk > store.state.folder.free:
            raise disk_full()
        self._count(count, memory, disk)

    async def begin(self) -> None:
        """A spilled append is written to its place, which is settled first. The caller has all its memory by now."""
        if any(change.spilled_to and isinstance(change, Append) for change in self.changes):
            await self._settle()

    async def save(self, label: str) -> None:
        """Settles where each change goes, and writes the files. It may be cancelled, and nothing is visible yet."""
        visit: Visit = partial(visiting, waiter=self._waiter, label=label)
        await self._settle()
        for change in self.changes:
            await self._save_change(visit, change)
        for claim in self.claims:
            await claim.finish(visit)

        async def save(claim: Claim) -> None:
            assert claim.contents and self._store.state
            if not claim.contents.backing:
                claim.stored = await saved(visit, self._store.state.folder, claim.contents)

        if self._store.state:
            await for_each([each for each in self.claims if each.needs_saving], save, _SAVED_AT_ONCE)

    async def commit(self) -> None:
        """A claim whose id exists already gets that tensor, which makes a job safe to repeat.

        A cancellation takes effect only when the store and its directory agree again.
        """
        named = [claim.terms for claim in self.claims] + [each.tensor for each in self.changes] + [*self.removals]
        if self._store.state and any(each.name for each in named):
            with self._waiter.waiting_for("the disk"):
                await outcome(asyncio.create_task(self._commit_durably()))
        else:
            self._apply(self._new_tensors())

    def close(self) -> None:
        """Frees what no tensor has taken."""
        self._count(0, 0, 0)
        for draft in (*self.claims, *self.changes):
            draft.close()
        for tensor in self._locked:
            tensor.changing.release(None)
        self._locked = ()

    async def finish(self) -> None:
        """All the steps but `close`, for a call that has its data already."""
        self.reserve()
        await self.save(self._client.id)
        await self.commit()

    async def _settle(self) -> None:
        unlocked = [change for change in self.changes if change.tensor not in self._locked]
        for change in sorted(unlocked, key=lambda change: change.tensor.id):  # One order rules out a deadlock.
            with self._waiter.waiting_for("its turn"):
                await change.tensor.changing.acquire(self._waiter.flow)
                self._locked += (change.tensor,)
                await change.make_way()
        if unlocked:
            self._check()
        for change in unlocked:
            change.info, change.region = change.place()

    async def _save_change(self, visit: Visit, change: Change) -> None:
        contents, state = change.tensor.contents, self._store.state
        stored = stored_of(contents)
        grows = change.info.nbytes > contents.info.nbytes
        outgrows = grows and not fits(change.info.nbytes, contents.worker, _SPILLED_SHARE)
        if state and not stored and (outgrows or change.spilled_to):
            tenant = self._client.tenant
            tenant.limits.check("tenant_disk_bytes", tenant.disk_bytes + change.info.nbytes, "the tenant's disk bytes")
            contents.hold()
            try:
                stored = await saved(visit, state.folder, contents)
            finally:
                contents.release()
        if stored:
            change.backing = await change.saved(visit, stored.resized(change.info))

    async def _commit_durably(self) -> None:
        store = self._store
        assert store.state
        async with store.committing.lent(self._waiter.flow):
            tensors = self._new_tensors()
            going = [*self.removals, *(store.named(each.tenant, each.name) for each in tensors.values())]
            updates = []
            for claim, tensor in tensors.items():
                if claim.owner.terms.name:
                    backing: Backing | None = claim.stored or tensor.contents.backing
                    assert backing or claim.derived
                    updates.append(Update(tensor.record, backing))
            for change in self.changes:
                if (tensor := change.tensor).name:
                    assert change.backing
                    record = tensor.record._replace(info=change.info, revision=tensor.revision + 1)
                    updates.append(Update(record, change.backing, tensor.contents.backing))
            named = (each for each in going if each and each.name and not each.removed)
            removed = [member.record.key for each in named for member in each.family()]
            error = await store.state.commit(removed, [each for each in updates if each.record.key not in removed])
            self._apply(tensors)
            if error:
                raise without_frames(error)

    def _new_tensors(self) -> dict[Claim, Resident]:
        """It is the last check. They are not in the store yet."""
        self._check()
        store, tenant, now = self._store, self._client.tenant, time.time()
        tensors: dict[Claim, Resident] = {}
        for claim in self.claims:
            assert claim.contents, "every output has been written"
            terms, info, ttl = claim.terms, claim.info, claim.owner.terms.ttl_seconds
            claim.tensor = store.with_id(tenant, claim.owner.terms.id)
            if claim.tensor:
                continue
            names, device = (tenant.name, terms.id or secrets.token_hex(16), terms.name), claim.worker.number
            generation = store.generation(tenant, terms.name, info, terms.labels)
            record = Record(*names, info, terms.labels, ttl and now + ttl, device, 0, rows_of(info), generation)
            if claim.derived:
                record = record._replace(derivation=claim.derived[0])
                tensors[claim] = Derived(store, record, claim.contents, tenant, claim.derived[1])
            else:
                tensors[claim] = Resident(store, record, claim.contents, tenant)
            tensor = tensors[claim]
            tensor.holder, tensor.copy_of = None if claim.owner.terms.name else self._client, claim.copy_of
        if derived := [tensor for tensor in tensors.values() if isinstance(tensor, Derived)]:
            adopt_parts(list(tensors.values()))
            resolver = Resolver(store, tenant, tensors.values())
            for each in (each for each in derived if each.name):
                resolver.check(each)
        return tensors

    def _apply(self, tensors: dict[Claim, Resident]) -> None:
        """It cannot fail. While the catalog was written, a ttl or a lease may have run out."""
        store, tenant = self._store, self._client.tenant
        for change in self.changes:
            if not (tensor := change.tensor).removed:
                new = change.version(tenant.limits.tenant_memory - tenant.memory)
                tensor.revision += 1
                store.update(tensor, new)
                new.release()
        for claim, tensor in tensors.items():
            if claim.stored:
                tensor.contents = _cached(claim, claim.stored)
            claim.tensor = tensor
        for tensor in (added := [tensor for claim, tensor in tensors.items() if not claim.part_of]):
            store.add(tensor)
        for tensor in (*self.removals, *(each for each in added if each.holder and each.holder.ended)):
            store.remove(tensor)

    def _count(self, tensors: int, memory: int, disk: int) -> None:
        tenant = self._client.tenant
        tenant.tensors += tensors - self._reserved[0]
        tenant.memory += memory - self._reserved[1]
        tenant.disk_bytes += disk - self._reserved[2]
        self._reserved = tensors, memory, disk

    def _check(self) -> None:
        store, client = self._store, self._client
        for what in ("id", "name"):
            if len(given := [value for claim in self.claims if (value := getattr(claim.terms, what))]) != len({*given}):
                raise InvalidArgument(f"two outputs of the job are to be kept with one {what}")
        for tensor in (*self.removals, *(change.tensor for change in self.changes)):
            client.check_may_write(tensor.name)
        for change in self.changes:
            if change.tensor.removed:
                raise NotFound(f"{change.tensor} was deleted or replaced, or its ttl or lease ran out", "TENSOR_GONE")
        for claim in (claim for claim in self.claims if not claim.part_of):
            terms = claim.terms
            client.tenant.limits.check("name_length", len(terms.name), "the length of a name")
            if len(terms.id) > _MAX_ID_LENGTH:
                raise InvalidArgument(f"the tensor id {brief(terms.id)} is over {_MAX_ID_LENGTH} characters")
            if not terms.name and not client.leased:
                raise InvalidArgument("a tensor that is kept needs a name, or a client id and so a lease")
            if not terms.name and client.ended:
                raise Unavailable("the client's lease has ended; call again for a new one", "LEASE_EXPIRED")
            client.check_may_write(terms.name)
            if repeated := store.with_id(client.tenant, terms.id):
                if (repeated.name, repeated.as_seen_by(terms.id)) != (terms.name, claim.info):
                    raise AlreadyExists(f"a different tensor has the id {brief(terms.id)}", "ID_TAKEN")
            elif (holder := store.named(client.tenant, terms.name)) and not (terms.replace or holder.lost):
                raise name_taken(terms.name)


def _cached(claim: Claim, stored: Stored) -> Contents:
    """The contents of a claim that has been saved. A block that only the claim has becomes the cache's."""
    assert claim.contents
    worker = claim.contents.worker
    if claim.shares or not claim.info.size:
        return Contents.over(stored, worker)
    (block,), grid = claim.contents.blocks, Grid(whole_box(claim.info.shape), stored)
    worker.cache.adopt(grid.cached_block(grid.space), block.surrender())
    return Contents(claim.info, worker, [grid], backing=stored)


def _blocks(contents: Sequence[Contents]) -> list[Block | Segment]:
    return [block for each in contents for block in each.blocks]


def _segments(contents: Sequence[Contents]) -> list[Block | Segment]:
    return [segment for each in contents if (stored := stored_of(each)) for segment in stored.segments()]
