"""The sources that the store has, or is about to: a resident tensor, and a file that is to stay where it is."""

from functools import partial
from itertools import islice

from clsched.boxes import Box, box_shape, box_size, cell_count, cells, overlap, run_count, view_of, whole_box
from clsched.device import Buffer
from clsched.engine.endpoint import Source
from clsched.errors import Error
from clsched.graph.form import ALIGNMENT
from clsched.graph.grain import Access, Grain
from clsched.labels import Labels
from clsched.limits import GIB
from clsched.queue.block import Block
from clsched.queue.device_job import DeviceJob
from clsched.queue.transfers import Layer, gather, paste
from clsched.queue.waiter import Waiter
from clsched.queue.worker import Worker
from clsched.region import Region
from clsched.store.clients import Tenant
from clsched.store.contents import Contents
from clsched.store.files import DataRoot
from clsched.store.grid import Grid, fits
from clsched.store.loading import Wanted, fetch, load, near
from clsched.store.opened import Opened
from clsched.store.tensors import Resident
from clsched.tensor import TensorInfo

_IN_PLACE, _CACHED, _SCATTERED = Grain(Access.IN_PLACE), Grain(Access.CACHED), Grain(run_bytes=128)
_PINNED_SHARE, _MOST_PINNED_BYTES = 4, GIB  # Of the small blocks that one read has at a time.


class ContentsSource(Source):
    """The job sees one version of a tensor, whatever happens to that meanwhile. It may have only the first rows."""

    def close(self) -> None:
        if self.contents:
            self.contents.release()

    async def inspect(self, waiter: Waiter) -> None:
        if self.contents and (backing := self.contents.backing):
            try:
                await backing.ready(waiter)
            except Error as error:
                raise self._reported(error) from None

    def grain(self, worker: Worker) -> Grain:
        assert self.contents
        if worker is self.home and (grid := self.contents.grid_with(self._whole)) and (block := grid.whole):
            return _IN_PLACE if isinstance(block, Block) else _CACHED
        return self.contents.backing.grain if self.contents.backing else _SCATTERED

    def lend(self, device_job: DeviceJob, box: Box | None = None) -> Buffer | None:
        assert self.contents
        grid = self.contents.grid_with(self._whole if box is None else box)
        if device_job.worker is not self.home or not grid or not (block := grid.whole):
            return None
        start, nbytes, itemsize = 0, self.info.nbytes, self.info.dtype.itemsize
        if box is not None:
            start, nbytes = view_of(box, grid.space).offset * itemsize, box_size(box) * itemsize
            if start % ALIGNMENT or run_count(box, box_shape(grid.space)) > 1:
                return None
        if isinstance(block, Block):
            return block.buffer.part(start, nbytes)
        buffer = device_job.pin(block, start, nbytes)
        device_job.worker.cache.hits += buffer is not None
        return buffer

    async def read(self, device_job: DeviceJob, box: Box, buffer: Buffer, region: Region) -> None:
        contents, target = self.contents, Layer(box, buffer)
        assert contents
        try:
            if contents.backing and not await self._through_cache(device_job, contents, target, region):
                await fetch(device_job, contents.backing, box, buffer, region)
            else:
                await gather(device_job, self.info.dtype, contents.worker, contents.layers(), target)
        except Error as error:
            raise (error if error is device_job.account.error else self._reported(error)) from None

    def _reported(self, error: Error) -> Error:
        return error.within("the input")

    def _hold(self, contents: Contents) -> None:
        contents.hold()
        self.contents, self.home, self._whole = contents, contents.worker, whole_box(self.info.shape)

    async def _through_cache(self, device_job: DeviceJob, contents: Contents, target: Layer, region: Region) -> bool:
        """Fills in all but the patches. Gives False if the cache has no room for it, or is better off without it."""
        parts = [(grid, part) for grid, own in contents.parts() if (part := overlap(target.box, own)) is not None]
        touched = sum(cell_count(grid.space, grid.block_shape, part) * self._block_bytes(grid) for grid, part in parts)
        has_room = not device_job.scans and fits(touched, contents.worker, 1)
        if device_job.worker is not self.home or not (has_room or all(grid.whole for grid, _ in parts)):
            return False
        most = min(self.home.pool.capacity // _PINNED_SHARE, _MOST_PINNED_BYTES)
        for grid, part in parts:
            assert grid.backing
            blocks = map(grid.cached_block, filter(region.touches, cells(grid.space, grid.block_shape, part)))
            while some := list(islice(blocks, max(most // self._block_bytes(grid), 1))):
                wanted = [Wanted(grid, block, overlap(part, block.box) or ()) for block in some]
                pins = [(each, device_job.pin(each.block)) for each in wanted]
                layers = [Layer(each.block.box, pin, each.box) for each, pin in pins if pin]
                if len(layers) == len(wanted):
                    parts_of = ((each, near(grid.backing, each.box, region)) for each in wanted)
                    await load(device_job, [each._replace(box=box) for each, boxes in parts_of for box in boxes])
                    await paste(device_job, self.info.dtype, layers, [target])
                for layer in layers:
                    device_job.free(layer.buffer)
                if len(layers) < len(wanted):
                    return False
        return True

    def _block_bytes(self, grid: Grid) -> int:
        return box_size(whole_box(grid.block_shape)) * self.info.dtype.itemsize


class ResidentSource(ContentsSource):
    def __init__(self, tensor: Resident, info: TensorInfo, reader: Tenant, through: Resident | None = None) -> None:
        """An input that is read `through` a derived tensor shows nothing of itself but values."""
        shown = through or tensor
        self.info, self.labels, self.known_as = info, shown.labels, shown.known_as
        self._subject, self._latest, self._reader = shown, tensor.contents, reader
        if (backing := self._latest.backing) and (failure := backing.failure):
            raise self._reported(failure)

    def open(self) -> None:
        self._hold(self._latest)

    def _reported(self, error: Error) -> Error:
        """Only the tenant that opened a file learns its path, or anything else in it."""
        if isinstance(file := self._latest.backing, Opened) and file.record.tenant != self._reader.name:
            error = type(error)(f"another tenant's file cannot be read ({error.reason})", error.reason)
        return error.within(str(self._subject))


class OpenedSource(ContentsSource):
    """A file under the data root, of which the job reads only what it needs. Keeping it keeps no copy."""

    def __init__(self, root: DataRoot, tenant: Tenant, path: str, key: str | None, raw: bool, worker: Worker) -> None:
        self._root, self._open, self._worker = root, partial(Opened.open, root, tenant, path, key, raw), worker

    async def inspect(self, waiter: Waiter) -> None:
        opened, reader = await self._root.threads.run(waiter, self._open)
        self.info, self.labels = reader.info, Labels.of(reader.axes, reader.attrs)
        self._hold(Contents.over(opened, self._worker))
