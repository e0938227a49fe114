"""The options that calls take, and the plain values that they give."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from clsched.errors import InvalidArgument, brief
from clsched.fairness import Priority
from clsched.labels import Axis
from clsched.wire import clsched_pb2 as pb

PRIORITIES = {"high": pb.PRIORITY_HIGH, "normal": pb.PRIORITY_NORMAL, "low": pb.PRIORITY_LOW}


@dataclass(frozen=True, kw_only=True)
class JobTimes:
    """Seconds from a job's arrival to its first command, and that its commands took on the device."""

    queued: float
    upload: float
    kernel: float
    download: float


@dataclass(frozen=True, kw_only=True)
class DeviceStatus:
    name: str
    kind: str
    """"gpu", "cpu" or "accelerator"."""
    memory_total: int
    memory_used: int
    """By tensors and jobs, not by the pool's idle blocks."""
    queued: int
    """Jobs that are waiting or running."""
    launches: int
    """Kernel launches since the server started. The next four are running counts too."""
    jobs: int
    bytes_uploaded: int
    bytes_downloaded: int
    kernel_seconds: float
    lost: bool
    server: str
    number: int
    """What `device=` takes to mean this device of its server."""
    memory_cached: int = 0
    """The part of `memory_used` that also lies in files, and gives way when a job needs it."""
    cache_hits: int = 0
    """Such blocks that jobs found on the device. Those that they had to read, and that gave way, are counted too."""
    cache_misses: int = 0
    cache_evictions: int = 0


@dataclass(frozen=True, kw_only=True)
class JobStatus:
    id: str
    """What `cancel` takes."""
    tenant: str
    client: str
    priority: Priority
    state: Literal["waiting", "running", "ending"]
    seconds: float
    """Since it arrived."""
    progress: float
    """From 0 to 1."""
    memory: int
    """What it has reserved on devices."""
    tensors: list[str]
    """The names of the first that it reads, keeps or changes."""
    waiting_for: str
    """In words. It is empty while the job runs."""
    device_seconds: float
    """The time that its commands have taken."""
    server: str


@dataclass(frozen=True, kw_only=True)
class TenantStatus:
    name: str
    weight: int
    tensors: int
    """Its resident tensors. `memory` and `disk_bytes` are theirs too, as its limits count them."""
    memory: int
    disk_bytes: int
    jobs: int
    """Those that are unfinished. The next two are theirs too."""
    job_memory: int
    oldest_job_seconds: float
    device_seconds: float
    """The time that its commands have taken since the server started."""
    waiting_seconds: float
    """The rest of the time that its ended jobs took."""
    server: str


class RunOptions(TypedDict, total=False):
    priority: Priority
    timeout: float | None
    """Seconds."""
    progress: Callable[[int, int], object] | None
    """Called with the work done so far, and in all."""
    on_times: Callable[[JobTimes], object] | None
    """Called when the job has succeeded."""
    traceparent: str | None
    """A W3C trace context, for the job's line in the server's log."""


class SaveOptions(RunOptions, total=False):
    replace: bool
    device: int | str | None
    axes: Sequence[Axis | str | None] | None
    attrs: Mapping[str, Any] | None


class KeepOptions(SaveOptions, total=False):
    ttl: float | None


@dataclass(slots=True)
class Options:
    priority: Priority = "normal"
    timeout: float | None = None
    progress: Callable[[int, int], object] | None = None
    on_times: Callable[[JobTimes], object] | None = None
    replace: bool = False
    ttl: float | None = None
    device: int | str | None = None
    traceparent: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.priority, str) or self.priority not in PRIORITIES:
            raise InvalidArgument(f"the priority must be 'high', 'normal' or 'low', not {brief(self.priority)}")
        for callback in (self.progress, self.on_times):
            if callback is not None and not callable(callback):
                raise InvalidArgument(f"progress and on_times must be functions, not {brief(callback)}")
        if self.traceparent is not None:
            text("a traceparent", self.traceparent)
        self.timeout, self.ttl = _seconds("timeout", self.timeout), _seconds("ttl", self.ttl)


class UnknownKeyword(InvalidArgument, TypeError):
    """Python raises a TypeError for this too."""


def options_of(given: Mapping[str, Any], kind: Any = RunOptions) -> Options:
    """`kind` lists the keywords that the call takes."""
    try:
        return Options(**given)
    except TypeError:
        if not (unknown := [key for key in given if key not in Options.__annotations__]):
            raise
    known = ", ".join(kind.__annotations__)
    raise UnknownKeyword(f"unexpected keyword argument {brief(unknown[0])}; this call's options are {known}")


class CallbackFailed(Exception):
    """Carries what a user's callback raised to the user's call, past code that could take it for its own error."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def call_back(callback: Callable[..., Any], *arguments: object) -> Any:
    try:
        return callback(*arguments)
    except BaseException as error:
        raise CallbackFailed(error) from None


def _seconds(what: str, value: float | None) -> float | None:
    try:
        if value is None or not math.isnan(value):
            return None if value is None else float(value)
    except TypeError:
        pass
    raise InvalidArgument(f"the {what} must be a number of seconds, not {brief(value)}")


def text(what: str, value: object, *, may_be_empty: bool = False) -> str:
    """A name, a path or a key that protobuf can carry."""
    if may_be_empty and isinstance(value, str) and not value:
        return value
    if not isinstance(value, str) or not value or any("\ud800" <= character <= "\udfff" for character in value):
        raise InvalidArgument(f"{what} must be a text of one character or more, not {brief(value)}")
    return value
