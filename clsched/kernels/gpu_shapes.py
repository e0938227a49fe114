"""The shape of a GPU tile: what a box comes to in source chunks and destination rows, and which box is cheapest.

A tile takes one round of loads, since on an H100 larger tiles, and more work-groups in flight, are slower. Asynchronous
loads to local memory, cache hints on stores and a cap on registers gain nothing there.
"""

import math
import operator
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from clsched.kernels.box import Box, cover, destination_run
from clsched.kernels.layout import WIDEST, Layout, Stride, ceil_div

SECTOR_BYTES = 32
"""The least that a GPU's memory system moves."""

LINE_BYTES = 128

SEARCHED_BYTES = 64 << 20
"""A smaller copy takes less time on the device than a full search for its tile would on the host."""

WEIGHTS = (1, 170, 10, 0.16, 8, 20, 120)
"""Those of `TileShape.cost_terms`, fitted to an H100 by benchmarks/kernels/fit.py."""

_ROW_BYTES = 256  # a very long destination row is cut into rows of this length, which share the columns' table
_HALO_SHARE = 3  # a tile loads at most this fraction of the next one
_SOURCE_RUNS = (1, *range(16, 128, 16), *(base << power for power in range(5, 12) for base in (4, 5, 6, 7)), 16384)
_DESTINATION_RUNS = (1, 64, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 8192, 16384)


