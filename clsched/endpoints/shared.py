"""Memory that the caller shares with the server: on the host, or on one of the server's cards."""

from typing import Any, Generic, TypeVar

import numpy as np

from clsched.boxes import Box, box_size, part_at, run_count, view_of, whole_box
from clsched.device import Buffer
from clsched.engine.endpoint import Endpoint, Sink, Source
from clsched.graph.form import ALIGNMENT
from clsched.graph.grain import WHOLE, Access, Grain
from clsched.limits import KIB
from clsched.queue.device_job import DeviceJob
from clsched.queue.transfers import Layer, download_array, gather, scatter, upload_array
from clsched.queue.worker import Worker
from clsched.region import Region
from clsched.store.shared import CardRegion, HostRegion, SharedRegion
from clsched.store.transaction import Transaction
from clsched.tensor import Array, TensorInfo

R = TypeVar("R", bound=SharedRegion)

_RUN_BYTES = 16 * KIB  # Only a contiguous box is moved with no copy on the host.


class SharedPlaces:
    """Those of one job, since an output may overwrite an input. Such an input is read whole before any is written."""

    def __init__(self) -> None:
        self.outputs: list[_Place[SharedRegion]] = []

    def source(self, info: TensorInfo, region: HostRegion | CardRegion, offset: int) -> Source:
        region.check_span(offset, info)
        kind: Any = _CardSource if isinstance(region, CardRegion) else _HostSource
        source: Source = kind(self, region, offset)
        source.info = info
        return source

    def sink(self, region: HostRegion | CardRegion, offset: int) -> Sink:
        return _CardSink(self, region, offset) if isinstance(region, CardRegion) else _HostSink(self, region, offset)


class _Place(Endpoint, Generic[R]):
    def __init__(self, places: SharedPlaces, region: R, offset: int) -> None:
        self.region, self.offset, self._outputs = region, offset, places.outputs
        self.home = region.workers[0] if isinstance(region, CardRegion) else None

    def open(self) -> None:
        self.region.hold()

    def close(self) -> None:
        self.region.release()
        self._outputs.clear()

    def grain(self, worker: Worker) -> Grain:
        if isinstance(self, Source) and any(map(self._overlaps, self._outputs)):
            return WHOLE
        if worker is self.home and self.offset % ALIGNMENT == 0:
            return Grain(Access.IN_PLACE)
        return Grain(Access.RATHER_WHOLE if isinstance(self, Source) else Access.ANY, run_bytes=_RUN_BYTES)

    def prepare(self, info: TensorInfo, worker: Worker, transaction: Transaction, origin: Source | None) -> bool:
        self.region.check_span(self.offset, info)
        self.info = info
        self._outputs.append(self)  # type: ignore[arg-type]
        return True

    def _overlaps(self, other: "_Place[SharedRegion]") -> bool:
        ends = self.offset + self.info.nbytes, other.offset + other.info.nbytes
        return other.region is self.region and max(self.offset, other.offset) < min(ends)


class _OnHost(_Place[HostRegion]):
    def _array(self, device_job: DeviceJob, box: Box) -> Array:
        whole: Array = np.ndarray(self.info.shape, self.info.dtype, self.region.views[device_job.worker], self.offset)
        return part_at(whole, box)


class _HostSource(_OnHost, Source):
    async def read(self, device_job: DeviceJob, box: Box, buffer: Buffer, region: Region) -> None:
        await upload_array(device_job, self._array(device_job, box), buffer, pinned=True)


class _HostSink(_OnHost, Sink):
    async def write(self, device_job: DeviceJob, box: Box, buffer: Buffer) -> None:
        await download_array(device_job, buffer, self._array(device_job, box), pinned=True)


class _OnCard(_Place[CardRegion]):
    home: Worker

    def lend(self, device_job: DeviceJob, box: Box | None = None) -> Buffer | None:
        whole, itemsize = self._layer(), self.info.dtype.itemsize
        box = whole.box if box is None else box
        start = view_of(box, whole.box).offset * itemsize if all(box) else 0
        if self.grain(device_job.worker).access is not Access.IN_PLACE or start % ALIGNMENT:
            return None
        part = whole.buffer.part(start, box_size(box) * itemsize)
        return device_job.use(part) if run_count(box, self.info.shape) <= 1 else None

    def _layer(self) -> Layer:
        assert self.region.whole
        return Layer(whole_box(self.info.shape), self.region.whole.part(self.offset, self.info.nbytes))


class _CardSource(_OnCard, Source):
    async def read(self, device_job: DeviceJob, box: Box, buffer: Buffer, region: Region) -> None:
        await gather(device_job, self.info.dtype, self.home, [self._layer()], Layer(box, buffer))


class _CardSink(_OnCard, Sink):
    async def write(self, device_job: DeviceJob, box: Box, buffer: Buffer) -> None:
        await scatter(device_job, self.info.dtype, Layer(box, buffer), self.home, self.info.shape, self._layer().buffer)
