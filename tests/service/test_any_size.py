"""Jobs far larger than the device: what they give, what they hold meanwhile, and what they leave if they end early."""

import asyncio
import collections
import itertools
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import zarr

from clsched.formats import Reader
from clsched.graph.cropping import Cropper
from clsched.limits import MIB
from clsched.wire import clsched_pb2 as pb
from clsched_client import Chunked, InvalidArgument, ResourceExhausted, concatenate, connect, stack
from tests.support import oracles
from tests.support.arrays import assert_same, noise
from tests.support.servers import as_client, eventually

MEMORY = 8 * MIB
VOLUME = noise((330, 370, 350))
assert VOLUME.nbytes > 10 * MEMORY


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    np.save((folder := tmp_path_factory.mktemp("large")) / "scan.npy", VOLUME)
    zarr.create_array(folder / "scan.zarr", data=VOLUME, chunks=(32, 32, 32), compressors=None)
    return folder


@pytest.fixture
async def server(start, root, tmp_path):
    return await start(memory=MEMORY, data_root=root, state_dir=tmp_path / "state")


def files_of(state):
    return set(os.listdir(state / "segments"))  # noqa: PTH208


def times_read(tensor):
    return float(tensor.explain().split(": ")[-1].split()[0])


def chunked(array, before_each=lambda index: None):
    return Chunked(array.shape, array.dtype, lambda index: before_each(index) or array[index])


@pytest.mark.slow
async def test_a_transposition_is_read_kept_and_written_over_a_part_of_itself(server):
    client = await server.client()
    scan = await client.open("scan.npy")
    assert_same(await scan[:].read(), VOLUME)
    assert_same(await scan.T.read(), VOLUME.T)
    kept, expected = await scan.transpose(1, 0, 2).keep("turned"), VOLUME.transpose(1, 0, 2).copy()
    assert_same(await kept.read(), expected)
    await kept[20:350, :, 10:340].write(kept[:330, :, :330].T)
    expected[20:350, :, 10:340] = expected[:330, :, :330].T.copy()
    assert_same(await kept.read(), expected)
    await client.delete([scan, kept])
    await server.empty()


@pytest.mark.slow
async def test_the_callers_own_array_is_transposed_put_and_appended(server):
    client = await server.client()
    assert_same(await client.tensor(VOLUME).T.read(), VOLUME.T)
    grown = await (await client.put(VOLUME[:100])).append(client.tensor(VOLUME)[100:])
    assert_same(await grown.read(), VOLUME)


@pytest.mark.parametrize("shared", [False, True])
async def test_an_array_is_overwritten_by_its_own_transposition(start, shared):
    client, cube = await (await start(memory=MEMORY, shared_memory=True)).client(), VOLUME[:200, :200, :200]
    array = await client.shared_array(cube.shape, cube.dtype) if shared else np.empty_like(cube)
    array[...] = cube
    assert_same(await client.tensor(array).T.read(out=array), cube.T)


async def test_a_checkpoint_larger_than_the_device(server, root, clsched):
    weights = {f"small{n}": noise((300, 1000), "float32", n) for n in range(12)} | {"large": VOLUME[:100]}
    safetensors.numpy.save_file(weights, root / "model.safetensors")
    client = await server.client()
    loaded = await client.load_all("model.safetensors", "loaded/")
    await client.keep({key: tensor[::-1][::-1] for key, tensor in loaded.items()}, prefix="copied/")
    await client.keep({key: client.tensor(array) for key, array in weights.items()}, prefix="sent/")
    assert not await asyncio.to_thread(clsched, "put", root / "model.safetensors", server=server.address)
    for prefix in ("loaded/", "copied/", "sent/", "model/"):
        results = await client.read(await client.snapshot(prefix))
        assert results.keys() == weights.keys()
        for key, array in weights.items():
            assert_same(results[key], array)


@pytest.fixture
def reads(monkeypatch):
    """The boxes that are read from files."""
    boxes, read = [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda reader, box, out: boxes.append(box) or read(reader, box, out))
    return boxes


