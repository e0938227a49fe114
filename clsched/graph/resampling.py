"""Fusing a resampling with the copies that read it.

The planner treats a resampling's result as a buffer like any other, so views and formulas pass through it unaided. Each
copy from such a buffer then takes the samples itself, if its kernel can. Otherwise they are first written to workspace.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from clsched.formula import Builder
from clsched.graph.plan import Move, Role, Slot
from clsched.reduction import Reduction, Stencil
from clsched.sampling import Sampling
from clsched.tensor import DType, Shape, TensorInfo, unsigned_like
from clsched.view import Copy, Samples, View, Walk

VOLUMES = 16
"""That one launch takes. Its arguments must fit in 1 KiB."""

_LONGEST_BLOCK = 1 << 12  # A few work-items reduce a whole block, so a longer one would hold up a queue.
_METHODS = "min", "max", "sum", "mean", "var", "std"


class Sampled(NamedTuple):
    """What a slot of samples stands for."""

    sampling: Sampling
    records: int
    dtype: DType
    """That of its volumes."""
    slots: Sequence[Slot]
    views: Sequence[View]

    @property
    def grid(self) -> Shape:
        return len(self.sampling.which), *self.sampling.shape


def with_samples(moves: Sequence[Move], sampled: Sequence[Sampled], temporaries: list[TensorInfo]) -> list[Move]:
    """The same moves, with no slot of samples. It adds the temporaries that it needs."""
    resolver = _Resolver(moves, sampled, temporaries)
    return [each for move in moves for each in resolver.resolved(move)]


class _Resolver:
    def __init__(self, moves: Sequence[Move], sampled: Sequence[Sampled], temporaries: list[TensorInfo]) -> None:
        self._sampled, self._temporaries = sampled, temporaries
        self._written: dict[Slot, Slot] = {}
        self._wanted = Counter[Slot]()  # The samples that all moves together would take.
        for slots, _, copy in moves:
            for slot, view in zip(slots, copy.reads, strict=True):
                self._wanted[slot] += _distinct(view).size
        for each in sampled:
            self._wanted.update(dict.fromkeys(each.slots, math.inf))

    def resolved(self, move: Move) -> Iterator[Move]:
        slots, copy, left = list(move.sources), move.copy, []
        for number, (slot, view, size) in enumerate(zip(slots, copy.reads, copy.source_itemsizes, strict=True)):
            if slot.role is Role.SAMPLES:
                own = self._sampled[slot.number]
                is_simple = copy.origins is None and size == own.sampling.dtype.itemsize and _walk(view, own)
                if is_simple and self._wanted[slot] <= math.prod(own.grid) and slot not in self._written:
                    left.append(number)
                else:
                    yield from self._write(slot)
                    slots[number] = self._written[slot]
        fused = left.pop() if left and _may_fuse(copy, left[-1], self._sampled[slots[left[-1]].number]) else None
        for number in left:  # Only what the copy reads of them is written.
            wanted = _distinct(view := copy.reads[number])
            order = sorted(range(len(view.shape)), key=lambda axis: -abs(view.strides[axis]))
            dst = View.contiguous(wanted.permute(order).shape).permute([order.index(a) for a in range(len(order))])
            moves = self._to_workspace(slots[number], wanted, dst)
            yield from moves
            slots[number], copy = moves[-1].target, _reading(copy, number, dst.broadcast(view.shape))
        move = Move(tuple(slots), move.target, copy)
        yield from [move] if fused is None else self._fused(move, fused)

    def _write(self, slot: Slot) -> Iterator[Move]:
        if slot.role is Role.SAMPLES and slot not in self._written:
            whole = View.contiguous(self._sampled[slot.number].grid)
            yield from (moves := self._to_workspace(slot, whole, whole))
            self._written[slot] = moves[-1].target

    def _to_workspace(self, slot: Slot, view: View, dst: View) -> list[Move]:
        self._temporaries.append(info := TensorInfo([view.size], self._sampled[slot.number].sampling.dtype))
        target = Slot(Role.WORKSPACE, len(self._temporaries) - 1)
        return list(self._fused(Move((slot,), target, Copy((view,), dst, info.dtype.itemsize)), 0))

    def _fused(self, move: Move, operand: int) -> Iterator[Move]:
        (slots, target, copy), own = move, self._sampled[move.sources[operand].number]
        for slot in own.slots:
            yield from self._write(slot)
        walk = _walk(copy.reads[operand], own)
        assert walk
        shape = tuple([leg.size for leg in walk.legs])
        kept = len(shape) - (bool(copy.aggregate) and copy.reads[0].size > copy.dst.size)
        builder = Builder([unsigned_like(own.sampling.dtype)])
        copy = copy._replace(
            dst=_split(copy.dst, shape[:kept]), formula=copy.formula or builder.formula(*builder.operands)
        )
        for number, view in enumerate(move.copy.reads):
            split = View(shape, (0,) * len(shape)) if number == operand else _split(view, shape)
            copy = _reading(copy, number, split)
        slots = (*slots[:operand], Slot(Role.CONSTANTS), *slots[operand + 1 :])
        for first in range(0, len(own.slots), VOLUMES):
            volumes = range(first, min(first + VOLUMES, len(own.slots)))
            samples = Samples(operand, walk, own.sampling, own.records, own.dtype, volumes, len(own.slots))
            holders = [self._written.get(own.slots[n], own.slots[n]) for n in volumes]
            sources = (*copy.sources, *[own.views[n] for n in volumes])
            yield Move((*slots, *holders), target, copy._replace(sources=sources, samples=samples))


def _walk(view: View, sampled: Sampled) -> Walk | None:
    """A kernel takes one leg along the stack."""
    walk = Walk.of(_distinct(view), sampled.grid)
    return walk if walk and sum(leg.axis == 0 for leg in walk.legs) < 2 else None


def _may_fuse(copy: Copy, operand: int, sampled: Sampled) -> bool:
    """It must take each sample once. A reduction must go along one line, and have enough results to fill a device."""
    view = copy.reads[operand]
    if _distinct(view) != view:
        return False
    if not copy.aggregate:
        return True
    walk, block = _walk(view, sampled), view.size // copy.dst.size
    assert walk
    is_line = block == 1 or (walk.legs[-1].size == block and walk.legs[-1].axis > 0)
    is_known = isinstance(copy.aggregate, Reduction) and copy.aggregate.method in _METHODS
    return is_line and is_known and block <= min(copy.dst.size, _LONGEST_BLOCK)


def _distinct(view: View) -> View:
    """With size 1 along the axes that it is broadcast over."""
    return view._replace(shape=tuple([size if stride else 1 for size, stride in zip(*view[:2], strict=True)]))


def _split(view: View, shape: Shape) -> View:
    split = view.reshape(shape)
    assert split, "splitting axes is always a view"
    return split


def _reading(copy: Copy, number: int, view: View) -> Copy:
    """The same copy, in which one source reads that view, its stencil included."""
    kept, sources, aggregate = len(copy.dst.shape), list(copy.sources), copy.aggregate
    sources[number] = View(view.shape[:kept], view.strides[:kept], view.offset)
    if aggregate:
        strides = [view.strides[kept:] if n == number else own for n, own in enumerate(aggregate.stencil.strides)]
        aggregate = aggregate._replace(stencil=Stencil(view.shape[kept:], tuple(strides)))
    return copy._replace(sources=tuple(sources), aggregate=aggregate)
