"""The tile of a reduction, for both families.

A tile is a box of the source, cut into *slots*: short contiguous runs of *lanes*, which are one vector each. It is
reduced in two phases.

1. The tile is moved along the reduced axes, one *step* at a time, and each lane accumulates what passes under it. Every
   load is a whole vector, whatever is reduced. A step that hangs over the end of an axis is cut off, so nothing counts
   twice. Tiles overlap only along kept axes, where both write the same results.
2. If the box itself spans reduced axes, several lanes are *members* of one result, and are combined by tables.

For example, halving uint16[512, 1024, 1024] on a GPU takes a tile of two rows of 1,024 elements, which is 256 slots.
It makes 4 steps, along z and y, and then each result has 2 members, which are neighbours along x. The maximum along z
has 1 member and 512 steps, or takes a narrower tile at 8 places along z, for 8 members and 64 steps.

Too many steps are cut into *parts*, whose partial results go to scratch memory and are reduced by another launch. Too
few keep a GPU's work-item from having enough loads in flight, so its tile gets several *layers* along a kept axis.
"""

import math
import struct
from typing import NamedTuple

import numpy as np

from clsched.compute import is_integer
from clsched.errors import ResourceExhausted
from clsched.kernels.arithmetic import Arithmetic, SourceAxis
from clsched.kernels.layout import WIDEST, Axis, Launch, Stride, Tables, Target, ceil_div, divisor, even_share, round_up
from clsched.tensor import Array, DType
from clsched.view import offsets

REDUCE_LOADS = 4
"""The steps that a GPU's work-item has in flight."""
SHORT_BATCH = 8
"""The steps that a slot takes at once on a CPU, if they are far apart."""

