"""Sealed anonymous files. They are made through libc, since some builds of Python for Linux lack `os.memfd_create`."""

import ctypes
import os
import sys

AVAILABLE = sys.platform == "linux"

# These numbers are the same on every architecture.
_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS, _GET_SEALS = 1033, 1034
_SEAL_SHRINK, _SEAL_GROW = 2, 4


def create() -> int:
    return _call("memfd_create", b"clsched", _CLOSE_ON_EXEC | _ALLOW_SEALING)


def seal_size(descriptor: int) -> None:
    _call("fcntl", descriptor, _ADD_SEALS, _SEAL_SHRINK | _SEAL_GROW)


def cannot_shrink(descriptor: int) -> bool:
    return bool(_call("fcntl", descriptor, _GET_SEALS) & _SEAL_SHRINK)


def _call(name: str, *arguments: object) -> int:
    result: int = getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments)
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result
