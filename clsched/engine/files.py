"""The source that reads a file under the data root."""

import asyncio

from clsched.device import Buffer
from clsched.engine.spec import Source
from clsched.limits import CHUNK_BYTES
from clsched.queue.device_job import DeviceJob
from clsched.store.clients import Tenant
from clsched.store.files import DataRoot
from clsched.tasks import together

_SLAB_BYTES = 4 * CHUNK_BYTES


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
