"""The state directory: what outlives a server, and what a full or damaged disk costs."""

import asyncio
import contextlib
import hashlib
import json
import pickle
import resource
import shutil
import sqlite3
import time
from pathlib import Path

import h5py
import imagecodecs
import nibabel
import numpy as np
import pytest
import zarr
from PIL import Image
from xxhash import xxh3_64_hexdigest

from clsched.flushing import sync_path
from clsched.limits import MIB
from clsched.store import stored
from clsched.store.segments import decode_box, encode_box
from clsched.wire import clsched_pb2 as pb
from clsched_client import (
    AlreadyExists,
    Axis,
    Error,
    Internal,
    InvalidArgument,
    NotFound,
    Quantization,
    ResourceExhausted,
    Unavailable,
    connect,
)
from tests.soak.crashes import survive
from tests.support.arrays import assert_same, noise
from tests.support.servers import closed_port, eventually, running

ARRAY = noise((40, 300, 50))


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def session(state, tmp_path):
    """One run of a server on the state directory, and a client."""

    @contextlib.asynccontextmanager
    async def session(token=None, **settings):
        async with running(**{"state_dir": state, "data_root": tmp_path, "memory": 16 * MIB} | settings) as server:
            yield server, await server.client(token=token)

    return session


def segments(state):
    return sorted((state / "segments").iterdir())


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


async def test_format_1_opens(session, state):
    shutil.copytree(Path(__file__).parents[1] / "state-format-1", state)
    first = np.arange(24, dtype="i2").reshape(2, 3, 4)
    grown = np.concatenate([first, np.full((1, 3, 4), 7, "i2")])
    grown[:2, ::2, 1] = -1
    async with session() as (server, client):
        tensors = {tensor.name: tensor for tensor in await client.tensors()}
        assert list(tensors) == ["copy", "empty", "scalar", "scans/é", "sparse", "weights"]
        for name, expected in (("copy", first), ("scans/é", grown), ("scalar", 3.5), ("empty", np.zeros((0, 2), bool))):
            assert_same(await tensors[name].read(), expected)
        assert tensors["scans/é"].axes == (Axis("z", 2.5, -1, "micrometer"), None, Axis("x"))
        assert tensors["scans/é"].attrs == {"stain": ["dapi"]}
        assert tensors["weights"].quantization == Quantization([0.5, 2], [0, 1], axis=0)
        assert_same(await tensors["weights"].read(), np.int8([[1, 2], [3, 4]]))
        assert (await tensors["sparse"][69999:70001, 4:9].read()).tolist() == [[0] * 5, [0, 1, 2, 3, 0]]
        old_handle = pb.TensorRef(id="aef5aaf1b8f636e4ccc6f2a0", name="scans/é", server_run="earlier")
        assert (await server.stub.GetTensor(pb.GetTensorRequest(ref=old_handle))).tensor.info.shape == [2, 3, 4]


async def test_format_2_opens(session, state):
    shutil.copytree(Path(__file__).parents[1] / "state-format-2", state)
    async with session() as (_, client):
        grid, zeros = await client.tensors()
        assert_same(await grid.read(), np.int16([[0, -1, -1], [3, 4, 5], [9, 9, 9]]))
        assert (grid.axes, grid.axes[0].placed) == ((Axis("depth"), Axis("x", 0.5, 1, "meter")), False)
        assert (grid.attrs, grid.generation) == ({"units": "K"}, 1)
        assert_same(await zeros.read(), np.zeros((4, 4), "u1"))


