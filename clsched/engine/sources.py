"""The sources that need no call of their own: bytes and a resident tensor."""

from clsched.device import Buffer
from clsched.engine.copying import copy, reaching
from clsched.engine.spec import Source
from clsched.queue.block import Block
from clsched.queue.device_job import DeviceJob
from clsched.store.tensors import Resident
from clsched.tensor import TensorInfo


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
        self.info, self.labels, self.block = tensor.info, tensor.labels, tensor.block

    def open(self) -> None:
        self.block.hold()

    def close(self) -> None:
        self.block.release()

    async def fill(self, device_job: DeviceJob, buffer: Buffer) -> None:
        """Brings the tensor from another device."""
        async with reaching(device_job, self.block.worker, self.block.buffer) as reader:
            await copy(reader, self.block.buffer, device_job, buffer)
