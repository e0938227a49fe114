import contextlib
import signal
import socket
import struct
import urllib.request
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from clsched.limits import Limits
from clsched.service import standard
from clsched.service.auth import Tokens
from clsched.service.settings import Settings
from clsched.wire import SERVICE
from clsched.wire import clsched_pb2 as pb
from clsched_client import (
    TLS,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
    connect,
)
from tests.support.arrays import assert_same, noise
from tests.support.messages import bearer, upload
from tests.support.servers import as_client, closed_port, eventually

ARRAY = noise((20, 30))
METHODS = pb.DESCRIPTOR.services_by_name["SchedulerService"].methods
PATHS = [f"/{SERVICE}/{method.name}" for method in METHODS] + [
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
]


@pytest.fixture
def tokens(tmp_path):
    text = "\ufeff# tenant token\r\nann ann-secret publish=true\r\n\r\nann  ann-reader\r\n"
    text += "bob\tbob-secret memory=4KiB tensors=2  # a note\r\n"
    (tmp_path / "tokens").write_bytes(text.encode())
    return tmp_path / "tokens"


@pytest.fixture
def pki(tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1", "node.test")
    files = {
        "tls_cert": certificate.cert_chain_pems[0],
        "tls_key": certificate.private_key_pem,
        "tls_client_ca": authority.cert_pem,
    }
    for name, pem in files.items():
        pem.write_to_path(tmp_path / name)
    return authority, {name: tmp_path / name for name in files}


def identity(authority):
    certificate = authority.issue_cert("client.test")
    return certificate.cert_chain_pems[0].bytes(), certificate.private_key_pem.bytes()


async def outcome(channel, path, request=b"", metadata=()):
    """The status code and the replies."""
    call = channel.unary_stream(path)(request, metadata=metadata, timeout=30)
    try:
        return "OK", [reply async for reply in call]
    except grpc.aio.AioRpcError as error:
        return error.code().name, []


async def test_every_call_but_health_needs_a_token(start, tokens, pki):
    authority, files = pki
    server = await start(token_file=tokens, tls_cert=files["tls_cert"], tls_key=files["tls_key"])
    async with grpc.aio.secure_channel(
        server.address, grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    ) as channel:
        for path in PATHS:
            for metadata in (
                (),
                bearer("wrong"),
                bearer("ann-secre"),
                bearer(""),
                [("authorization", "Basic ann-secret")],
            ):
                assert await outcome(channel, path, metadata=metadata) == ("UNAUTHENTICATED", []), path
            assert (await outcome(channel, path, metadata=bearer("ann-secret")))[0] != "UNAUTHENTICATED"
        assert (await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())).status == 1
    with pytest.raises(Unauthenticated, match="needs a token"):
        await server.client(tls=TLS(files["tls_client_ca"]))
    client = await server.client(token="bob-secret", tls=TLS(files["tls_client_ca"], server_name="node.test"))
    assert_same(await client.tensor(ARRAY).T.read(), ARRAY.T)


async def test_mutual_tls(start, pki):
    (authority, files), stranger = pki, trustme.CA()
    server, ca = await start(**files), authority.cert_pem.bytes()
    for root, (cert, key) in (
        (ca, (None, None)),
        (ca, identity(stranger)),
        (stranger.cert_pem.bytes(), identity(authority)),
    ):
        async with grpc.aio.secure_channel(server.address, grpc.ssl_channel_credentials(root, key, cert)) as channel:
            assert {(await outcome(channel, path))[0] for path in PATHS} == {"UNAVAILABLE"}
    with pytest.raises(Unavailable, match=server.address):
        await server.client()
    array = noise((3, 1 << 20))
    assert_same(await (await (await server.client(tls=TLS(ca, *identity(authority)))).put(array)).read(), array)


@pytest.mark.slow
@pytest.mark.parametrize("listen", ["tcp", "unix"])
async def test_a_client_is_told_when_it_and_the_server_disagree_on_tls(start, pki, tmp_path, listen):
    authority, files = pki
    secure, plain = ((f"unix:{tmp_path}/{n}" if listen == "unix" else "127.0.0.1:0",) for n in range(2))
    with pytest.raises(Unavailable, match="needs TLS"):
        await (await start(listen=secure, **files)).client()
    with pytest.raises(Unavailable, match="does not use TLS"):
        await (await start(listen=plain)).client(tls=TLS(authority.cert_pem.bytes()))
    with pytest.raises(Unavailable) as raised:
        await connect(closed_port())
    assert "TLS" not in str(raised.value)


