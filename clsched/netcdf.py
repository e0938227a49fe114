"""The attributes of netCDF's conventions: what they make of stored numbers, and their forms in xarray's Zarr 3."""

import base64
import contextlib
import math
import re
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from clsched.errors import InvalidArgument, brief
from clsched.labels import Attrs
from clsched.tensor import Array, DType

MISSING_ATTRS = "_FillValue", "missing_value"
SCALE_ATTRS = "scale_factor", "add_offset"
RANGE_ATTRS = "valid_range", "valid_min", "valid_max"
_CF_NUMBERS = *MISSING_ATTRS, *SCALE_ATTRS
PACKING_ATTRS = *_CF_NUMBERS, "_Unsigned", "dtype"


class Packing(NamedTuple):
    """How stored numbers become values, as xarray decodes them."""

    integers: DType
    """What the stored bytes are taken as."""
    missing: tuple[Any, ...]
    scale: Any
    offset: Any
    dtype: DType

    @property
    def spent(self) -> tuple[str, ...]:
        """The attrs that do not hold for the values."""
        rescaled = self.scale is not None or self.offset is not None or self.integers == self.dtype
        return *_CF_NUMBERS, "_Unsigned", *RANGE_ATTRS * rescaled, *["dtype"] * (self.dtype == np.bool_)

    def unpack(self, stored: Array) -> Array:
        stored = stored.view(self.integers)
        with np.errstate(all="ignore"):
            values = stored.astype(self.dtype)
            for mark in self.missing:
                values[stored == mark] = complex(math.nan, math.nan) if self.dtype.kind == "c" else math.nan
            if self.scale is not None:
                values *= self.scale
            if self.offset is not None:
                values += self.offset
        return values


def packing_of(attrs: Mapping[str, Any], stored: DType) -> Packing | None:
    """It is None if the values are the stored numbers. The dtypes of the scale and the offset decide the values'."""
    if stored.kind not in "iufc":
        return None
    if stored == np.int8 and _text(attrs.get("dtype")) == "bool":
        return Packing(stored, (), None, None, np.dtype(bool))
    kind = {"true": "u", "false": "i"}.get(_text(attrs.get("_Unsigned"))) if stored.kind in "iu" else None
    integers = np.dtype(f"{kind}{stored.itemsize}") if kind else stored
    missing = [mark for key in MISSING_ATTRS for mark in _marks(attrs.get(key, []), stored)]
    if integers != stored:  # A mark may be given with either sign.
        ends = np.iinfo(integers)
        missing = [(mark - ends.min) % (1 << ends.bits) + ends.min for mark in missing if mark == int(mark)]
    scale, offset = (_factor(key, attrs[key]) if key in attrs else None for key in SCALE_ATTRS)
    if scale is not None or offset is not None:
        narrow = isinstance(scale, np.float32) and (
            offset is None or (isinstance(offset, np.float32) and integers not in (np.int32, np.uint32))
        )
        dtype = np.result_type(np.float32 if narrow else np.float64, *[stored] * (stored.kind == "c"))
    elif missing:
        dtype = stored if stored.kind in "fc" else np.dtype(np.float32 if stored.itemsize <= 2 else np.float64)
    elif integers == stored:
        return None
    else:
        dtype = integers
    return Packing(integers, tuple(missing), scale, offset, dtype)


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


def _text(value: Any) -> str:
    items = np.ravel(np.asarray(value, object)).tolist()
    text = items[0] if len(items) == 1 else ""
    return (text.decode(errors="replace") if isinstance(text, bytes) else str(text)).lower()


def _marks(value: Any, stored: DType) -> list[Any]:
    """The numbers that an attr marks as missing. NaN needs no mark, and text marks nothing."""
    items = decoded_fill(np.ravel(np.asarray(value, object)).tolist())
    with contextlib.suppress(TypeError, ValueError):
        if stored.kind == "c" and isinstance(value, list) and len(items) == 2:
            items = [complex(*map(float, items))]
    numbers = [float(item) if item in ("Infinity", "-Infinity") else item for item in items]
    numbers = [number for number in numbers if isinstance(number, int | float | complex) and number == number]
    if stored.kind in "iu":
        return [number for number in numbers if not isinstance(number, complex) and abs(number) != math.inf]
    return [np.asarray(number + 0.0)[()] for number in numbers]  # Python's own would be rounded to the stored dtype.


def _factor(key: str, value: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        (number,) = np.ravel(value)
        if math.isfinite(number := number if isinstance(number, np.float32) else float(number)):
            return number
    raise InvalidArgument(f"its {key}, {brief(value)}, is no finite number; raw=True gives the stored ones", "BAD_FILE")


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
