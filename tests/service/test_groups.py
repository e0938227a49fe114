"""Tensors that are loaded, published, listed and deleted as one."""

import asyncio
import gc
import itertools

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from clsched.limits import MIB
from clsched.wire import clsched_pb2 as pb
from clsched_client import AlreadyExists, InvalidArgument, NotFound, ResourceExhausted, Unavailable, connect
from clsched_client._interop.arrays import overlapping
from tests.support.arrays import assert_same, noise
from tests.support.files import save_shards
from tests.support.servers import TWO_DEVICES, as_client, eventually

WEIGHTS = {f"layer{n}.weight": noise((3, n + 1), "uint16", seed=n) for n in range(10)}


def assert_all_same(actual, expected):
    assert actual.keys() == expected.keys()
    for key, array in expected.items():
        assert_same(actual[key], array)


async def names(client, prefix=""):
    return sorted(tensor.name for tensor in await client.tensors(prefix) if tensor.name)


async def publish(client, arrays, prefix, **options):
    return await client.keep({key: client.tensor(array) for key, array in arrays.items()}, prefix=prefix, **options)


async def test_a_dict_is_one_job_and_gives_a_dict(start):
    server = await start()
    client = await server.client()
    kept = await client.keep({key: client.tensor(array).T for key, array in WEIGHTS.items()}, prefix="model/")
    assert [tensor.name for tensor in kept.values()] == [f"model/{key}" for key in WEIGHTS]
    out = {"layer1.weight": np.empty((3, 2), "u2")}
    results = await client.read({key: tensor.T for key, tensor in kept.items()}, out=out)
    assert_all_same(results, WEIGHTS)
    assert (results["layer1.weight"] is out["layer1.weight"], server.worker.jobs) == (True, 2)
    assert (await client.keep({(1, 2): kept["layer0.weight"]}))[1, 2].name is None
    assert await client.read({}) == await client.keep({}, prefix="a") == await client.snapshot("absent/") == {}
    for call, cause in (
        (client.read(kept, out={"other": None}), "some of the tensors' keys"),
        (client.keep(kept, ["a"]), "take no names"),
        (client.keep(list(kept.values()), prefix="a"), "goes with a dict"),
        (client.keep({1: kept["layer0.weight"]}, prefix="a"), "a key must be a text"),
        (client.keep({"a": WEIGHTS}, prefix="a"), "not a tensor of this client"),
        (client.snapshot(None), "a prefix must be a text"),
        (client.delete([kept["layer0.weight"], kept["layer0.weight"].T]), "only a resident tensor"),
    ):
        with pytest.raises(InvalidArgument, match=cause):
            await call
    await client.delete(kept)
    await server.empty()


async def test_a_prefix_lists_page_after_page(start):
    client = await (await start()).client()
    tensor = await client.put(np.zeros(1), name="m")
    for prefix in ("l/", "m/", "m0/"):
        await client.keep({f"{n:04}": tensor for n in range(1100)}, prefix=prefix)
    assert await names(client, "m/") == [f"m/{n:04}" for n in range(1100)]
    assert list(await client.snapshot("m/")) == [f"{n:04}" for n in range(1100)]
    assert (len(await names(client, "m")), await names(client, "n")) == (2201, [])


async def test_a_snapshot_copies_nothing_and_outlasts_its_sources(start):
    server = await start(tenant_memory=3 * MIB)
    client, reader = await server.client(), await server.client()
    arrays = {"a": noise((MIB,), "uint8"), "b": noise((MIB,), "uint8", seed=1)}
    kept = await publish(client, arrays, "model/", ttl=600)
    used, jobs = server.worker.pool.used, server.worker.jobs
    snapshots = [await reader.snapshot("model/") for _ in range(3)]
    assert (server.worker.pool.used, server.worker.jobs) == (used, jobs)
    assert [tensor.name for tensor in snapshots[0].values()] == [None, None]
    await client.put(arrays["b"], name="model/a", replace=True)
    with pytest.raises(ResourceExhausted, match="tenant_memory"):  # A snapshot holds on to what this would replace.
        await client.put(arrays["a"], name="model/b", replace=True)
    await kept["b"].delete()
    assert_all_same(await reader.read(snapshots[1]), arrays)
    await client.delete(await client.tensors("model/"))
    snapshots.clear()
    await server.empty()


