"""Cuts a job into tiles that fit in a given memory. They are made one by one, so a larger job takes no longer to start.

A job is some passes. First come those that fill temporaries: an input that can only be read whole or would be read
again and again, and each reduction whose result fits. Then each output has its own. Passes that would each read the
same source go over it together. A tile that still does not fit is halved, or else is treated as a job of its own, whose
temporaries last only as long as it does.

Tiles must compute in the order in which they come. They may read sources and write sinks in any order.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from clsched import ops
from clsched.boxes import Box, box_shape, box_size, run_count, whole_box
from clsched.errors import ResourceExhausted
from clsched.graph.cropping import Cropper, Leaf, TooScattered
from clsched.graph.expression import Expression, apply, flatten, replaced
from clsched.graph.form import Form
from clsched.graph.grain import Access, Choice, Cut, Grain, Grains, boxes, cheapest, descent, is_worthwhile
from clsched.graph.graph import Graph, Node
from clsched.graph.lowering import lowered
from clsched.graph.passes import (
    Destination,
    Pass,
    Portion,
    Temporary,
    computed_early,
    computed_once,
    copying,
    with_levels,
)
from clsched.graph.primitives import Reduce
from clsched.graph.reading import Reading, only_source, to_be_read
from clsched.limits import KIB, MIB, footprint, format_size
from clsched.reduction import MOST_POSITIONS
from clsched.sampling import LONGEST_AXIS
from clsched.tensor import TensorInfo, broadcast_shape

IN_FLIGHT = 3

_MOST_REDUCED_BYTES = 1 << 36  # A plan lists all of its windows, so one tile reduces no more, even of a broadcast.
_TILE_SHARE, _MOST_TILE_BYTES = 32, 256 * MIB  # Of an ordinary tile. The share is of the device's memory.
_LEAST_TILE_BYTES = 16 * MIB  # A smaller one keeps few disk threads busy, so it may have up to twice its share.
_TILE_COST, _VALUES_PER_TILE = 256 * KIB, 4  # A tile, or so many more values in it, take as long as reading this much.
_HOPELESS = 4  # Smaller tiles are not tried once they cost this many times as much as some that fit.
_REDUCING = Reduce, ops.Reducer, ops.Downsample, ops.Histogram, ops.Bincount
_MADE_FIRST = *_REDUCING, ops.Take, ops.Patches
_Workspace = Callable[[Form], float]  # It tells how much memory a plan needs.


class Memory(NamedTuple):
    """What a job may have of its device."""

    available: int
    tile: int
    """The most for one tile, unless larger ones save reading."""
    largest: int
    """Of one buffer."""
    float64: bool = True
    busy: int = 0
    """What other jobs have now. Larger tiles are not worth waiting for that."""

    @staticmethod
    def of(capacity: int, available: int, largest: int, float64: bool = True, busy: int = 0) -> "Memory":
        tile = min(max(capacity // _TILE_SHARE, _LEAST_TILE_BYTES), 2 * capacity // _TILE_SHARE, _MOST_TILE_BYTES)
        return Memory(available, tile, largest, float64, busy)


class Tile(NamedTuple):
    form: Form
    leaves: Sequence[Leaf]
    """One for each input of the form. Its holder is the number of a source, a temporary, or None if it is empty."""
    targets: Sequence[tuple[Destination, Box]]
    need: int = 0
    """The memory that it takes while it is in flight."""
    work: float = 0
    direct: bool = False
    """Whether each leaf is read straight into its target, which is a contiguous part of a temporary."""
    spent: Sequence[Temporary] = ()
    """No later tile reads these, and none may start before they are free."""


class _Route(NamedTuple):
    """A pass with the shape of its tiles."""

    over: Pass
    choice: Choice
    cuts: Sequence[Cut]
    read_bytes: float
    nested: int = 0
    """If each tile is a job of its own, the memory for its temporaries."""


def exceeds_one_run(nodes: Sequence[Node], values: Sequence[TensorInfo]) -> bool:
    for value, (op, operands, _) in enumerate(nodes, len(values) - len(nodes)):
        if op.resamples and any(size > LONGEST_AXIS for n in (*operands, value) for size in values[n].shape):
            return True
        if isinstance(op, _REDUCING):
            size = math.prod(broadcast_shape([values[n].shape for n in operands]))
            size *= 2 * len(op.q) if isinstance(op, ops.Selector) else 1
            gives_positions = isinstance(op, ops.ArgMax) or (isinstance(op, Reduce) and op.reduction.method == "argmax")
            if size > (
                MOST_POSITIONS if gives_positions else _MOST_REDUCED_BYTES // values[operands[0]].dtype.itemsize
            ):
                return True
    return False


class Tiling:
    def __init__(self, graph: Graph, sources: Grains, sinks: Grains, memory: Memory, workspace: _Workspace) -> None:
        """Blocks. Only those inputs and outputs take part that have a grain."""
        self._sources, self._sinks, self._memory, self._workspace = sources, sinks, memory, lru_cache(64)(workspace)
        self._reading = Reading(graph.inputs, sources, memory.tile)
        self._results = graph.results
        self._whole = {n: Temporary(self._reading.infos[n]) for n in sources if sources[n].access is Access.WHOLE}
        self._endings: dict[int, Temporary] = {}  # The outputs that are handed over whole, when all tiles are done.
        self._routes: list[_Route] = []
        self._only: Tile | None = None
        self._nested = 0  # For the temporaries of a tile that is a job of its own.
        self.budget = 0
        """The memory of all tiles in flight together."""
        self.read_bytes = 0.0
        """About how much it reads of the sources that it does not use in place, in whole chunks."""

        values = lowered(graph, [self._input(number, info) for number, info in enumerate(graph.inputs)])
        outputs = {number: values[graph.outputs[number]] for number in sinks}
        kept = [n for n in sinks if sinks[n].access is Access.WHOLE]
        # An input that goes to a sink as it is needs no second buffer.
        wholes = {temporary.value for temporary in self._whole.values()}
        taken = {outputs[n]: n for n in kept if outputs[n] in wholes}
        held = [each.info for each in self._whole.values()] + [outputs[n].info for n in {*kept} - {*taken.values()}]
        self._held = sum(footprint(info.nbytes) for info in held)
        if (nbytes := max((info.nbytes for info in held), default=0)) > memory.largest:
            message = f"a tensor of {format_size(nbytes)} that must be on the device whole is over the limit of"
            raise ResourceExhausted(f"{message} {format_size(memory.largest)}", "TENSOR_TOO_LARGE")
        if self._held > memory.available:
            raise self._shortage(0)
        if not self._fits_one_tile(outputs, kept):
            self._endings = {n: value.source.holder for value, n in taken.items()}
            levels = _levels(graph, sinks)
            own = [n for n in outputs if n not in self._endings and all(n not in each for each in levels.values())]
            routes = [route for n in own for route in self._routes_to(n, outputs[n], levels[n])]
            self._routes = self._shared(routes)
            self.read_bytes = sum(route.read_bytes for route in self._routes)
        self.need = self._held + self._nested + self.budget
        self.work = sum(route.over.nbytes for route in self._routes) or 1

    def __iter__(self) -> Iterator[Tile]:
        if self._whole:
            leaves = [Leaf(n, each.value.source.box).of(each.info.dtype) for n, each in self._whole.items()]
            yield _tile(leaves, [(each, each.value.source.box) for each in self._whole.values()])._replace(direct=True)
        if self._only:
            yield self._only
        for route in self._routes:
            yield from self._tiles(route, self._nested, 1)
        if ends := self._endings:
            yield _tile([each.value for each in ends.values()], [(n, ends[n].value.source.box) for n in ends])

    @property
    def is_one_tile(self) -> bool:
        """Apart from one that reads the inputs which must be whole."""
        return self._only is not None

    @property
    def _spare(self) -> int:
        """What its tiles may take at most. A quarter is left to other jobs."""
        return (self._memory.available - self._held - self._nested) * 3 // 4

    @property
    def _idle(self) -> int:
        """As much of that as it can have without waiting, or else enough for ordinary tiles."""
        return max(self._spare - self._memory.busy * 3 // 4, IN_FLIGHT * self._ordinary)

    @property
    def _ordinary(self) -> int:
        return min(self._memory.tile, self._spare // IN_FLIGHT)

    def _input(self, number: int, info: TensorInfo) -> Expression:
        grain = self._sources.get(number, Grain())
        if number in self._whole:
            value = self._whole[number].value
        else:
            shape = self._reading.infos.get(number, info).shape
            value = Leaf(number, whole_box(shape), grain.access is Access.IN_PLACE).of(info.dtype)
        return apply(ops.Permute([grain.order.index(a) for a in range(info.ndim)]), [value]) if grain.order else value

    def _fits_one_tile(self, outputs: dict[int, Expression], kept: Sequence[int]) -> bool:
        cropper, most = Cropper(), min(self._memory.tile, self._memory.available - self._held)
        try:
            values = self._reading.merged([cropper.crop(each, whole_box(each.info.shape)) for each in outputs.values()])
        except TooScattered:
            return False
        if (need := self._need(values, most, [number in kept for number in outputs])) > most:
            return False
        self.budget, self.read_bytes = int(need), self._reading.cost(values, overheads=False)
        targets = [(number, whole_box(value.info.shape)) for number, value in outputs.items()]
        self._only = _tile(values, targets)._replace(need=self.budget, work=1)
        return True

    def _routes_to(self, number: int, value: Expression, levels: dict[int, ops.Downsample]) -> list[_Route]:
        target: Destination = number
        if self._sinks[number].access is Access.WHOLE:
            target = self._endings[number] = Temporary(value.info)
        with contextlib.suppress(TooScattered):  # Only what the output needs of each value is worth making first.
            value = Cropper(splits=0).crop(value, whole_box(value.info.shape))
        passes, value = self._made_first(value, (self._spare - self.budget) // 2)
        self._held += _temporary_bytes(passes)
        steps = flatten([value, *(each.operand for each in passes)]).steps
        if not self._nested and any(isinstance(step.op, _REDUCING) for step in steps):
            self._nested = min(self._memory.tile, (self._spare - self.budget) // 3)
        routes = [self._booked(self._route(each)) for each in passes]
        route = self._route(with_levels(copying(value, target), levels), may_nest=True)
        leaves = to_be_read(flatten([value]).leaves)
        # An input that the tiles would read again and again is read once instead, if there is room for it.
        nbytes = sum(footprint(leaf.info.nbytes) for leaf in leaves)
        is_reread = is_worthwhile(self._reading.cost(leaves, overheads=False), route.read_bytes)
        if is_reread and nbytes <= min(self._idle - max(self.budget, self._idle // 3), self._memory.largest):
            copies = {leaf: computed_once(leaf) for leaf in leaves}
            self._held += nbytes
            routes += [self._booked(self._route(each)) for each, _ in copies.values()]
            (value,) = replaced([value], {leaf: copies[leaf][1] for leaf in leaves})
            route = self._route(with_levels(copying(value, target), levels))
        return [*routes, self._booked(route)]

    def _shared(self, routes: list[_Route]) -> list[_Route]:
        """Some passes together take the place of their routes, if that reads less, or reads a stream in its order."""
        groups: dict[int, dict[int, _Route]] = defaultdict(dict)
        for route in routes:
            if self._sink(route.over).access is not Access.IN_ORDER and (source := only_source(route.over)) is not None:
                groups[source][id(route.over)] = route
        for source, group in groups.items():
            in_order = self._sources[source].access is Access.IN_ORDER
            read_bytes = sum(route.read_bytes for route in group.values())
            if not in_order and (len(group) < 2 or read_bytes <= self._memory.tile):
                continue
            if found := self._reading.together([route.over for route in group.values()]):
                with contextlib.suppress(ResourceExhausted):
                    joint, done = self._route(found[0]), {id(each) for each in found[1]}
                    apart, cost = sum(group[each].choice.cost for each in done), joint.choice.cost
                    is_better = not is_worthwhile(apart, cost) if in_order else is_worthwhile(cost, apart)
                    if is_better and not joint.nested:
                        routes = [self._booked(joint), *(route for route in routes if id(route.over) not in done)]
        return routes

    def _booked(self, route: _Route) -> _Route:
        self._nested = max(self._nested, route.nested)
        least = self._ordinary if route.over.resamples else min(self._ordinary, 64 * KIB)
        need = self._ordinary if route.nested else max(int(route.choice.need * 9 / 8), least)
        self.budget = max(self.budget, min(IN_FLIGHT * need, self._spare if need * 3 > self._idle * 2 else self._idle))
        return route

    def _made_first(self, value: Expression, room: int) -> tuple[list[Pass], Expression]:
        """The passes for the parts of a value that are made before its tiles, and the value over their temporaries."""
        passes: list[Pass] = []
        stand_ins: dict[Expression, Expression] = {}
        for step in flatten([value]).steps:
            if step.info.nbytes > room or not isinstance(step.op, _MADE_FIRST):
                continue
            if step.info.nbytes > self._memory.tile and not to_be_read(flatten([step]).leaves):
                continue
            found = computed_early(replaced([step], stand_ins)[0], float64=self._memory.float64)
            if found and (nbytes := _temporary_bytes([found[0]])) <= min(room, self._memory.largest):
                passes.append(found[0])
                stand_ins[step], room = found[1], room - nbytes
        return passes, replaced([value], stand_ins)[0]

    def _sink(self, over: Pass) -> Grain:
        return self._sinks[over.target] if isinstance(over.target, int) else Grain()

    def _route(self, over: Pass, most: int | None = None, *, may_nest: bool = False) -> _Route:
        sink, most = self._sink(over), self._spare if most is None else most
        # The shape of an accumulation's tiles must not depend on what else runs, and so they are small.
        now, start_cost = (most, 0) if over.accumulates else (min(most, self._idle), _TILE_COST)
        small = min(self._ordinary, self._memory.tile // (1 + over.accumulates), most // IN_FLIGHT)
        cuts, found = [Cut(unit) for unit in sink.chunk or (1,) * len(over.space)], self._reading.cuts(over)
        # A sink's chunks are kept whole too, if they are made of the source's.
        found = {axis: cut for axis, cut in found.items() if cut.phase or cuts[axis].unit % cut.unit}
        cuts = list(over.cuts) or [found.get(axis, cut) for axis, cut in enumerate(cuts)]
        if 0 in over.space:
            return _Route(over, Choice(whole_box(over.space), 0, 0), cuts, 0)

        portions = lru_cache(32)(partial(self._portions, over))

        def cost(box: Box, by_size: bool) -> tuple[float, float]:
            if not (parts := portions(box)):
                return math.inf, 1
            flat = flatten(values := [part.value for part in parts])
            written = sum(self._sinks[n].cost(self._results[n], at) for _, n, at in parts if isinstance(n, int))
            total = start_cost * -(-len(flat.numbers) // _VALUES_PER_TILE) + self._reading.cost(values) + written
            return total, sum(value.info.nbytes for value in to_be_read(flat.leaves) + values) ** 2 if by_size else 1

        def best() -> Choice | None:
            plain = cheapest(choices, now * 4 // 9) or cheapest(choices, now) or cheapest(choices, most)
            nesting = cheapest(nested, room)
            return nesting if nesting and (not plain or is_worthwhile(nesting.cost, plain.cost)) else plain

        choices, nested, room = list[Choice](), list[Choice](), max(self._nested, (self._idle - self.budget) // 2)
        # The cheapest cuts may leave what a tile reads as large as it was. Then those are tried that shrink it.
        for by_size in (False, True):
            for box, total in descent(over.space, cuts, partial(cost, by_size=by_size), sink):
                if (choice := best()) and total > _HOPELESS * choice.cost:
                    break
                choices.append(Choice(box, total, self._need_of(portions(box), most)[0]))
                part = may_nest and total < math.inf and Cropper(splits=0).crop(over.operand, box)
                if part and (passes := self._made_first(part, room)[0]):
                    nested.append(Choice(box, total, _temporary_bytes(passes) * 9 // 8))
                # A typical tile wastes less of its chunks than the outer ones, so only reading less is a true gain.
                is_falling = is_worthwhile(choices[-1].density, choices[-2:][0].density)
                is_falling = is_falling and is_worthwhile(total, choices[-2:][0].cost)
                if choices[-1].need <= small and not is_falling:
                    break
            if (choice := best()) and choice.cost <= _HOPELESS * choices[0].cost:
                break
        if not choice and not self._nested:
            raise self._shortage(choices[-1].need)
        nested_bytes = self._nested if not choice else int(choice.need) * any(choice is each for each in nested)
        box = (choice := choice or choices[-1]).box
        read_bytes = self._reading.cost([part.value for part in portions(box) or ()], overheads=False)
        return _Route(over, choice, cuts, read_bytes * math.prod(over.space) / box_size(box), nested_bytes)

    def _tiles(self, route: _Route, room: int, weight: float) -> Iterator[Tile]:
        over = route.over
        weight *= over.nbytes / max(math.prod(over.space), 1)
        shape = box_shape(route.choice.box)
        for cell in [route.choice.box] if 0 in shape else boxes(over.space, shape, route.cuts):
            left = [cell]
            while left:
                box = left.pop()
                need, tile = self._need_of(None if route.nested else self._portions(over, box), self.budget)
                if tile and need <= self.budget:
                    yield tile._replace(need=int(need), work=weight * box_size(box))
                elif route.nested or box_size(box) == 1:
                    for part in (parts := over.tile(box)):
                        yield from self._as_job(part, room, weight * box_size(box) / len(parts))
                else:
                    axis = next(axis for axis, span in enumerate(box) if len(span) > 1)
                    if over.resamples and self._sink(over).access is not Access.IN_ORDER:
                        axis = box_shape(box).index(max(box_shape(box)))
                    halves = box[axis][len(box[axis]) // 2 :], box[axis][: len(box[axis]) // 2]
                    left += [(*box[:axis], half, *box[axis + 1 :]) for half in halves]

    def _as_job(self, part: Portion, room: int, work: float) -> Iterator[Tile]:
        passes, value = self._made_first(part.value, room)
        if not passes and value.info.size == 1 and (need := self._need([value], self.budget)) > self.budget:
            raise self._shortage(need)
        spent = [each.target for each in passes if isinstance(each.target, Temporary)]
        room -= _temporary_bytes(passes)
        passes.append(copying(value, part.target, part.place))
        for each in passes:
            route = self._route(each, most=self.budget)
            yield from self._tiles(route, room, work / max(sum(each.nbytes for each in passes), 1))
        yield _tile([], [])._replace(direct=True, spent=spent)

    def _portions(self, over: Pass, box: Box) -> list[Portion] | None:
        """It is None if they would be too scattered."""
        try:
            return self._reading.portions(over, box)
        except TooScattered:
            return None

    def _need_of(self, portions: list[Portion] | None, most: int) -> tuple[float, Tile | None]:
        if portions is None:
            return math.inf, None
        tile = _tile(values := [each.value for each in portions], [each[1:] for each in portions])
        if len(portions) < 2 and all(map(_is_direct, portions)):
            return 0, tile._replace(direct=True)
        return self._need(values, most, [False] * len(values)), tile

    def _need(self, values: Sequence[Expression], most: float, held: Sequence[bool] = (False,)) -> float:
        """It is exact only if it is at most `most`."""
        flat = flatten(values)
        made = [value for value, is_held in zip(values, held, strict=True) if value.op and not is_held]
        sizes = [footprint(value.info.nbytes) for value in to_be_read(flat.leaves) + made]
        if max(sizes, default=0) > self._memory.largest:
            return math.inf
        if sum(sizes) > most:
            return sum(sizes)
        form = _tile(values, []).form
        if exceeds_one_run(form.nodes, [value.info for value in flat.numbers]):
            return math.inf
        return sum(sizes) + self._workspace(form)

    def _shortage(self, more: float) -> ResourceExhausted:
        nbytes = self._held + self._nested + more * 4 / 3  # With the share of other jobs.
        need = f"{format_size(nbytes)} of memory" if self._memory.available < nbytes < math.inf else "more memory"
        message = f"the job needs {need}, and resident tensors and quotas leave {format_size(self._memory.available)}"
        return ResourceExhausted(message, "OUT_OF_MEMORY")


def _levels(graph: Graph, sinks: Grains) -> dict[int, dict[int, ops.Downsample]]:
    """For each output, the others that are downsamplings of it, as in a pyramid. One pass makes them all."""
    found, free = defaultdict[int, dict[int, ops.Downsample]](dict), [n for n in sinks if sinks[n].access is Access.ANY]
    nodes = {n: graph.nodes[at] for n in free if (at := graph.outputs[n] - len(graph.inputs)) >= 0}
    smaller = {n: (op, operands[0]) for n, (op, operands, _) in nodes.items() if isinstance(op, ops.Downsample)}
    finest = {graph.outputs[n]: n for n in free if n not in smaller or smaller[n][1] not in graph.outputs}
    for number, (op, operand) in smaller.items():
        if operand in finest and graph.values[operand].size and not graph.values[operand].quantization:
            found[finest[operand]][number] = op
    return found


def _tile(values: Sequence[Expression], targets: Sequence[tuple[Destination, Box]]) -> Tile:
    leaves, steps, numbers = flatten(values)
    nodes = [Node(step.op, tuple([numbers[operand] for operand in step.operands])) for step in steps if step.op]
    form = Form(tuple([leaf.info for leaf in leaves]), nodes, tuple([numbers[value] for value in values]))
    return Tile(form, [leaf.source for leaf in leaves], targets)


def _is_direct(part: Portion) -> bool:
    value, target, place = part
    is_read = bool(to_be_read([value])) and value.info.nbytes <= _MOST_TILE_BYTES
    return is_read and isinstance(target, Temporary) and run_count(place, target.info.shape) == 1


def _temporary_bytes(passes: Sequence[Pass]) -> int:
    return sum(footprint(each.target.info.nbytes) for each in passes if isinstance(each.target, Temporary))
