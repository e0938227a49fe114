"""The sources that need no call of their own: bytes, a resident tensor and a file."""

import asyncio

from clsched.device import Buffer
from clsched.engine.copying import copy, reaching
from clsched.engine.spec import Source
from clsched.limits import CHUNK_BYTES
from clsched.queue.block import Block
from clsched.queue.device_job import DeviceJob
from clsched.store.clients import Tenant
from clsched.store.files import DataRoot
from clsched.store.tensors import Resident
from clsched.tasks import together
from clsched.tensor import TensorInfo

_SLAB_BYTES = 4 * CHUNK_BYTES


class InlineSource(Source):
    data: bytes

    def __init__(self, info: TensorInfo, data: bytes) -> None:
        self.info, self.data = info, data

    async def fill(self, device_job: DeviceJob, buffer: Buffer) -> None:
        data = memoryview(self.data)
        await device_job.in_pieces(
            len(data), lambda offset, size: device_job.upload(buffer, offset, data[offset : offset + size])
        )


class ResidentSource(Source):
    """The job sees this version of the tensor, even if it is deleted or replaced meanwhile."""

    block: Block

    def __init__(self, tensor: Resident) -> None:
        self.info, self.block = tensor.info, tensor.block

    def open(self) -> None:
        self.block.hold()

    def close(self) -> None:
        self.block.release()

    async def fill(self, device_job: DeviceJob, buffer: Buffer) -> None:
        """Brings the tensor from another device."""
        async with reaching(device_job, self.block.worker, self.block.buffer) as reader:
            await copy(reader, self.block.buffer, device_job, buffer)


class FileSource(Source):
    """A tensor in a file under the data root, which is read slab by slab."""

    def __init__(self, root: DataRoot, tenant: Tenant, path: str, key: str | None) -> None:
        self._root, self._tenant, self._path, self._key = root, tenant, path, key

    async def inspect(self) -> None:
        self._stored = await asyncio.to_thread(self._root.find, self._tenant, self._path, self._key)
        self.info, self.transposed = self._stored.entry.info, self._stored.entry.fortran_order

    async def fill(self, device_job: DeviceJob, buffer: Buffer) -> None:
        async def move(offset: int, size: int) -> None:
            slab = await asyncio.to_thread(self._root.read, self._stored, offset, size)

            async def upload(start: int) -> None:
                await device_job.upload(buffer, offset + start, slab[start : start + CHUNK_BYTES])

            await together(map(upload, range(0, size, CHUNK_BYTES)))

        await device_job.in_pieces(buffer.nbytes, move, _SLAB_BYTES)
