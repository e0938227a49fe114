"""The attributes of netCDF's conventions, in the forms that xarray gives them in a Zarr 3 store."""

import base64
import math
import re
import struct
from typing import Any

from clsched.labels import Attrs

_CF_NUMBERS = "_FillValue", "missing_value", "scale_factor", "add_offset"


def for_xarray(attrs: Attrs, kind: str) -> Attrs:
    """xarray acts on the attributes of netCDF's conventions, and refuses an array unless they have its own forms."""
    attrs = dict(attrs)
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


def decoded_fill(fill: Any) -> Any:
    """A file's `_FillValue` as a plain number, or a complex one's two parts, even if xarray has encoded it.

    JSON has no infinities, so they are spelled as in Zarr's metadata. NaN needs no attr to be taken as missing.
    """
    if isinstance(fill, list):
        return list(map(decoded_fill, fill))
    if isinstance(fill, str) and re.fullmatch(r"[A-Za-z0-9+/]{11}=", fill):
        (fill,) = struct.unpack("<d", base64.b64decode(fill))
    if isinstance(fill, float) and math.isinf(fill):
        return "Infinity" if fill > 0 else "-Infinity"
    return math.nan if fill == "NaN" else fill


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
    return base64.b64encode(struct.pack("<d", float(decoded_fill(number)))).decode()
