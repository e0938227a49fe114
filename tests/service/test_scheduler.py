"""Jobs on a real device, whose queues the tests hold up and let go."""

import asyncio
import json
import signal
import sys
import threading
import urllib.request
from mmap import PAGESIZE

import numpy as np
import pyopencl as cl
import pytest

from clsched.device import selftest
from clsched.engine import planner, schedule
from clsched.fairness import Flow
from clsched.limits import MIB
from clsched.queue.policy import Lane
from clsched_client import DeadlineExceeded, Internal, NotFound, ResourceExhausted, Unavailable, concatenate, connect
from tests.support.arrays import assert_same, noise
from tests.support.servers import TWO_DEVICES, eventually, skip_ahead

ARRAY = noise((300, 200))
LARGE = noise((2048, 2048))


async def windowed(start, **settings):
    """A server on which a transpose of LARGE takes 32 windows, two at a time."""
    server = await start(**settings)
    server.worker.device.window_cost = server.worker.policy.lanes[Lane.COMPUTE].budget = MIB // 4
    return server, await server.client()


def launches(server):
    return server.worker.device.program.launches


async def test_an_urgent_read_passes_a_blocked_device(start):
    server, client = await windowed(start)
    large = await client.put(LARGE)
    with server.held():
        bulk = asyncio.ensure_future(large.T.read())
        await eventually(lambda: launches(server))
        assert_same(await large[:, 7].read(priority="high"), LARGE[:, 7])
        assert not bulk.done()
    assert_same(await bulk, LARGE.T)


@pytest.mark.parametrize("blocked", [Lane.UPLOAD, Lane.COMPUTE, Lane.DOWNLOAD])
async def test_uploads_kernels_and_downloads_of_different_jobs_overlap(start, blocked):
    server = await start()
    client = await server.client()
    large = await client.put(LARGE)
    with server.held(blocked):
        jobs = {Lane.UPLOAD: client.put(LARGE), Lane.COMPUTE: large.T.keep(), Lane.DOWNLOAD: large.read()}
        waiting = asyncio.ensure_future(jobs.pop(blocked))
        await eventually(lambda: server.worker.device.queues[blocked]._pending)
        await asyncio.gather(*jobs.values())
        assert not waiting.done()
    await waiting


async def test_an_urgent_graph_is_planned_ahead_of_a_backlog(start):
    server, release = await start(), threading.Event()
    tensor = await (await server.client()).put(ARRAY)
    for threads in (server.engine.planner._ordinary, server.engine.planner._slow) * planner._THREADS:
        threads._ordinary.submit(Flow("normal", "", "another"), release.wait)
    try:
        backlog = asyncio.gather(*(concatenate([tensor[:n], tensor]).read() for n in range(1, 9)))
        await eventually(lambda: server.engine.clients.jobs == 8)
        assert_same(await concatenate([tensor, tensor[5:]]).read(priority="high"), np.vstack([ARRAY, ARRAY[5:]]))
        assert server.engine.clients.jobs == 8
    finally:
        release.set()
    await backlog


@pytest.mark.slow
async def test_a_long_plan_holds_up_only_its_own_client(start, monkeypatch):
    server, release, begun, tiling = await start(memory=MIB), threading.Event(), threading.Event(), schedule.Tiling
    monkeypatch.setattr(
        schedule, "Tiling", lambda *given: (begun.is_set() or begun.set() or release.wait()) and tiling(*given)
    )
    slow = asyncio.ensure_future((await server.client()).tensor(LARGE).max(0).read())
    try:
        await eventually(begun.is_set)
        assert_same(await (await server.client()).tensor(LARGE).min(0).read(), LARGE.min(0))
        assert not slow.done()
    finally:
        release.set()
    assert_same(await slow, LARGE.max(0))


async def test_a_later_job_of_higher_priority_finishes_first(start):
    (server, client), ended = await windowed(start), []
    large = await client.put(LARGE)

    async def transpose(priority):
        await large.T.keep(priority=priority)
        ended.append(priority)

    with server.held():
        jobs = [asyncio.create_task(transpose("low"))]
        await server.offering(1)
        jobs.append(asyncio.create_task(transpose("normal")))
        await server.offering(2)
    await asyncio.gather(*jobs)
    assert ended == ["normal", "low"]


