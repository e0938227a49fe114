"""Seeing jobs and tenants, and stopping jobs."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import threading
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from clsched.limits import MIB, Limits
from clsched.service import operator_calls
from clsched.wire import clsched_pb2 as pb
from clsched_client import Cancelled, DeadlineExceeded, InvalidArgument, NotFound, Unauthenticated, connect, sync
from tests.support.arrays import assert_same, noise
from tests.support.messages import bearer, refusal, upload_job
from tests.support.servers import command, eventually, skip_ahead

ARRAY, LARGE = noise((300, 200)), noise((2048, 2048))
ALERTS = Path(__file__).parents[2] / "docker/alerts.yaml"
NAME = "[bold]a\x1b[2J\n\u202eb"


@pytest.fixture
def tokens(tmp_path):
    (tmp_path / "tokens").write_text("ann ann weight=3\nbob bob\nops ops admin=true\n")
    return tmp_path / "tokens"


async def listed(client, **facts):
    """Waits for a job of which all that is true."""

    async def find():
        return next((job for job in await client.jobs() if facts.items() <= vars(job).items()), None)

    return await eventually(find)


def slow_download(server, name, **options):
    """Nothing reads it."""
    job = pb.Job(inputs=[{"resident": {"name": name}}], nodes=[{"tile": {"reps": [32, 1]}}])
    return server.stub.Download(pb.DownloadRequest(job=job), **options)


async def test_a_tenant_sees_and_stops_only_its_own_jobs_and_an_admin_all(start, tokens):
    server = await start(token_file=tokens)
    ann, bob, ops = [await server.client(token=token) for token in ("ann", "bob", "ops")]
    scan = await ann.put(LARGE, name="scan")
    with server.held():
        keeping = asyncio.ensure_future(scan.T.keep("turned", priority="low"))
        job = await listed(ann, state="running")
        assert (job.tenant, job.priority, job.tensors, job.waiting_for) == ("ann", "low", ["scan", "turned"], "")
        assert (job.memory, job.progress, job.server) == (LARGE.nbytes, 0, server.address)
        assert (await bob.jobs(), [each.id for each in await ops.jobs()]) == ([], [job.id])
        assert [(t.name, t.weight, t.jobs, t.job_memory) for t in await ann.tenants()] == [("ann", 3, 1, job.memory)]
        assert [tenant.name for tenant in await ops.tenants()] == ["ann", "bob", "ops"]

        errors = []
        for job_id in job.id, f"{job.id}9":
            with pytest.raises(NotFound) as raised:
                await bob.cancel(job_id)
            errors.append((raised.value.reason, str(raised.value).replace(job_id, "")))
        assert errors[0] == errors[1]
        with pytest.raises(NotFound):
            await ops.get("scan")

        cancelling = asyncio.ensure_future(ops.cancel(job.id))
        await listed(ann, state="ending")
    await cancelling
    with pytest.raises(Cancelled) as raised:
        await keeping
    assert raised.value.reason == "CANCELLED_BY_REQUEST"
    assert (await ops.jobs(), server.worker.pool.used) == ([], LARGE.nbytes)


async def test_cancelling_a_job_that_has_finished_or_is_committing_changes_nothing(start, tmp_path, monkeypatch):
    server, release = await start(state_dir=tmp_path), threading.Event()
    client, commit = await server.client(), server.engine.store.state._commit
    monkeypatch.setattr(server.engine.store.state, "_commit", lambda *given: release.wait() and commit(*given))
    putting = asyncio.ensure_future(client.put(ARRAY, name="kept"))
    try:
        job = await listed(client, state="ending", waiting_for="the disk")
        with pytest.raises(NotFound):
            await client.cancel(job.id)
    finally:
        release.set()
    await putting
    with pytest.raises(NotFound):
        await client.cancel(job.id)
    assert_same(await (await client.get("kept")).read(), ARRAY)
    with pytest.raises(InvalidArgument, match="a job's id"):
        await client.cancel(job)


@pytest.mark.parametrize("direct", [None, "off"])
@pytest.mark.parametrize("kind", ["small", "merged", "download", "upload"])
async def test_a_cancelled_job_is_not_tried_again(start, kind, direct):
    server = await start(direct=direct)
    client = await server.client()
    large = await client.put(LARGE)
    calls = {
        "small": lambda: [large[:, 5].read()],
        "merged": lambda: [large[:9, n].read() for n in range(20)],
        "download": lambda: [large.T.read()],
        "upload": lambda: [client.tensor(LARGE).T.keep()],
    }
    with server.held():
        outcomes = asyncio.gather(*calls[kind](), return_exceptions=True)
        await eventually(
            lambda: sum(job.status().state == "running" for job in server.engine.jobs) > (kind == "merged")
        )
        cancelling = asyncio.gather(*(client.cancel(job.id) for job in await client.jobs()))
        await eventually(lambda: all(job.error for job in server.engine.jobs))
    await cancelling
    assert {getattr(outcome, "reason", None) for outcome in await outcomes} == {"CANCELLED_BY_REQUEST"}


async def test_a_job_that_a_disk_holds_shows_its_memory_and_cancel_says_so(start, tmp_path, monkeypatch):
    server, release, entered = await start(state_dir=tmp_path), threading.Event(), threading.Event()
    client, fsync = await server.client(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: entered.set() or (release.wait() and fsync(file)))
    monkeypatch.setattr(operator_calls, "_CANCEL_SECONDS", 0.01)
    putting = asyncio.ensure_future(client.put(LARGE, name="kept"))
    try:
        await eventually(entered.is_set)
        job = await listed(client, waiting_for="the disk")
        assert job.memory == (await client.tenants())[0].job_memory >= LARGE.nbytes
        with pytest.raises(DeadlineExceeded, match="is cancelled, but still waits for"):
            await client.cancel(job.id)
    finally:
        release.set()
    with pytest.raises(Cancelled):
        await putting


@pytest.mark.parametrize("bound", ["memory", "tenant_memory"])
async def test_a_job_says_that_it_waits_for_memory_or_its_turn(start, bound):
    server = await start(**{bound: 20 * MIB})
    client, other = await server.client(), await server.client()
    with server.held():
        jobs = [asyncio.ensure_future(client.tensor(LARGE[:300]).T.keep()) for _ in range(5)]
        await listed(client, waiting_for="its turn", memory=0)
        jobs.append(asyncio.ensure_future(other.put(noise((1600, 4096)))))
        assert (await listed(client, waiting_for="memory")).state == "waiting"
        for job in jobs:
            job.cancel()


async def test_a_job_says_that_it_waits_for_its_client(start):
    server = await start(memory=64 * MIB)
    client = await server.client()
    await client.put(LARGE, name="scan")
    upload, download = server.stub.Upload(), slow_download(server, "scan")
    await upload.write(upload_job(LARGE, "never"))
    assert (await listed(client, waiting_for="its sender")).tensors == ["never"]
    assert (await listed(client, waiting_for="its reader")).tensors == ["scan"]

    for _ in range(40):
        await download.read()
    job = await listed(client, waiting_for="its reader")
    assert 0 < job.progress < 1
    assert job.device_seconds > 0
    await client.cancel(job.id)
    assert [each.waiting_for for each in await client.jobs()] == ["its sender"]

    async def rest():
        while await download.read():
            pass

    assert (await refusal(rest())).reason == "CANCELLED_BY_REQUEST"


@pytest.mark.parametrize("cause", ["a build", "the disk", "planning"])
async def test_a_job_says_which_thread_it_waits_for(start, tmp_path, monkeypatch, cause):
    np.save(tmp_path / "a.npy", ARRAY)
    server, release = await start(data_root=tmp_path), threading.Event()
    client = await server.client()
    owner, name = {
        "a build": (server.worker.device.program, "build"),
        "the disk": (server.core.files, "open"),
        "planning": (server.engine.planner.plans, "plan"),
    }[cause]

    call = getattr(owner, name)

    def held(*given, **options):
        assert options.get("at_once") or release.wait()
        return call(*given, **options)

    async def work():
        return await ((await client.open("a.npy")) + 1).T.reshape(-1).read()

    monkeypatch.setattr(owner, name, held)
    result = asyncio.ensure_future(work())
    try:
        await listed(client, state="waiting", waiting_for=cause)
    finally:
        release.set()
    assert_same(await result, (ARRAY + 1).T.ravel())


async def test_job_seconds_ends_a_job_that_runs_and_not_one_that_waits_behind_it(start, monkeypatch):
    server = await start(memory=10 * MIB, job_seconds=100.5)
    client, stalled = await server.client(), {name: server.stub.Upload() for name in ("first", "second")}
    for count, (name, call) in enumerate(stalled.items(), 1):
        await call.write(upload_job(noise((10, MIB), "u1"), name))
        await server.queued(count)
    putting = asyncio.ensure_future(client.put(ARRAY))
    await server.queued(3)
    await listed(client, tensors=["second"], waiting_for="memory")
    for name, call in stalled.items():
        await listed(client, tensors=[name], waiting_for="its sender")
        skip_ahead(monkeypatch, 101)
        error = await refusal(call)
        assert (type(error), error.reason) == (DeadlineExceeded, "LIMIT_JOB_SECONDS")
        assert "job_seconds=100.5" in str(error)
    assert_same(await (await putting).read(), ARRAY)


@pytest.mark.parametrize("value", ["0", "-1", "nan", "1GiB", ""])
def test_job_seconds_is_a_positive_number(value):
    with pytest.raises(InvalidArgument, match="positive number of seconds"):
        Limits().with_setting(f"job_seconds={value}")


@pytest.mark.parametrize("option", ["weight=0", "weight=1.5", "weight=-1", "weight=10001", "admin=yes", "wieght=2"])
async def test_a_bad_option_is_refused_with_its_line_and_the_old_file_stays(start, tokens, caplog, option):
    server = await start(token_file=tokens)
    tokens.write_text(f"ann ann weight=5\nbob bob {option}\n")
    server.server.reloader.reload()
    assert "line 2" in (await eventually(lambda: [r for r in caplog.records if r.levelname == "ERROR"]))[0].error
    assert [tenant.weight for tenant in await (await server.client(token="ops")).tenants()] == [3, 1, 1]


async def test_a_new_weight_or_admin_right_ends_nothing(start, tokens):
    server = await start(token_file=tokens)
    ann, ops = await server.client(token="ann"), await server.client(token="ops")
    unnamed = await ann.put(ARRAY)
    tokens.write_text("ann ann weight=7 admin=true job_seconds=60\nbob bob\nops ops\n")
    server.server.reloader.reload()
    await eventually(lambda: server.core.tokens.tenants["ann"].weight == 7)
    assert (len(await ann.tenants()), len(await ops.tenants())) == (3, 1)
    assert (await server.stub.GetServerInfo(pb.GetServerInfoRequest(), metadata=bearer("ann"))).limits[
        "job_seconds"
    ] == 60
    assert_same(await unnamed.read(), ARRAY)


@pytest.mark.parametrize("call", ["Pipeline", "Upload"])
async def test_a_job_whose_token_is_revoked_is_logged_as_that(start, tokens, caplog, call):
    server = await start(token_file=tokens)
    ops, first = await server.client(token="ops"), upload_job(LARGE, "never")
    first.job.id, stream = 1, getattr(server.stub, call)(metadata=bearer("bob"))
    await stream.write(first if call == "Upload" else pb.PipelineRequest(jobs=[first.job]))
    job = await listed(ops, waiting_for="its sender")
    caplog.set_level("INFO", "clsched")
    tokens.write_text("ops ops admin=true\n")
    server.server.reloader.reload()
    (line,) = await eventually(lambda: [record for record in caplog.records if record.msg == "job ended"])
    assert (line.id, line.code, line.reason) == (job.id, Unauthenticated.code, "TOKEN_REVOKED")


@pytest.mark.slow
async def test_an_operator_finds_the_job_that_fills_the_card_and_stops_it(start, tokens):
    server = await start(token_file=tokens, memory=32 * MIB)
    ann, hog = await server.client(token="ann"), server.stub.Upload(metadata=bearer("bob"))

    async def run(*arguments):
        return await asyncio.to_thread(command, *arguments, "--server", server.address, "--token", "ops")

    await hog.write(upload_job(noise((30, MIB), "u1"), NAME))
    await listed(await server.client(token="bob"), waiting_for="its sender")
    waiting = asyncio.gather(*(ann.put(LARGE[:500]) for _ in range(14)))
    await server.queued(15)
    for name in "top", "jobs":
        text = (await run(name)).stdout
        (line,) = [line for line in text.splitlines() if "its sender" in line]
        assert re.search(r"bob .* 30 MiB +\[bold]a\\x1b\[2J\\n\\u202eb", line)
        assert "waiting for memory" in text
    (shown,) = [job for job in json.loads((await run("jobs", "--json")).stdout) if job["memory"]]
    assert (shown["id"], shown["tensors"]) == (line.split()[0], [NAME])
    top = json.loads((await run("top", "--json", "--interval", 0.05)).stdout)
    assert (top["tenants"][0]["name"], top["jobs"][0]["id"], len(top["devices"])) == ("bob", shown["id"], 1)

    outcome = await run("cancel", "unknown", shown["id"])
    assert (outcome.returncode, outcome.stderr) == (1, "clsched: there is no unfinished job 'unknown'\n")
    assert (await refusal(hog)).reason == "CANCELLED_BY_REQUEST"
    assert len(await waiting) == 14


def test_the_listings_give_json(clsched, blocking):
    blocking.put(ARRAY, name=NAME, axes=["y", "x"])
    assert not clsched("ls", "--json")
    assert clsched.printed.isascii()
    (tensor,) = json.loads(clsched.printed)
    assert (tensor["name"], tensor["shape"], tensor["dtype"]) == (NAME, [300, 200], ARRAY.dtype.name)
    assert [axis["name"] for axis in tensor["axes"]] == ["y", "x"]
    assert not clsched("devices", "--json")
    assert json.loads(clsched.printed)[0]["name"] == blocking.devices()[0].name
    assert not clsched("jobs", "--json")
    assert json.loads(clsched.printed) == blocking.jobs() == []


async def test_a_job_is_found_and_stopped_among_several_servers(start):
    servers = [await start(), await start()]
    uploads = [server.stub.Upload() for server in servers]
    for upload in uploads:
        await upload.write(upload_job(LARGE, "never"))
    with await asyncio.to_thread(sync.connect, [server.address for server in servers]) as client:
        await eventually(lambda: all(server.engine.jobs for server in servers))
        first, second = await asyncio.to_thread(client.jobs)
        await asyncio.to_thread(client.cancel, second.id)
        assert [job.id for job in await asyncio.to_thread(client.jobs)] == [first.id]
        await asyncio.to_thread(client.close)


async def test_the_metrics_count_each_tenant_and_have_all_that_the_alerts_use(spawn, tokens, tmp_path):
    server = spawn("--metrics", "127.0.0.1:0", "--token-file", tokens, "--state-dir", tmp_path / "state")
    async with connect(server.address, token="ann") as ann:
        kept = await (await ann.put(LARGE, name=NAME)).T.keep(priority="high")
        url = f"http://{(await server.logged('serving metrics'))['address']}/metrics"
        text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read().decode()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    used, idle = ({s.name[15:]: s.value for s in samples if s.labels.get("tenant") == t} for t in ("ann", "bob"))
    assert (used["memory_bytes"], used["disk_bytes"], used["weight"]) == (kept.nbytes, LARGE.nbytes, 3)
    assert min(used["device_seconds_total"], used["waiting_seconds_total"]) > 0
    assert {name for name, value in idle.items() if value} == {"weight"}
    assert set(re.findall(r"clsched_\w+", ALERTS.read_text())) <= {sample.name for sample in samples}


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_accepts_the_alerts():
    subprocess.run(["promtool", "check", "rules", ALERTS], check=True)
