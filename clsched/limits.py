"""The limits that a server enforces, and sizes as people write them."""

import re
from dataclasses import dataclass, fields, replace
from functools import lru_cache

from clsched.errors import Error, InvalidArgument, ResourceExhausted, brief
from clsched.tensor import MAX_BYTES, MAX_RANK

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

CHUNK_BYTES = MIB
"""The most data that one message of a stream holds."""

PIECE_BYTES = 8 * MIB
"""The most data that one frame of a direct connection holds, and one piece of staging memory."""

REVISIONS = 1 << 32
"""A revision counts changes modulo this. The rest of a derived tensor's tells which tensors its inputs are."""

_UNITS = {"": 1} | {
    prefix + infix: base**power for power, prefix in enumerate("kmgt", 1) for infix, base in (("", 1000), ("i", 1024))
}


@dataclass(frozen=True)
class Limits:
    """Each field is a name for `--limit NAME=VALUE`."""

    rank: int = MAX_RANK
    graph_nodes: int = 4096
    name_length: int = 256
    request_bytes: int = 4 * MIB
    inline_result_bytes: int = 3 * MIB
    tensor_bytes: int = MAX_BYTES
    client_jobs: int = 1024
    client_buffer_bytes: int = 64 * MIB
    server_jobs: int = 65536
    server_buffer_bytes: int = GIB
    clients: int = 1024
    calls: int = 4096
    tenant_tensors: int = 65536
    tenant_memory: int = MAX_BYTES
    tenant_shared_arrays: int = 256
    tenant_shared_bytes: int = 16 * GIB
    stall_seconds: int = 20
    direct_connections: int = 512
    tenant_disk_bytes: int = MAX_BYTES
    job_seconds: float = MAX_BYTES

    def with_setting(self, setting: str) -> "Limits":
        """These limits with one `NAME=VALUE` applied."""
        name, _, text = setting.partition("=")
        if name not in (names := [limit.name for limit in fields(self)]):
            raise InvalidArgument(f"there is no limit {brief(name)}; the limits are {', '.join(names)}")
        if name == "job_seconds":
            if not re.fullmatch(r"\d{1,15}(\.\d+)?", text) or not float(text):
                raise InvalidArgument(f"limit {name} must be a positive number of seconds, not {brief(text)}")
            return replace(self, job_seconds=float(text))
        ceiling = {"rank": MAX_RANK, "request_bytes": GIB, "calls": GIB}.get(name, MAX_BYTES)
        floor = 2 * CHUNK_BYTES if name == "request_bytes" else 1
        if not floor <= (value := parse_size(text)) <= ceiling:
            raise InvalidArgument(f"limit {name} must be from {floor} to {ceiling}, not {value}")
        return replace(self, **{name: value})

    def check(self, name: str, value: int, what: str) -> None:
        """Refuses a value over the named limit."""
        if value > getattr(self, name):
            raise self.refusal(name, f"{what}: {value} is over")

    def refusal(self, name: str, start: str, end: str = "") -> Error:
        """Its message has the limit between those words."""
        kind = InvalidArgument if name in ("rank", "name_length") else ResourceExhausted
        return kind(f"{start} the limit {name}={getattr(self, name)}{end}", f"LIMIT_{name.upper()}")


@lru_cache(1024)
def footprint(nbytes: int) -> int:
    """The device memory that a buffer takes. Sizes are rounded up by at most a sixteenth, so that it gets reused."""
    unit = min(max(1 << nbytes.bit_length() >> 5, 256), 2 * MIB)
    return -(-nbytes // unit) * unit


def parse_size(text: str) -> int:
    """Reads `4096`, `2GiB`, `1.5 GB` or `64Mi`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *((?:[kmgt]i?)?)b?", text.strip().lower())
    if not match:
        raise InvalidArgument(f"{brief(text)} is not a size; write it as 4096, 512MiB or 2GiB")
    return int((float(match[1]) if "." in match[1] else int(match[1])) * _UNITS[match[2]])


def format_size(nbytes: float) -> str:
    for unit, size in (("TiB", 1 << 40), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if nbytes >= size:
            return f"{nbytes / size:.4g} {unit}"
    return f"{nbytes:.0f} B"
