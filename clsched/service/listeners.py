"""Binding a server to its addresses, with errors that say what to do."""

import fcntl
import socket
from contextlib import ExitStack
from pathlib import Path

import grpc

from clsched.errors import Unavailable
from clsched.service.certificates import GrpcCertificates
from clsched.service.settings import address_of, host_and_port, unix_path


def bind(server: grpc.aio.Server, address: str, tls: GrpcCertificates | None, cleanup: ExitStack) -> str:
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
        raise _cannot_listen(address_of(host, port), error) from None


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
    said = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
    cause = "another server is there" if isinstance(error, BlockingIOError) else said
    return Unavailable(f"cannot listen on {address}: {cause}. Free it, or choose another address")