def per_word(itemsize: int) -> int:
    """The elements that a work-item stores at once."""
    return min(8, WIDEST // itemsize)


class TileShape(NamedTuple):
    box: Box
    """With the overlap."""
    cut: int
    """The axis on which a destination row ends."""
    length: int
    """The positions along `cut` in one destination row, without the overlap."""
    overlap: int
    """The positions along `cut` that are loaded for the sake of whole sectors."""
    aligned: bool
    """Whether all destination rows are whole words."""
    spanned: list[int]
    """The axes of a source row."""
    span: int
    """The bytes of a source row, which may have small gaps that are loaded too."""
    slack: int
    """How far a source row may start from the start of its first chunk."""
    source_rows: int

    @staticmethod
    def of(layout: Layout, box: Box) -> "TileShape":
        axes, size = layout.axes, layout.itemsize
        cut = destination_run(layout, box) - 1
        length, (_, spanned) = box[cut], _source_row(layout, box)
        for a in range(cut + 1):
            wanted = 1 << (ceil_div(_ROW_BYTES, axes[a].dst) - 1).bit_length()
            if a in spanned and box[a] >= 2 * wanted:
                cut, length = a, wanted
                break
        starts = [n * axes[cut].dst for n in (length, box[cut], axes[cut].size)]
        alignment = layout.alignment("dst", cut + 1, starts, SECTOR_BYTES)
        overlap = ceil_div(SECTOR_BYTES - size, axes[cut].dst) if alignment < SECTOR_BYTES else 0
        if overlap * _HALO_SHARE > length or length + overlap > axes[cut].size:
            overlap = 0
        box = [min(extent + overlap * (a == cut), axes[a].size) for a, extent in enumerate(box)]

        span, spanned = _source_row(layout, box)
        moves = [axis.src for a, axis in enumerate(axes) if a not in spanned]
        for a in spanned:
            if box[a] < axes[a].size:
                moves += [n * axes[a].src for n in (box[a] - overlap * (a == cut), axes[a].size - box[a])]
        first_row = layout.shifted(row_start(layout, box, spanned))
        slack = WIDEST - first_row.alignment("src", len(axes), moves)
        source_rows = math.prod(extent for a, extent in enumerate(box) if a not in spanned)
        aligned = alignment >= per_word(size) * size and not overlap
        return TileShape(box, cut, length, overlap, aligned, spanned, span, slack, source_rows)

    @property
    def chunks(self) -> int:
        return self.source_rows * ceil_div(self.span + self.slack, WIDEST)

    def fits(self, max_chunks: int, max_local: int) -> bool:
        """In local memory, a row may need a chunk more to stay congruent, and one of skew."""
        local_bytes = WIDEST * (self.chunks + self.source_rows * (1 + (self.slack > 0)) + 4)
        return self.chunks <= max_chunks and local_bytes <= max_local

    def cost_terms(self, layout: Layout) -> list[float]:
        """What the whole copy has of each thing that takes time. `WEIGHTS` says how much time.

        A ragged run of the destination ends inside a cache line, and a ragged row inside a word.
        """
        strides = [self.stride(layout, a) for a in range(len(self.box))]
        elements = math.prod(stride.step for stride in strides)
        rows = elements * layout.itemsize / (self.length * layout.axes[self.cut].dst)
        runs = math.prod(self.box[destination_run(layout, self.box) :])
        ragged_runs = runs if elements * layout.itemsize // runs % LINE_BYTES else 0
        ragged_rows = rows / strides[self.cut].steps if self.overlap else 0 if self.aligned else rows
        # The last round of loads is worth a little less.
        tiles = math.prod(stride.steps for stride in strides) * (1 + max(0, self.chunks - 1024) / 8000)
        return [tiles * n for n in (self.chunks, 1, self.source_rows, elements, rows, ragged_runs, ragged_rows)]

    def stride(self, layout: Layout, a: int) -> Stride:
        return Stride(layout.axes[a], self.box[a], self.box[a] - self.overlap * (a == self.cut))


def ranked(layout: Layout, max_chunks: int, max_local: int) -> list[TileShape]:
    """The shapes that are worth trying, cheapest first."""
    small = layout.nbytes <= SEARCHED_BYTES
    if small and (shape := next(_candidates(layout, (_ROW_BYTES,), max_chunks, max_local), None)):
        return [shape]
    shapes = _candidates(layout, _DESTINATION_RUNS, max_chunks, max_local)
    return sorted(shapes, key=lambda shape: sum(map(operator.mul, WEIGHTS, shape.cost_terms(layout))))


def _candidates(layout: Layout, runs: Sequence[int], max_chunks: int, max_local: int) -> Iterator[TileShape]:
    """For each length of destination run, the two longest source runs that fit."""
    seen = []
    for run in runs:
        base = [1] * len(layout.axes)
        cover(base, layout, range(len(base)), layout.itemsize, run, SECTOR_BYTES)
        if base in seen:
            continue
        seen.append(base)
        shape_for = cache(partial(_widened, layout, tuple(base)))
        # The first `low` source runs fit. The search starts where they would if each position were a row of its own.
        low, high = 0, len(_SOURCE_RUNS) + 1
        probe, step = max(bisect_right(_SOURCE_RUNS, WIDEST * max_chunks // math.prod(base)), 1), 1
        while high - low > 1:
            fits = shape_for(_SOURCE_RUNS[probe - 1]).fits(max_chunks, max_local)
            low, high = (probe, high) if fits else (low, probe)
            probe, step = probe + (step if fits else -step), 2 * step
            probe = probe if low < probe < high else (low + high) // 2
        shapes = map(shape_for, _SOURCE_RUNS[:low][:-3:-1])
        yield from (shape for shape in shapes if shape.fits(max_chunks, max_local))


def _widened(layout: Layout, base: tuple[int, ...], source_run: int) -> TileShape:
    """Ending source rows on whole chunks makes tiles overlap, so it is done only as far as the rows are aligned."""

    def ending_on(line_bytes: int) -> TileShape:
        cover(box := list(base), layout, layout.source_order(), layout.src_itemsize, source_run, line_bytes)
        return TileShape.of(layout, box)

    shape = ending_on(WIDEST)
    return ending_on(WIDEST - shape.slack) if shape.slack else shape


def row_start(layout: Layout, box: Box, spanned: list[int]) -> int:
    """Where a source row starts, counted from the box's first element."""
    return sum(min(0, (box[a] - 1) * layout.axes[a].src) for a in spanned)


def _source_row(layout: Layout, box: Box) -> tuple[int, list[int]]:
    span, spanned = layout.src_itemsize, []
    for a in layout.source_order():
        stride = abs(layout.axes[a].src)
        if box[a] > 1 and stride > span + max(WIDEST, span // 8):
            break
        if a == 0 and stride >= WIDEST and stride * per_word(layout.itemsize) % (64 if stride < 64 else 32) == 0:
            break  # the work-items along a destination row would share banks; separate rows can be skewed
        span += (box[a] - 1) * stride
        spanned.append(a)
    return span, spanned
