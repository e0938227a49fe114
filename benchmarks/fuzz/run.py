"""The course of a fuzz. It runs in rounds, and after each the server must hold only what it began with."""

import asyncio
import contextlib
import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import grpc

from benchmarks.fuzz import calls, changes, direct, web
from benchmarks.fuzz.fixtures import TENSORS, put_tensors, write_files
from benchmarks.fuzz.session import HOST, Session
from benchmarks.harness import Served, listening, server
from benchmarks.soak.growth import Usage
from benchmarks.soak.processes import HANG_SECONDS
from clsched_client import Client, Error, connect

_FLAGS = "--memory 64MiB --shared-memory --limit stall_seconds=2 --limit tenant_disk_bytes=256MiB"
_WORKERS, _ROUND_CASES = 6, 5000
_EMPTYING_SECONDS = 60

_WEIGHTS = {"Run": 50, "Validate": 5, "Upload": 8, "Download": 5, "Pipeline": 5, "Snapshot": 3, "NameTensors": 3}
_CASES = {
    **{name: (_WEIGHTS.get(name, 1), partial(calls.call, name)) for name in calls.METHODS},
    **{kind: (3, partial(changes.change, kind)) for kind in ("write", "append")},
    "direct ticket": (2, direct.ticket),
    "direct frames": (8, direct.frames),
    **{f"web {route}": (3 if "{name}" in path else 1, partial(web.get, route)) for route, path in web.ROUTES.items()},
}


async def fuzz(folder: Path, count: int, seed: int) -> dict[str, Counter]:
    """Gives how the cases of each kind ended."""
    outcomes: dict[str, Counter] = defaultdict(Counter)
    with _processes(folder) as (served, pages), grpc.insecure_channel(served.address) as channel:
        session = partial(Session, channel, int(served.address.rpartition(":")[2]), pages.address, outcomes)

        async def work(client_id: str, numbers: Iterator[int]) -> None:
            for number in numbers:
                # Each case has a generator of its own, so it is the same in whatever order the cases run.
                await _case(session(client_id, random.Random(f"{seed} {number}")), number)
            await session(client_id, random.Random()).call("EndLease", [b""])

        async with connect(served.address) as client:
            await put_tensors(client)
            for first in range(0, count, _ROUND_CASES):
                numbers = iter(range(first, last := min(first + _ROUND_CASES, count)))
                async with asyncio.TaskGroup() as group:
                    for worker in range(_WORKERS):
                        group.create_task(work(f"fuzz{worker}", numbers))
                await asyncio.wait_for(_empty(client), HANG_SECONDS)
                print(f"{last:,} cases; server {Usage.of(served.process)}; web {Usage.of(pages.process)}", flush=True)
    return outcomes


async def _case(session: Session, number: int) -> None:
    (kind,) = session.rng.choices(list(_CASES), [weight for weight, _ in _CASES.values()])
    if session.rng.random() < 0.3 and not kind.startswith("direct"):
        session.client_id = None
    try:
        async with asyncio.timeout(HANG_SECONDS):
            outcome = await _CASES[kind][1](session)
    except Exception as error:
        if not isinstance(error, Error):
            error.add_note(f"in case {number}, of the kind {kind!r}, which sent {str(session.sent)[:3000]}")
            raise
        outcome = error.code
    session.outcomes[kind][outcome] += 1


async def _empty(client: Client) -> None:
    """The fixtures are stored, so the device holds them only as a cache."""
    for name, array in TENSORS.items():
        assert (await (await client.get(name)).read()).tobytes() == array.tobytes(), f"{name} has changed"
    deadline = time.monotonic() + _EMPTYING_SECONDS
    while True:
        await client.delete([tensor for tensor in await client.tensors() if tensor.name not in TENSORS])
        busy = [each for each in await client.devices() if each.queued or each.memory_used > each.memory_cached]
        if not busy:
            return
        assert time.monotonic() < deadline, f"the server did not become empty: {busy}"
        await asyncio.sleep(0.1)


@contextlib.contextmanager
def _processes(folder: Path) -> Iterator[tuple[Served, Served]]:
    """The server and the web process. Anything that they log is a failure, since they log only warnings and errors."""
    write_files(data_root := folder / "data")
    flags = *_FLAGS.split(), "--data-root", str(data_root), "--state-dir", str(folder / "state")
    with (
        (folder / "log").open("a") as log,
        server(*flags, stderr=log) as served,
        listening("clsched", "web", "--server", served.address, "--listen", f"{HOST}:0", stderr=log) as pages,
    ):
        try:
            yield served, pages
        finally:
            for each in (served, pages):  # One that hangs would not heed SIGTERM.
                each.process.kill()
            print(logged := (folder / "log").read_text(), end="")
    assert not logged, "the server or the web process logged something"
