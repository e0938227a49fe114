"""The state that all of a server's calls share."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from clsched.device import Device
from clsched.errors import Error, Internal
from clsched.queue.trace import Trace
from clsched.queue.worker import Worker
from clsched.service.metrics import Metrics
from clsched.service.plans import Plans
from clsched.service.settings import Settings
from clsched.service.vigil import Vigil
from clsched.store.clients import Client, Clients
from clsched.store.files import DataRoot
from clsched.store.shared import SharedMemory
from clsched.store.tensors import Store
from clsched.wire.turnstile import Turnstile

log = logging.getLogger(__name__)


class Core:
    """Owned by the event loop's thread."""

    def __init__(self, settings: Settings, devices: Sequence[Device], on_lost: Callable[[], None]) -> None:
        self.limits = settings.limits
        self.trace = Trace() if settings.trace else None
        self.workers = [Worker(number, device, self.trace, on_lost) for number, device in enumerate(devices)]
        self.store = Store()
        self.clients = Clients(self.limits, settings.lease_seconds, _log_expiry)
        self.files = DataRoot(settings.data_root)
        self.shared: SharedMemory | None = None
        self.metrics: Metrics | None = None
        self.plans = Plans(self.limits)
        self.planners = {kind: ThreadPoolExecutor(1, f"clsched-plan-{kind}") for kind in ("urgent", "small", "large")}
        """So that a small graph never waits for large ones, nor an urgent one for a backlog."""
        self.turnstile = Turnstile()
        self.vigil = Vigil(enabled=all(device.kind != "cpu" for device in devices))  # whose kernels need the cores
        self.draining = self.stopped = False
        self.quiet = asyncio.Event()
        """Set, while draining, whenever there is no job and no unsent reply."""

    def discharge(self, client: Client, jobs: int, nbytes: int) -> None:
        self.clients.charge(client, -jobs, -nbytes)
        if self.draining and not self.clients.jobs and (self.stopped or not self.clients.buffered):
            self.quiet.set()


def typed(error: BaseException, **context: str) -> Error:
    """The error to report. What was not foreseen goes to the log, and the caller learns no more than that."""
    if isinstance(error, Error):
        return error.with_traceback(None)
    log.error("unexpected error", exc_info=error, extra=context)
    return Internal("the server failed unexpectedly; its log has the details")


def _log_expiry(client: Client) -> None:
    log.info("lease ran out", extra={"tenant": client.tenant.name, "client": client.id})