async def test_a_block_that_a_cancelled_job_left_without_pages_gets_them_before_its_next_kernel(start, monkeypatch):
    server, array, populated = await start(device="cpu"), noise((4096, 8192), "u1"), []
    pool, release = server.worker.pool, threading.Event()
    tensor, populate = await (await server.client()).put(array), pool.populate
    server.worker.device.window_cost = MIB

    def populate_slowly(part):
        populated.append(part.offset)
        assert release.wait(60)
        populate(part)

    monkeypatch.setattr(pool, "populate", populate_slowly)
    monkeypatch.setattr(server.worker.device, "compute_units", 1)
    cancelled = asyncio.create_task(tensor.T.keep())
    await eventually(lambda: populated)
    cancelled.cancel()
    await eventually(lambda: [each for each in server.worker.accounts.values() if each.error])
    release.set()
    for offsets in [0, 8 * MIB, 16 * MIB, 24 * MIB], []:
        await eventually(lambda: pool.used == array.nbytes)
        populated.clear()
        await (await tensor.T.keep()).delete()
        assert populated == offsets


async def test_idle_staging_gives_its_pages_back_and_staging_in_use_keeps_its_bytes(start, tmp_path):
    np.save(tmp_path / "a.npy", LARGE)
    server = await start(device="cpu", data_root=tmp_path)
    client, device = await server.client(), server.worker.device

    async def copied():
        for tensor in await client.put(LARGE), await client.open("a.npy"):
            assert_same(await tensor.T.read(), LARGE.T)
            assert_same(await tensor[:9].read(), LARGE[:9])

    def filled():
        staging = [*device.pieces, *(slot for queue in device.queues for slot in queue.slots)]
        return sum(np.count_nonzero(np.frombuffer(each, "u1")[PAGESIZE:-PAGESIZE]) for each in staging)

    async def discarded():
        await server.worker.discard_staging()
        return not filled()

    jobs = asyncio.gather(*(copied() for _ in range(4)))
    while not jobs.done():
        await server.worker.discard_staging()
    await asyncio.gather(jobs, copied())
    await server.queued(0)
    assert filled()
    await eventually(discarded)


async def test_transfers_of_other_jobs_go_on_beside_a_kernel(start):
    server, client = await windowed(start)
    large = await client.put(LARGE)
    with server.held():
        kernel = asyncio.ensure_future(large.T.keep())
        await eventually(lambda: launches(server))
        assert_same(await (await client.put(LARGE[::-1])).read(), LARGE[::-1])
    await kernel


@pytest.mark.parametrize("how", ["cancel", "timeout", "disconnect"])
async def test_an_abandoned_job_stops_early_and_frees_its_memory(start, monkeypatch, how):
    server, client = await windowed(start)
    large = await client.put(LARGE)
    with server.held():
        jobs = asyncio.gather(
            *(large.T.keep(timeout=100 if how == "timeout" else None) for _ in range(10)), return_exceptions=True
        )
        await eventually(lambda: launches(server))
        if how == "cancel":
            jobs.cancel()
        elif how == "timeout":
            skip_ahead(monkeypatch, 101)
        else:
            await client.close()
        await asyncio.wait([jobs])
        await server.queued(1)
        assert server.worker.pool.used >= 2 * LARGE.nbytes, "the device may still write to the first job's memory"
    await server.queued(0)
    assert launches(server) <= 2
    if how == "timeout":
        assert all(isinstance(error, DeadlineExceeded) and isinstance(error, TimeoutError) for error in jobs.result())
    await client.close()
    await server.empty()


@pytest.mark.parametrize("lane", [Lane.UPLOAD, Lane.DOWNLOAD])
async def test_cancelling_a_transfer(start, lane):
    server = await start()
    client, out = await server.client(), np.zeros_like(LARGE)
    with server.held(lane):
        job = asyncio.ensure_future(client.tensor(LARGE).read(out=out))
        await eventually(lambda: server.worker.policy.lanes[lane].steps)
        job.cancel()
        await asyncio.wait([job])
    await server.empty()
    assert not out.any()


async def test_a_job_finishes_on_a_tensor_that_another_client_deletes_or_replaces(start):
    server = await start()
    client, other = await server.client(), await server.client()
    tensors = [await client.put(ARRAY, name=name) for name in "ab"]
    with server.held():
        reads = asyncio.gather(*(tensor.T.read() for tensor in tensors))
        await server.queued(2)
        await (await other.get("a")).delete()
        await other.put(LARGE, name="b", replace=True)
    for result in await reads:
        assert_same(result, ARRAY.T)
    assert server.worker.pool.used == LARGE.nbytes


