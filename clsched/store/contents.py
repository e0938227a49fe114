"""One version of a tensor's elements, as a device has them. A version never changes, so readers need no lock.

A write or an append makes a new version that shares the old one's grids, and has the new data as a *patch* over them.
That is what makes it atomic. folding.py then copies the patch into the grids, once no version can see the difference.
"""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from clsched.boxes import Box, overlap, whole_box
from clsched.graph.growth import rows_of
from clsched.queue.block import Block
from clsched.queue.transfers import Layer
from clsched.queue.worker import Worker
from clsched.store.backing import Backing
from clsched.store.grid import Grid, fits
from clsched.store.stored import Stored
from clsched.tensor import TensorInfo


@dataclass(eq=False)
class Patch:
    box: Box
    """It may have steps."""
    block: Block
    backing: Backing | None
    """That of the version which it made."""
    folded_into: set[Grid] = field(default_factory=set)


class Lineage:
    """What all versions that may share a grid have in common."""

    __slots__ = ("folding", "versions", "waiters")

    def __init__(self) -> None:
        self.folding = asyncio.Lock()
        self.versions: set[Contents] = set()
        self.waiters: list[asyncio.Future[None]] = []

    def next_release(self) -> "asyncio.Future[None]":
        """It is done when a tensor has let go of one of the versions, or the last job has."""
        self.waiters.append(waiter := asyncio.get_running_loop().create_future())
        return waiter

    def wake(self) -> None:
        while self.waiters:
            if not (waiter := self.waiters.pop()).done():
                waiter.set_result(None)


@dataclass(eq=False, repr=False)
class Contents:
    """Tensors and jobs hold it, and its maker must do so at once. When the last lets go, it frees what only it had."""

    info: TensorInfo
    worker: Worker
    grids: Sequence[Grid]
    """They follow each other along the first axis. With a backing, all of them are cached."""
    patches: Sequence[Patch] = ()
    backing: Backing | None = None
    lineage: Lineage = field(default_factory=Lineage)

    def __post_init__(self) -> None:
        self.blocks = (*(grid.block for grid in self.grids if grid.block), *(patch.block for patch in self.patches))
        """Its resident ones."""
        self.tensors = self._jobs = 0
        self.lineage.versions.add(self)
        for grid in self.grids:
            grid.users += 1

    @staticmethod
    def of(info: TensorInfo, block: Block) -> "Contents":
        return Contents(info, block.worker, [Grid(whole_box(info.shape), block)])

    @staticmethod
    def over(backing: Backing, worker: Worker) -> "Contents":
        """Nothing is on the device yet."""
        info, space = backing.info, whole_box(backing.info.shape)
        single = not info.size or fits(info.nbytes, worker)
        grid = Grid(space, backing) if single else Grid.fine(space, backing, worker)
        return Contents(info, worker, [grid], backing=backing)

    def successor(
        self, info: TensorInfo, grids: Sequence[Grid], patches: Sequence[Patch], backing: Backing | None
    ) -> "Contents":
        return Contents(info, self.worker, grids, patches, backing, self.lineage)

    def first_rows(self, info: TensorInfo) -> "Contents":
        """The version that a handle from before some appends sees."""
        if self.backing:  # Shared grids would keep the files of the later rows on the disk.
            assert isinstance(self.backing, Stored)
            return Contents.over(self.backing.resized(info), self.worker)
        whole = whole_box(info.shape)
        grids = self.under(whole) or self.grids[:1]
        # A patch must not reach into rows that the new version may gain by appends of its own.
        shown = ((patch, box) for patch in self.patches if (box := overlap(patch.box, whole)) is not None)
        patches = [patch if box == patch.box else Patch(box, patch.block, None) for patch, box in shown]
        return self.successor(info, grids, patches, None)

    def grid_with(self, box: Box) -> Grid | None:
        """The grid that has all of a box by itself, if any does."""
        grids = self.grids if len(self.grids) == 1 else self.under(box)
        return grids[0] if len(grids) == 1 and not self.patches else None

    def parts(self) -> Iterator[tuple[Grid, Box]]:
        """Each grid, with the box of the tensor that it holds."""
        ends = [grid.space[0].start for grid in self.grids[1:]] + [rows_of(self.info)]
        for grid, end in zip(self.grids, ends, strict=True):
            space = grid.space
            yield grid, space and (range(space[0].start, min(space[0].stop, end)), *space[1:])

    def layers(self) -> list[Layer]:
        """What it has in resident blocks. Without a backing, that is all of it."""
        grids = [Layer(grid.space, grid.block.buffer, box) for grid, box in self.parts() if grid.block]
        return grids + [Layer(patch.box, patch.block.buffer) for patch in self.patches]

    def under(self, region: Box) -> list[Grid]:
        return [grid for grid, box in self.parts() if overlap(region, box) is not None]

    def hold(self) -> None:
        self._jobs += 1
        for block in self.blocks:
            block.hold()

    def release(self) -> None:
        self._jobs -= 1
        for block in self.blocks:
            block.release()
        self._end_if_unused()

    def add_tensor(self) -> None:
        """A patch is only held, so its memory counts as deleted: jobs wait for it to be folded, and are not refused."""
        self.tensors += 1
        for grid in self.grids:
            if grid.block:
                grid.block.add_tensor()
        for patch in self.patches:
            patch.block.hold()

    def remove_tensor(self) -> None:
        self.tensors -= 1
        for grid in self.grids:
            if grid.block:
                grid.block.remove_tensor()
        for patch in self.patches:
            patch.block.release()
        self.lineage.wake()
        self._end_if_unused()

    def _end_if_unused(self) -> None:
        if self._jobs or self.tensors:
            return
        for grid in self.grids:
            grid.users -= 1
            if not grid.users:
                for block in grid.cached.values():
                    self.worker.cache.drop(block)
                grid.backing = None
        # Files go with the last reference to them, which a job that has ended must not be.
        self.grids, self.patches, self.blocks, self.backing = (), (), (), None
        self.lineage.versions.remove(self)
        self.lineage.wake()
