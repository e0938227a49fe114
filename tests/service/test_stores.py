"""Zarr in object stores: MinIO, and a web server that can be made to fail. Both are on loopback."""

import os
import shutil

import numpy as np
import pytest
import zarr
from aiohttp import web
from aiohttp.test_utils import TestServer as WebServer

from clsched.formats.buckets import spec_of
from clsched_client import Error, InvalidArgument, NotFound, PermissionDenied, Unavailable, connect
from tests.support.arrays import assert_same, noise
from tests.support.minio import SECRET, serving
from tests.support.servers import ServerProcess, command

ARRAY = noise((40, 50, 60), "u2")
ARRAY[:16] = 0
TOKEN = "a" * 16


@pytest.fixture
def files(tmp_path):
    """Some chunks are absent, since they hold only the fill value."""
    zarr.create_array(tmp_path / "lab/sharded.zarr", data=ARRAY, chunks=(8, 10, 10), shards=(16, 30, 30))
    zarr.create_array(tmp_path / "other/old.zarr", data=ARRAY, chunks=(16, 25, 30), zarr_format=2)
    group = zarr.create_group(tmp_path / "shared/group.zarr")
    for name in ("a", "deep/b"):
        group.create_array(name, data=ARRAY[20], chunks=(25, 60))
    return tmp_path


@pytest.fixture
async def minio(files):
    if not shutil.which("minio"):
        pytest.skip("MinIO is not installed")
    async with serving(files) as environment:
        yield environment


@pytest.fixture
async def site(files):
    """It answers with the status in `failing` for any path that ends so."""

    async def answer(request):
        status = next((status for end, status in server.failing.items() if request.path.endswith(end)), None)
        path = files / request.match_info["path"]
        return web.FileResponse(path) if path.is_file() and not status else web.Response(status=status or 404)

    (application := web.Application()).router.add_get("/{path:.*}", answer)
    async with WebServer(application, host="127.0.0.1") as server:
        server.failing = {}
        yield server


async def test_a_tenant_reads_its_own_prefix_and_the_shared_one(minio, spawn, tmp_path):
    (tmp_path / "tokens").write_text(f"lab {TOKEN}\n")
    flags = "--store", "cloud=s3://bucket/data", "--token-file", tmp_path / "tokens", "--state-dir", tmp_path / "state"
    with ServerProcess(*flags, env=minio) as server:
        async with connect(server.address, token=TOKEN) as client:
            tensor = await client.open("cloud://sharded.zarr", name="scan")
            assert_same(await tensor[:, 7].read(), ARRAY[:, 7])
            assert (await client.load_all("cloud://shared/group.zarr")).keys() == {"a", "deep/b"}
            for path in ("cloud://../other/old.zarr", "cloud://shared/%2e%2e/x", "s3://bucket/data/other/old.zarr"):
                with pytest.raises(PermissionDenied):
                    await client.open(path)
            with pytest.raises(NotFound, match="no Zarr store"):
                await client.open("cloud://other/old.zarr")
    async with connect(spawn(*flags, env=minio).address, token=TOKEN) as client:
        assert_same(await (await client.get("scan")).read(), ARRAY)


async def test_the_commands_take_a_url_and_show_no_credentials(minio, address, tmp_path):
    arguments = "run", "s3://bucket/data/other/old.zarr", "--max", "1", "-o", tmp_path / "a.npy", "--server", address
    assert command(*arguments, env=minio).returncode == 0
    assert_same(np.load(tmp_path / "a.npy"), ARRAY.max(1))
    refused = command(*arguments, env=minio | {"AWS_SECRET_ACCESS_KEY": f"{SECRET}-wrong"})
    assert "denies access" in refused.stderr
    assert "testing-" not in refused.stderr + refused.stdout


@pytest.mark.parametrize(
    ("status", "error"), [(403, PermissionDenied), (401, PermissionDenied), (429, Unavailable), (503, Unavailable)]
)
async def test_a_request_that_fails_is_never_a_fill_value(start, site, status, error, caplog):
    url = f"http://me:{SECRET}@127.0.0.1:{site.port}/other?signature={SECRET}"
    client = await (await start(stores={"web": url})).client()
    tensor = await client.open("web://old.zarr")
    site.failing["2.0.1"] = status
    with pytest.raises(error) as caught:
        await tensor.read()
    assert SECRET not in str(caught.value) + "".join(r.getMessage() for r in caplog.records if "aiohttp" not in r.name)
    site.failing.clear()
    assert_same(await tensor.read(), ARRAY)


@pytest.mark.parametrize("path", ["lab/sharded.zarr", "other/old.zarr"])
async def test_a_store_that_is_deleted_is_no_fill_value(start, site, files, path):
    client = await (await start(stores={"web": f"http://127.0.0.1:{site.port}"})).client()
    tensor = await client.open(f"web://{path}")
    shutil.rmtree(files / path)
    with pytest.raises(InvalidArgument, match="has changed"):
        await tensor[30].read()


async def test_a_level_may_lie_deeper_and_be_written_again(start, site, files):
    levels = [{"axes": [{"name": name} for name in "zyx"], "datasets": [{"path": "s0/image"}]}]
    group = zarr.create_group(files / "a.zarr", attributes={"ome": {"multiscales": levels}})
    array = group.create_array("s0/image", data=ARRAY)
    client = await (await start(stores={"web": f"http://127.0.0.1:{site.port}"})).client()
    for values in ARRAY, ARRAY[::-1]:
        array[...] = values
        assert_same(await (await client.open("web://a.zarr")).read(), values)


async def test_an_object_that_changes_or_is_too_long_is_an_error(start, site, files):
    client = await (await start(stores={"web": f"http://127.0.0.1:{site.port}"})).client()
    large = noise((4, 2048, 1024))
    stored = zarr.create_array(files / "large.zarr", data=large, chunks=(1, 2048, 1024), shards=large.shape)
    opened = await client.open("web://large.zarr")
    assert_same(await opened[0].read(), large[0])
    stored[3] = 5
    with pytest.raises(InvalidArgument, match="has changed"):
        await opened.read()
    assert (await (await client.load("web://large.zarr"))[3].read() == 5).all()
    (files / "other/old.zarr/1.0.0").write_bytes(bytes(10**6))
    with pytest.raises(Error, match="should have"):
        await client.load("web://other/old.zarr")


def test_no_default_asks_a_cloud_for_credentials(monkeypatch, tmp_path):
    """These only describe the stores, and open none."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert spec_of("s3://bucket/a")["aws_credentials"] == {"type": "anonymous"}
    assert spec_of("gs://bucket/a")["driver"] == "http"
    for url in ("file:///etc", "s3://", "bucket"):
        with pytest.raises(InvalidArgument, match="begins with"):
            spec_of(url)
