"""A disk that fails on demand, under Python's calls and under SQLite's, which it reaches through a VFS of its own.

Run as a program, it is `clsched` on such a disk. The file that FAULT_FILE names then holds a Fault, once there is one.
"""

import _sqlite3
import contextlib
import ctypes
import errno
import json
import os
import shutil
import threading
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_void_p
from pathlib import Path
from typing import NamedTuple

import pytest

from clsched.cli import main

_SQLITE_FULL, _SQLITE_IOERR = 13, 10
_KEPT = []  # Another library's database may be opened through the VFS, and outlive the test.
_WRITE = CFUNCTYPE(c_int, c_void_p, c_void_p, c_int, c_int64)
_TRUNCATE = CFUNCTYPE(c_int, c_void_p, c_int64)
_SYNC = CFUNCTYPE(c_int, c_void_p, c_int)
_OPEN = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_int, c_void_p)


class _Vfs(ctypes.Structure):
    _fields_ = (
        ("sizes", c_int * 3),
        ("next", c_void_p),
        ("name", c_char_p),
        ("data", c_void_p),
        ("open", c_void_p),
        ("rest", c_void_p * 15),
    )


class _Methods(ctypes.Structure):
    _fields_ = (
        ("version", c_int),
        ("close_and_read", c_void_p * 2),
        *((name, c_void_p) for name in ("write", "truncate", "sync")),
        ("rest", c_void_p * 13),
    )


class Fault(NamedTuple):
    step: int
    """The number of the first call that fails."""
    code: int = errno.EIO
    takes_effect: bool = False
    lasts: bool = False
    """Whether all later calls fail too, except for deletions, which are what could do harm then."""


class Disk:
    def __init__(self, folder):
        self.folder, self.calls, self.fault, self.capacity = Path(folder), [], None, None
        self._lock = threading.RLock()

    def arm(self, fault):
        with self._lock:
            self.calls, self.fault = [], fault

    def used(self):
        with self._lock:
            return sum(file.stat().st_size for file in self.folder.rglob("*") if file.is_file())

    def fill(self):
        """Another program takes every byte that is free."""
        self.capacity = self.used()

    def image(self, target):
        """What a kill would leave at this moment."""
        with self._lock:
            return Path(shutil.copytree(self.folder, target))

    def call(self, kind, path, effect, end=0):
        """`end` is where a write ends in its file."""
        if not Path(path).is_relative_to(self.folder):
            return effect()
        with self._lock:
            number, fault = len(self.calls), self.fault
            self.calls.append(kind)
            if fault and (number == fault.step or (fault.lasts and number > fault.step and kind != "unlink")):
                if fault.takes_effect and number == fault.step:
                    effect()
                raise OSError(fault.code, os.strerror(fault.code))
            growth = end and end - Path(path).stat().st_size
            if self.capacity is not None and growth > 0 and self.used() + growth > self.capacity:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return effect()

    @contextlib.contextmanager
    def installed(self):
        sqlite = ctypes.CDLL(getattr(_sqlite3, "__file__", None))
        sqlite.sqlite3_vfs_find.restype = POINTER(_Vfs)
        usual = sqlite.sqlite3_vfs_find(None)
        _KEPT.append(vfs := _Vfs.from_buffer_copy(usual.contents))
        vfs.name, vfs.open = b"failing", self._callback(_OPEN, lambda _, *rest: self._sqlite_open(usual, *rest))
        with pytest.MonkeyPatch.context() as patch:
            for name in ("fsync", "rename", "replace", "unlink"):
                patch.setattr(os, name, self._failing(name, getattr(os, name)))
            patch.setattr(Path, "open", self._opening(Path.open))
            sqlite.sqlite3_vfs_register(ctypes.byref(vfs), 1)
            try:
                yield self
            finally:
                sqlite.sqlite3_vfs_register(usual, 1)
                sqlite.sqlite3_vfs_unregister(ctypes.byref(vfs))

    def _failing(self, kind, real):
        def failing(first, *rest, **options):
            path = Path(f"/proc/self/fd/{first}").readlink() if isinstance(first, int) else first
            return self.call(kind, os.fsdecode(path), lambda: real(first, *rest, **options))

        return failing

    def _opening(self, real):
        def opening(path, mode="r", *rest, **options):
            if mode not in ("ab", "wb") or not path.is_relative_to(self.folder):
                return real(path, mode, *rest, **options)
            return _Writer(self, path, self.call("open", path, lambda: real(path, mode, buffering=0)))

        return opening

    def _sqlite_open(self, usual, name, file, flags, given):
        status = _OPEN(usual.contents.open)(ctypes.addressof(usual.contents), name, file, flags, given)
        if status or not name or not Path(os.fsdecode(ctypes.string_at(name))).is_relative_to(self.folder):
            return status
        path, slot = os.fsdecode(ctypes.string_at(name)), ctypes.cast(file, POINTER(POINTER(_Methods)))
        _KEPT.append(methods := _Methods.from_buffer_copy(slot[0].contents))
        for kind, prototype, detail in (("write", _WRITE, 3), ("sync", _SYNC, 4), ("truncate", _TRUNCATE, 6)):
            failing = self._sqlite_call(kind, path, prototype(getattr(methods, kind)), _SQLITE_IOERR | detail << 8)
            setattr(methods, kind, self._callback(prototype, failing))
        slot[0] = ctypes.pointer(methods)
        return 0

    def _sqlite_call(self, kind, path, real, status):
        def failing(*arguments):
            try:
                end = sum(arguments[2:]) if kind == "write" else 0
                return self.call(f"SQLite's {kind}", path, lambda: real(*arguments), end)
            except OSError as error:
                return _SQLITE_FULL if (kind, error.errno) == ("write", errno.ENOSPC) else status

        return failing

    def _callback(self, prototype, function):
        _KEPT.append(callback := prototype(function))
        return ctypes.cast(callback, c_void_p).value


class _Writer(contextlib.AbstractContextManager):
    def __init__(self, disk, path, file):
        self._disk, self._path, self._file = disk, path, file

    def write(self, data):
        end = self._file.tell() + len(data) if len(data) else 0
        return self._disk.call("write", self._path, lambda: self._file.write(data), end)

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __exit__(self, *exception):
        self._file.close()


class _Remote(Disk):
    def call(self, *arguments):
        with self._lock:
            if not self.fault and (file := Path(os.environ["FAULT_FILE"])).exists():
                self.arm(Fault(*json.loads(file.read_text())))
        return super().call(*arguments)


if __name__ == "__main__":
    with _Remote(os.environ["CLSCHED_STATE_DIR"]).installed():
        main()
