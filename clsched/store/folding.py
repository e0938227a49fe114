"""Copies a tensor's patches into its grids, which frees them and makes reads plain again.

A version that has a patch never reads what lies under it. So a patch can be folded into a grid, with readers at work,
as soon as every version that sees that part of the grid has it. Older versions go when their jobs end. One that a
snapshot holds may stay for long, and then the tensor gets grids of its own instead.
"""

import asyncio
import logging

from clsched.boxes import overlap
from clsched.errors import Error, typed
from clsched.queue.block import Block
from clsched.queue.device_job import visiting
from clsched.queue.transfers import Layer, paste
from clsched.queue.waiter import Waiter
from clsched.store.backing import Backing
from clsched.store.contents import Contents, Patch
from clsched.store.grid import Grid
from clsched.store.tensors import Resident, Store

log = logging.getLogger(__name__)

_MOST_PATCHES = 32  # With more, reading through them costs more than one copy of the grids under them.
_PATCH_SHARE = 16  # Patches cannot be evicted, so those of a stored tensor take at most this share of the device.


class PatchFolding:
    """Owned by the event loop's thread."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: dict[Resident, asyncio.Task[None]] = {}

    async def settle(self, tensor: Resident, waiter: Waiter) -> None:
        """Folds what can be folded now, and the rest later. It raises nothing: a patch that stays is still right."""
        if await self._fold_all(tensor, waiter) and tensor not in self._waiting:
            self._waiting[tensor] = asyncio.create_task(self._fold_later(tensor, waiter))

    async def close(self) -> None:
        for task in (tasks := list(self._waiting.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _fold_later(self, tensor: Resident, waiter: Waiter) -> None:
        try:
            while await self._fold_all(tensor, waiter):
                await tensor.contents.lineage.next_release()
        finally:
            del self._waiting[tensor]

    async def _fold_all(self, tensor: Resident, waiter: Waiter) -> bool:
        """Gives whether patches are left that older versions keep from being folded."""
        async with (lineage := tensor.contents.lineage).folding:
            try:
                while not tensor.removed and (contents := tensor.contents).patches and contents.lineage is lineage:
                    if not await self._fold_first(tensor, contents, waiter):
                        return True
            except Exception as cause:
                log.warning("a patch was not folded", extra={"tensor": str(tensor), "error": str(typed(cause))})
        # A tensor that has started afresh from its files has another lock, and only its holder may fold.
        return tensor.contents.lineage is not lineage and await self._fold_all(tensor, waiter)

    async def _fold_first(self, tensor: Resident, contents: Contents, waiter: Waiter) -> bool:
        patch = contents.patches[0]
        grids = [grid for grid in contents.under(patch.box) if grid not in patch.folded_into]
        lacking = [version for version in contents.lineage.versions if patch not in version.patches]
        older = {version: grid for version in lacking for grid in version.under(patch.box) if grid in grids}
        if older and not _outgrown(contents, grids, shared=any(version.tensors for version in older)):
            return False
        if older and contents.backing:
            self._reload(tensor)
            return True
        contents.hold()
        try:
            if older:
                return await self._unshare(tensor, contents, next(iter(older.values())), waiter)
            await _fold(contents, patch, grids, waiter)
            patch.folded_into.update(grids)
            if not tensor.removed:
                now = tensor.contents
                rest = [each for each in now.patches if each is not patch]
                self._store.update(tensor, now.successor(now.info, now.grids, rest, now.backing))
        except Error:
            if not contents.backing or tensor.removed:
                raise
            self._reload(tensor)
        finally:
            contents.release()
        return True

    def _reload(self, tensor: Resident) -> None:
        """Gives a stored tensor empty grids where it has patches. Its files have everything."""
        now = tensor.contents
        assert now.backing
        patched = {grid for patch in now.patches for grid in now.under(patch.box)}
        grids = [_like(grid, now.backing.within(grid.space), now) if grid in patched else grid for grid in now.grids]
        self._store.update(tensor, now.successor(now.info, grids, (), now.backing))

    async def _unshare(self, tensor: Resident, contents: Contents, grid: Grid, waiter: Waiter) -> bool:
        """Gives the tensor a copy of the grid, if there is memory for one."""
        source, tenant = grid.block, tensor.tenant
        assert source
        if tenant.memory + source.nbytes > tenant.limits.tenant_memory:
            return False
        if (block := Block.allocate(contents.worker, source.nbytes)) is None:
            return False
        try:
            async with visiting(contents.worker, waiter, "unshare") as device_job:
                await device_job.copy(source.buffer, block.buffer)
            if not tensor.removed:
                now = tensor.contents
                own = [_like(grid, block, now) if each is grid else each for each in now.grids]
                self._store.update(tensor, now.successor(now.info, own, now.patches, now.backing))
        finally:
            block.release()
        return True


def _outgrown(contents: Contents, grids: list[Grid], *, shared: bool) -> bool:
    """Whether it is time for grids of its own. Those of a stored tensor cost nothing until they are read."""
    nbytes = sum(patch.block.nbytes for patch in contents.patches)
    if len(contents.patches) > _MOST_PATCHES:
        return True
    if contents.backing:
        return shared or nbytes > contents.worker.pool.capacity // _PATCH_SHARE
    return nbytes > sum(grid.block.nbytes for grid in grids if grid.block)


async def _fold(contents: Contents, patch: Patch, grids: list[Grid], waiter: Waiter) -> None:
    # From here on, whatever is loaded has the patch in it. What is on the device, or on its way there, gets it below.
    for grid in grids if patch.backing else ():
        grid.backing = patch.backing and patch.backing.within(grid.space)
    blocks = (block for grid in grids for block in grid.cached.values() if block.buffer)
    cached = [block for block in blocks if overlap(patch.box, block.box) is not None]
    targets = [Layer(grid.space, grid.block.buffer) for grid in grids if grid.block]
    if not cached and not targets:
        return
    async with visiting(contents.worker, waiter, "fold") as device_job:
        for block in cached:
            if block.buffer and (buffer := device_job.pin(block)):
                targets.append(Layer(block.box, buffer))
            else:
                contents.worker.cache.drop(block)
        for loading in [event for block in cached for event in block.loading.values()]:
            await loading.wait()
        await paste(device_job, contents.info.dtype, [Layer(patch.box, patch.block.buffer)], targets)


def _like(grid: Grid, data: Block | Backing, owner: Contents) -> Grid:
    new = Grid(grid.space, data, grid.block_shape)
    if grid is owner.grids[-1] and grid.space:
        new.claimed = owner.info.shape[0]
    return new