async def test_a_snapshot_that_is_repeated_or_cancelled_leaves_nothing(start):
    server = await start()
    client = await server.client()
    kept = await publish(client, WEIGHTS, "model/")
    for _ in range(2):
        call = server.stub.Snapshot(pb.SnapshotRequest(prefix="model/layer1", id="a"), metadata=as_client("raw"))
        assert [list(page.keys) async for page in call] == [[".weight"]]
    assert len(server.engine.store) == len(WEIGHTS) + 1
    await server.stub.EndLease(pb.EndLeaseRequest(), metadata=as_client("raw"))
    for made in (0, len(WEIGHTS)):  # Before the server has made the copies, and after.
        taking, before = asyncio.create_task(client.snapshot("model/")), len(server.engine.store)
        while len(server.engine.store) < before + made:
            await asyncio.sleep(0)
        taking.cancel()
        await asyncio.wait([taking])
    del taking
    await client.delete(kept)
    await eventually(lambda: gc.collect() < 0 or not server.worker.pool.used)
    await server.empty()


async def test_a_snapshot_that_fails_after_it_was_cancelled_logs_nothing(spawn, caplog):
    server, others = spawn(), asyncio.all_tasks()
    async with connect(server.address) as client:
        server.process.kill()
        taking = asyncio.create_task(client.snapshot("model/"))
        await asyncio.sleep(0)
        taking.cancel()
    await eventually(lambda: asyncio.all_tasks() <= others)
    for _ in range(3):  # The last task's end takes a few turns to reach the future that gathers them.
        await asyncio.sleep(0)
    del taking
    gc.collect()
    assert "groups.py" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("servers", "graph_nodes"), [(1, 4096), (1, 16), (3, 4096)])
async def test_a_reader_never_sees_two_versions_mixed(start, servers, graph_nodes):
    addresses = [(await start(graph_nodes=graph_nodes)).address for _ in range(servers)]
    async with connect(addresses) as writer, connect(addresses[::-1]) as reader:
        seen = set()

        async def republish(version):
            await publish(writer, {f"w{n}": np.full(64, version) for n in range(40)}, "live/", replace=True)

        async def write():
            version = 0
            while len(seen) < 8:
                await republish(version := version + 1)

        async def read():
            while len(seen) < 8:
                arrays = await reader.read(await reader.snapshot("live/"))
                assert len(arrays) == 40
                (version,) = np.unique(list(arrays.values()))
                seen.add(version)

        await republish(0)
        await asyncio.gather(write(), read(), read())


async def test_no_write_comes_between_the_jobs_of_one_call(start):
    server = await start(graph_nodes=4)
    reader, writer = await server.client(), await server.client()
    tensor, seen = await writer.zeros(16, "i4", name="t"), set()
    handle = await reader.get("t")
    rows = {str(n): handle[n] for n in range(16)}

    async def write():
        for version in itertools.takewhile(lambda _: len(seen) < 6, itertools.count()):
            await tensor.write(version)

    async def read():
        while len(seen) < 6:
            for arrays in (await reader.read(rows), await reader.read(await reader.keep(rows))):
                (version,) = np.unique(list(arrays.values()))
                seen.add(version)

    await asyncio.gather(write(), read())


