"""Labels from a member that lists the positions along an axis, as NeXus, netCDF and xarray keep them."""

import contextlib

from clsched.errors import Error
from clsched.formats.reader import FileTensors, unplaced
from clsched.labels import Axis, axis_through
from clsched.units import unit_name

# The positions are read with the header, which must stay quick.
_MAX_COORDINATES = 1 << 20


def listed_axis(contents: FileTensors, key: str, name: str, size: int, *, edges: bool = False) -> Axis | None:
    """It has just its name, unless the member with that key lists evenly spaced positions.

    With `edges`, a list that is longer by one has the edges of bins. Otherwise a longer list has positions that the
    tensor has yet to reach, as along netCDF's unlimited dimension.
    """
    reader = contents.readers.get(contents.resolve(key))
    if reader is None or reader.info.ndim != 1 or max(size, reader.chunk[0]) > _MAX_COORDINATES:
        return unplaced(name)
    if (surplus := reader.info.shape[0] - size) < 0 or (edges and surplus > 1):
        return unplaced(name)
    with contextlib.suppress(Error):
        positions = reader.shown().read((range(size + (edges and surplus)),))
        if len(positions) > size:
            positions = positions[1:] / 2 + positions[:-1] / 2
        return axis_through(name, positions, unit_name(reader.attrs.get("units")))
    return unplaced(name)
