"""Derived tensors: expressions with names, which follow their inputs."""

import asyncio
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import zarr
from scipy import ndimage

from clsched.device import open_devices
from clsched.limits import MIB
from clsched.store.backup import back_up
from clsched.store.resolving import MAX_DEPTH
from clsched.wire import clsched_pb2 as pb
from clsched_client import (
    AlreadyExists,
    Axis,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    Quantization,
    ResourceExhausted,
    concatenate,
    connect,
    stack,
)
from tests.support.arrays import assert_same, noise
from tests.support.browsing import serving
from tests.support.messages import bearer, refusal
from tests.support.servers import eventually, running

RAW, DARK = noise((9, 12, 16)) % 4000, noise((12, 16), seed=1) % 100
SKEW = [[1, 0, 0, 0], [0, 1, 0, 0], [-2, 0, 1, 0]]


def skewed(array):
    return ndimage.affine_transform(array, np.array(SKEW), output_shape=(len(array), 12, 40), order=0)


async def now(client, name):
    return await (await client.get(name)).read()


async def test_it_computes_nothing_until_it_is_read_and_follows_writes_and_replacements(client):
    raw, dark = await client.put(RAW, name="raw", axes="tyx"), await client.put(DARK, name="dark")
    launches = (await client.devices())[0].launches
    derived = await (raw - dark).keep("corrected", lazy=True)
    assert (await client.devices())[0].launches == launches
    assert (derived.made_from, derived.axes, raw.made_from) == (("raw", "dark"), raw.axes, None)
    assert_same(await derived[3, ::-2].T.read(), (RAW - DARK)[3, ::-2].T)

    versions = {derived.version, (await client.get("corrected")).version}
    await dark[2].write(7)
    assert_same(await derived[:, 2].read(), RAW[:, 2] - 7)
    versions.add((await client.get("corrected")).version)
    await client.put(DARK[::-1], name="dark", replace=True)
    assert_same(await derived.max(0).read(), (RAW - DARK[::-1]).max(0))
    versions.add((await client.get("corrected")).version)
    assert len(versions) == 3
    for result, n in zip(await asyncio.gather(*(derived[0, :, n].read() for n in range(16))), range(16), strict=True):
        assert_same(result, (RAW - DARK[::-1])[0, :, n])
    for change in derived[0].write(1), derived.append(RAW):
        with pytest.raises(InvalidArgument, match="derived, and read-only"):
            await change


GROWING = {
    "itself": lambda t: t,
    "formula": lambda t: (t - DARK) * 2.5,
    "views": lambda t: t[:, ::-2, 3:].transpose(0, 2, 1)[..., None],
    "reshape": lambda t: t.transpose(0, 2, 1).reshape(len(t), 192),
    "reduction": lambda t: t - t.max((1, 2), keepdims=True),
    "joined": (lambda t: concatenate([t, t[:, :2] + 1], 1), lambda a: np.concatenate([a, a[:, :2] + 1], 1)),
    "stacked": (lambda t: stack([t, t + 1], 1), lambda a: np.stack([a, a + 1], 1)),
    "padded": (lambda t: t.pad([(0, 0), (1, 2), (0, 1)]), lambda a: np.pad(a, [(0, 0), (1, 2), (0, 1)])),
    "take": lambda t: t.take([3, 1], 2),
    "rearranged": (lambda t: t.rearrange("t y x -> t x y"), lambda a: a.transpose(0, 2, 1)),
    "downsampled": (lambda t: t.downsample([1, 2, 2], "max"), lambda a: a.reshape(-1, 6, 2, 8, 2).max((2, 4))),
    "carried": (lambda t: t.resample([[0, 1, 0], [1, 0, 0]], (16, 12)), lambda a: a.transpose(0, 2, 1)),
    "deskewed": (lambda t: (t + 1).resample(SKEW, (len(t), 12, 40)), lambda a: skewed(a + 1)),
}


@pytest.mark.parametrize("rows", [0, 1, 4])
@pytest.mark.parametrize("kind", GROWING)
async def test_it_grows_with_an_input_whose_rows_stay_in_place(client, kind, rows):
    ours, numpys = GROWING[kind] if isinstance(GROWING[kind], tuple) else [GROWING[kind]] * 2
    raw = await client.put(RAW[:rows], name="raw")
    first = await ours(raw).keep("derived", lazy=True)
    await raw.append(RAW[rows:])
    assert_same(await now(client, "derived"), numpys(RAW))
    assert_same(await (await client.get("derived"))[-1].read(), numpys(RAW)[-1])
    assert_same(await first.read(), numpys(RAW)[:rows])