def times_decoded(reads):
    cells = (itertools.product(*({at // 32 for at in span} for span in box)) for box in reads)
    return collections.Counter(itertools.chain(*cells))


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [lambda t: t[:], lambda t: t.T, lambda t: t[7:, 5:].max(0), lambda t: t.max(1), lambda t: t.sum(2), np.mean],
)
async def test_each_chunk_is_decoded_once(server, reads, call):
    scan = await (await server.client()).open("scan.zarr")
    tensor = scan.mean() if call is np.mean else call(scan)
    np.testing.assert_allclose(await tensor.read(), call(VOLUME), rtol=1e-12)
    assert (len(decoded := times_decoded(reads)), max(decoded.values())) == (11 * 12 * 11, 1)
    assert times_read(tensor) == pytest.approx(1, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    "calls",
    [
        lambda t, stack: [t.min(), t.max(), t.sum(1)],
        lambda t, stack: [t[::-1, :, ::2], t[3:].max(0)],
        lambda t, stack: list(t[:40]),
        lambda t, stack: [stack(list(t[:40])[::-1], -1)],
    ],
)
async def test_so_it_is_for_all_the_outputs_and_operands_of_a_job(server, reads, calls):
    client = await server.client()
    results = await client.read(calls(await client.open("scan.zarr"), stack))
    for result, expected in zip(results, calls(VOLUME, np.stack), strict=True):
        assert_same(result, np.asarray(expected))
    assert max(times_decoded(reads).values()) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "call", [lambda t: t[:], lambda t: t[:, :, ::-1].T, lambda t: t.max(0), lambda t: t.max(2), None]
)
async def test_a_compressed_stream_is_read_once_from_front_to_back(server, root, reads, call):
    volume = np.asfortranarray(VOLUME[:201, :203] >> 14)
    np.savez_compressed(root / "stream.npz", volume)
    scan = await (await server.client()).open("stream.npz")
    if call:
        assert_same(await call(scan).read(), call(volume))
    else:
        oracles.assert_downsampled(await scan.downsample(8).read(), volume, (8, 8, 8), "mean")
    corners = [[span[end] for span in box[::-1]] for box in reads for end in (0, -1)]
    assert corners == sorted(corners)


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda t: t.reshape(2, -1).max(0),
        lambda t: t.reshape(10, -1).T,
        lambda t: t.reshape(10, -1)[:, 7:-4].max(0),
        lambda t: t.T.reshape(1000, -1).T,
        lambda t: t.reshape(-1, 350).take(np.random.default_rng(0).permutation(40 * 370), 0),
    ],
)
async def test_a_reshape_across_axes_and_a_shuffle_have_few_tiles(server, root, call):
    np.save(root / "small.npy", VOLUME[:40])
    scan = await (client := await server.client()).open("small.npy")
    assert_same(await call(scan).read(), call(VOLUME[:40]))
    assert (await client.devices())[0].launches < 2000


async def test_a_float_sum_does_not_depend_on_what_else_is_resident(start, root):
    np.save(root / "floats.npy", VOLUME[:200].astype("f4") / 7)
    client = await (await start(memory=64 * MIB, data_root=root)).client()
    total = (await client.open("floats.npy")).sum(0)
    alone, other = await total.read(), await client.zeros(52 * MIB, "u1")
    assert_same(await total.read(), alone)
    await other.delete()


