"""Tensors that travel in the job's own message, and in its reply."""

import numpy as np

from clsched.boxes import Box, part_at
from clsched.device import Buffer
from clsched.engine.endpoint import Sink, Source
from clsched.graph.grain import Access, Grain
from clsched.queue.device_job import DeviceJob
from clsched.queue.transfers import download_array, upload_array
from clsched.queue.worker import Worker
from clsched.region import Region
from clsched.tensor import Array, TensorInfo, raw_bytes


class InlineSource(Source):
    data: bytes

    def __init__(self, info: TensorInfo, data: bytes) -> None:
        self.info, self.data = info, data

    def grain(self, worker: Worker) -> Grain:
        return Grain(Access.RATHER_WHOLE)

    async def read(self, device_job: DeviceJob, box: Box, buffer: Buffer, region: Region) -> None:
        array = np.frombuffer(self.data, self.info.dtype).reshape(self.info.shape)
        await upload_array(device_job, part_at(array, box), buffer)


class InlineSink(Sink):
    inline = True
    _array: Array | None = None

    async def write(self, device_job: DeviceJob, box: Box, buffer: Buffer) -> None:
        if self._array is None:
            self._array = np.empty(self.info.shape, self.info.dtype)
            self.data = raw_bytes(self._array)
        await download_array(device_job, buffer, part_at(self._array, box))
