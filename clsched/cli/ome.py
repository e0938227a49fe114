"""Writes Zarr and OME-TIFF, the two outputs that keep a tensor's labels."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clsched.cli.attrs import moved
from clsched.cli.terminal import note
from clsched.errors import InvalidArgument
from clsched.formats.ome_tiff import NAMESPACE
from clsched.formats.zarr import AXES_ATTRIBUTE
from clsched.labels import Attrs, Axes, Axis, axes_json
from clsched.limits import GIB, MIB
from clsched.netcdf import for_xarray
from clsched.tensor import Array, TensorInfo
from clsched.units import KINDS, SYMBOLS, Kind, kind_of, kinds_of, ome_unit, unit_name

_CHUNK_BYTES = 2 * MIB
_TIFF_DTYPES = (
    "bool",
    "int8",
    "int16",
    "int32",
    "uint8",
    "uint16",
    "uint32",
    "float32",
    "float64",
    "complex64",
    "complex128",
)
_RANKS = {"time": 0, "channel": 1, None: 1, "space": 2}  # OME-Zarr's order of the types of axes.
_KIND_OF_LETTER = {letter.upper(): kind for kind, letters in KINDS.items() for letter in letters}
_KIND_OF_LETTER["S"] = "channel"  # OME-TIFF calls a pixel's colours its samples.


class Labelled(NamedTuple):
    array: Array
    axes: Axes
    attrs: Attrs


def write_zarr(path: Path, tensor: Labelled, *, demanded: bool) -> Array:
    """OME-Zarr 0.5 if the axes allow it, and otherwise a plain array. Gives the array as it was written.

    If OME-Zarr is demanded, axes with no label get names, flipped ones are reversed, and all are put in its order.
    """
    import zarr

    array, axes, attrs = _arranged(tensor) if demanded else tensor
    names, attrs = [axis and axis.name for axis in axes], for_xarray(attrs, array.dtype.kind)
    options: dict[str, Any] = {"data": array, "chunks": _chunks(array, axes), "dimension_names": names or None}
    own: Any = {AXES_ATTRIBUTE: axes_json(axes)} if any(axes) else {}
    if labels := _as_ome(axes):
        attrs |= {} if all(axis.placed for axis in labels) else own  # OME-Zarr gives every axis positions.
        level = [
            {"type": "scale", "scale": [axis.spacing for axis in labels]},
            {"type": "translation", "translation": [axis.origin for axis in labels]},
        ]
        image = {
            "name": "image",
            "axes": list(map(_described, labels, kinds_of(labels))),
            "datasets": [{"path": "0", "coordinateTransformations": level}],
        }
        ome: Any = {"version": "0.5", "multiscales": [image]}
        zarr.create_group(path, zarr_format=3, attributes={"ome": ome}).create_array("0", attributes=attrs, **options)
    elif demanded:
        raise InvalidArgument(
            "OME-Zarr needs two or three axes of space, and at most one of time and one other, "
            f"but the axes are {names}; write a plain .zarr"
        )
    else:
        zarr.create_array(path, zarr_format=3, attributes=attrs | own, **options)
    return array


def _described(axis: Axis, kind: Kind | None) -> dict[str, str]:
    fields = {"name": axis.name, "type": kind, "unit": unit_name(axis.unit)}
    return {key: value for key, value in fields.items() if value}


def _as_ome(axes: Axes) -> list[Axis]:
    """The axes, if OME-Zarr can have them in this order."""
    labels = [axis for axis in axes if axis]
    ranks = [_RANKS[kind] for kind in kinds_of(labels)]
    valid = ranks == sorted(ranks) and ranks.count(1) <= 1 and ranks.count(2) >= 2
    return labels if valid and len(labels) == len(axes) else []


def _arranged(tensor: Labelled) -> Labelled:
    free = [name for name in "tczyx" if name not in [axis.name.lower() for axis in tensor.axes if axis]]
    labels = [axis or Axis(free.pop()) for axis in reversed(tensor.axes)][::-1]
    kinds = kinds_of(labels)
    order = sorted(range(len(labels)), key=lambda a: _RANKS[kinds[a]])
    if (axes := tuple(labels[a] for a in order)) != tensor.axes and _as_ome(axes):
        note(
            f"OME-Zarr has named axes in the order time, channel, space, so these are {', '.join(a.name for a in axes)}"
        )
    array, attrs = tensor.array.transpose(order), tensor.attrs
    # neuroglancer refuses a negative scale. Reversing such an axis leaves every sample where it lies in space.
    flipped = [number for number, axis in enumerate(axes) if axis.spacing < 0 and kind_of(axis) != "channel"]
    rising = tuple(_rising(axis, size) for axis, size in zip(axes, array.shape, strict=True))
    return Labelled(np.flip(array, tuple(flipped)), rising, moved(attrs, axes, rising) if flipped else attrs)


def _rising(axis: Axis, size: int) -> Axis:
    """Channels lie nowhere, and keep the order of their names."""
    if axis.spacing > 0:
        return axis
    return Axis(axis.name) if kind_of(axis) == "channel" else axis.sampled(size - 1, -1)


def _chunks(array: Array, axes: Axes) -> tuple[int, ...]:
    """About as long along each axis, so that a plane across any of them reads little. Times and channels lie apart."""
    apart = [kind_of(axis) in ("time", "channel") and a < array.ndim - 2 for a, axis in enumerate(axes)]
    chunk = [1 if alone else max(size, 1) for size, alone in zip(array.shape, apart, strict=True)]
    while math.prod(chunk) * array.itemsize > _CHUNK_BYTES:
        longest = chunk.index(max(chunk))
        chunk[longest] = -(-chunk[longest] // 2)
    return tuple(chunk)


def check_tiff(info: TensorInfo) -> None:
    if info.dtype.name not in _TIFF_DTYPES:
        raise InvalidArgument(f"OME-TIFF cannot hold {info.dtype}; give --dtype, or write a .zarr")
    if not info.size or not 2 <= info.ndim - (info.ndim == 6 and info.shape[-1] in (3, 4)) <= 5:
        raise InvalidArgument(f"OME-TIFF holds 2 to 5 axes that are not empty, and the result is {info}; write a .zarr")


def write_tiff(path: Path, tensor: Labelled) -> None:
    """The array keeps its order, so a plane's two axes are OME's Y and X whatever their names.

    OME has no flipped axes and no other names, so the labels themselves also go in an annotation.
    """
    import tifffile

    array, axes, attrs = tensor
    last = axes[-1]
    has_colours = kind_of(last) == "channel" or bool(last and last.name == "s")
    coloured = array.ndim == 6 or (array.ndim > 2 and array.shape[-1] in (3, 4) and has_colours)
    letters = _leading_letters(axes[: -2 - coloured]) + "YX" + "S" * coloured
    if any(kind_of(axis) not in (None, _KIND_OF_LETTER[letter]) for letter, axis in zip(letters, axes, strict=True)):
        ours = ", ".join(axis.name if axis else "-" for axis in axes)
        note(f"other programs will take the axes {ours} for OME's {letters}; --permute can put y and x last")

    own = {"shape": array.shape, "axes": axes_json(axes), "attrs": attrs}
    metadata: dict[str, Any] = {"axes": letters, "MapAnnotation": {"Namespace": NAMESPACE, "labels": json.dumps(own)}}
    for letter, axis in zip(letters, axes, strict=True):
        if axis and (unit := ome_unit(axis, _KIND_OF_LETTER[letter])):
            field = "TimeIncrement" if letter == "T" else f"PhysicalSize{letter}"
            metadata |= {field: abs(axis.spacing), f"{field}Unit": SYMBOLS[unit]}
    names = attrs.get("channels")
    if "C" in letters and isinstance(names, list) and len(names) == array.shape[letters.index("C")] and all(names):
        metadata["Channel"] = {"Name": names}
    if photometric := attrs.get("photometric"):
        note(f"the values are as stored, and only clsched will know that their colours are {photometric!r}")
    options: dict[str, Any] = {"photometric": "rgb" if coloured else "minisblack", "metadata": metadata}
    tifffile.imwrite(path, array, ome=True, bigtiff=array.nbytes > 3 * GIB, **options)


def _leading_letters(axes: Axes) -> str:
    """OME's letter for each axis before the planes: that of its kind if it is free, and otherwise any that is."""
    free, letters = ["T", "C", "Z"], [""] * len(axes)
    for number, axis in reversed(list(enumerate(axes))):
        if fitting := [letter for letter in free if _KIND_OF_LETTER[letter] == kind_of(axis)]:
            letters[number] = free.pop(free.index(fitting[0]))
    return "".join([letter or free.pop() for letter in reversed(letters)][::-1])
