"""The tile of a reduction, for both families.

A tile is a box of the leading source, cut into *slots*: short contiguous runs of *lanes*, which are loaded together.
The other sources follow it, and the formula makes one value for each lane. A tile is reduced in two phases.

1. The tile is moved along the reduced axes, one *step* at a time, and each lane accumulates what passes under it. Every
   load is a whole vector, whatever is reduced. A step that hangs over the end of an axis is cut off, so nothing counts
   twice. Tiles overlap only along kept axes, where both write the same results.
2. If the box itself spans reduced axes, several lanes are *members* of one result, and are combined by tables.

For example, halving uint16[512, 1024, 1024] on a GPU takes a tile of two rows of 1,024 elements, which is 256 slots.
It makes 4 steps, along z and y, and then each result has 2 members, which are neighbours along x. The maximum along z
has 1 member and 512 steps, or takes a narrower tile at 4 places along z, for 4 members and 128 steps.

Too many steps are cut into *parts*, whose partial results go to scratch memory and are combined by another launch. Too
few keep a GPU's work-item from having enough loads in flight, so its tile gets several *layers* along a kept axis.
"""

import math
from typing import NamedTuple

from clsched.errors import ResourceExhausted
from clsched.kernels import gpu
from clsched.kernels.accumulators import Accumulator
from clsched.kernels.blocks import Blocks, SourceAxis
from clsched.kernels.layout import Target, ceil_div, even_share, round_up
from clsched.kernels.programs import Access

REDUCE_LOADS = 4
"""The steps that a GPU's work-item has in flight."""
SHORT_BATCH, LONG_BATCH = 8, 64
"""The steps that a slot takes at once on a CPU, if they are far apart, and if they are one stream."""

_CPU_SLOTS = 128
_SHORT_ROW_BYTES = 64
_WIDE_BYTES = 256  # Memory serves a run of this length at nearly its full speed.
_GPU_DEPTH, _CPU_DEPTH = 128, 500  # The steps of one part. A folded value's int holds 2^15 elements of 16 bits.
_GPU_TILES = 2048  # Enough to fill the largest cards several times.
_MAX_STEPS = 1 << 31


class _Shape(NamedTuple):
    """A tile. Axes are numbered in the source's order, from the innermost."""

    extents: list[int]
    spanned: list[int]
    """The axes of one contiguous row of the tile, which may have small gaps."""
    span: int
    """The elements of that row, gaps included."""
    ragged: int | None
    """The one reduced axis that its extent need not divide."""


