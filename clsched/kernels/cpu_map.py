"""The tables of cpu_map.cl."""

import math

import numpy as np

from clsched.kernels.body import Body, as_bits
from clsched.kernels.box import destination_run, grow, tile_axes
from clsched.kernels.cpu import LINE_BYTES
from clsched.kernels.layout import Launch, Layout, Stride, Tables, Target, longs, places
from clsched.kernels.programs import Access, Loop, computing_source

LANES = 16

_TILE_BYTES = 32 << 10  # A gather reads its source's lines several times, so they should stay in the first level.
_LONG_ROW = 2 * LANES


def cpu_map(layout: Layout, target: Target, tables: Tables) -> Launch:
    assert layout.formula
    body, axes = Body.of(as_bits(layout.formula), tables), layout.axes
    widest, count = max(layout.itemsize, *body.sizes), len(body.sizes)
    box = grow(layout, lambda box: math.prod(box) * widest <= _TILE_BYTES, LINE_BYTES)
    # Short rows are joined, though the sources that do not lie together along them then come element by element.
    run = 1 if box[0] >= _LONG_ROW else destination_run(layout, box)
    inner, outer = (list(zip(box, axes, strict=True))[part] for part in (slice(run), slice(run, None)))
    length, row = math.prod(box[:run]), [(n, axis) for n, axis in inner if n > 1]
    accesses = [
        Access.of((axis.sources[n] for _, axis in row), (axis.dst // axes[0].dst * size for _, axis in row))
        for n, size in enumerate(body.sizes)
    ]
    accesses = [Access.LISTED if length < LANES and each is Access.DENSE else each for each in accesses]
    # A short row is still gathered as a whole vector.
    columns = (
        places(inner, count)[np.arange(max(length, LANES)).clip(0, length - 1), :-1].T
        if Access.LISTED in accesses
        else 0
    )
    order = sorted(tile_axes(layout, box, source_first=False), key=lambda a: -layout.reuse(axes[a]))
    rows = places(outer, count)
    grid, fields, tiles = tables.pack(
        [Stride(axes[a], box[a], box[a]) for a in order], layout.origins,
        body.scalar_places, longs(axes[0].dst), rows, len(rows), columns, length, *accesses, bytes(count % 2 * 4),
        sources=count,
    )  # fmt: skip
    gathering = 8 * accesses.count(Access.LISTED) * LANES // min(length, LANES)
    cost = max(layout.count * max(widest, 2, gathering), body.cost(layout.count, "cpu"))
    source = computing_source(target, Loop(("cpu_loading.cl", "cpu_map.cl"), body.formula, LANES, layout.itemsize))
    return Launch("map", grid, fields, tiles, layout.starts, layout.dst_start, cost=cost, source=source)
