"""The tables of gpu_tiles.cl: where a tile's source rows go in local memory, and its destination rows.

A work-group copies one box of the layout. It loads the box's *source rows* into local memory as they lie, in *chunks*
of 16 bytes. Then it writes the box's *destination rows* in *words*, finding each element in local memory at the sum of
an offset for its row and an offset for its *column*. The kernel does no arithmetic on shapes: all of that is in tables.

For example, transposing float32[4096, 4096] with a box of 64 x 64 elements gives these parameters:

| Parameter | Value | Why |
|---|---|---|
| `chunks` | 1,024 entries | 64 source rows of 256 bytes. Chunk 17 is 16,384 + 16 bytes into the source |
| `columns` | 64 entries | Column c is source row c, at 256 c in local memory, plus a *skew* of 16 (c // 4) |
| `rows` | 64 entries | Row r is 16,384 r bytes into the destination, and 4 r bytes into each source row |
| `lanes` | 16 | A row is 16 words of 4 elements, and a work-item keeps to one word of each of its rows |
| `rows_per_pass` | 16 | 256 work-items over 16 lanes, so each work-item writes 4 rows |
| `edges` | 0 | Every row is whole, aligned words |

Lane k reads columns 4 k to 4 k + 3. Without the skew those would be 1,024 bytes from the next lane's, in the same bank.

If the destination's rows were 4,099 elements long, most would start inside a 32-byte sector. Then `edges` is 1: the box
grows by an *overlap* of 7 columns, and each tile writes from the first sector that starts in its own 64 columns to the
first that starts in the next tile's. `faster` and `along` let it tell from its number whether it is the first or the
last along a row, since only those write the elements outside whole sectors. `columns` is there in 4 copies, each
starting one column later, so that the offsets of any word are one aligned load.
"""

import math
from collections import Counter
from functools import lru_cache
from itertools import takewhile

import numpy as np

from clsched.kernels.box import Box, tile_axes
from clsched.kernels.gpu_shapes import SECTOR_BYTES, TileShape, per_word, ranked, row_start
from clsched.kernels.layout import (
    WIDEST,
    Axis,
    Field,
    Launch,
    Layout,
    Tables,
    Target,
    ceil_div,
    divisor,
    places,
    round_up,
)
from clsched.kernels.programs import LOADS
from clsched.tensor import Array
from clsched.view import offsets

_WARP = _BANKS = 32
_NARROWEST_BYTES = 64  # that a warp writes to one row
_SWEEP_READS = 4  # what loading a column's offsets costs, in reads of local memory
_NEAR_TILES = 256  # tiles further apart than this no longer find each other's lines in the cache
_MAX_LOCAL_BYTES = (32 << 10) - 64  # the columns' offsets are shorts


def limits(target: Target) -> tuple[int, int]:
    """The chunks, and the bytes of local memory, that a tile may take."""
    return LOADS * target.group_size, min(target.local_bytes, _MAX_LOCAL_BYTES)


def tiles(layout: Layout, target: Target, tables: Tables, scalar_places: bytes = b"") -> Launch:
    """A shape's own estimate of its local memory may be a little low, and then the next is tried with less."""
    max_chunks, max_local = limits(target)
    while not (launch := launch_of(layout, _cheapest(layout, max_chunks, max_local), target, tables, scalar_places)):
        max_local = max_local * 7 // 8
    return launch


def _cheapest(layout: Layout, max_chunks: int, max_local: int) -> TileShape:
    """Of its origins, a shape depends only on their alignment. So a new batch of patches needs no new search."""
    if layout.origins is None:
        return ranked(layout, max_chunks, max_local)[0]
    sides = layout.lead, len(layout.starts)
    src, dst = (math.gcd(SECTOR_BYTES, int(np.bitwise_or.reduce(layout.origins[:, side]))) for side in sides)
    axes, start = tuple([Axis(*axis[:3]) for axis in layout.axes]), layout.starts[layout.lead] % src
    bare = Layout(axes, layout.itemsize, layout.src_itemsize, (start,), layout.dst_start % dst, None)
    return _cheapest_for_origins(bare, src, dst, len(layout.origins), max_chunks, max_local)  # type: ignore[arg-type]


@lru_cache(64)
def _cheapest_for_origins(layout: Layout, src: int, dst: int, count: int, max_chunks: int, max_local: int) -> TileShape:
    return ranked(layout._replace(origins=np.broadcast_to([src, dst], (count, 2))), max_chunks, max_local)[0]


