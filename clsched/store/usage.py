"""What each tenant's tensors count for, in device memory and on disk. What several of them share counts once."""

from collections import Counter
from collections.abc import Iterable

from clsched.queue.block import Block
from clsched.store.clients import Tenant
from clsched.store.contents import Contents
from clsched.store.segments import Segment
from clsched.store.stored import Stored


class Usage:
    def __init__(self) -> None:
        self._shares: Counter[tuple[Tenant, Block | Segment]] = Counter()

    def change(self, tenant: Tenant, old: Contents | None, new: Contents | None) -> None:
        """One of the tenant's tensors had the old contents, and now has the new."""
        tenant.memory += self._count(tenant, new.blocks if new else (), 1)
        tenant.memory -= self._count(tenant, old.blocks if old else (), -1)
        before, after = stored_of(old), stored_of(new)
        tenant.disk_bytes += self._count(tenant, after.without(before) if after else (), 1)
        tenant.disk_bytes -= self._count(tenant, before.without(after) if before else (), -1)

    def growth(self, tenant: Tenant, coming: Iterable[Block | Segment], going: Iterable[Block | Segment]) -> int:
        """By how many bytes the tenant's share would grow if tensors came and went that are made of these."""
        changes = Counter(coming)
        changes.subtract(going)
        shares = ((part, self._shares[tenant, part], change) for part, change in changes.items())
        return sum(part.nbytes * (bool(count + change) - bool(count)) for part, count, change in shares)

    def _count(self, tenant: Tenant, parts: Iterable[Block | Segment], change: int) -> int:
        """Gives the bytes of the parts that the tenant got its first share of, or lost its last."""
        nbytes = 0
        for part in parts:
            before = self._shares.pop((tenant, part), 0)
            if before + change:
                self._shares[tenant, part] = before + change
            nbytes += 0 if before and before + change else part.nbytes
        return nbytes


def stored_of(contents: Contents | None) -> Stored | None:
    return contents.backing if contents and isinstance(contents.backing, Stored) else None
