"""Keeps the device memory of each tenant's running jobs, on all devices together, within its `tenant_memory`."""

import asyncio
from functools import partial

from clsched.queue.admission import Admission, Booking
from clsched.queue.device_job import DeviceJob
from clsched.store.clients import Tenant
from clsched.tensor import MAX_BYTES

_URGENT_SHARE = 16


class Quotas:
    """A quota is handed out by the same rules as a device's memory. Owned by the event loop's thread.

    A job holds its part while it waits for a device too. So that this cannot hold up an urgent read, small jobs of high
    priority draw on a sixteenth more, which is theirs alone.
    """

    def __init__(self, devices: int) -> None:
        self._devices = devices
        self._admissions: dict[tuple[Tenant, int], Admission] = {}
        self._granted: dict[Booking, tuple[asyncio.Future[None], Admission]] = {}  # A quota may change meanwhile.

    async def admit(self, tenant: Tenant, device_job: DeviceJob) -> None:
        """Returns when the job has its memory, of the quota and of its device. Closing the job gives both back."""
        if tenant.limits.tenant_memory < MAX_BYTES:
            own = device_job.booking
            tenant.limits.check("tenant_memory", own.need, "the bytes that the job needs")
            booking, granted = Booking(own.flow, own.need, 0, own.quick), asyncio.get_running_loop().create_future()
            self._granted[booking] = granted, (admission := self._admission(tenant, booking))
            device_job.when_idle(partial(self._release, booking))
            if not admission.add(booking):
                device_job.is_held_back = partial(admission.is_held_back, booking)
                self._grant(admission)
                await granted
        await device_job.admit()

    def _release(self, booking: Booking) -> None:
        _, admission = self._granted.pop(booking)
        admission.remove(booking)
        self._grant(admission)

    def _admission(self, tenant: Tenant, booking: Booking) -> Admission:
        capacity = tenant.limits.tenant_memory
        if booking.flow.priority == "high" and booking.need <= capacity // _URGENT_SHARE:
            capacity //= _URGENT_SHARE
        if (tenant, capacity) not in self._admissions:
            self._admissions[tenant, capacity] = Admission(capacity, self._devices)
        return self._admissions[tenant, capacity]

    def _grant(self, admission: Admission) -> None:
        # Nothing is resident in a quota, so no booking is ever refused.
        while decision := admission.decide():
            if not (granted := self._granted[decision[0]][0]).done():
                granted.set_result(None)
