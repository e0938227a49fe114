"""The data of HDF5 files. Links, virtual data sets and external storage are followed here, and never by the library.

The library would open any path that a file names, and it gives fill values for a source that is missing. It gets only
file objects, which lead nowhere else. It also has one lock for all threads, which freeing any of its objects takes, so
none is kept between reads: the event loop might be the one to free it.
"""

import contextlib
import importlib
import math
import posixpath
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from clsched.boxes import Box, box_size, common, index_of, slices, whole_box, within
from clsched.errors import Error, NotFound, PermissionDenied, brief
from clsched.formats.disk import File
from clsched.formats.hdf5_swmr import as_if_closed
from clsched.formats.inflate import inflate, stored_limit
from clsched.formats.raw import Raw
from clsched.formats.reader import MAX_MEMBERS, Reader, Unsupported, chunks_of, tensor_info
from clsched.labels import warnings_in
from clsched.tensor import Array, DType, Shape

_MAX_LINKS = 16  # On the way to one object, as in the library.
_MAX_NESTING = 4  # Of virtual data sets.
_OPEN_FILES = 16
_DEFLATE, _SHUFFLE, _CHECKSUM = 1, 2, 3


class Opener(contextlib.AbstractContextManager["Opener"]):
    """Opens the files that one leads to, and closes them at the end."""

    def __init__(self, file: File) -> None:
        self.h5py = file.disk.library("h5py")
        self.readers: dict[object, Reader] = {}
        """The sources of virtual data sets, so that each is made once however many refer to it."""
        self._open: LRUCache[File, Any] = LRUCache(_OPEN_FILES)  # One that leaves closes with its last object.

    def __exit__(self, *exception: object) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def root(self, file: File) -> Any:
        if file not in self._open:
            self._open[file] = self.h5py.File(as_if_closed(file), "r", rdcc_nbytes=0)
        return self._open[file]

    def identity(self, file: File, node: Any) -> object:
        return file.status, self.h5py.h5o.get_info(node.id).addr

    def find(self, file: File, name: str) -> tuple[File, Any]:
        """The object at the end of a path, and the file that it lies in."""
        node, parts, links = self.root(file)["/"], name.split("/")[::-1], 0
        while parts:
            if (part := parts.pop()) in ("", "."):
                continue
            link = node.get(part, getlink=True) if isinstance(node, self.h5py.Group) else None
            if link is None:
                raise NotFound(f"{file.name} has nothing at {brief(posixpath.join(node.name, part))}", "NO_SUCH_KEY")
            if isinstance(link, self.h5py.HardLink):
                node = node[part]
                continue
            if (links := links + 1) > _MAX_LINKS:
                raise ValueError("its links form a loop")
            if external := isinstance(link, self.h5py.ExternalLink):
                file = _beside(file, link.filename)
            node = self.root(file)["/"] if external or link.path.startswith("/") else node
            parts += link.path.split("/")[::-1]
        return file, node


def _beside(file: File, name: str) -> File:
    """The file that another names. As in the library, it may lie beside a link's target, or have moved too."""
    if name == ".":
        return file
    try:
        return file.disk.file(file.path.parent / name)
    except Error:
        for folder in (file.path.parent, file.path.resolve().parent):
            with contextlib.suppress(PermissionDenied):
                if file.disk.exists(path := folder / (Path(name).name if Path(name).is_absolute() else name)):
                    return file.disk.file(path)
        raise


def dataset_reader(opener: Opener, file: File, dataset: Any, depth: int = 0) -> Reader:
    if dataset.shape is None or opener.h5py.check_string_dtype(dataset.dtype):
        raise Unsupported("it holds text or nothing, and only arrays of numbers can be loaded")
    if dataset.is_virtual:
        return _Virtual(opener, file, dataset, depth)
    if dataset.external:
        (name, offset, _), *others = dataset.external
        source = _beside(file, name)
        if others:
            raise Unsupported("its data is spread over several external files", "BAD_FILE")
        return Raw(source, offset, dataset.shape, dataset.dtype)
    return _Stored(opener, file, dataset)


