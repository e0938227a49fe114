"""Arrays from files on the client's side."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from clsched.cli.terminal import note
from clsched.errors import ResourceExhausted
from clsched.formats import FileTensors, Reader, open_file
from clsched.labels import KEY, METADATA, warnings_in
from clsched.limits import format_size
from clsched.ops.selection import IndexItem
from clsched.ops.slicing import spelled_out
from clsched.tensor import Array
from clsched_client import sync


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


def device_memory(client: sync.Client) -> int:
    return max(device.memory_total for device in client.devices())


def check_fits(reader: Reader, nbytes: int, memory: int) -> None:
    if nbytes > memory:
        raise ResourceExhausted(
            f"{reader.name}: {format_size(nbytes)} is over the limit of {format_size(memory)}, the device's memory",
            "TENSOR_TOO_LARGE",
        )


def read_part(reader: Reader, memory: int, items: Sequence[IndexItem] = ()) -> Array:
    """What a valid index picks from a tensor. What no device could hold is refused before it is decoded."""
    box: list[range] = []
    rest: list[IndexItem] = []
    for item in spelled_out(tuple(items), reader.info.ndim):
        if item is None:
            rest.append(None)
        elif isinstance(span := range(reader.info.shape[len(box)])[item], int):
            box.append(range(span, span + 1))
            rest.append(0)
        else:
            low, high = sorted((span[0], span[-1])) if span else (0, -1)
            box.append(range(low, high + 1, abs(span.step) if len(span) > 1 else 1))
            rest.append(slice(None, None, 1 if span.step > 0 else -1))
    check_fits(reader, math.prod(map(len, box)) * reader.info.dtype.itemsize, memory)
    part: Array = reader.pinned(tuple(box)).borrow(tuple(box))[(*rest, ...)]
    # The client would leave it to the device to put the axes in order, which takes the memory twice.
    return (
        np.asarray(part, order="C")
        if 2 * part.nbytes > memory and reader.order != tuple(sorted(reader.order))
        else part
    )
