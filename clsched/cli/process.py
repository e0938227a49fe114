"""Settings of the whole process. A library may not make them for its host, so the embedded server goes without."""

import ctypes
import gc
import platform
import resource
import sys

from clsched.limits import MIB, PIECE_BYTES

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def limit_arenas(count: int) -> None:
    """Each arena of malloc keeps the memory of its own peak, but threads that share one wait for each other.

    A thread keeps its arena, so this comes before any is started.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, count)


def trim_arenas() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def tune_process() -> None:
    """For a process that has started up, and is about to serve."""
    sys.setswitchinterval(0.0002)  # A planning thread may keep the event loop waiting for so long, each time.
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most_descriptors != resource.RLIM_INFINITY:  # Each client has several connections, and the usual 1,024 are few.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    gc.enable()
    if _GLIBC:  # Otherwise each chunk's memory would be mapped, faulted in and unmapped again.
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, PIECE_BYTES + MIB)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 128 * MIB)
