"""Writes and appends: what they may change, and the version that each makes."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence

from clsched.boxes import Box, box_size, slices, whole_box
from clsched.errors import BadIndex, InvalidArgument, ResourceExhausted, brief
from clsched.limits import MIB
from clsched.ops import Concatenate, Index
from clsched.queue.block import Block
from clsched.store.backing import Backing
from clsched.store.contents import Contents, Patch
from clsched.store.grid import Grid, fits
from clsched.store.opened import Opened
from clsched.store.saving import Draft
from clsched.store.tensors import Derived, Resident
from clsched.tensor import Quantization, TensorInfo

MAX_PATCHES = 1024

_FIRST_APPENDS, _MOST_FIRST_BYTES = 16, 64 * MIB  # The room that a tensor's first append makes.
_FULL_SHARE = 15 / 16  # A stored tensor that grows past this share of its device is cut into small blocks.


class Change(Draft, ABC):
    """What a transaction is to do to a tensor that exists."""

    def __init__(self, tensor: Resident, data: TensorInfo) -> None:
        if isinstance(tensor.contents.backing, Opened):
            raise InvalidArgument(f"{tensor} is backed by a file, and read-only; use load for a copy", "READ_ONLY")
        if isinstance(tensor, Derived):
            raise InvalidArgument(f"{tensor} is derived, and read-only; change its inputs, or keep a copy", "READ_ONLY")
        if data.dtype != tensor.info.dtype:
            raise InvalidArgument(f"the data is {data.dtype}, but {tensor} is {tensor.info.dtype}", "BAD_DTYPE")
        if data.ndim != tensor.info.ndim:
            raise InvalidArgument(f"the data {data} and {tensor}, {tensor.info}, differ in rank", "BAD_SHAPE")
        self.tensor, self.data = tensor, data
        self.backing: Backing | None = None
        """The tensor's files as they are to be."""
        super().__init__(tensor.contents.worker, *self.place())

    @abstractmethod
    def place(self) -> tuple[TensorInfo, Box]:
        """What the tensor would be, and where in it the data would lie, if the change were made now."""

    def version(self, room: int) -> Contents:
        """The new one, with a hold for the caller. It takes at most `room` bytes of memory besides the data's."""
        old = self.tensor.contents
        # The tensor may be moving to the state directory, or have moved on from a lost device.
        patches = self.block and old.backing and old.worker is self.block.worker and len(old.patches) < MAX_PATCHES
        with contextlib.ExitStack() as spares:
            afresh = not patches and self.backing and Contents.over(self.backing, old.worker)
            (new := afresh or self._applied(old, room, spares)).hold()
        return new

    def close(self) -> None:
        super().close()
        self.backing = None

    @abstractmethod
    def _applied(self, old: Contents, room: int, spares: contextlib.ExitStack) -> Contents:
        """Does the work of `version`, with the old one's grids. `spares` releases the blocks that it allocates."""

    async def make_way(self) -> None:
        """Waits for earlier changes to be folded in, so that a burst of them cannot pile up as patches.

        A stored tensor's fold may need memory that this job has. That tensor starts afresh instead, in `version`.
        """
        if self.tensor.contents.backing:
            return
        async with self.tensor.contents.lineage.folding:
            pass
        if len(self.tensor.contents.patches) >= MAX_PATCHES:
            cause = f"{self.tensor} has had {MAX_PATCHES} changes since a snapshot, and there is no memory for a copy"
            raise ResourceExhausted(f"{cause} of its own; delete the snapshot", "OUT_OF_MEMORY")

    def _patched(self, old: Contents, grids: Sequence[Grid]) -> Contents:
        assert self.block
        patches = [*old.patches, Patch(self.region, self.block, self.backing)] if self.data.size else old.patches
        return old.successor(self.info, grids, patches, self.backing)


