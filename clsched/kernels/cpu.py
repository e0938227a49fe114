"""The CPU family: which kernel takes a copy, and the tables of each."""

import math

import numpy as np

from clsched.kernels.box import Box, cover, destination_run, grow, tile_axes
from clsched.kernels.layout import WIDEST, Field, Launch, Layout, Stride, Tables, Target, places, round_up
from clsched.tensor import Array
from clsched.view import offsets

LINE_BYTES = 64
_TILE_BYTES = 64 << 10  # with its source, well inside a core's second-level cache
_RUN_BYTES, _MAX_SOURCE_ROWS = 384, 256  # of a transposed tile; each source row is on a page of its own
_GATHER_BYTES = 16 << 10  # a gather reads its source lines several times, so they should stay in the first level
_SHUFFLE_BYTES, _MAX_WINDOWS = 4 << 10, 4  # so that the masks stay there too
_STREAMING_BYTES = 4 << 20  # a smaller result is better left in the cache for whoever reads it next


def choose(layout: Layout, target: Target, tables: Tables) -> Launch:
    if layout.row_bytes >= 2 * WIDEST:
        return rows(layout, target, tables)
    return blocks(layout, target, tables) or shuffles(layout, tables) or gather(layout, target, tables)


def rows(layout: Layout, target: Target, tables: Tables) -> Launch:
    box = grow(layout, lambda box: math.prod(box) * layout.itemsize <= _TILE_BYTES, LINE_BYTES)
    table = _row_table(layout, box, 1)
    fields = table, len(table), box[0] * layout.itemsize, int(layout.nbytes >= _STREAMING_BYTES)
    return _launch("rows", layout, box, tables, fields, layout.nbytes)


def blocks(layout: Layout, target: Target, tables: Tables) -> Launch | None:
    """The register transpose, if each side has a contiguous run of 16 bytes or more on axes of its own."""
    size, axes = layout.itemsize, layout.axes
    if size == WIDEST:
        return None
    src_chain, dst_chain = layout.contiguous("src"), layout.contiguous("dst")
    # The side with the shorter run so far takes its next axis, unless the other side has it.
    along_src: list[int] = []
    along_dst: list[int] = []
    while src_chain or dst_chain:
        src_run, dst_run = (math.prod(axes[a].size for a in taken) for taken in (along_src, along_dst))
        dst_next = dst_chain and (dst_run <= src_run or not src_chain)
        chain, taken = (dst_chain, along_dst) if dst_next else (src_chain, along_src)
        if chain[0] in along_src + along_dst:
            chain.clear()
        else:
            taken.append(chain.pop(0))

    box = [1] * len(axes)
    cover(box, layout, along_dst, size, min(_RUN_BYTES, _MAX_SOURCE_ROWS * size), LINE_BYTES)
    cover(box, layout, along_src, size, _TILE_BYTES // math.prod(box), LINE_BYTES)
    src_count, dst_count = (math.prod(box[a] for a in side) for side in (along_dst, along_src))
    pitch = round_up(src_count * size, LINE_BYTES) | LINE_BYTES  # an odd number of lines spreads rows over the cache
    strip_bytes = pitch * min(dst_count, LINE_BYTES // size)
    if min(src_count, dst_count) * size < WIDEST or strip_bytes > target.local_bytes:
        return None

    # Source rows are read upwards, so a reversed axis of theirs is walked from its far end.
    backwards = [a for a in along_src if axes[a].src < 0]
    src_rows = offsets((box[a], axes[a].src) for a in along_dst) + sum((box[a] - 1) * axes[a].src for a in backwards)
    dst_rows = offsets((box[a], -axes[a].dst if a in backwards else axes[a].dst) for a in along_src)
    dst_rows += sum((box[a] - 1) * axes[a].dst for a in backwards)
    fields = src_rows, src_count, dst_rows, dst_count, pitch, int(layout.nbytes >= _STREAMING_BYTES)
    launch = _launch(f"blocks_{size}", layout, box, tables, fields, layout.nbytes, source_first=True)
    return launch._replace(local_bytes=strip_bytes)


def shuffles(layout: Layout, tables: Tables) -> Launch | None:
    """Byte shuffles, if the destination's rows are contiguous and each word of them has its bytes in a few places."""
    size = layout.itemsize
    if size > 4 or layout.axes[0].dst != size:
        return None
    box = grow(layout, lambda box: math.prod(box) * size <= _SHUFFLE_BYTES, LINE_BYTES)
    run = destination_run(layout, box)
    sources = offsets([(size, 1), *((extent, axis.src) for extent, axis in zip(box[:run], layout.axes, strict=False))])
    last_window = sources.max() + 1 - WIDEST  # none may reach past the bytes of the row
    if len(sources) < WIDEST or last_window < sources.min():
        return None
    words = sources[np.minimum(np.arange(0, len(sources), WIDEST), len(sources) - WIDEST)[:, None] + np.arange(WIDEST)]
    missing, masks = np.ones(words.shape, bool), []
    starts: list[Array] = []
    while missing.any():
        if len(starts) == _MAX_WINDOWS:
            return None
        starts.append(words.min(axis=1, where=missing, initial=last_window))
        places = words - starts[-1][:, None]
        found = missing & (places < WIDEST)
        masks.append(np.where(found, places, 128).astype(np.uint8))
        missing &= ~found
    table = _row_table(layout, box, run)
    fields = table, len(table), len(sources), len(starts), np.stack(starts, axis=1), np.stack(masks, axis=1)
    return _launch("shuffles", layout, box, tables, fields, 2 * layout.nbytes)


def gather(layout: Layout, target: Target, tables: Tables) -> Launch:
    box = grow(layout, lambda box: math.prod(box) * layout.itemsize <= _GATHER_BYTES, LINE_BYTES)
    run = destination_run(layout, box)
    columns = offsets((extent, axis.src) for extent, axis in zip(box[:run], layout.axes, strict=False))
    table = _row_table(layout, box, run)
    fields = table, len(table), columns, len(columns), *divmod(layout.axes[0].dst, 1 << 32)[::-1]
    cost = layout.count * max(layout.itemsize, 4, min(LINE_BYTES, *(abs(axis.src) for axis in layout.axes)))
    return _launch(f"gather_{layout.itemsize}", layout, box, tables, fields, cost)


def _launch(
    kernel: str,
    layout: Layout,
    box: Box,
    tables: Tables,
    fields: tuple[Field, ...],
    cost: int,
    *,
    source_first: bool = False,
) -> Launch:
    grid = [Stride(layout.axes[a], box[a], box[a]) for a in tile_axes(layout, box, source_first=source_first)]
    packed = tables.pack(grid, layout.origins, *fields)
    return Launch(kernel, *packed, layout.starts, layout.dst_start, cost=cost)


def _row_table(layout: Layout, box: Box, skip: int) -> Array:
    """The (src, dst) offsets of the box's rows, each of which spans the first `skip` axes."""
    return places(list(zip(box, layout.axes, strict=True))[skip:], 1)
