"""Files under the data root."""

import os
import stat
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from clsched.errors import InvalidArgument, NotFound, PermissionDenied, brief, exhaustion
from clsched.store.clients import SHARED_PREFIX, Tenant
from clsched.store.formats import Entry, choose, read_entries


class StoredTensor(NamedTuple):
    """A tensor in one version of a file. The file is open only while it is being read."""

    tenant: Tenant
    path: str
    entry: Entry
    version: tuple[int, int, int]


class DataRoot:
    """The methods block, so call them off the event loop."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory

    def inspect(self, tenant: Tenant, path: str) -> dict[str, Entry]:
        with self.open(tenant, path) as file:
            return read_entries(file, path)

    def find(self, tenant: Tenant, path: str, key: str | None) -> StoredTensor:
        with self.open(tenant, path) as file:
            return StoredTensor(tenant, path, choose(read_entries(file, path), key, path), _version(file))

    def read(self, stored: StoredTensor, offset: int, size: int) -> memoryview:
        """Some of a tensor's bytes, in the file's order of axes and the host's order of bytes."""
        with self.open(stored.tenant, stored.path) as file:
            data = os.pread(file.fileno(), size, stored.entry.offset + offset)
            if len(data) < size or _version(file) != stored.version:
                raise InvalidArgument(f"{brief(stored.path)} changed while it was being read", "BAD_FILE")
        if not stored.entry.stored_dtype.isnative:
            data = np.frombuffer(data, stored.entry.stored_dtype).byteswap().tobytes()
        return memoryview(data)

    def open(self, tenant: Tenant, path: str) -> BinaryIO:
        if self._directory is None:
            raise PermissionDenied("this server reads no files; start it with --data-root", "NO_DATA_ROOT")
        shared = bool(tenant.name) and path.startswith(SHARED_PREFIX)
        base = Path(os.path.realpath(self._directory / (SHARED_PREFIX if shared else tenant.name)))
        try:
            written = Path(os.path.normpath(base / (path.removeprefix(SHARED_PREFIX) if shared else path)))
            # By its text first, so that the answer never depends on what exists outside.
            if not written.is_relative_to(base) or not (target := Path(os.path.realpath(written))).is_relative_to(base):
                raise PermissionDenied(f"the path {brief(path)} leaves the data root", "OUTSIDE_DATA_ROOT")
            descriptor = _open_beneath(base, target.relative_to(base).parts)
        except (FileNotFoundError, NotADirectoryError):
            raise NotFound(f"there is no file {brief(path)} under the data root", "NO_SUCH_FILE") from None
        except PermissionError:
            raise PermissionDenied(f"the server may not read {brief(path)}") from None
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise exhaustion(error) or InvalidArgument(f"cannot open {brief(path)}: {cause}") from None
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise InvalidArgument(f"{brief(path)} is not a regular file", "BAD_FILE")
        return os.fdopen(descriptor, "rb")


def _open_beneath(base: Path, parts: tuple[str, ...]) -> int:
    """Follows no links, so one that is swapped in after the path was checked cannot lead outside."""
    descriptor = os.open(base, os.O_RDONLY | os.O_DIRECTORY)
    for part in parts:
        parent = descriptor
        try:
            descriptor = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        finally:
            os.close(parent)
    return descriptor


def _version(file: BinaryIO) -> tuple[int, int, int]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns
