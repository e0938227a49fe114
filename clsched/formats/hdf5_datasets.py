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

from clsched.boxes import Box, box_shape, box_size, common, index_of, slices, whole_box
from clsched.errors import Error, NotFound, brief
from clsched.formats.disk import File
from clsched.formats.inflate import inflate, stored_limit
from clsched.formats.raw import Raw
from clsched.formats.reader import MAX_MEMBERS, Reader, Unsupported, chunks_of, tensor_info
from clsched.labels import warnings_in
from clsched.tensor import Array, Shape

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
            self._open[file] = self.h5py.File(file.stream(), "r", rdcc_nbytes=0)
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
    """The file that another names. As in the library, one that has moved with it is found by its last name."""
    try:
        return file if name == "." else file.disk.file(file.path.parent / name)
    except Error:
        if Path(name).is_absolute() and file.disk.exists(moved := file.path.parent / Path(name).name):
            return file.disk.file(moved)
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


class _Stored(Reader):
    def __init__(self, opener: Opener, file: File, dataset: Any) -> None:
        info = tensor_info(dataset.shape, dataset.dtype)
        super().__init__(file.disk, f"{brief(dataset.name)} of {file.name}", info, dataset.chunks)
        self._file, self._path = file, dataset.name
        file.disk.check_chunk(self.chunk_bytes, info.nbytes)
        settings = dataset.id.get_create_plist()
        filters = [settings.get_filter(number)[0] for number in range(settings.get_nfilters())]
        self._filters = [code for code in filters if code != _CHECKSUM]
        if _DEFLATE in self._filters[:-1]:
            raise Unsupported("it is compressed twice over", "BAD_FILE")
        self._deflate_bit = 1 << filters.index(_DEFLATE) if _DEFLATE in filters else 0
        for code in filters:
            if not opener.h5py.h5z.filter_avail(code):
                with contextlib.suppress(ImportError):
                    importlib.import_module("hdf5plugin")
            if not opener.h5py.h5z.filter_avail(code):
                raise ValueError(f"{file.disk.side} lacks HDF5's filter {code}; try `pip install hdf5plugin` there")
        if info.size and dataset.chunks is None and not dataset.id.get_storage_size():
            raise Unsupported("no data was ever written to it", "BAD_FILE")
        if dataset.chunks and not _has_own_fill_value(opener, dataset):
            total = math.prod(-(-size // part) for size, part in zip(info.shape, self.chunk, strict=True))
            if (absent := total - dataset.id.get_num_chunks()) > 0:
                self.warn(f"{absent} of its {total} chunks were never written, and are read as zeros")

    def fill(self, box: Box, out: Array) -> None:
        with Opener(self._file) as opener:
            dataset = opener.root(self._file)[self._path]
            if self._filters:
                for cell, _, _ in chunks_of(box, self.chunk):
                    self._check(dataset, tuple(n * size for n, size in zip(cell, self.chunk, strict=True)))
            # The library is slow at picking within a chunk.
            spans = zip(box, self.chunk, strict=True)
            dense = tuple(range(s.start, s[-1] + 1) if s.step < size else s for s, size in spans)
            if out.flags.c_contiguous and box and dense == box:
                dataset.read_direct(out, slices(box))
            else:
                out[...] = np.asarray(dataset[slices(dense)])[index_of(box, dense)]

    def _check(self, dataset: Any, corner: Shape) -> None:
        """The library lets a chunk inflate to any size. Inflating here takes no lock, so threads do it side by side."""
        limit = stored_limit(self.chunk_bytes)
        try:
            skipped, stored = dataset.id.read_direct_chunk(corner, out=np.empty(limit, np.uint8))
        except RuntimeError:  # The chunk was never written. If it is damaged instead, reading it fails too.
            return
        except (ValueError, OSError):  # With no chunk written at all, the library gives any size for this one.
            if dataset.id.get_storage_size():
                raise
            return
        if self._deflate_bit & ~skipped:
            data = inflate({"id": "zlib"}, bytes(stored), limit)
            if len(data) < self.chunk_bytes and set(self._filters) <= {_DEFLATE, _SHUFFLE}:
                raise ValueError(f"a chunk of {self.chunk_bytes} bytes inflates to only {len(data)}")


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
            if [n for n in box_shape(box) if n != 1] != [n for n in box_shape(source_box) if n != 1]:
                raise Unsupported(f"it reshapes its source {source.name}", "BAD_FILE")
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
                index = index_of(both, mapping.box)
                picks = (at for at, whole in zip(index, mapping.box, strict=False) if len(whole) != 1)
                part = tuple(span if len(span) == 1 else span[next(picks)] for span in mapping.source_box)  # type: ignore[arg-type]
                place = out[index_of(both, box)]
                _convert(mapping.source.read(part).reshape(place.shape), place)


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
