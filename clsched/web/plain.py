"""A tensor as a Zarr group with one array, for programs."""

import base64
import math
import re
import struct
from dataclasses import asdict
from typing import Any

from clsched.limits import MIB
from clsched.web.arrays import Json, ZarrArray
from clsched.web.image import Image, free_name, widened
from clsched_client import Tensor

_CHUNK_BYTES = 2 * MIB
_LEAST_DEPTH = 16  # A plane along axis 0 then reads a small part of a volume, and a short axis 0 adds little padding.
_CF_NUMBERS = "_FillValue", "missing_value", "scale_factor", "add_offset"


def plain_arrays(tensor: Tensor) -> dict[str, ZarrArray]:
    names = [axis.name if axis else None for axis in tensor.axes]
    source = widened(tensor.view(tensor.dtype) if tensor.quantization else tensor)
    attributes = _for_xarray(tensor.attrs, source.dtype.kind)
    if any(tensor.axes):
        attributes["clsched_axes"] = [axis and asdict(axis) for axis in tensor.axes]
    if tensor.quantization:
        attributes["clsched_quantization"] = asdict(tensor.quantization)
    is_series = tensor.ndim > 0 and Image.of(tensor).kinds[0] != "space"
    chunk_shape = _chunk_shape(source.shape, _CHUNK_BYTES // source.dtype.itemsize, 1 if is_series else _LEAST_DEPTH)
    dimensions = [name or free_name(f"dim_{number}", names) for number, name in enumerate(names)]
    return {"data": ZarrArray(source, source.dtype, chunk_shape, dimensions, attributes, [1] * tensor.ndim)}


def _for_xarray(attrs: Json, kind: str) -> Json:
    """xarray acts on the attributes of netCDF's conventions, and refuses an array unless they have its own forms."""
    for key in _CF_NUMBERS:
        if isinstance(value := attrs.get(key), list) and len(value) == 1:  # netCDF stores a number as an array of one.
            attrs[key] = value[0]
    if "_FillValue" in attrs:
        fill = attrs.pop("_FillValue")
        try:
            attrs["_FillValue"] = _encoded_fill(fill, kind)
        except (TypeError, ValueError, OverflowError):
            attrs["clsched_fill_value"] = fill
    return attrs


def _encoded_fill(fill: Any, kind: str) -> Any:
    """Raises if it is no value for this kind of dtype."""
    if kind == "f":
        return _base64_double(fill)
    if kind == "c":
        real, imaginary = fill if isinstance(fill, list) else (fill, 0)
        return [_base64_double(real), _base64_double(imaginary)]
    if kind == "b" or int(fill) != fill:
        raise ValueError(f"{fill} cannot mark missing values of this dtype")
    return int(fill)


def _base64_double(number: Any) -> str:
    """A tensor from a Zarr store that xarray wrote has its number in this form already."""
    if isinstance(number, str) and re.fullmatch(r"[A-Za-z0-9+/]{11}=", number):
        return number
    return base64.b64encode(struct.pack("<d", float(number))).decode()


def _chunk_shape(shape: tuple[int, ...], elements: int, least_depth: int) -> list[int]:
    """It does not depend on the size of axis 0, so a reader's metadata stays good while the tensor grows."""
    if not shape:
        return []
    rest = [max(size, 1) for size in shape[1:]]
    while least_depth * math.prod(rest) > elements:
        longest = rest.index(max(rest))
        rest[longest] = -(-rest[longest] // 2)
    return [elements // math.prod(rest), *rest]
