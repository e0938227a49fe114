"""Plans that serve new parameters, and small jobs that run together."""

import asyncio

import numpy as np
import pytest

from clsched.device import Device
from clsched.engine import batches
from clsched.wire import clsched_pb2 as pb
from tests.support.arrays import assert_same, noise
from tests.support.messages import inline
from tests.support.servers import as_client, eventually

VOLUME = noise((40, 64, 64))
WINDOWS = np.lib.stride_tricks.sliding_window_view(VOLUME, (4, 4, 4))


def plane(t, rng):
    return t[:, (y := rng.integers(64))], VOLUME[:, y]


def transposed(t, rng):
    return t[(box := np.s_[(z := rng.integers(30)) : z + 8, 8:16, 8:24])].T, VOLUME[box].T


def reduced(t, rng):
    return t[(z := rng.integers(30)) : z + 8].max(0), VOLUME[z : z + 8].max(0)


def rescaled(t, rng):
    scale, offset = rng.random(2, np.float32)
    return t[(z := rng.integers(40))].rescale(scale, offset), VOLUME[z] * scale + offset


def taken(t, rng):
    return t.take(rows := rng.integers(-64, 64, 9), 1), VOLUME[:, rows]


def patches(t, rng):
    return t.patches(origins := rng.integers(0, 36, (200, 3)), (4, 4, 4)), WINDOWS[tuple(origins.T)]


KINDS = [plane, transposed, reduced, rescaled, taken, patches]


@pytest.fixture
async def server(start):
    return await start()


@pytest.mark.parametrize("kind", KINDS)
async def test_new_offsets_indices_origins_and_scales_reuse_a_plan(server, monkeypatch, kind):
    tensor, rng, made, make = (
        await (await server.client()).put(VOLUME),
        np.random.default_rng(0),
        [],
        Device.configure_values,
    )
    monkeypatch.setattr(Device, "configure_values", lambda *given: made.append(1) or make(*given))
    for _ in range(20):
        expression, expected = kind(tensor, rng)
        assert_same(await expression.read(), expected)
    assert len(made) == 1


async def test_jobs_of_several_kinds_run_as_few_batches(server, monkeypatch):
    tensor, rng = await (await server.client()).put(VOLUME), np.random.default_rng(0)
    await asyncio.gather(*(kind(tensor, rng)[0].read() for kind in KINDS[:5]))
    steps, enqueue = [], batches.Batch._enqueue
    monkeypatch.setattr(
        batches.Batch, "_enqueue", lambda batch, *rest: steps.append(len(batch._rows)) or enqueue(batch, *rest)
    )
    expressions, expected = zip(*(kind(tensor, rng) for kind in KINDS[:5] * 12), strict=True)
    results = await asyncio.gather(*(each.read(on_times=lambda times: None) for each in expressions))
    for result, wanted in zip(results, expected, strict=True):
        assert_same(result, wanted)
    assert (sum(steps), len(steps) <= 6) == (60, True)


async def test_each_job_of_a_batch_has_its_own_outcome(server):
    def job(number, index, **options):
        return pb.Job(id=number, inputs=[inline(VOLUME[0])], nodes=[{"take": {"indices": [index, 3]}}], **options)

    await server.stub.Run(pb.RunRequest(job=job(0, 1)))
    call, updates = server.stub.Pipeline(metadata=as_client("raw")), {}
    with server.held():
        jobs = [job(1, 5), job(2, 64), job(3, 6), job(4, 7, timeout_seconds=0), job(5, 8)]
        await call.write(pb.PipelineRequest(jobs=jobs))
        await server.queued(3)
        await call.write(pb.PipelineRequest(cancel=[3]))
        await eventually(lambda: any(each.id == 3 and each.error for each in server.engine.jobs))
    while len(updates) < len(jobs):
        updates |= {update.job_id: update for update in (await call.read()).updates}
    assert [updates[n].failure.code for n in (2, 3, 4)] == ["INVALID_ARGUMENT", "CANCELLED", "DEADLINE_EXCEEDED"]
    assert [updates[n].result.outputs[0].data for n in (1, 5)] == [VOLUME[0, [n, 3]].tobytes() for n in (5, 8)]
    call.cancel()
    await server.empty()


async def test_an_input_that_comes_whole_and_unasked_gets_no_wanted_update(server):
    call = server.stub.Pipeline(metadata=as_client("raw"))
    job = pb.Job(id=1, inputs=[{"streamed": {"shape": [3], "dtype": "uint8"}}], nodes=[{"flip": {"axes": [0]}}])
    await call.write(pb.PipelineRequest(jobs=[job]))
    assert [update.WhichOneof("state") for update in (await call.read()).updates] == ["started"]
    await server.stub.Upload([pb.UploadRequest(job_id=1, data=b"abc")], metadata=as_client("raw"))
    assert [update.result.outputs[0].data for update in (await call.read()).updates] == [b"cba"]
    call.cancel()
