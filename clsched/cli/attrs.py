"""Which of a tensor's attrs still hold after the steps of `run` or `get`."""

import numpy as np

from clsched.cli.steps import Steps
from clsched.cli.terminal import note
from clsched.errors import brief
from clsched.formats.writing import moved
from clsched.labels import Attrs, Axis
from clsched.netcdf import MISSING_ATTRS, RANGE_ATTRS, SCALE_ATTRS
from clsched.units import kind_of
from clsched_client import sync

_MARKS = "nodata", *MISSING_ATTRS


def still_true(attrs: Attrs, source: sync.Tensor, result: sync.Tensor, steps: Steps) -> Attrs:
    false: list[str] = []
    if steps.computes or not np.can_cast(source.dtype, result.dtype):
        false += "_Unsigned", *_MARKS
        for value in (attrs[key] for key in _MARKS if key in attrs):
            note(f"the value {brief(value)} stands for no data, and the result is computed from it as from any other")
    if steps.rescales:
        false += "units", *SCALE_ATTRS, *RANGE_ATTRS
        if dropped := [key for key in SCALE_ATTRS if key in attrs]:
            note(f"the result is computed from the numbers as they are stored, so it has no {' or '.join(dropped)}")
    if steps.computes and "palette" in attrs:
        false += "palette", "photometric"
        note("the values are indices into a palette, and the result is computed from those, not from the colours")
    if _channels(source, steps.moves) != _channels(result, False):
        false.append("channels")
    attrs = {key: value for key, value in attrs.items() if key not in false}
    # Along an axis that has no positions, a flip leaves no trace.
    hidden = steps.moves and not all(axis and axis.placed for axis in source.axes)
    if hidden or (result.shape, result.axes) != (source.shape, source.axes):
        attrs = moved(attrs, source.axes, result.axes)
    return attrs


def _channels(tensor: sync.Tensor, moves: bool) -> list[tuple[int, Axis | None]]:
    """Where a move would leave no trace on the channel axis, it is taken for another."""
    channels = [(size, a) for size, a in zip(tensor.shape, tensor.axes, strict=True) if a and kind_of(a) == "channel"]
    return [(size, axis if axis.placed or not moves else None) for size, axis in channels]
