"""The engine on a real device, with no gRPC."""

import asyncio
import threading

import numpy as np
import pytest

from clsched import Flip, Graph, Histogram, Max, Permute, Take, TensorInfo, Tile
from clsched.device import Buffer, open_devices
from clsched.endpoints.inline import InlineSink, InlineSource
from clsched.endpoints.keep import KeepSink
from clsched.endpoints.resident import ResidentSource
from clsched.engine.endpoint import JobSpec, Recipe, Source
from clsched.engine.engine import Engine
from clsched.engine.job import Phase
from clsched.errors import Cancelled, Internal, ResourceExhausted
from clsched.graph.grain import Access, Grain
from clsched.limits import MIB, Limits
from clsched.queue import worker
from clsched.queue.policy import Lane
from clsched.queue.waiter import Waiter
from clsched.store.clients import Clients, Tenant
from clsched.store.tensors import Terms
from clsched.store.transaction import Transaction
from clsched.tasks import together
from tests.support.arrays import noise
from tests.support.servers import eventually, held

ARRAY, LARGE = noise((30, 20)), noise((1024, 1024))


def recipe_of(graph):
    return Recipe(lambda: (graph.nodes, graph.outputs), len(graph.nodes), 0)


class Rig:
    def __init__(self, device):
        self.device, self.engine, self.ended = device, Engine([device], Clients(Limits(), 1000), None, None), []
        self.client = self.join("a")

    def join(self, name, tenant=None):
        return self.engine.clients.enter(tenant or Tenant(name, Limits()), True, name, "")

    def submit(self, op, source, sink, client=None, recipe=None, priority="normal", **options):
        client = client or self.client
        source = (
            InlineSource(TensorInfo(source.shape, source.dtype), source.tobytes())
            if isinstance(source, np.ndarray)
            else source
        )
        recipe = recipe or recipe_of(Graph.of(op, [source.info]))
        return self.engine.submit(
            JobSpec(client, recipe, [source], [sink], Waiter(client.flow(priority)), **options), self.ended.append
        )

    async def keep(self, array, name="kept", **options):
        job = self.submit(Flip(()), array, sink := KeepSink(Terms(name, **options)))
        await job.succeeded()
        job.close()
        return sink.kept[0]

    def assert_nothing_held(self):
        engine, memory = self.engine, self.engine.workers[0].policy.memory
        assert (self.device.pool.used, memory.reserved, memory.resident, memory.deleted) == (0, 0, 0, 0)
        assert (engine.clients.jobs, engine.clients.buffered, len(engine.jobs)) == (0, 0, 0)
        assert (self.client.tenant.memory, self.client.tenant.tensors) == (0, 0)
        assert not any(budget.held_bytes for budget in engine.planner.budgets.values())
        assert len(self.ended) == len(set(self.ended))


class Stalled(Source):
    """An input whose bytes never come."""

    def __init__(self, nbytes):
        self.info, self.filling, self.closes = TensorInfo((nbytes,), "u1"), asyncio.Event(), 0

    def grain(self, worker):
        return Grain(Access.WHOLE)

    async def read(self, device_job, box, buffer, region):
        self.filling.set()
        await asyncio.Event().wait()

    def close(self):
        self.closes += 1


@pytest.fixture
async def rig():
    (device, *_) = await open_devices(memory=16 * MIB)
    rig = Rig(device)
    yield rig
    jobs = [*rig.ended, *rig.engine.jobs]
    await rig.engine.close(Cancelled("the test is over"))
    for job in jobs:
        job.close()
    rig.assert_nothing_held()
    await device.close()


@pytest.mark.parametrize("array", [ARRAY, LARGE])
async def test_a_description_goes_in_and_a_result_comes_out(rig, array):
    job = rig.submit(
        Permute((1, 0)), ResidentSource(kept := await rig.keep(array), kept.info, kept.tenant), sink := InlineSink()
    )
    await job.succeeded()
    assert (job.phase, job.routine, sink.data) == (Phase.ENDED, array is ARRAY, array.T.tobytes())


