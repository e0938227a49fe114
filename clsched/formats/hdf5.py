"""HDF5 files, NeXus among them: their data sets, and the labels that scales and NXdata groups give those."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from clsched.formats.coordinates import listed_axis
from clsched.formats.disk import File
from clsched.formats.hdf5_datasets import Opener, dataset_reader
from clsched.formats.reader import Contents, Reader, Unsupported, label
from clsched.labels import MAX_ATTRS_BYTES, Attrs, Axis

_BOOKKEEPING = "DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST", "CLASS", "NAME"


def read_hdf5(contents: Contents, file: File) -> None:
    """Lists each object once, under a hard link if it has one. Its other names are aliases."""
    with Opener(file) as opener:
        h5py = opener.h5py
        seen: dict[object, str] = {}
        groups: dict[str, Attrs] = {}
        scales: dict[str, list[object]] = {}
        hard, soft = deque([("", file, "/")]), deque[tuple[str, File, str]]()
        while hard or soft:
            key, home, name = (hard or soft).popleft()
            with contents.member(key):
                home, node = opener.find(home, name)
                if (first := seen.setdefault(opener.identity(home, node), key)) != key:
                    contents.aliases[key] = first
                elif isinstance(node, h5py.Dataset):
                    attrs = _attrs(node)
                    contents.readers[key] = dataset_reader(opener, home, node).labelled(_axes(node, attrs), attrs)
                    with contextlib.suppress(OSError, RuntimeError, LookupError, TypeError, ValueError):
                        lists = node.attrs["DIMENSION_LIST"]
                        scales[key] = [len(refs) and opener.identity(home, node.file[refs[0]]) for refs in lists]
                elif isinstance(node, h5py.Group):
                    groups[key] = _attrs(node)
                    for child in _children(contents, key, node):
                        queue = hard if isinstance(node.get(child, getlink=True), h5py.HardLink) else soft
                        queue.append((f"{key}/{child}".lstrip("/"), home, f"{node.name}/{child}"))
    for key, identities in scales.items():
        _label_scales(contents, contents.readers[key], [seen.get(identity) for identity in identities])
    _label_nexus(contents, groups)


def _children(contents: Contents, key: str, group: Any) -> Iterator[str]:
    """h5py gives a name that is not UTF-8 as bytes, and cannot follow it."""
    for name in group:
        if isinstance(name, str):
            yield name
            continue
        with contents.member(f"{key}/{name.decode(errors='backslashreplace')}".lstrip("/")):
            raise Unsupported("its name is not UTF-8", "BAD_FILE")


def _attrs(node: Any) -> Attrs:
    attrs = {}
    for name in node.attrs:
        with contextlib.suppress(OSError, RuntimeError, TypeError, ValueError):
            stored = node.attrs.get_id(name)
            if name not in _BOOKKEEPING and math.prod(stored.shape) * stored.dtype.itemsize <= MAX_ATTRS_BYTES:
                attrs[name] = _plain(np.asarray(node.attrs[name]).tolist())
    return attrs


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _axes(dataset: Any, attrs: Attrs) -> list[Axis | None]:
    axes: list[Axis | None] = [None] * dataset.ndim
    with contextlib.suppress(TypeError, ValueError):  # Fiji and ilastik give the voxel's size so.
        sizes = attrs.get("element_size_um", [])[-dataset.ndim :]
        if 2 <= len(sizes) <= 3:
            axes[-len(sizes) :] = [
                label(n, s, 0, "micrometer") for n, s in zip("zyx"[-len(sizes) :], sizes, strict=True)
            ]
    with contextlib.suppress(OSError, RuntimeError, TypeError, ValueError):
        names = _plain(np.asarray(dataset.attrs.get("DIMENSION_LABELS", [])).tolist())
        for number, name in enumerate(names[: dataset.ndim]):
            old = axes[number] or Axis("unnamed")
            axes[number] = label(name, old.spacing, 0, old.unit) or axes[number]
    return axes


def _label_scales(contents: Contents, reader: Reader, keys: list[str | None]) -> None:
    reader.labelled(
        listed_axis(contents, key, old.name if old else key.rpartition("/")[2], size) if key else old
        for key, size, old in zip(keys, reader.info.shape, reader.axes, strict=False)
    )


def _label_nexus(contents: Contents, groups: dict[str, Attrs]) -> None:
    signals = {}
    # In older files the data set itself says that it is the signal.
    marked = dict(
        key.rpartition("/")[::2]
        for key, reader in contents.readers.items()
        if _one(reader.attrs.get("signal")) in (1, "1")
    )
    for key, attrs in groups.items():
        older = marked.get(key) if _one(attrs.get("NX_class")) == "NXdata" else None
        if isinstance(signal := _one(attrs.get("signal", older)), str):
            signals[key] = contents.resolve(f"{key}/{signal}")
            if reader := contents.readers.get(signals[key]):
                names = attrs.get("axes", reader.attrs.get("axes", []))
                names = names.replace(":", ",").split(",") if isinstance(names, str) else names
                if isinstance(names, Sequence) and len(names) == reader.info.ndim:
                    reader.labelled(
                        old if name == "." else listed_axis(contents, f"{key}/{name}", name, size)
                        for name, size, old in zip(names, reader.info.shape, reader.axes, strict=True)
                    )
    # Each group may name its default child, and that chain ends at the data to plot.
    key = ""
    for _ in groups:
        if key in signals or not isinstance(child := _one(groups.get(key, {}).get("default")), str):
            break
        key = contents.resolve(f"{key}/{child}")
    contents.default = signals.get(key) if len(signals) != 1 else next(iter(signals.values()))


def _one(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
