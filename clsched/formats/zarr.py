"""Zarr stores of version 2 and 3, in a folder or a zip file: their arrays, and the labels that OME-Zarr gives them."""

import contextlib
import json
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

from clsched.errors import Error
from clsched.formats.archive import Archive
from clsched.formats.coordinates import listed_axis
from clsched.formats.disk import File
from clsched.formats.reader import MAX_HEADER_BYTES, Contents, Reader, label, library
from clsched.formats.zarr_trees import Folder, Tree, Zipped, joined
from clsched.labels import Axis
from clsched.units import KINDS, kind_of

MARKERS = "zarr.json", ".zarray", ".zgroup"

AXES_ATTRIBUTE = "clsched_axes"
"""Where the commands keep the labels of an array that cannot be OME-Zarr."""

_MAX_COORDINATE_ARRAYS = _MAX_COORDINATE_CHUNKS = 64  # They are read with the header, which must stay quick.
_BAD_LABELS = LookupError, TypeError, ValueError, AttributeError  # They cost no data.


def read_folder(contents: Contents, path: Path) -> None:
    _read(contents, Folder(contents.disk, path))
    if reader := contents.readers.get(""):  # It may be one level of an image, whose labels lie in the folder above.
        with contextlib.suppress(OSError, Error, *_BAD_LABELS):
            _, attrs = _node(Folder(contents.disk, path.absolute().parent), "") or ({}, {})
            _label_levels(Contents(contents.disk, contents.name, {path.name: reader}), "", attrs.get("ome", attrs))


def read_zip(contents: Contents, file: File) -> None:
    _read(contents, Zipped(Archive(file), MARKERS))


def _read(contents: Contents, tree: Tree) -> None:
    """zarr's own listing stops at the first array that it cannot open, and follows links in circles."""
    for module in ("zarr", "imagecodecs"):
        library(module, contents.disk)
    from clsched.formats.zarr_arrays import ZarrArray

    def array(key: str, metadata: dict[str, Any], attrs: dict[str, Any]) -> Reader:
        reader: Reader = ZarrArray(tree, key, metadata, contents.name)
        names = metadata.get("dimension_names") or attrs.pop("_ARRAY_DIMENSIONS", None)
        if names and metadata["zarr_format"] == 2 and (fill := metadata.get("fill_value")) is not None:
            attrs.setdefault("_FillValue", fill)  # In version 2, xarray keeps its mark of missing values there.
        with contextlib.suppress(TypeError):
            reader.labelled(map(label, names))
        with contextlib.suppress(TypeError):
            reader.labelled([axis and label(**axis) for axis in attrs.pop(AXES_ATTRIBUTE, None)])
        return reader.labelled(attrs=attrs)

    groups, seen, listed = {}, dict[object, str](), list[str]()
    pending = deque([""])
    while pending:
        with contents.member(key := pending.popleft()):
            if (node := _node(tree, key)) is None:
                if not key:
                    raise ValueError(f"it has none of the files {', '.join(MARKERS)}, so it is not a Zarr store")
            elif (first := seen.setdefault(tree.identity(key), key)) != key:
                contents.aliases[key] = first
            elif "shape" in node[0]:
                contents.add(key, partial(array, key, *node))
            else:
                groups[key] = node[1]
                pending += [joined(key, name) for name in tree.names(key)]
                with contextlib.suppress(*_BAD_LABELS):
                    listed += [joined(key, name) for name in node[0]["consolidated_metadata"]["metadata"]]
    for key in listed:
        if contents.resolve(key) not in groups:
            _expect(contents, contents.resolve(key), "consolidated")
    _label_coordinates(contents)
    finest = {}
    for key, attrs in groups.items():
        with contextlib.suppress(*_BAD_LABELS):
            finest[key] = _label_levels(contents, key, attrs.get("ome", attrs))[0]
    # With no key, the image at the root is meant, or else the only one. Its segmentations are not the image.
    images = [level for key, level in finest.items() if "labels" not in key.split("/")]
    contents.default = finest.get("", images[0] if len(images) == 1 else None)


def _expect(contents: Contents, key: str, kind: str) -> None:
    if key not in contents.readers and key not in contents.refused:
        with contents.member(key):
            raise ValueError(f"the {kind} metadata names it, but it is missing")


def _label_coordinates(contents: Contents) -> None:
    """xarray keeps an axis's positions in an array of the axis's name, beside the data."""
    found: dict[tuple[str, int], Axis | None] = {}

    def placed(group: str, axis: Axis | None, size: int) -> Axis | None:
        if axis is None or axis != Axis(axis.name):
            return axis
        listing = contents.readers.get(key := joined(group, axis.name))
        cheap = listing and listing.info.ndim == 1 and size <= _MAX_COORDINATE_CHUNKS * listing.chunk[0]
        if cheap and (key, size) not in found and len(found) < _MAX_COORDINATE_ARRAYS:
            found[key, size] = listed_axis(contents, key, axis.name, size)
        return found.get((key, size), axis)

    for key, reader in contents.readers.items():
        reader.labelled(map(partial(placed, key.rpartition("/")[0]), reader.axes, reader.info.shape))


def _node(tree: Tree, key: str) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """The metadata and the attributes of an array or a group."""

    def document(name: str) -> Any:
        text = tree.header(joined(key, name), MAX_HEADER_BYTES)
        return None if text is None else json.loads(text)

    if (metadata := document("zarr.json")) is not None:
        return metadata, dict(metadata.pop("attributes", None) or {})
    if (metadata := document(".zarray") or document(".zgroup")) is not None:
        return metadata, dict(document(".zattrs") or {})
    return None


def _label_levels(contents: Contents, group: str, ome: dict[str, Any]) -> list[str]:
    """Gives the keys of the levels of a group's image, the finest first."""
    keys, attrs = [], {}
    with contextlib.suppress(*_BAD_LABELS):
        attrs = {"channels": [channel["label"] for channel in ome["omero"]["channels"]]}
    for image in ome["multiscales"]:
        axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in image.get("axes", "tczyx")]
        for level in image["datasets"]:
            keys.append(key := contents.resolve(joined(group, level["path"])))
            _expect(contents, key, "OME")
            if reader := contents.readers.get(key):
                with contextlib.suppress(*_BAD_LABELS):
                    steps = [*level.get("coordinateTransformations", []), *image.get("coordinateTransformations", [])]
                    reader.labelled([_axis(axis, number, steps) for number, axis in enumerate(axes)], attrs)
    return keys


def _axis(axis: dict[str, Any], number: int, steps: list[dict[str, Any]]) -> Axis | None:
    spacing, origin = 1.0, 0.0
    for step in steps:
        if "scale" in step:
            spacing, origin = spacing * step["scale"][number], origin * step["scale"][number]
        if "translation" in step:
            origin += step["translation"][number]
    named = label(axis["name"], spacing, origin, axis.get("unit"))
    # A label has no type, so its name must tell.
    if (kind := axis.get("type")) in ("time", "channel") and kind_of(named) != kind:
        return label(KINDS[kind], spacing, origin, axis.get("unit"))
    return named
