"""Zeros, which need no upload."""

from clsched.boxes import Box
from clsched.device import Buffer
from clsched.endpoints.resident import ContentsSource
from clsched.engine.endpoint import Source
from clsched.queue.device_job import DeviceJob
from clsched.queue.worker import Worker
from clsched.region import Region
from clsched.store.contents import Contents
from clsched.store.segments import SegmentFolder
from clsched.store.stored import Stored
from clsched.tensor import TensorInfo


class ZerosSource(Source):
    def __init__(self, info: TensorInfo) -> None:
        self.info = info

    async def read(self, device_job: DeviceJob, box: Box, buffer: Buffer, region: Region) -> None:
        await device_job.copy(None, buffer)


class StoredZerosSource(ContentsSource):
    """Zeros in the state directory take neither memory nor disk, whatever their size."""

    def __init__(self, info: TensorInfo, folder: SegmentFolder, worker: Worker) -> None:
        self.info, self._folder, self._worker = info, folder, worker

    def open(self) -> None:
        self._hold(Contents.over(Stored(self._folder, self.info), self._worker))
