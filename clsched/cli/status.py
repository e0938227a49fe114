"""The commands that show devices."""

import time
from collections.abc import Iterator
from typing import Annotated

from rich.console import Console
from rich.live import Live
from rich.table import Table
from typer import Option

from clsched.cli.options import Remote, with_remote
from clsched.cli.terminal import show, table
from clsched.limits import format_size
from clsched_client import DeviceStatus, sync

_HEADINGS = ("device", "kind", "name", "memory", "queued")
_RATES = ("jobs/s", "launches/s", "busy", "up/s", "down/s", "cached", "hits/s", "misses/s", "evictions/s")


@with_remote(embedded=True)
def devices(remote: Remote) -> None:
    """List a server's devices, or without --server those that one would use here."""
    with remote.connect() as client:
        show(table((*_HEADINGS, "launches"), [(*_row(remote, d), d.launches) for d in client.devices()]))


@with_remote(embedded=False)
def top(
    remote: Remote,
    interval: Annotated[float, Option(min=0.05, help="Seconds between updates.")] = 1.0,
    once: Annotated[bool, Option("--once", help="Print one update, as when the output is not a terminal.")] = False,
) -> None:
    """Watch a server's devices."""
    with remote.connect() as client:
        updates = _updates(remote, client, interval)
        if once or not Console().is_terminal:
            show(next(updates))
            return
        with Live(auto_refresh=False) as live:
            for update in updates:
                live.update(update, refresh=True)


def _updates(remote: Remote, client: sync.Client, interval: float) -> Iterator[Table]:
    after, now = client.devices(), time.monotonic()
    while True:
        before, then = {(d.server, d.number): d for d in after}, now
        time.sleep(interval)
        after, now = client.devices(), time.monotonic()
        rows = [(*_row(remote, d), *_rates(before.get((d.server, d.number), d), d, now - then)) for d in after]
        yield table((*_HEADINGS, *_RATES), rows)


def _row(remote: Remote, device: DeviceStatus) -> tuple[object, ...]:
    label = device.number if remote.address in (..., [device.server]) else f"{device.server}/{device.number}"
    memory = f"{format_size(device.memory_used)} / {format_size(device.memory_total)}"
    return label, "lost" if device.lost else device.kind, device.name, memory, device.queued


def _rates(old: DeviceStatus, new: DeviceStatus, seconds: float) -> list[str]:
    def rate(count: str) -> float:
        return float(max(0, getattr(new, count) - getattr(old, count))) / seconds

    work = f"{rate('jobs'):.0f}", f"{rate('launches'):.0f}", f"{rate('kernel_seconds'):.0%}"
    sizes = map(format_size, (rate("bytes_uploaded"), rate("bytes_downloaded"), new.memory_cached))
    return [*work, *sizes, *(f"{rate(count):.0f}" for count in ("cache_hits", "cache_misses", "cache_evictions"))]