def opened_in_format_1(state, file, values):
    """Adds the entry that format 1 has for an opened file. No fixture can hold one, since it has the file's inode."""
    status = file.stat()
    version = f"[Version(inode={status.st_ino}, size={status.st_size}, changed_ns={status.st_ctime_ns})]"
    opened = {"tenant": "", "path": file.name, "key": None, "opened_ns": time.time_ns(), "order": None}
    opened |= {"version": hashlib.sha256(version.encode()).hexdigest()[:32], "chunk": values.shape}
    record = {"tenant": "", "id": file.name, "name": file.name, "shape": values.shape, "dtype": values.dtype.name}
    record |= dict.fromkeys(("device", "revision", "segments"), 0) | dict.fromkeys(("expires", "quantization"))
    text = json.dumps(record | {"first_rows": len(values), "axes": [], "attrs": "", "file": opened})
    with contextlib.closing(sqlite3.connect(state / "catalog.sqlite")) as catalog, catalog:
        catalog.execute(
            "INSERT INTO tensors VALUES (?, ?, ?)", (f"/{file.name}", text, xxh3_64_hexdigest(text.encode()))
        )


async def test_what_format_1_opened_keeps_its_values(session, state, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "state-format-1", state)
    stored = noise((6, 5, 2))
    with h5py.File(tmp_path / "packed.nc", "w") as file:
        file.create_dataset("v", data=stored).attrs["scale_factor"] = 0.5
    (image := nibabel.Nifti1Image(stored, np.eye(4))).header.set_slope_inter(0.5, 0)
    image.to_filename(tmp_path / "scaled.nii")
    (tmp_path / "deep.png").write_bytes(imagecodecs.png_encode(stored))
    np.save(tmp_path / "changed.npy", stored)
    with Image.open(tmp_path / "deep.png") as picture:
        had = {"packed.nc": stored, "scaled.nii": stored / 2, "deep.png": np.asarray(picture), "changed.npy": stored}
    for name, values in had.items():
        opened_in_format_1(state, tmp_path / name, values)
    np.save(tmp_path / "changed.npy", had.pop("changed.npy")[::-1])
    for _ in range(2):
        async with session() as (_, client):
            for name, values in had.items():
                assert_same(await (await client.get(name)).read(), values)
            with pytest.raises(InvalidArgument, match="has changed"):
                await (await client.get("changed.npy")).read()


@pytest.mark.slow
async def test_handles_outlive_the_server_and_tensors_come_back_when_used(spawn, state):
    flags, address = ("--state-dir", state), closed_port()
    server = spawn(*flags, listen=address)
    async with connect(address) as client:
        first, unnamed = await client.put(ARRAY[:30], name="t", axes="zyx"), await client.put(ARRAY)
        grown, replaced = await first.append(ARRAY[30:]), await client.put(ARRAY, name="r")
        await client.put(ARRAY[0], name="r", replace=True)
        server.process.kill()
        server.process.wait()
        spawn(*flags, listen=address)
        assert (await client.devices())[0].memory_used == 0
        assert_same(await first.read(), ARRAY[:30])
        assert_same(await grown[::-1].read(), ARRAY[::-1])
        assert (await client.get("t")).version == grown.version
        for gone, reason in ((unnamed, "SERVER_RESTARTED"), (replaced, "TENSOR_GONE")):
            with pytest.raises(NotFound) as raised:
                await gone.read()
            assert raised.value.reason == reason


@pytest.mark.slow
async def test_kills_lose_nothing(state):
    acknowledged, interrupted = await survive(state, 4)
    assert acknowledged
    assert interrupted


async def test_a_ttl_runs_on_while_the_server_is_down(session, state, monkeypatch):
    async with session() as (_, client):
        for name, ttl in (("short", 1000), ("long", 5000)):
            await client.put(ARRAY, name=name, ttl=ttl)
        await client.put(ARRAY, name="brief", ttl=0.01)
        await eventually(lambda: len(segments(state)) == 2)
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 2000)
    async with session() as (server, _):
        (tensor,) = (await server.stub.ListTensors(pb.ListTensorsRequest())).tensors
        assert (tensor.ref.name, len(segments(state))) == ("long", 1)
        assert 2000 < tensor.ttl_seconds <= 3000


