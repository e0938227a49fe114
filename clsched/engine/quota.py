"""Keeps the device memory of each tenant's running jobs, on all devices together, within its `tenant_memory`."""

import asyncio

from clsched.queue.admission import Admission, Ticket
from clsched.store.clients import Tenant
from clsched.tensor import MAX_BYTES


class Quotas:
    """A quota is handed out by the same rules as a device's memory. Owned by the event loop's thread."""

    def __init__(self, devices: int) -> None:
        self._devices = devices
        self._admissions: dict[Tenant, Admission] = {}
        self._granted: dict[Ticket, asyncio.Future[None]] = {}

    @staticmethod
    def binds(tenant: Tenant) -> bool:
        return tenant.limits.tenant_memory < MAX_BYTES

    async def acquire(self, tenant: Tenant, ticket: Ticket) -> None:
        """The ticket needs no more than the whole quota. Pair with `release`, even if the wait is cancelled."""
        if tenant not in self._admissions:
            self._admissions[tenant] = Admission(tenant.limits.tenant_memory, self._devices)
        granted = self._granted[ticket] = asyncio.get_running_loop().create_future()
        self._admissions[tenant].add(ticket)
        self._grant(tenant)
        await granted

    def release(self, tenant: Tenant, ticket: Ticket) -> None:
        del self._granted[ticket]
        self._admissions[tenant].remove(ticket)
        self._grant(tenant)

    def _grant(self, tenant: Tenant) -> None:
        # Nothing is resident in a quota, so no ticket is ever refused.
        while decision := self._admissions[tenant].decide():
            if not (granted := self._granted[decision[0]]).done():
                granted.set_result(None)
