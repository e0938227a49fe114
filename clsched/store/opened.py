"""A tensor that stays in its own file under the data root."""

import contextlib
import threading
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import NamedTuple

from clsched.boxes import Box, run_shape_in
from clsched.errors import Error, InvalidArgument, NotFound, brief, without_frames
from clsched.formats.reader import SEQUENTIAL_CHUNK_BYTES, Reader
from clsched.queue.waiter import Waiter
from clsched.store import format_1
from clsched.store.backing import Backing
from clsched.store.clients import Tenant
from clsched.store.files import LARGE_CHUNK_BYTES, DataRoot
from clsched.tensor import Array, Shape, TensorInfo

SHORTEST_ROW_BYTES = 128  # The bus is slow for shorter rows.
_FEWEST_ROWS = 8


class FileRecord(NamedTuple):
    """All that it takes to find the same version of the file again, and to plan for it without reading its header."""

    tenant: str
    path: str
    key: str | None
    version: str
    chunk: Shape
    order: tuple[int, ...] | None
    raw: bool = False
    opened_ns: int | None = None
    """Only a record of format 1 has it."""


class Opened(Backing):
    def __init__(self, root: DataRoot, record: FileRecord, info: TensorInfo, reader: Reader | None = None) -> None:
        """Without a reader, the file is opened again at its first use."""
        self.record, self.info, self.chunk, self.sequential = record, info, record.chunk, record.order is not None
        self.order = reader.order if reader else record.order or tuple(range(info.ndim))
        self.parallel = bool(reader and reader.parallel)
        self._root, self._reader, self._opening = root, reader, threading.Lock()

    @staticmethod
    def open(root: DataRoot, tenant: Tenant, path: str, key: str | None, raw: bool) -> tuple["Opened", Reader]:
        """Blocks, but reads only the header, and the list of a Zarr's chunks."""
        tensors = root.open(tenant.name, path, raw=raw)
        reader = tensors.one(key := tensors.key_of(key)).pinned()
        order = reader.order if reader.sequential else None
        record = FileRecord(tenant.name, path, key, reader.version, _chunk(reader), order, raw)
        return Opened(root, record, reader.info, reader), reader

    def read(self, box: Box, out: Array) -> None:
        assert self._reader, "`ready` comes first"
        with self._remembering():
            self._reader.read(box, out)

    async def ready(self, waiter: Waiter) -> None:
        """Each read checks the files that it touches, so only the first use after a start has anything to do here."""

        def reopen() -> None:
            with self._opening, self._remembering():
                reader = self._reader or self._reopen()
                self.order, self.parallel, self._reader = reader.order, reader.parallel, reader

        if not self._reader:
            await self._root.threads.run(waiter, reopen)

    def turn(self, waiter: Waiter) -> AbstractAsyncContextManager[None]:
        return self._root.turn(waiter, self.chunk_bytes)

    def _reopen(self) -> Reader:
        record = self.record
        changed = partial(InvalidArgument, f"{brief(record.path)} has changed since it was opened", "FILE_CHANGED")
        raw = record.raw if record.opened_ns is None else format_1.was_raw(record.path)
        try:
            tensors = self._root.open(record.tenant, record.path, raw=raw)
            if record.opened_ns is not None:
                reader = format_1.reopened(tensors, record.key, record.version, record.opened_ns, self.info)
            elif (reader := tensors.one(record.key).pinned()).version != record.version:
                reader = None
        except (InvalidArgument, NotFound) as error:
            if error.reason in ("BAD_FILE", "BAD_DTYPE", "NO_SUCH_KEY"):
                raise changed() from None
            raise
        if reader is None or reader.info != self.info:
            raise changed()
        return reader

    @contextlib.contextmanager
    def _remembering(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if error.reason == "FILE_CHANGED":
                self.failure = without_frames(error)
            raise


def _chunk(reader: Reader) -> Shape:
    shape, itemsize = reader.info.shape, reader.info.dtype.itemsize
    if reader.sequential:
        return run_shape_in(reader.order, shape, SEQUENTIAL_CHUNK_BYTES // itemsize)
    if not shape:
        return ()
    # Thin chunks are taken several at a time, but a long axis still gets enough blocks for a plane to touch few.
    row, last = SHORTEST_ROW_BYTES // itemsize, reader.chunk[-1]
    wanted = shape[-1] if shape[-1] <= row else min(row, shape[-1] // _FEWEST_ROWS)
    return (*reader.chunk[:-1], last * max(1, min(wanted // last, LARGE_CHUNK_BYTES // reader.chunk_bytes)))
