"""The web server as HTTP shows it: selections, errors, the secret, slow readers, and the two commands."""

import asyncio
import contextlib
import io
import json
import signal
import socket
import ssl
import urllib.request
from datetime import datetime

import numpy as np
import PIL.Image
import pytest
import trustme
import yarl
import zarr

from clsched.cli import main
from clsched.limits import MIB
from clsched.tasks import SharedCalls
from clsched.web import replies
from clsched_client import Cancelled, connect
from tests.support.arrays import assert_same, noise
from tests.support.browsing import AWKWARD_NAMES, SECRET, serving, web_process
from tests.support.servers import closed_port, eventually

VOLUME = noise((6, 20, 30))


@pytest.fixture
async def site(client):
    await client.put(VOLUME, name="t")
    async with serving(client) as site:
        yield site


def fetched(url, **options):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(**options))
    with opener.open(url) as response:
        return response.read()


def array_in(body):
    return np.load(io.BytesIO(body))


def picture_in(body):
    return np.asarray(PIL.Image.open(io.BytesIO(body)))


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("", VOLUME),
        ("index=2,::-3,5:9", VOLUME[2, ::-3, 5:9]),
        ("index=1,2,3", VOLUME[1, 2, 3]),
        ("index=...,0:0", VOLUME[..., 0:0]),
        ("downsample=6,1,1&method=max", VOLUME.max(0, keepdims=True)),
        ("index=1&downsample=4&method=stride", VOLUME[1, ::4, ::4]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_npy(site, query, expected):
    assert_same(array_in((await site.get(f"npy/t?{query}")).body), expected)


async def test_selections_take_every_name(client, site):
    for name in AWKWARD_NAMES:
        await client.put(VOLUME[0], name=name)
        assert_same(array_in((await site.get(site.url("npy", name, ""))).body), VOLUME[0])


async def test_png(client, site):
    response = await site.get("png/t?index=:,3:4&low=1000&high=50001")
    assert response.content_type == "image/png"
    np.testing.assert_array_equal(picture_in(response.body), np.rint((VOLUME[:, 3] - 1e3) / 49001 * 255).clip(0, 255))

    await client.put(np.array([[np.nan, -np.inf, 2], [3, 7, np.inf]], "bfloat16"), name="floats")
    assert picture_in((await site.get("png/floats")).body).tolist() == [[0, 0, 0], [51, 255, 255]]
    await client.put(photo := noise((5, 7, 3), "uint8") // 2, name="photo")
    np.testing.assert_array_equal(picture_in((await site.get("png/photo")).body), photo)


async def test_bad_requests_say_why_and_start_no_job(client, site):
    await client.tensor(np.uint8(1)).broadcast_to((8200, 8200)).keep("large")
    await client.put(noise((5,)), name="row")
    jobs = (await client.devices())[0].jobs
    for path, status, words in [
        ("npy/t?index=6", 400, "out of"),
        ("npy/t?index=__import__('os')", 400, "cannot read"),
        ("npy/t?index=::0", 400, "step"),
        ("npy/t?indx=0", 400, "no parameter 'indx'"),
        ("npy/t?downsample=a", 400, "must be integers"),
        ("npy/t?downsample=0", 400, "1 or more"),
        ("npy/t?downsample=2&method=median", 400, "'median'"),
        ("npy/t?method=max", 400, "needs downsample"),
        ("npy/large", 413, "over the limit of 64 MiB"),
        ("png/large?index=:5000,:5000", 413, "a picture's limit"),
        ("npy/none", 404, "'none'"),
        ("png/t", 400, "two axes"),
        ("png/t?index=0&low=5&high=5", 400, "less than"),
        ("png/t?index=0&low=nan", 400, "finite"),
        ("zarr/t.zarr/data/c/0/1/0", 400, "outside the grid"),
        ("zarr/t.zarr/data/c/0/0", 400, "outside the grid"),
        ("zarr/t.zarr/data/c/-1/0/0", 400, "a number for each axis"),
        (f"zarr/t.zarr/data/c/{'9' * 5000}/0/0", 400, "a number for each axis"),
        ("ome/t.zarr/7/c/0/0/0", 409, "this group has 0, 1"),
        ("ome/t.zarr/labels/zarr.json", 404, "this group has 0, 1"),
        ("ome/none.zarr/0/c/0/0/0", 409, "'none'"),
        ("ome/none.zarr/zarr.json", 404, "'none'"),
        ("ome/row.zarr/zarr.json", 400, "2 to 5 axes"),
        ("ome/t.zarr/.zattrs", 404, "Zarr v3"),
        ("zarr/t.zarr/data/.zarray", 404, "Zarr v3"),
        ("static/..%2Fapp.py", 404, "Not Found"),
    ]:
        response = await site.get(path)
        assert (response.status, response.content_type) == (status, "text/plain"), path
        assert words in response.body.decode()
        assert response.headers["Access-Control-Allow-Origin"] == "*"
        assert "ETag" not in response.headers
    assert (await site.get("zarr/t.zarr/data/c/0/0/0", "PUT")).status == 405
    assert (await client.devices())[0].jobs == jobs


@pytest.mark.parametrize("path", ["zarr/t.zarr/data/c/0/0/0", "ome/t.zarr/1/c/0/0/0", "ome/t.zarr/zarr.json", "npy/t"])
async def test_etags_are_strong_shared_and_follow_the_tensor(address, client, site, path):
    first = await site.get(path)
    known = {"If-None-Match": first.headers["ETag"]}
    assert known["If-None-Match"].startswith('"')
    async with connect(address) as other, serving(other) as twin:
        assert (await twin.get(path, **known)).status == 304
    head = await site.get(path, "HEAD")
    assert (head.body, head.content_length) == (b"", len(first.body))

    for change in (
        lambda tensor: tensor[0].write(VOLUME[1] // 3),
        lambda tensor: tensor.append(VOLUME[:2]),
        lambda tensor: client.put(VOLUME // 2, name="t", replace=True),
    ):
        await change(await client.get("t"))
        later = await site.get(path, **{"If-None-Match": first.headers["ETag"]})
        assert (later.status, later.body != first.body) == (200, True)
        first = later


async def test_nothing_is_served_without_the_secret(site):
    origin = site.root.removesuffix(f"{SECRET}/")
    for prefix in ("", "/", f"{SECRET[:-1]}/", f"{SECRET}0/", "%C3%A9/"):
        for path in ("", "static/main.js", "api/tensors", "npy/t", "zarr/t.zarr/zarr.json", "ome/t.zarr/0/c/0/0/0"):
            response = await site.get(origin + prefix + path)
            assert response.status == (409 if "/c/" in path else 404)
            assert response.body.startswith(b"nothing is here")
    for url in (site.root, site.root[:-1], f"{site.root}/"):
        page = await site.get(url)
        assert (page.content_type, page.headers["Referrer-Policy"]) == ("text/html", "no-referrer")
    assert (await site.get("npy/t", "OPTIONS")).headers["Access-Control-Allow-Methods"] == "GET, HEAD"


@pytest.mark.slow
async def test_a_server_that_is_down_is_no_missing_chunk(spawn):
    server = spawn()
    async with connect(server.address) as client, serving(client) as site:
        await client.put(VOLUME, name="t")
        server.process.kill()
        server.process.wait()
        paths = "ome/t.zarr/0/c/0/0/0", "zarr/t.zarr/zarr.json", "api/tensors"
        for response in await asyncio.gather(*map(site.get, paths)):
            assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (503, "*")


async def test_a_dropped_request_cancels_its_job(start):
    server = await start()
    client = await server.client()
    await client.put(VOLUME, name="t")
    async with serving(client) as site:
        with server.held(), site.ask_without_reading("ome/t.zarr/1/c/0/0/0") as reader:
            await server.queued(1)
            (job,) = server.engine.jobs
            reader.close()
            assert isinstance(await eventually(lambda: job.error), Cancelled)


async def test_a_tensor_that_is_replaced_under_a_request_is_read_anew(client, monkeypatch):
    await client.put(VOLUME, name="t")
    get, replacements = client.get, [VOLUME // 2]

    async def get_then_replace(name):
        old = await get(name)
        if replacements:
            await client.put(replacements.pop(), name=name, replace=True)
        return old

    monkeypatch.setattr(client, "get", get_then_replace)
    async with serving(client) as site:
        assert_same(array_in((await site.get("npy/t")).body), VOLUME // 2)


async def test_requests_share_look_ups_but_miss_no_change(client, site, monkeypatch):
    get, answers, gate = client.get, [], asyncio.Event()

    async def slow_get(name):
        answers.append(tensor := await get(name))
        await gate.wait()
        return tensor

    monkeypatch.setattr(client, "get", slow_get)
    names = SharedCalls(client.get)
    early = asyncio.create_task(names("t"))
    await eventually(lambda: answers)
    newer = await client.put(VOLUME // 2, name="t", replace=True)
    leaving, *late = [asyncio.create_task(names("t")) for _ in range(5)]
    await asyncio.sleep(0)
    leaving.cancel()
    gate.set()
    assert [tensor.version == newer.version for tensor in await asyncio.gather(early, *late)] == [False] + [True] * 4
    assert len(answers) == 2


def has_data(reader):
    with contextlib.suppress(BlockingIOError):
        return reader.recv(1, socket.MSG_PEEK)
    return False


async def test_slow_readers_hold_bounded_memory_and_let_viewers_pass(client, site, monkeypatch):
    monkeypatch.setattr(replies, "_BUDGET_BYTES", 64 * MIB)
    monkeypatch.setattr(replies, "_STALL_SECONDS", 3600)
    await client.put(noise((16, MIB), "uint8"), name="large")
    with contextlib.ExitStack() as stack:
        readers = [stack.enter_context(site.ask_without_reading("npy/large")) for _ in range(10)]
        for _ in range(3):
            await eventually(lambda: sum(bool(has_data(reader)) for reader in readers) >= 2)
            assert_same(array_in((await site.get("npy/t")).body), VOLUME)
            served = list(filter(has_data, readers))
            assert len(served) == 2
            for reader in served:
                readers.remove(reader)
                reader.close()


async def test_a_stalled_reader_loses_its_place(client, site, monkeypatch):
    monkeypatch.setattr(replies, "_BUDGET_BYTES", 32 * MIB)
    monkeypatch.setattr(replies, "_STALL_SECONDS", 0.05)
    await client.put(noise((16, MIB), "uint8"), name="large")
    with site.ask_without_reading("npy/large") as first:
        await eventually(lambda: has_data(first))
        with site.ask_without_reading("npy/large") as second:
            await eventually(lambda: has_data(second))


def test_the_web_command_with_tls_and_a_given_secret(address, blocking, tmp_path):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(trust := ssl.create_default_context())
    tensor = blocking.put(VOLUME, name="over-tls")
    flags = "--server", address, "--tls-cert", pem, "--tls-key", pem, "--hide-secret"
    with web_process("web", *flags, env={"CLSCHED_WEB_SECRET": SECRET}) as process:
        assert SECRET not in process.url
        assert_same(array_in(fetched(f"{process.url.replace('SECRET', SECRET)}npy/over-tls", context=trust)), VOLUME)
        process.terminate()
        assert process.wait() == 0
    tensor.delete()


@pytest.mark.slow
async def test_the_web_command_reloads_its_certificate(address, tmp_path):
    old, new, cert, key = trustme.CA(), trustme.CA(), tmp_path / "cert.pem", tmp_path / "key.pem"
    first, second = old.issue_cert("127.0.0.1"), new.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA)
    first.cert_chain_pems[0].write_to_path(cert)
    first.private_key_pem.write_to_path(key)

    def signed_by(authority):
        authority.configure_trust(trust := ssl.create_default_context())
        with contextlib.suppress(OSError):
            return bool(fetched(process.url, context=trust))

    with web_process("web", "--server", address, "--tls-cert", cert, "--tls-key", key) as process:
        second.cert_chain_pems[0].write_to_path(cert)  # Its key has not come yet.
        process.send_signal(signal.SIGHUP)
        await eventually(lambda: "reloading failed" in process.log_text())
        assert signed_by(old)
        second.private_key_pem.write_to_path(key)
        await eventually(lambda: '"reloaded"' in process.log_text())
        assert signed_by(new)

        expired = old.issue_cert("127.0.0.1", not_after=datetime(2020, 1, 2))
        expired.private_key_pem.write_to_path(key)
        expired.cert_chain_pems[0].write_to_path(cert)
        await eventually(lambda: "expired on 2020-01-02" in process.log_text())
        assert signed_by(new)


async def test_the_secret_stays_out_of_the_log(site, caplog):
    caplog.set_level("DEBUG", "clsched")
    caplog.set_level("DEBUG", "aiohttp")
    await site.get("npy/none")
    for path in ("npy/t HTTP/9", "npy/\x01", "x" * 10_000):
        with site.ask_without_reading(path) as reader:
            assert b" 400 " in await asyncio.get_running_loop().sock_recv(reader, 100)
    assert SECRET not in caplog.text


@pytest.mark.slow
def test_view_shows_each_tensor_of_a_file_that_exceeds_the_device(tmp_path):
    group, large = zarr.create_group(tmp_path / "scan.zarr"), noise((128, 512, 512))
    group.create_array("raw", data=large, chunks=(32, 128, 128), compressors=None)
    group.create_array("mask", data=VOLUME > 9)
    with web_process("view", tmp_path / "scan.zarr", env={"CLSCHED_MEMORY": "32MiB"}) as process:
        url = yarl.URL(process.url)
        assert (url.host, len(url.path)) == ("127.0.0.1", 34)
        assert [t["name"] for t in json.loads(fetched(f"{url}api/tensors"))["tensors"]] == ["scan/mask", "scan/raw"]
        assert_same(array_in(fetched(f"{url}npy/scan/raw?index=:,7")), large[:, 7])
        overview = zarr.open_group(f"{url}ome/scan/raw.zarr", mode="r")["2"][...]
        assert_same(overview, np.rint(large.reshape(32, 4, 128, 4, 128, 4).mean((1, 3, 5))).astype("u2"))
        process.terminate()
        assert (process.wait(), process.log_text()) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize("path", ["study/scan.npy", "study/../study/scan"])
def test_view_follows_links_out_of_the_files_folder(tmp_path, path):
    """git-annex and download caches keep each file as a link to a blob whose name tells nothing."""
    (blobs := tmp_path / "cache/blobs").mkdir(parents=True)
    (tmp_path / "study/scan").mkdir(parents=True)
    with (blobs / "whole").open("wb") as file:
        np.save(file, VOLUME)
    (tmp_path / "study/scan.npy").symlink_to(blobs / "whole")
    for number, plane in enumerate(VOLUME):
        PIL.Image.fromarray(plane).save(blobs / str(number), "TIFF")
        (tmp_path / f"study/scan/{number}.tif").symlink_to(blobs / str(number))
    with web_process("view", tmp_path / path) as process:
        assert_same(array_in(fetched(f"{process.url}npy/scan")), VOLUME)


def test_view_refuses_labels_of_another_shape(tmp_path, monkeypatch):
    monkeypatch.setenv("CLSCHED_DATA_ROOT", "")  # The command sets it, and later tests must not inherit that.
    np.save(tmp_path / "image.npy", VOLUME)
    np.save(tmp_path / "labels.npy", VOLUME[1:])
    with pytest.raises(SystemExit, match=r"labels are uint16\[5, 20, 30].*shape of the image"):
        main(["view", str(tmp_path / "image.npy"), "--labels", str(tmp_path / "labels.npy")])


@pytest.mark.slow
def test_view_passes_through_a_folder_that_it_may_not_list(tmp_path):
    (folder := tmp_path / "homes/mine").mkdir(parents=True)
    np.save(folder / "scan.npy", VOLUME)
    with contextlib.ExitStack() as stack:
        folder.parent.chmod(0o100)
        stack.callback(folder.parent.chmod, 0o700)
        process = stack.enter_context(web_process("view", folder / "scan.npy"))
        assert_same(array_in(fetched(f"{process.url}npy/scan")), VOLUME)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["web", "--listen", "0.0.0.0:0"], "open to other hosts"),
        (["web", "--listen", "8080"], "not an address"),
        (["web", "--secret", "short"], "16 to 256"),
        (["web", "--secret", ""], "16 to 256"),
        (["web", "--hide-secret"], "needs --secret"),
        (["web", "--tls-cert", "none.pem"], "needs both"),
        (["web", "--tls-cert", "none.pem", "--tls-key", "none.pem"], "none.pem: No such file or directory"),
        (["view", "none.npy"], "none.npy"),
        (["view", "--key", "raw"], "no file"),
        (["view", "--labels", "none.npy"], "no file"),
    ],
)
def test_the_commands_refuse(arguments, words):
    with pytest.raises(SystemExit, match=words):
        main([*arguments, *["--server", closed_port()] * (arguments[0] == "web")])
