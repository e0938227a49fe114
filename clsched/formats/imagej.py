"""The calibration that ImageJ keeps in a TIFF's description, which is also how it saves signed 16-bit values."""

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from clsched.formats.decoded import Decoded, refuse_decoding
from clsched.formats.reader import Reader
from clsched.tensor import Array, TensorInfo

_DEGREES = {0: 1, 1: 2, 2: 3, 3: 4}  # Of ImageJ's functions that are polynomials, by their numbers.
_NO_FUNCTION = 20
_SIGNED = [-32768, 1]


def calibrated(reader: Reader, description: Mapping[str, Any]) -> Reader:
    """ImageJ calibrates only grey images of 8 and 16 bits."""
    function = description.get("cf", _NO_FUNCTION)
    if function == _NO_FUNCTION or reader.info.dtype not in (np.uint8, np.uint16):
        return reader
    refuse_decoding(reader, f"ImageJ shows its values through the unsupported calibration function {function}")
    with contextlib.suppress(KeyError, ValueError):
        terms = [float(description[f"c{power}"]) for power in range(_DEGREES[function] + 1)]
        clips = bool(description.get("zeroclip"))
        if len(terms) == 2 and not clips:
            reader.labelled(attrs={"add_offset": terms[0], "scale_factor": terms[1]})
        reader.decoder = partial(_decoded, terms=terms, clips=clips, unit=description.get("vunit"))
    return reader


def _decoded(stored: Reader, terms: list[float], clips: bool, unit: Any) -> Reader:
    def convert(numbers: Array) -> Array:
        values = np.polynomial.polynomial.polyval(numbers.astype(float), terms)
        return np.asarray(np.maximum(values, 0) if clips else values)

    dtype = np.int16 if terms == _SIGNED and stored.info.dtype == np.uint16 else np.float32
    reader = Decoded(stored, TensorInfo(stored.info.shape, dtype), convert, ("add_offset", "scale_factor"))
    return reader.labelled(attrs={"units": unit} if unit not in (None, "Gray Value") else None)
