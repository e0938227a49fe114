"""What tiles read of a job's sources: its cost, and the ways to read less."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from clsched.boxes import Box, box_shape, first_multiple, hull, view_of, whole_box, within
from clsched.graph.cropping import Leaf, TooScattered
from clsched.graph.expression import Expression, flatten, replaced
from clsched.graph.grain import Cut, Grains
from clsched.graph.passes import Pass, Portion, Temporary
from clsched.graph.primitives import viewed
from clsched.tensor import TensorInfo

_THIN = 64  # A pass that reads no more positions along an axis need not be cut there.


class _Move(NamedTuple):
    """With each position along one axis of a pass, what it reads moves by a step along one axis of the source."""

    along: int
    step: int
    edge: int
    """Where the first position's box starts, or stops if the step is negative."""

    def positions(self, count: int, span: range, whole: range) -> range:
        """Those that lie in a span of the source. If spans make up the whole, each position is in exactly one."""
        low = span.start if span.start > whole.start else -(1 << 63)
        high = span.stop if span.stop < whole.stop else 1 << 63
        return range(*sorted(min(max(-((self.edge - at) // self.step), 0), count) for at in (low, high)))


class _Trace(NamedTuple):
    """How a pass goes through the source with the largest chunks."""

    source: int
    middle: Box
    """What its middle position reads."""
    moves: dict[int, _Move]


class Reading:
    def __init__(self, inputs: Sequence[TensorInfo], grains: Grains, merged_bytes: int) -> None:
        """Boxes are merged into one of up to `merged_bytes`, or of a few times their own size."""
        self.grains, self._merged_bytes = grains, merged_bytes
        shapes = {n: [inputs[n].shape[a] for a in grain.order or range(inputs[n].ndim)] for n, grain in grains.items()}
        self.infos = {n: TensorInfo(shape, inputs[n].dtype) for n, shape in shapes.items()}
        """With the axes of the boxes that are asked of each source."""

    def cost(self, values: Sequence[Expression], *, overheads: bool = True) -> int:
        total = 0
        for holder, box, _, region in (leaf.source for leaf in to_be_read(flatten(values).leaves)):
            grain = self.grains[holder]
            grain = grain if overheads else grain._replace(run_bytes=0, decodes=False)
            if region and grain.skips:  # It reads whole chunks, and only those that it needs.
                grain = grain._replace(decodes=False)
                total += int(grain.cost(self.infos[holder], box) * region.share(box, grain.chunk))
            else:
                total += grain.cost(self.infos[holder], box)
        return total

    def merged(self, values: Sequence[Expression]) -> list[Expression]:
        """The same values, from one box around all those of a source, if that is no dearer."""
        stand_ins = {}
        for leaves in _by_source(values).values():
            if len(leaves) > 1:
                around, most = _around(leaves), max(self._merged_bytes, 8 * sum(leaf.info.nbytes for leaf in leaves))
                if around.info.nbytes <= most and self.cost([around]) <= self.cost(leaves):
                    for leaf in leaves:
                        stand_ins[leaf] = viewed(around, view_of(leaf.source.box, around.source.box), leaf.info.shape)
        return replaced(values, stand_ins)

    def portions(self, over: Pass, box: Box) -> list[Portion]:
        values = self.merged([part.value for part in parts]) if (parts := over.tile(box)) else []
        return [part._replace(value=value) for part, value in zip(parts, values, strict=True)]

    def cuts(self, over: Pass) -> dict[int, Cut]:
        """Along which axes of the pass the source's chunks begin regularly, and where."""
        cuts = {}
        if (trace := self._trace(over)) and (chunk := self.grains[trace.source].chunk):
            for axis, (along, step, edge) in trace.moves.items():
                if (unit := chunk[along] // math.gcd(chunk[along], step)) > 1:
                    cuts[axis] = Cut(unit, first_multiple(edge, step, chunk[along]) or 0)
        return cuts

    def together(self, passes: Sequence[Pass]) -> tuple[Pass, list[Pass]] | None:
        """A pass over the one source of them all, in its own order, and those of them whose work it does."""
        members = [(each, *found) for each in passes if (found := self._drivers(each))]
        if not members:
            return None
        (leaves,) = _by_source([each.operand for each, _, _ in members]).values()
        (source, space, *_), dtype = _around(leaves).source, leaves[0].info.dtype
        grain = self.grains[source]
        layout, chunk = grain.layout or range(len(space)), grain.chunk or (1,) * len(space)

        def tile(box: Box) -> list[Portion]:
            cell, parts = within(space, tuple(box[layout.index(a)] for a in range(len(box)))), []
            for each, middle, drivers in members:
                own = list(whole_box(each.space))
                for axis, move in drivers.values():
                    own[axis] = move.positions(len(own[axis]), cell[move.along], space[move.along])
                if all(own) and all(a in drivers or span.start in cell[a] for a, span in enumerate(middle)):
                    parts += each.tile(tuple(own))
            return parts

        units = [math.lcm(chunk[a], *(each[a][1].step for _, _, each in members if a in each)) for a in layout]
        cuts = [Cut(unit, -space[a].start % chunk[a]) for a, unit in zip(layout, units, strict=True)]
        operand = Leaf(None, tuple(space[a] for a in layout)).of(dtype)
        done = [each for each, _, _ in members]
        return Pass(operand, None, tile, any(each.accumulates for each in done), cuts), done

    def _drivers(self, over: Pass) -> tuple[Box, dict[int, tuple[int, _Move]]] | None:
        """For each axis of the source, the axis of the pass that takes the longest steps along it."""
        if not (trace := self._trace(over)):
            return None
        moves = sorted(trace.moves.items(), key=lambda item: abs(item[1].step))
        drivers = {move.along: (axis, move) for axis, move in moves}
        extents = box_shape(_around(_by_source([over.operand])[trace.source]).source.box)
        if any(size > _THIN for along, size in enumerate(extents) if along not in drivers):
            return None
        # An accumulator is begun by the tile at the origin, so that has to come first.
        return None if over.accumulates and any(move.step < 0 for _, move in moves) else (trace.middle, drivers)

    def _trace(self, over: Pass) -> _Trace | None:
        """Tries tiles of one element. It may be wrong about the others, which only makes their tiles dearer."""
        middle = [(size - 1) // 2 for size in over.space]

        def read(axis: int, position: int) -> dict[int, Box]:
            box = tuple(range(at, at + 1) for at in [position if a == axis else at for a, at in enumerate(middle)])
            found = _by_source([part.value for part in over.tile(box)])
            return {source: _around(leaves).source.box for source, leaves in found.items()}

        try:
            if 0 in over.space or not (first := read(-1, 0)):
                return None
            source = max(first, key=lambda source: math.prod(self.grains[source].chunk))
            trace = _Trace(source, first[source], {})
            for axis, size in enumerate(over.space):
                if size > 1 and (second := read(axis, middle[axis] + 1).get(source)):
                    steps = [new.start - old.start for old, new in zip(trace.middle, second, strict=True)]
                    if len(moved := [along for along, step in enumerate(steps) if step]) == 1:
                        span, step, last = trace.middle[moved[0]], steps[moved[0]], read(axis, size - 1).get(source)
                        if not last or last[moved[0]].start == span.start + (size - 1 - middle[axis]) * step:
                            edge = (span.start if step > 0 else span.stop) - middle[axis] * step
                            trace.moves[axis] = _Move(moved[0], step, edge)
        except TooScattered:
            return None
        return trace


def only_source(over: Pass) -> int | None:
    """The one source that a pass has to read, unless it also reads what another pass makes."""
    leaves = [leaf.source.holder for leaf in flatten([over.operand]).leaves]
    sources = _by_source([over.operand])
    return next(iter(sources)) if len(sources) == 1 and not any(isinstance(n, Temporary) for n in leaves) else None


def to_be_read(values: Sequence[Expression]) -> list[Expression]:
    """Those that are boxes which have to be read from a source."""
    return [each for each in values if not each.op and not each.source.in_place and each.source.holder is not None]


def _by_source(values: Sequence[Expression]) -> dict[Any, list[Expression]]:
    found = defaultdict(list)
    for leaf in to_be_read(flatten(values).leaves):
        found[leaf.source.holder].append(leaf)
    return found


def _around(leaves: Sequence[Expression]) -> Expression:
    return Leaf(leaves[0].source.holder, hull(leaf.source.box for leaf in leaves)).of(leaves[0].info.dtype)
