"""Handing a job's message to the engine, and recording how it ended. Every call that runs a job goes through here."""

import logging
import re
import time
from collections.abc import Callable, Sequence

from clsched.endpoints.stream import Streams
from clsched.engine.job import Job
from clsched.errors import Error, typed
from clsched.service.calls import Call
from clsched.service.decoding import Mode, Updates, decode_job, flow_of, names_in
from clsched.wire import clsched_pb2 as pb

log = logging.getLogger(__name__)

_OnEnd = Callable[[Job], None]
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


def submit(
    call: Call, message: pb.Job, mode: Mode, on_end: _OnEnd = lambda job: None, updates: Updates | None = None
) -> tuple[Job, Streams | None]:
    """Raises an Error if the job is refused at once."""
    core, client, trace = call.core, call.client, message.traceparent or call.traceparent
    trace = trace if trace and _TRACEPARENT.fullmatch(trace) else ""  # The standard says to ignore a malformed one.

    def record(level: int, label: str, error: Error | None, seconds: float, names: Sequence[str], **ids: str) -> None:
        facts = {"job": label, **ids, "tenant": client.tenant.name, "code": "OK", "seconds": round(seconds, 6)}
        facts |= {"tensors": names} if names else {}
        facts |= {"traceparent": trace} if trace else {}
        if error:
            facts |= {"code": error.code, "reason": error.reason, "error": str(error)}
        log.log(level, "job ended", extra=facts)

    def ended(job: Job) -> None:
        on_end(job)
        if core.metrics:
            core.metrics.job_ended(job.flow.priority, job.error, time.monotonic() - job.arrived, job.times.queued)
        routine = job.routine and not (job.error or trace)
        if log.isEnabledFor(level := logging.DEBUG if routine else logging.INFO):
            record(
                level, job.label, job.error, time.monotonic() - job.arrived, job.names, id=core.engine.public_id(job)
            )

    try:
        spec, streams = decode_job(core, client, message, mode, updates)
        return core.engine.submit(spec, ended), streams
    except Exception as cause:
        error = typed(cause, job=(label := f"{client.id}/{message.id}"))
    if core.metrics:
        core.metrics.job_ended(flow_of(client, message).priority, error, 0, 0)
    record(logging.INFO, label, error, 0, names_in(message))
    raise error
