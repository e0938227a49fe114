"""One server, as one client sees it: its channels, its lease and its unary calls."""

import asyncio
import contextlib
import os
import ssl
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from clsched.errors import Cancelled, Error, InvalidArgument, Unavailable
from clsched.limits import MIB, Limits
from clsched.tasks import SharedCalls, peer_timeout
from clsched.tensor import MAX_BYTES
from clsched.wire import CLIENT_HEADER, FIXED_WINDOW, KEEPALIVE_MS, SERVICE
from clsched.wire import clsched_pb2 as pb
from clsched.wire.pacer import Pacer
from clsched.wire.status import from_status
from clsched_client._transport.lease import BUSY_SECONDS, Lease

Pem = bytes | str | os.PathLike[str]

# gRPC's attempt to restart itself in a forked child aborts that child at times, even one that never uses it.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

_OPTIONS = [
    *FIXED_WINDOW,
    ("grpc.enable_http_proxy", 0),  # http_proxy would divert loopback too
    ("grpc.use_local_subchannel_pool", 1),  # or all channels would share one TCP connection
    ("grpc.max_receive_message_length", 64 * MIB),
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", KEEPALIVE_MS),
    ("grpc.http2.ping_timeout_ms", KEEPALIVE_MS),
    ("grpc.keepalive_permit_without_calls", 1),  # so that an idle connection that has died is replaced before its use
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.min_reconnect_backoff_ms", 3000),  # despite its name, the time that one attempt to connect may take
]
WRITE_ERRORS = asyncio.InvalidStateError, grpc.aio.AioRpcError, grpc.aio.InternalError
"""What writing to a call that has ended raises. The call's status tells the cause."""

_BROKEN = "UNAVAILABLE", "CANCELLED", "UNKNOWN", "INTERNAL"
_FAREWELL_SECONDS = 2
_UNARY_CALLS = 32


@dataclass(frozen=True)
class TLS:
    """How to check the server, and the certificate to show it. Each is PEM as bytes, or the path of a file."""

    ca: Pem | None = None
    """By default, gRPC's own roots."""
    cert: Pem | None = None
    key: Pem | None = field(default=None, repr=False)
    server_name: str | None = None
    """The name in the server's certificate, if it is not the address's."""

    @staticmethod
    def from_environment(on: bool = False, *given: Pem | None) -> "bool | TLS":
        """A value for `tls`. The commands' variables stand in for fields that are not given. Any field implies `on`."""
        names = "CLSCHED_TLS_CA", "CLSCHED_CLIENT_CERT", "CLSCHED_CLIENT_KEY", "CLSCHED_SERVER_NAME"
        fields: list[Any] = [own or os.environ.get(name) or None for name, own in zip_longest(names, given)]
        on = on or os.environ.get("CLSCHED_TLS", "").lower() not in ("", "0", "false", "f", "no", "n", "off")
        return TLS(*fields) if any(fields) else on


class Dialer:
    """What is the same for all of a client's connections."""

    def __init__(self, token: str | None, tls: bool | TLS) -> None:
        if token is not None and not (isinstance(token, str) and token.isascii() and token.strip().isprintable()):
            raise InvalidArgument("the token must be printable ASCII text")
        bearer = [("authorization", f"Bearer {token.strip()}")] if token else []
        self.metadata = (CLIENT_HEADER, os.urandom(12).hex()), *bearer
        self.pacer = Pacer()
        self._tls = TLS() if tls is True else tls or None
        if self._tls:
            if (self._tls.cert is None) != (self._tls.key is None):
                raise InvalidArgument("a client certificate needs both cert and key")
            self._credentials = grpc.ssl_channel_credentials(*map(_pem, (self._tls.ca, self._tls.key, self._tls.cert)))

    def channel(self, api: Any, address: str, host: str | None) -> Any:
        """`api` is grpc or grpc.aio. `host` is the DNS name that the address came from, which proxies route by."""
        if not self._tls:
            authority = [("grpc.default_authority", f"{host}:{address.rpartition(':')[2]}")] if host else []
            return api.insecure_channel(address, _OPTIONS + authority)
        override = [("grpc.ssl_target_name_override", name)] if (name := self._tls.server_name or host) else []
        return api.secure_channel(address, self._credentials, _OPTIONS + override)


def _pem(source: Pem | None) -> bytes | None:
    try:
        return source if source is None or isinstance(source, bytes) else Path(source).read_bytes()
    except OSError as error:
        raise InvalidArgument(f"cannot read a TLS file: {error.strerror}; give a path, or PEM as bytes") from None


