"""How much of a device's memory to use, if nobody says."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import pyopencl as cl

_CARD_SHARE, _HOST_SHARE = 0.9, 0.6  # The host's memory is needed by others too, and by this process itself.


def shares_host_memory(device: cl.Device) -> bool:
    """A CPU does, and so does an integrated GPU, which reports most of the host's memory as its own."""
    return bool(device.type & cl.device_type.CPU or device.host_unified_memory)


def default_capacity(device: cl.Device) -> int:
    if not shares_host_memory(device):
        return int(device.global_mem_size * _CARD_SHARE)
    return int(min([device.global_mem_size, *container_limits()]) * _HOST_SHARE)


def container_limits(root: Path = Path("/")) -> Iterator[int]:
    """The memory limits of this process's control group and of those above it, of which drivers know nothing."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            # Version 2 has one hierarchy, with no name. A container may see only the group's own part of it.
            group, name = PurePosixPath(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # No limit reads as "max".
                    yield int((root / "sys/fs/cgroup" / controllers / folder / name).read_text())