@pytest.mark.parametrize(
    "make",
    [
        lambda t: t[::-1],
        lambda t: t[:12],
        lambda t: t[1],
        lambda t: t.max(0),
        lambda t: t - t.min(0),
        lambda t: t.transpose(1, 0, 2),
        lambda t: t.reshape(-1, 16),
        lambda t: t + np.arange(12, dtype="u2")[:, None, None],
        lambda t: t + t[:, :, 0].T[..., None],
    ],
)
async def test_any_other_keeps_the_rows_that_it_was_made_from(client, make):
    square = noise((12, 12, 16))
    raw = await client.put(square, name="raw")
    await make(raw).keep("derived", lazy=True)
    await raw.append(RAW)
    assert_same(await now(client, "derived"), make(square))


@pytest.mark.parametrize("rows", [0, 1, 2])
async def test_it_has_the_rows_that_all_of_its_growing_inputs_have(client, rows):
    a, b = await client.put(RAW[:rows], name="a"), await client.put(RAW[::-1][:rows], name="b")
    dark = await client.put(DARK[None], name="dark")
    await (a + b - dark).keep("sum", lazy=True)
    await a.append(RAW[rows:7])
    await b.append(RAW[::-1][rows:5])
    assert_same(await now(client, "sum"), (RAW + RAW[::-1] - DARK)[:5])


async def test_a_new_acquisition_may_take_the_inputs_name(client):
    old = await ((await client.put(RAW, name="raw")) + 1).keep("derived", lazy=True)
    raw = await client.zeros((0, 12, 16), "u2", name="raw", replace=True)
    assert (await client.get("derived")).shape == (0, 12, 16)
    await raw.append(RAW[5:])
    assert_same(await now(client, "derived"), RAW[5:] + 1)
    with pytest.raises(NotFound, match="'raw', which no longer has the 9 rows"):
        await old.read()


async def test_an_input_that_is_gone_or_does_not_suit_is_named(client):
    axes = [Axis("y", 2), Axis("x", 2)]
    raw, dark = await client.put(RAW, name="raw"), await client.put(DARK, name="dark", axes=axes)
    top = await ((await (raw - dark).keep("middle", lazy=True)) * 2).keep("top", lazy=True)
    for array, options in (
        (DARK.astype("f4"), {}),
        (DARK[:5], {}),
        (np.vstack([DARK, DARK]), {}),
        (DARK[0, 0], {}),
        (DARK, {"axes": [Axis("y", 3), Axis("x", 2)]}),
    ):
        await client.put(array, name="dark", replace=True, **options)
        with pytest.raises(InvalidArgument, match="'top' is derived from 'dark', which no longer") as raised:
            await top[0].read()
        assert raised.value.reason == "INPUT_CHANGED"
    await (await client.get("dark")).delete()
    with pytest.raises(NotFound, match="'top' is derived from 'dark', which is gone"):
        await now(client, "top")
    assert [tensor.name for tensor in await client.tensors()] == ["middle", "raw", "top"]
    await client.put(DARK + 1, name="dark")
    assert_same(await top.read(), (RAW - DARK - 1) * 2)


async def test_they_stand_on_each_other_to_a_depth_and_never_on_themselves(client):
    tensor = base = await client.put(DARK, name="0")
    for depth in range(1, MAX_DEPTH + 1):
        tensor = await (tensor + 1).keep(str(depth), lazy=True)
    assert_same(await tensor.read(), DARK + MAX_DEPTH)
    with pytest.raises(ResourceExhausted, match=f"more than {MAX_DEPTH} derived tensors"):
        await (tensor + 1).keep("deeper", lazy=True)
    third, other = await client.get("3"), await client.put(DARK, name="other")
    for cycle in (
        (base + 1).keep("0", lazy=True, replace=True),
        (third + 1).keep("1", lazy=True, replace=True),
        client.keep([other + 1, base + 1], ["0", "other"], lazy=True, replace=True),
    ):
        with pytest.raises(InvalidArgument, match="derived from itself"):
            await cycle
    with pytest.raises(AlreadyExists):
        await (base + 1).keep("other", lazy=True)
    with pytest.raises(InvalidArgument, match="needs a name"):
        await (base + 1).keep(lazy=True)
    assert_same(await tensor.read(), DARK + MAX_DEPTH)


