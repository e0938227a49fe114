"""Writes Zarr and OME-TIFF, the two outputs that keep a tensor's labels."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clsched.boxes import cells, run_shape
from clsched.errors import InvalidArgument
from clsched.formats.ome_tiff import NAMESPACE
from clsched.formats.ome_zarr import RANKS, arrangement, image_metadata
from clsched.formats.reader import Reader, slices
from clsched.formats.zarr import AXES_ATTRIBUTE
from clsched.labels import Attrs, Axes, Axis, axes_json
from clsched.limits import GIB, MIB
from clsched.netcdf import for_xarray
from clsched.tensor import Array, Shape, TensorInfo
from clsched.units import KINDS, SYMBOLS, kind_of, kinds_of, ome_unit
from clsched.view import whole_box

Note = Callable[[str], object]
"""Tells the user of something that the output cannot keep."""

_CHUNK_BYTES, _PIECE_BYTES = 2 * MIB, 16 * MIB
_TIFF_DTYPES = tuple(map(np.dtype, ("?", "i1", "i2", "i4", "u1", "u2", "u4", "f4", "f8", "c8", "c16")))
_KIND_OF_LETTER = {letter.upper(): kind for kind, letters in KINDS.items() for letter in letters}
_KIND_OF_LETTER["S"] = "channel"  # OME-TIFF calls a pixel's colours its samples.


class Labelled(NamedTuple):
    values: Any
    """An array, or a lazy tensor."""
    axes: Axes
    attrs: Attrs


def pieces(values: Reader, unit: Shape = ()) -> Iterator[tuple[tuple[slice, ...], Array]]:
    """The index and the values of each piece, in row-major order. A piece is made of whole units."""
    whole, most = whole_box(values.info.shape), _PIECE_BYTES // values.info.dtype.itemsize
    for box in cells(whole, run_shape(values.info.shape, most, unit), whole):
        yield slices(box), values.read(box)


def write_zarr(path: Path, values: Reader, axes: Axes, attrs: Attrs) -> None:
    """OME-Zarr 0.5 if the axes allow it, and otherwise a plain array."""
    import zarr

    info, names = values.info, [axis and axis.name for axis in axes] or None
    attrs, chunks = for_xarray(attrs, info.dtype.kind), _chunks(info, axes)
    options: dict[str, Any] = {"shape": info.shape, "dtype": info.dtype, "chunks": chunks, "dimension_names": names}
    own: Any = {AXES_ATTRIBUTE: axes_json(axes)} if any(axes) else {}
    if labels := _as_ome(axes):
        attrs |= {} if all(axis.placed for axis in labels) else own  # OME-Zarr gives every axis positions.
        ome = image_metadata({"0": labels}, kinds_of(labels), name="image")
        group = zarr.create_group(path, zarr_format=3, attributes={"ome": ome})
        array = group.create_array("0", attributes=attrs, **options)
    else:
        array = zarr.create_array(path, zarr_format=3, attributes=attrs | own, **options)
    for index, piece in pieces(values, chunks):
        array[index] = piece


def _as_ome(axes: Axes) -> list[Axis]:
    """The axes, if OME-Zarr can have them in this order."""
    labels = [axis for axis in axes if axis]
    ranks = [RANKS[kind] for kind in kinds_of(labels)]
    valid = ranks == sorted(ranks) and ranks.count(1) <= 1 and ranks.count(2) >= 2
    return labels if valid and len(labels) == len(axes) else []


def as_image(tensor: Labelled, note: Note) -> Labelled:
    """Axes with no label get names, flipped ones are reversed, and all are put in OME-Zarr's order."""
    values, given, attrs = tensor
    free = [name for name in "tczyx" if name not in [axis.name.lower() for axis in given if axis]]
    labels = [axis or Axis(free.pop()) for axis in reversed(given)][::-1]
    index, order, axes = arrangement(values.shape, labels, kinds_of(labels))
    names, before = [axis.name for axis in axes], tuple(labels[number] for number in order)
    if not _as_ome(axes):
        raise InvalidArgument(
            "OME-Zarr needs two or three axes of space, and at most one of time and one other, "
            f"but the axes are {names}; write a plain .zarr"
        )
    if before != given:
        note(f"OME-Zarr has named axes in the order time, channel, space, so these are {', '.join(names)}")
    if any(part.step for part in index):
        values, attrs = values[index], moved(attrs, before, axes)
    return Labelled(values if order == sorted(order) else values.transpose(order), axes, attrs)


def moved(attrs: Attrs, before: Axes, after: Axes) -> Attrs:
    """The attrs of a tensor whose values have changed places. Its axes have taken over the voxel's size."""
    affine = _moved_affine(attrs.get("affine"), before, after)
    others = {key: value for key, value in attrs.items() if key not in ("affine", "element_size_um")}
    return others | ({"affine": affine} if affine else {})


def _moved_affine(affine: Any, before: Axes, after: Axes) -> list[list[float]] | None:
    """An affine takes the indices along x, y and z, in the order in which those axes stand, to a place in the world."""
    old, new = ([a for a in axes if a and a.placed and a.name in ("x", "y", "z")] for axes in (before, after))
    with contextlib.suppress(TypeError, ValueError):
        if len(old) == len(new) == 3 and np.shape(affine) == (4, 4):
            to_old = np.diag([0, 0, 0, 1.0])
            for row, was in enumerate(old):
                now = new[column := [axis.name for axis in new].index(was.name)]
                to_old[row, [column, 3]] = now.spacing / was.spacing, (now.origin - was.origin) / was.spacing
            return [list(map(float, row)) for row in np.array(affine, float) @ to_old]
    return None


def _chunks(info: TensorInfo, axes: Axes) -> tuple[int, ...]:
    """About as long along each axis, so that a plane across any of them reads little. Times and channels lie apart."""
    apart = [kind_of(axis) in ("time", "channel") and a < info.ndim - 2 for a, axis in enumerate(axes)]
    chunk = [1 if alone else max(size, 1) for size, alone in zip(info.shape, apart, strict=True)]
    while math.prod(chunk) * info.dtype.itemsize > _CHUNK_BYTES:
        longest = chunk.index(max(chunk))
        chunk[longest] = -(-chunk[longest] // 2)
    return tuple(chunk)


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
        note(f"other programs will take the axes {ours} for OME's {letters}; --permute can put y and x last")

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
    data: Iterator[Any] = (piece.tobytes() for _, piece in pieces(values))
    if info.dtype == np.bool_:  # tifffile packs bits only a whole plane at a time.
        cell = (1,) * (info.ndim - 2) + info.shape[-2:]
        data = (plane for _, piece in pieces(values, cell) for plane in piece.reshape(-1, *cell[-2:]))
    tifffile.imwrite(path, data, ome=True, **options)


def _leading_letters(axes: Axes) -> str:
    """OME's letter for each axis before the planes: that of its kind if it is free, and otherwise any that is."""
    free, letters = ["T", "C", "Z"], [""] * len(axes)
    for number, axis in reversed(list(enumerate(axes))):
        if fitting := [letter for letter in free if _KIND_OF_LETTER[letter] == kind_of(axis)]:
            letters[number] = free.pop(free.index(fitting[0]))
    return "".join([letter or free.pop() for letter in reversed(letters)][::-1])
