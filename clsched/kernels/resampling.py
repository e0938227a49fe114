"""The launch of resample.cl, for both families."""

import math
import struct
from typing import NamedTuple

from clsched.graph.resampling import VOLUMES
from clsched.kernels.accumulators import Accumulator
from clsched.kernels.body import Body, as_bits
from clsched.kernels.functions import ELEMENTS, from_bits, lane_type
from clsched.kernels.layout import Launch, Tables, Target, ceil_div, divisor, even_share, longs
from clsched.kernels.programs import Loop, computing_source
from clsched.reduction import Reduction
from clsched.tensor import is_integer
from clsched.view import Copy, Samples, View

# A GPU's neighbouring work-items lie side by side, and its lines go across them. A CPU's lines go along the rows.
_GPU_LINE, _GPU_WIDTH, _GPU_REDUCED_LINE = 32, 16, 128
_CPU_LINE, _CPU_WIDTH, _CPU_ITEMS = 64, 8, 64
_LONG = 8  # A shorter axis is not worth a line.
_SAMPLE_COST = {"gpu": (2, 4), "cpu": (16, 48)}  # In bytes of a plain copy: of the nearest value, and interpolated.


class _Leg(NamedTuple):
    size: int
    axis: int
    """Of the stack of results."""
    step: int
    strides: tuple[int, ...]
    """As a Place has them."""
    width: int = 1
    """How many of a unit's items lie along it. It is a power of two."""
    pitch: int = 1
    """The samples that each of those takes."""

    @property
    def tiles(self) -> int:
        return ceil_div(self.size, self.width * self.pitch)


def resampling_launch(copy: Copy, samples: Samples, target: Target, tables: Tables) -> Launch:
    assert copy.formula and (copy.aggregate is None or isinstance(copy.aggregate, Reduction))
    operands, sizes, reduction = len(copy.formula.operands), copy.source_itemsizes, copy.aggregate
    reads, (start, walked) = copy.reads[:operands], samples.walk
    block = reads[0].size // copy.dst.size
    dst = View(reads[0].shape, copy.dst.strides + (0,) * (block > 1))
    strides = [[each * size for each in view.strides] for view, size in zip(reads, sizes, strict=False)]
    places = zip(*strides, [each * copy.itemsize for each in dst.strides], strict=True)
    legs, still = [_Leg(*leg, place) for leg, place in zip(walked, places, strict=True)], (0,) * (operands + 1)
    stack = next((leg for leg in legs if not leg.axis), _Leg(1, 0, 0, still))
    legs = sorted((leg for leg in legs if leg.axis), key=lambda leg: leg.strides[-1])
    legs = _shaped(
        [_Leg(1, 1, 0, still)] * (not legs or bool(reduction and block == 1)) + legs, bool(reduction), target
    )
    legs += [_Leg(1, axis, 0, still) for axis in range(1, len(start)) if all(leg.axis != axis for leg in legs)]

    rows, starts, items = list[bytes](), dict(enumerate(start[1:], 1)), 1
    for leg in (*legs[1:], legs[0]):  # The items that share a line come last.
        shape = leg.size, leg.width * leg.pitch, items.bit_length() - 1, leg.width - 1, leg.pitch, leg.axis - 1
        rows.append(
            longs(*leg.strides) + struct.pack("=9I2i4x", *divisor(leg.tiles), *shape, starts.pop(leg.axis, 0), leg.step)
        )
        items *= leg.width
    tiles = math.prod(leg.tiles for leg in legs)

    accumulator = reduction and Accumulator.of(copy.formula, reduction)
    body = Body.of(accumulator.formula if accumulator else as_bits(copy.formula), tables)
    grid, fields, _ = tables.pack(
        [], None,
        body.scalar_places, accumulator.finish(reduction, block) if reduction and accumulator else b"",
        longs(*stack.strides), *divisor(tiles), struct.pack("=2i", start[0], stack.step),
        tables.append(b"".join(rows[::-1])), len(legs), items, items // legs[0].width,
        samples.records, len(start) - 1, samples.volumes.start,
        sources=operands,
    )  # fmt: skip
    volumes = VOLUMES if samples.volume_count > 1 else 1
    settings = _settings(samples) | {"VOLUMES": volumes}
    loop = Loop(("resample.cl",), body.formula, 1, copy.itemsize, volumes=volumes, volume_dtype=samples.volume_dtype)
    if reduction and accumulator:
        settings |= accumulator.settings(reduction)
        loop = loop._replace(files=("accumulators.cl", *loop.files), ending=accumulator.ending(reduction))
    count = reads[0].size * len(samples.volumes) // samples.volume_count
    cost = count * _SAMPLE_COST[target.family][samples.sampling.interpolates] + body.cost(count, target.family)
    firsts = [view.offset * size for view, size in zip(copy.sources, sizes, strict=True)]
    firsts += [0] * (volumes - len(samples.volumes))
    source = computing_source(target, loop._replace(settings=tuple(settings.items())))
    return Launch(
        "resample", grid, fields, tiles * stack.size, firsts, copy.dst.offset * copy.itemsize, cost=cost, source=source
    )


def _shaped(legs: list[_Leg], reduces: bool, target: Target) -> list[_Leg]:
    """The legs come from the destination's innermost. They return with their share of a unit, and the line's first."""
    on_gpu = target.family == "gpu"
    room, widest = (1 << target.group_size.bit_length() - 1, _GPU_WIDTH) if on_gpu else (_CPU_ITEMS, _CPU_WIDTH)
    if reduces:
        line = legs.pop(0)
        width = min(_power_of_two(ceil_div(line.size, _GPU_REDUCED_LINE)), max(room // widest, 1)) if on_gpu else 1
        line, room = line._replace(width=width, pitch=ceil_div(line.size, width)), room // width
    elif on_gpu and len(legs) == 1:
        return [_Leg(1, legs[0].axis, 0, legs[0].strides), legs[0]._replace(width=room)]
    else:
        numbers = range(len(legs))
        long = [n for n in (numbers[1:] if on_gpu else numbers) if legs[n].size >= _LONG] or [numbers[-1]]
        line = legs.pop(long[:2][-1] if on_gpu else long[0])
        line = line._replace(pitch=even_share(line.size, _GPU_LINE if on_gpu else _CPU_LINE))
    for most in (widest, room):  # What is left after a compact box goes to whichever can take it.
        for number, leg in enumerate(legs):
            more = min(_power_of_two(leg.size), most, room * leg.width) // leg.width or 1
            legs[number], room = leg._replace(width=leg.width * more), room // more
    width = 1 if reduces else min(room, _power_of_two(line.tiles))
    return [line._replace(width=line.width * width), *legs]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _settings(samples: Samples) -> dict[str, object]:
    sampling, stored = samples.sampling, samples.volume_dtype
    bits = ELEMENTS[sampling.dtype.itemsize]
    is_copy = not sampling.interpolates and sampling.dtype == stored
    own = bits if is_copy else lane_type(sampling.dtype)
    return {
        "AXES": len(sampling.axes),
        "INTERPOLATES": sampling.interpolates,
        "CLAMPS": sampling.fill is None,
        "SAMPLED": samples.operand,
        "STORES_INTEGERS": is_integer(stored),
        "STORED": ELEMENTS[stored.itemsize],
        "Sample": own,
        "SAMPLE_BITS": bits,
        "SAMPLE_OF_BITS": "bits" if is_copy else from_bits(stored, "bits"),
        "AS_SAMPLE": f"as_{own}",
        "AS_BITS": f"as_{bits}",
    }
