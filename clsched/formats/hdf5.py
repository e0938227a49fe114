"""HDF5 files, netCDF-4, NeXus and Imaris among them: their groups, data sets and attributes."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from clsched.formats.decoded import follow_conventions
from clsched.formats.disk import File
from clsched.formats.hdf5_datasets import Opener, dataset_reader
from clsched.formats.hdf5_labels import label_imaris, label_nexus, label_scales, own_axes
from clsched.formats.reader import FileTensors, Reader, Unsupported, joined
from clsched.labels import MAX_ATTRS_BYTES, Attrs
from clsched.netcdf import PACKING_ATTRS

_BOOKKEEPING = "DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST", "CLASS", "NAME"


def read_hdf5(contents: FileTensors, file: File) -> None:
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
                    contents.readers[key] = _dataset(opener, home, node)
                    with contextlib.suppress(OSError, RuntimeError, LookupError, TypeError, ValueError):
                        lists = node.attrs["DIMENSION_LIST"]
                        scales[key] = [len(refs) and opener.identity(home, node.file[refs[0]]) for refs in lists]
                elif isinstance(node, h5py.Group):
                    groups[key] = _attrs(node)
                    for child in _children(contents, key, node):
                        queue = hard if isinstance(node.get(child, getlink=True), h5py.HardLink) else soft
                        queue.append((joined(key, child), home, f"{node.name}/{child}"))
    for key, identities in scales.items():
        label_scales(contents, contents.readers[key], [seen.get(identity) for identity in identities])
    label_nexus(contents, groups)
    label_imaris(contents, groups)


def _children(contents: FileTensors, key: str, group: Any) -> Iterator[str]:
    """h5py gives a name that is not UTF-8 as bytes, and cannot follow it."""
    for name in group:
        if isinstance(name, str):
            yield name
            continue
        with contents.member(joined(key, name.decode(errors="backslashreplace"))):
            raise Unsupported("its name is not UTF-8", "BAD_FILE")


def _attrs(node: Any) -> Attrs:
    found = {name: _attr(node, name) for name in node.attrs if name not in _BOOKKEEPING}
    return {name: value for name, value in found.items() if value is not None}


def _attr(node: Any, name: str) -> Any:
    with contextlib.suppress(OSError, RuntimeError, KeyError, TypeError, ValueError):
        stored = node.attrs.get_id(name)
        if math.prod(stored.shape) * stored.dtype.itemsize <= MAX_ATTRS_BYTES:
            return _plain(np.asarray(node.attrs[name]).tolist())
    return None


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _dataset(opener: Opener, home: File, node: Any) -> Reader:
    attrs = _attrs(node)
    reader = dataset_reader(opener, home, node)
    follow_conventions(reader, {name: node.attrs[name] for name in PACKING_ATTRS if name in attrs})
    return reader.labelled(own_axes(node.ndim, attrs, _attr(node, "DIMENSION_LABELS")), attrs)