class Tile:
    def __init__(
        self,
        blocks: Blocks,
        sizes: list[int],
        lanes: int,
        accumulator: Accumulator,
        target: Target,
        *,
        has_layers: bool,
    ) -> None:
        """`sizes` are those of the sources that are read."""
        self.blocks, self.axes, self.accumulator, self.target = blocks, blocks.axes, accumulator, target
        self.sizes, self.size, self.lanes = sizes, sizes[blocks.lead], lanes
        self.gpu, self._has_layers, axes = target.family == "gpu", has_layers, blocks.axes
        self.lane_bytes = accumulator.value_bytes + accumulator.sums_bytes
        """What a CPU keeps of each lane."""
        local_slots = target.local_bytes // (self.lane_bytes * lanes)
        self.slots = target.group_size if self.gpu else min(_CPU_SLOTS, local_slots)
        rows = (1, 2, 3, 5, *[8] * (len(sizes) > 1)) if self.gpu else (1,)
        self.shape = min(map(self._shape, rows), key=self._time)
        counts = self.counts(self.shape)
        self.steps = math.prod(n for n, axis in zip(counts, axes, strict=True) if axis.reduced)
        if self.steps >= _MAX_STEPS:
            raise ResourceExhausted("the reduction reads too many scattered elements; reduce in two jobs")
        tiles, self.depth = math.prod(counts) // self.steps, self.steps
        if not self.gpu:
            self.depth = even_share(self.steps, _CPU_DEPTH)
        elif self.steps > (2 * _GPU_DEPTH if 4 * tiles >= _GPU_TILES else _GPU_DEPTH // 4):
            wanted = min(max(self.steps * tiles // (2 * _GPU_TILES), _GPU_DEPTH // 8), _GPU_DEPTH)
            self.depth = round_up(even_share(self.steps, wanted), REDUCE_LOADS)
        self.step_bytes = 8 * (len(blocks.starts) + 1)
        if self.gpu:  # A part's steps lie in a quarter of local memory.
            self.depth = min(self.depth, target.local_bytes // 4 // self.step_bytes // REDUCE_LOADS * REDUCE_LOADS)
        self.parts = ceil_div(self.steps, self.depth)
        extents, spanned, _, _ = self.shape
        self.accesses = self._accesses([a for a in range(len(axes)) if not a or (a in spanned and extents[a] > 1)])

    def _time(self, shape: _Shape) -> float:
        """Idle slots and overlap cost their share, and short rows a little more."""
        return math.prod(self.counts(shape)) * (1 + 32 / (shape.span * self.size)) * (self.size + self.loaded(shape))

    def loaded(self, shape: _Shape) -> float:
        """The bytes that come from memory for each element. Rows that read the same find it in the cache."""
        return sum(
            size / math.prod(e for e, axis in zip(shape.extents, self.axes, strict=True) if not axis.sources[n])
            for n, size in enumerate(self.sizes)
            if n == self.blocks.lead or any(axis.reduced and axis.sources[n] for axis in self.axes)
        )

    def _accesses(self, spanned: list[int]) -> list[Access]:
        """How each source lies along a row that spans those axes."""
        axes = [self.axes[a] for a in spanned]
        dense = ([axis.src * size for axis in axes] for size in self.sizes)
        accesses = [Access.of((axis.sources[n] for axis in axes), each) for n, each in enumerate(dense)]
        return accesses + [Access.POSITION] * (len(self.blocks.starts) - len(accesses))

    def counts(self, shape: _Shape) -> list[int]:
        return [ceil_div(axis.size, extent) for axis, extent in zip(self.axes, shape.extents, strict=True)]

    def _shape(self, rows: int) -> _Shape:
        """A tile with room for at least that many rows."""
        axes, extents, size = self.axes, [1] * len(self.axes), self.size
        kept, depth = (math.prod(axis.size for axis in axes if axis.reduced == kind) for kind in (False, True))
        by_dst = sorted((a for a, axis in enumerate(axes) if not axis.reduced), key=lambda a: abs(axes[a].dst))
        spanned, count = list[int](), kept * depth
        span, ragged, room, slices = 1, None, max(self.slots // rows, 1) * self.lanes, 1
        for a, axis in enumerate(axes):
            if not span <= axis.src <= span + max(self.lanes // 2, span // 8):
                break
            # A source that does not follow along comes element by element, and on a GPU that takes another kernel.
            may_differ = span * size < _SHORT_ROW_BYTES and (not self.gpu or count > gpu.FEW_ELEMENTS)
            if a and not may_differ and self._accesses([*spanned, a]) != self._accesses(spanned):
                break
            if axis.reduced:
                if span * size >= _WIDE_BYTES:
                    break
                extent = self._reduced_extent(axis, span, room, kept, depth // axis.size)
                depth = depth // axis.size * ceil_div(axis.size, extent)
                ragged = a if extent < axis.size else None
            else:
                # A deep tile is made narrower and stacked along the reduced axes, which gives more and shorter tiles.
                while self.gpu and depth > slices * _GPU_DEPTH and room * size >= 2 * slices * _WIDE_BYTES:
                    slices *= 2
                # So is one whose results are transposed, to leave room for the destination's innermost axis.
                widest = room // slices if a == by_dst[0] or by_dst[0] in spanned else min(room, _WIDE_BYTES // size)
                extent = self._evenly(axis, (max(widest, span) - span) // axis.src + 1, room - span)
                kept //= axis.size
            extents[a], span = extent, span + (extent - 1) * axis.src
            spanned.append(a)
            if extent < axis.size:
                break

        row_slots = ceil_div(span, self.lanes)
        left = self.slots // row_slots
        if not self.gpu and depth >= 2 * SHORT_BATCH and span * size >= 2 * _WIDE_BYTES:
            left = 1  # More rows would only be more streams of memory.
        stackable = math.prod(axis.size for a, axis in enumerate(axes) if axis.reduced and a not in spanned)
        while self.gpu and depth > slices * _GPU_DEPTH and 2 * slices <= min(left, stackable):
            slices *= 2
        for a in by_dst:
            if a not in spanned:
                extents[a] = even_share(axes[a].size, max(left // slices, 1))
                left //= extents[a]
        for a, axis in enumerate(axes):
            if axis.reduced and a not in spanned and self.gpu and left > 1:
                if ragged is None:
                    extents[a] = even_share(axis.size, left)
                    ragged = a if axis.size % extents[a] else None
                else:
                    extents[a] = max(n for n in range(1, left + 1) if axis.size % n == 0)
                left //= extents[a]
        return _Shape(extents, spanned, span, ragged)

    def _reduced_extent(self, axis: SourceAxis, span: int, room: int, kept: int, other_steps: int) -> int:
        """How much of a reduced axis a row takes: all of a short one, or else whole slots, for some steps along it."""
        elements, most = axis.size * axis.src, (room - span) // axis.src + 1
        nbytes = elements * self.size
        short = nbytes < _SHORT_ROW_BYTES or (self.gpu and other_steps >= REDUCE_LOADS and nbytes <= _WIDE_BYTES)
        if axis.size <= most and (short or (self.gpu and elements * kept <= room)):
            return axis.size
        whole_slots = self.lanes // math.gcd(self.lanes, axis.src)
        if self.gpu:
            steps = 2 * REDUCE_LOADS if nbytes >= 1024 else REDUCE_LOADS
            wanted = max(ceil_div(axis.size, steps), ceil_div(room, kept * axis.src))
        else:
            wanted = 1
        extent = min(round_up(wanted, whole_slots), most // whole_slots * whole_slots or most)
        return min(extent, axis.size)

    def _evenly(self, axis: SourceAxis, most: int, spare: int) -> int:
        """Equal tiles overlap least. Ending them on whole slots keeps aligned rows aligned."""
        extent = even_share(axis.size, most)
        rounded = min(round_up(extent, self.lanes // math.gcd(self.lanes, axis.src)), axis.size)
        return rounded if (rounded - 1) * axis.src <= spare else extent

    def fold(self) -> int:
        """How many neighbouring lanes always belong to one result, and can be merged before they leave registers."""
        extents, spanned, _, _ = self.shape
        if not spanned or not self.axes[0].reduced or self.axes[0].src > 1:
            return 1
        return math.gcd(self.lanes, extents[0], *(self.axes[a].src for a in spanned[1:] if extents[a] > 1))

    def layers(self, layer_bytes: int) -> tuple[int, int]:
        """The kept axis with the most tiles, and how many of those a work-group takes."""
        kept, counts = [a for a, axis in enumerate(self.axes) if not axis.reduced], self.counts(self.shape)
        if not self._has_layers or not kept or self.steps > REDUCE_LOADS:
            return 0, 1
        a = max(kept, key=counts.__getitem__)
        room = min((32 if self.steps <= 2 else 16) << 10, values_room(self.target))
        most = min(2 * REDUCE_LOADS // self.steps, room // layer_bytes, self.axes[a].size // self.shape.extents[a])
        return a, max(min(most, even_share(counts[a], max(most, 1))), 1)


def values_room(target: Target) -> int:
    """The bytes of a GPU's local memory that a tile's values may take, before their padding."""
    return target.local_bytes * 3 // 4 * 32 // 34