async def test_unnamed_inputs_and_arrays_are_held_and_count_against_the_limits(start):
    server, large = await start(tenant_memory=3 * MIB, tenant_tensors=4), noise((2 * MIB,), "u1")
    async with connect(server.address) as maker:
        await ((await maker.put(DARK))[0, 0] + maker.tensor(large)).keep("held", lazy=True)
    client, tenant = await server.client(), server.core.tokens.tenant("")
    assert_same(await now(client, "held"), DARK[0, 0] + large)
    assert (tenant.tensors, tenant.memory > 2 * MIB) == (1, True)
    with pytest.raises(ResourceExhausted, match="tenant_memory"):
        await (client.tensor(large) + 1).keep("more", lazy=True)
    held = await client.get("held")
    await client.keep({str(n): held + n for n in range(3)}, prefix="n/", lazy=True)
    with pytest.raises(ResourceExhausted, match="tenant_tensors"):
        await (held + 1).keep("more", lazy=True)
    await client.delete(await client.tensors())
    await server.empty()
    assert (tenant.tensors, tenant.memory) == (0, 0)


async def test_a_copy_and_a_snapshot_stay_as_they_were(client):
    raw = await client.put(RAW[:4], name="raw")
    await ((await (raw + DARK).keep("middle", lazy=True)) * 2).keep("group/top", lazy=True, attrs={"a": 1})
    await raw.append(RAW[4:6])
    copy, frozen = await (await client.get("group/top")).keep("copy"), (await client.snapshot("group/"))["top"]
    later = await (frozen + 1).keep("later", lazy=True)
    await raw[0].write(0)
    await raw.append(RAW[6:])
    await raw.delete()
    for tensor in copy, frozen, later - 1:
        assert_same(await tensor.read(), (RAW[:6] + DARK) * 2)
    assert (copy.made_from, frozen.made_from, frozen.attrs) == (None, (), {"a": 1})


async def test_a_shared_one_gives_its_values_and_nothing_else(start, tmp_path):
    (tmp_path / "tokens").write_text("ann ann publish=true\nann reader\nbob bob\n")
    server = await start(token_file=tmp_path / "tokens")
    ann, reader, bob = [await server.client(token=token) for token in ("ann", "reader", "bob")]
    secret = await ann.put(RAW, name="secret", attrs={"patient": "x"})
    await ann.keep([secret[2], secret], ["shared/plane", "shared/all"], lazy=True, attrs={"public": 1})
    with pytest.raises(PermissionDenied):
        await (await reader.get("secret")).keep("shared/more", lazy=True)

    await bob.put(RAW * 0, name="secret")
    plane = await bob.get("shared/plane")
    assert_same(await (await (plane + 1).keep("own", lazy=True)).read(), RAW[2] + 1)
    assert (plane.made_from, (await ann.get("shared/plane")).made_from) == ((), ("secret",))

    def run(name, **fields):
        job = pb.Job(inputs=[{"resident": {"name": name}}], **fields)
        return server.stub.Run(pb.RunRequest(job=job), metadata=bearer("bob"))

    for fields in (
        {"nodes": [{"restride": {"sizes": [193], "strides": [1], "shape": [193]}}]},
        {"nodes": [{"restride": {"sizes": [2], "strides": [-1], "shape": [2]}}]},
        {"nodes": [{"operands": [1], "flip": {}}]},
        {"outputs": [{"value": 1}]},
    ):
        assert (await refusal(run("shared/plane", **fields))).code == "INVALID_ARGUMENT"
    kept = (await run("shared/all", outputs=[{"keep": {"name": "copy"}}])).result.outputs[0].kept
    assert json.loads(kept.labels.attrs) == {"public": 1}
    snapshot = await bob.snapshot("shared/")
    assert [tensor.name for tensor in await bob.tensors()].count(None) == len(snapshot) == 2

    for change in ann.put(RAW[:, :7], name="secret", replace=True), None:
        await (change or (await ann.get("secret")).delete())
        with pytest.raises((InvalidArgument, NotFound), match="derived from a tensor, which") as raised:
            await plane.read()
        assert "7" not in str(raised.value)


async def test_another_tenant_never_learns_a_files_path(start, tmp_path):
    (tmp_path / "tokens").write_text("ann ann publish=true\nbob bob\n")
    (file := tmp_path / "data/ann/patient.npy").parent.mkdir(parents=True)
    np.save(file, RAW)
    server = await start(token_file=tmp_path / "tokens", data_root=tmp_path / "data")
    ann, bob = [await server.client(token=token) for token in ("ann", "bob")]
    opened = await ann.open("patient.npy", name="private")
    await ann.keep([opened[2] + 1, opened], ["shared/plane", "shared/all"], lazy=True)
    tensors = [await bob.get("shared/plane"), await (await bob.get("shared/all")).keep("copy")]
    tensors += (await bob.snapshot("shared/")).values()
    np.save(file, RAW[:3])
    for tensor in tensors * 2:
        with pytest.raises(InvalidArgument, match=r"another tenant's file cannot be read \(FILE_CHANGED\)$"):
            await tensor.read()
    with pytest.raises(InvalidArgument, match=r"'patient\.npy' has changed"):
        await now(ann, "shared/plane")


