"""Which of a tensor's attrs still hold after the steps of `run` or `get`."""

import contextlib
from typing import Any

import numpy as np

from clsched.cli.steps import Steps
from clsched.cli.terminal import note
from clsched.errors import brief
from clsched.labels import Attrs, Axes, Axis
from clsched.units import kind_of
from clsched_client import sync

_NO_DATA = "nodata", "_FillValue", "missing_value"
_OF_STORED_VALUES = "scale_factor", "add_offset", "valid_range", "valid_min", "valid_max"


def still_true(attrs: Attrs, source: sync.Tensor, result: sync.Tensor, steps: Steps) -> Attrs:
    attrs = dict(attrs)
    # Along an axis with no label, a flip leaves no trace.
    if (result.shape, result.axes) != (source.shape, source.axes) or (steps.moves and not all(source.axes)):
        attrs.pop("element_size_um", None)  # The axes have taken it over.
        if affine := _moved_affine(attrs.pop("affine", None), source.axes, result.axes):
            attrs["affine"] = affine
        if _channels(source) != _channels(result):
            attrs.pop("channels", None)
    if steps.computes or not np.can_cast(source.dtype, result.dtype):
        for value in [attrs.pop(key) for key in _NO_DATA if attrs.get(key) is not None]:
            note(f"the value {brief(value)} stands for no data, and the result is computed from it as from any other")
    if steps.rescales and (dropped := [key for key in _OF_STORED_VALUES if attrs.pop(key, None) is not None]):
        note(f"the result is computed from the values as they are stored, so it has no {' or '.join(dropped)}")
    if steps.computes and attrs.pop("palette", None):
        note("the values are indices into a palette, and the result is computed from those, not from the colours")
        attrs.pop("photometric", None)
    return attrs


def _moved_affine(affine: Any, before: Axes, after: Axes) -> list[list[float]] | None:
    """An affine takes the indices along x, y and z, in the order in which those axes stand, to a place in the world."""
    old, new = ([axis for axis in axes if axis and axis.name in ("x", "y", "z")] for axes in (before, after))
    with contextlib.suppress(TypeError, ValueError):
        if len(old) == len(new) == 3 and np.shape(affine) == (4, 4):
            to_old = np.diag([0, 0, 0, 1.0])
            for row, was in enumerate(old):
                now = new[column := [axis.name for axis in new].index(was.name)]
                to_old[row, [column, 3]] = now.spacing / was.spacing, (now.origin - was.origin) / was.spacing
            return [list(map(float, row)) for row in np.array(affine, float) @ to_old]
    return None


def _channels(tensor: sync.Tensor) -> list[tuple[int, Axis | None]]:
    return [(size, axis) for size, axis in zip(tensor.shape, tensor.axes, strict=True) if kind_of(axis) == "channel"]
