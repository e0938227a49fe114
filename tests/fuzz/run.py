"""The course of a fuzz. It runs in rounds, and after each the server must hold only what it began with."""

import asyncio
import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import grpc

from clsched_client import Client, Error, connect
from tests.fuzz import calls, changes, direct, http, operating, shared, strangers, web
from tests.fuzz.fixtures import TENSORS, put_tensors
from tests.fuzz.processes import processes
from tests.fuzz.session import HOST, TOKEN, Ports, Session
from tests.soak.growth import Usage
from tests.soak.processes import HANG_SECONDS

_WORKERS, _ROUND_CASES = 6, 5000
_EMPTYING_SECONDS = 60
_HELD = "clsched_tenant_shared_bytes", "clsched_buffered_bytes"

_WEIGHTS = {"Run": 50, "Validate": 5, "Upload": 8, "Download": 5, "Pipeline": 5, "Snapshot": 3, "NameTensors": 3}
_WEIGHTS |= {"DeriveTensors": 3}
_CASES = {
    **{name: (_WEIGHTS.get(name, 1), partial(calls.call, name)) for name in calls.METHODS},
    **{kind: (3, partial(changes.change, kind)) for kind in ("write", "append")},
    "derived": (8, operating.derived),
    "saved": (5, operating.saved),
    "cancelled": (1, operating.cancelled),
    "direct ticket": (2, direct.ticket),
    "direct frames": (8, direct.frames),
    "shared handover": (4, shared.handover),
    "job with shared": (6, shared.job),
    "token": (3, strangers.token),
    "health": (2, strangers.health),
    "reflection": (3, strangers.reflection),
    "metrics": (4, strangers.metrics),
    "noise": (3, strangers.noise),
    **{f"web {route}": (3 if "{name}" in path else 1, partial(web.get, route)) for route, path in web.ROUTES.items()},
}


async def fuzz(folder: Path, count: int, seed: int) -> dict[str, Counter]:
    """Gives how the cases of each kind ended."""
    outcomes: dict[str, Counter] = defaultdict(Counter)
    with (
        processes(folder) as (served, pages, ports, web_secret),
        grpc.insecure_channel(served.address) as channel,
        grpc.insecure_channel(f"{HOST}:{ports.health}") as health_channel,
    ):
        session = partial(Session, channel, health_channel, ports, web_secret, outcomes)

        async def work(client_id: str, numbers: Iterator[int]) -> None:
            for number in numbers:
                # Each case has a generator of its own, so it is the same in whatever order the cases run.
                await _case(session(client_id, random.Random(f"{seed} {number}")), number)
            await session(client_id, random.Random()).call("EndLease", [b""])

        async with connect(served.address, token=TOKEN) as client:
            await put_tensors(client)
            for first in range(0, count, _ROUND_CASES):
                numbers = iter(range(first, last := min(first + _ROUND_CASES, count)))
                async with asyncio.TaskGroup() as group:
                    for worker in range(_WORKERS):
                        group.create_task(work(f"fuzz{worker}", numbers))
                await asyncio.wait_for(_empty(client, ports), HANG_SECONDS)
                print(f"{last:,} cases; server {Usage.of(served.process)}; web {Usage.of(pages.process)}", flush=True)
    return outcomes


async def _case(session: Session, number: int) -> None:
    (kind,) = session.rng.choices(list(_CASES), [weight for weight, _ in _CASES.values()])
    if session.rng.random() < 0.3 and not kind.startswith(("direct", "shared")):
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


async def _empty(client: Client, ports: Ports) -> None:
    """The fixtures are stored, so the device holds them only as a cache."""
    for name, array in TENSORS.items():
        assert (await (await client.get(name)).read()).tobytes() == array.tobytes(), f"{name} has changed"
    deadline = time.monotonic() + _EMPTYING_SECONDS
    while True:
        await client.delete([tensor for tensor in await client.tensors() if tensor.name not in TENSORS])
        busy = [each for each in await client.devices() if each.queued or each.memory_used > each.memory_cached]
        page = await http.exchange(ports.metrics, b"GET /metrics HTTP/1.0\r\n\r\n")
        busy += [name for name in _HELD if strangers.sample(page.body, name)]
        if not busy:
            return
        assert time.monotonic() < deadline, f"the server did not become empty: {busy}"
        await asyncio.sleep(0.1)
