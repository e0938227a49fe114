"""Handing a job's message to the engine, and recording how it ended. Every call that runs a job goes through here."""

import logging
import re
import time
from collections.abc import Callable

from clsched.endpoints.stream import Streams
from clsched.engine.job import Job
from clsched.errors import Error, typed
from clsched.service.calls import Call
from clsched.service.decoding import PRIORITIES, Mode, Updates, decode_job
from clsched.wire import clsched_pb2 as pb

log = logging.getLogger(__name__)

_OnEnd = Callable[[Job], None]
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_LOGGED_NAMES, _LOGGED_NAME_LENGTH = 8, 256


def submit(
    call: Call, message: pb.Job, mode: Mode, on_end: _OnEnd = lambda job: None, updates: Updates | None = None
) -> tuple[Job, Streams | None]:
    """Raises an Error if the job is refused at once."""
    core, client, trace = call.core, call.client, message.traceparent or call.traceparent
    trace = trace if trace and _TRACEPARENT.fullmatch(trace) else ""  # The standard says to ignore a malformed one.
    names = _names(message) if log.isEnabledFor(logging.INFO) else []

    def record(level: int, label: str, error: Error | None, seconds: float) -> None:
        facts = {"job": label, "tenant": client.tenant.name, "code": "OK", "seconds": round(seconds, 6)}
        facts |= {"tensors": list(dict.fromkeys(names))} if names else {}
        facts |= {"traceparent": trace} if trace else {}
        if error:
            facts |= {"code": error.code, "reason": error.reason, "error": str(error)}
        log.log(level, "job ended", extra=facts)

    def ended(job: Job) -> None:
        on_end(job)
        if core.metrics:
            core.metrics.job_ended(job.priority, job.error, time.monotonic() - job.arrived, job.times.queued)
        routine = job.routine and not (job.error or trace)
        if log.isEnabledFor(level := logging.DEBUG if routine else logging.INFO):
            record(level, job.label, job.error, time.monotonic() - job.arrived)

    try:
        spec, streams = decode_job(core, client, message, mode, updates)
        return core.engine.submit(spec, ended), streams
    except Exception as cause:
        error = typed(cause, job=(label := f"{client.id}/{message.id}"))
    if core.metrics:
        core.metrics.job_ended(PRIORITIES.get(message.priority, "normal"), error, 0, 0)
    record(logging.INFO, label, error, 0)
    raise error


def _names(message: pb.Job) -> list[str]:
    """Those of the first tensors that the job reads, and of the first that it keeps or changes."""
    names = [given.resident.name for given in message.inputs[:_LOGGED_NAMES]]
    for output in message.outputs[:_LOGGED_NAMES]:
        if output.WhichOneof("sink"):
            names.append(output.keep.name or output.write.ref.name or output.append.name)
    return [name[:_LOGGED_NAME_LENGTH] for name in names if name]
