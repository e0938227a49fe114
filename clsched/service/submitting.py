"""Handing a job's message to the engine, and recording how it ended. Every call that runs a job goes through here."""

import logging
import time
from collections.abc import Callable

from clsched.engine.job import Job
from clsched.engine.streams import Streams
from clsched.errors import Error, typed
from clsched.service.core import Core
from clsched.service.decoding import PRIORITIES, Mode, decode_job
from clsched.store.clients import Client
from clsched.wire import clsched_pb2 as pb

log = logging.getLogger(__name__)


def submit(
    core: Core,
    client: Client,
    message: pb.Job,
    mode: Mode,
    on_end: Callable[[Job], None] = lambda job: None,
    on_started: Callable[[], None] = lambda: None,
) -> tuple[Job, Streams | None]:
    """Raises an Error if the job is refused at once."""

    def ended(job: Job) -> None:
        on_end(job)
        if core.metrics:
            core.metrics.job_ended(job.priority, job.error, time.monotonic() - job.arrived, job.times.queued)
        routine = job.quick and not job.error and not job.kept
        if log.isEnabledFor(level := logging.DEBUG if routine else logging.INFO):
            _log(level, job.label, client, job.error, time.monotonic() - job.arrived)

    try:
        spec, streams = decode_job(core, client, message, mode, on_started)
        return core.engine.submit(spec, ended), streams
    except Exception as cause:
        error = typed(cause, job=(label := f"{client.id}/{message.id}"))
    if core.metrics:
        core.metrics.job_ended(PRIORITIES.get(message.priority, "normal"), error, 0, 0)
    _log(logging.INFO, label, client, error, 0)
    raise error


def _log(level: int, label: str, client: Client, error: Error | None, seconds: float) -> None:
    facts = {"job": label, "tenant": client.tenant.name, "code": "OK", "seconds": round(seconds, 6)}
    if error:
        facts |= {"code": error.code, "reason": error.reason, "error": str(error)}
    log.log(level, "job ended", extra=facts)
