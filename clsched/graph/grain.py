"""Which boxes are cheap for a source or a sink, and the shape of the tiles that follows from that."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from clsched.boxes import Box, box_shape, box_size, cell_count, run_count, view_of, whole_box
from clsched.tensor import Shape, TensorInfo

_WORTHWHILE = 1.25  # Larger tiles are taken only if smaller ones would cost this many times as much.
_DECODING_COST = 16  # Of a byte that is decoded in vain.
_Cost = Callable[[Box], tuple[float, float]]  # That of one tile, and a weight for comparing it with others.
_TYPICAL = 0.618  # The first tile is often special, and so are those at simple fractions of the way.


class Access(Enum):
    ANY = auto()
    """Any boxes, in any order."""
    IN_ORDER = auto()
    """One box after another. Those of a sink are contiguous, and a source decodes all that lies between."""
    WHOLE = auto()
    """All of it, once. Such an input is read before any output is written."""
    RATHER_WHOLE = auto()
    """Any boxes, but it is best read whole if there is room."""
    IN_PLACE = auto()
    """It lends one buffer that has all of it."""
    CACHED = auto()
    """Any boxes, and it is likely to lend such a buffer, which should be given back soon."""


LENDING = Access.IN_PLACE, Access.CACHED


class Grain(NamedTuple):
    access: Access = Access.ANY
    chunk: Shape = ()
    chunk_bytes: int | None = None
    """What touching a chunk costs, as bytes moved. By default all of the chunk has to be moved."""
    run_bytes: int = 0
    """What each contiguous run of elements, or of chunks, costs."""
    order: tuple[int, ...] = ()
    """If a source has its axes in another order, its chunk and the boxes asked of it are in that order."""
    decodes: bool = False
    """Whether a chunk has to be decoded, which is then done only once wherever memory allows."""
    layout: tuple[int, ...] = ()
    """The axes of its boxes as they lie, from the slowest to the fastest, if that is not their own order."""
    skips: bool = False
    """Whether a source's `read` leaves out chunks."""

    def cost(self, info: TensorInfo, box: Box) -> int:
        """In bytes."""
        axes, itemsize = self.layout or range(info.ndim), info.dtype.itemsize
        box, shape = tuple(box[a] for a in axes), tuple(info.shape[a] for a in axes)
        nbytes, vain = box_size(box) * itemsize, _DECODING_COST if self.decodes else 1
        if self.access is Access.IN_ORDER and nbytes:
            return nbytes + (len(view_of(box, whole_box(shape)).extent()) * itemsize - nbytes) * vain
        if self.chunk and nbytes:
            sides = list(zip(box, shape, [self.chunk[a] for a in axes], strict=True))
            box = tuple(range(cell_count((range(size),), (step,), (span,))) for span, size, step in sides)
            shape = tuple(-(-size // step) for _, size, step in sides)
            if self.chunk_bytes is None:
                touched = math.prod(min(len(n) * step, size) for n, (_, size, step) in zip(box, sides, strict=True))
                nbytes += (touched * itemsize - nbytes) * vain
            else:
                nbytes += box_size(box) * self.chunk_bytes
        return nbytes + self.run_bytes * run_count(box, shape)


Grains = Mapping[int, Grain]
"""By the positions of a job's inputs, or of its outputs."""
WHOLE = Grain(Access.WHOLE)
STREAMED = Grain(run_bytes=64)
"""That of a result on its way to a client, which puts each box in its place."""


class Cut(NamedTuple):
    """Along one axis of the tiles, the borders of chunks lie `unit` apart, and the first at `phase`."""

    unit: int = 1
    phase: int = 0


class Choice(NamedTuple):
    """One shape of tile, by a typical one."""

    box: Box
    cost: float
    """Of all tiles together."""
    need: float
    """The memory of one tile."""

    @property
    def density(self) -> float:
        """The memory for each of a tile's positions."""
        return self.need / box_size(self.box)


def descent(space: Shape, cuts: Sequence[Cut], cost: _Cost, sink: Grain) -> Iterator[tuple[Box, float]]:
    """Ever smaller typical tiles, each with the cost of all. Each step halves the axis that is cheapest to cut."""

    def costed(shape: Shape) -> tuple[Box, float, float]:
        each, weight = cost(box := tuple(map(_typical, space, shape, cuts)))
        return box, (total := each * math.prod(space) / math.prod(shape)), total * weight

    best = costed(space)
    while True:
        yield best[:2]
        shape = box_shape(best[0])
        if not (axes := [axis for axis, size in enumerate(shape) if size > 1]):
            return
        axes = axes[:1] if sink.access is Access.IN_ORDER else axes
        options = [costed((*shape[:a], _halved(shape[a], cuts[a].unit), *shape[a + 1 :])) for a in axes]
        least = min(option[2] for option in options)
        best = next(option for option in options if option[2] <= 1.01 * least)  # Earlier axes keep tiles contiguous.


def boxes(space: Shape, shape: Shape, cuts: Sequence[Cut]) -> Iterator[Box]:
    """All tiles of that shape, in row-major order. The outer ones are smaller, so the rest begin with a chunk."""
    if not space:
        yield ()
        return
    size, (unit, phase) = shape[0], cuts[0]
    first = phase - size if phase and size < space[0] and size % unit == 0 else 0
    for start in range(first, space[0], size):
        for rest in boxes(space[1:], shape[1:], cuts[1:]):
            yield range(max(start, 0), min(start + size, space[0])), *rest


def cheapest(choices: Sequence[Choice], memory: int) -> Choice | None:
    """The smallest that is about as cheap as any that fits. Smaller tiles that save no memory are only more tiles."""
    fitting = [choice for choice in choices if choice.need <= memory]
    least = min((choice.cost for choice in fitting), default=0)
    cheap = [choice for choice in fitting if choice.cost <= _WORTHWHILE * least]
    return next((choice for choice in cheap if choice.need <= _WORTHWHILE * cheap[-1].need), None)


def is_worthwhile(cost: float, other: float) -> bool:
    """Whether one cost is enough below another to be worth some memory."""
    return _WORTHWHILE * cost < other


def _typical(whole: int, size: int, cut: Cut) -> range:
    first = cut.phase if cut.phase + size <= whole else 0
    return range(start := first + int((whole - first) // size * _TYPICAL) * size, start + size)


def _halved(size: int, unit: int) -> int:
    return -(-size // (2 * unit)) * unit if size > unit else -(-size // 2)
