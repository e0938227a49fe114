"""Zarr stores of version 2 and 3, in a folder or a zip file: their arrays, and the labels that OME-Zarr gives them."""

import contextlib
import json
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

from clsched.formats.archive import Archive
from clsched.formats.disk import File
from clsched.formats.reader import MAX_HEADER_BYTES, Contents, Reader, label, library
from clsched.formats.zarr_trees import Folder, Tree, Zipped, joined
from clsched.labels import Axis

MARKERS = "zarr.json", ".zarray", ".zgroup"

AXES_ATTRIBUTE = "clsched_axes"
"""Where the commands keep the labels of an array that cannot be OME-Zarr."""


def read_folder(contents: Contents, path: Path) -> None:
    _read(contents, Folder(contents.disk, path))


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
        with contextlib.suppress(TypeError):
            reader.labelled(map(label, names))
        with contextlib.suppress(TypeError):
            reader.labelled([axis and label(**axis) for axis in attrs.pop(AXES_ATTRIBUTE, None)])
        return reader.labelled(attrs=attrs)

    groups, seen = {}, dict[object, str]()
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
    for key, attrs in groups.items():
        with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):  # Bad labels cost no data.
            _label_levels(contents, key, attrs.get("ome", attrs))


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


def _label_levels(contents: Contents, group: str, ome: dict[str, Any]) -> None:
    """The finest level of the image at the root is what is meant when no key is given."""
    for image in ome["multiscales"]:
        axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in image.get("axes", "tczyx")]
        for level in image["datasets"]:
            key = contents.resolve(joined(group, level["path"]))
            if key not in contents.readers and key not in contents.refused:
                with contents.member(key):
                    raise ValueError("the OME metadata names it, but it is missing")
            if not group and contents.default is None:
                contents.default = key
            if reader := contents.readers.get(key):
                steps = [*level.get("coordinateTransformations", []), *image.get("coordinateTransformations", [])]
                reader.labelled([_axis(axis, number, steps) for number, axis in enumerate(axes)])


def _axis(axis: dict[str, Any], number: int, steps: list[dict[str, Any]]) -> Axis | None:
    spacing, origin = 1.0, 0.0
    for step in steps:
        if "scale" in step:
            spacing, origin = spacing * step["scale"][number], origin * step["scale"][number]
        if "translation" in step:
            origin += step["translation"][number]
    return label(axis["name"], spacing, origin, axis.get("unit"))
