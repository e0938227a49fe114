"""The commands that show what a server is doing, and stop a job."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, NamedTuple, TypeVar

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from typer import Argument, Option

from clsched.cli.options import Json, Remote, with_remote
from clsched.cli.terminal import show, show_json, table
from clsched.errors import DeadlineExceeded, Error, NotFound
from clsched.limits import format_size
from clsched_client import DeviceStatus, JobStatus, TenantStatus, sync

T = TypeVar("T")

_HEADINGS = ("device", "kind", "name", "memory", "queued")
_RATES = ("jobs/s", "launches/s", "busy", "up/s", "down/s", "cached", "hits/s", "misses/s", "evictions/s")
_TOP_ROWS = 10
_CLIENT_LENGTH = 12  # That much of an id tells clients apart. One without an id has its address.


class _Sample(NamedTuple):
    time: float
    devices: list[DeviceStatus]
    tenants: list[TenantStatus]
    jobs: list[JobStatus]

    def device_seconds(self) -> dict[tuple[str, str], float]:
        statuses: list[TenantStatus | JobStatus] = [*self.tenants, *self.jobs]
        return {_key(status): status.device_seconds for status in statuses}


@with_remote(embedded=True)
def devices(remote: Remote, json: Json = False) -> None:
    """List a server's devices, or without --server those that one would use here."""
    with remote.connect() as client:
        found = client.devices()
    if json:
        show_json(found)
    else:
        show(table((*_HEADINGS, "launches"), [(*_row(remote, d), d.launches) for d in found]))


@with_remote(embedded=False)
def jobs(remote: Remote, json: Json = False) -> None:
    """List the tenant's unfinished jobs, or with an admin's token every tenant's."""
    with remote.connect() as client:
        found = client.jobs()
    if json:
        show_json(found)
    else:
        show(_job_table(found))


@with_remote(embedded=False)
def cancel(remote: Remote, ids: Annotated[list[str], Argument(metavar="ID...", help="From `clsched jobs`.")]) -> None:
    """Stop jobs. One that is not found is an error, and the others are still stopped."""
    errors: list[Error] = []
    with remote.connect() as client:
        for job_id in dict.fromkeys(ids):
            try:
                client.cancel(job_id)
            except (NotFound, DeadlineExceeded) as error:
                errors.append(error)
    if errors:
        raise type(errors[0])("; ".join(map(str, errors)), errors[0].reason)


@with_remote(embedded=False)
def top(
    remote: Remote,
    interval: Annotated[float, Option(min=0.05, max=3600, help="Seconds between updates.")] = 1.0,
    once: Annotated[bool, Option("--once", help="Print one update, as when the output is not a terminal.")] = False,
    json: Json = False,
) -> None:
    """Watch a server's devices, and its busiest tenants and jobs."""
    with remote.connect() as client:
        updates = _updates(client, interval)
        if json:
            show_json(next(updates)[1]._asdict())
        elif once or not Console().is_terminal:
            show(_view(remote, *next(updates)))
        else:
            with Live(auto_refresh=False) as live:
                for before, after in updates:
                    live.update(_view(remote, before, after), refresh=True)


def _updates(client: sync.Client, interval: float) -> Iterator[tuple[_Sample, _Sample]]:
    """Each sample with the one before it, and with its tenants and jobs in order of how busy they were in between."""

    def sample() -> _Sample:
        return _Sample(time.time(), client.devices(), client.tenants(), client.jobs())

    after = sample()
    while True:
        time.sleep(interval)
        before, after = after, sample()
        busy = _busy(before, after)
        after.tenants.sort(key=lambda tenant: (busy[_key(tenant)], tenant.job_memory + tenant.memory), reverse=True)
        after.jobs.sort(key=lambda job: (busy[_key(job)], job.memory, job.seconds), reverse=True)
        yield before, after


def _key(status: TenantStatus | JobStatus) -> tuple[str, str]:
    return ("", status.id) if isinstance(status, JobStatus) else (status.server, status.name)


