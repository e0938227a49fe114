"""A tensor as a Zarr group with one array, for programs."""

import math
from dataclasses import asdict

from clsched.formats.zarr import AXES_ATTRIBUTE
from clsched.labels import axes_json
from clsched.limits import MIB
from clsched.netcdf import for_xarray
from clsched.web.arrays import ZarrArray
from clsched.web.image import Image, free_name, widened
from clsched_client import Tensor

_CHUNK_BYTES = 2 * MIB
_LEAST_DEPTH = 16  # A plane along axis 0 then reads a small part of a volume, and a short axis 0 adds little padding.


def plain_arrays(tensor: Tensor) -> dict[str, ZarrArray]:
    names = [axis.name if axis else None for axis in tensor.axes]
    source = widened(tensor.view(tensor.dtype) if tensor.quantization else tensor)
    attributes = for_xarray(tensor.attrs, source.dtype.kind)
    if any(tensor.axes):
        attributes[AXES_ATTRIBUTE] = axes_json(tensor.axes)
    if tensor.quantization:
        attributes["clsched_quantization"] = asdict(tensor.quantization)
    is_series = tensor.ndim > 0 and Image.of(tensor).kinds[0] != "space"
    chunk_shape = _chunk_shape(source.shape, _CHUNK_BYTES // source.dtype.itemsize, 1 if is_series else _LEAST_DEPTH)
    dimensions = [name or free_name(f"dim_{number}", names) for number, name in enumerate(names)]
    return {"data": ZarrArray(source, source.dtype, chunk_shape, dimensions, attributes, [1] * tensor.ndim)}


def _chunk_shape(shape: tuple[int, ...], elements: int, least_depth: int) -> list[int]:
    """It does not depend on the size of axis 0, so a reader's metadata stays good while the tensor grows."""
    if not shape:
        return []
    rest = [max(size, 1) for size in shape[1:]]
    while least_depth * math.prod(rest) > elements:
        longest = rest.index(max(rest))
        rest[longest] = -(-rest[longest] // 2)
    return [elements // math.prod(rest), *rest]