def _has_own_fill_value(opener: Opener, dataset: Any) -> bool:
    """A writer that chose a value for the gaps meant to leave some."""
    return bool(dataset.id.get_create_plist().fill_value_defined() == opener.h5py.h5d.FILL_VALUE_USER_DEFINED)


def _dtype(dataset: Any) -> DType:
    """h5py takes only the fields `r` and `i` for a complex number."""
    dtype: DType = dataset.dtype
    if [name.lower() for name in dtype.names or ()] in (["real", "imag"], ["re", "im"]):
        part = dtype[0]
        if part.kind == "f" and part.itemsize >= 4 and dtype == np.dtype([(name, part) for name in dtype.names or ()]):
            return np.dtype(f"{part.byteorder}c{dtype.itemsize}")
    return dtype


class _Stored(Reader):
    def __init__(self, opener: Opener, file: File, dataset: Any) -> None:
        self._dtype = _dtype(dataset)
        info = tensor_info(dataset.shape, self._dtype)
        super().__init__(file.disk, f"{brief(dataset.name)} of {file.name}", info, dataset.chunks)
        self._file, self._path = file, dataset.name
        file.disk.check_chunk(self.chunk_bytes, info.nbytes)
        settings = dataset.id.get_create_plist()
        filters = [settings.get_filter(number)[0] for number in range(settings.get_nfilters())]
        self._filters = filters
        if _DEFLATE in [code for code in filters if code != _CHECKSUM][:-1]:
            raise Unsupported("it is compressed twice over", "BAD_FILE")
        # The library converts a type that NumPy does not have, such as one with padding bits.
        is_plain = dataset.id.get_type() == opener.h5py.h5t.py_create(dataset.dtype, logical=True)
        self._decodes = is_plain and _DEFLATE in filters and {*filters} <= {_DEFLATE, _SHUFFLE, _CHECKSUM}
        for code in filters:
            if not opener.h5py.h5z.filter_avail(code):
                with contextlib.suppress(ImportError):
                    importlib.import_module("hdf5plugin")
            if not opener.h5py.h5z.filter_avail(code):
                raise ValueError(
                    f"{file.disk.side} lacks HDF5's filter {code}; try `pip install 'clsched[formats]'` there"
                )
        if info.size and dataset.chunks is None and not dataset.id.get_storage_size():
            raise Unsupported("no data was ever written to it", "BAD_FILE")
        if dataset.chunks and not _has_own_fill_value(opener, dataset):
            total = math.prod(-(-size // part) for size, part in zip(info.shape, self.chunk, strict=True))
            if (absent := total - dataset.id.get_num_chunks()) > 0:
                self.warn(f"{absent} of its {total} chunks were never written, and are read as zeros")

    def fill(self, box: Box, out: Array) -> None:
        with Opener(self._file) as opener:
            dataset = opener.root(self._file)[self._path]
            chunks = chunks_of(box, self.chunk) if self._filters else ()
            for cell, part, place in chunks:
                data = self._inflated(dataset, tuple(n * size for n, size in zip(cell, self.chunk, strict=True)))
                if self._decodes and data is None:
                    self._by_library(dataset, within(box, tuple(range(at.start, at.stop) for at in place)), out[place])
                elif self._decodes:
                    out[place] = np.ndarray(self.chunk, self._dtype, data)[slices(part)]
            if not self._decodes:
                self._by_library(dataset, box, out)

    def _by_library(self, dataset: Any, box: Box, out: Array) -> None:
        """It is slow at picking within a chunk."""
        dense = tuple(
            range(s.start, s[-1] + 1) if s.step < size else s for s, size in zip(box, self.chunk, strict=True)
        )
        if out.flags.c_contiguous and box and dense == box and not dataset.dtype.names:
            dataset.read_direct(out, slices(box))
        else:
            values = np.asarray(dataset[slices(dense)])
            out[...] = (values.view(self._dtype) if values.dtype.names else values)[index_of(box, dense)]

    def _inflated(self, dataset: Any, corner: Shape) -> Any:
        """The library lets a chunk inflate to any size. Inflating here takes no lock, so threads do it side by side."""
        limit = stored_limit(self.chunk_bytes)
        try:
            skipped, data = dataset.id.read_direct_chunk(corner, out=np.empty(limit, np.uint8))
        except RuntimeError:  # The chunk was never written. If it is damaged instead, reading it fails too.
            return None
        except (ValueError, OSError):  # With no chunk written at all, the library gives any size for this one.
            if dataset.id.get_storage_size():
                raise
            return None
        for code in [code for number, code in enumerate(self._filters) if not skipped >> number & 1][::-1]:
            if code == _DEFLATE:
                data = inflate({"id": "zlib"}, bytes(data), limit)
            elif self._decodes and code == _CHECKSUM:
                data = self.disk.library("numcodecs").Fletcher32().decode(data)
            elif self._decodes:
                data, size = np.frombuffer(data, np.uint8), self._dtype.itemsize
                whole = len(data) // size * size
                data = np.append(self.disk.library("numcodecs").Shuffle(size).decode(data[:whole]), data[whole:])
        if self._decodes and len(data) < self.chunk_bytes:
            raise ValueError(f"a chunk of {self.chunk_bytes} bytes inflates to only {len(data)}")
        return data


class _Mapping(NamedTuple):
    """A box of a virtual data set, and the box of a source that holds the same elements in the same order."""

    box: Box
    source: Reader
    source_box: Box


class _Virtual(Reader):
    """What no source covers has the fill value, as a detector has between its modules."""

    def __init__(self, opener: Opener, file: File, dataset: Any, depth: int) -> None:
        settings = dataset.id.get_create_plist()
        if depth == _MAX_NESTING or settings.get_virtual_count() > MAX_MEMBERS:
            raise ValueError("its virtual data sets form a loop, are nested too deeply, or have too many sources")
        self._mappings, shape, growing = [], list(dataset.shape), set()
        for target, file_name, name, selection in dataset.virtual_sources():
            if "%b" in file_name + name:
                raise Unsupported(f"it names its sources by the pattern {brief(file_name)}", "BAD_FILE")
            home, node = opener.find(_beside(file, file_name), name)
            if (identity := opener.identity(home, node)) not in opener.readers:
                opener.readers[identity] = dataset_reader(opener, home, node, depth + 1)
            source = opener.readers[identity]
            box, axis = _selected(opener, target, dataset.shape)
            source_box, source_axis = _selected(opener, selection, source.info.shape)
            if axis is not None and source_axis is not None:
                growing.add(axis)
                box = _resized(box, axis, len(source_box[source_axis]))
            if box_size(source_box) < box_size(box):
                raise ValueError(f"its source {source.name} is smaller than it should be")
            if box_size(source_box) > box_size(box):
                raise Unsupported(f"it takes only some of its selection from {source.name}", "BAD_FILE")
            self._mappings.append(_Mapping(box, source, source_box))
        for axis in growing:  # The library cannot find the sources from here, so its size for such an axis is wrong.
            shape[axis] = max((each.box[axis][-1] + 1 for each in self._mappings if each.box[axis]), default=0)
        # Sources that are virtual in turn multiply the work of a read.
        self.sources: int = sum(getattr(mapping.source, "sources", 1) for mapping in self._mappings)
        if self.sources > MAX_MEMBERS:
            raise ValueError(f"it has more than {MAX_MEMBERS} sources, which is the limit")
        info, self._fill_value = tensor_info(tuple(shape), dataset.dtype), dataset.fillvalue
        chunk = self._mappings[0].source.chunk if self._mappings else ()
        chunk = ((1,) * info.ndim + chunk)[len(chunk) :]
        super().__init__(file.disk, f"{brief(dataset.name)} of {file.name}", info, chunk)
        covered = sum(box_size(mapping.box) for mapping in self._mappings)
        if covered < info.size and not _has_own_fill_value(opener, dataset):
            self.warn(f"no source covers {info.size - covered} of its {info.size} values, which are read as zeros")
        for mapping in self._mappings:
            for text in warnings_in(mapping.source.attrs):
                self.warn(f"its source {mapping.source.name}: {text}")

    def fill(self, box: Box, out: Array) -> None:
        out[...] = self._fill_value
        for mapping in self._mappings:
            if (both := common(box, mapping.box)) is not None:
                _fill_from(mapping, index_of(both, mapping.box)[:-1], out[index_of(both, box)])


def _fill_from(mapping: _Mapping, index: tuple[Any, ...], out: Array) -> None:
    """Both boxes end with some axes of the same sizes. The others may differ, as a list and a grid of frames do."""
    ours, theirs = ([a for a, span in enumerate(box) if len(span) > 1] for box in (mapping.box, mapping.source_box))
    part = list(mapping.source_box)
    while ours and theirs and len(mapping.box[ours[-1]]) == len(part[theirs[-1]]):
        part[theirs[-1]] = part[theirs[-1]][index[ours.pop()]]
        theirs.pop()
    sizes, source_sizes = [len(mapping.box[a]) for a in ours], [len(part[a]) for a in theirs]
    for place in np.ndindex(*(out.shape[a] for a in ours)):
        positions = [range(size)[index[a]][at] for a, size, at in zip(ours, sizes, place, strict=True)]
        source_positions = np.unravel_index(np.ravel_multi_index(positions, sizes), source_sizes) if ours else ()
        for axis, at in zip(theirs, source_positions, strict=True):
            part[axis] = mapping.source_box[axis][at : at + 1]
        target = out[(*(place[ours.index(a)] if a in ours else slice(None) for a in range(out.ndim)), ...)]
        _convert(mapping.source.read(tuple(part)).reshape(target.shape), target)


def _convert(values: Array, out: Array) -> None:
    """As in the library, a value beyond the range of an integer dtype becomes its nearest end. NumPy would wrap it."""
    with np.errstate(invalid="ignore", over="ignore"):
        out[...] = values
        if out.dtype.kind in "iu" and not np.can_cast(values.dtype, out.dtype):
            ends = np.iinfo(out.dtype)
            out[values <= ends.min], out[values >= ends.max] = ends.min, ends.max


def _selected(opener: Opener, selection: Any, shape: Shape) -> tuple[Box, int | None]:
    """A selection cut off at the shape, and the one axis along which it may have no end, as a growing file has."""
    h5s = opener.h5py.h5s
    if selection.get_select_type() == h5s.SEL_ALL:
        return whole_box(shape), None
    if selection.get_select_type() != h5s.SEL_HYPERSLABS or not selection.is_regular_hyperslab():
        raise Unsupported("it takes an irregular selection from a source", "BAD_FILE")
    box: list[range] = []
    unlimited = None
    for size, start, stride, count, block in zip(shape, *selection.get_regular_hyperslab(), strict=True):
        if count > 1 and 1 < block != stride:
            raise Unsupported("it takes several blocks from a source", "BAD_FILE")
        if h5s.UNLIMITED in (count, block):
            unlimited = len(box)
        step = stride if block == 1 else 1
        box.append(range(start, min(size, start + count * block * step), step))
    return tuple(box), unlimited


def _resized(box: Box, axis: int, count: int) -> Box:
    start, step = box[axis].start, box[axis].step
    return (*box[:axis], range(start, start + count * step, step), *box[axis + 1 :])
