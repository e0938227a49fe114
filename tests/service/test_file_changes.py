"""An opened file gives the version that was opened, or FILE_CHANGED, and nothing else counts as a change."""

import contextlib
import os
import shutil
import time

import numpy as np
import pytest
import tifffile
import zarr

from clsched_client import InvalidArgument
from tests.support.arrays import assert_same, noise
from tests.support.files import SAVERS
from tests.support.servers import running

ARRAY = noise((8, 200, 400), "i2")


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "root").mkdir()
    return root


@pytest.fixture
def session(root, tmp_path):
    @contextlib.asynccontextmanager
    async def session():
        async with running(state_dir=tmp_path / "state", data_root=root) as server:
            yield await server.client()

    return session


def remount(root):
    """Every file gets another inode, and keeps its time."""
    shutil.copytree(old := root.rename(root.with_name("old")), root)
    shutil.rmtree(old)


def chmod(root):
    for mode in (0o700, 0o755):
        for path in root.rglob("*"):
            path.chmod(mode)


@pytest.mark.parametrize("event", [remount, chmod])
async def test_what_leaves_the_bytes_alone_is_no_change(session, root, event):
    names = ["plain.npy", "scan.nii", "slices", "volume.zarr", "virtual.h5", "checkpoint"]
    for name in names:
        SAVERS[name](root / name, ARRAY)
    async with session() as client:
        tensors = [await client.open(name, name=name) for name in names]
        event(root)
        for tensor in tensors:
            assert_same(await tensor.read(), ARRAY)
    event(root)
    async with session() as client:
        for name in names:
            assert_same(await (await client.get(name)).read(), ARRAY)


@pytest.mark.parametrize("version", [2, 3])
async def test_neighbours_and_attributes_are_no_change(session, root, version):
    group = zarr.create_group(root / "a.zarr", zarr_format=version)
    image = group.create_array("image", data=np.concatenate([ARRAY, 0 * ARRAY]), chunks=(1, 200, 400))
    SAVERS["slices"](root / "slices", ARRAY)
    async with session() as client:
        tensors = [await client.open(name, name=name) for name in ("a.zarr", "slices")]
        group.create_array("mask", data=ARRAY > 0)
        image.attrs["note"] = group.attrs["note"] = "seen"
        for folder in ("slices", "a.zarr/image"):
            (root / folder / "notes.txt").touch()
        for tensor in tensors:
            assert_same(await tensor[:4].read(), ARRAY[:4])
    async with session() as client:
        assert_same(await (await client.get("a.zarr")).read(), image[...])
        image.attrs["scale_factor"] = 2
        tifffile.imwrite(root / "slices/slice8.TIF", ARRAY[0])
    async with session() as client:
        for name in ("a.zarr", "slices"):
            with pytest.raises(InvalidArgument, match="has changed"):
                await (await client.get(name)).read()


def rewrite(store, array):
    array[5] = 1


def delete(store, array):
    array[5] = 0


def create(store, array):
    array[7] = 1


def rename_older(store, array):
    shutil.rmtree(store / "c/5")
    (store.with_name("older.zarr") / "c/5").rename(store / "c/5")


def keep_times(store, array):
    times = {path: path.stat().st_mtime_ns for path in store.glob("c/*/0/0")}
    array[:7] = ARRAY[1:]
    for path, time_ns in times.items():
        os.utime(path, ns=(time_ns, time_ns))


@pytest.mark.parametrize("skew", [-120, 120])
@pytest.mark.parametrize("change", [rewrite, delete, create, rename_older, keep_times])
async def test_a_changed_chunk_is_noticed_by_no_clock(start, root, monkeypatch, change, skew):
    options = {"chunks": (1, 200, 400), "compressors": None}
    zarr.create_array(root / "older.zarr", data=ARRAY[::-1], **options)
    array = zarr.create_array(root / "a.zarr", data=np.concatenate([ARRAY[:7], 0 * ARRAY[:1]]), **options)
    now = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now() + skew * 10**9)
    tensor = await (await (await start(data_root=root)).client()).open("a.zarr")
    assert_same(await tensor[0].read(), ARRAY[0])
    change(root / "a.zarr", array)
    with pytest.raises(InvalidArgument, match="has changed"):
        await tensor.read()


async def test_another_file_with_the_same_size_and_time_is_a_change(start, root):
    mask = np.zeros((8, 512, 1024), "u1")
    for value, name in ((1, "a.npy"), (2, "b.npy")):
        mask[:, 200, 200] = value
        np.save(root / name, mask)
        os.utime(root / name, (0, 0))
    tensor = await (await (await start(data_root=root)).client()).open("a.npy")
    assert await tensor[0].max().read() == 1
    (root / "b.npy").replace(root / "a.npy")
    with pytest.raises(InvalidArgument, match="has changed"):
        await tensor[:, 200, 200].read()