_CPU_SLOTS, _LONG_BATCH, _PREFETCH_BYTES = 128, 64, 1024
_WIDE_BYTES = 256  # Memory serves a run of this length at nearly its full speed.
_GPU_DEPTH, _CPU_DEPTH = 128, 1000  # The steps of one part. A folded value's int holds 2^15 elements of 16 bits.
_GPU_TILES = 2048  # Enough to fill the largest cards several times.
_FEW_MEMBERS = 8  # One work-item combines these faster than several could.
_NEAR_BYTES = 64 << 10  # Rows further apart are on pages of their own, and a CPU follows only a few of those at once.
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
    """One launch's share of a reduction."""

    def __init__(self, axes: list[SourceAxis], source: DType, target: Target, *, divisible: bool) -> None:
        self.axes, self.source, self.target, self.gpu = axes, source, target, target.family == "gpu"
        self.lanes = WIDEST // source.itemsize if self.gpu else 16 * max(4 // source.itemsize, 1)
        # A CPU keeps each lane's sum and its extra between batches, as well as its value.
        self._lane_bytes = {1: 12, 2: 12, 4: 16, 8: 32}[source.itemsize]
        local_slots = target.local_bytes // (self._lane_bytes * self.lanes)
        self.slots = target.group_size if self.gpu else min(_CPU_SLOTS, local_slots)
        shapes = [self._shape(rows) for rows in ((1, 2, 3, 5) if self.gpu else (1,))]
        # Idle slots and overlap cost their share of the time, and short rows a little more.
        self.shape = min(shapes, key=lambda s: math.prod(self._counts(s)) * (1 + 32 / (s.span * source.itemsize)))
        counts = self._counts(self.shape)
        self.steps = math.prod(n for n, axis in zip(counts, axes, strict=True) if axis.reduced)
        if self.steps >= _MAX_STEPS:
            raise ResourceExhausted("the reduction reads too many scattered elements; reduce in two jobs")
        tiles, self.depth = math.prod(counts) // self.steps, self.steps
        if not self.gpu:
            self.depth = even_share(self.steps, _CPU_DEPTH)
        elif self.steps > (2 * _GPU_DEPTH if 4 * tiles >= _GPU_TILES else _GPU_DEPTH // 4):
            wanted = min(max(self.steps * tiles // (2 * _GPU_TILES), _GPU_DEPTH // 8), _GPU_DEPTH)
            self.depth = round_up(even_share(self.steps, wanted), REDUCE_LOADS)
        if not divisible:
            self.depth = self.steps
        self.parts = ceil_div(self.steps, self.depth)
        members = math.prod(n for n, axis in zip(self.shape.extents, axes, strict=True) if axis.reduced)
        self.elements_per_result = self.depth * members

    def _counts(self, shape: _Shape) -> list[int]:
        return [ceil_div(axis.size, extent) for axis, extent in zip(self.axes, shape.extents, strict=True)]

    def _shape(self, rows: int) -> _Shape:
        """A tile with room for at least that many rows."""
        axes, extents, size = self.axes, [1] * len(self.axes), self.source.itemsize
        kept, depth = (math.prod(axis.size for axis in axes if axis.reduced == kind) for kind in (False, True))
        by_dst = sorted((a for a, axis in enumerate(axes) if not axis.reduced), key=lambda a: abs(axes[a].dst))
        spanned: list[int] = []
        span, ragged, room, slices = 1, None, max(self.slots // rows, 1) * self.lanes, 1
        for a, axis in enumerate(axes):
            if not span <= axis.src <= span + max(self.lanes // 2, span // 8):
                break
            if axis.reduced:
                if span * size >= _WIDE_BYTES:
                    break
                extent = self._reduced_extent(axis, span, room, kept, depth // axis.size)
                depth = depth // axis.size * ceil_div(axis.size, extent)
                ragged = a if extent < axis.size else None
            else:
                # A deep tile is made narrower and stacked along the reduced axes, which gives more and shorter tiles.
                while self.gpu and depth > slices * _GPU_DEPTH // 2 and room * size >= 2 * slices * _WIDE_BYTES:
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
        while self.gpu and depth > slices * _GPU_DEPTH // 2 and 2 * slices <= left:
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
        nbytes = elements * self.source.itemsize
        short = nbytes < 64 or (self.gpu and other_steps >= REDUCE_LOADS and nbytes <= _WIDE_BYTES)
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

    def launch(self, arithmetic: Arithmetic, src_start: int, dst_start: int, part_bytes: int, tables: Tables) -> Launch:
        axes, (extents, spanned, span, ragged), size = self.axes, self.shape, self.source.itemsize
        counts, fold = self._counts(self.shape), self._fold()
        method, result = arithmetic.method, arithmetic.result
        value_bytes = {"greatest": max(size, 4), "float_sum": max(size, 4), "sum": max(2 * size, 4)}[method]
        layer_values = self.slots * self.lanes // fold
        layered, layers = self._layers(counts, layer_values * value_bytes)

        # Where each position of the box lies among the values.
        stacked = [a for a, extent in enumerate(extents) if a not in spanned and extent > 1]
        pitches, pitch = {a: axes[a].src // fold or 1 for a in spanned}, round_up(span, self.lanes) // fold
        for a in stacked:
            pitches[a], pitch = pitch, pitch * extents[a]
        members = offsets((extents[a] // (1 if a else fold), pitches[a]) for a in pitches if axes[a].reduced)
        results = [(extents[a], axes[a].dst, pitches[a]) for a in pitches if not axes[a].reduced]
        if layers > 1:
            results.append((layers, extents[layered] * axes[layered].dst, layer_values))
        owners, passes, sharers = self._results(results, len(members))

        def in_bytes(a: int, scale: int = 1) -> Axis:
            return Axis(axes[a].size, axes[a].src * size * scale, axes[a].dst)

        kept = [(a, extents[a] * (layers if a == layered else 1)) for a, axis in enumerate(axes) if not axis.reduced]
        grid, _, tiles = tables.pack([Stride(in_bytes(a), extent, extent) for a, extent in kept], None)
        stepped = [a for a, axis in enumerate(axes) if axis.reduced and counts[a] > 1]
        stepped.sort(key=lambda a: a != ragged)
        inner, *outer = [in_bytes(a, extents[a])._replace(size=counts[a]) for a in stepped] or [Axis(1, 0, 0)]
        outer += [in_bytes(layered, extents[layered])._replace(size=layers)] if layers > 1 else []
        slots = self._slot_table(stacked)
        moves = [src_start, inner.src, *(axis.src for axis in outer), int(np.bitwise_or.reduce(slots >> 16))]
        moves += [n * axes[a].src * size for a, e in kept if e < axes[a].size for n in (e, axes[a].size - e)]

        reach = (1 + sum((axis.size - 1) * axis.src for axis in axes)) * size
        in_a_row = len(members) == 1 and np.array_equal(owners, np.arange(len(owners)) * ((result.itemsize << 16) + 1))
        batch, ahead = SHORT_BATCH, _PREFETCH_BYTES
        if ragged in spanned:  # The steps go along a row of the source, so they are one stream.
            batch = _LONG_BATCH
        elif self.steps >= 2 * SHORT_BATCH:  # Each step is a stream, and what comes next is the next batch.
            batch = SHORT_BATCH if inner.src <= _NEAR_BYTES else 2
            ahead = batch * inner.src
        _, fields, _ = tables.pack(
            [], None,
            arithmetic.pack(),
            tables.pack([Stride(axis) for axis in outer], None)[0],
            struct.pack("=4q", inner.src, reach, ahead, part_bytes),
            *divisor(tiles), *divisor(inner.size),
            self.steps, self.depth, layers,
            batch,
            np.pad(slots, (0, self.slots - len(slots))), len(slots),
            int(math.gcd(*moves) % WIDEST == 0), fold.bit_length() - 1,
            members.astype(np.uint32), len(members), owners, len(owners), passes, len(passes),
            sharers.bit_length() - 1, int(in_a_row),
        )  # fmt: skip
        if self.gpu:
            local_bytes = max(layers * layer_values * value_bytes * 33 // 32, 16 * self.slots * (sharers > 1))
        else:
            local_bytes = len(slots) * self.lanes * self._lane_bytes
        read = tiles * layers * self.steps * len(slots) * self.lanes * size
        cost = read // 2 + tiles * self.parts * len(owners) * len(passes) * (8 + len(members) * (not self.gpu))
        name = f"reduce_{method}_{size}"
        return Launch(name, grid, fields, tiles * self.parts, src_start, dst_start, round_up(local_bytes, 16), cost)

    def _fold(self) -> int:
        """How many neighbouring lanes always belong to one result, and can be merged before they leave registers."""
        extents, spanned, _, _ = self.shape
        in_pairs = not self.gpu and self.source.itemsize == 8 and is_integer(self.source)  # No vector holds those.
        if in_pairs or not spanned or not self.axes[0].reduced or self.axes[0].src > 1:
            return 1
        return math.gcd(self.lanes, extents[0], *(self.axes[a].src for a in spanned[1:] if extents[a] > 1))

    def _layers(self, counts: list[int], layer_bytes: int) -> tuple[int, int]:
        """The kept axis with the most tiles, and how many of those a work-group takes."""
        kept = [a for a, axis in enumerate(self.axes) if not axis.reduced]
        if not self.gpu or not kept or self.steps > REDUCE_LOADS:
            return 0, 1
        a = max(kept, key=counts.__getitem__)
        room = min((32 if self.steps <= 2 else 16) << 10, self.target.local_bytes * 32 // 34)
        most = min(2 * REDUCE_LOADS // self.steps, room // layer_bytes, self.axes[a].size // self.shape.extents[a])
        return a, max(min(most, even_share(counts[a], max(most, 1))), 1)

    def _slot_table(self, stacked: list[int]) -> Array:
        axes, (extents, spanned, span, ragged) = self.axes, self.shape
        starts = np.arange(0, span, self.lanes)
        rows = offsets((extents[a], axes[a].src) for a in stacked)
        # What is left of each row at the last step along the ragged axis.
        left = np.full(len(rows), span)
        if ragged is not None and (last := axes[ragged].size % extents[ragged]):
            if ragged in spanned:
                left -= (extents[ragged] - last) * axes[ragged].src
            else:
                left *= offsets((extents[a], a == ragged) for a in stacked) < last
        usual, final = (np.clip(ends - starts, 0, self.lanes) for ends in (span, left[:, None]))
        return ((rows[:, None] + starts) * self.source.itemsize << 16 | usual << 8 | final).ravel()

    def _results(self, axes: list[tuple[int, int, int]], members: int) -> tuple[Array, Array, int]:
        """Shares the tile's results out: those of one pass, the passes, and the work-items that share each result.

        `axes` have their extent, their stride in the destination, and their stride among the values.
        """
        count, sharers = math.prod(extent for extent, _, _ in axes), 1
        while self.gpu and members > sharers * _FEW_MEMBERS and 2 * sharers * count <= self.slots:
            sharers *= 2
        owners, passes = np.zeros(1, np.int64), np.zeros(1, np.int64)
        for extent, dst, pitch in sorted(axes, key=lambda axis: abs(axis[1])):
            at_once = even_share(extent, self.slots // len(owners)) if self.gpu else extent
            if not self.gpu and len(owners) >= self.lanes // 2:  # A CPU's pass is one long row, if there is one.
                at_once = 1
            # As with tiles, the last pass is moved back to end with the axis.
            firsts = np.minimum(np.arange(0, extent, at_once), extent - at_once)
            owners = (np.arange(at_once)[:, None] * ((dst << 16) + pitch) + owners).ravel()
            passes = (firsts[:, None] * ((dst << 16) + pitch) + passes).ravel()
        return owners, passes, sharers