def mentions_a_tensor(message):
    inner = [field.message_type for field in message.fields if field.message_type]
    return message.name == "TensorRef" or any(map(mentions_a_tensor, inner))


async def test_another_tenants_handle_does_not_exist_on_any_call(start, tokens):
    server = await start(token_file=tokens)
    ann = await server.client(token="ann-secret")
    secrets = await ann.put(ARRAY, name="private"), await ann.put(ARRAY)
    # Bob even knows the tensors' ids, and Ann's client id.
    metadata = [*bearer("bob-secret"), *as_client(next(iter(server.engine.clients._known.values())).id)]
    async with grpc.aio.insecure_channel(server.address) as channel:
        for ref in (pb.TensorRef(name="private"), *(tensor._handle.ref for tensor in secrets)):
            job = pb.Job(id=1, inputs=[{"resident": ref}])
            fields = {"job": job, "jobs": [job], "ref": ref, "refs": [ref], "deletions": [{"id": 2, "ref": ref}]}
            fields["namings"] = [{"source": ref, "keep": {"name": "stolen"}}]
            fields["derivations"] = [{"inputs": [ref], "keep": {"name": "stolen"}}]
            for method in METHODS:
                if not (given := {key: fields[key] for key in fields.keys() & method.input_type.fields_by_name}):
                    assert not mentions_a_tensor(method.input_type), f"{method.name} has nothing to refuse"
                request = getattr(pb, method.input_type.name)(**given).SerializeToString()
                code, replies = await outcome(channel, f"/{SERVICE}/{method.name}", request, metadata)
                if method.name == "Pipeline":
                    updates = (update for reply in replies for update in pb.PipelineResponse.FromString(reply).updates)
                    (code,) = (update.failure.code for update in updates if update.job_id == job.id)
                elif method.name == "ListTensors":
                    assert replies == [b""]
                assert code == "NOT_FOUND" or not given or (method.name == "DeleteTensors" and ref.id), method.name
    for tensor in secrets:
        assert_same(await tensor.read(), ARRAY)


async def test_names_files_and_quotas_belong_to_a_tenant(start, tokens, tmp_path):
    for folder in ("ann", "bob", "shared"):
        (tmp_path / folder).mkdir()
    np.save(tmp_path / "ann/own.npy", ARRAY)
    np.save(tmp_path / "shared/atlas.npy", ARRAY)
    (tmp_path / "bob/link.npy").symlink_to(tmp_path / "ann/own.npy")
    server = await start(token_file=tokens, data_root=tmp_path)
    ann, reader, bob = [await server.client(token=token) for token in ("ann-secret", "ann-reader", "bob-secret")]

    await ann.load("own.npy", name="same")
    await bob.put(ARRAY[0], name="same")
    await ann.load("shared/atlas.npy", name="shared/atlas")
    assert [(t.name, t.ndim) for t in await bob.tensors()] == [("same", 1), ("shared/atlas", 2)]
    assert_same(await (await bob.get("shared/atlas")).T.read(), ARRAY.T)
    assert (await reader.get("same")).ndim == 2
    for client in (reader, bob):
        for write in (
            client.put(ARRAY, name="shared/atlas", replace=True),
            (await client.get("shared/atlas")).delete(),
        ):
            with pytest.raises(PermissionDenied, match="publish=true"):
                await write

    assert await bob.inspect("shared/atlas.npy")
    with pytest.raises(NotFound):
        await bob.load("own.npy")
    for path in (
        "../ann/own.npy",
        "../ann/absent.npy",
        "shared/../ann/own.npy",
        "link.npy",
        "../tokens",
        tmp_path / "ann/own.npy",
    ):
        with pytest.raises(PermissionDenied):
            await bob.load(path)

    with pytest.raises(ResourceExhausted, match="tenant_memory=4096"):
        await bob.put(np.zeros(4090, "u1"))
    await ann.put(np.zeros(10_000, "u1"))


async def test_recycled_memory_never_shows_anothers_bytes(start, tokens):
    """An upload that skips some of its bytes is the one way to ask for memory without writing all of it."""
    server = await start(token_file=tokens)
    ann, secret = await server.client(token="ann-secret"), np.full(2048, 0x5A, "u1")
    await ann.tensor(secret).flip().read()
    assert server.worker.pool.idle
    job = pb.Job(inputs=[{"streamed": {"shape": [2048], "dtype": "uint8"}}])
    for offsets in ((0,), (0, 0), (0, 512), (1024, 1024)):
        messages = [
            pb.UploadRequest(job=job),
            *(pb.UploadRequest(data=bytes(1024), offset=offset) for offset in offsets),
        ]
        with pytest.raises(grpc.aio.AioRpcError, match="INVALID_ARGUMENT"):
            await upload(server, messages, metadata=bearer("bob-secret"))
    bob = await server.client(token="bob-secret")
    assert not (await bob.tensor(np.zeros(1, "u1")).pad((2000, 47)).read()).any()