async def test_more_rows_in_a_replacement_do_not_suit_through_another_derived_tensor_either(client):
    raw = await client.put(RAW[:2], name="raw")
    await raw.append(RAW[2:4])
    middle = await ((await client.get("raw")) + 0).keep("middle", lazy=True)
    top = await middle.max(0).keep("top", lazy=True)
    await raw.append(RAW[4:])
    assert_same(await top.read(), RAW[:4].max(0))
    await client.put(RAW, name="raw", replace=True)
    with pytest.raises(InvalidArgument, match="'middle', which no longer suits"):
        await top.read()


async def test_an_input_with_a_scale_for_each_row_may_grow(client):
    def quantized(rows):
        scales = Quantization(np.arange(32.0, 41)[rows], axis=0)
        return client.tensor(RAW[rows].astype("f4")).quantize(scales, "i1")

    raw = await quantized(slice(4)).keep("raw")
    expected, alias = await raw.dequantize().read(), await raw.keep("alias", lazy=True)
    await raw.append(quantized(slice(4, 9)))
    assert_same(await (await client.get("alias")).dequantize().read(), expected)
    await quantized(slice(1, 5)).keep("raw", replace=True)
    with pytest.raises(InvalidArgument, match="it has other scales"):
        await alias.read()


async def test_one_that_cannot_be_read_spoils_no_snapshot(client):
    gone = await client.put(RAW, name="gone")
    await client.keep({"broken": gone + 1, "whole": client.tensor(DARK) + 1}, prefix="group/", lazy=True)
    await gone.delete()
    snapshot = await client.snapshot("group/")
    assert_same(await snapshot["whole"].read(), DARK + 1)
    with pytest.raises(NotFound, match="'group/broken' is derived from a tensor, which is gone"):
        await snapshot["broken"].read()


async def test_those_that_it_holds_count_against_the_limits(start):
    server = await start(tenant_tensors=4)
    client, tenant = await server.client(), server.core.tokens.tenant("")
    first = await (client.tensor(DARK) + 1).keep("group/first", lazy=True)
    held = (await client.snapshot("group/"))["first"]
    await first.delete()
    await (held + 1).keep("second", lazy=True)
    with pytest.raises(ResourceExhausted, match="tenant_tensors"):
        await (held + 2).keep("third", lazy=True)
    await client.delete(await client.tensors())
    assert tenant.tensors == 0


async def test_it_and_its_arrays_lie_on_the_device_of_its_inputs(start, monkeypatch):
    devices = [(await open_devices("cpu", memory=64 * MIB))[0] for _ in range(2)]
    monkeypatch.setattr("clsched.service.server.open_devices", mock.AsyncMock(return_value=devices))
    client = await (await start()).client()
    for device in range(2):
        raw = await client.put(RAW, name=f"raw{device}", device=device)
        assert (await (client.tensor(DARK) + raw).keep(f"sum{device}", lazy=True)).device == device
    with pytest.raises(InvalidArgument, match="takes no device"):
        await raw.keep("elsewhere", lazy=True, device=0)


def test_a_loop_sees_writes_to_its_inputs(blocking):
    raw, rows = blocking.put(RAW, name="looped/raw"), []
    for row in (raw + 1).keep("looped/derived", lazy=True):
        rows.append(np.asarray(row))
        raw[-1].write(RAW[0])
    blocking.delete(blocking.tensors())
    assert_same(np.stack(rows), RAW[[*range(8), 0]] + 1)


async def test_an_old_zarr_reader_gets_no_shifted_rows(client):
    raw = await client.put(RAW[:2], name="raw", axes=[Axis("z", -1), Axis("y"), Axis("x")])
    await (raw + 0).keep("derived", lazy=True)
    async with serving(client) as site:
        spellings = set()
        for _ in range(40):
            array = await asyncio.to_thread(zarr.open_array, site.url("ome", "derived") + "/0", mode="r")
            spellings.add((array.chunks[-1], repr(array.metadata.chunk_key_encoding)))
            await raw.append(RAW[:1])
    assert len(spellings) == 40


