"""The tables of gpu_pooling.cl, and which reductions it takes."""

import numpy as np

from clsched.kernels.blocks import Blocks
from clsched.kernels.layout import Axis, Launch, Stride, Tables, Target, even_share
from clsched.view import offsets

POOLING_LOADS = 16
"""The elements that a work-item has in flight."""

_MOST_MEMBERS, _MOST_BYTE_MEMBERS = 64, 27  # With more, the general kernel, which loads whole words, is faster.
_MOST_APART_BYTES = 32  # Between neighbouring results' members. Further apart, each load would take its own sector.
_MOST_OFFSET = (1 << 32) - 1


def pooling(
    blocks: Blocks, size: int, result_size: int, items: int, head: bytes, target: Target, tables: Tables
) -> Launch | None:
    """It is None unless results have few members, and lie in the same order as those."""
    axes, count = blocks.axes, blocks.count_of(reduced=True)
    kept = [axis for axis in axes if not axis.reduced]
    most = _MOST_BYTE_MEMBERS if size == 1 else _MOST_MEMBERS
    if not kept or count > most or not 0 < kept[0].src * size <= _MOST_APART_BYTES:
        return None
    if abs(kept[0].dst) != min(abs(axis.dst) for axis in kept):
        return None
    room = places = target.group_size * items
    grid, reach = [], 0
    for axis in kept:
        stride = max(axis.src * size, abs(axis.dst))
        extent = even_share(axis.size, min(room, (_MOST_OFFSET - reach) // stride + 1))
        grid.append(Stride(Axis(axis.size, axis.src * size, axis.dst), extent, extent))
        room, reach = room // extent, reach + (extent - 1) * stride

    sources, targets = (offsets((each.extent, each.axis.strides[side]) for each in grid) for side in (0, 1))
    lowest = int(targets.min())
    # The places past the tile's end do its last result again.
    repeats = 0, places - len(sources)
    sources, targets = (np.pad(each, repeats, "edge").astype(np.uint32) for each in (sources, targets - lowest))
    # Members that are far apart come first, so that the first loads bring in the lines that later ones need.
    in_pairs = size > 1 and axes[0].reduced and axes[0].src == 1 and axes[0].size % 2 == 0
    walked = [axes[0]._replace(size=axes[0].size // 2, src=2), *axes[1:]] if in_pairs else axes
    members = offsets((axis.size, axis.src * size) for axis in reversed(walked) if axis.reduced)
    packed_grid, fields, tiles = tables.pack(
        grid, None, head, sources, targets, members, len(members), int(in_pairs), 0
    )
    cost = tiles * places * (count * size + result_size) // 2
    return Launch("pooling", packed_grid, fields, tiles, blocks.starts, blocks.dst_start + lowest, cost=cost)
