"""What `clsched serve` can be told."""

import ipaddress
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from clsched.errors import InvalidArgument, brief
from clsched.formats.buckets import SCHEMES, spec_of
from clsched.limits import Limits


@dataclass(frozen=True)
class Settings:
    listen: tuple[str, ...] = ("127.0.0.1:50051",)
    device: str | None = None
    memory: int | None = None
    lease_seconds: float = 30
    grace_seconds: float = 25
    limits: Limits = field(default_factory=Limits)
    data_root: Path | None = None
    shared_memory: bool = False
    token_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    insecure: bool = False
    health: str | None = None
    metrics: str | None = None
    trace: Path | None = None
    direct: str | None = None
    """An address or "off". By default there is a free port beside each plaintext TCP listener."""
    spin: bool = False
    state_dir: Path | None = None
    writable: bool = False
    stores: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The URL of each object store, by its name."""

    def __post_init__(self) -> None:
        for name, url in self.stores.items():
            if not re.fullmatch(r"[A-Za-z][\w.-]*", name) or name.lower() in SCHEMES:
                raise InvalidArgument(f"--store takes NAME=URL, with a plain name that is none of {', '.join(SCHEMES)}")
            spec_of(url)
        if self.writable and not self.data_root:
            raise InvalidArgument("--writable needs --data-root")
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise InvalidArgument("TLS needs both --tls-cert and --tls-key")
        guarded = self.tls_cert and (self.token_file or self.tls_client_ca)
        for address in self.listen:
            if not is_local(address) and not guarded and not self.insecure:
                needs = "TLS (--tls-cert, --tls-key) with --token-file or --tls-client-ca; or pass --insecure"
                raise InvalidArgument(f"listening on {address} is open to other hosts. That needs {needs}")
        for address in filter(None, (self.health, self.metrics)):
            host_and_port(address)
        if self.direct is not None and self.direct != "off" and not unix_path(self.direct):
            host_and_port(self.direct)
        if not 0 < self.lease_seconds < math.inf or not 0 <= self.grace_seconds < math.inf:
            raise InvalidArgument("--lease must be a positive number of seconds, and --grace 0 or more")
        if self.memory is not None and self.memory < 1:
            raise InvalidArgument("--memory must be positive")
        if self.data_root and not self.data_root.is_dir():
            raise InvalidArgument(f"the data root {brief(str(self.data_root))} is not a directory")


def unix_path(address: str) -> str | None:
    return address.removeprefix("unix:").removeprefix("//") if address.startswith("unix:") else None


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InvalidArgument(f"{brief(address)} is not an address; write HOST:PORT, as in 127.0.0.1:50051")
    return host.strip("[]"), int(port)


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_local(address: str) -> bool:
    if unix_path(address):
        return True
    host, _ = host_and_port(address)
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
