"""Cases for what a caller without a token can reach: the check of tokens, health, metrics, and bare ports."""

import asyncio
import contextlib
import gzip
import socket
import struct

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from prometheus_client.parser import text_string_to_metric_families

from clsched.wire import SERVICE
from tests.fuzz import calls, http
from tests.fuzz.requests import plausible_request
from tests.fuzz.session import HOST, TOKEN, Session, assert_typed
from tests.fuzz.spoiling import TEXTS, garble, spoil_some

_HEALTH = "/grpc.health.v1.Health"
_REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HTTP2_SETTINGS = bytes((0, 0, 0, 4, 0, 0, 0, 0, 0))
_WRONG_TOKENS = "", "Bearer", "Bearer ", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}0"
_WRONG_TOKENS += (f"Bearer {TOKEN.upper()}", "Bearer " + "x" * 4000)
_ACCEPTS = "*/*", "text/plain; version=0.0.4", "application/openmetrics-text; version=1.0.0; escaping=dots"
_ACCEPTS += ("application/openmetrics-text; version=x", "text/plain; version=", "text/plain;version=1.0.0;escaping")


async def token(session: Session) -> str:
    """A wrong token gets nothing from the main port, and the right one gets nothing but health from the health port."""
    rng = session.rng
    name = rng.choice(calls.METHODS)
    path = rng.choice((f"/{SERVICE}/{name}", f"/{SERVICE}/{name}", _REFLECTION, f"{_HEALTH}/../{SERVICE}/{name}"))
    request = plausible_request(name, rng, session.ports.grpc).SerializeToString()
    channel, header = session.channel, rng.choice(_WRONG_TOKENS)
    if rng.random() < 0.2:
        channel, header = session.health_channel, f"Bearer {TOKEN}"
    session.sent = path, header
    code, _ = await _first_reply(channel, path, [request], header)
    absent = channel is session.health_channel or path.startswith(_HEALTH)
    assert code == ("UNIMPLEMENTED" if absent else "UNAUTHENTICATED"), code
    return "right"


async def health(session: Session) -> str:
    rng = session.rng
    service, method = rng.choice(("", SERVICE, rng.choice(TEXTS))), rng.choice(("Check", "Watch"))
    raws = [health_pb2.HealthCheckRequest(service=service).SerializeToString()]
    if malformed := rng.random() < 0.3:
        raws = rng.choice(([garble(raws[0], rng)], [rng.randbytes(9)], [], raws * 2))
    session.sent = method, raws
    code, reply = await _first_reply(rng.choice((session.channel, session.health_channel)), f"{_HEALTH}/{method}", raws)
    if malformed:
        return code
    status = health_pb2.HealthCheckResponse.ServingStatus.Name(health_pb2.HealthCheckResponse.FromString(reply).status)
    unknown = ("NOT_FOUND", "UNKNOWN") if method == "Check" else ("OK", "SERVICE_UNKNOWN")
    if len(raws[0]) > 1024:
        unknown = "RESOURCE_EXHAUSTED", "UNKNOWN"
    assert (code, status) == (("OK", "SERVING") if service in ("", SERVICE) else unknown), (code, status)
    return "right"


async def reflection(session: Session) -> str:
    rng, request = session.rng, reflection_pb2.ServerReflectionRequest(file_containing_symbol=SERVICE)
    spoil_some(request, rng)
    session.sent = raw = garble(request.SerializeToString(), rng) if rng.random() < 0.3 else request.SerializeToString()
    code, reply = await _first_reply(session.channel, _REFLECTION, [raw], f"Bearer {TOKEN}")
    files = reflection_pb2.ServerReflectionResponse.FromString(reply).file_descriptor_response.file_descriptor_proto
    return "right" if files and b"SchedulerService" in files[0] else code


async def metrics(session: Session) -> str:
    rng = session.rng
    path = rng.choice(("/metrics", "/", "/metrics?name[]=clsched_clients", "/metrics?name[]=%ff&name[]=", "http://["))
    accept, encoding = rng.choice(_ACCEPTS), rng.choice(("gzip", "identity", "\xff"))
    head = f"GET {path} HTTP/1.1\r\nAccept: {accept}\r\nAccept-Encoding: {encoding}".encode("latin-1")
    if malformed := rng.random() < 0.3:
        head = http.spoil(head, rng)
    session.sent = head
    if malformed:  # An answer to a bad request line need not have a head.
        await _send(session, session.ports.metrics, head + b"\r\n\r\n")
        return "answered"
    reply = await http.exchange(session.ports.metrics, head + b"\r\n\r\n")
    assert reply.status < 500, reply
    if path not in ("/metrics", "/") or "openmetrics" in accept:
        return str(reply.status)
    assert sample(gzip.decompress(reply.body) if encoding == "gzip" else reply.body, "clsched_device_up") == 1
    return "right"


def sample(page: bytes, name: str) -> float:
    """The sum of a metric over its labels."""
    (family,) = (family for family in text_string_to_metric_families(page.decode()) if family.name == name)
    return sum(each.value for each in family.samples)


async def noise(session: Session) -> str:
    """Bytes of another protocol, or of none. The other cases show that the port goes on serving."""
    rng, ports = session.rng, session.ports
    start = rng.choice((b"", b"GET /", b"\x16\x03\x01", _HTTP2_PREFACE, _HTTP2_PREFACE + _HTTP2_SETTINGS))
    session.sent = port, data = rng.choice(ports), start + rng.randbytes(rng.choice((0, 1, 9, 100, 100_000)))
    await _send(session, port, data)
    return "sent"


async def _send(session: Session, port: int, data: bytes) -> None:
    """Then it either resets the connection, or ends its own half and waits for the server to end the other."""
    reader, writer = await asyncio.open_connection(HOST, port)
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    writer.write(data)
    with contextlib.suppress(OSError):
        if session.rng.random() < 0.5:
            await asyncio.sleep(session.rng.uniform(0, 0.005))
        else:
            writer.write_eof()
            await reader.read()
    writer.transport.abort()


async def _first_reply(channel: grpc.Channel, path: str, raws: list[bytes], header: str = "") -> tuple[str, bytes]:
    """Gives the call's code, and its first message."""
    call = channel.stream_stream(path)(iter(raws), metadata=[("authorization", header)] if header else [])
    try:
        return "OK", await asyncio.to_thread(next, call, b"")
    except grpc.RpcError as error:
        assert_typed(error.code().name, error.details())
        return error.code().name, b""
    finally:
        call.cancel()
