"""Files under the data root, and feeding their tensors to a device slab by slab."""

import asyncio
import os
import stat
from pathlib import Path
from typing import BinaryIO

import numpy as np

from clsched.device import Buffer
from clsched.errors import InvalidArgument, NotFound, PermissionDenied, brief
from clsched.limits import CHUNK_BYTES
from clsched.queue.transfers import Port
from clsched.store.clients import SHARED_PREFIX, Tenant
from clsched.store.formats import Entry, choose, read_entries
from clsched.tasks import together
from clsched.tensor import TensorInfo

_SLAB_BYTES = 4 * CHUNK_BYTES


class DataRoot:
    """The methods block, so call them off the event loop."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory

    def inspect(self, tenant: Tenant, path: str) -> dict[str, Entry]:
        with self.open(tenant, path) as file:
            return read_entries(file, path)

    def source(self, tenant: Tenant, path: str, key: str | None) -> "FileSource":
        with self.open(tenant, path) as file:
            return FileSource(self, tenant, path, choose(read_entries(file, path), key, path), _version(file))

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
            raise InvalidArgument(f"cannot open {brief(path)}: {getattr(error, 'strerror', error)}") from None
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


class FileSource:
    """A tensor in a file, which is open only while it is being read."""

    def __init__(self, root: DataRoot, tenant: Tenant, path: str, entry: Entry, version: tuple[int, int, int]) -> None:
        self._root, self._tenant, self._path, self._entry, self._version = root, tenant, path, entry, version
        self.transposed = entry.fortran_order
        """Whether the tensor is `info` with its axes reversed."""
        self.info = TensorInfo(entry.info.shape[::-1], entry.info.dtype) if self.transposed else entry.info

    async def feed(self, port: Port, buffer: Buffer) -> None:
        async def move(offset: int, size: int) -> None:
            slab = await asyncio.to_thread(self._read, offset, size)

            async def upload(start: int) -> None:
                await port.upload(buffer, offset + start, slab[start : start + CHUNK_BYTES])

            await together(map(upload, range(0, size, CHUNK_BYTES)))

        await port.in_pieces(self.info.nbytes, move, _SLAB_BYTES)

    def _read(self, offset: int, size: int) -> memoryview:
        with self._root.open(self._tenant, self._path) as file:
            data = os.pread(file.fileno(), size, self._entry.offset + offset)
            if len(data) < size or _version(file) != self._version:
                raise InvalidArgument(f"{brief(self._path)} changed while it was being read", "BAD_FILE")
        if not self._entry.stored_dtype.isnative:
            data = np.frombuffer(data, self._entry.stored_dtype).byteswap().tobytes()
        return memoryview(data)
