"""Zeros, writes and appends, on the device alone and with a state directory."""

import asyncio
import pickle

import numpy as np
import pytest

from clsched.limits import MIB
from clsched.store import changes
from clsched.wire import clsched_pb2 as pb
from clsched_client import InvalidArgument, NotFound, PermissionDenied, Quantization, ResourceExhausted, connect
from tests.support.arrays import ALL_DTYPES, assert_same, noise
from tests.support.messages import refusal
from tests.support.servers import TWO_DEVICES, as_client, eventually

MEMORY = 16 * MIB


@pytest.fixture(params=["device", "stored"])
async def server(request, start, tmp_path):
    return await start(
        memory=MEMORY, data_root=tmp_path, state_dir=tmp_path / "state" if request.param == "stored" else None
    )


async def test_regions_take_arrays_numbers_and_expressions(server):
    client, model = await server.client(), np.zeros((9, 8, 7), "i2")
    tensor, other = (
        await client.zeros(model.shape, "i2", name="t"),
        await client.put(values := noise(model.shape, "i2")),
    )
    versions = {tensor.version}
    for index, data, lazy in (
        (np.s_[...], values, other),
        (np.s_[3], noise((8, 7), "i2", 1), None),
        (np.s_[::-2, 1::3, -1], noise((5, 3), "i2", 2), None),
        (np.s_[None, 2:4, :, 2:5], noise((3,), "i2", 3), None),
        (np.s_[1, 2, 3], -7, None),
        (np.s_[:, 5], [1, 2, 3, 4, 5, 6, 7], None),
        (np.s_[4:4], 1, None),
        (np.s_[5, :7], values[0, :7].T, other[0, :7].T),
    ):
        await tensor[index].write(data if lazy is None else lazy)
        model[index] = data
        assert_same(await tensor.read(), model)
        versions.add(tensor.version)
    await tensor[1:].write(tensor[:-1])
    model[1:] = model[:-1].copy()
    assert_same(await tensor.read(), model)
    assert_same(await other.read(), values)
    assert len(versions) == 9
    assert (await (await server.client()).get("t")).version == tensor.version
    await client.delete([tensor, other])
    await server.empty()


async def test_every_dtype_and_a_scalar(server):
    client = await server.client()
    for dtype in ALL_DTYPES:
        tensor, rows = await client.zeros((2, 3), dtype, name=dtype), noise((2, 3), dtype)
        await tensor[1].write(rows[0])
        expected = np.concatenate([np.zeros((1, 3), rows.dtype), rows[:1], rows])
        assert_same(await (await tensor.append(rows)).read(), expected)
    scalar = await client.zeros((), "f4", name="scalar")
    await scalar.write(0.1)
    assert_same(await scalar.read(), np.float32(0.1))


async def test_a_write_costs_its_region(server):
    client, worker = await server.client(), server.worker
    tensor = await client.put(model := noise((7, 1024, 1024)), name="t")
    for at in range(40):
        before = worker.bytes_uploaded, worker.bytes_downloaded
        await tensor[:, at].write(plane := noise((7, 1024), seed=at))
        model[:, at] = plane
        assert worker.bytes_uploaded - before[0] == plane.nbytes >= worker.bytes_downloaded - before[1]
        assert worker.pool.used == model.nbytes
    assert_same(await tensor.read(), model)


@pytest.mark.slow
async def test_copies_do_not_see_later_changes_nor_pass_theirs_on(server):
    client = await server.client()
    tensor = await (await client.put((model := noise((6, 500)))[:5], name="g/t")).append(model[5:])
    copies = [(await client.snapshot("g/"))["t"], await tensor.keep(), await tensor.keep("copy")]
    models = [model.copy() for _ in range(4)]
    tensors = [tensor, *copies]
    for step in range(160):
        n = step % 4
        if step % 5:
            await tensors[n][step % 6, step:].write(step)
            models[n][step % 6, step:] = step
        else:
            tensors[n] = await tensors[n].append(row := noise((1, 500), seed=step))
            models[n] = np.concatenate([models[n], row])
    for each, expected in zip(tensors, models, strict=True):
        assert_same(await each.read(), expected)
    await client.delete(tensors)
    await server.empty()


