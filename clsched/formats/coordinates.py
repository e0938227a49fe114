"""Labels from a member that lists the positions along an axis, as NeXus, netCDF and xarray keep them."""

import contextlib

import numpy as np

from clsched.errors import Error
from clsched.formats.reader import Contents, label
from clsched.labels import Axis
from clsched.units import unit_name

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
        stored = reader.read().real
        values, rounding = stored.astype(float), np.spacing(abs(stored).max()) if stored.dtype.kind == "f" else 0
        values = values if len(values) == size else (values[1:] + values[:-1]) / 2  # Those were the edges of bins.
        spacing = (values[-1] - values[0]) / (size - 1) if size > 1 else 1
        slack = np.clip(2 * float(rounding), 1e-3 * abs(spacing), 0.1 * abs(spacing))
        if np.allclose(values, values[0] + spacing * np.arange(size), rtol=0, atol=slack):
            return label(name, spacing, values[0], unit_name(reader.attrs.get("units")))
    return label(name)
