"""How the attrs that clsched understands follow each operator. One that cannot be shown to hold is dropped.

A step's attrs follow from its operands' alone, so keeping a tensor on the way changes nothing.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from clsched import ops
from clsched.errors import brief
from clsched.graph.axes import result_axes
from clsched.graph.expression import Expression, flatten
from clsched.images import CHANNEL_ATTRS, LABEL_IMAGE, Note, moved_affine
from clsched.labels import GEOMETRY_ATTRS, METADATA, Attrs, Axes, Axis, is_in_affine
from clsched.netcdf import MISSING_ATTRS, RANGE_ATTRS, SCALE_ATTRS
from clsched.tensor import BOOL, Shape, is_integer
from clsched.units import kind_of


class _Values(IntEnum):
    """What a result's values are, to those of its operands."""

    OTHER = 0
    BETWEEN = 1
    """They are on the same scale, as a mean is."""
    CHOSEN = 2
    """They are some of them, but a mark for no data was compared or cast as a number."""
    COPIED = 3


_MARKS = "nodata", *MISSING_ATTRS
_NEEDS = {LABEL_IMAGE: _Values.CHOSEN}
_NEEDS |= dict.fromkeys((*_MARKS, "_Unsigned", "palette", "photometric"), _Values.COPIED)
_NEEDS |= dict.fromkeys(("units", *SCALE_ATTRS, *RANGE_ATTRS), _Values.BETWEEN)
_FOLLOWED = {*_NEEDS, *CHANNEL_ATTRS, *GEOMETRY_ATTRS, METADATA}
_SAME_PLACE = 1e-4  # Programs that write the same affine round it differently.


class _Step(NamedTuple):
    """As it was written, since a view that has moved through a formula leaves no labels there."""

    op: ops.Operator
    operands: Sequence[Expression]
    result: Expression


def followed(attrs: Attrs) -> Attrs:
    """Those that this module has a rule for. Only with a palette does `photometric` speak of the values."""
    return {key: attrs[key] for key in attrs if key in _FOLLOWED and (key != "photometric" or "palette" in attrs)}


def still_true(value: Expression, attrs_of: Callable[[Expression], Attrs], note: Note = lambda text: None) -> Attrs:
    """Those of its leaves' followed attrs that hold for the value, with the affine brought up to date."""
    leaves, steps, _ = flatten([value], as_written=True)
    known = {leaf: followed(attrs_of(leaf)) for leaf in leaves}
    for result in steps:
        op, operands = (result.written or result).op, (result.written or result).operands
        assert op
        given = [known[operand] for operand in operands]
        known[result] = _after(_Step(op, operands, result), given) if any(given) else {}
    lost = {key: each for leaf in leaves for key, each in known[leaf].items() if key not in known[value]}
    for mark in (lost[key] for key in _MARKS if key in lost):
        note(f"the value {brief(mark)} stands for no data, and the result is computed from it as from any other")
    if scales := [key for key in SCALE_ATTRS if key in lost]:
        note(f"the result is computed from the numbers as they are stored, so it has no {' or '.join(scales)}")
    if "palette" in lost:
        note("the values are indices into a palette, and the result is computed from those, not from the colours")
    return known[value]


def _after(step: _Step, given: Sequence[Attrs]) -> Attrs:
    read = np.unique(step.op.which).tolist() if isinstance(step.op, ops.Sample) else range(len(given))
    values, suppliers = _values(step, read)
    attrs = next(({METADATA: given[n][METADATA]} for n in read if METADATA in given[n]), {})
    for key in dict.fromkeys(key for n in suppliers for key in given[n] if key in _NEEDS and values >= _NEEDS[key]):
        found = [given[n][key] for n in suppliers if key in given[n]]
        # Labels that are mixed with other values still must not be averaged.
        if key == LABEL_IMAGE or found.count(found[0]) == len(suppliers):
            attrs[key] = found[0]
    if any(step.operands[n].info.dtype != step.result.info.dtype for n in suppliers):
        attrs.pop("_Unsigned", None)
    for key in *CHANNEL_ATTRS, *GEOMETRY_ATTRS:
        found = [each for n in read if key in given[n] for each in _moved(step, n, key, given[n][key])]
        if found and all(_agree(found[0], other) for other in found[1:]):
            attrs[key] = found[0]
    return attrs


def _values(step: _Step, read: Sequence[int]) -> tuple[_Values, Sequence[int]]:
    """Also gives the operands that they come from."""
    op, dtypes, dtype = step.op, [each.info.dtype for each in step.operands], step.result.info.dtype
    match op:
        case ops.ViewOperator() | ops.Take() | ops.Patches() | ops.Concatenate() | ops.Pad() | ops.AsType():
            values = _Values.COPIED
        case ops.Resample(order=0) | ops.Resize(order=0) | ops.Downsample(method="stride" | "mode"):
            values = _Values.COPIED
        case ops.Elementwise(function="where"):
            values, read = _Values.COPIED, read[op.numbers[0] is None :]
        case ops.Elementwise(function="multiply") if len(dtypes) == 2 and dtypes.count(BOOL) == 1:
            values, read = _Values.CHOSEN, [1 - dtypes.index(BOOL)]
        case ops.Min() | ops.Max() | ops.Downsample(method="min" | "max"):
            values = _Values.CHOSEN
        case ops.Elementwise(function="minimum" | "maximum" | "clip"):
            values = _Values.CHOSEN
        case ops.Resample() | ops.Resize() | ops.Downsample() | ops.Mean() | ops.Median() | ops.Quantile():
            values = _Values.BETWEEN
        case _:
            values = _Values.OTHER
    if not all(np.can_cast(dtypes[n], dtype) for n in read):
        values = min(values, _Values.CHOSEN if is_integer(dtype) else _Values.BETWEEN)
    return values, read


def _moved(step: _Step, number: int, key: str, attr: Any) -> Iterator[Any]:
    """What an operand's attr about positions says of the result, if anything."""
    operand, result = step.operands[number], step.result
    stays = _stays(step.op, operand) and operand.info.shape == result.info.shape
    if key in CHANNEL_ATTRS:
        # A flip leaves a trace only on an axis that has positions.
        labels = [tuple(a if a is None or a.placed else Axis(a.name) for a in each.axes) for each in step.operands]
        after = result_axes(step.op, [each.info for each in step.operands], labels, result.info.ndim)
        own, is_one = _channels(operand.info.shape, labels[number]), not isinstance(attr, list) or len(attr) < 2
        if own == _channels(result.info.shape, after) and (own or is_one or stays):
            yield attr
    elif stays or isinstance(step.op, ops.Pointwise):
        space = _space(operand)
        if space <= _space(result) and (stays or len(space) == 3):
            yield attr
    elif key == "affine" and (affine := moved_affine(attr, operand.axes, result.axes)):
        yield affine


def _stays(op: ops.Operator, operand: Expression) -> bool:
    if isinstance(op, ops.ViewOperator):
        return op.select(whole := ops.Selection.whole(operand.info)) == whole
    return isinstance(op, ops.Pointwise)


def _channels(shape: Shape, axes: Axes) -> list[tuple[int, Axis | None]]:
    return [(size, axis) for size, axis in zip(shape, axes, strict=True) if kind_of(axis) == "channel"]


def _space(value: Expression) -> set[tuple[str, int]]:
    return {(axis.name, size) for axis, size in zip(value.axes, value.info.shape, strict=True) if is_in_affine(axis)}


def _agree(one: Any, other: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):  # An attr may hold anything.
        return bool(one == other or np.allclose(one, other, 1e-5, _SAME_PLACE))
    return False