async def test_logs_hold_no_token_and_keep_names_as_text(spawn, tokens):
    server, name = spawn("--token-file", tokens, "--log-level", "debug"), 'a\n{"level": "error"}\x1b[2J'
    with pytest.raises(Unauthenticated):
        await connect(server.address, token="wrong-secret")
    async with connect(server.address, token="ann-secret") as client:
        await client.put(ARRAY, name=name)
        with pytest.raises(Exception, match="already named"):
            await client.put(ARRAY, name=name)
    server.process.send_signal(signal.SIGTERM)
    await eventually(lambda: server.process.poll() is not None)
    assert [entry["code"] for entry in server.log() if "job" in entry] == ["OK", "ALREADY_EXISTS"]
    assert "secret" not in server.log_text()
    assert "\x1b" not in server.log_text()


@pytest.mark.parametrize(
    "text", ["", "s3cret", "a s3cret\nb s3cret", "shared s3cret", "../a s3cret", "a b s3cret", "a b memory=s3cret"]
)
def test_a_bad_token_file_is_refused_without_quoting_a_token(tmp_path, text):
    (tmp_path / "tokens").write_text(text)
    with pytest.raises(InvalidArgument, match="tokens") as raised:
        Tokens(tmp_path / "tokens", Limits())
    assert "s3cret" not in str(raised.value)


def test_listening_beyond_loopback_needs_tls_and_credentials():
    tls, tokens = {"tls_cert": Path("c"), "tls_key": Path("k")}, {"token_file": Path("t")}
    for address in ("0.0.0.0:1", "[::]:1", "node:1"):
        for options in ({}, tls, tokens):
            with pytest.raises(InvalidArgument, match="--insecure"):
                Settings(listen=("127.0.0.1:1", address), **options)
        for options in (tls | tokens, tls | {"tls_client_ca": Path("a")}, {"insecure": True}):
            assert Settings(listen=(address,), **options).listen == (address,)


@pytest.mark.parametrize("limit", ["calls", "clients"])
async def test_one_tenant_cannot_lock_another_out(start, tokens, limit):
    server = await start(token_file=tokens, **{limit: 16})
    calls = [server.stub.Pipeline(metadata=[*bearer("ann-secret"), *as_client(f"c{n}")]) for n in range(16)]
    await eventually(lambda: sum(call.done() for call in calls) == 4)
    assert_same(await (await server.client(token="bob-secret")).tensor(ARRAY[0]).read(), ARRAY[0])


async def test_health_watches_are_bounded(start, tokens):
    async with grpc.aio.insecure_channel((await start(token_file=tokens)).address) as channel:
        watches = [health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest()) for _ in range(260)]
        await eventually(lambda: sum(watch.done() for watch in watches) == 4)


async def test_a_health_watch_cannot_hold_a_long_request(start, tokens):
    async with grpc.aio.insecure_channel((await start(token_file=tokens)).address) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(service="x" * 2000))
        assert await watch.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("request_sent", ["malformed", "none", "never"])
@pytest.mark.parametrize("method", ["Check", "Watch"])
async def test_a_bad_health_call_is_refused_and_not_logged(start, tokens, monkeypatch, caplog, method, request_sent):
    if request_sent == "never":
        monkeypatch.setattr(standard, "_REQUEST_SECONDS", 0.01)
    async with grpc.aio.insecure_channel((await start(token_file=tokens)).address) as channel:
        requests = {"malformed": iter([b"\xff"]), "none": iter([]), "never": None}[request_sent]
        call = channel.stream_stream(f"/grpc.health.v1.Health/{method}")(requests)
        assert await call.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert not caplog.records


async def test_idle_and_reset_connections_to_the_metrics_port_cost_little(spawn):
    server = spawn("--metrics", "127.0.0.1:0")
    address, process = (await server.logged("serving metrics"))["address"], psutil.Process(server.process.pid)
    threads, descriptors = process.num_threads(), process.num_fds()
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            idle = stack.enter_context(socket.create_connection(("127.0.0.1", address.rpartition(":")[2])))
            idle.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # Closing will reset it.
        page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}/metrics").read()
        assert b"clsched_device_up" in page
        assert process.num_fds() < descriptors + 150
    await eventually(lambda: process.num_threads() < threads + 5 and process.num_fds() < descriptors + 5)
    assert {entry["level"] for entry in server.log()} == {"info"}
