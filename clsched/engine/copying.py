"""Copying between one of a job's buffers and memory that lies on any of the server's devices."""

import contextlib
from collections.abc import AsyncIterator

from clsched.device import Buffer
from clsched.queue.device_job import DeviceJob, visiting
from clsched.queue.worker import Worker


@contextlib.asynccontextmanager
async def reaching(device_job: DeviceJob, worker: Worker, buffer: Buffer) -> AsyncIterator[DeviceJob]:
    """The DeviceJob whose steps may use a buffer that the caller holds. On another device it lasts for the block."""
    if worker is device_job.worker:
        device_job.use(buffer)
        yield device_job
        return
    async with visiting(worker, device_job.ticket.flow, device_job.account.label, urgent=device_job.urgent) as beside:
        beside.use(buffer)
        yield beside


async def copy(reader: DeviceJob, source: Buffer, writer: DeviceJob, target: Buffer) -> None:
    """Two devices share no context, so between them the bytes go through the host."""

    async def through_the_host(offset: int, size: int) -> None:
        await writer.upload(target, offset, memoryview(await reader.download(source, offset, size, bytes)))

    if reader is writer:
        await writer.copy(source, target)
    else:
        await writer.in_pieces(source.nbytes, through_the_host)
