"""Tokens and certificates that change under a running server."""

import asyncio
import signal
import socket
import ssl
from datetime import UTC, datetime, timedelta

import grpc
import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from clsched.service import certificates, reloading
from clsched.wire import clsched_pb2 as pb
from clsched_client import TLS, InvalidArgument, ResourceExhausted, Unauthenticated, connect
from tests.support.arrays import assert_same, noise
from tests.support.messages import bearer
from tests.support.servers import as_client, eventually

ARRAY = noise((900, 700))


class Secret:
    """A folder of files that are swapped together, as Kubernetes does it."""

    def __init__(self, path):
        self.path, self._versions = path, 0

    def swap(self, tokens, authority):
        self._versions += 1
        (folder := self.path.with_name(f"version{self._versions}")).mkdir()
        (folder / "tokens").write_text(tokens)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "tls")
        (link := self.path.with_name("link")).symlink_to(folder)
        link.replace(self.path)


async def test_a_token_and_a_certificate_rotate_under_load(start, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(reloading, "POLL_SECONDS", 0.02)
    secret, authorities = Secret(tmp_path / "secret"), [trustme.CA(), trustme.CA()]
    old_tls, new_tls = (TLS(each.cert_pem.bytes()) for each in authorities)
    secret.swap("lab old\nlab steady\n", authorities[0])
    server = await start(token_file=secret.path / "tokens", tls_cert=secret.path / "tls", tls_key=secret.path / "tls")
    both = TLS(old_tls.ca + new_tls.ca)
    revoked, steady = await server.client(token="old", tls=old_tls), await server.client(token="steady", tls=both)
    tensor, reads = await steady.put(ARRAY, name="t"), []
    unnamed = await revoked.put(ARRAY)

    async def load():
        while True:
            assert_same(await tensor.T.read(), ARRAY.T)
            reads.append(1)

    loading = asyncio.ensure_future(load())
    secret.swap("lab new memory=2MiB\nlab steady\n", authorities[1])
    await eventually(lambda: len(server.engine.store) == 1)
    with pytest.raises(Unauthenticated):
        await unnamed.read()
    renewed = await server.client(token="new", tls=new_tls)
    assert_same(await (await renewed.get("t")).read(), ARRAY)
    with pytest.raises(ResourceExhausted, match="tenant_memory"):
        await renewed.put(ARRAY)

    (secret.path / "tokens").write_text("lab\n")
    (secret.path / "tls").write_text("not a certificate")
    await eventually(lambda: sum("reloading failed" in message for message in caplog.messages) == 2)
    await server.client(token="new", tls=new_tls)
    done = len(reads)
    await eventually(lambda: len(reads) > done + 2 or loading.done())
    assert not loading.done(), loading.exception()
    loading.cancel()


async def test_a_revoked_token_ends_its_open_streams_and_no_others(start, tmp_path):
    (tokens := tmp_path / "tokens").write_text("lab old\nlab new\n")
    server = await start(token_file=tokens)
    old, new = (server.stub.Pipeline(metadata=bearer(token) + as_client("one")) for token in ("old", "new"))
    request = pb.PipelineRequest(jobs=[pb.Job(id=1)])
    for stream in (old, new):
        await stream.write(request)
        await stream.read()
    tokens.write_text("lab new\n")
    server.server.reloader.reload()
    assert (await old.code()).name == "UNAUTHENTICATED"
    await new.write(request)
    assert (await new.read()).updates[0].failure.code == "INVALID_ARGUMENT"


async def test_busy_clients_are_told_that_their_token_was_revoked(start, tmp_path):
    (tokens := tmp_path / "tokens").write_text("lab token0\n")
    server = await start(token_file=tokens)

    async def read_until_refused(tensor, reads):
        with pytest.raises(Unauthenticated):
            while True:
                reads.append(await tensor[len(reads) % 900].read())

    for turn in range(25):
        tensor, reads = await (await server.client(token=f"token{turn}")).put(ARRAY), []
        loops = asyncio.gather(*(read_until_refused(tensor, reads) for _ in range(4)))
        await eventually(reads.__len__)
        tokens.write_text(f"lab token{turn + 1}\n")
        server.server.reloader.reload()
        await loops
        await eventually(lambda: not len(server.engine.store))


async def test_commenting_out_the_last_token_revokes_it_but_an_empty_file_does_not(start, tmp_path, caplog):
    (tokens := tmp_path / "tokens").write_text("lab old\n")
    server = await start(token_file=tokens)
    channel = grpc.aio.insecure_channel(server.address)
    reflection = ServerReflectionStub(channel).ServerReflectionInfo(metadata=bearer("old"))
    tokens.write_text("")
    server.server.reloader.reload()
    await eventually(lambda: any("reloading failed" in message for message in caplog.messages))
    await reflection.write(ServerReflectionRequest(list_services=""))
    assert (await reflection.read()).list_services_response.service

    tensor = await (await server.client(token="old")).put(ARRAY)
    tokens.write_text("# lab old\n")
    server.server.reloader.reload()
    await eventually(lambda: not len(server.engine.store))
    with pytest.raises(Unauthenticated):
        await tensor.read()
    await reflection.write(ServerReflectionRequest(list_services=""))
    assert (await reflection.code()).name == "UNAUTHENTICATED"
    await channel.close()


@pytest.mark.parametrize(
    ("key", "days", "cause"),
    [
        (ed25519.Ed25519PrivateKey.generate(), 9, "key is RSA, or ECDSA"),
        (ec.generate_private_key(ec.SECP521R1()), 9, "key is RSA, or ECDSA"),
        (ec.generate_private_key(ec.SECP256R1()), -1, "expired on"),
    ],
)
async def test_a_certificate_that_clients_would_refuse_replaces_no_good_one(start, tmp_path, caplog, key, days, cause):
    good = self_signed(file := tmp_path / "tls", rsa.generate_private_key(65537, 2048), 9)
    server = await start(tls_cert=file, tls_key=file)
    self_signed(file, key, days)
    server.server.reloader.reload()
    await eventually(lambda: any(cause in getattr(record, "error", "") for record in caplog.records))
    assert await (await server.client(tls=good)).tensors() == []

    await start(tls_cert=file, tls_key=file)
    assert any(cause in message for message in caplog.messages)


async def test_a_certificate_from_the_future_waits_for_its_time(start, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "clsched")
    monkeypatch.setattr(reloading, "POLL_SECONDS", 0.02)
    old = self_signed(file := tmp_path / "tls", ec.generate_private_key(ec.SECP256R1()), 9, age=5)
    server = await start(tls_cert=file, tls_key=file)
    server.server.reloader.reload()
    await eventually(lambda: "reloaded" in caplog.messages)
    monkeypatch.setattr(certificates, "datetime", ThreeDaysBehind)
    new = self_signed(file, ec.generate_private_key(ec.SECP256R1()), 9)
    await eventually(lambda: any("not valid before" in getattr(record, "error", "") for record in caplog.records))
    assert await (await server.client(tls=old)).tensors() == []

    monkeypatch.setattr(certificates, "datetime", datetime)
    await eventually(lambda: caplog.messages.count("reloaded") == 2)
    assert await (await server.client(tls=new)).tensors() == []
    assert sum("not valid before" in getattr(record, "error", "") for record in caplog.records) == 1


def test_a_certificate_that_has_become_valid_counts_as_good(tmp_path, monkeypatch):
    key = ec.generate_private_key(ec.SECP256R1())
    self_signed(file := tmp_path / "tls", key, 9)
    with monkeypatch.context() as early:
        early.setattr(certificates, "datetime", ThreeDaysBehind)
        loaded = certificates.HttpsCertificates(file, file)
    self_signed(file, key, -1)
    with pytest.raises(InvalidArgument, match="expired on"):
        loaded.load()


class ThreeDaysBehind(datetime):
    @classmethod
    def now(cls, zone):
        return datetime.now(zone) - timedelta(3)


def self_signed(file, key, days, age=2):
    name, now = x509.Name.from_rfc4514_string("CN=server"), datetime.now(UTC)
    span = now - timedelta(age), now + timedelta(days)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *span)
    digest = None if isinstance(key, ed25519.Ed25519PrivateKey) else hashes.SHA256()
    cert = builder.sign(key, digest).public_bytes(Encoding.PEM)
    file.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()) + cert)
    return TLS(cert, server_name="server")


