"""Labels from a member that lists the positions along an axis, as NeXus, netCDF and xarray keep them."""

import contextlib

import numpy as np

from clsched.errors import Error
from clsched.formats.reader import Contents, label
from clsched.formats.units import unit_name
from clsched.labels import Axis

# The positions are read with the header, which must stay quick.
_MAX_COORDINATES = 1 << 20


def listed_axis(contents: Contents, key: str, name: str, size: int) -> Axis | None:
    """It has just its name, unless the member with that key lists evenly spaced positions."""
    reader = contents.readers.get(contents.resolve(key))
    if reader is None or reader.info.shape not in ((size,), (size + 1,)) or not 0 < size <= _MAX_COORDINATES:
        return label(name)
    if reader.chunk[0] > _MAX_COORDINATES:
        return label(name)
    with contextlib.suppress(Error), np.errstate(all="ignore"):
        values = reader.read().real.astype(float)
        values = values if len(values) == size else (values[1:] + values[:-1]) / 2  # Those were the edges of bins.
        spacing = (values[-1] - values[0]) / (size - 1) if size > 1 else 1
        if np.allclose(values, values[0] + spacing * np.arange(size), rtol=0, atol=1e-3 * abs(spacing)):
            return label(name, spacing, values[0], unit_name(reader.attrs.get("units")))
    return label(name)