async def test_jobs_wait_for_memory_that_running_jobs_will_free(start):
    server = await start(memory=20 * MIB)
    clients = [await server.client() for _ in range(3)]
    for result in await asyncio.gather(*(client.tensor(LARGE).T.read() for client in clients * 3)):
        assert_same(result, LARGE.T)
    held = [await clients[0].put(LARGE) for _ in range(2)]
    with (
        server.held(),
        pytest.raises(ResourceExhausted, match=r"needs 8 MiB of memory, and resident tensors .*leave 4 MiB"),
    ):
        await held[0].T.keep()
    assert_same(await held[0].T.read(), LARGE.T)
    del held[1]
    assert_same(await (await held[0].T.keep()).read(), LARGE.T)


async def test_a_permuted_array_that_fits_only_once_is_still_put(start):
    client = await (await start(memory=10 * MIB)).client()
    assert_same(await (await client.put(LARGE.T)).read(), LARGE.T)


@pytest.mark.slow
async def test_a_killed_clients_jobs_and_unnamed_tensors_go_away(start):
    server = await start(lease_seconds=100)

    def silent_for_a_tick():
        """It is true once the lease has run out."""
        if clients := server.engine.clients:
            clients._timer.cancel()
            clients._tick()
        return not clients

    program = f"""
import numpy, clsched_client.sync as sync
client = sync.connect("{server.address}")
named, unnamed = client.put(numpy.ones(5), name="stays"), client.put(numpy.ones(5))
print(flush=True)
input()
[unnamed[:1].tile(140_000 + n).submit() for n in range(100)][0].result()
"""
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", program, stdin=-1, stdout=-1)
    await process.stdout.readline()
    with server.held():
        process.stdin.write(b"\n")
        await server.queued(100)
        process.kill()
        await process.wait()
        await eventually(silent_for_a_tick)
        await eventually(lambda: len(server.worker.accounts) == launches(server))
    await eventually(lambda: len(server.engine.store) == 1)
    assert launches(server) <= 17, "a full compute queue, and one step that overtook it"
    await (await (await server.client()).get("stays")).delete()
    await server.empty()


async def test_a_named_tensor_goes_when_its_ttl_passes(start):
    server = await start()
    client = await server.client()
    tensor = await client.put(ARRAY, name="brief", ttl=0.05)
    await server.empty()
    with pytest.raises(NotFound, match="ttl"):
        await tensor.read()


def break_next_launch(server, monkeypatch, *, and_repeats=False):
    """Has the driver itself refuse one launch."""
    program, broken = server.worker.device.program, []

    def enqueue(queue, launch, *arguments):
        if broken and not (and_repeats and launch is broken[0]):
            return type(program).enqueue(program, queue, launch, *arguments)
        broken.append(launch)
        return cl.enqueue_nd_range_kernel(queue.raw, program.kernels[launch.kernel], (3,), (1 << 30,))

    monkeypatch.setattr(program, "enqueue", enqueue, raising=False)


async def test_a_failed_command_fails_only_its_own_job(start, monkeypatch):
    server = await start()
    tensor = await (await server.client()).put(ARRAY)
    await asyncio.gather(tensor.T.read(), tensor[::-1].read())  # With their plans at hand, the two are one batch.
    break_next_launch(server, monkeypatch, and_repeats=True)
    failed, result = await asyncio.gather(tensor.T.read(), tensor[::-1].read(), return_exceptions=True)
    assert isinstance(failed, Internal)
    assert "INVALID_WORK" in str(failed)
    assert_same(result, ARRAY[::-1])


async def test_a_command_that_fails_on_the_device_is_reported(start, monkeypatch):
    server = await start()
    tensor, event = await (await server.client()).put(ARRAY), cl.UserEvent(server.worker.device.context)
    with monkeypatch.context() as patch:
        patch.setattr(server.worker.device.program, "enqueue", lambda *arguments: event)
        job = asyncio.ensure_future(tensor.T.keep())
        await eventually(lambda: server.worker.policy.lanes[Lane.COMPUTE].steps)
        event.set_status(cl.status_code.OUT_OF_RESOURCES)
        with pytest.raises(Internal, match="OUT_OF_RESOURCES"):
            await job
    assert_same(await tensor.T.read(), ARRAY.T)


async def test_a_lost_device_leaves_service_and_the_other_goes_on(start, monkeypatch):
    from clsched.service import server as module

    async def twice(*arguments, opener=module.open_devices, **options):
        return [(await opener(*arguments, **options))[0] for _ in range(2)]

    monkeypatch.setattr(module, "open_devices", twice)
    server = await start()
    client = await server.client()
    doomed, safe = [await client.put(ARRAY, name=f"on {device}", device=device) for device in range(2)]
    break_next_launch(server, monkeypatch)
    monkeypatch.setattr(selftest, "responds", lambda device: device is not server.worker.device)
    with pytest.raises(Unavailable, match="is lost") as raised:
        await doomed.T.read()
    assert raised.value.reason == "TENSOR_LOST"
    assert [device.lost for device in await client.devices()] == [True, False]
    assert_same(await safe.T.read(), ARRAY.T)
    assert (await client.put(ARRAY, name="on 0")).device == 1
    assert not server.server.failed