def launch_of(
    layout: Layout, shape: TileShape, target: Target, tables: Tables, scalar_places: bytes = b""
) -> Launch | None:
    """It is None if the shape does not fit in local memory."""
    size, axes, word = layout.itemsize, layout.axes, per_word(layout.itemsize)
    box, cut, length, overlap, aligned, spanned, span, slack, _ = shape
    lowest = row_start(layout, box, spanned)
    stacked = [a for a in range(len(box)) if a not in spanned and box[a] > 1]
    pitches, skew, local_bytes = _stack_rows(layout, box, span + slack, stacked, cut, word)
    if local_bytes > limits(target)[1]:
        return None

    # Table entries hold a global offset above their low 16 bits, and a local offset in those.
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

    per_step = axes[cut].dst // size
    columns = local(list(range(cut + 1)))[: (length + overlap) * per_step]
    pitch = round_up(len(columns), word)
    shifts = np.arange(word)[:, None] + np.arange(pitch)

    # Neighbouring rows are neighbours in the source, so the rows of one warp fall in different banks.
    starts = np.minimum(np.arange(0, box[cut] - overlap, length), box[cut] - length - overlap)
    rows, other_rows = np.array([-lowest]), places([], sources := len(layout.starts))
    for a in layout.source_order():
        if a >= cut:
            positions = (starts if a == cut else np.arange(box[a]))[:, None]
            rows = (positions * ((axes[a].dst << 16) + pitches[a]) + rows).ravel()
            if sources > 1:
                other_rows = (positions[..., None] * axes[a].strides + other_rows).reshape(-1, sources + 1)
    words = max(1, (round_up(length * per_step, SECTOR_BYTES // size) if overlap else len(columns)) // word)
    lanes = _lanes(words, rows & 0xFFFF, columns[::word], word * size, target.group_size)
    per_pass = target.group_size // lanes
    if not aligned:  # a work-item's rows are to be aligned alike
        whole = len(rows) // per_pass * per_pass
        order = np.argsort((rows[:whole:per_pass] >> 16) % SECTOR_BYTES, kind="stable")
        for table in (rows, other_rows) if sources > 1 else (rows,):
            table[:whole] = table[(order[:, None] * per_pass + np.arange(per_pass)).ravel()]

    computing: tuple[Field, ...] = ()
    if layout.formula:
        others = places(zip(box[: cut + 1], axes, strict=False), sources)[: len(columns), :-1].T
        varies = bool(np.delete(others, layout.lead, 0).any())
        computing = scalar_places, other_rows, others.take(shifts, 1, mode="clip") if varies else 0, int(varies)

    grid = [shape.stride(layout, a) for a in tile_axes(layout, box, source_first=False)]
    if len(grid) > 1 and grid[0].steps > max(_NEAR_TILES, grid[1].steps):
        grid = [shape.stride(layout, a) for a in tile_axes(layout, box, source_first=True)]
    along = shape.stride(layout, cut)
    faster = math.prod(stride.steps for stride in takewhile(along.__ne__, grid))
    packed, fields, count = tables.pack(
        grid, layout.origins, *computing,
        chunks, len(chunks),
        np.concatenate([rows, np.zeros(per_pass + 1, np.int64)]), len(rows),
        columns.take(shifts[: 1 if aligned else word], mode="clip").astype(np.int16),
        len(columns), pitch, length * per_step,
        *divisor(lanes), per_pass,
        0 if aligned else 1 if overlap else 2, *divisor(faster), *divisor(along.steps),
        sources=sources,
    )  # fmt: skip
    cost = max(layout.nbytes, count * span * len(source_rows))
    name, fields = ("tiles_map", fields + bytes(-len(fields) % 8)) if layout.formula else (f"tiles_{size}", fields)
    return Launch(name, packed, fields, count, layout.shifted(lowest).starts, layout.dst_start, local_bytes, cost)


def _lanes(words: int, rows: Array, columns: Array, word_bytes: int, group_size: int) -> int:
    """The work-items along a destination row with which the group stores the tile soonest.

    `rows` and `columns` have the local offsets of each row and of each word's first element. Fewer lanes put more
    rows in a warp, which pays where the words of one row fall in the same banks, as in an image of four channels.
    """

    first_rows, first_columns = rows[:_WARP].tolist(), columns[:_WARP].tolist()

    def time(lanes: int) -> tuple[int, int]:
        places = [row + column for row in first_rows[: ceil_div(_WARP, lanes)] for column in first_columns[:lanes]]
        read = {place // 4 for place in places[:_WARP]}
        conflicts, sweeps = max(Counter([word % _BANKS for word in read]).values()), ceil_div(words, lanes)
        return sweeps * (_SWEEP_READS + ceil_div(len(rows), group_size // lanes) * conflicts), -lanes

    fewest = min(words, _NARROWEST_BYTES // word_bytes, group_size)
    options = {ceil_div(words, parts) for parts in (1, 2, 3, 4, 6, 8, 16)} | {4, 8, 16}
    return min({max(fewest, min(lanes, words, group_size)) for lanes in options}, key=time)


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
