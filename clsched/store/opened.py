"""A tensor that stays in its own file under the data root."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

from clsched.boxes import run_shape_in
from clsched.errors import Error, InvalidArgument
from clsched.formats import Reader
from clsched.limits import MIB
from clsched.store.backing import Backing
from clsched.store.clients import Tenant
from clsched.store.files import DataRoot
from clsched.tensor import Array, Shape, TensorInfo
from clsched.view import Box

_SHORTEST_ROW_BYTES = 128  # The bus is slow for shorter rows.
_FEWEST_ROWS = 8
_STREAM_CHUNK_BYTES, _LARGE_CHUNK_BYTES = 16 * MIB, 16 * MIB


class FileRecord(NamedTuple):
    """All that it takes to find the same version of the file again, and to plan for it without reading its header."""

    tenant: str
    path: str
    key: str | None
    version: str
    opened_ns: int
    chunk: Shape
    order: tuple[int, ...] | None


class Opened(Backing):
    def __init__(self, root: DataRoot, record: FileRecord, info: TensorInfo, reader: Reader | None = None) -> None:
        """Without a reader, the file is opened again at its first use."""
        self.record, self.info, self.chunk, self.order = record, info, record.chunk, record.order
        self.failure: Error | None = None
        """Once the file is known to have changed, what the device still has of it serves no more either."""
        self._root, self._reader, self._opening = root, reader, threading.Lock()

    @staticmethod
    def open(root: DataRoot, tenant: Tenant, path: str, key: str | None) -> tuple["Opened", Reader]:
        """Blocks, but reads only the header."""
        contents, opened_ns = root.open(tenant.name, path), time.time_ns()
        reader = contents.one(key).current(opened_ns)
        order = reader.order if reader.sequential else None
        record = FileRecord(tenant.name, path, key, contents.disk.version, opened_ns, _chunk(reader), order)
        return Opened(root, record, reader.info, reader), reader

    def read(self, box: Box, out: Array) -> None:
        assert self._reader, "`check` comes first"
        with self._remembering():
            self._reader.read(box, out)

    def check(self) -> None:
        with self._remembering(), self._opening:
            self._reader = reader = self._reader or self._reopen()
        with self._remembering():
            reader.check()

    def turn(self) -> AbstractAsyncContextManager[None]:
        large = math.prod(self.chunk) * self.info.dtype.itemsize > _LARGE_CHUNK_BYTES
        return self._root.large_pieces if large else super().turn()

    def _reopen(self) -> Reader:
        record = self.record
        contents = self._root.open(record.tenant, record.path)
        if contents.disk.version != record.version:
            raise InvalidArgument(f"{contents.name} has changed since it was opened", "FILE_CHANGED")
        return contents.one(record.key).current(record.opened_ns)

    @contextlib.contextmanager
    def _remembering(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if error.reason == "FILE_CHANGED":
                self.failure = type(error)(str(error), error.reason)
            raise


def _chunk(reader: Reader) -> Shape:
    shape, itemsize = reader.info.shape, reader.info.dtype.itemsize
    if reader.sequential:
        return run_shape_in(reader.order, shape, _STREAM_CHUNK_BYTES // itemsize)
    if not shape:
        return ()
    # Thin chunks are taken several at a time, but a long axis still gets enough blocks for a plane to touch few.
    row, last = _SHORTEST_ROW_BYTES // itemsize, reader.chunk[-1]
    wanted = shape[-1] if shape[-1] <= row else min(row, shape[-1] // _FEWEST_ROWS)
    return (*reader.chunk[:-1], last * max(1, min(wanted // last, _LARGE_CHUNK_BYTES // reader.chunk_bytes)))
