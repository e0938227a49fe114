"""The sources that need no call of their own: bytes, zeros, and tensors that the store has or is about to."""

import asyncio
from collections.abc import Sequence

from clsched.boxes import box_size
from clsched.device import Buffer
from clsched.engine.copying import copy, reaching
from clsched.engine.spec import JobSpec, Source
from clsched.labels import Labels
from clsched.queue.device_job import DeviceJob
from clsched.queue.placement import eligible
from clsched.queue.worker import Worker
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

    _fine = False

    def close(self) -> None:
        if self.contents:
            self.contents.release()

    def refine(self) -> bool:
        old = self.contents
        if self._fine or not old or not old.backing or not any(grid.is_single for grid in old.grids):
            return False
        self.move_to(old.worker, fine=True)
        return True

    def move_to(self, worker: Worker, *, fine: bool) -> None:
        """Makes the job read the input's files into blocks of its own on that device."""
        old = self.contents
        assert old and old.backing
        self._hold(Contents.over(old.backing, worker, fine=fine))
        self._fine = fine
        old.release()

    async def fill(self, device_job: DeviceJob, buffer: Buffer) -> None:
        """Brings a tensor that lies in no file to another device than its own."""
        contents, info = self.contents, self.info
        assert contents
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

    def __init__(self, root: DataRoot, tenant: Tenant, path: str, key: str | None, raw: bool, worker: Worker) -> None:
        self._arguments, self._worker = (root, tenant, path, key, raw), worker

    async def inspect(self) -> None:
        opened, reader = await asyncio.to_thread(Opened.open, *self._arguments)
        self.info, self.labels = reader.info, Labels.of(reader.axes, reader.attrs)
        self._hold(Contents.over(opened, self._worker))


def on_one_device(spec: JobSpec, workers: Sequence[Worker]) -> JobSpec | None:
    """Binds a job to one device, and has it read all inputs that lie in files there. It is None if nothing changes.

    Those inputs may be larger than any device, so they are never copied between two. The job goes to the tensor that it
    changes, or else to an input that would have to be copied.
    """
    held = [(each, each.contents) for each in spec.sources if isinstance(each, ContentsSource) and each.contents]
    backed = {source: contents.worker for source, contents in held if contents.backing}
    if len(workers) == 1 or not backed:
        return None
    allowed = eligible(workers, spec.device)
    homes = [sink.home for sink in spec.sinks] + [contents.worker for _, contents in held if not contents.backing]
    worker = next(each for each in (*homes, *backed.values(), *allowed) if each and each in allowed)
    elsewhere = [source for source, home in backed.items() if home is not worker]
    for source in elsewhere:  # A new tensor may keep these blocks, and is fastest as a single one.
        source.move_to(worker, fine=not any(sink.shares for sink in spec.sinks))
    return spec._replace(device=str(worker.number)) if elsewhere or len(allowed) > 1 else None
