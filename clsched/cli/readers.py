"""Tensors from files on the client's side."""

from pathlib import Path

from clsched.boxes import run_shape_in
from clsched.cli.terminal import note
from clsched.formats import FileTensors, Reader, open_file
from clsched.formats.reader import SEQUENTIAL_CHUNK_BYTES
from clsched.labels import KEY, METADATA, warnings_in
from clsched.tensor import Array
from clsched_client import Chunked, sync


def open_tensor(path: Path, key: str | None, *, raw: bool = False) -> Reader:
    """One tensor of a file. If it is taken only because nothing else can be read, the other members are named."""
    contents = open_file(path, raw=raw)
    reader = lone(contents, key)
    if key is None and contents.default is None:
        note_left_out(contents)
    note_warnings(reader)
    return reader


def lone(contents: FileTensors, key: str | None) -> Reader:
    """A tensor that goes on without the rest of its file."""
    if not contents.checkpoint:
        return contents.one(key)
    metadata = {name: text for each in contents.readers.values() for name, text in each.attrs.get(METADATA, {}).items()}
    return contents.one(key).labelled(attrs={KEY: contents.key_of(key)} | ({METADATA: metadata} if metadata else {}))


def note_left_out(contents: FileTensors) -> None:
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

    chunks = run_shape_in(
        reader.order, shape, reader.sequential * SEQUENTIAL_CHUNK_BYTES // dtype.itemsize, reader.chunk
    )
    return client.tensor(
        Chunked(shape, dtype, read, chunks=chunks, order=reader.order, attrs=reader.attrs), axes=reader.axes
    )