@pytest.mark.slow
async def test_a_job_sees_a_write_wholly_or_not_at_all_and_does_not_hold_it_up(server):
    client = await server.client()
    tensor = await client.put(np.zeros((1024, 1024), "u2"), name="t")
    stalled = server.stub.Pipeline(metadata=as_client("raw"))
    output = pb.Output(streamed=pb.Streamed())
    await stalled.write(
        pb.PipelineRequest(jobs=[pb.Job(id=1, inputs=[pb.Input(resident=tensor._handle.ref)], outputs=[output])])
    )
    await stalled.read()
    await tensor[:100].write(1)
    assert await tensor.sum().read() == 100 * 1024
    chunks = server.stub.Download(pb.DownloadRequest(job_id=1), metadata=as_client("raw"))
    assert b"".join([chunk.data async for chunk in chunks]) == bytes(tensor.nbytes)
    await tensor.write(1)
    await eventually(lambda: server.worker.pool.used <= tensor.nbytes)

    async def write():
        for value in range(2, 60):
            await tensor[::2].write(value)

    writer = asyncio.ensure_future(write())
    while not writer.done():
        low, high = await client.read([tensor[::2].min(), tensor[::2].max()])
        assert low == high
    await writer


@pytest.mark.slow
async def test_appends_fill_the_device_beside_a_reader(server):
    client, frames = await server.client(), noise((461, 128, 128))
    first = tensor = await client.zeros((0, 128, 128), "u2", name="movie")
    assert frames.nbytes > 0.9 * MEMORY

    async def watch():
        while True:
            seen = await client.get("movie")
            assert_same(await seen[:, 7].read(), frames[: len(seen), 7])

    watcher = asyncio.ensure_future(watch())
    for frame in frames:
        tensor = await tensor.append(frame[None])
    assert not watcher.done(), watcher.exception()
    watcher.cancel()
    await tensor[:, 7].read()
    await server.queued(0)
    before = server.worker.device.program.launches
    assert_same(await tensor[:, 9].read(), frames[:, 9])
    assert server.worker.device.program.launches - before <= 10
    assert_same(await tensor.max(0).read(), frames.max(0))
    assert_same(await tensor.read(), frames)
    assert (await first.read()).shape == (0, 128, 128)


async def test_handles_keep_their_rows_and_see_writes(server):
    client, model = await server.client(), noise((9, 4))
    handles = [await client.put(model[:3], name="t", axes="tx")]
    for rows in (model[3:4], model[4:]):
        handles.append(await handles[0].append(rows))
    versions = {handle.version for handle in handles}
    await handles[2][:, 1].write(5)
    assert versions.isdisjoint(handle.version for handle in handles)
    model[:, 1] = 5
    for handle, rows in zip(handles, (3, 4, 9), strict=True):
        for each in (handle, await client.attach(pickle.loads(pickle.dumps(handle))), await handle.keep()):
            assert_same(await each.read(), model[:rows])
            assert_same(await each.sum(0).read(), model[:rows].sum(0))
            assert each.axes[0].name == "t"
    branch = await (await handles[1].keep("branch")).append(model[:2])
    assert_same(await branch.read(), np.concatenate([model[:4], model[:2]]))
    assert_same(await handles[2].read(), model)
    await handles[1].delete()
    with pytest.raises(NotFound):
        await handles[2].append(model)


async def test_an_unnamed_tensor_lives_while_any_of_its_handles_does(server):
    client = await server.client()
    tensor = await client.zeros((1, 4), "u1")
    for _ in range(3):
        tensor = await tensor.append(np.ones((1, 4), "u1"))
        await client.devices()
    assert await tensor.sum().read() == 12
    assert [each.shape for each in await client.tensors()] == [(4, 4)]
    del tensor
    await client.devices()
    await server.empty()


async def test_concurrent_appends_each_land_once(server):
    clients = [await server.client() for _ in range(2)]
    tensors = [await clients[0].zeros((0, 3), "i4", name="t"), await clients[1].get("t")]
    handles = await asyncio.gather(*(tensors[n % 2].append(np.full((1, 3), n, "i4")) for n in range(80)))
    assert [await handle[-1, 0].read() for handle in handles] == list(range(80))
    assert sorted(map(len, handles)) == list(range(1, 81))


async def test_a_burst_of_writes_waits_for_memory(server):
    client, model = await server.client(), noise((14, MIB), "u1")
    tensor = await client.zeros(model.shape, "u1")
    await asyncio.gather(*(tensor[n].write(row) for n, row in enumerate(model)))
    assert_same(await tensor.read(), model)


async def test_a_burst_of_writes_stays_under_the_limit_on_patches(server, monkeypatch):
    monkeypatch.setattr(changes, "MAX_PATCHES", 2)
    client, model = await server.client(), noise((100, 8))
    tensor = await client.put(model + 1, name="t")
    await asyncio.gather(*(tensor[n].write(row) for n, row in enumerate(model)))
    assert_same(await tensor.read(), model)
    await tensor.delete()
    await server.empty()


