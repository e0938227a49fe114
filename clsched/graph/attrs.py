"""How the attrs that clsched understands follow each operator. One that cannot be shown to hold is dropped.

A step's attrs follow from its operands' alone, so keeping a tensor on the way changes nothing.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from clsched import ops
from clsched.errors import brief
from clsched.graph.axes import result_axes
from clsched.graph.expression import Expression, flatten
from clsched.images import CHANNEL_ATTRS, LABEL_IMAGE, Note, moved_affine
from clsched.labels import GEOMETRY_ATTRS, METADATA, Attrs, Axes, Axis, is_in_affine
from clsched.netcdf import MISSING_ATTRS, RANGE_ATTRS, SCALE_ATTRS
from clsched.tensor import BOOL, DType, is_integer
from clsched.units import kind_of

_MARKS = "nodata", *MISSING_ATTRS
_SCALE = "units", *SCALE_ATTRS, *RANGE_ATTRS
NUMBER_ATTRS = *_MARKS, *_SCALE, "_Unsigned"
"""They say together what the stored numbers mean, so the absence of one says something too."""
_PALETTE = "palette", "photometric"
_FOLLOWED = {*NUMBER_ATTRS, *_PALETTE, LABEL_IMAGE, *CHANNEL_ATTRS, *GEOMETRY_ATTRS, METADATA}
_SAME_PLACE = 1e-4  # Programs that write the same affine round it differently.


class _Values(Enum):
    """What a result's values are, to those of its operands."""

    COPIED = auto()
    EXTREME = auto()
    BETWEEN = auto()
    """They are on the same scale, as a mean is."""
    MASKED = auto()
    """Some have been set to zero, or to a bound."""
    DEQUANTIZED = auto()
    OTHER = auto()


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
    attrs = next(({METADATA: given[n][METADATA]} for n in read if METADATA in given[n]), {})
    attrs |= _of_values(step, given, *_values(step, read))
    for key in *CHANNEL_ATTRS, *GEOMETRY_ATTRS:
        found = [each for n in read if key in given[n] for each in _moved(step, n, key, given[n][key])]
        if found and all(_agree(found[0], other) for other in found[1:]):
            attrs[key] = found[0]
    return attrs


def _values(step: _Step, read: Sequence[int]) -> tuple[_Values, Sequence[int]]:
    """Also gives the operands that they come from."""
    dtypes = [each.info.dtype for each in step.operands]
    match op := step.op:
        case ops.ViewOperator() | ops.Take() | ops.Patches() | ops.Concatenate() | ops.Pad() | ops.AsType():
            return _Values.COPIED, read
        case ops.Resample(order=0) | ops.Resize(order=0) | ops.Downsample(method="stride" | "mode"):
            return _Values.COPIED, read
        case ops.Elementwise(function="where"):
            return _Values.COPIED, read[op.numbers[0] is None :]
        case ops.Min() | ops.Max() | ops.Downsample(method="min" | "max"):
            return _Values.EXTREME, read
        case ops.Resample() | ops.Resize() | ops.Downsample() | ops.Mean() | ops.Median() | ops.Quantile():
            return _Values.BETWEEN, read
        case ops.Dequantize():
            return _Values.DEQUANTIZED, read
        case ops.Elementwise(function="multiply") if len(dtypes) == 2 and dtypes.count(BOOL) == 1:
            return _Values.MASKED, [1 - dtypes.index(BOOL)]
        case ops.Elementwise(function="minimum" | "maximum" | "clip"):
            return _Values.MASKED if any(op.numbers) else _Values.EXTREME, read
    return _Values.OTHER, ()


def _of_values(step: _Step, given: Sequence[Attrs], values: _Values, suppliers: Sequence[int]) -> Attrs:
    """The attrs that say what the result's values mean."""
    dtypes, dtype, attrs = {step.operands[n].info.dtype for n in suppliers}, step.result.info.dtype, Attrs()

    def common(keys: Sequence[str]) -> Attrs:
        found = [{key: given[n][key] for key in keys if key in given[n]} for n in suppliers]
        return found[0] if found and found.count(found[0]) == len(found) else {}

    numbers, is_copy = common(NUMBER_ATTRS), values is _Values.COPIED
    if values is _Values.DEQUANTIZED:  # The rest speak of the stored numbers, and a unit of what a scale makes of them.
        return common(["units"]) if numbers.keys().isdisjoint(SCALE_ATTRS) else {}
    labels = [given[n][LABEL_IMAGE] for n in suppliers if LABEL_IMAGE in given[n]]
    # Labels that are mixed with other integers still must not be averaged.
    if labels and values is not _Values.BETWEEN and (len(labels) == len(suppliers) or is_integer(dtype)):
        attrs[LABEL_IMAGE] = labels[0]
    if is_copy and all(_survive(numbers, own, dtype) for own in dtypes):
        attrs |= numbers
    elif values is not _Values.MASKED and "_Unsigned" not in numbers and dtype != BOOL:
        attrs |= {key: numbers[key] for key in _SCALE if key in numbers}
    return attrs | (common(_PALETTE) if is_copy and (dtype != BOOL or dtypes == {BOOL}) else {})


def _survive(numbers: Attrs, source: DType, result: DType) -> bool:
    """Whether all that is said of the numbers holds after a cast. A float may round the others, but not a mark."""
    if source == result or "_Unsigned" in numbers:
        return source == result
    is_safe = np.can_cast(source, result)  # NumPy says so even of int64 to float64.
    if is_integer(result) or (is_safe and not is_integer(source)):
        return is_safe
    with contextlib.suppress(TypeError, ValueError, OverflowError), np.errstate(over="ignore"):
        marks = [mark for key in _MARKS if key in numbers for mark in np.ravel(numbers[key]).tolist()]
        return all(math.isnan(float(mark)) or np.array(float(mark)).astype(result).item() == mark for mark in marks)
    return is_safe


def _moved(step: _Step, number: int, key: str, attr: Any) -> Iterator[Any]:
    """What an operand's attr about positions says of the result, if anything."""
    operand, result = step.operands[number], step.result
    stays = _stays(step.op, operand) and operand.info.shape == result.info.shape
    if key in CHANNEL_ATTRS:
        if _keeps_channels(step, operand, len(attr) if isinstance(attr, list) else 1):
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


def _keeps_channels(step: _Step, operand: Expression, count: int) -> bool:
    """If no axis is named as the channels', any that is as long may be it."""

    def probes(value: Expression) -> Axes:
        """A move leaves a trace only on an axis that has positions."""
        return tuple(Axis(str(a)) for a in range(-value.info.ndim, 0))

    shape, result = operand.info.shape, step.result
    named = [a for a, axis in enumerate(operand.axes) if kind_of(axis) == "channel"]
    labels = [each.info for each in step.operands], list(map(probes, step.operands))
    after = list(zip(result_axes(step.op, *labels, result.info.ndim), result.info.shape, strict=True))
    axes = named or [a for a, size in enumerate(shape) if size == count > 1]
    is_whole = all((probes(operand)[a], shape[a]) in after for a in axes)
    return is_whole and len(named) == [*map(kind_of, result.axes)].count("channel")


def _space(value: Expression) -> set[tuple[str, int]]:
    return {(axis.name, size) for axis, size in zip(value.axes, value.info.shape, strict=True) if is_in_affine(axis)}


def _agree(one: Any, other: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError, OverflowError):  # An attr may hold anything.
        return bool(one == other or np.allclose(one, other, 1e-5, _SAME_PLACE))
    return False