@pytest.mark.slow
async def test_a_stalled_job_in_large_tiles_holds_up_no_other_job_or_write(server):
    client, other, release = await server.client(), await server.client(), threading.Event()
    target, scan = await client.zeros(VOLUME.T.shape, "u2", name="target"), await other.open("scan.npy")
    planes = Chunked(VOLUME.shape, "u2", lambda index: release.wait() and VOLUME[index], chunks=(1, 370, 350))
    writing = asyncio.create_task(target[1:].write(client.tensor(planes).T[1:]))
    try:
        await eventually(lambda: server.worker.policy.memory.reserved > MEMORY // 2)
        assert_same(await scan.max(0).read(), VOLUME.max(0))
        assert_same(await (await scan[:40].T.keep("turned")).read(), VOLUME[:40].T)
        await (await other.get("target"))[0].write(VOLUME.T[0])
    finally:
        release.set()
    await writing
    assert_same(await target.read(), VOLUME.T)


async def test_explain_tells_how_often_a_file_is_read_where_the_grains_cross(server, root):
    zarr.create_array(root / "planes.zarr", data=VOLUME, chunks=(1, *VOLUME.shape[1:]), compressors=None)
    planes = await (await server.client()).open("planes.zarr")
    assert times_read(planes.max(0)) == times_read(planes.T) == 1 < times_read(concatenate([planes, planes[::-1]], 1))


async def test_progress_comes_as_tiles_finish_though_the_result_is_small(server):
    scan, reports = await (await server.client()).open("scan.npy"), []
    assert await scan.max().read(progress=lambda *report: reports.append(report)) == VOLUME.max()
    done, totals = zip(*reports, strict=True)
    assert (len(done) > 10, len(set(totals)), done[-1], list(done)) == (True, 1, totals[0], sorted(set(done)))


async def test_the_upload_of_a_small_operand_is_little_of_a_large_jobs_progress(server):
    client, reports, dark = await server.client(), [], noise((300_000,), "u4")
    scan = await client.open("scan.npy")
    greatest = scan.max() + client.tensor(dark).max()
    assert await greatest.read(progress=lambda *report: reports.append(report)) == VOLUME.max() + dark.max()
    assert sum(0.2 < done / total < 0.9 for done, total in reports) > 5

    for sample in scan[0, 0, 0], scan.patches([[0, 0, 0]], (1, 1, 1))[0, 0], scan.max(0)[0, 0]:
        reports.clear()
        await (sample + client.tensor(dark)).keep(progress=lambda *report: reports.append(report))
        assert reports[-2][0] > 0.99 * dark.nbytes


async def test_a_callback_that_is_false_is_still_called(client):
    class Calls(list):
        def __call__(self, *given):
            self.append(given)

    await client.tensor(np.arange(4)).read(progress=(progress := Calls()), on_times=(times := Calls()))
    assert (progress, len(times)) == ([(32, 32)], 1)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, "TENSOR_TOO_LARGE"),
        ({"memory": 128 * MIB, "tenant_memory": MEMORY}, "LIMIT_TENANT_MEMORY"),
        ({"state_dir": True, "tenant_disk_bytes": 9 * MEMORY}, "LIMIT_TENANT_DISK_BYTES"),
        ({"state_dir": True, "repeats": 1 << 24}, "DISK_FULL"),
    ],
)
async def test_a_result_with_nowhere_to_go_is_refused_before_the_first_tile(start, root, tmp_path, settings, reason):
    settings = {"memory": MEMORY, **settings, "state_dir": tmp_path if "state_dir" in settings else None}
    repeats, server = settings.pop("repeats", 1), await start(data_root=root, **settings)
    scan = await (await server.client()).open("scan.npy")
    with pytest.raises(ResourceExhausted) as refused:
        await scan.T.broadcast_to((repeats, *VOLUME.T.shape)).keep("turned")
    assert (refused.value.reason, server.worker.bytes_uploaded) == (reason, 0)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["fails", "is cancelled", "loses its client"])
@pytest.mark.parametrize("sink", ["keep", "write", "append"])
async def test_a_job_that_ends_between_two_tiles_leaves_the_old_version_and_nothing_else(server, tmp_path, sink, how):
    client, other, loop = await server.client(), await server.client(), asyncio.get_running_loop()
    await client.put(VOLUME[:200], name="scan")
    files, old = files_of(tmp_path / "state"), await other.get("scan")

    def midway(index):
        if len(files_of(tmp_path / "state") - files) > 2:
            if how == "fails":
                raise KeyError("the caller's own")
            loop.call_soon_threadsafe(task.cancel if how == "is cancelled" else end_lease)

    def end_lease():
        for job in server.engine.jobs:
            server.engine.clients.end(job.client, InvalidArgument("it has gone"))

    data = other.tensor(chunked(VOLUME[130:], midway))[:, ::-1]
    calls = {"keep": lambda: data.keep("scan", replace=True), "write": lambda: old.write(data)}
    task = asyncio.create_task(calls.get(sink, lambda: old.append(data))())
    await asyncio.wait([task])
    assert task.cancelled() if how == "is cancelled" else task.exception()
    assert how != "fails" or isinstance(task.exception(), KeyError)
    await eventually(lambda: files_of(tmp_path / "state") == files and not server.engine.jobs)
    assert_same(await (scan := await client.get("scan")).read(), VOLUME[:200])
    await scan.delete()
    await server.empty()


@pytest.mark.slow
async def test_so_does_a_kill(spawn, tmp_path):
    flags = "--state-dir", tmp_path, "--memory", MEMORY
    server = spawn(*flags)
    async with connect(server.address) as client:
        scan = await client.put(VOLUME[:200], name="scan")
        files = files_of(tmp_path)
        data = chunked(VOLUME[130:], lambda index: server.process.kill() if files_of(tmp_path) - files else None)
        with pytest.raises(Exception, match="may or may not"):
            await scan.write(client.tensor(data)[:, ::-1])
    assert server.process.wait() < 0
    assert files_of(tmp_path) > files
    async with connect(spawn(*flags).address) as client:
        assert_same(await (await client.get("scan")).read(), VOLUME[:200])
    assert files_of(tmp_path) == files