async def test_scales_along_the_first_axis_grow_with_it(server):
    client, array = await server.client(), noise((3, 4), "i1")
    first = await client.put(array[:2], quantization=Quantization([1, 2], axis=0), name="q")
    grown = await first.append(client.tensor(array[2:], quantization=Quantization([4], axis=0)))
    assert_same(await grown.dequantize().read(), array * np.float32([[1], [2], [4]]))
    assert_same(await first.dequantize().read(), array[:2] * np.float32([[1], [2]]))
    with pytest.raises(InvalidArgument, match="quantiz"):
        await grown.append(array)
    await grown[1].write(grown[1, ::-1])
    with pytest.raises(InvalidArgument, match="quantiz"):
        await grown[1].write(grown[2])
    assert_same(await grown.read(), np.stack([array[0], array[1, ::-1], array[2]]))


async def test_bad_changes_are_refused_and_change_nothing(server, tmp_path):
    client = await server.client()
    np.save(tmp_path / "a.npy", array := noise((4, 6), "u1"))
    tensor, opened = await client.put(array, name="t"), await client.open("a.npy")
    for call, cause in (
        (lambda: opened[0].write(1), "read-only"),
        (lambda: opened.append(array), "read-only"),
        *((lambda e=each: e.write(1), "region") for each in (tensor.T, tensor.astype("u1"), tensor.take([1], 0))),
        *((lambda e=each: e.write(1), "region") for each in (tensor.reshape(-1)[3:9], client.tensor(array))),
        (lambda: tensor[0].broadcast_to((2, 6)).write(1), "region"),
        (lambda: tensor[1:].append(array), "expression"),
        (lambda: tensor[0].write(array), "broadcast"),
        (lambda: tensor.write(array.astype("i1")), "int8"),
        (lambda: tensor.append(tensor.astype("f4")), "float32"),
        *((lambda v=value: tensor.write(v), "cannot be held") for value in (256, -1, 0.5, float("nan"), 1j)),
        (lambda: tensor.append(array[0]), r"data\[None\]"),
        (lambda: tensor.append(array.T), "shape"),
    ):
        with pytest.raises(InvalidArgument, match=cause):
            await call()
    ref, data = tensor._handle.ref, pb.InlineTensor(info=pb.TensorInfo(shape=[2, 2], dtype="uint8"), data=bytes(4))
    for output in (
        *(pb.Output(write=pb.Write(ref=ref, starts=starts)) for starts in ([3, 0], [-1, 0], [0])),
        *(pb.Output(write=pb.Write(ref=ref, steps=steps)) for steps in ([0, 1], [1, 6])),
        pb.Output(append=ref),
    ):
        request = pb.RunRequest(job=pb.Job(inputs=[pb.Input(inline=data)], outputs=[output]))
        assert isinstance(await refusal(server.stub.Run(request)), InvalidArgument)
    assert_same(await (await client.get("t")).read(), array)


async def test_only_its_publisher_changes_a_shared_tensor(start, tmp_path):
    (tokens := tmp_path / "tokens").write_text("a one publish=true memory=1MiB\na two\nb three publish=true\n")
    server = await start(token_file=tokens)
    tensor = await (await server.client(token="one")).zeros((2, 1000), "u1", name="shared/t")
    for token in ("two", "three"):
        theirs = await (await server.client(token=token)).get("shared/t")
        for call in (theirs.write, theirs.append):
            with pytest.raises(PermissionDenied):
                await call(np.ones((2, 1000), "u1"))
    with pytest.raises(ResourceExhausted, match="tenant_memory"):
        for _ in range(11):
            tensor = await tensor.append(np.ones((100, 1000), "u1"))
    assert await tensor.sum().read() == 1000 * (len(tensor) - 2) > 500_000


@pytest.mark.slow
@pytest.mark.parametrize("stored", [False, True])
async def test_changed_tensors_move_between_devices(spawn, tmp_path, stored):
    server = spawn(*["--state-dir", tmp_path] * stored, env=TWO_DEVICES)
    async with connect(server.address) as client:
        model = noise((6, 50))
        tensor, other = await client.put(model[:5], name="t", device=0), await client.put(model[5:], device=1)
        tensor = await tensor.append(other)
        snapshot = await tensor.keep()
        await tensor[::2, 3].write(other[0, :3])
        model[::2, 3] = model[5, :3]
        moved = await tensor.keep(device=1)
        assert (moved.device, snapshot.device) == (1, 0)
        assert_same(await moved.read(), model)


def test_the_synchronous_client(blocking):
    tensor = blocking.zeros((2, 3), "f4")
    tensor[0].write(1.5)
    assert_same(np.asarray(tensor.append([[1, 2, 3]])), np.float32([[1.5] * 3, [0] * 3, [1, 2, 3]]))
