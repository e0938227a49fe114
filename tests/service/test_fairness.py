"""What jobs wait for besides a device's queues: the event loop, threads and locks."""

import asyncio
import queue
import threading

import numpy as np
import pytest

from clsched.fairness import Flow
from clsched.limits import MIB
from clsched.queue import admission
from clsched.queue.policy import Lane
from clsched.queue.threads import DISK_THREADS, URGENT_DISK_THREADS, FairExecutor
from clsched.service import turns
from clsched.store.opened import Opened
from clsched.wire.pacer import Pacer
from tests.support.arrays import assert_same, noise
from tests.support.servers import eventually

ARRAY, LARGE = noise((300, 200)), noise((2048, 2048))
LIGHT, HEAVY = Flow("normal", "light", "a", 1), Flow("normal", "heavy", "a", 3)


@pytest.fixture
async def shared(start, tmp_path):
    """A server with two tenants, each of which has a file."""
    (tmp_path / "tokens").write_text("light light\nheavy heavy weight=3\n")
    for tenant in "light", "heavy":
        (tmp_path / tenant).mkdir()
        np.save(tmp_path / tenant / "a.npy", ARRAY)
    server = await start(
        token_file=tmp_path / "tokens", data_root=tmp_path, state_dir=tmp_path / "state", writable=True
    )
    return server, await server.client(token="light"), await server.client(token="heavy")


async def test_tenants_share_a_device_by_their_weights(shared, monkeypatch):
    (server, light, heavy), ended = shared, []
    # All jobs are at the device before it starts, or a busy host would set the pace.
    monkeypatch.setattr(admission, "_SLOW_JOBS_PER_FLOW", 64)
    server.worker.device.window_cost = server.worker.policy.lanes[Lane.COMPUTE].budget = MIB // 4
    tensors = {"light": await light.put(LARGE[:512]), "heavy": await heavy.put(LARGE[:512])}

    async def transpose(tenant):
        await tensors[tenant].T.keep()
        ended.append(tenant)

    with server.held():
        jobs = asyncio.gather(*map(transpose, ["light"] * 28 + ["heavy"] * 24))  # A GPU plans 31 for one client.
        await server.offering(52)
    await jobs
    assert 6 <= ended[:32].count("light") <= 10


async def test_a_backlog_goes_on_by_itself_after_a_rest(shared, monkeypatch):
    (server, light, heavy), rests = shared, []
    worker, rested = server.worker, server.worker.policy.rested
    monkeypatch.setattr(worker.policy, "rested", lambda: rests.append(rested()))
    worker.longest_rest, worker.bytes_per_second = 0.05, 1
    worker.device.window_cost, worker.policy.lanes[Lane.COMPUTE].budget = MIB // 4, MIB
    large, small = await heavy.put(LARGE), await light.put(ARRAY[:16])
    with server.held():
        backlog = asyncio.ensure_future(large.T.keep())
        await server.offering(1)
        short = asyncio.ensure_future(small.T.keep())
        await server.offering(2)
    results = await asyncio.gather(backlog, short)
    assert rests
    for result, array in zip(results, (LARGE, ARRAY[:16]), strict=True):
        assert_same(await result.read(), array.T)


async def test_one_tenants_files_that_hang_hold_up_no_other_tenant(shared, monkeypatch):
    (server, light, heavy), release, reading = shared, threading.Event(), []
    opened = [await light.open("a.npy") for _ in range(32)]
    open_file, read = server.core.files.open, Opened.read

    def open_slowly(tenant, *given, **options):
        assert tenant != "light" or release.wait()
        return open_file(tenant, *given, **options)

    def read_slowly(self, *given):
        assert self.record.tenant != "light" or reading.append(self) or release.wait()
        read(self, *given)

    monkeypatch.setattr(server.core.files, "open", open_slowly)
    monkeypatch.setattr(Opened, "read", read_slowly)
    clients = [await server.client(token="light") for _ in range(8)]
    named = [await tensor.keep(str(n)) for n, tensor in enumerate(opened)]
    calls = [call("a.npy") for client in clients for call in (client.open, client.load, client.inspect) * 2]
    calls += [(await clients[n % 8].attach(tensor)).read() for n, tensor in enumerate(named)]
    hanging = asyncio.gather(*calls)
    try:
        await eventually(lambda: len(reading) == DISK_THREADS and len(server.engine.jobs) == 64)
        await (await heavy.open("a.npy")).T.save("b.npy")
        assert_same(await (await heavy.load("b.npy", name="stored")).read(), ARRAY.T)
        await (await light.zeros((0, 200), ARRAY.dtype, name="movie", priority="high")).append(ARRAY, priority="high")
    finally:
        release.set()
    await hanging


async def test_one_tenants_urgent_reads_that_hang_hold_up_no_other_tenants_urgent_read(shared, monkeypatch):
    (server, light, heavy), release, reading, read = shared, threading.Event(), [], Opened.read

    def read_slowly(self, *given):
        assert self.record.tenant != "light" or reading.append(self) or release.wait()
        read(self, *given)

    monkeypatch.setattr(Opened, "read", read_slowly)
    opened = [await light.open("a.npy") for _ in range(12)]
    hanging = asyncio.gather(*(tensor.read(priority="high") for tensor in opened))
    try:
        await eventually(lambda: len(reading) == URGENT_DISK_THREADS and len(server.engine.jobs) == len(opened))
        assert_same(await (await heavy.open("a.npy")).read(priority="high"), ARRAY)
    finally:
        release.set()
    await hanging