class Connection:
    def __init__(self, dialer: Dialer, address: str, host: str | None = None) -> None:
        self.address, self.metadata, self.pacer = address, dialer.metadata, dialer.pacer
        self.dialled = address
        """It differs from `address` if that is a DNS name with just this one."""
        self.encrypted = dialer._tls is not None
        self.server_run = ""
        """Empty until the server has answered once."""
        self.limits, self.device_memory = Limits(), MAX_BYTES
        self.closed = False
        self._dialer, self._host = dialer, host
        self._unary_calls, self._freeing = asyncio.Semaphore(_UNARY_CALLS), SharedCalls(self._free_dropped)
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._start_lease()

    async def move(self, address: str, host: str | None) -> None:
        """It takes a new address, as a restarted pod does. A handle that is not served there looks elsewhere."""
        channels, self._channels = self._channels.values(), {}
        self.lease.stop()
        self.dialled, self._host = address, host
        self._start_lease()
        for channel in channels:
            await channel.close()

    def check_open(self) -> None:
        if self.closed:
            raise closed()

    def method(self, arity: str, name: str, channel: str = "main") -> Any:
        """A method whose messages are bytes. Each channel is a TCP connection of its own."""
        self.check_open()
        if channel not in self._channels:
            self._channels[channel] = self._dialer.channel(grpc.aio, self.dialled, self._host)
        return getattr(self._channels[channel], arity)(f"/{SERVICE}/{name}")

    async def call(self, name: str, request: Message | None = None, timeout: float | None = None) -> Any:
        """A burst waits here, and not ahead of other clients at the server. A call with a timeout does not wait."""
        with self.typed_errors():
            raw = request.SerializeToString() if request else b""
            async with self._unary_calls if timeout is None else contextlib.nullcontext():
                response = await self.method("unary_unary", name)(raw, metadata=self.metadata, timeout=timeout)
        return getattr(pb, f"{name}Response").FromString(response)

    async def stream(self, name: str, request: Message) -> list[Any]:
        """Likewise for a call whose response comes in several messages."""
        with self.typed_errors():
            async with self._unary_calls:
                call = self.method("unary_stream", name)(request.SerializeToString(), metadata=self.metadata)
                return [getattr(pb, f"{name}Response").FromString(response) async for response in call]

    async def greet(self) -> None:
        try:
            info = await self.call("GetServerInfo", timeout=BUSY_SECONDS)
        except TimeoutError:
            raise Unavailable(f"the server at {self.address} does not answer", "UNREACHABLE") from None
        self.server_run, self.device_memory = info.server_run, info.device_memory
        self.limits = Limits(**{name: info.limits[name] for name in vars(self.limits) if name in info.limits})
        self.lease.update(reachable=True, seconds=info.lease_seconds)

    async def tls_advice(self) -> str | None:
        """If a server is there, and the two disagree on TLS. gRPC says only that the connection was closed."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # Nothing is sent but the handshake.
        context.set_alpn_protocols(["h2"])
        host, port = host_and_port(self.dialled)
        try:
            async with peer_timeout(_FAREWELL_SECONDS):
                if self.dialled.startswith("unix:"):
                    path = self.dialled.removeprefix("unix:").removeprefix("//")
                    _, writer = await asyncio.open_unix_connection(path, ssl=context, server_hostname=host)
                else:
                    _, writer = await asyncio.open_connection(host, port, ssl=context)
            writer.transport.abort()
        except (OSError, ValueError) as error:
            is_plain = isinstance(error, ssl.SSLError) and error.reason == "WRONG_VERSION_NUMBER"
            return "does not use TLS; leave out tls= or the --tls options" if is_plain and self.encrypted else None
        return None if self.encrypted else "needs TLS; give connect tls=, or a command --tls or --tls-ca"

    async def probe(self) -> None:
        """Finds out now whether it is reachable."""
        try:
            await self.call("RenewLease", timeout=_FAREWELL_SECONDS)
        except Error:
            self.lease.update(reachable=False)

    async def free_dropped(self) -> None:
        """Makes sure that the handles dropped so far are freed before what follows. One call serves all who wait."""
        await self._freeing(None)

    async def _free_dropped(self, _: None) -> None:
        dropped = self.lease.dropped.copy()
        while not dropped.isdisjoint(self.lease.dropped.copy()):
            ids, request = self.lease.next_deletion()
            await self.call("DeleteTensors", request)
            self.lease.dropped.difference_update(ids)

    @contextlib.contextmanager
    def typed_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            raise self._typed(error) from None
        except grpc.aio.InternalError:
            raise self._unreachable(f"the call to {self.address} broke off") from None
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and not task.cancelling():  # gRPC's way to say that its channel closed
                raise self._unreachable(f"{self.address} has moved") from None
            raise

    async def close(self) -> None:
        self.lease.stop()
        with contextlib.suppress(Error), self.typed_errors():
            end_lease = self.method("unary_unary", "EndLease")
            self.closed = True  # Or a transfer that this breaks would be tried again, and take a new lease.
            if self.server_run and self.lease.reachable:
                await end_lease(b"", metadata=self.metadata, timeout=_FAREWELL_SECONDS)
        for channel in self._channels.values():
            await channel.close()

    def _start_lease(self) -> None:
        self.lease = Lease(self._dialer.channel(grpc, self.dialled, self._host), self.metadata)
        weakref.finalize(self, self.lease.stop)

    def _unreachable(self, message: str) -> Error:
        return closed() if self.closed else Unavailable(message, "UNREACHABLE")

    def _typed(self, rpc_error: grpc.aio.AioRpcError) -> Error:
        if self.closed:
            return closed()
        error = from_status(rpc_error.code(), rpc_error.details() or "", rpc_error.trailing_metadata() or ())
        # A status from the server has trailers. These codes, without any, are gRPC's words for a broken connection.
        if rpc_error.code().name in _BROKEN and not rpc_error.trailing_metadata():
            self.lease.update(reachable=False)
            return Unavailable(f"cannot reach a server at {self.address}: {error}", "UNREACHABLE")
        return error


def closed() -> Cancelled:
    return Cancelled("the client is closed", "CLIENT_CLOSED")


def host_and_port(address: str) -> tuple[str, int]:
    """A Unix socket counts as this host, with no port."""
    host, _, port = address.rpartition("/")[2].removeprefix("dns:").rpartition(":")
    return ("localhost", 0) if address.startswith("unix") or not port.isdecimal() else (host.strip("[]"), int(port))