@pytest.mark.slow
async def test_with_no_device_left_the_server_exits_with_an_error():
    program = """
import pyopencl
from clsched.device import program, selftest
from clsched.cli import main
def test_then_break(device, test=selftest.run):
    test(device)
    device.program.enqueue = lambda *arguments: pyopencl.Buffer(device.context, 1, 0)
selftest.run, selftest.responds = test_then_break, lambda device: False
main(["serve", "--listen", "127.0.0.1:0"])
"""
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", program, stdout=-1, stderr=-1)
    async with connect((await process.stdout.readline()).split()[-1].decode()) as client:
        with pytest.raises(Unavailable):
            await client.tensor(ARRAY).T.read()
    assert b"every device is lost" in (await process.communicate())[1]
    assert process.returncode == 1


@pytest.mark.slow
async def test_tensors_that_are_put_together_fill_both_devices(spawn):
    array = noise((6 * MIB,), "uint8")
    async with connect(spawn("--memory", "64MiB", env=TWO_DEVICES).address) as client:
        tensors = [await client.put(ARRAY[0]), *await asyncio.gather(*(client.put(array) for _ in range(18)))]
        assert [tensor.device for tensor in tensors[1:]].count(0) == 9


@pytest.mark.slow
async def test_two_devices(spawn):
    async def launched():
        return np.array([device.launches for device in await client.devices()])

    async with connect(spawn(env=TWO_DEVICES).address) as client:
        a, b = await client.put(LARGE), await client.put(LARGE[::-1])
        assert {a.device, b.device} == {0, 1}, "tensors spread"

        before = await launched()
        assert_same(await b[:, 5].read(), LARGE[::-1, 5])
        assert (await launched() - before).tolist() == [b.device == 0, b.device == 1], "a job goes where its input is"
        assert [tensor.device for tensor in await client.keep([a[:9], b[:9]])] == [a.device, b.device]

        assert_same(
            await concatenate([a, b, client.tensor(LARGE[:1])]).read(), np.concatenate([LARGE, LARGE[::-1], LARGE[:1]])
        )
        moved = await a.keep(device=b.device)
        assert moved.device == b.device
        assert_same(await moved.read(), LARGE)

        before = await launched()
        await asyncio.gather(*(client.tensor(LARGE).T.read() for _ in range(8)))
        assert (await launched() - before).min() > 0, "one-shot jobs spread"
        with pytest.raises(NotFound, match="no device of this server matches '2'"):
            await client.put(ARRAY, device=2)


async def test_a_gpu_beside_a_cpu(spawn, client):
    if (await client.devices())[0].kind != "gpu":
        pytest.skip("there is no GPU")
    async with connect(spawn("--device", "gpu,cpu").address) as both:
        kinds = [device.kind for device in await both.devices()]
        fast, slow = await both.put(LARGE), await both.put(LARGE, device="cpu")
        assert (kinds[fast.device], kinds[slow.device]) == ("gpu", "cpu")
        assert_same(await concatenate([fast.T, slow]).read(), np.concatenate([LARGE.T, LARGE]))
        before = (await both.devices())[slow.device].jobs
        await both.tensor(LARGE).T.read()
        assert (await both.devices())[slow.device].jobs == before


async def test_times_metrics_logs_and_the_trace_show_a_job(spawn, tmp_path):
    server, times = spawn("--metrics", "127.0.0.1:0", "--trace", tmp_path / "trace.json"), []
    async with connect(server.address) as client:
        await client.tensor(LARGE).T.read(priority="low", on_times=times.append)
    assert min(vars(times[0]).values()) > 0

    url = f"http://{(await server.logged('serving metrics'))['address']}/metrics"
    metrics = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read().decode()
    assert 'clsched_jobs_total{code="OK",priority="low"} 1.0' in metrics
    assert f"}} {float(LARGE.nbytes):.6e}" in metrics

    job = (await server.logged("job ended"))["job"]
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait() == 0
    spans = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert {(span["name"], span["args"]["job"]) for span in spans} == {
        (name, job) for name in ("upload", "kernel", "download")
    }
