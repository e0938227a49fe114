"""The sources and sinks in memory that the caller shares with the server."""

from typing import Generic, TypeVar

from clsched.device import Buffer
from clsched.engine.copying import copy, reaching
from clsched.engine.spec import CardPlace, Endpoint, Sink, Source
from clsched.limits import MIB
from clsched.queue.device_job import DeviceJob
from clsched.store.shared import CardRegion, HostRegion, Region
from clsched.store.transaction import Transaction
from clsched.tensor import TensorInfo

R = TypeVar("R", bound=Region)

_STEP_BYTES = 8 * MIB


class _Shared(Endpoint, Generic[R]):
    def __init__(self, region: R, offset: int) -> None:
        self._region, self._offset = region, offset

    def open(self) -> None:
        self._region.hold()

    def close(self) -> None:
        self._region.release()


class _SharedSource(_Shared[R], Source):
    reads_caller = True

    def __init__(self, info: TensorInfo, region: R, offset: int) -> None:
        region.check_span(offset, info)
        super().__init__(region, offset)
        self.info = info


class _SharedSink(_Shared[R], Sink):
    def prepare(self, info: TensorInfo, transaction: Transaction, origin: Source | None) -> None:
        self._region.check_span(self._offset, info)


class HostSource(_SharedSource[HostRegion]):
    async def fill(self, device_job: DeviceJob, buffer: Buffer) -> None:
        view = self._region.views[device_job.worker][self._offset :]
        await device_job.in_pieces(
            buffer.nbytes,
            lambda at, size: device_job.upload(buffer, at, view[at : at + size], pinned=True),
            _STEP_BYTES,
        )


class HostSink(_SharedSink[HostRegion]):
    async def drain(self, device_job: DeviceJob, buffer: Buffer) -> None:
        view = self._region.views[device_job.worker][self._offset :]
        await device_job.in_pieces(
            buffer.nbytes, lambda at, size: device_job.download_into(buffer, at, view[at : at + size]), _STEP_BYTES
        )


class CardSource(_SharedSource[CardRegion]):
    card: CardPlace

    def __init__(self, info: TensorInfo, region: CardRegion, offset: int) -> None:
        super().__init__(info, region, offset)
        self.card = CardPlace(region, offset)

    async def fill(self, device_job: DeviceJob, buffer: Buffer) -> None:
        async with reaching(device_job, self.card.worker, shared := self.card.buffer(buffer.nbytes)) as reader:
            await copy(reader, shared, device_job, buffer)


class CardSink(_SharedSink[CardRegion]):
    card: CardPlace

    def __init__(self, region: CardRegion, offset: int) -> None:
        super().__init__(region, offset)
        self.card = CardPlace(region, offset)

    async def drain(self, device_job: DeviceJob, buffer: Buffer) -> None:
        async with reaching(device_job, self.card.worker, shared := self.card.buffer(buffer.nbytes)) as writer:
            await copy(device_job, buffer, writer, shared)