async def test_sighup_reloads(spawn, tmp_path):
    (tokens := tmp_path / "tokens").write_text("lab old\n")
    server = spawn("--token-file", tokens)
    tokens.write_text("lab new\n")
    server.process.send_signal(signal.SIGHUP)
    await server.logged("reloaded")
    async with connect(server.address, token="new") as client:
        assert await client.tensors() == []


@pytest.mark.slow
async def test_a_storm_of_handshakes_outlasts_new_certificates_on_every_listener(spawn, tmp_path):
    secret, authorities = Secret(tmp_path / "secret"), [trustme.CA() for _ in range(3)]
    secret.swap("", authorities[0])
    tls, second = secret.path / "tls", f"unix:{tmp_path}/socket"
    server = spawn("--tls-cert", tls, "--tls-key", tls, "--listen", second)
    context = ssl.create_default_context(cadata="".join(each.cert_pem.bytes().decode() for each in authorities))
    context.set_alpn_protocols(["h2"])

    def storm():
        for number in range(1000):
            with socket.create_connection(("127.0.0.1", server.address.rpartition(":")[2])) as connection:
                if number % 8 == 0:
                    context.wrap_socket(connection, server_hostname="127.0.0.1").close()

    for reloads, authority in enumerate(authorities[1:], 1):
        storms = asyncio.gather(*(asyncio.to_thread(storm) for _ in range(8)))
        secret.swap("", authority)
        server.process.send_signal(signal.SIGHUP)
        await storms
        await eventually(lambda least=reloads: server.log_text().count('"reloaded"') >= least)
    for address in (server.address, second):
        async with connect(address, tls=TLS(authorities[-1].cert_pem.bytes(), server_name="127.0.0.1")) as client:
            assert await client.tensors() == []
