"""Dtypes and conversions as the structs of lanes.cl and conversion.cl."""

import struct
from functools import cache

import ml_dtypes
import numpy as np

from clsched.compute import FLOAT32, FLOAT64, Conversion, Formula, is_float8, is_integer
from clsched.kernels.layout import Tables
from clsched.tensor import Array, DType

_BOOLEAN, _UNSIGNED, _SIGNED, _SMALL_FLOAT, _HALF_FLOAT, _BRAIN_FLOAT, _POWER_OF_TWO, _PLAIN_FLOAT = range(8)
_KINDS = {"float16": _HALF_FLOAT, "bfloat16": _BRAIN_FLOAT, "float8_e8m0fnu": _POWER_OF_TWO}


def bits_of(value: object, dtype: DType) -> int:
    return int(np.asarray(value).astype(dtype).view(f"u{dtype.itemsize}"))


def values_of(bits: Array, dtype: DType) -> Array:
    return bits.astype(f"u{dtype.itemsize}").view(dtype)


@cache
def pack_format(dtype: DType) -> bytes:
    width = 8 * dtype.itemsize
    if is_integer(dtype):
        sign = 1 << width - 1 if dtype.kind == "i" and width <= 16 else 0
        kind = {"b": _BOOLEAN, "u": _UNSIGNED, "i": _SIGNED}[dtype.kind]
        return struct.pack("=8I", kind, sign, 0, 0, bits_of((1 << 23) + sign, FLOAT32), 0, 0, 0)
    if width > 16:
        return struct.pack("=8I", _PLAIN_FLOAT, *[0] * 7)
    info, infinity = ml_dtypes.finfo(dtype), np.asarray(np.inf).astype(dtype)
    fields = 1 << width - 1, 32 - width, 23 - info.nmant, max(126 + info.minexp, 0) << 23
    specials = bits_of(info.max, dtype), bits_of(infinity, dtype) if np.isinf(infinity) else 0, bits_of(np.nan, dtype)
    return struct.pack("=8I", _KINDS.get(dtype.name, _SMALL_FLOAT), *fields, *specials)


def working_terms(conversion: Conversion, terms: Array) -> Array:
    """Terms as the conversion's kernel reads them."""
    with np.errstate(over="ignore"):
        return terms.astype(conversion.precision).astype(FLOAT64 if conversion.needs_float64 else FLOAT32)


def pack_conversion(conversion: Conversion, tables: Tables) -> bytes:
    start = tables.append(terms := working_terms(conversion, np.frombuffer(conversion.terms, conversion.precision)))
    if conversion.parameter is not None:
        tables.terms.append((start, conversion))
    formula = list(Formula).index(conversion.formula), conversion.needs_float64, conversion.saturates
    limits = [limit.tobytes() for limit in _limits(conversion.result, terms.dtype)]
    own = struct.pack("=3I8s8s3I", *formula, *limits, start, max(len(terms) // 2 - 1, 0), 0)
    return pack_format(conversion.source) + pack_format(conversion.result) + own


def _limits(result: DType, working: DType) -> Array:
    """The least and the greatest value of the working precision that the result can hold."""
    if is_float8(result):
        return np.array([ml_dtypes.finfo(result).min, ml_dtypes.finfo(result).max], result).astype(working)
    if result.kind not in "iu":
        return np.zeros(2, working)
    limits = np.array([np.iinfo(result).min, np.iinfo(result).max], object).astype(working)
    if int(limits[1]) > np.iinfo(result).max:
        limits[1] = np.nextafter(limits[1], working.type(0))
    return limits