class Write(Change):
    def __init__(self, tensor: Resident, data: TensorInfo, starts: Sequence[int], steps: Sequence[int]) -> None:
        """The region has the data's shape. No starts stand for zeros, and no steps for ones."""
        self._starts, self._steps = starts or [0] * data.ndim, steps or [1] * data.ndim
        super().__init__(tensor, data)

    def place(self) -> tuple[TensorInfo, Box]:
        info, starts, steps = self.tensor.info, self._starts, self._steps
        if not len(starts) == len(steps) == info.ndim or min(steps, default=1) < 1:
            raise BadIndex(f"a write to {info} needs a start and a step of 1 or more for each axis")
        spans = zip(starts, self.data.shape, steps, strict=True)
        region = tuple(range(at, at + n * step, step) if n > 1 else range(at, at + n) for at, n, step in spans)
        if any(span and (span[0] < 0 or span[-1] >= size) for span, size in zip(region, info.shape, strict=True)):
            raise BadIndex(f"the region {brief(region)} reaches outside {self.tensor}, {info}")
        has_scales = self.data.quantization and self.data.size
        if has_scales and _scales(self.data) != _scales(Index(slices(region)).validate(info)):
            raise InvalidArgument(f"the data is not quantized as that region of {self.tensor} is", "QUANTIZED")
        return info, region

    def _applied(self, old: Contents, room: int, spares: contextlib.ExitStack) -> Contents:
        return self._patched(old, old.grids)


class Append(Change):
    """The last grid has room to spare, which grows with what has been appended. So the grids stay few."""

    def place(self) -> tuple[TensorInfo, Box]:
        info, data = self.tensor.info, self.data
        if not data.quantization and info.quantization and info.quantization.axis != 0:
            data = TensorInfo(data.shape, data.dtype, info.quantization)  # It is taken for stored values.
        grown = Concatenate(0).validate([info, data])
        self.tensor.tenant.limits.check("tensor_bytes", grown.nbytes, "the bytes of a tensor")
        return grown, (range(info.shape[0], grown.shape[0]), *whole_box(info.shape[1:]))

    def _applied(self, old: Contents, room: int, spares: contextlib.ExitStack) -> Contents:
        rows, last, worker = self.region[0], old.grids[-1], old.worker
        if not self.data.size:
            if old.info.size:
                return self._patched(old, old.grids)
            assert self.block
            grid = Grid(whole_box(self.info.shape), self.backing or self.block)
            return old.successor(self.info, [grid], (), self.backing)
        large = self.backing and not fits(self.info.nbytes, worker, _FULL_SHARE)
        if self.backing and large and (len(old.grids) > 1 or last.is_single or rows.stop > last.space[0].stop):
            grid = Grid.fine(self._space(0, 2 * rows.stop), self.backing, worker)
            grid.claimed = rows.stop
            return old.successor(self.info, [grid], (), self.backing)
        if last.claimed == rows.start and rows.stop <= last.space[0].stop:
            last.claimed = rows.stop
            return self._patched(old, old.grids)
        grids = list(old.grids) if old.info.size else []
        space = self._space(rows.start, len(rows) * self._appends(old, room))
        spare = None
        if not self.backing and len(space[0]) > len(rows):
            spare = Block.allocate(worker, box_size(space) * self.data.dtype.itemsize)
        if not (data := self.backing or spare):
            assert self.block
            return old.successor(self.info, [*grids, Grid(self.region, self.block)], old.patches, None)
        grids.append(Grid(space, data))
        grids[-1].claimed = rows.stop
        if spare:
            spares.callback(spare.release)
        return self._patched(old, grids)

    def _appends(self, old: Contents, room: int) -> int:
        """For how many appends like this one a new grid is made. It takes at most half of the memory that is left."""
        nbytes, worker = self.data.nbytes, old.worker
        first = next(old.parts())[1]
        appended = old.info.nbytes - box_size(first) * self.data.dtype.itemsize * (first == old.grids[0].space)
        wanted = max(2 * appended, min(_FIRST_APPENDS * nbytes, _MOST_FIRST_BYTES))
        left = worker.pool.capacity - old.info.nbytes if self.backing else min(worker.policy.memory.free, room)
        return max(min(wanted, left // 2, worker.pool.largest // 2) // nbytes, 1)

    def _space(self, start: int, rows: int) -> Box:
        return range(start, start + rows), *self.region[1:]


def _scales(info: TensorInfo) -> Quantization | None:
    """A single scale along an axis means the same as one for the whole tensor."""
    quantization = info.quantization
    if quantization and quantization.axis is not None and info.shape[quantization.axis] == 1:
        return quantization.picked(0, None)
    return quantization