async def test_a_file_that_changes_between_two_tiles(server, root, tmp_path):
    np.save(path := root / "changing.npy", VOLUME)
    client = await server.client()
    scan = await client.open("changing.npy")
    with pytest.raises(InvalidArgument) as refused:
        await scan.T.keep("turned", progress=lambda *_: os.utime(path, ns=(1, 1)))
    assert refused.value.reason == "FILE_CHANGED"
    await scan.delete()
    await server.empty()
    await eventually(lambda: not files_of(tmp_path / "state"))


@pytest.mark.slow
async def test_a_download_is_in_order_sees_one_version_and_holds_only_its_tiles(server):
    client = await server.client()
    scan = await client.put(VOLUME, name="scan")
    job = pb.Job(inputs=[{"resident": {"name": "scan"}}], nodes=[{"permute": {"axes": [1, 0, 2]}}])
    call, data = server.stub.Download(pb.DownloadRequest(job=job), metadata=as_client("slow")), bytearray()
    await call.read()
    assert server.worker.policy.memory.reserved <= MEMORY * 3 // 4
    await scan[-1].write(0)
    assert_same(await scan[:20, 5].read(), VOLUME[:20, 5])
    while not (chunk := await call.read()).HasField("result"):
        assert chunk.offset == len(data)
        data += chunk.data
    assert_same(np.frombuffer(data, "u2").reshape(370, 330, 350), VOLUME.transpose(1, 0, 2))


async def test_planning_takes_no_more_steps_for_a_tensor_a_million_times_as_large(server, monkeypatch):
    client, steps, crop = await server.client(), [], Cropper.crop
    monkeypatch.setattr(Cropper, "crop", lambda *given: steps.append(1) or crop(*given))

    async def steps_before_the_first_tile(side):
        zeros, _ = await client.zeros((side,) * 3, "u2"), steps.clear()
        job = pb.Job(inputs=[{"resident": {"id": zeros._handle.ref.id}}], nodes=[{"flip": {"axes": [1]}}])
        job.outputs.add().streamed.SetInParent()
        await server.stub.Validate(pb.ValidateRequest(job=job))
        return len(steps)

    # Each halving of a tile is tried along each axis, so the steps grow with the logarithm.
    assert 0 < await steps_before_the_first_tile(51200) < 4 * await steps_before_the_first_tile(512)


_TRANSPOSE = """
import sys, numpy as np, clsched_client as c
from clsched_client import sync
rows, peak = int(sys.argv[2]), lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
# A sum in int64 would be four times its part, and malloc keeps a varying number of those.
values = lambda index: sum(axis.astype("u2") for axis in np.ogrid[index])
with sync.connect(sys.argv[1]) as client:
    kept = client.tensor(c.Chunked((rows, 512, 512), "u2", values)).transpose(0, 2, 1)[::-1].keep("turned")
    assert (kept.max(0).read() == values(np.s_[rows - 1 : rows, 0:512, 0:512])[0]).all()
print(peak())
"""


@pytest.mark.slow
def test_host_memory_is_the_same_at_2_and_at_20_times_the_device(spawn, tmp_path):
    def peaks(times):
        server = spawn("--state-dir", tmp_path / str(times), "--memory", "32MiB")
        client = subprocess.check_output([sys.executable, "-c", _TRANSPOSE, server.address, str(64 * times)])
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return np.array([int(status.split("VmHWM:")[1].split()[0]) * 1024, int(client)])

    peaks(1)  # It builds the kernels.
    growth = peaks(20) - peaks(2)
    assert growth.max() < 24 * MIB, "the data grew by 576 MiB"


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((lambda index: VOLUME[0],), {}, r"read gave uint16\[370, 350\] for a part that is"),
        ((lambda index: VOLUME[index].astype("f4"),), {}, "read gave float32"),
        ((print,), {"chunks": (1, 0, 1)}, "a size of 1 or more"),
        ((print,), {"order": (0, 0, 1)}, "each axis once"),
    ],
)
async def test_a_bad_chunked_array_is_named(client, arguments, options, cause):
    with pytest.raises(InvalidArgument, match=cause):
        await client.tensor(Chunked(VOLUME.shape, VOLUME.dtype, *arguments, **options))[:2].read()
