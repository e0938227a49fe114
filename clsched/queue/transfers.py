"""Moving boxes of a tensor between host arrays, a job's buffers, and memory on any of the server's devices."""

import contextlib
from collections.abc import Awaitable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from clsched.boxes import Box, box_shape, cells, common, index_of, run_shape, runs, view_of, whole_box, within
from clsched.device import Buffer
from clsched.graph.form import ALIGNMENT
from clsched.limits import CHUNK_BYTES, PIECE_BYTES
from clsched.ops import TensorPack
from clsched.queue.device_job import DeviceJob, Invocation, succeeded, visiting
from clsched.queue.worker import Worker
from clsched.tensor import Array, DType, Shape, raw_bytes
from clsched.view import coalesce


class Layer(NamedTuple):
    """A buffer with the elements of a box in row-major order. Any of its boxes may have steps."""

    box: Box
    buffer: Buffer
    shown: Box | None = None
    """The part of it that counts, if that is not all."""

    @property
    def visible(self) -> Box:
        return self.box if self.shown is None else self.shown


async def upload_array(job: DeviceJob, array: Array, buffer: Buffer, *, pinned: bool = False) -> None:
    """The array may have any strides. Pinned memory must outlive the job."""
    pinned = pinned and array.flags.c_contiguous

    def move(part: Box) -> Awaitable[None]:
        data = raw_bytes(np.ascontiguousarray(array[index_of(part, whole)]))
        return job.upload(buffer, view_of(part, whole).offset * array.itemsize, data, pinned=pinned)

    await job.in_pieces(_parts(whole := whole_box(array.shape), array.itemsize, pinned=pinned), move)


async def download_array(job: DeviceJob, buffer: Buffer, array: Array, *, pinned: bool = False) -> None:
    pinned = pinned and array.flags.c_contiguous

    def move(part: Box) -> Awaitable[None]:
        out = array[index_of(part, whole)]
        if pinned:
            return job.download(buffer.part(view_of(part, whole).offset * array.itemsize, out.nbytes), raw_bytes(out))
        return _pick(job, Layer(whole, buffer), part, out)

    await job.in_pieces(_parts(whole := whole_box(array.shape), array.itemsize, pinned=pinned), move)


async def paste(job: DeviceJob, dtype: DType, layers: Sequence[Layer], targets: Sequence[Layer]) -> None:
    """Copies what they have in common, on the job's device. A later layer hides an earlier one."""
    calls = []
    for layer in layers:
        for target in targets:
            if (part := common(layer.visible, target.box)) is None:
                continue
            views, buffers = [], []
            for box, buffer, _ in (layer, target):  # The plan then depends only on how the part is aligned.
                view = view_of(part, box).in_bytes(dtype.itemsize)
                assert view.fits(buffer.nbytes), "a kernel checks nothing"
                views.append(view._replace(offset=(buffer.offset + view.offset) % ALIGNMENT))
                buffers.append(job.use(buffer).part(view.offset - views[-1].offset, buffer.nbytes))
            copy = job.worker.device.configure_copy(*coalesce(*views))
            calls.append(Invocation(copy, TensorPack(buffers[:1], buffers[1:])))
    await succeeded(job.compute(calls))


async def gather(job: DeviceJob, dtype: DType, worker: Worker, layers: Sequence[Layer], target: Layer) -> None:
    """Fills a buffer of the job from layers on any device. Between two, the bytes go through the host."""
    if worker is job.worker:
        return await paste(job, dtype, layers, [target])

    async def move(part: Box) -> None:
        array = np.empty(box_shape(part), dtype)
        for layer in layers:
            if (inside := common(layer.visible, part)) is not None:
                await _pick(beside, layer, inside, array[index_of(inside, part)])
        await job.upload(target.buffer, view_of(part, target.box).offset * dtype.itemsize, raw_bytes(array))

    async with _beside(job, worker) as beside:
        await job.in_pieces(_parts(target.box, dtype.itemsize), move)
    return None


async def scatter(job: DeviceJob, dtype: DType, source: Layer, worker: Worker, shape: Shape, target: Buffer) -> None:
    """Copies a buffer of the job into its box of a whole tensor, on any device."""
    if worker is job.worker:
        return await paste(job, dtype, [source], [Layer(whole_box(shape), target)])

    async def move(part: Box) -> None:
        await _pick(job, source, part, array := np.empty(box_shape(part), dtype))
        length, starts = runs(part, shape)
        for start, run in zip(starts, array.reshape(-1, length), strict=True):
            await beside.upload(beside.use(target), start * dtype.itemsize, raw_bytes(run))

    async with _beside(job, worker) as beside:
        await job.in_pieces(_parts(source.box, dtype.itemsize), move)
    return None


def _beside(job: DeviceJob, worker: Worker) -> contextlib.AbstractAsyncContextManager[DeviceJob]:
    return visiting(worker, job.waiter, job.account.label, urgent=job.urgent)


def _parts(box: Box, itemsize: int, *, pinned: bool = False) -> Iterator[Box]:
    """Contiguous parts of a box, each of which one step can move."""
    space, most = whole_box(box_shape(box)), (PIECE_BYTES if pinned else CHUNK_BYTES) // itemsize
    return (within(box, cell) for cell in cells(space, run_shape(box_shape(box), most), space))


async def _pick(job: DeviceJob, layer: Layer, box: Box, out: Array) -> None:
    """Downloads all that lies between the box's first element and its last, a chunk at a time."""
    view, itemsize = view_of(box, layer.box), out.itemsize
    if (nbytes := len(view.extent()) * itemsize) > CHUNK_BYTES:
        axis = next(axis for axis, span in enumerate(box) if len(span) > 1)
        for half in box[axis][: len(box[axis]) // 2], box[axis][len(box[axis]) // 2 :]:
            part = *box[:axis], half, *box[axis + 1 :]
            await _pick(job, layer, part, out[index_of(part, box)])
        return

    def copy_out(memory: memoryview) -> None:
        out[...] = np.ndarray(view.shape, out.dtype, memory, strides=[step * itemsize for step in view.strides])

    await job.download(job.use(layer.buffer).part(view.offset * itemsize, nbytes), copy_out)
