"""OME-TIFF."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from clsched.errors import InvalidArgument
from clsched.formats.ome_tiff import NAMESPACE
from clsched.formats.reader import Reader
from clsched.formats.writers.output import pieces_of
from clsched.images import Note
from clsched.labels import Attrs, Axes, axes_json
from clsched.limits import GIB
from clsched.tensor import TensorInfo
from clsched.units import KINDS, SYMBOLS, kind_of, ome_unit

_TIFF_DTYPES = tuple(map(np.dtype, ("?", "i1", "i2", "i4", "u1", "u2", "u4", "f4", "f8", "c8", "c16")))
_KIND_OF_LETTER = {letter.upper(): kind for kind, letters in KINDS.items() for letter in letters}
_KIND_OF_LETTER["S"] = "channel"  # OME-TIFF calls a pixel's colours its samples.


def _may_be_coloured(info: TensorInfo) -> bool:
    """tifffile garbles colours of one bit."""
    return info.ndim > 2 and info.shape[-1] in (3, 4) and info.dtype != np.bool_


def check_tiff(info: TensorInfo) -> None:
    if info.dtype not in _TIFF_DTYPES:
        raise InvalidArgument(f"OME-TIFF cannot hold {info.dtype}; give --dtype, or write a .zarr")
    if not info.size or not 2 <= info.ndim - (info.ndim == 6 and _may_be_coloured(info)) <= 5:
        raise InvalidArgument(f"OME-TIFF holds 2 to 5 axes that are not empty, and the result is {info}; write a .zarr")


def write_tiff(path: Path, values: Reader, axes: Axes, attrs: Attrs, note: Note) -> None:
    """The array keeps its order, so a plane's two axes are OME's Y and X whatever their names.

    OME has no flipped axes and no other names, so the labels themselves also go in an annotation.
    """
    import tifffile

    info, last = values.info, axes[-1]
    has_colours = kind_of(last) == "channel" or bool(last and last.name == "s")
    coloured = info.ndim == 6 or (has_colours and _may_be_coloured(info))
    letters = _leading_letters(axes[: -2 - coloured]) + "YX" + "S" * coloured
    if any(kind_of(axis) not in (None, _KIND_OF_LETTER[letter]) for letter, axis in zip(letters, axes, strict=True)):
        ours = ", ".join(axis.name if axis else "-" for axis in axes)
        note(f"other programs will take the axes {ours} for OME's {letters}; permute them to put y and x last")

    own = {"shape": info.shape, "axes": axes_json(axes), "attrs": attrs}
    metadata: dict[str, Any] = {"axes": letters, "MapAnnotation": {"Namespace": NAMESPACE, "labels": json.dumps(own)}}
    for letter, axis in zip(letters, axes, strict=True):
        if axis and (unit := ome_unit(axis, _KIND_OF_LETTER[letter])):
            field = "TimeIncrement" if letter == "T" else f"PhysicalSize{letter}"
            metadata |= {field: abs(axis.spacing), f"{field}Unit": SYMBOLS[unit]}
    names = attrs.get("channels")
    if "C" in letters and isinstance(names, list) and len(names) == info.shape[letters.index("C")] and all(names):
        metadata["Channel"] = {"Name": names}
    if photometric := attrs.get("photometric"):
        note(f"the values are as stored, and only clsched will know that their colours are {photometric!r}")
    options: dict[str, Any] = {"photometric": "rgb" if coloured else "minisblack", "metadata": metadata}
    options |= {"shape": info.shape, "dtype": info.dtype, "bigtiff": info.nbytes > 3 * GIB}
    data: Iterator[Any] = (piece.tobytes() for _, piece in pieces_of(values))
    if info.dtype == np.bool_:  # tifffile packs bits only a whole plane at a time.
        cell = (1,) * (info.ndim - 2) + info.shape[-2:]
        data = (plane for _, piece in pieces_of(values, cell) for plane in piece.reshape(-1, *cell[-2:]))
    tifffile.imwrite(path, data, ome=True, **options)


def _leading_letters(axes: Axes) -> str:
    """OME's letter for each axis before the planes: that of its kind if it is free, and otherwise any that is."""
    free, letters = ["T", "C", "Z"], [""] * len(axes)
    for number, axis in reversed(list(enumerate(axes))):
        if fitting := [letter for letter in free if _KIND_OF_LETTER[letter] == kind_of(axis)]:
            letters[number] = free.pop(free.index(fitting[0]))
    return "".join([letter or free.pop() for letter in reversed(letters)][::-1])
