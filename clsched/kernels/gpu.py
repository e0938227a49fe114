"""The GPU family: which kernel takes a copy, and the geometry of those that need no tile."""

import math

from clsched.kernels.gpu_shapes import LINE_BYTES, SECTOR_BYTES
from clsched.kernels.gpu_tiles import tiles
from clsched.kernels.layout import WIDEST, Launch, Layout, Stride, Tables, Target, ceil_div, divisor

FEW_ELEMENTS = 2 << 20
"""Such a copy takes microseconds with any kernel, so the one that is quickest to plan wins."""

_ALIGNED_ROW_BYTES, _RAGGED_ROW_BYTES = 256, 1024  # of whole words; a ragged row ends inside a cache line
_UNALIGNED_ROW_BYTES = 384


def choose(layout: Layout, target: Target, tables: Tables) -> Launch:
    if layout.itemsize == WIDEST:
        if layout.row_bytes >= (_RAGGED_ROW_BYTES if layout.row_bytes % LINE_BYTES else _ALIGNED_ROW_BYTES):
            return elements(layout, target, tables)
    elif layout.row_bytes >= _UNALIGNED_ROW_BYTES:
        return rows(layout, target, tables)
    return (tiles if is_worth_a_tile(layout) else elements)(layout, target, tables)


def elements(layout: Layout, target: Target, tables: Tables) -> Launch:
    listed_at = -1
    if layout.origins is not None and len(layout.origins) > 1:  # keep to the destination's order
        listed_at = sum(axis.dst < abs(layout.origins[1, 1] - layout.origins[0, 1]) for axis in layout.axes)
    strides = [Stride(axis) for axis in layout.axes]
    grid, fields, count = tables.pack(strides, layout.origins, layout.count, listed_at=listed_at)
    cost = count * min(SECTOR_BYTES, max(layout.itemsize, abs(layout.axes[0].src), layout.axes[0].dst))
    groups = ceil_div(count, min(4, WIDEST // layout.itemsize) * target.group_size)
    return Launch(f"elements_{layout.itemsize}", grid, fields, groups, layout.starts, layout.dst_start, cost=cost)


def rows(layout: Layout, target: Target, tables: Tables) -> Launch:
    words = ceil_div(layout.row_bytes + WIDEST - layout.alignment("dst", 1), WIDEST)
    count = layout.nbytes // layout.row_bytes * words
    strides = [Stride(axis) for axis in layout.axes[1:]]
    grid, fields, _ = tables.pack(strides, layout.origins, *divisor(words), *divmod(layout.row_bytes, WIDEST), count)
    groups = ceil_div(count, 2 * target.group_size)
    return Launch("rows", grid, fields, groups, layout.starts, layout.dst_start, cost=layout.nbytes)


def is_worth_a_tile(layout: Layout) -> bool:
    dst_run = layout.itemsize * math.prod(layout.axes[a].size for a in layout.contiguous("dst"))
    scattered = dst_run < SECTOR_BYTES or min(abs(axis.src) for axis in layout.axes) >= SECTOR_BYTES
    repeats = 1 if layout.origins is None else len(layout.origins)
    return not scattered and layout.count > FEW_ELEMENTS and layout.nbytes >= 2048 * repeats