MOMENTS = {
    "accepted": (Lane.COMPUTE, lambda job, worker: True),
    "working": (Lane.COMPUTE, lambda job, worker: job.phase is Phase.WORKING or worker.accounts),
    "uploading": (Lane.UPLOAD, lambda job, worker: any(lane.steps for lane in worker.policy.lanes)),
    "computing": (Lane.COMPUTE, lambda job, worker: worker.policy.lanes[Lane.COMPUTE].steps),
}


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("as_row", [False, True])
async def test_a_job_that_is_aborted_at_any_moment_ends_once_with_the_first_error(rig, moment, as_row):
    lane, has_come = MOMENTS[moment]
    with held(rig.device, Lane.COMPUTE if as_row else lane):
        job = rig.submit(Permute((1, 0)), *((ARRAY, InlineSink()) if as_row else (LARGE, KeepSink(Terms("never")))))
        await eventually(lambda: has_come(job, rig.engine.workers[0]))
        job.abort(first := Cancelled("first"))
        job.abort(Cancelled("second"))
    await job.ended()
    assert (rig.ended, job.error) == ([job], first)
    job.close()
    await eventually(lambda: not rig.engine.workers[0].accounts)
    rig.assert_nothing_held()


async def test_buffers_outlive_an_aborted_job_until_the_device_has_finished(rig):
    with held(rig.device, Lane.UPLOAD):
        job = rig.submit(Permute((1, 0)), LARGE, InlineSink())
        await eventually(lambda: rig.engine.workers[0].bytes_uploaded)
        job.close()
        await eventually(lambda: job.phase is Phase.ENDING)
        assert rig.device.pool.used == LARGE.nbytes
    await job.ended()
    rig.assert_nothing_held()


@pytest.mark.parametrize(
    ("owner", "name", "fails"),
    [
        (Transaction, "commit", True),
        (InlineSource, "close", False),
        (KeepSink, "write", True),
        (Buffer, "release", True),
    ],
)
async def test_an_unexpected_exception_as_a_job_ends_costs_no_answer_and_no_memory(
    rig, monkeypatch, owner, name, fails
):
    original = getattr(owner, name)

    def broken(*arguments):
        monkeypatch.undo()
        if name in ("close", "release"):
            original(*arguments)
        raise RuntimeError("unforeseen")

    monkeypatch.setattr(owner, name, broken)
    job = rig.submit(Permute((1, 0)), ARRAY, KeepSink(Terms("result")))
    await job.ended()
    assert (rig.ended, isinstance(job.error, Internal), len(rig.engine.store)) == ([job], fails, not fails)
    await rig.keep(ARRAY)


async def test_running_out_of_host_memory_is_named(rig):
    job = rig.submit(None, ARRAY, InlineSink(), recipe=Recipe(lambda: bytes(1 << 60), 1, 0))
    with pytest.raises(ResourceExhausted, match="host memory"):
        await job.succeeded()


