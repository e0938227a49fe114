"""The tables of gpu_tiles.cl: the box, where its source rows go in local memory, and how its destination rows are cut."""

import math
from itertools import takewhile

import numpy as np

from clsched.kernels.box import Box, destination_run, grow, tile_grid
from clsched.kernels.layout import WIDEST, Launch, Layout, Stride, Tables, Target, ceil_div, divisor, offsets, round_up
from clsched.tensor import Array

_TILE_BYTES = {1: 20 << 10, 2: 20 << 10, 4: 20 << 10, 8: 20 << 10, 16: 20 << 10}
_LINE_BYTES = 32
_LANES = 16
_NEAR_TILES = 256
_ROW_BYTES = 256
_HALO_SHARE = 8
_MAX_LOCAL_BYTES = (32 << 10) - 64  # the columns' terms are shorts


def tiles(layout: Layout, target: Target, tables: Tables) -> Launch:
    size, axes = layout.itemsize, layout.axes
    per_word = 8 if size == 1 else WIDEST // size
    room = min(target.local_bytes, _MAX_LOCAL_BYTES)

    def fits(box: Box) -> bool:
        span, spanned = _source_row(layout, box)
        row_count = math.prod(extent for a, extent in enumerate(box) if a not in spanned)
        # A quarter of the room is kept for what is added below: the overlap, and the skew.
        return (
            max(row_count * span, math.prod(box) * size) <= _TILE_BYTES[size]
            and row_count * (span + 40) <= room * 3 // 4
        )

    box = grow(layout, fits, _LINE_BYTES)
    _, spanned = _source_row(layout, box)

    # A destination row ends on the axis `cut`. A very long one is cut into several, which share the columns' table.
    cut = destination_run(layout, box) - 1
    length = box[cut]
    for a in range(cut + 1):
        wanted = 1 << (ceil_div(_ROW_BYTES, axes[a].dst) - 1).bit_length()
        if a in spanned and box[a] >= 2 * wanted:
            cut, length = a, wanted
            break
    aligned = (
        layout.alignment("dst", cut + 1, (n * axes[cut].dst for n in (length, box[cut], axes[cut].size)))
        >= per_word * size
    )
    overlap = 0 if aligned else ceil_div(per_word - 1, axes[cut].dst // size)
    if overlap * _HALO_SHARE > length or length + overlap > axes[cut].size:
        overlap = 0
    grid = tile_grid(layout, box, source_first=False)
    if len(grid) > 1 and grid[0].steps > max(_NEAR_TILES, grid[1].steps):
        grid = tile_grid(layout, box, source_first=True)
    box[cut] = min(box[cut] + overlap, axes[cut].size)
    along = Stride(axes[cut], box[cut], box[cut] - overlap)
    grid = [along if stride.axis == along.axis else stride for stride in grid]
    faster = math.prod(stride.steps for stride in takewhile(along.__ne__, grid))
    starts = np.minimum(np.arange(0, box[cut] - overlap, length), box[cut] - length - overlap)

    span, spanned = _source_row(layout, box)
    lowest = sum(min(0, (box[a] - 1) * axes[a].src) for a in spanned)
    stacked = [a for a in range(len(box)) if a not in spanned and box[a] > 1]
    row_starts = (
        lowest,
        *(axes[a].src for a in stacked),
        *(n * s.axis.src for s in grid for n in (s.step, s.axis.size - s.extent) if s.steps > 1),
    )
    slack = WIDEST - layout.alignment("src", len(axes), row_starts)
    pitches, skew, local_bytes = _stack_rows(layout, box, span + slack, stacked, cut, per_word)

    def local(numbers: list[int]) -> Array:
        """The local offsets of the box's positions along some axes."""
        table = offsets((box[a], pitches[a]) for a in numbers)
        counted = [a for a in numbers if a in stacked and a <= cut]
        if skew and counted:
            rank = offsets((box[a], math.prod(box[b] for b in counted if b < a) * (a in counted)) for a in numbers)
            table += rank // skew * WIDEST
        return table

    source_rows = (offsets((box[a], axes[a].src) for a in stacked) << 16) + local(stacked)
    chunks = (source_rows[:, None] + np.minimum(np.arange(0, span + slack, WIDEST), span - 1) * 0x10001).ravel()
    columns = local(list(range(cut + 1)))[: (length + overlap) * axes[cut].dst // size]
    # Neighbouring rows are neighbours in the source, so the rows of one warp fall in different banks.
    across = [a for a in layout.source_order() if a >= cut]
    row_local, row_global = np.array([-lowest]), np.array([0])
    for a in across:
        positions = starts if a == cut else np.arange(box[a])
        row_local = (positions[:, None] * pitches[a] + row_local).ravel()
        row_global = (positions[:, None] * axes[a].dst + row_global).ravel()

    words = max(1, len(columns) // per_word)
    lanes = min(ceil_div(words, ceil_div(words, max(_LANES, target.group_size // len(row_local)))), target.group_size)
    per_pass = target.group_size // lanes
    if not aligned and per_pass > per_word:
        per_pass -= per_pass % per_word  # rows this far apart are aligned alike
    rows = np.concatenate([row_global << 16 | row_local, np.zeros(per_pass + 1, np.int64)])
    pitch = round_up(len(columns), per_word)
    shifted = columns.take(np.arange(1 if aligned else per_word)[:, None] + np.arange(pitch), mode="clip")
    *structs, count = tables.pack(
        grid, layout.origins,
        chunks, len(chunks),
        rows, len(row_local),
        shifted.astype(np.int16), len(columns), pitch,
        *divisor(lanes), per_pass,
        0 if aligned else 1 if overlap else 2, *divisor(faster), *divisor(along.steps),
    )  # fmt: skip
    cost = max(layout.nbytes, count * span * len(source_rows))
    return Launch(f"tiles_{size}", *structs, count, layout.src_start + lowest, layout.dst_start, local_bytes, cost)


def _source_row(layout: Layout, box: Box) -> tuple[int, list[int]]:
    """The bytes that one source row of the box spans, and its axes. A row may have small gaps, which are loaded too."""
    span, spanned = layout.itemsize, []
    for a in layout.source_order():
        stride = abs(layout.axes[a].src)
        if box[a] > 1 and stride > span + max(WIDEST, span // 8):
            break
        span += (box[a] - 1) * stride
        spanned.append(a)
    return span, spanned


def _stack_rows(
    layout: Layout, box: Box, row_bytes: int, stacked: list[int], cut: int, per_word: int
) -> tuple[list[int], int, int]:
    """Lays the source rows out in local memory. Gives each axis's stride there, the skew, and the bytes needed.

    The work-items along a destination row read from source rows a word's worth apart. If those would all start in
    the same banks, every `skew`th row is moved on by one more chunk.
    """
    pitches = [axis.src for axis in layout.axes]
    block, skew, rows = row_bytes, 0, 1
    gap = WIDEST - 1 if any(layout.axes[a].src % WIDEST for a in stacked) or row_bytes % WIDEST else 0
    for a in stacked:
        pitches[a] = block + gap + (layout.axes[a].src - block - gap) % WIDEST
        block += (box[a] - 1) * pitches[a]
        if a == stacked[0] and a <= cut:
            apart = ceil_div(per_word, math.prod(box[:a]))
            skew = apart if apart * pitches[a] % (2 * WIDEST) == 0 else 0
        rows *= box[a]
        if skew and a == max(b for b in stacked if b <= cut):
            block += rows // skew * WIDEST
    return pitches, skew, round_up(block, WIDEST) + 2 * WIDEST
