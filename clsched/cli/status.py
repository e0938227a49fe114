"""The commands that show devices."""

import time
from typing import Annotated

from rich.console import Console
from rich.live import Live
from rich.table import Table
from typer import Option

from clsched.cli.remote import Remote, with_remote
from clsched.cli.terminal import show, table
from clsched.limits import format_size
from clsched_client import DeviceStatus

_HEADINGS = ("device", "kind", "name", "memory", "queued")
_COUNTS = (
    "jobs",
    "launches",
    "kernel_seconds",
    "bytes_uploaded",
    "bytes_downloaded",
    "cache_hits",
    "cache_misses",
    "cache_evictions",
)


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
        before, then = client.devices(), time.monotonic()

        def update() -> Table:
            nonlocal before, then
            time.sleep(interval)
            after, now = client.devices(), time.monotonic()
            rates = _rates(remote, before, after, now - then)
            before, then = after, now
            return rates

        if once or not Console().is_terminal:
            show(update())
            return
        with Live(auto_refresh=False) as live:
            while True:
                live.update(update(), refresh=True)


def _row(remote: Remote, device: DeviceStatus) -> tuple[object, ...]:
    label = (
        device.number
        if remote.address is ... or remote.address == [device.server]
        else f"{device.server}/{device.number}"
    )
    memory = f"{format_size(device.memory_used)} / {format_size(device.memory_total)}"
    return label, "lost" if device.lost else device.kind, device.name, memory, device.queued


def _rates(remote: Remote, before: list[DeviceStatus], after: list[DeviceStatus], seconds: float) -> Table:
    earlier, rows = {(device.server, device.number): device for device in before}, []
    for device in after:
        old = earlier.get((device.server, device.number), device)
        jobs, launches, busy, up, down, *cache = (
            max(0, getattr(device, count) - getattr(old, count)) / seconds for count in _COUNTS
        )
        rows.append(
            (
                *(*_row(remote, device), f"{jobs:.0f}", f"{launches:.0f}", f"{busy:.0%}", format_size(up)),
                *(format_size(down), format_size(device.memory_cached), *(f"{rate:.0f}" for rate in cache)),
            )
        )
    rates = ("jobs/s", "launches/s", "busy", "up/s", "down/s", "cached", "hits/s", "misses/s", "evictions/s")
    return table((*_HEADINGS, *rates), rows)
