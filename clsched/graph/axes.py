"""How the labels of axes follow each operator. An axis that an operator makes or mixes has none."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from clsched import ops
from clsched.errors import InvalidArgument
from clsched.labels import Axes, Axis
from clsched.ops.selection import IndexItem
from clsched.ops.slicing import spelled_out
from clsched.sampling import Sampling
from clsched.tensor import Shape, TensorInfo
from clsched.view import View, Walk

_NEGLIGIBLE = 1e-6  # Of a sample, along a whole axis. The cosine of a quarter turn is not quite 0.


def result_axes(op: ops.Operator, sources: Sequence[TensorInfo], labels: Sequence[Axes], rank: int) -> Axes:
    """The labels of a validated operator's result, which has that rank, from those of its sources."""
    shape, axes = sources[0].shape, labels[0]
    if op.resamples:
        resampled = _resampled(op.sampling(sources), labels)
        return *[None] * (rank - len(resampled)), *resampled
    match op:
        case ops.Restride():
            return _restrided(_Labelled(shape, axes), op.selection)
        case ops.Tile():
            added = (None,) * (rank - len(axes))
            return _without((*added, *axes), [a for a in range(-len(op.reps), 0) if op.reps[a] != 1])
        case ops.ChannelShuffle():
            return _without(axes, [op.axis])
        case ops.ViewOperator():
            whole: Any = _Labelled(shape, axes)
            moved: Any = op.select(whole)
            return tuple(moved.axes)
        case ops.Pointwise():
            return axes if len(labels) == 1 else _common(sources, labels, rank)
        case ops.ViewAs():
            return axes if op.dtype.itemsize == sources[0].dtype.itemsize else _without(axes, [-1])
        case ops.Reducer():
            reduced = range(len(axes)) if op.axis is None else [a % len(axes) for a in op.axis]
            left = _without(axes, reduced) if op.keepdims else [x for a, x in enumerate(axes) if a not in reduced]
            return *[None] * (rank - len(left)), *left
        case ops.Downsample():  # A block's value lies at its centre, and a strided sample where it was.
            starts = [0 if op.method == "stride" else (factor - 1) / 2 for factor in op.factors]
            return tuple(map(_sampled, axes, starts, op.factors))
        case ops.Pad():
            return tuple(_sampled(axis, -op.widths[a % len(op.widths)][0]) for a, axis in enumerate(axes))
        case ops.Take():
            taken = op.axis % len(axes)
            return *axes[:taken], *[None] * len(op.shape), *axes[taken + 1 :]
        case ops.Patches():
            corners = [set(column.tolist()) for column in op.origins.T]
            return None, *[_sampled(x, *at) if len(at) == 1 else None for x, at in zip(axes, corners, strict=True)]
        case ops.Concatenate():
            return _joined(sources, labels, op.axis % rank)
    return (None,) * rank