def _busy(before: _Sample, after: _Sample) -> dict[tuple[str, str], float]:
    """The share of the time between them that each tenant's and each job's commands took."""
    old, new = before.device_seconds(), after.device_seconds()
    return {key: max(seconds - old.get(key, 0), 0) / (after.time - before.time) for key, seconds in new.items()}


def _view(remote: Remote, before: _Sample, after: _Sample) -> Group:
    old, seconds, busy = (
        {(d.server, d.number): d for d in before.devices},
        after.time - before.time,
        _busy(before, after),
    )
    rows = [(*_row(remote, d), *_rates(old.get((d.server, d.number), d), d, seconds)) for d in after.devices]
    tenants = [
        (
            _at(remote, tenant.server, tenant.name or "-"),
            tenant.weight,
            f"{busy[_key(tenant)]:.0%}",
            tenant.jobs,
            format_size(tenant.job_memory),
            tenant.tensors,
            *map(format_size, (tenant.memory, tenant.disk_bytes)),
        )
        for tenant in _foremost(after.tenants, lambda tenant: tenant.job_memory + tenant.memory)
    ]
    headings = "tenant", "weight", "busy", "jobs", "reserved", "tensors", "memory", "disk"
    shown = _foremost(after.jobs, lambda job: job.memory)
    rest = {"tenants": len(after.tenants) - len(tenants), "jobs": len(after.jobs) - len(shown)}
    more = [f"and {count} more {what}" for what, count in rest.items() if count]
    return Group(table((*_HEADINGS, *_RATES), rows), "", table(headings, tenants), "", _job_table(shown), *more)


def _foremost(by_use: Sequence[T], memory: Callable[[T], int]) -> list[T]:
    """The one that fills a card may be idle, and so the last in order."""
    largest = sorted(filter(memory, by_use), key=memory, reverse=True)[: _TOP_ROWS // 2]
    return [each for place, each in enumerate(by_use) if place < _TOP_ROWS or each in largest]


def _job_table(found: Sequence[JobStatus]) -> Table:
    rows = [
        (
            job.id,
            job.tenant or "-",
            job.client if ":" in job.client else job.client[-_CLIENT_LENGTH:],
            job.priority,
            _state(job),
            f"{job.seconds:.1f} s",
            f"{job.device_seconds:.1f} s",
            f"{job.progress:.0%}",
            format_size(job.memory),
            ", ".join(job.tensors),
        )
        for job in found
    ]
    result = table(("id", "tenant", "client", "priority", "state", "age", "busy", "done", "memory", "tensors"), rows)
    result.columns[0].no_wrap = True  # It has to be copied.
    return result


def _state(job: JobStatus) -> str:
    if not job.waiting_for:
        return job.state
    return f"{'ending, ' * (job.state == 'ending')}waiting for {job.waiting_for}"


def _at(remote: Remote, server: str, name: object) -> object:
    return name if remote.address in (..., [server]) else f"{server}/{name}"


def _row(remote: Remote, device: DeviceStatus) -> tuple[object, ...]:
    memory = f"{format_size(device.memory_used)} / {format_size(device.memory_total)}"
    return (
        _at(remote, device.server, device.number),
        "lost" if device.lost else device.kind,
        device.name,
        memory,
        device.queued,
    )


def _rates(old: DeviceStatus, new: DeviceStatus, seconds: float) -> list[str]:
    def rate(count: str) -> float:
        return float(max(0, getattr(new, count) - getattr(old, count))) / seconds

    work = f"{rate('jobs'):.0f}", f"{rate('launches'):.0f}", f"{rate('kernel_seconds'):.0%}"
    sizes = map(format_size, (rate("bytes_uploaded"), rate("bytes_downloaded"), new.memory_cached))
    return [*work, *sizes, *(f"{rate(count):.0f}" for count in ("cache_hits", "cache_misses", "cache_evictions"))]
