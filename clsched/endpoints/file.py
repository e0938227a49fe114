"""The source that reads a file under the data root."""

from contextlib import AbstractAsyncContextManager

from clsched.boxes import Box, run_shape_in
from clsched.device import Buffer
from clsched.engine.endpoint import Source
from clsched.errors import InvalidArgument
from clsched.formats import FileTensors, Reader
from clsched.graph.grain import Grain
from clsched.labels import Labels
from clsched.limits import PIECE_BYTES
from clsched.queue.device_job import DeviceJob
from clsched.queue.waiter import Waiter
from clsched.queue.worker import Worker
from clsched.region import Region
from clsched.store.backing import Backing
from clsched.store.clients import Tenant
from clsched.store.files import DataRoot
from clsched.store.loading import fetch
from clsched.store.opened import SHORTEST_ROW_BYTES
from clsched.tensor import Array, TensorInfo


class JobFiles:
    """The files of one job. Each is opened once, so that all of its tensors come from one version."""

    def __init__(self, root: DataRoot, tenant: Tenant) -> None:
        self.root, self._tenant = root, tenant
        self._opened: dict[tuple[str, bool], tuple[FileTensors, str]] = {}
        self._uninspected: list[FileSource] = []

    def source(self, path: str, key: str | None, version: str, raw: bool) -> Source:
        self._uninspected.append(source := FileSource(self, path, key, version, raw))
        return source

    async def inspect(self, waiter: Waiter) -> None:
        """Reads the headers of all sources in one call on a thread, since a checkpoint has hundreds."""

        def read_headers() -> None:
            for source in self._uninspected:
                source.read_header()

        try:
            if self._uninspected:
                await self.root.threads.run(waiter, read_headers)
        finally:  # After a cancellation, this stops the thread.
            self._uninspected.clear()

    def reader(self, path: str, key: str | None, version: str, raw: bool) -> Reader:
        """Blocks."""
        if (path, raw) not in self._opened:
            tensors = self.root.open(self._tenant.name, path, raw=raw)
            self._opened[path, raw] = tensors, tensors.disk.version
        tensors, found = self._opened[path, raw]
        if version not in ("", found):
            raise InvalidArgument(f"{tensors.name} has changed since it was inspected", "FILE_CHANGED")
        return tensors.one(key).pinned()


class FileSource(Source):
    def __init__(self, files: JobFiles, path: str, key: str | None, version: str, raw: bool) -> None:
        self._files, self._which = files, (path, key, version, raw)

    async def inspect(self, waiter: Waiter) -> None:
        await self._files.inspect(waiter)

    def read_header(self) -> None:
        """Blocks."""
        reader = self._files.reader(*self._which)
        self.info, self.labels = reader.info, Labels.of(reader.axes, reader.attrs)
        self._backing = _Arranged(self._files.root, reader)

    def grain(self, worker: Worker) -> Grain:
        axes = self._backing.axes
        return self._backing.grain._replace(order=() if axes == self._backing.order else axes)

    async def read(self, device_job: DeviceJob, box: Box, buffer: Buffer, region: Region) -> None:
        await fetch(device_job, self._backing, box, buffer, region)


class _Arranged(Backing):
    """A reader's tensor with its axes as they lie in the file, for the device to put in order.

    Chunks that are thin along the last axis, such as planes across it, are laid one after another instead.
    """

    def __init__(self, root: DataRoot, reader: Reader) -> None:
        (shape, dtype), axes = (reader.info.shape, reader.info.dtype), reader.order
        piece = run_shape_in(axes, shape, PIECE_BYTES // dtype.itemsize, reader.chunk)
        if axes and piece[axes[-1]] < min(shape[axes[-1]], SHORTEST_ROW_BYTES // dtype.itemsize):
            axes = tuple(sorted(axes, key=lambda axis: reader.chunk[axis] >= shape[axis]))
        self.info, self.chunk = TensorInfo([shape[a] for a in axes], dtype), tuple(reader.chunk[a] for a in axes)
        self.axes, self.order, self.sequential = axes, tuple(range(len(axes))), reader.sequential
        self.parallel = reader.parallel
        self._root, self._reader, self._places = root, reader, [axes.index(axis) for axis in self.order]

    def read(self, box: Box, out: Array) -> None:
        self._reader.read(tuple(box[place] for place in self._places), out.transpose(self._places))

    def turn(self, waiter: Waiter) -> AbstractAsyncContextManager[None]:
        return self._root.turn(waiter, self.chunk_bytes)