class _Labelled(NamedTuple):
    """Stands in for a Selection, so that a view operator's own moves say where each label goes."""

    shape: Shape
    axes: Axes

    def index(self, items: Sequence[IndexItem]) -> "_Labelled":  # type: ignore[override]
        shape: list[int] = []
        axes: list[Axis | None] = []
        old = zip(self.shape, self.axes, strict=True)
        for item in spelled_out(tuple(items), len(self.shape)):
            size, axis = (1, None) if item is None else next(old)
            if isinstance(span := range(size)[slice(None) if item is None else item], range):
                shape.append(len(span))
                axes.append(_sampled(axis, span.start, span.step))
        return _Labelled(tuple(shape), tuple(axes))

    def permute(self, order: Sequence[int]) -> "_Labelled":
        return _Labelled(tuple(self.shape[a] for a in order), tuple(self.axes[a] for a in order))

    def reshape(self, shape: Shape) -> "_Labelled":
        """An axis stays whole if it keeps its size and the number of elements before it.

        Neighbours of size 1 share both, so they keep their labels only if there are as many of them as before.
        """
        if -1 in shape:
            shape = tuple(math.prod(self.shape) // -math.prod(shape) if size == -1 else size for size in shape)
        old, new = _places(self.shape), _places(shape)
        axes: list[Axis | None] = [None] * len(shape)
        for place, positions in new.items():
            if len(old[place]) == len(positions):
                for before, after in zip(old[place], positions, strict=True):
                    axes[after] = self.axes[before]
        return _Labelled(shape, tuple(axes))

    def broadcast(self, shape: Shape) -> "_Labelled":
        added = len(shape) - len(self.shape)
        stretched = [a for a, size in enumerate(self.shape) if size != shape[added + a]]
        return _Labelled(shape, (None,) * added + _without(self.axes, stretched))


def _places(shape: Shape) -> dict[tuple[int, int], list[int]]:
    places = defaultdict(list)
    for axis, size in enumerate(shape):
        places[math.prod(shape[:axis]), size].append(axis)
    return places


def _restrided(source: _Labelled, selection: ops.Selection) -> Axes:
    """For a view that was folded before it met any labels. Its strides no longer tell what an axis of size 1 was."""
    if selection.view == View.contiguous(source.shape) and selection.shape == source.shape:
        return source.axes
    if 0 in selection.shape or not source.shape or (walk := Walk.of(selection.view, source.shape)) is None:
        return (None,) * len(selection.shape)
    uses = Counter(leg.axis for leg in walk.legs if leg.step)
    axes = [
        _sampled(source.axes[leg.axis], walk.start[leg.axis], leg.step) if leg.step and uses[leg.axis] == 1 else None
        for leg in walk.legs
    ]
    return _Labelled(tuple(leg.size for leg in walk.legs), tuple(axes)).reshape(selection.shape).axes


def _resampled(sampling: Sampling, labels: Sequence[Axes]) -> Axes:
    """An axis has a label if it alone moves along one axis of the sources, and alike in every result."""
    matrices, axes = sampling.matrices, list[Axis | None]()
    moves: Any = (abs(matrices[..., :-1]) > _NEGLIGIBLE / np.maximum(sampling.shape, 1)).any(axis=0)
    for column, rows in enumerate(map(np.flatnonzero, moves.T)):
        found: list[Axis | None] = [None]
        if len(rows) == 1 and moves[row := rows[0]].sum() == 1:
            places = zip(sampling.which.tolist(), *matrices[:, row, [-1, column]].T.tolist(), strict=True)
            found = [_sampled(labels[n][row], start, step) for n, start, step in dict.fromkeys(places)]
        axes.append(found[0] if all(_agree(found[0], other) for other in found) else None)
    return tuple(axes)


def _joined(sources: Sequence[TensorInfo], labels: Sequence[Axes], along: int) -> Axes:
    """A label stays if it gives the right positions for every source."""
    axes, start = list(labels[0]), 0
    for source, own in zip(sources, labels, strict=True):
        for a, axis in enumerate(axes):
            if not _agree(_sampled(axis, start if a == along else 0), own[a]):
                axes[a] = None
        start += source.shape[along]
    return tuple(axes)


def _common(sources: Sequence[TensorInfo], labels: Sequence[Axes], rank: int) -> Axes:
    """A label stays if all the operands agree that have one, and that are not stretched along its axis."""
    axes = []
    for a in range(-rank, 0):
        present = [(each.shape[a], own[a]) for each, own in zip(sources, labels, strict=True) if each.ndim >= -a]
        given = [axis for size, axis in present if axis and (size != 1 or all(other == 1 for other, _ in present))]
        axes.append(given[0] if given and all(_agree(given[0], other) for other in given) else None)
    return tuple(axes) if len(set(names := [axis.name for axis in axes if axis])) == len(names) else (None,) * rank


def _agree(a: Axis | None, b: Axis | None) -> bool:
    """Two ways to reach one position may round differently."""
    if a is None or b is None or (a.name, a.unit, a.placed) != (b.name, b.unit, b.placed):
        return False
    return math.isclose(a.spacing, b.spacing) and abs(a.origin - b.origin) <= 1e-6 * abs(a.spacing)


def _sampled(axis: Axis | None, start: float, step: float = 1) -> Axis | None:
    try:
        return axis and axis.sampled(start, step)
    except (InvalidArgument, OverflowError):  # No float holds the positions, which must not fail the operator.
        return None


def _without(axes: Axes, dropped: Sequence[int]) -> Axes:
    return tuple(None if a in dropped or a - len(axes) in dropped else axis for a, axis in enumerate(axes))