@pytest.mark.slow
async def test_a_group_goes_to_one_server_and_a_snapshot_needs_every_server(start, spawn, tmp_path):
    save_shards(tmp_path / "model", WEIGHTS)
    doomed = spawn("--data-root", tmp_path)
    async with connect([doomed.address, (await start(data_root=tmp_path)).address]) as client:
        scattered = {key: await client.put(array, axes="yx", attrs={"key": key}) for key, array in WEIGHTS.items()}
        for group in (await client.keep(scattered, prefix="a/"), await client.load_all("model", "b/")):
            assert len({tensor.server for tensor in group.values()}) == 1
        assert [(t.axes, t.attrs) for t in await client.tensors("a/")] == [
            (t.axes, t.attrs) for t in scattered.values()
        ]
        homes = {key: (await client.put(array, name=f"c/{key}")).server for key, array in WEIGHTS.items()}
        assert {key: t.server for key, t in (await client.load_all("model", "c/", replace=True)).items()} == homes
        assert_all_same(await client.read(await client.snapshot("c/")), WEIGHTS)
        doomed.process.kill()
        doomed.process.wait()
        with pytest.raises(Unavailable, match=doomed.address):
            await client.snapshot("c/")


@pytest.mark.parametrize("graph_nodes", [4096, 3])
async def test_a_checkpoint_loads_whole_or_not_at_all(start, tmp_path, graph_nodes):
    save_shards(tmp_path / "model", WEIGHTS)
    server = await start(data_root=tmp_path, graph_nodes=graph_nodes, memory=MIB)
    client = await server.client()
    loaded = await client.load_all("model", "m/")
    assert await names(client) == [f"m/{key}" for key in WEIGHTS]
    assert_all_same(await client.read(loaded), WEIGHTS)
    await client.delete(list(loaded.values())[:-1])
    with pytest.raises(AlreadyExists, match="m/layer9"):
        await client.load_all("model", "m/")
    np.savez(tmp_path / "large.npz", **WEIGHTS, last=np.zeros(2 * MIB, "u1"))
    with pytest.raises(ResourceExhausted) as kept_error:
        await client.load_all("large.npz", "m/", replace=True)
    next((tmp_path / "model").glob("*00010-of*")).unlink()
    with pytest.raises(NotFound, match="00010-of"):
        await client.load_all("model", "m/", replace=True)
    assert await names(client) == ["m/layer9.weight"]
    await loaded["layer9.weight"].delete()
    await server.empty()
    assert kept_error.value


async def test_a_file_that_changes_while_it_loads_is_never_mixed(start, tmp_path, monkeypatch):
    save_shards(tmp_path / "model", WEIGHTS)
    server = await start(data_root=tmp_path, graph_nodes=3)
    submit = server.engine.submit

    def meddle(spec, on_end):
        if server.worker.jobs:
            save_shards(tmp_path / "next", {key: array + 1 for key, array in WEIGHTS.items()})
            (tmp_path / "model").rename(tmp_path / "old")
            (tmp_path / "next").rename(tmp_path / "model")
        return submit(spec, on_end)

    monkeypatch.setattr(server.engine, "submit", meddle)
    with pytest.raises(InvalidArgument, match="has changed"):
        await (await server.client()).load_all("model", "m/")
    await server.empty()


async def test_a_checkpoint_that_no_one_device_holds_is_spread(spawn, tmp_path):
    arrays = {str(n): noise((MIB,), "uint8", seed=n) for n in range(12)}
    safetensors.numpy.save_file(arrays, tmp_path / "a.safetensors")
    async with connect(spawn("--data-root", tmp_path, "--memory", "8MiB", env=TWO_DEVICES).address) as client:
        loaded = await client.load_all("a.safetensors", "m/")
        assert {tensor.device for tensor in loaded.values()} == {0, 1}
        assert_all_same(await client.read(loaded), arrays)


def test_what_is_left_out_is_named(blocking, data_root):
    np.savez(data_root / "mixed.npz", title="text", **WEIGHTS)
    with pytest.warns(UserWarning, match="left out 'title'"):
        assert_all_same(blocking.read(blocking.load_all("mixed.npz", None)), WEIGHTS)


