"""Tensors from files on the client's side."""

import re
from pathlib import Path

from clsched.boxes import run_shape_in
from clsched.cli.terminal import note
from clsched.formats import FileTensors, Reader, open_file, open_url
from clsched.formats.buckets import is_url
from clsched.formats.reader import SEQUENTIAL_CHUNK_BYTES
from clsched.labels import KEY, METADATA, warnings_in
from clsched.tensor import Array
from clsched_client import Chunked, sync


def open_input(given: str, *, raw: bool) -> FileTensors:
    """The commands run with their user's rights, so they take any URL."""
    return open_url(given, "", name_of(given), raw=raw) if is_url(given) else open_file(Path(given), raw=raw)


def name_of(given: str) -> str:
    """A URL's credentials and its query are left out."""
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", given) if is_url(given) else given


def open_tensor(given: str, key: str | None, *, raw: bool = False) -> Reader:
    """One tensor of a file. If it is taken only because nothing else can be read, the other members are named."""
    contents = open_input(given, raw=raw)
    reader = lone(contents, key)
    if key is None and contents.default is None:
        _note_left_out(contents)
    note_warnings(reader)
    return reader


def lone(contents: FileTensors, key: str | None) -> Reader:
    """A tensor that goes on without the rest of its file."""
    if not contents.checkpoint:
        return contents.one(key)
    metadata = {name: text for each in contents.readers.values() for name, text in each.attrs.get(METADATA, {}).items()}
    return contents.one(key).labelled(attrs={KEY: contents.key_of(key)} | ({METADATA: metadata} if metadata else {}))


def several(contents: FileTensors, key: str | None) -> dict[str, Reader]:
    """All of a file's tensors. It gives none if just one is meant, since there is a key or the file has no others."""
    if key is not None:
        return {}
    readers = contents.all()
    _note_left_out(contents)
    return readers if len(readers) > 1 else {}


def _note_left_out(contents: FileTensors) -> None:
    for cause in contents.left_out():
        note(f"left out {cause}")


def note_warnings(reader: Reader) -> None:
    for text in warnings_in(reader.attrs):
        note(f"{reader.name}: {text}")


def tensor_of(client: sync.Client, reader: Reader) -> sync.Tensor:
    """It is read only as the server asks for it."""
    reader, (shape, dtype) = reader.pinned(), (reader.info.shape, reader.info.dtype)

    def read(index: tuple[slice, ...]) -> Array:
        return reader.read(tuple(range(size)[span] for size, span in zip(shape, index, strict=True)))

    most = SEQUENTIAL_CHUNK_BYTES // dtype.itemsize if reader.sequential else 0
    chunks = run_shape_in(reader.order, shape, most, reader.chunk)
    source = Chunked(shape, dtype, read, chunks=chunks, order=reader.order, attrs=reader.attrs)
    return client.tensor(source, axes=reader.axes)