async def test_an_urgent_read_that_fits_passes_a_stalled_upload_on_a_full_device(rig):
    tensors = [await rig.keep(noise((MIB // 4,), "u1"), f"t{n}") for n in range(61)]
    stalled = Stalled(MIB // 4)
    rig.submit(Flip(()), stalled, KeepSink(Terms("stalled")), priority="low")
    await stalled.filling.wait()
    for priority in ("high", "normal"):
        await rig.submit(
            Flip((0,)), ResidentSource(tensors[0], tensors[0].info, tensors[0].tenant), InlineSink(), priority=priority
        ).succeeded()


async def test_replacements_that_fit_one_at_a_time_all_succeed_beside_small_reads(rig):
    array = noise((3 * MIB,), "u1")
    info = TensorInfo(array.shape, array.dtype)

    def replace():
        sources, sinks = (
            [InlineSource(info, array.tobytes()) for _ in "ab"],
            [KeepSink(Terms(n, replace=True)) for n in "ab"],
        )
        spec = JobSpec(
            rig.client, recipe_of(Graph((info, info), (), (0, 1))), sources, sinks, Waiter(rig.client.flow())
        )
        return rig.engine.submit(spec, rig.ended.append)

    jobs, reads = [replace() for _ in range(6)], []
    while jobs[-1].phase is not Phase.ENDED:
        reads.append(rig.submit(Flip((0,)), ARRAY[0], InlineSink()))
        if len(reads) > 100:
            await reads.pop(0).ended()
    assert [job.error for job in jobs] == [None] * 6


@pytest.mark.parametrize("holder_ends", [True, False])
async def test_a_job_waits_a_while_for_deleted_memory_that_another_still_uses(rig, monkeypatch, holder_ends):
    monkeypatch.setattr(worker, "_STUCK_SECONDS", 1000 if holder_ends else 0)
    holder = ResidentSource(tensor := await rig.keep(noise((6 * MIB,), "u1")), tensor.info, tensor.tenant)
    holder.open()
    rig.engine.store.remove(tensor)
    job = rig.submit(Tile((12 * MIB,)), ARRAY[0, :1].view("u1")[:1], KeepSink(Terms("large")))
    if holder_ends:
        await eventually(lambda: rig.engine.workers[0].policy.memory.stuck)
        holder.close()
        await job.succeeded()
    else:
        with pytest.raises(ResourceExhausted, match="deleted tensors leave 10 MiB"):
            await job.succeeded()
        holder.close()


async def test_a_tenants_running_jobs_stay_within_its_quota_and_leave_the_rest_to_others(rig):
    tenant, sources = Tenant("bounded", Limits(tenant_memory=5 * MIB)), [Stalled(2 * MIB) for _ in range(6)]
    jobs = [rig.submit(Max(), source, InlineSink(), rig.join(str(n), tenant)) for n, source in enumerate(sources)]

    def running():
        return [n for n, source in enumerate(sources) if source.filling.is_set()]

    await eventually(lambda: len(running()) == 2 and len(rig.engine._resources.quotas._granted) == 6)
    await rig.keep(noise((5 * MIB,), "u1"))
    await rig.submit(Flip((0,)), ARRAY, InlineSink(), jobs[0].client, priority="high").succeeded()
    first, _ = running()
    for number in (waiting := min({*range(6)} - {*running()})), first:
        jobs[number].close()
    await eventually(lambda: len(running()) == 3)
    assert [source.closes for source in sources] == [n in (waiting, first) for n in range(6)]


def gather(rig, source, count, seed, built, **options):
    indices = np.random.default_rng(seed).integers(0, 200, count)

    def build():
        built[count, seed] = threading.current_thread()
        return Graph.of(Take(indices), [source.info]).nodes

    recipe, sink = Recipe(lambda: (build(), (1,)), 1, count, (count, seed)), InlineSink()
    return (
        rig.submit(None, ResidentSource(source, source.info, source.tenant), sink, recipe=recipe, **options),
        sink,
        indices,
    )


async def test_queued_jobs_are_planned_only_as_host_memory_allows_and_hold_up_no_other_client(rig):
    source, built, other = await rig.keep(np.arange(200, dtype="u1")), {}, rig.join("b", rig.client.tenant)
    with held(rig.device):
        jobs = [gather(rig, source, 100_000, seed, built) for seed in range(5)]
        await eventually(lambda: rig.engine.workers[0].queued == 1)
        jobs += [gather(rig, source, count, 0, built, client=other) for count in (3, 5000, 90_000)]
        await eventually(lambda: rig.engine.workers[0].queued == 4)
        assert len(built) == 4
        jobs.pop(1)[0].close()
    for job, sink, indices in jobs:
        await job.succeeded()
        assert sink.data == indices.astype("u1").tobytes()
    assert len(built) == 7
    assert {count for (count, _), thread in built.items() if thread is threading.current_thread()} == {3, 5000}


async def test_jobs_that_share_a_cached_plan_do_not_starve_a_larger_one(rig):
    source, other = await rig.keep(np.arange(200, dtype="u1")), rig.join("b", rig.client.tenant)
    await gather(rig, source, 200_000, 0, {})[0].succeeded()
    jobs = [gather(rig, source, 200_000, 0, {})[0] for _ in range(2)]
    large, *_ = gather(rig, source, 600_000, 0, {}, client=other)
    while large.phase is not Phase.ENDED:
        jobs.append(gather(rig, source, 200_000, 0, {})[0])
        await jobs[0].succeeded()
        jobs.pop(0).close()
    assert not large.error


async def test_plans_that_are_far_larger_than_their_requests_are_counted_too(rig):
    source = await rig.keep(noise((100,), "u4"))
    with held(rig.device):
        jobs = [
            rig.submit(
                Histogram(1 << 18, (0, 2**32 - n)),
                ResidentSource(source, source.info, source.tenant),
                KeepSink(Terms(f"h{n}")),
            )
            for n in range(4)
        ]
        await eventually(lambda: any(budget._waiting for budget in rig.engine.planner.budgets.values()))
        assert len(rig.engine.workers[0].accounts) < len(jobs)
    for job in jobs:
        await job.succeeded()


async def test_together_passes_on_a_cancellation_that_comes_while_it_cleans_up():
    cleaning, finish = asyncio.Event(), asyncio.Event()

    async def slow_to_stop():
        try:
            await asyncio.Event().wait()
        finally:
            cleaning.set()
            await finish.wait()

    async def failing():
        raise ValueError

    task = asyncio.create_task(together([slow_to_stop(), failing()]))
    await cleaning.wait()
    task.cancel()
    assert not (await asyncio.wait([task], timeout=0))[0]
    finish.set()
    await asyncio.wait([task])
    assert task.cancelled()
