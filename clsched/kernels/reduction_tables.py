"""The tables of a reduction's tile, and the struct of parts.cl that points to them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clsched.kernels.blocks import Blocks
from clsched.kernels.layout import (
    WIDEST,
    Axis,
    Field,
    Launch,
    Stride,
    Tables,
    divisor,
    even_share,
    longs,
    places,
    round_up,
)
from clsched.kernels.programs import Access
from clsched.kernels.reduction_tile import LONG_BATCH, REDUCE_LOADS, SHORT_BATCH, Tile
from clsched.tensor import Array
from clsched.view import offsets

_FEW_MEMBERS = 8  # One work-item combines these faster than several could.
_NEAR_BYTES = 64 << 10  # Rows further apart are on pages of their own, and a CPU follows only a few of those at once.


class Reduce(NamedTuple):
    """parts.cl explains the fields."""

    part_bytes: int
    outer: Sequence[Axis] = ()
    inner: Axis | None = None
    ahead: int = 0
    tiles: int = 1
    steps: int = 0
    depth: int = 0
    layers: int = 1
    batch: int = 0
    slots: Field = 0
    slot_count: int = 0
    columns: Field = 0
    pitch: int = 0
    sources: Field = 0
    aligned: int = 0
    steps_at: int = 0
    fold_shift: int = 0
    members: Field = 0
    member_count: int = 0
    owners: Field = 0
    owner_count: int = 0
    passes: Field = 0
    pass_count: int = 0
    sharers: int = 0
    in_a_row: int = 0

    def fields(self, sources: int, tables: Tables) -> list[Field]:
        inner = self.inner or Axis(1, 0, 0, (0,) * sources)
        outer = tables.grid([Stride(axis) for axis in self.outer], sources)
        wide = longs(*inner.strides, self.ahead, self.part_bytes)
        return [outer, wide, *divisor(self.tiles), *divisor(inner.size), *self[self._fields.index("steps") :]]  # type: ignore[list-item]


def tile_launch(tile: Tile, blocks: Blocks, head: bytes, result_size: int, part_bytes: int, tables: Tables) -> Launch:
    """The blocks are the tile's, with the places that its results or totals go to."""
    axes, (extents, spanned, span, ragged), sources = blocks.axes, tile.shape, len(blocks.starts)
    counts, fold, accumulator = tile.counts(tile.shape), tile.fold(), tile.accumulator
    layer_values = tile.slots * tile.lanes // fold
    layered, layers = tile.layers(layer_values * accumulator.value_bytes)

    # Where each position of the box lies among the values.
    stacked = [a for a, extent in enumerate(extents) if a not in spanned and extent > 1]
    pitches, pitch = {a: axes[a].src // fold or 1 for a in spanned}, round_up(span, tile.lanes) // fold
    for a in stacked:
        pitches[a], pitch = pitch, pitch * extents[a]
    members = offsets((extents[a] // (1 if a else fold), pitches[a]) for a in pitches if axes[a].reduced)
    results = [(extents[a], axes[a].dst, pitches[a]) for a in pitches if not axes[a].reduced]
    if layers > 1:
        results.append((layers, extents[layered] * axes[layered].dst, layer_values))
    owners, passes, sharers = _results(tile, results, len(members))
    in_a_row = len(members) == 1 and np.array_equal(owners, np.arange(len(owners)) * ((result_size << 16) + 1))

    kept = [(a, extents[a] * (layers if a == layered else 1)) for a, axis in enumerate(axes) if not axis.reduced]
    grid = [Stride(axes[a].in_bytes(), extent, extent) for a, extent in kept]
    stepped = sorted((a for a, axis in enumerate(axes) if axis.reduced and counts[a] > 1), key=lambda a: a != ragged)
    steps = [axes[a].in_bytes(extents[a])._replace(size=counts[a]) for a in stepped] or [Axis(1, 0, 0, (0,) * sources)]
    steps += [axes[layered].in_bytes(extents[layered])._replace(size=layers, dst=0)] if layers > 1 else []
    slots, columns = _slots(tile, stacked)
    moves = [blocks.starts, np.bitwise_or.reduce(slots).tolist(), *(axis.sources for axis in steps)]
    moves += [axes[a].in_bytes(n).sources for a, e in kept if e < axes[a].size for n in (e, axes[a].size - e)]
    dense = [
        (n, min(size * tile.lanes, WIDEST)) for n, size in enumerate(tile.sizes) if tile.accesses[n] is Access.DENSE
    ]
    reaches = [sum(max((axis.size - 1) * axis.sources[n], 0) for axis in axes) for n in range(sources)]
    ends = [(kind, reach + size) for kind, reach, size in zip(tile.accesses, reaches, [*tile.sizes, 0], strict=False)]

    batch, ahead = SHORT_BATCH, 0
    if ragged in spanned:  # The steps go along a row of the source, so they are one stream.
        batch = LONG_BATCH
    elif tile.steps >= 2 * SHORT_BATCH:  # Each step is a stream, and what comes next is the next batch.
        batch = ahead = SHORT_BATCH if steps[0].sources[blocks.lead] <= _NEAR_BYTES else 2
    if tile.gpu:
        values_bytes = layers * layer_values * accumulator.value_bytes * 33 // 32
        steps_at = round_up(max(values_bytes, accumulator.total_bytes * tile.slots * (sharers > 1)), 32)
        local_bytes = steps_at + round_up(tile.depth * layers, REDUCE_LOADS) * tile.step_bytes
    else:
        steps_at, local_bytes = 0, len(slots) * tile.lanes * tile.lane_bytes
    tiles = math.prod(stride.steps for stride in grid)
    own = Reduce(
        part_bytes, steps[1:], steps[0], ahead, tiles, tile.steps, tile.depth, layers, batch,
        np.pad(slots, ((0, tile.slots - len(slots) if tile.gpu else 0), (0, 0))), len(slots),
        columns if max(tile.accesses) >= Access.LISTED else 0, columns.shape[1],
        0 if tile.gpu else np.array(ends, np.int64),
        int(all(move[n] % size == 0 for n, size in dense for move in moves)), steps_at, fold.bit_length() - 1,
        members.astype(np.uint32), len(members), owners, len(owners), passes, len(passes),
        sharers.bit_length() - 1, int(in_a_row and not part_bytes),
    )  # fmt: skip
    packed, fields, _ = tables.pack(grid, None, head, *own.fields(sources, tables), sources=sources)
    read = tiles * layers * tile.steps * len(slots) * tile.lanes * math.ceil(tile.loaded(tile.shape))
    cost = read // 2 + tiles * tile.parts * len(owners) * len(passes) * (8 + len(members) * (not tile.gpu))
    units = tiles * tile.parts
    return Launch("reduce", packed, fields, units, blocks.starts, blocks.dst_start, round_up(local_bytes, 32), cost)


def _slots(tile: Tile, stacked: list[int]) -> tuple[Array, Array]:
    """The slots' Places, and for each source that is listed the offset of each lane from its row's start."""
    axes, (extents, spanned, span, ragged), lanes = tile.axes, tile.shape, tile.lanes
    starts, sources = np.arange(0, span, lanes), len(tile.blocks.starts)
    rows = places(((extents[a], axes[a].in_bytes()) for a in stacked), sources)
    # What is left of each row at the last step along the ragged axis.
    left = np.full(len(rows), span)
    if ragged is not None and (last := axes[ragged].size % extents[ragged]):
        if ragged in spanned:
            left -= (extents[ragged] - last) * axes[ragged].src
        else:
            left *= offsets((extents[a], a == ragged) for a in stacked) < last
    usual, final = (np.clip(ends - starts, 0, lanes) for ends in (span, left[:, None]))

    # A lane in a gap takes the element before the gap.
    rest, columns = np.arange(len(starts) * lanes), np.zeros((sources, len(starts) * lanes), np.int64)
    for a in reversed(spanned if max(tile.accesses) >= Access.LISTED else []):
        position = np.minimum(rest // axes[a].src, extents[a] - 1)
        rest, columns = rest - position * axes[a].src, columns + np.outer(axes[a].sources, position)
    sizes = [size * (kind is Access.DENSE) for size, kind in zip([*tile.sizes, 0], tile.accesses, strict=False)]
    slots = rows[:, None] + np.outer(starts, [*sizes, 0])
    slots[..., -1] = starts << 16 | usual << 8 | final
    return slots.reshape(-1, sources + 1), columns


def _results(tile: Tile, axes: list[tuple[int, int, int]], members: int) -> tuple[Array, Array, int]:
    """Shares the tile's results out: those of one pass, the passes, and the work-items that share each result.

    `axes` have their extent, their stride in the destination, and their stride among the values.
    """
    count, sharers = math.prod(extent for extent, _, _ in axes), 1
    while tile.gpu and members > sharers * _FEW_MEMBERS and 2 * sharers * count <= tile.slots:
        sharers *= 2
    owners, passes = np.zeros(1, np.int64), np.zeros(1, np.int64)
    for extent, dst, pitch in sorted(axes, key=lambda axis: abs(axis[1])):
        at_once = even_share(extent, tile.slots // len(owners)) if tile.gpu else extent
        if not tile.gpu and len(owners) >= tile.lanes // 2:  # A CPU's pass is one long row, if there is one.
            at_once = 1
        # As with tiles, the last pass is moved back to end with the axis.
        firsts = np.minimum(np.arange(0, extent, at_once), extent - at_once)
        owners = (np.arange(at_once)[:, None] * ((dst << 16) + pitch) + owners).ravel()
        passes = (firsts[:, None] * ((dst << 16) + pitch) + passes).ravel()
    return owners, passes, sharers
