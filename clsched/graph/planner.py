"""Turns a graph into a plan, in time that grows linearly with the graph.

A value is a list of pieces, each a formula of views of some buffers, and the next operator applies to those views. It
is written to memory only where strides cannot express what follows, or where fusing it would take too long. Pieces that
differ only in where they start become one copy with a table of origins.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from clsched.errors import ResourceExhausted
from clsched.formula import Formula, Step
from clsched.graph.combining import Operand, combine
from clsched.graph.expression import Expression, flatten
from clsched.graph.form import Form
from clsched.graph.fusion import Piece, pick, place, pull, reduce, resize
from clsched.graph.graph import Graph, Node
from clsched.graph.plan import Gather, Move, Plan, Resampling, Role, Slot
from clsched.graph.quantiles import selected
from clsched.graph.resampling import Sampled, with_samples
from clsched.graph.workspace import lay_out
from clsched.ops import Part, Restride, Selector
from clsched.ops.base import formula_shape
from clsched.reduction import Counting
from clsched.sampling import LONGEST_AXIS, Sampling
from clsched.tensor import Array, TensorInfo
from clsched.view import Copy, View, coalesce, offsets

# Fusing costs time for each piece and each use. A value stays a recipe while that product is small; a large recipe
# with one use (a stack of crops) is carried through a few operators more. Anything else is written out.
_FUSION_BUDGET = 16
_MAX_AGE = 4

_CONSTANT_BYTES = 16  # a constant fills the widest word that a kernel loads


@dataclass
class _Value:
    info: TensorInfo
    pieces: list[Piece]
    age: int = 0
    """How many operators the oldest piece has been carried through."""


def plan(graph: Graph, outputs: Sequence[int] | None = None, form: Form | None = None) -> Plan:
    """`outputs` are the values to write, if they are not the graph's own.

    With the graph's form, the plan serves any parameters. Each of the form's views then reads a source of its own,
    after the graph's inputs, which is its input moved by the change of its offset.
    """
    planner = _Planner(graph, graph.outputs if outputs is None else outputs, form)
    planned = planner.plan()
    planned = with_samples(planned, planner.sampled, planner.temporaries) if planner.sampled else planned
    moves, workspace_bytes = lay_out(planned, [info.nbytes for info in planner.temporaries])
    varying = tuple(planner.gathers), tuple(planner.parameters), tuple(planner.resamplings)
    return Plan(moves, workspace_bytes, bytes(planner.constants), *varying)


def passed_through(graph: Graph) -> dict[int, int]:
    """The outputs that need no kernel, since they are a contiguous part of an input, each with that input."""
    passed, inputs = {}, len(graph.inputs)
    for number, value in enumerate(graph.outputs):
        if value < inputs:
            passed[number] = value
        elif isinstance((node := graph.nodes[value - inputs]).op, Restride) and node.operands[0] < inputs:
            view = node.op.selection.view
            if view.size and coalesce(view)[0].strides in ((), (1,)):
                passed[number] = node.operands[0]
    return passed


class _Planner:
    def __init__(self, graph: Graph, outputs: Sequence[int], form: Form | None) -> None:
        nodes, self.outputs = _live_and_shared(graph, outputs)
        self.infos = list(graph.values)
        self.nodes = dict(_spelled_out(nodes, self.infos))
        self.aliases = {value: n for n, value in enumerate(form.views if form else (), len(graph.inputs))}
        self.varying = {value for value, node in nodes.items() if form and node.op in form.arguments}
        self.gathers: list[Gather] = []
        self.parameters: list[tuple[int, tuple[int, ...]]] = []
        self.resamplings: list[Resampling] = []
        self.sampled: list[Sampled] = []
        self.form, self.picks = form, 1
        self.slots: list[Slot] = [
            Slot(Role.CONSTANTS)
        ]  # by Read.buffer; a temporary's number is its own until `lay_out`
        self.temporaries: list[TensorInfo] = []
        self.constants = bytearray()
        self.fills: dict[bytes, int] = {}  # bits -> where they lie among the constants
        self.moves: list[Move] = []
        self.values = {n: _Value(info, self._whole(Slot(Role.SOURCE, n), info)) for n, info in enumerate(graph.inputs)}
        self.unwritten: dict[int, list[int]] = defaultdict(list)  # value -> the outputs that still await it
        for number, value in enumerate(self.outputs):
            self.unwritten[value].append(number)

    def plan(self) -> list[Move]:
        uses = Counter(operand for node in self.nodes.values() for operand in node.operands)
        for number, node in self.nodes.items():
            value = self._fuse(number, node)
            tables = [read.table for piece in value.pieces for read in piece.reads if read.table is not None]
            weight = len(value.pieces) + sum(len(table) // 1024 for table in tables)
            readers = uses[number] + len(self.unwritten[number])
            costly = weight > 1 and weight * readers > _FUSION_BUDGET and (readers > 1 or value.age > _MAX_AGE)
            # An output has to be written anyway, and what follows it then need not compute it again.
            if costly or (readers > 1 and _reduces(value.pieces)) or (uses[number] and self.unwritten[number]):
                self._write(number)
        for number in self.outputs:
            while self.unwritten[number]:
                self._write(number)
        return self.moves

    def _fuse(self, number: int, node: Node) -> _Value:
        info = self.infos[number]
        value = self.values[number] = _Value(info, [])
        for part in node.op.parts([self.infos[n] for n in node.operands], info) if info.size else ():
            if 0 in part.src.shape:
                continue
            if isinstance(part.source, bytes):
                fill = _Value(TensorInfo((), info.dtype), [Piece.of(0, View((), (), self._fill(part.source)))])
                pieces, operands = self._through(part, fill, number), list[int]()
            elif part.sampling:
                pieces, operands = [self._samples(part, part.sampling, number, node.operands)], []
            elif isinstance(part.source, Formula):
                pieces = self._computed(part, part.source, number, operands := list(node.operands))
            else:
                operand, operands = self.values[origin := node.operands[part.source]], [origin]
                if number in self.aliases:
                    operand = _Value(operand.info, self._whole(Slot(Role.SOURCE, self.aliases[number]), operand.info))
                if (pieces := self._through(part, operand, number)) is None:
                    self._write(origin)
                    pieces = self._through(part, operand, number)
            assert pieces is not None, "every part fuses with values that are written out"
            ages = [self.values[n].age + 1 for n in operands if len(self.values[n].pieces) > 1]
            value.age = max([value.age, *ages])
            if isinstance(part.aggregate, Counting):  # It adds to the zeros of the parts before it.
                rows = place(pieces, View((info.size // part.aggregate.bins,), (part.aggregate.bins,)))
                self._move(rows or [], self._write(number), info)
            else:
                value.pieces += pieces
        return value

    def _write(self, number: int) -> Slot:
        """Writes a value to an output that awaits it, or else to a temporary. From then on it is read from there."""
        value = self.values[number]
        if self.unwritten[number]:
            target = Slot(Role.DESTINATION, self.unwritten[number].pop())
        else:
            target = Slot(Role.WORKSPACE, len(self.temporaries))
            self.temporaries.append(value.info)
        self._move(value.pieces, target, value.info)
        value.pieces, value.age = self._whole(target, value.info), 0
        return target

    def _move(self, pieces: list[Piece], target: Slot, info: TensorInfo) -> None:
        for buffers, copy in _batch(pieces, info.dtype.itemsize):
            self.moves.append(Move(tuple([self.slots[buffer] for buffer in buffers]), target, copy))

    def _whole(self, slot: Slot, info: TensorInfo) -> list[Piece]:
        self.slots.append(slot)
        return [Piece.of(len(self.slots) - 1, View((info.size,), (1,)))] if info.size else []

    def _constant(self, data: bytes) -> int:
        """Gives where it lies, in bytes."""
        start = len(self.constants)
        self.constants += data + bytes(-len(data) % _CONSTANT_BYTES)
        return start

    def _fill(self, bits: bytes) -> int:
        """Gives where it lies, in elements."""
        if bits not in self.fills:
            self.fills[bits] = self._constant(bits * (_CONSTANT_BYTES // len(bits)))
        return self.fills[bits] // len(bits)

    def _through(self, part: Part, operand: _Value, number: int) -> list[Piece] | None:
        """The pieces of a value that a part gives, or None if its operand must be written out first."""
        pieces, itemsize = operand.pieces, self.infos[number].dtype.itemsize
        if not part.picks:
            if part.aggregate:
                read = reduce(pieces, part.src, part.reduced, part.aggregate)
            elif itemsize != operand.info.dtype.itemsize:
                read = resize(pieces, operand.info.dtype.itemsize, itemsize)
            else:  # A reduction is never computed twice for the same element.
                read = None if _reduces(pieces) and part.src.may_repeat() else pull(pieces, operand.info.size, part.src)
            if read is None or any(map(_outgrows_tables, read)):
                return None
            return read if part.dst is None else place(read, part.dst)
        if _reduces(pieces) or not (picked := pick(pieces, part.src.shape, *part.picks)):
            return None
        (piece, strides), origins, reads = picked, part.picks.origins, []
        sizes = [dtype.itemsize for dtype in piece.formula.operands] if piece.formula else [itemsize]
        for each, steps, size in zip(piece.reads, strides, sizes, strict=True):
            if each.lookup and number in self.varying:
                self.gathers.append(Gather(number, origins, steps * size))
                each, self.picks = each._replace(first_pick=self.picks), self.picks + len(origins)
            reads.append(each)
        return [piece._replace(reads=tuple(reads))]

    def _computed(self, part: Part, formula: Formula, number: int, operands: list[int]) -> list[Piece] | None:
        """Operands are written out, the most involved first, until the rest fuse into one kernel."""
        shape = formula_shape(formula, [self.infos[n] for n in operands])
        formula, arrays = self._placed(formula, number)
        info = TensorInfo(shape, formula.dtype)
        for operand in [None, *sorted(set(operands), key=lambda n: _involvement(self.values[n]), reverse=True)]:
            if operand is not None:
                self._write(operand)
            given = [_broadcast(value, shape) for value in (*(self.values[n] for n in operands), *arrays)]
            pieces = combine(formula, given, info.size) if all(each.pieces for each in given) else None
            if pieces and (fused := self._through(part, _Value(info, pieces), number)):
                return fused
        return None

    def _samples(self, part: Part, sampling: Sampling, number: int, operands: Sequence[int]) -> Piece:
        if (
            max(sampling.shape, default=0) > LONGEST_AXIS
            or max(max(self.infos[n].shape) for n in operands) > LONGEST_AXIS
        ):
            raise ResourceExhausted(f"one pass resamples axes of up to {LONGEST_AXIS}; a server takes more in tiles")
        volumes = map(self.form.volumes.get, self.form.node(number).operands) if self.form else [None] * len(operands)
        found = zip(volumes, operands, strict=True)
        slots, views = zip(
            *[(Slot(Role.SOURCE, v.holder), v.view) if v else self._strided(n) for v, n in found], strict=True
        )
        dtype = self.infos[operands[0]].dtype
        resampling = Resampling(number, len(self.constants), views, dtype.itemsize)
        self._constant(resampling.records(sampling, views))
        self.resamplings += [resampling] * bool(self.form)
        self.sampled.append(Sampled(sampling, resampling.start, dtype, slots, views))
        (piece,) = self._whole(Slot(Role.SAMPLES, len(self.sampled) - 1), self.infos[number])
        assert isinstance(part.source, Formula)
        return piece._replace(formula=part.source if len(part.source.steps) > 1 else None)

    def _strided(self, number: int) -> tuple[Slot, View]:
        """The value as a view of one buffer, for which it may have to be written out."""
        shape, pieces = self.infos[number].shape, self.values[number].pieces
        if not pieces:
            return Slot(Role.CONSTANTS), View.contiguous(shape)
        is_plain = len(pieces) == 1 and not (pieces[0].formula or pieces[0].gathers)
        if is_plain and (view := pieces[0].reads[0].view.reshape(shape)):
            return self.slots[pieces[0].reads[0].buffer], view
        return self._write(number), View.contiguous(shape)

    def _placed(self, formula: Formula, number: int) -> tuple[Formula, list[_Value]]:
        """Puts a formula's constants among the plan's. Numbers become scalars, and arrays further operands."""
        starts, steps, arrays = [self._constant(each.data) for each in formula.constants], list[Step](), list[_Value]()
        if starts and number in self.varying:
            self.parameters.append((number, tuple(starts)))
        for step in formula.steps:
            if step.function == "constant":
                (dtype, shape, _), start = formula.constants[step.arguments[0]], starts[step.arguments[0]]
                step = Step("scalar", dtype, (start,))
                if shape:
                    step = Step("operand", dtype, (len(formula.operands) + len(arrays),))
                    whole = View((math.prod(shape),), (1,), start // dtype.itemsize)
                    arrays.append(_Value(TensorInfo(shape, dtype), [Piece.of(0, whole)]))
            steps.append(step)
        return Formula(tuple(steps), formula.results), arrays


def _broadcast(value: _Value, shape: Sequence[int]) -> Operand:
    """It has no pieces if the value must be written out first."""
    view = View.contiguous(value.info.shape).broadcast(tuple(shape))
    return Operand([] if _reduces(value.pieces) else pull(value.pieces, value.info.size, view) or [], value.info.dtype)


def _involvement(value: _Value) -> tuple[bool, int, bool, int, int]:
    """Values that fuse least readily come last in this order."""
    first = value.pieces[0]
    steps = len(first.formula.steps) if first.formula else 0
    return _reduces(value.pieces), len(value.pieces), first.gathers, steps, len(first.dst.shape)


def _reduces(pieces: list[Piece]) -> bool:
    return any(piece.aggregate for piece in pieces)


def _outgrows_tables(piece: Piece) -> bool:
    """Whether overlapping or crossing gathers would need more origins than the request had indices."""
    most = max(0 if read.table is None else len(read.table) for read in piece.reads)
    return bool(most) and math.prod(compress(piece.dst.shape, _looked_up(piece))) > most


def _looked_up(piece: Piece) -> list[bool]:
    """For each axis, whether a table says where its positions lie."""
    lookups = [read.lookup for read in piece.reads if read.lookup]
    return [any(lookup.strides[axis] for lookup in lookups) for axis in range(len(piece.dst.shape))]


def _spelled_out(nodes: dict[int, Node], infos: list[TensorInfo]) -> Iterator[tuple[int, Node]]:
    """Each selection by rank becomes its steps. The last has its value, and the others are added to `infos`."""
    for number, node in nodes.items():
        if not isinstance(node.op, Selector) or not (infos[node.operands[0]].size and infos[number].size):
            yield number, node
            continue
        numbers = {(source := Expression(infos[node.operands[0]])): node.operands[0]}
        for step in flatten([last := selected(node.op, source)]).steps:
            assert step.op
            numbers[step] = number if step is last else len(infos)
            infos += [] if step is last else [step.info]
            yield numbers[step], Node(step.op, tuple([numbers[operand] for operand in step.operands]))


def _live_and_shared(graph: Graph, wanted: Sequence[int]) -> tuple[dict[int, Node], list[int]]:
    """The nodes that the outputs need, by value, with equal nodes made one; and the outputs in those terms."""
    canonical = list(range(len(graph.inputs)))
    first: dict[Node, int] = {}
    for number, node in enumerate(graph.nodes, len(graph.inputs)):
        canonical.append(first.setdefault(Node(node.op, tuple(canonical[n] for n in node.operands)), number))
    outputs = [canonical[output] for output in wanted]
    live = set(outputs)
    for node, number in reversed(first.items()):
        if number in live:
            live.update(node.operands)
    return {number: node for node, number in first.items() if number in live}, outputs


def _batch(pieces: list[Piece], itemsize: int) -> Iterator[tuple[Sequence[int], Copy]]:
    """One copy, with its buffers, for all the pieces that differ only in where they start. Aggregates have one each."""
    groups: dict[tuple[tuple[int, ...], Formula | None, tuple[View, ...]], list[Array]] = defaultdict(list)
    for piece in pieces:
        buffers, sources = zip(*[read[:2] for read in piece.reads], strict=True)
        if not piece.gathers and (len(pieces) == 1 or piece.aggregate):
            yield buffers, Copy(sources, piece.dst, itemsize, None, piece.formula, piece.aggregate)
            continue
        views, is_listed = [*sources, piece.dst], _looked_up(piece)
        listed, regular = ([a for a, each in enumerate(is_listed) if each == kind] for kind in (True, False))
        starts = np.zeros((math.prod(compress(piece.dst.shape, is_listed)), 2 * len(views) - 1), np.int64)
        for column, view in enumerate(views):
            starts[:, column] = _positions(view.permute(listed)) if listed else view.offset
        for column, read in enumerate(piece.reads):
            if read.lookup and read.table is not None:
                starts[:, column] += read.table[picks := _positions(read.lookup.permute(listed))]
                starts[:, len(views) + column] = read.first_pick + picks if read.first_pick else 0
        shapes = coalesce(*(view.permute(regular)._replace(offset=0) for view in views))
        groups[buffers, piece.formula, shapes].append(starts)
    for (buffers, formula, shapes), starts_of_pieces in groups.items():
        origins = np.concatenate(starts_of_pieces) if len(starts_of_pieces) > 1 else starts_of_pieces[0]
        *firsts, dst = (view._replace(offset=at) for view, at in zip(shapes, origins[0].tolist(), strict=False))
        origins[:, : len(shapes)] -= origins[0, : len(shapes)].copy()
        yield (
            buffers,
            Copy(tuple(firsts), dst, itemsize, origins if len(origins) > 1 or origins.any() else None, formula),
        )


def _positions(view: View) -> Array:
    return offsets(zip(view.shape[::-1], view.strides[::-1], strict=True)) + view.offset
