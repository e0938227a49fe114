"""Zarr stores of version 2 and 3, in a folder or a zip file: their groups and arrays."""

import contextlib
import json
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

from clsched.errors import Error, NotFound
from clsched.formats.archive import Archive
from clsched.formats.buckets import Bucket
from clsched.formats.coordinates import listed_axis
from clsched.formats.decoded import follow_conventions
from clsched.formats.disk import File
from clsched.formats.ome_zarr import BAD_LABELS, label_levels
from clsched.formats.reader import MAX_HEADER_BYTES, FileTensors, Reader, joined, own_axis, unplaced
from clsched.formats.zarr_trees import Folder, Tree, Zipped
from clsched.labels import Axis

MARKERS = "zarr.json", ".zarray", ".zgroup"

AXES_ATTRIBUTE = "clsched_axes"
"""Where the commands keep labels that OME-Zarr cannot hold."""

_MAX_COORDINATE_ARRAYS = _MAX_COORDINATE_CHUNKS = 64  # They are read with the header, which must stay quick.
_MAX_LEVEL_DEPTH = 3


def read_folder(contents: FileTensors, path: Path) -> None:
    _read(contents, Folder(contents.disk, path), path.absolute())


def read_zip(contents: FileTensors, file: File) -> None:
    _read(contents, Zipped(Archive(file), MARKERS))


def read_bucket(contents: FileTensors, bucket: Bucket) -> None:
    if not _node(bucket, ""):
        raise NotFound(f"there is no Zarr store at {contents.name}, and only those are read by URL", "NO_SUCH_FILE")
    _read(contents, bucket)


def _label_lone_level(contents: FileTensors, path: Path) -> bool:
    """Gives whether an array is one level of an image, whose labels lie in a group above it."""
    for height, parent in enumerate(path.parents[:_MAX_LEVEL_DEPTH]):
        watching = contents.disk.for_labels() if height else contextlib.nullcontext()
        with watching, contextlib.suppress(OSError, Error, *BAD_LABELS):
            if (node := _node(Folder(contents.disk, parent), "")) is None:
                break
            key = path.relative_to(parent).as_posix()
            above = FileTensors(contents.disk, contents.name, readers={key: contents.readers[""]})
            if key in label_levels(above, "", node[1]):
                return True
    return False


def _read(contents: FileTensors, tree: Tree, folder: Path | None = None) -> None:
    """zarr's own listing stops at the first array that it cannot open, and follows links in circles."""
    for module in ("zarr", "imagecodecs", "tensorstore"):
        contents.disk.library(module)
    from clsched.formats.zarr_arrays import ZarrArray

    fills: dict[str, tuple[Any, dict[str, Any]]] = {}
    own_axes: dict[str, list[Axis | None]] = {}

    def array(key: str, metadata: dict[str, Any], attrs: dict[str, Any]) -> Reader:
        reader: Reader = ZarrArray(tree, key, metadata, contents.name)
        names = metadata.get("dimension_names") or attrs.pop("_ARRAY_DIMENSIONS", None)
        if names and metadata["zarr_format"] == 2 and metadata.get("fill_value") is not None:
            fills[key] = metadata["fill_value"], attrs
        with contextlib.suppress(TypeError):
            reader.labelled(map(unplaced, names))
        with contextlib.suppress(TypeError):
            own_axes[key] = list(map(own_axis, attrs.pop(AXES_ATTRIBUTE, None)))
        follow_conventions(reader, attrs)
        return reader.labelled(attrs=attrs)

    groups, seen, listed = {}, dict[object, str](), list[str]()
    pending, is_remote = deque([""]), isinstance(tree, Bucket)
    if is_remote and (text := tree.header(".zmetadata", MAX_HEADER_BYTES)):
        listed += {name.rpartition("/")[0] for name in json.loads(text)["metadata"]} - {""}
    while pending:
        with contents.member(key := pending.popleft()):
            if (node := _node(tree, key)) is None:
                if not key:
                    raise ValueError(f"it has none of the files {', '.join(MARKERS)}, so it is not a Zarr store")
            elif (first := seen.setdefault(tree.place(key), key)) != key:
                contents.aliases[key] = first
            elif "shape" in node[0]:
                contents.add(key, array, key, *node)
            else:
                groups[key], prefix = node[1], f"{key}/".lstrip("/")
                with contextlib.suppress(*BAD_LABELS):
                    listed += [joined(key, name) for name in node[0]["consolidated_metadata"]["metadata"]]
                known = [name.removeprefix(prefix) for name in listed if name.startswith(prefix)] if is_remote else []
                pending += [joined(key, name) for name in tree.children(key, node[1], known)]
    for key in listed:
        if contents.resolve(key) not in groups:
            contents.expect(contents.resolve(key), "the consolidated metadata")
    finest, levels = {}, {""} if "" in contents.readers and folder and _label_lone_level(contents, folder) else set()
    for key, attrs in groups.items():
        with contextlib.suppress(*BAD_LABELS):
            levels.update(keys := label_levels(contents, key, attrs))
            finest[key] = keys[0]
    for key in fills.keys() - levels:
        _mark_missing(contents.readers[key], *fills[key])
    _label_coordinates(contents)
    for key, axes in own_axes.items():
        contents.readers[key].labelled(axes)
    # With no key, the image at the root is meant, or else the only one. Its segmentations are not the image.
    images = [level for key, level in finest.items() if "labels" not in key.split("/")]
    contents.default = finest.get("", images[0] if len(images) == 1 else None)


def _mark_missing(reader: Reader, fill: Any, attrs: dict[str, Any]) -> None:
    """In version 2, xarray keeps its mark of missing values as the fill value. An image's fill value is just black."""
    with contextlib.suppress(TypeError, ValueError):
        fill = float(reader.info.dtype.type(fill)) if reader.info.dtype.kind == "f" else fill
    follow_conventions(reader, attrs := {"_FillValue": fill} | attrs)
    reader.labelled(attrs={"_FillValue": attrs["_FillValue"]})


def _label_coordinates(contents: FileTensors) -> None:
    """xarray keeps an axis's positions in an array of the axis's name, beside the data."""
    found: dict[tuple[str, int], Axis | None] = {}

    def placed(group: str, axis: Axis | None, size: int) -> Axis | None:
        if axis is None or axis.placed:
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
