"""TensorStore, as the decoder of Zarr's chunks. It works on its own threads, straight into the caller's array.

It is given the chunks' bytes, and never a path, since it would follow any link and read a file of any size. They go to
it as one shard in memory. It would copy single chunks with the GIL held, which leaves most cores of a node idle.
"""

import functools
import json
import os
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorstore

from clsched.boxes import Box
from clsched.formats.inflate import check_stated_size
from clsched.limits import KIB
from clsched.tensor import Array, DType, Shape

ABSENT = (1 << 64) - 1
"""What the index of a shard has for a chunk that is not there."""

_COMPRESSORS = "blosc", "gzip", "zstd"  # It takes no others in a shard.
_KNOWN_ARRAYS = 64
_PADDING = bytes(256 * KIB)  # Shards then have few sizes.


class _Memory(threading.local):
    """Each thread has its own, with its own decoding threads, so an urgent read never stands behind others' chunks."""

    def __init__(self) -> None:
        self.context = tensorstore.Context({"data_copy_concurrency": {"limit": os.cpu_count() or 1}})
        self.array = functools.lru_cache(_KNOWN_ARRAYS)(functools.partial(_array, self.context))


def _array(context: Any, path: str, shape: Shape, dtype: str, codec: str) -> Any:
    """One of a single chunk, in the context's memory. Opening it holds the GIL as long as reading ten files does."""
    metadata = {
        "shape": shape,
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shape}},
        "chunk_key_encoding": {"name": "v2", "configuration": {"separator": "/"}},
        "codecs": [json.loads(codec)],
    }
    spec = {"driver": "zarr3", "kvstore": f"memory://{path}", "metadata": metadata}
    return tensorstore.open(spec, context=context, open=True, assume_metadata=True).result()


_MEMORY = _Memory()


class Decoder:
    """It undoes the first steps of a chain: any transpositions, the order of bytes, and one compressor."""

    def __init__(self, configs: Sequence[dict[str, Any]], shape: Shape, dtype: DType, limit: int) -> None:
        self._order, self._limit, left, is_big = list(range(len(shape))), limit, list(configs), dtype.byteorder == ">"
        while left and left[0]["id"] == "transpose":
            self._order = [self._order[axis] for axis in left.pop(0)["order"]]
        if left and left[0]["id"] == "bytes":
            is_big = left.pop(0).get("endian") == "big"
        self._compressor = left.pop(0)["id"] if left and left[0]["id"] in _COMPRESSORS else None
        self.steps = len(configs) - len(left)
        """How many it undoes."""
        self._is_of_use = bool(shape and (self._compressor or not left))
        self._dtype = np.dtype(f"{'c' if dtype.kind == 'c' else 'u'}{dtype.itemsize}")  # Only the bits count.
        self._shape = [shape[axis] for axis in self._order]
        codecs = [_bytes("big" if is_big else "little"), *filter(None, [self._compressor])]
        index = {"index_codecs": [_bytes("little")], "index_location": "start"}
        sharding = {"chunk_shape": self._shape, "codecs": codecs, **index}
        self._codec = json.dumps({"name": "sharding_indexed", "configuration": sharding})

    def decode(self, chunks: Iterable[tuple[Shape, Any]], box: Box, out: Array) -> bool:
        """Gives False if it cannot, as for a chunk that is damaged or has several streams. Absent chunks are zeros."""
        if not self._is_of_use:
            return False
        cells, places = zip(*map(_packed, [box[axis] for axis in self._order], self._shape), strict=True)
        index, parts = np.full([*map(len, cells), 2], ABSENT, "<u8"), []
        end = index.nbytes
        for cell, data in chunks:
            check_stated_size(self._compressor, data := bytes(data), self._limit)
            index[tuple([own[cell[axis]] for own, axis in zip(cells, self._order, strict=True)])] = end, len(data)
            parts.append(data)
            end += len(data)
        if not parts:
            return False
        shard = np.frombuffer(b"".join([index.tobytes(), *parts, _PADDING[: -end % len(_PADDING)]]), np.uint8)
        # The one chunk of this array of bytes has the key that the one shard of the next array has.
        holder = _MEMORY.array("0/" * (len(box) - 1), shard.shape, "uint8", '"bytes"')
        shape = tuple(len(own) * size for own, size in zip(cells, self._shape, strict=True))
        target = out.view(self._dtype).transpose(self._order)
        try:
            holder.write(shard, can_reference_source_data_indefinitely=True).result()
            source = _MEMORY.array("", shape, self._dtype.name, self._codec).oindex[places].translate_to[0]
            tensorstore.array(target, copy=False, write=True, context=_MEMORY.context).write(source).result()
        except ValueError:
            return False
        finally:
            del holder.kvstore["0"]
        return True


def _packed(span: range, size: int) -> tuple[dict[int, int], slice | list[int]]:
    """With only the cells that a span touches side by side: where each of those lies, and where the span does."""
    if span.step > size:
        return {at // size: n for n, at in enumerate(span)}, [n * size + at % size for n, at in enumerate(span)]
    cells, start = range(span[0] // size, span[-1] // size + 1), span[0] % size
    return {cell: n for n, cell in enumerate(cells)}, slice(start, start + span[-1] - span[0] + 1, span.step)


def _bytes(endian: str) -> dict[str, Any]:
    return {"name": "bytes", "configuration": {"endian": endian}}
