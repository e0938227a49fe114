"""The labels that another library's array brings with it."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from clsched.errors import InvalidArgument, brief
from clsched.labels import MAX_LABEL_LENGTH, Axes, Axis, axis_through, fitting_attrs
from clsched.units import unit_name


def labels_of(data: Any) -> dict[str, Any]:
    """The `axes` and `attrs` of an xarray.DataArray. What no label or attr can hold is left out."""
    if not (xarray := sys.modules.get("xarray")) or not isinstance(data, xarray.DataArray):
        return {}
    return {"axes": [_axis(data, name) for name in data.dims], "attrs": fitting_attrs(data.attrs, {})}


def with_labels_of(data: Any, options: Mapping[str, Any]) -> Any:
    """The options of a `put`. Labels that the caller gives take the place of the array's own."""
    return {**options, **{key: value for key, value in labels_of(data).items() if options.get(key) is None}}


def check_labels(data: Any, axes: Axes, start: int) -> None:
    """Refuses a DataArray that would land elsewhere than its own labels say, from that row of those axes on."""
    given, names = labels_of(data).get("axes", ()), [axis and axis.name for axis in axes]
    for number, own in enumerate(given, len(axes) - len(given)):
        if own is None or own.name not in names:
            continue
        if number < 0 or names[number] != own.name:
            raise InvalidArgument(f"the data has the axes {data.dims}, and the tensor {brief(names)}", "BAD_AXES")
        if (axis := axes[number]) and axis != Axis(axis.name) and own.name in data.coords:
            found = data.coords[own.name].values
            wanted = axis.sampled(0 if number else start).positions(len(found))
            if found.dtype.kind in "iuf" and not np.allclose(found, wanted, rtol=0, atol=abs(axis.spacing) / 10):
                places = f"the data lies at {brief(found)} along {brief(own.name)}, and would land at {brief(wanted)}"
                raise InvalidArgument(f"{places}; give its .values if that is meant", "BAD_AXES")


def _axis(data: Any, name: object) -> Axis | None:
    if not isinstance(name, str) or not _is_label(name) or data.dims.count(name) > 1:
        return None
    if name not in data.coords:
        return Axis(name, placed=False)
    return axis_through(name, data.coords[name].values, unit_name(data.coords[name].attrs.get("units")))


def _is_label(name: str) -> bool:
    return 0 < len(name) <= MAX_LABEL_LENGTH and name.isprintable()
