"""Binding a server to its addresses, with errors that say what to do."""

import fcntl
import socket
import ssl
import time
from contextlib import ExitStack
from pathlib import Path

import grpc

from clsched.errors import InvalidArgument, Unavailable
from clsched.service.settings import host_and_port, unix_path

_SETTLING_SECONDS = 0.25


class Certificates:
    """gRPC asks for news at each handshake, so connections that are open outlast a change."""

    def __init__(self, cert: Path, key: Path, client_ca: Path | None) -> None:
        self.files = [cert, key, *([client_ca] if client_ca else [])]
        self._checks_clients = bool(client_ca)
        self.load()

    def credentials(self) -> grpc.ServerCredentials:
        """They are for one listener, since each must hear of a change for itself.

        Given a configuration, gRPC (1.86) frees the old one even if another thread is starting a handshake with it, and
        crashes. So it is given one only after a change, and only after a pause. It holds the listener's lock while it
        asks, so during the pause no further handshake starts, and those that have started get past the danger.
        """
        given = self._latest

        def news() -> grpc.ServerCertificateConfiguration | None:
            nonlocal given
            if given == self._latest:
                return None
            time.sleep(_SETTLING_SECONDS)
            return _configuration(*(given := self._latest))

        first = _configuration(*given)
        return grpc.dynamic_ssl_server_credentials(first, news, self._checks_clients)  # type: ignore[arg-type]

    def load(self) -> None:
        """Reads the files, or raises and changes nothing."""
        contents = [file.read_bytes() for file in self.files]
        try:  # gRPC would report a bad certificate only as a failure to bind.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.files[0], self.files[1], password="")
            if self._checks_clients:
                context.load_verify_locations(self.files[2])
        except ssl.SSLError as error:
            raise InvalidArgument(
                f"the TLS files must be PEM, and the key unencrypted and the certificate's own: {error}"
            ) from None
        self._latest = contents


def _configuration(cert: bytes, key: bytes, client_ca: bytes | None = None) -> grpc.ServerCertificateConfiguration:
    return grpc.ssl_server_certificate_configuration([(key, cert)], client_ca)


def bind(server: grpc.aio.Server, address: str, tls: Certificates | None, cleanup: ExitStack) -> str:
    """Gives the address, with the port that was picked for port 0."""
    if path := unix_path(address):
        _lock(path, cleanup)  # gRPC would silently replace another server's socket.
    else:
        tcp_listener(*host_and_port(address)).close()  # gRPC reports why a port cannot be had only in its own log.
    try:
        port = server.add_secure_port(address, tls.credentials()) if tls else server.add_insecure_port(address)
    except RuntimeError as error:
        raise _cannot_listen(address, error) from None
    return address if path else f"{address.rpartition(':')[0]}:{port}"


def tcp_listener(host: str, port: int) -> socket.socket:
    try:
        family = min(found[0] for found in socket.getaddrinfo(host, port))  # IPv4, for a name that has both kinds.
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        raise _cannot_listen(f"[{host}]:{port}" if ":" in host else f"{host}:{port}", error) from None


def unix_listener(path: str, cleanup: ExitStack) -> socket.socket:
    _lock(path, cleanup)
    try:
        if Path(path).is_socket():
            Path(path).unlink()
        listener = socket.create_server(path, family=socket.AF_UNIX)
    except OSError as error:
        raise _cannot_listen(f"unix:{path}", error) from None
    cleanup.callback(Path(path).unlink, missing_ok=True)
    return listener


def _lock(path: str, cleanup: ExitStack) -> None:
    try:
        fcntl.flock(cleanup.enter_context(Path(f"{path}.lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)  # noqa: SIM115
    except OSError as error:
        raise _cannot_listen(f"unix:{path}", error) from None


def _cannot_listen(address: str, error: Exception) -> Unavailable:
    cause = (
        "another server is there" if isinstance(error, BlockingIOError) else getattr(error, "strerror", None) or error
    )
    return Unavailable(
        f"cannot listen on {address}: {str(cause).partition(' (while')[0]}. Free it, or choose another address"
    )