def test_a_checkpoint_goes_in_and_out_with_one_command_each(clsched, blocking, tmp_path):
    weights = {key: array.astype("f4") / 7 for key, array in WEIGHTS.items()}
    save_shards(tmp_path / "model-3.1", weights | (ids := {"ids": np.arange(300)}))
    blocking.put(ids["ids"], name="model-3.10/other", axes=["row"])
    assert not clsched("put", tmp_path / "model-3.1")
    assert "['ids']" in clsched("get", "model-3.1", "-o", tmp_path / "a.safetensors", "--dtype", "bfloat16")
    cast = {key: array.astype(ml_dtypes.bfloat16) for key, array in weights.items()}
    assert_all_same(safetensors.numpy.load_file(tmp_path / "a.safetensors"), cast | ids)
    assert not clsched("get", "model-3.1/layer*", "-o", tmp_path / "a.npz", "--index", "0")
    assert_same(np.load(tmp_path / "a.npz")["2.weight"], weights["layer2.weight"][0])
    assert "'ids': " in clsched("get", "model-3.1/", "-o", tmp_path / "a.npz", "--index", "0, 0")
    assert "holds one tensor, not 11" in clsched("get", "model-3.1/", "-o", tmp_path / "a.npy")
    assert "'model*' means the 12" in clsched("rm", "model")
    assert "no tensor is named 'absent/'" in clsched("rm", "model-3.1", "absent/")
    assert "one character or more" in clsched("rm", "")
    assert len(blocking.tensors("model")) == 12
    assert not clsched("rm", "model-3.1")
    assert not clsched("ls", "model")
    (row,) = clsched.printed.splitlines()[1:]
    assert (row.split()[0], row.split()[-1]) == ("model-3.10/other", "row")


def test_put_names_what_is_left_of_an_older_group(clsched, tmp_path):
    np.savez(file := tmp_path / "model.npz", a=[1], b=[2], old=[3])
    assert clsched("put", file) == ""
    np.savez(file, a=[4], b=[5])
    assert "not from this file: ['model/old']" in clsched("put", file, "--replace")


@pytest.mark.slow
def test_a_group_beyond_the_device_goes_in_and_comes_out_cast(clsched, spawn, tmp_path):
    server = spawn("--memory", "32MiB", "--state-dir", tmp_path / "state").address
    arrays = {key: noise((6 << 20,), "uint8", seed) for seed, key in enumerate("abcdef")}
    np.savez(tmp_path / "model.npz", **arrays)
    assert clsched("put", tmp_path / "model.npz", server=server) == ""
    assert clsched("get", "model", "--dtype", "uint16", "-o", tmp_path / "out.npz", server=server) == ""
    with np.load(tmp_path / "out.npz") as saved:
        assert_all_same(dict(saved), {key: array.astype("uint16") for key, array in arrays.items()})


def test_a_group_that_fills_the_device_is_told_the_cure(clsched, spawn, tmp_path):
    server = spawn("--memory", "32MiB").address
    np.savez(tmp_path / "model.npz", *(noise((1 << 20,), "uint8") for _ in range(40)))
    assert "--state-dir" in clsched("put", tmp_path / "model.npz", server=server)


@given(*[st.lists(st.slices(30), max_size=5)] * 2)
def test_overlapping_arrays_are_those_that_numpy_suspects(these, those):
    memory = np.zeros(30, "bfloat16")
    arrays, others = [memory[each] for each in these], [memory[each] for each in those]
    assert overlapping(arrays, others) == [any(np.may_share_memory(a, b) for b in others) for a in arrays]


async def test_a_dict_of_several_jobs_may_overwrite_its_inputs(start):
    client = await (await start(graph_nodes=2)).client()
    arrays = [noise((50,), seed=seed) for seed in range(5)]
    expected = {n: array[::-1].copy() for n, array in enumerate(arrays)}
    out = {n: arrays[(n + 1) % 5] for n in range(5)}
    await client.read({n: client.tensor(array)[::-1] for n, array in enumerate(arrays)}, out=out)
    assert_all_same(out, expected)