async def test_an_urgent_commit_passes_those_that_wait(shared):
    (server, light, heavy), store = shared, shared[0].engine.store
    ended = []

    async def put(client, name, priority):
        await client.put(ARRAY, name=name, priority=priority)
        ended.append(name)

    async with store.committing.lent(LIGHT):
        jobs = [asyncio.create_task(put(light, str(n), "normal")) for n in range(4)]
        await eventually(lambda: len(store.committing._waiting or ()) == 4)
        jobs.append(asyncio.create_task(put(heavy, "urgent", "high")))
        await eventually(lambda: len(store.committing._waiting) == 5)
    await asyncio.gather(*jobs)
    assert ended.index("urgent") <= 1
    assert not server.engine.jobs


def test_threads_take_work_by_priority_and_weight():
    executor, release, order = FairExecutor(1, "test"), threading.Event(), []
    executor.submit(LIGHT, release.wait)
    for flow in [LIGHT] * 50 + [HEAVY] * 30 + [urgent := LIGHT._replace(priority="high")]:
        executor.submit(flow, lambda flow=flow: order.append(flow))
    release.set()
    executor.shutdown()
    assert order.index(urgent) <= 1
    assert 9 <= order[:41].count(LIGHT) <= 11


async def test_floods_of_small_jobs_share_the_loop_by_weight_however_many_calls_each_has():
    job_turns, started = turns.JobTurns(), []

    async def flood(flow):
        while len(started) < 4000:
            started.extend([flow.tenant] * await job_turns.take(flow, 256))

    await asyncio.gather(flood(HEAVY), *(flood(LIGHT._replace(client=str(n))) for n in range(5)))
    assert started.count("heavy") / started.count("light") == pytest.approx(3, rel=0.15)


@pytest.mark.parametrize("heavy_size", [8, 1])
async def test_so_do_calls_that_take_some_turns_to_read_each_small_message(heavy_size):
    job_turns, started = turns.JobTurns(), []

    async def flood(flow, size):
        while len(started) < 4000:
            started.extend([flow.tenant] * await job_turns.take(flow, size))
            for _ in range(4):
                await asyncio.sleep(0)

    await asyncio.gather(flood(HEAVY, heavy_size), flood(LIGHT, 8))
    assert started.count("heavy") / started.count("light") == pytest.approx(3, rel=0.15)


def test_fewer_threads_begin_work_while_fewer_are_allowed():
    executor, release, begun = FairExecutor(4, "test"), threading.Event(), queue.SimpleQueue()
    executor.allow(1)
    calls = [executor.submit(HEAVY, lambda: (begun.put(release.is_set()), release.wait())) for _ in range(4)]
    assert not begun.get()
    executor.allow(2)
    assert not begun.get()
    release.set()
    executor.shutdown()
    assert [begun.get(), begun.get(), all(call.done() for call in calls)] == [True, True, True]


async def test_other_jobs_start_when_an_urgent_one_is_answered_or_takes_long(monkeypatch):
    job_turns, urgent = turns.JobTurns(), LIGHT._replace(priority="high")
    await job_turns.take(urgent, 1)
    assert await job_turns.take(HEAVY, 1) == 1

    monkeypatch.setattr(turns, "_URGENT_SECONDS", 1000)
    await job_turns.take(urgent, 1)
    waiting = asyncio.ensure_future(job_turns.take(HEAVY, 1))
    await eventually(lambda: job_turns._ordinary._waiting)
    assert await job_turns.take(urgent, 1) == 1
    assert not waiting.done()
    job_turns.answered(urgent)
    assert await waiting == 1


async def test_chunks_and_threads_pause_for_an_urgent_job_too(monkeypatch):
    pacer, executor, urgent = Pacer(), FairExecutor(1, "test"), LIGHT._replace(priority="high")
    job_turns, order = turns.JobTurns(*pacer.ordinary, turns.Throttle(executor)), []
    await job_turns.take(urgent, 1)
    await asyncio.gather(pacer.turn(HEAVY), asyncio.wrap_future(executor.submit(HEAVY, int)))  # The pause runs out.

    async def chunk():
        await pacer.turn(HEAVY)
        order.append("chunk")

    monkeypatch.setattr(turns, "_URGENT_SECONDS", 1000)
    job_turns.answered(urgent)
    await job_turns.take(urgent, 1)
    others = asyncio.gather(chunk(), asyncio.wrap_future(executor.submit(HEAVY, lambda: order.append("call"))))
    await eventually(lambda: pacer.ordinary[0]._waiting)
    await pacer.turn(urgent)
    order.append("urgent")
    job_turns.answered(urgent)
    await others
    executor.shutdown()
    assert order[0] == "urgent"


def test_all_the_threads_that_waited_start_once_they_are_allowed():
    executor, all_running = FairExecutor(3, "test"), threading.Barrier(3, timeout=60)
    executor.allow(0)
    calls = [executor.submit(HEAVY, all_running.wait) for _ in range(6)]
    assert not any(call.running() for call in calls)
    executor.allow(3)
    assert sorted(call.result() for call in calls) == [0, 0, 1, 1, 2, 2]
    executor.shutdown()


async def test_transfers_that_give_way_still_share_by_weight():
    pacer, order = Pacer(), []

    async def transfer(flow):
        while len(order) < 200:
            pacer.expect("high")
            await pacer.turn(flow)
            order.append(flow)

    await asyncio.gather(*map(transfer, [LIGHT] * 20 + [HEAVY] * 4))
    assert order[:200].count(HEAVY) > 130