async def test_an_opened_file_stays_the_version_that_was_opened(session, tmp_path):
    stores = [zarr.create_array(tmp_path / name, data=ARRAY, chunks=(10, 300, 50)) for name in ("a.zarr", "b.zarr")]
    np.save(tmp_path / "c.npy", ARRAY)
    async with session() as (_, client):
        handles = pickle.dumps([await client.open(name, name=name) for name in ("a.zarr", "b.zarr", "c.npy")])
    stores[1][-1] = 0
    np.save(tmp_path / "c.npy", ARRAY + 1)
    async with session() as (_, client):
        same, *changed = [await client.attach(handle) for handle in pickle.loads(handles)]
        assert_same(await same.read(), ARRAY)
        for tensor in changed:
            with pytest.raises(InvalidArgument, match="has changed"):
                await tensor.read()


@pytest.mark.slow
async def test_tensors_larger_than_the_device_are_put_written_and_grown(session):
    array, progress = noise((40, 500, 600)), []
    async with session(memory=6 * MIB) as (_, client):
        tensor = await client.put(array, name="put", axes="zyx", progress=lambda *done: progress.append(done))
        assert (progress[-1], tensor.axes[0].name) == ((array.nbytes,) * 2, "z")
        with pytest.raises(AlreadyExists):
            await client.put(array, name="put")
        await tensor[::3, 7].write(array[::3, 7] + 1)
        array[::3, 7] += 1
        for name in ("grown", None):
            grown = await client.zeros((0, 500, 600), "u2", name=name)
            for frame in array[:24]:
                grown = await grown.append(frame[None])
                assert_same(await grown[-1, 5].read(), frame[5])
            assert_same(await grown.max(0).read(), array[:24].max(0))
    async with session(memory=5 * MIB) as (_, client):
        assert_same(await (await client.get("put")).read(), array)
        assert_same(await (await client.get("grown"))[:, :, 9].read(), array[:24, :, 9])


async def test_without_a_state_directory_nothing_exceeds_the_device(start):
    client = await (await start(memory=MIB)).client()
    for call in (client.put(ARRAY, name="t"), client.zeros(ARRAY.shape, "u2", name="t")):
        with pytest.raises(ResourceExhausted):
            await call


