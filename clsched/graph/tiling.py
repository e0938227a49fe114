"""Cuts a job into tiles that fit in a given memory. They are made one by one, so a larger job takes no longer to start.

A job is some passes. First come those that fill temporaries: an input that can only be read whole or would be read
again and again, and each reduction whose result fits. Then each output has its own. A tile that still does not fit is
halved, or else is treated as a job of its own, whose temporaries last only as long as it does.

Tiles must compute in the order in which they come. They may read sources and write sinks in any order.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from clsched import ops
from clsched.boxes import box_size, first_multiple, run_count
from clsched.errors import ResourceExhausted
from clsched.graph.cropping import Cropper, Leaf, TooScattered
from clsched.graph.expression import Expression, apply, flatten
from clsched.graph.form import Form
from clsched.graph.grain import Access, Choice, Cut, Grain, boxes, cheapest, descent, is_worthwhile
from clsched.graph.graph import Graph, Node
from clsched.graph.lowering import lowered
from clsched.graph.passes import Destination, Pass, Temporary, computed_early, computed_once, copying, replaced
from clsched.limits import KIB, MIB, footprint, format_size
from clsched.ops.lowered import Reduce
from clsched.tensor import Shape, TensorInfo
from clsched.view import Box, whole_box

IN_FLIGHT = 3

_MOST_REDUCED_BYTES = 1 << 36  # A plan lists all of its windows, so one tile reduces no more, even of a broadcast.
_TILE_SHARE, _MOST_TILE_BYTES = 32, 256 * MIB  # Of an ordinary tile. The share is of the device's memory.
_TILE_COST = 256 * KIB  # Starting a tile takes about as long as reading this much.
_REDUCING = Reduce, ops.Reducer, ops.Downsample, ops.Histogram


class Memory(NamedTuple):
    """What a job may have of its device."""

    available: int
    tile: int
    """The most for one tile, unless larger ones save reading."""
    largest: int
    """Of one buffer."""
    float64: bool = True

    @staticmethod
    def of(capacity: int, available: int, largest: int, float64: bool = True) -> "Memory":
        return Memory(available, min(capacity // _TILE_SHARE, _MOST_TILE_BYTES), largest, float64)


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
    nests: bool = False
    """Whether each tile is a job of its own."""


def reduces_too_much(nodes: Iterable[Node], values: Sequence[TensorInfo]) -> bool:
    return any(isinstance(op, _REDUCING) and values[of[0]].nbytes > _MOST_REDUCED_BYTES for op, of, _ in nodes)


class Tiling:
    def __init__(
        self,
        graph: Graph,
        sources: Mapping[int, Grain],
        sinks: Mapping[int, Grain],
        memory: Memory,
        workspace: Callable[[Form], float],
    ) -> None:
        """Blocks. Only those inputs and outputs take part that have a grain. `workspace` tells what a plan needs."""
        self._sources, self._sinks, self._memory, self._workspace = sources, sinks, memory, workspace
        self._infos = {n: _stored(graph.inputs[n], grain.order) for n, grain in sources.items()}
        self._results, self._workspaces = graph.results, dict[Form, float]()
        self._whole = {n: Temporary(self._infos[n]) for n in sources if sources[n].access is Access.WHOLE}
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
            for number, value in outputs.items():
                if number in taken.values():
                    self._endings[number] = value.source.holder
                else:
                    self._add_output(number, value)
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
    def _ordinary(self) -> int:
        return min(self._memory.tile, self._spare // IN_FLIGHT)

    def _input(self, number: int, info: TensorInfo) -> Expression:
        grain = self._sources.get(number, Grain())
        if number in self._whole:
            value = self._whole[number].value
        else:
            shape = _stored(info, grain.order).shape
            value = Leaf(number, whole_box(shape), grain.access is Access.IN_PLACE).of(info.dtype)
        return apply(ops.Permute([grain.order.index(a) for a in range(info.ndim)]), [value]) if grain.order else value

    def _fits_one_tile(self, outputs: dict[int, Expression], kept: Sequence[int]) -> bool:
        cropper, most = Cropper(), min(self._memory.tile, self._memory.available - self._held)
        try:
            values = [cropper.crop(value, whole_box(value.info.shape)) for value in outputs.values()]
        except TooScattered:
            return False
        if (need := self._need(values, most, [number in kept for number in outputs])) > most:
            return False
        self.budget, self.read_bytes = int(need), self._read_cost(values, overheads=False)
        targets = [(number, whole_box(value.info.shape)) for number, value in outputs.items()]
        self._only = _tile(values, targets)._replace(need=self.budget, work=1)
        return True

    def _add_output(self, number: int, value: Expression) -> None:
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
        for each in passes:
            self._add(self._route(each))
        route, leaves = self._route(copying(value, target), may_nest=True), _unplaced(flatten([value]).leaves)
        # An input that the tiles would read again and again is read once instead, if there is room for it.
        nbytes = sum(footprint(leaf.info.nbytes) for leaf in leaves)
        is_reread = is_worthwhile(self._read_cost(leaves, overheads=False), route.read_bytes)
        if is_reread and nbytes <= min((self._spare - self.budget) // 2, self._memory.largest):
            copies = {leaf: computed_once(leaf) for leaf in leaves}
            self._held += nbytes
            for each, _ in copies.values():
                self._add(self._route(each))
            route = self._route(copying(replaced(value, {leaf: copies[leaf][1] for leaf in leaves}), target))
        self._add(route)

    def _add(self, route: _Route) -> None:
        self._routes.append(route)
        self.read_bytes += route.read_bytes
        need = self._ordinary if route.nests else max(int(route.choice.need * 9 / 8), min(self._ordinary, 64 * KIB))
        self.budget = max(self.budget, min(IN_FLIGHT * need, self._spare))

    def _made_first(self, value: Expression, room: int) -> tuple[list[Pass], Expression]:
        """The passes for the parts of a value that are made before its tiles, and the value over their temporaries."""
        passes: list[Pass] = []
        stand_ins: dict[Expression, Expression] = {}
        for step in flatten([value]).steps:
            if step.info.nbytes > room or not isinstance(step.op, (*_REDUCING, ops.Take, ops.Patches)):
                continue
            if step.info.nbytes > self._memory.tile and not _unplaced(flatten([step]).leaves):
                continue
            found = computed_early(replaced(step, stand_ins), float64=self._memory.float64)
            if found and (nbytes := _temporary_bytes([found[0]])) <= min(room, self._memory.largest):
                passes.append(found[0])
                stand_ins[step], room = found[1], room - nbytes
        return passes, replaced(value, stand_ins)

    def _route(self, over: Pass, most: int | None = None, *, may_nest: bool = False) -> _Route:
        cuts, most = self._cuts(over), self._spare if most is None else most
        sink = self._sinks[over.target] if isinstance(over.target, int) else Grain()
        if 0 in over.space:
            return _Route(over, Choice(over.space, 0, 0), cuts, 0)

        def cost(box: Box) -> float:
            try:
                part, place = over.tile(box)
            except TooScattered:
                return math.inf
            written = sink.cost(self._results[over.target], place) if isinstance(over.target, int) else 0
            return _TILE_COST + self._read_cost([part]) + written

        choices, nested, typical = list[Choice](), list[Choice](), dict[Shape, Box]()
        for shape, box, total in descent(over.space, cuts, cost, in_order=sink.access is Access.IN_ORDER):
            choices.append(Choice(shape, total, self._need_of(over, box, most)[0]))
            typical[shape] = box
            if may_nest and self._nested and total < math.inf:  # Its accumulators may have 8 bytes for each element.
                nested.append(Choice(shape, total, 16 * box_size(box)))
            if choices[-1].need <= min(self._ordinary, most // IN_FLIGHT):
                break
        choice, nesting = cheapest(choices, most * 4 // 9) or cheapest(choices, most), cheapest(nested, self._nested)
        nests = bool(nesting and (not choice or is_worthwhile(nesting.cost, choice.cost)))
        if not (choice := nesting if nests else choice):
            if not self._nested:
                raise self._shortage(choices[-1].need)
            choice, nests = choices[-1], True
        box = typical[choice.shape]
        read_bytes = self._read_cost([over.tile(box)[0]], overheads=False) * math.prod(over.space) / box_size(box)
        return _Route(over, choice, cuts, read_bytes, nests)

    def _cuts(self, over: Pass) -> list[Cut]:
        """Finds where the chunks of the dearest source begin, by how its box moves when a tile of one element does."""
        sink = self._sinks[over.target].chunk if isinstance(over.target, int) else ()
        cuts = [Cut(unit) for unit in sink or (1,) * len(over.space)]

        def read(axis: int) -> Leaf | None:
            box = tuple(range(a == axis, (a == axis) + 1) for a in range(len(over.space)))
            leaves = [leaf.source for leaf in _unplaced(flatten([over.tile(box)[0]]).leaves)]
            return max(leaves, key=lambda leaf: math.prod(self._sources[leaf.holder].chunk), default=None)

        try:
            if 0 in over.space or not (first := read(-1)) or not (chunk := self._sources[first.holder].chunk):  # type: ignore[index]
                return cuts
            for axis in (axis for axis, size in enumerate(over.space) if size > 1):
                if (second := read(axis)) and second.holder == first.holder:
                    for old, new, size in zip(first.box, second.box, chunk, strict=True):
                        if (step := new.start - old.start) and (unit := size // math.gcd(size, step)) > 1:
                            cuts[axis] = Cut(unit, first_multiple(old.start if step > 0 else old.stop, step, size) or 0)
        except TooScattered:
            pass
        return cuts

    def _tiles(self, route: _Route, room: int, weight: float) -> Iterator[Tile]:
        over = route.over
        weight *= over.nbytes / max(math.prod(over.space), 1)
        for cell in [whole_box(over.space)] if 0 in over.space else boxes(over.space, route.choice.shape, route.cuts):
            parts = [cell]
            while parts:
                need, tile = (math.inf, None) if route.nests else self._need_of(over, parts[-1], self.budget)
                box = parts.pop()
                if tile and need <= self.budget:
                    yield tile._replace(need=int(need), work=weight * box_size(box))
                elif route.nests or box_size(box) == 1:
                    yield from self._as_job(over, box, room, weight * box_size(box))
                else:
                    axis = next(axis for axis, span in enumerate(box) if len(span) > 1)
                    halves = box[axis][len(box[axis]) // 2 :], box[axis][: len(box[axis]) // 2]
                    parts += [(*box[:axis], half, *box[axis + 1 :]) for half in halves]

    def _as_job(self, over: Pass, box: Box, room: int, work: float) -> Iterator[Tile]:
        value, place = over.tile(box)
        passes, value = self._made_first(value, room)
        if not passes and box_size(box) == 1 and (need := self._need([value], self.budget)) > self.budget:
            raise self._shortage(need)
        spent = [each.target for each in passes if isinstance(each.target, Temporary)]
        passes.append(copying(value, over.target, place))
        room -= _temporary_bytes(passes[:-1])
        for each in passes:
            route = self._route(each, most=self.budget)
            yield from self._tiles(route, room, work / max(sum(each.nbytes for each in passes), 1))
        yield _tile([], [])._replace(direct=True, spent=spent)

    def _need_of(self, over: Pass, box: Box, most: int) -> tuple[float, Tile | None]:
        try:
            value, place = over.tile(box)
        except TooScattered:
            return math.inf, None
        tile = _tile([value], [(over.target, place)])
        is_read = _unplaced([value]) and value.info.nbytes <= _MOST_TILE_BYTES
        if is_read and isinstance(over.target, Temporary) and run_count(place, over.target.info.shape) == 1:
            return 0, tile._replace(direct=True)
        return self._need([value], most), tile

    def _need(self, values: Sequence[Expression], most: float, held: Sequence[bool] = (False,)) -> float:
        """It is exact only if it is at most `most`."""
        flat = flatten(values)
        made = [value for value, is_held in zip(values, held, strict=True) if value.op and not is_held]
        sizes = [footprint(value.info.nbytes) for value in _unplaced(flat.leaves) + made]
        if max(sizes, default=0) > self._memory.largest:
            return math.inf
        if sum(sizes) > most:
            return sum(sizes)
        form = _tile(values, []).form
        if reduces_too_much(form.nodes, [value.info for value in flat.numbers]):
            return math.inf
        if form not in self._workspaces:
            self._workspaces = self._workspaces if len(self._workspaces) < 64 else {}
            self._workspaces[form] = self._workspace(form)
        return sum(sizes) + self._workspaces[form]

    def _read_cost(self, values: Sequence[Expression], *, overheads: bool = True) -> float:
        total = 0
        for holder, box, _ in (leaf.source for leaf in _unplaced(flatten(values).leaves)):
            grain = self._sources[holder]
            total += (grain if overheads else grain._replace(run_bytes=0, decodes=False)).cost(self._infos[holder], box)
        return total

    def _shortage(self, more: float) -> ResourceExhausted:
        need = "more memory than there is" if more == math.inf else f"{format_size(self._held + more)} of memory"
        message = f"the job needs {need}, and resident tensors and quotas leave {format_size(self._memory.available)}"
        return ResourceExhausted(message, "OUT_OF_MEMORY")


def _tile(values: Sequence[Expression], targets: Sequence[tuple[Destination, Box]]) -> Tile:
    leaves, steps, numbers = flatten(values)
    nodes = [Node(step.op, tuple([numbers[operand] for operand in step.operands])) for step in steps if step.op]
    form = Form(tuple([leaf.info for leaf in leaves]), nodes, tuple([numbers[value] for value in values]))
    return Tile(form, [leaf.source for leaf in leaves], targets)


def _unplaced(values: Sequence[Expression]) -> list[Expression]:
    """Those that are boxes which have to be read from a source."""
    return [each for each in values if not each.op and not each.source.in_place and each.source.holder is not None]


def _stored(info: TensorInfo, order: Sequence[int]) -> TensorInfo:
    return TensorInfo([info.shape[axis] for axis in order or range(info.ndim)], info.dtype)


def _temporary_bytes(passes: Sequence[Pass]) -> int:
    return sum(footprint(each.target.info.nbytes) for each in passes if isinstance(each.target, Temporary))
