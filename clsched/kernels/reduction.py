"""The launches of a reduction: one, or one that leaves the totals of some parts in scratch memory and one after it."""

import math
from collections.abc import Iterator

from clsched.errors import ResourceExhausted
from clsched.kernels.accumulators import Accumulator
from clsched.kernels.blocks import Blocks
from clsched.kernels.body import Body
from clsched.kernels.cpu_map import LANES
from clsched.kernels.gpu_pooling import POOLING_LOADS, pooling
from clsched.kernels.layout import WIDEST, Axis, Launch, Stride, Tables, Target, ceil_div, round_up
from clsched.kernels.programs import Access, Loop, computing_source, fetching
from clsched.kernels.reduction_tables import Reduce, tile_launch
from clsched.kernels.reduction_tile import LONG_BATCH, REDUCE_LOADS, Tile, values_room
from clsched.reduction import MOST_POSITIONS, Reduction
from clsched.view import Copy

_MOST_SUMS_BYTES = {"gpu": 128, "cpu": 256}  # Of one slot, so that they stay in registers.
_MOST_HEAVY_ITEMS = 4
_WIDEST_BESIDE = 32  # The bytes of a slot in a source beside the leading one.
_CPU_COMBINED = 1 << 12  # The totals in one unit of work.


def reduction_launches(copy: Copy, reduction: Reduction, target: Target, tables: Tables) -> Iterator[Launch]:
    """All their kernels are in one program, so that a new shape finds whichever it needs."""
    assert copy.formula and copy.origins is None
    accumulator, on_gpu = Accumulator.of(copy.formula, reduction), target.family == "gpu"
    body, blocks = Body.of(accumulator.formula, tables), Blocks.of(copy, with_positions=reduction.method == "argmax")
    members, sizes = blocks.count_of(reduced=True), copy.source_itemsizes
    if reduction.method == "argmax" and members > MOST_POSITIONS:
        raise ResourceExhausted(f"one pass cannot tell apart {members} positions; a server takes such a job in tiles")
    head = body.scalar_places + accumulator.finish(reduction, members)
    fixed = [
        on_gpu and len(sizes) > 1 and not any(a.sources[n] for a in blocks.axes if a.reduced) for n in range(len(sizes))
    ]
    items = _items(blocks, body, accumulator, fixed, target)
    may_pool = on_gpu and len(body.sizes) == 1 and accumulator.kind != "MOMENTS" and body.is_light
    has_layers = on_gpu and body.is_light and not any(fixed) and accumulator.value_bytes <= 8

    accesses = [Access.DENSE]
    if may_pool and (launch := pooling(blocks, sizes[0], copy.itemsize, items, head, target, tables)):
        launches = [launch]
    else:
        tile = Tile(blocks, sizes, items, accumulator, target, has_layers=has_layers)
        accesses, launches = tile.accesses, _in_parts(tile, head, copy.itemsize, tables)

    settings = accumulator.settings(reduction)
    if on_gpu:
        settings |= fetching(items, body.sizes, accesses) | {"POOLED": max(POOLING_LOADS // items, 1)}
        step_bytes = items * sum(size for size, is_fixed in zip(sizes, fixed, strict=False) if not is_fixed)
        steps = REDUCE_LOADS if body.is_light and step_bytes <= WIDEST else 2
        settings |= {
            "LEAD": blocks.lead,
            "STEPS": steps,
            "IS_LIGHT": body.is_light,
            "IS_TRIVIAL": body.is_trivial,
            "HAS_LAYERS": has_layers,
        }
        files = "fetching.cl", "accumulators.cl", "parts.cl", "gpu_reduce.cl", *["gpu_pooling.cl"] * may_pool
    else:
        settings |= {"ITEMS": items, "LONG_BATCH": LONG_BATCH}
        files = "cpu_loading.cl", "accumulators.cl", "parts.cl", "cpu_reduce.cl"
        accesses = [each if each is Access.POSITION else Access.LISTED for each in accesses]
    width, ending = 1 if on_gpu else LANES, accumulator.ending(reduction)
    loop = Loop(
        files, body.formula, width, copy.itemsize, tuple(settings.items()), tuple(accesses), tuple(fixed), ending
    )
    computing = body.cost(members * blocks.count_of(reduced=False), target.family)
    for launch in launches:
        cost = launch.cost if launch.reads_scratch else max(launch.cost, computing)
        yield launch._replace(cost=cost, source=computing_source(target, loop))


def _items(blocks: Blocks, body: Body, accumulator: Accumulator, fixed: list[bool], target: Target) -> int:
    """The elements of a slot."""
    most = _MOST_SUMS_BYTES[target.family] // accumulator.sums_bytes
    if target.family == "cpu":
        return LANES * max(min(4 // min(body.sizes), most // LANES), 1) if body.is_light else LANES
    first = blocks.axes[0].sources if blocks.axes else body.sizes
    moving = [size for size, is_fixed, stride in zip(body.sizes, fixed, first, strict=False) if stride and not is_fixed]
    room = values_room(target) // (target.group_size * accumulator.value_bytes)
    most = min(most, 1 << room.bit_length() - 1, most if body.is_light else _MOST_HEAVY_ITEMS)
    return min(WIDEST // body.sizes[blocks.lead], _WIDEST_BESIDE // max(moving, default=1), most)


def _in_parts(tile: Tile, head: bytes, result_size: int, tables: Tables) -> list[Launch]:
    blocks, total_bytes, sources = tile.blocks, tile.accumulator.total_bytes, len(tile.blocks.starts)
    if tile.parts == 1:
        return [tile_launch(tile, blocks, head, result_size, 0, tables)]
    axes, finals, part_bytes = [], [], total_bytes
    for axis in blocks.axes:
        axes.append(axis if axis.reduced else axis._replace(dst=part_bytes))
        if not axis.reduced:
            finals.append(Stride(Axis(axis.size, 0, axis.dst, (part_bytes,) * sources)))
            part_bytes *= axis.size
    first = tile_launch(tile, blocks._replace(axes=axes, dst_start=0), head, total_bytes, part_bytes, tables)

    group, results, sharers = tile.target.group_size, part_bytes // total_bytes, 1
    while 2 * sharers <= min(group, tile.parts) and results * sharers < group * group:
        sharers *= 2
    rounds = 1 if tile.gpu else min(ceil_div(_CPU_COMBINED, tile.parts), results)
    own = Reduce(
        part_bytes, depth=rounds, member_count=tile.parts, owner_count=results, sharers=int(math.log2(sharers))
    )
    grid, fields, _ = tables.pack(finals, None, head, *own.fields(sources, tables), sources=sources)
    units, cost = ceil_div(results * sharers, group * rounds), tile.parts * part_bytes
    last = Launch("combine", grid, fields, units, [0] * sources, blocks.dst_start, group * total_bytes, cost, True)
    return [first._replace(scratch_end=round_up(tile.parts * part_bytes, 256)), last]