async def test_the_least_recently_used_give_way(session):
    arrays = [noise((5 * MIB,), "u1", seed) for seed in range(4)]
    async with session() as (server, client):
        tensors = [await client.put(array, name=f"t{n}") for n, array in enumerate(arrays[:3])]
        await tensors[0][:9].read()
        tensors.append(await client.put(arrays[3], name="t3"))
        for n, misses in ((0, 0), (2, 0), (3, 0), (1, 1)):
            assert_same(await tensors[n][-9:].read(), arrays[n][-9:])
            assert (await client.devices())[0].cache_misses == misses
        assert server.worker.cache.evictions == 2
        # Readers of different tensors, of which no more than three fit, take turns.
        reads = [(n % 4, np.s_[n :: 5 * MIB // 8]) for n in range(40)]
        for (n, index), result in zip(
            reads, await asyncio.gather(*(tensors[n][at].read() for n, at in reads)), strict=True
        ):
            assert_same(result, arrays[n][index])
        await client.delete(tensors)
        await server.empty()


async def test_space_comes_back(session, state):
    def stored_bytes():
        with contextlib.suppress(FileNotFoundError):
            return sum(file.stat().st_size for file in state.glob("segments/*"))
        return np.inf

    async with session() as (_, client):
        tensor, model = await client.put(ARRAY, name="t"), ARRAY.copy()
        snapshot = await client.snapshot("")
        for n in range(120):
            await tensor[n % 40, : 300 - n].write(n)
            model[n % 40, : 300 - n] = n
        assert_same(await snapshot["t"].read(), ARRAY)
        await client.delete(snapshot)
        await eventually(lambda: stored_bytes() <= 2.01 * ARRAY.nbytes)
    (orphan := state / "segments" / ("0" * 32)).write_bytes(b"half written")
    async with session() as (server, client):
        assert not orphan.exists()
        assert_same(await (tensor := await client.get("t")).read(), model)
        await tensor.delete()
        await eventually(lambda: not segments(state))
        assert [client.tenant.disk_bytes for client in server.engine.clients._known.values()] == [0]


async def test_going_back_to_an_earlier_handle_frees_the_later_rows(session, state):
    async with session() as (_, client):
        first = await client.put(ARRAY[:30], name="t")
        before = segments(state)
        await first.append(ARRAY[30:])
    async with session() as (_, client):
        shorter = await (await client.attach(first)).keep("t", replace=True)
        await eventually(lambda: segments(state) == before)
        assert_same(await shorter.read(), ARRAY[:30])


async def test_a_quota_fails_the_call_and_a_tenant_without_a_token_loses_nothing(session, tmp_path):
    (tokens := tmp_path / "tokens").write_text(f"a one disk_bytes={ARRAY.nbytes * 3 // 2} publish=true\nb two\n")
    async with session("one", token_file=tokens) as (_, client):
        await client.put(ARRAY + 1, name="shared/t")
        tensor = await client.put(ARRAY, name="shared/t", replace=True)
        await tensor.keep("costs nothing")
        for call in (client.put(ARRAY, name="u"), tensor.append(ARRAY), tensor.write(0)):
            with pytest.raises(ResourceExhausted, match="tenant_disk_bytes"):
                await call
    tokens.write_text("b two\n")
    async with session("two", token_file=tokens) as (_, client):
        assert [tensor.name for tensor in await client.tensors()] == ["shared/t"]
    tokens.write_text("a three\n")
    async with session("three", token_file=tokens) as (_, client):
        assert_same(await (await client.get("costs nothing")).read(), ARRAY)


async def test_a_full_disk_leaves_the_old_version_whole(spawn, state):
    server = spawn("--state-dir", state)
    async with connect(server.address) as client:
        tensor = await client.put(ARRAY, name="t")
        await tensor[0].write(ARRAY[0])
        before, (_, most) = segments(state), resource.getrlimit(resource.RLIMIT_FSIZE)
        # The first limit stops the segments, and the second the catalog.
        for limit, data in ((MIB // 2, ARRAY + 1), (4096, ARRAY[:1, :1] + 1)):
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (limit, most))
            for call in (
                client.put(data, name="t", replace=True),
                client.keep({"a": client.tensor(ARRAY[0, 0]), "b": client.tensor(data)}, prefix="g/"),
                tensor[: len(data), : data.shape[1]].write(data),
            ):
                with pytest.raises(ResourceExhausted, match="is full"):
                    await call
        await eventually(lambda: segments(state) == before)
        assert [each.name for each in await client.tensors()] == ["t"]
        assert_same(await tensor.read(), ARRAY)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (most, most))
        assert len(await tensor.append(ARRAY)) == 2 * len(ARRAY)


CATALOG_DAMAGE = {
    "record": "UPDATE tensors SET record = replace(record, '300', '30')",
    "text": "UPDATE tensors SET record = CAST(x'7bff' AS TEXT)",
    "row": "DELETE FROM segments",
    "moved": "UPDATE segments SET box = replace(box, '300', '200')",
    "box": "UPDATE segments SET box = replace(box, '300', '3o0')",
    "step": "UPDATE segments SET box = replace(box, '300,1', '300,0')",
}


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete", "swap", *CATALOG_DAMAGE])
async def test_damage_costs_only_its_tensor(session, state, damage):
    async with session() as (_, client):
        key = "/" + (await client.put(ARRAY, name="harmed"))._handle.ref.id
        (file,) = segments(state)
        await client.put(ARRAY + 1, name="whole")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    match damage:
        case "flip" | "truncate":
            file.write_bytes(data if damage == "flip" else data[:1000])
        case "delete":
            file.unlink()
        case "swap":
            shutil.copy(*{*segments(state)} - {file}, file)
        case _:
            with contextlib.closing(sqlite3.connect(state / "catalog.sqlite")) as catalog, catalog:
                catalog.execute(f"{CATALOG_DAMAGE[damage]} WHERE key = ?", [key])
    async with session() as (_, client):
        with pytest.raises(NotFound if damage in CATALOG_DAMAGE else Internal, match="'harmed'"):
            await (await client.get("harmed")).read()
        assert_same(await (await client.get("whole")).read(), ARRAY + 1)
        assert_same(await (await client.put(ARRAY, name="harmed", replace=True)).read(), ARRAY)


async def test_writes_go_on_beside_damage_and_can_replace_it(session, state):
    async with session() as (_, client):
        await client.put(ARRAY, name="t")
    segments(state)[0].write_bytes(b"")
    async with session() as (_, client):
        tensor = await client.get("t")
        for start in range(4):  # These are enough for the slab to be due for writing anew.
            await tensor[start : start + 20].write(ARRAY[start : start + 20])
        with pytest.raises(Internal, match=r"'t'.* damaged"):
            await tensor.read()
        await tensor.write(ARRAY)
        assert_same(await tensor.read(), ARRAY)


async def test_a_directory_in_use_or_of_another_format_is_refused_untouched(session, state):
    async def refused(cause):
        before = contents(state)
        with pytest.raises(Error, match=cause):
            await session().__aenter__()
        assert contents(state) == before

    async with session() as (_, client):
        await client.put(ARRAY, name="t")
        await refused("another server is using it")
    marker = (state / "FORMAT").read_text()
    (state / "FORMAT").write_text(marker.replace("2", "3"))
    await refused("format 3.* newer clsched")
    (state / "FORMAT").write_text(marker)
    (state / "catalog.sqlite").write_bytes(b"")
    await refused("catalog.sqlite is missing or empty")
    (state / "catalog.sqlite").write_bytes(b"garbage" * 1000)
    await refused("not a database")
    (state / "FORMAT").unlink()
    await refused("no FORMAT file")


async def test_an_append_whose_answer_is_lost_is_not_repeated(start):
    server = await start()
    client = await server.client()
    tensor = await client.put(ARRAY[:1], name="t")
    with server.held():
        appending = asyncio.ensure_future(tensor.append(ARRAY[1:2, ::-1].copy()))
        await server.queued(1)
        client._dispatcher.servers.all[0].pipeline("normal").task.cancel()
        with pytest.raises(Unavailable) as raised:
            await appending
    assert raised.value.reason == "OUTCOME_UNKNOWN"
    await server.queued(0)
    assert len(await client.get("t")) <= 2


def test_the_commands_open_put_and_get_what_exceeds_the_device(clsched, spawn, state, tmp_path):
    np.save(tmp_path / "a.npy", array := noise((9, 500, 600)))
    address = spawn("--state-dir", state, "--data-root", tmp_path, "--memory", "2MiB").address
    for arguments in (("--open", "a.npy"), (tmp_path / "a.npy", "--replace")):
        clsched("put", *arguments, server=address)
        assert clsched.printed.startswith("a: uint16[9, 500, 600]")
        clsched("get", "a", "-o", tmp_path / "b.npy", server=address)
        assert_same(np.load(tmp_path / "b.npy"), array)
    clsched("top", "--once", "--interval", "0.05", server=address)
    assert "evictions/s" in clsched.printed


def test_equal_boxes_keep_the_text_that_seeds_their_checksums():
    texts = ["[[3,1,1]]", "[[3,1,7]]"]
    assert [encode_box(decode_box(text)) for text in texts] == texts


async def test_writes_across_many_slabs_are_stored_in_their_places_and_flushed(session, state, monkeypatch):
    flushed = set()
    monkeypatch.setattr("clsched.store.segments.sync_path", lambda path: flushed.add(path) or sync_path(path))
    monkeypatch.setattr(stored, "_SLAB_BYTES", ARRAY[0, :70].nbytes)
    monkeypatch.setattr(stored, "_span_and_slab", stored._span_and_slab.__wrapped__)
    expected, index = ARRAY.copy(), np.s_[1::2, 5:290:3, 7:]
    async with session() as (_, client):
        tensor = await client.put(expected, name="scan")
        expected[index] = noise(expected[index].shape, seed=1)
        await tensor[index].write(expected[index])
        assert set() < set(segments(state)) <= flushed
    async with session() as (_, client):
        assert_same(await (await client.get("scan")).read(), expected)
