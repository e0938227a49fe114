"""The devices, the tensors and the clients of one server, and the door by which jobs come in."""

import asyncio
import contextlib
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from clsched.device import Device
from clsched.engine.batches import Batches
from clsched.engine.endpoint import JobSpec
from clsched.engine.execution import Resources
from clsched.engine.job import Job
from clsched.engine.planner import Planner
from clsched.engine.quota import Quotas
from clsched.errors import AlreadyExists, Error, InvalidArgument, Unavailable
from clsched.queue.trace import Trace
from clsched.queue.worker import Worker
from clsched.store.clients import Clients
from clsched.store.folding import PatchFolding
from clsched.store.state import StateDirectory
from clsched.store.tensors import Store

_TAG_LENGTH = 6


@dataclass
class Load:
    """What one tenant's jobs take."""

    jobs: int = 0
    job_memory: int = 0
    oldest_job_seconds: float = 0
    device_seconds: float = 0
    """Since the server started."""


class Engine:
    """Owned by the event loop's thread."""

    def __init__(
        self, devices: Sequence[Device], clients: Clients, trace: Trace | None, state: StateDirectory | None
    ) -> None:
        self.workers = [Worker(number, device, trace, self._device_lost) for number, device in enumerate(devices)]
        self.clients, self.store = clients, Store(self.workers, state)
        self.planner = Planner()
        self.draining = False
        self.jobs: dict[Job, None] = {}
        """Those that have not ended, oldest first."""
        quotas, folding = Quotas(len(devices)), PatchFolding(self.store)
        self._resources = Resources(self.clients, self.store, self.planner, quotas, Batches(quotas), folding)
        self._serials = itertools.count(1)
        self.on_all_lost: Callable[[], None] = lambda: None

    def submit(self, spec: JobSpec, on_end: Callable[[Job], None] = lambda job: None) -> Job:
        """Accepts a job, or raises and holds nothing. Close the job when its reply has left, or never will."""
        if self.draining:
            raise Unavailable("the server is shutting down", "DRAINING")
        if spec.client.ended:
            raise Unavailable("the client's lease has ended; call again for a new one", "LEASE_EXPIRED")
        if spec.id in spec.client.jobs:
            raise AlreadyExists(f"job {spec.id} is unfinished")
        if not spec.sources:
            raise InvalidArgument("the job has no input")
        if spec.timeout_seconds is not None and math.isnan(spec.timeout_seconds):
            raise InvalidArgument("the timeout is not a number")

        def ended(job: Job) -> None:
            del self.jobs[job]
            _, upload, kernel, download = job.times
            job.client.tenant.waiting_seconds += max(time.monotonic() - job.arrived - upload - kernel - download, 0)
            on_end(job)

        job = Job(self._resources, spec, next(self._serials), ended)
        self.jobs[job] = None
        return job

    def public_id(self, job: Job) -> str:
        """It means no job of another server, or of another run of this one."""
        return f"{self.store.server_run[-_TAG_LENGTH:]}-{job.serial}"

    def find(self, public_id: str) -> Job | None:
        serial = public_id.rpartition("-")[2]
        return next((job for job in self.jobs if str(job.serial) == serial and self.public_id(job) == public_id), None)

    def loads(self) -> defaultdict[str, Load]:
        """By tenant. Any thread may call it."""
        loads, now = defaultdict[str, Load](Load), time.monotonic()
        for job in list(self.jobs):
            load = loads[job.flow.tenant]
            load.jobs, load.oldest_job_seconds = load.jobs + 1, max(load.oldest_job_seconds, now - job.arrived)
        for worker in self.workers:
            for booking in list(worker.policy.memory.running):
                loads[booking.flow.tenant].job_memory += booking.need + booking.kept
            for tenant, nanoseconds in dict(worker.tenant_ns).items():
                loads[tenant].device_seconds += nanoseconds / 1e9
        return loads

    async def drain(self, seconds: float) -> None:
        """Refuses new jobs, and gives those that were accepted that long to end and have their replies sent."""
        self.draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.clients.quiet()

    def end_clients(self, error: Error) -> None:
        """Aborts their jobs and streams, and frees their unnamed tensors."""
        self.draining = self.store.stopping = True
        self.clients.end_all(error)

    async def close(self, error: Error) -> None:
        """Ends every job, waits until the devices have finished with them, and frees every tensor."""
        self.end_clients(error)
        for job in list(self.jobs):
            await job.ended()
        await self._resources.folding.close()
        await self.store.close()
        await self.planner.close()
        for worker in self.workers:
            worker.close()

    def _device_lost(self, worker: Worker) -> None:
        for job in reversed(self.jobs):
            if job.runs_on(worker):
                job.abort(worker.loss())
        if all(worker.lost for worker in self.workers):
            self.on_all_lost()
