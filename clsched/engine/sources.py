"""The sources that need no call of their own: bytes, zeros, and tensors that the store has or is about to."""

import asyncio

from clsched.boxes import box_size
from clsched.device import Buffer
from clsched.engine.copying import copy, reaching
from clsched.engine.spec import Source
from clsched.labels import Labels
from clsched.queue.device_job import DeviceJob
from clsched.queue.worker import Worker
from clsched.store import loading
from clsched.store.clients import Tenant
from clsched.store.contents import Contents
from clsched.store.files import DataRoot
from clsched.store.folding import paste
from clsched.store.opened import Opened
from clsched.store.segments import SegmentFolder
from clsched.store.stored import Stored
from clsched.store.tensors import Resident
from clsched.tensor import TensorInfo
from clsched.view import whole_box


class InlineSource(Source):
    data: bytes

    def __init__(self, info: TensorInfo, data: bytes) -> None:
        self.info, self.data = info, data

    async def fill(self, device_job: DeviceJob, buffer: Buffer) -> None:
        data = memoryview(self.data)
        await device_job.in_pieces(
            len(data), lambda offset, size: device_job.upload(buffer, offset, data[offset : offset + size])
        )


class ZerosSource(Source):
    def __init__(self, info: TensorInfo) -> None:
        self.info = info

    async def fill(self, device_job: DeviceJob, buffer: Buffer) -> None:
        await device_job.copy(None, buffer)


class ContentsSource(Source):
    """The job sees one version of a tensor, whatever happens to that meanwhile. It may have only the first rows."""

    def close(self) -> None:
        if self.contents:
            self.contents.release()

    def refine(self) -> bool:
        old = self.contents
        if not old or not old.backing or not any(grid.is_single for grid in old.grids):
            return False
        self._hold(Contents.over(old.backing, old.worker, fine=True))
        old.release()
        return True

    async def fill(self, device_job: DeviceJob, buffer: Buffer) -> None:
        """Brings the tensor to another device than its own."""
        contents, info = self.contents, self.info
        assert contents
        if contents.backing:
            with self.naming_errors():
                await loading.fill(device_job, contents.backing, info.shape, buffer)
            return
        start = 0
        for grid, box in contents.parts():
            assert grid.block
            nbytes = min(box_size(box) * info.dtype.itemsize, info.nbytes - start)
            await self._fetch(device_job, grid.block.buffer.part(0, nbytes), buffer.part(start, nbytes))
            start += nbytes
        scratch = device_job.allocate(self.scratch_bytes)
        for patch in contents.patches:
            await self._fetch(device_job, patch.block.buffer, scratch)
            await paste(device_job, info.dtype, patch.box, scratch, [(whole_box(info.shape), buffer)])

    def _hold(self, contents: Contents) -> None:
        contents.hold()
        self.contents, self.whole = contents, contents.whole(self.info)
        self.block_map = None if self.whole else contents.map
        if contents.patches and not contents.backing:
            self.scratch_bytes = max(patch.block.nbytes for patch in contents.patches)

    async def _fetch(self, device_job: DeviceJob, source: Buffer, target: Buffer) -> None:
        assert self.contents
        async with reaching(device_job, self.contents.worker, source) as reader:
            await copy(reader, source, device_job, target)


class ResidentSource(ContentsSource):
    def __init__(self, tensor: Resident, handle_id: str = "") -> None:
        self.info, self.labels, self.subject = tensor.as_seen_by(handle_id), tensor.labels, tensor
        self._latest = tensor.contents
        if isinstance(backing := self._latest.backing, Opened) and (failure := backing.failure):
            raise failure.within(str(tensor))

    def open(self) -> None:
        self._hold(self._latest)


class StoredZerosSource(ContentsSource):
    """Zeros in the state directory take neither memory nor disk, whatever their size."""

    def __init__(self, info: TensorInfo, folder: SegmentFolder, worker: Worker) -> None:
        self.info, self._folder, self._worker = info, folder, worker

    def open(self) -> None:
        self._hold(Contents.over(Stored(self._folder, self.info), self._worker))


class OpenedSource(ContentsSource):
    """A file under the data root, of which the job reads only what it needs. Keeping it keeps no copy."""

    def __init__(self, root: DataRoot, tenant: Tenant, path: str, key: str | None, worker: Worker) -> None:
        self._arguments, self._worker = (root, tenant, path, key), worker

    async def inspect(self) -> None:
        opened, reader = await asyncio.to_thread(Opened.open, *self._arguments)
        self.info, self.labels = reader.info, Labels.of(reader.axes, reader.attrs)
        self._hold(Contents.over(opened, self._worker))