async def check_stored(client):
    assert_same(await now(client, "deskewed"), skewed(RAW - DARK))
    assert_same(await now(client, "frozen"), (RAW[:4] - DARK) + 1)
    await (await client.get("raw")).append(RAW[:2])
    assert_same(await now(client, "deskewed"), skewed(np.vstack([RAW, RAW[:2]]) - DARK))
    assert (await client.get("corrected")).made_from == ("raw",)


async def make_stored(client):
    raw = await client.put(RAW[:4], name="raw", axes="zyx")
    corrected = await (raw - DARK).keep("corrected", lazy=True)
    await corrected.resample(SKEW, (4, 12, 40)).keep("deskewed", lazy=True)
    await ((await client.snapshot("corr"))["ected"] + 1).keep("frozen", lazy=True)
    await raw.append(RAW[4:])


async def test_they_outlive_a_restart_and_a_backup_and_leave_no_files(tmp_path):
    async with running(state_dir=tmp_path / "state") as server:
        await make_stored(client := await server.client())
        version = (await client.get("deskewed")).version
        await (client.tensor(DARK) + 1).keep("brief", lazy=True, ttl=0.01)
        await eventually(lambda: not server.engine.store.named(server.core.tokens.tenant(""), "brief"))
    assert back_up(tmp_path / "state", tmp_path / "copy").tensors == 4
    for folder in tmp_path / "state", tmp_path / "copy":
        async with running(state_dir=folder) as server:
            client = await server.client()
            assert (await client.get("deskewed")).version == version
            await check_stored(client)
            await client.delete(await client.tensors())
            await eventually(lambda folder=folder: not any((folder / "segments").iterdir()))
        async with running(state_dir=folder) as server:
            assert not server.engine.store._orphans


async def test_those_of_format_2_open(start, tmp_path):
    state = shutil.copytree(Path(__file__).parents[1] / "state-format-2-derived", tmp_path / "state")
    await check_stored(await (await start(state_dir=state)).client())


@pytest.mark.slow
async def test_a_plane_of_a_file_larger_than_the_device_reads_only_its_chunks(start, tmp_path):
    large = noise((64, 512, 512))
    zarr.create_array(tmp_path / "a.zarr", data=large, chunks=(4, 128, 128))
    server = await start(data_root=tmp_path, memory=12 * MIB)
    client = await server.client()
    derived = await ((await client.open("a.zarr")) / 2).keep("half", lazy=True)
    assert_same(await derived[9].read(), large[9] / 2)
    assert server.worker.bytes_uploaded <= large[:8].nbytes
    assert_same(await derived.T.read(), large.T / 2)


async def test_it_lies_on_the_server_of_its_named_inputs(start):
    async with connect([(await start()).address for _ in range(2)]) as client:
        places = {tensor.server: tensor for tensor in [await client.put(DARK, name=str(n)) for n in range(40)]}
        first, second = places.values()
        for number in range(4):
            derived = await (concatenate([first, await second.keep()]) + 1).keep(f"d{number}", lazy=True)
            assert derived.server == first.server
        assert_same(await now(client, "d3"), np.vstack([DARK, DARK]) + 1)
        with pytest.raises(InvalidArgument, match="must be on one server"):
            await concatenate([first, second]).keep("both", lazy=True)


def test_the_commands_list_get_and_remove_them(clsched, blocking, tmp_path):
    (blocking.put(RAW, name="raw") - blocking.put(DARK, name="dark")).keep("out/corrected", lazy=True)
    assert not clsched("ls", "out")
    assert clsched.printed.split()[-2:] == ["raw,", "dark"]
    assert not clsched("get", "out", "-o", tmp_path / "a.npz", "--index", "2")
    assert_same(np.load(tmp_path / "a.npz")["corrected"], (RAW - DARK)[2])
    assert not clsched("rm", "raw")
    assert "'raw', which is gone" in clsched("get", "out/corrected", "-o", tmp_path / "a.npy")
    assert not clsched("rm", "out/corrected")


async def test_zarr_readers_follow_it(client):
    await make_stored(client)
    async with serving(client) as site:

        def read():
            return zarr.open_group(site.url("zarr", "deskewed"), mode="r")["data"][...]

        assert_same(await asyncio.to_thread(read), skewed(RAW - DARK))
        await (await client.get("raw"))[1].write(RAW[0])
        assert_same(await asyncio.to_thread(read), skewed(RAW[[0, 0, *range(2, 9)]] - DARK))
