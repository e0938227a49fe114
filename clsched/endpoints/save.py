"""The sink that writes a file under the data root."""

import asyncio
import math
from functools import partial

import numpy as np

from clsched.boxes import Box, box_shape, box_size, pieces, view_of
from clsched.device import Buffer
from clsched.engine.endpoint import Sink, Source
from clsched.errors import InvalidArgument, brief
from clsched.formats.writers import Member
from clsched.graph.grain import Grain
from clsched.labels import Labels, checked_axes, parsed_attrs
from clsched.limits import KIB, MIB, PIECE_BYTES
from clsched.queue.device_job import DeviceJob
from clsched.queue.threads import DISK_THREADS
from clsched.queue.waiter import Waiter
from clsched.queue.worker import Worker
from clsched.store.clients import Client
from clsched.store.files import DataRoot
from clsched.store.outputs import FileOutput
from clsched.store.transaction import Transaction
from clsched.tasks import for_each, in_thread
from clsched.tensor import MAX_BYTES, Shape, TensorInfo

_RAW = Grain(run_bytes=8 * KIB)
_PIECE_FILES = 256  # A cancellation waits for the pieces that have begun.
_UNIT_COST = MIB  # Of each file of a store that a tile touches, in bytes moved.


class SavedFile:
    """What the sinks of one job that have one path share."""

    def __init__(self, root: DataRoot, client: Client, path: str, chunks: Shape, *, replace: bool) -> None:
        root.check_writable(client, path)
        self.members: dict[str, Member] = {}
        self.notes: list[str] = []
        self.file: FileOutput | None = None
        self._root, self._tenant, self._path, self._chunks, self._replace = root, client.tenant, path, chunks, replace
        self._reserved = 0

    def add(self, key: str, member: Member) -> bool:
        """Gives whether it is the first."""
        if self.members.setdefault(key, member) is not member:
            raise InvalidArgument(f"two outputs of the job are to be saved in {brief(self._path)} as {brief(key)}")
        return len(self.members) == 1

    async def begin(self, waiter: Waiter) -> None:
        """It counts against the quota as if it were not compressed."""
        tenant, run = self._tenant, partial(self._root.threads.run, waiter, abandon=False)
        file = self.file = await run(partial(self._root.output, tenant.name, self._path, replace=self._replace))
        await run(partial(file.check, self.members, self._chunks))
        self._reserved = sum(member.info.nbytes for member in self.members.values())
        tenant.disk_bytes += self._reserved
        if tenant.limits.tenant_disk_bytes < MAX_BYTES:
            used = tenant.disk_bytes + await run(file.saved_bytes)
            tenant.limits.check("tenant_disk_bytes", used, "the bytes of the tenant's stored tensors and saved files")
        await run(partial(file.begin, self.members, self._chunks, self.notes.append))

    async def finish(self, waiter: Waiter) -> None:
        assert self.file
        await self._root.threads.run(waiter, self.file.complete, abandon=False)

    async def publish(self, waiter: Waiter) -> None:
        assert self.file
        for step in self.file.publish, self.file.close:
            await self._root.threads.run(waiter, step, abandon=False)

    def close(self) -> None:
        file, self.file = self.file, None
        self._tenant.disk_bytes, self._reserved = self._tenant.disk_bytes - self._reserved, 0
        if file:
            asyncio.get_running_loop().run_in_executor(None, file.close)


class SaveSink(Sink):
    def __init__(self, saved: SavedFile, key: str, labels: Labels) -> None:
        self._saved, self._key, self._labels, self._is_first = saved, key, labels, False

    def prepare(self, info: TensorInfo, worker: Worker, transaction: Transaction, origin: Source | None) -> bool:
        self.info, (axes, attrs) = info, self._labels.over(origin.labels) if origin else self._labels
        self._is_first = self._saved.add(
            self._key, Member(info, checked_axes(axes or None, info.ndim), parsed_attrs(attrs))
        )
        self.notes = self._saved.notes if self._is_first else ()
        return True

    async def begin(self, waiter: Waiter) -> None:
        if self._is_first:
            await self._saved.begin(waiter)

    def grain(self, worker: Worker) -> Grain:
        unit = self._saved.file.output.unit(self._key) if self._saved.file else ()
        return Grain(chunk=unit, chunk_bytes=_UNIT_COST) if unit else _RAW

    async def write(self, device_job: DeviceJob, box: Box, buffer: Buffer) -> None:
        file, dtype = self._saved.file, self.info.dtype
        assert file

        def store(piece: Box, memory: memoryview) -> None:
            with file.guarded():
                file.output.write(self._key, piece, np.frombuffer(memory, dtype).reshape(box_shape(piece)))

        async def move(piece: Box) -> None:
            async with device_job.disk_thread() as thread, device_job.staging() as pinned:
                memory = pinned[: box_size(piece) * dtype.itemsize]
                await device_job.download_view(buffer, view_of(piece, box).in_bytes(dtype.itemsize), memory)
                await in_thread(partial(store, piece, memory), thread)

        # A file of a store that comes whole is encoded straight from pinned memory.
        unit, most = file.output.unit(self._key), PIECE_BYTES // dtype.itemsize
        if unit and math.prod(unit) <= most:
            most = min(most // math.prod(unit), _PIECE_FILES)
        else:
            unit = (1,) * len(box)
        await for_each(pieces(box, unit, most, range(len(box))), move, DISK_THREADS)

    async def finish(self, waiter: Waiter) -> None:
        if self._is_first:
            await self._saved.finish(waiter)

    async def publish(self, waiter: Waiter) -> None:
        if self._is_first:
            await self._saved.publish(waiter)

    def close(self) -> None:
        self._saved.close()
