"""TensorStore, as the decoder of Zarr's chunks. It works on its own threads, straight into the caller's array.

It is given the chunks' bytes, and never a path, since it would follow any link and read a file of any size.
"""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorstore

from clsched.boxes import Box, slices
from clsched.formats.inflate import check_stated_size
from clsched.tensor import Array, DType, Shape

_COMPRESSORS = "blosc", "bz2", "gzip", "zlib", "zstd"
# Each read has threads of its own, so an urgent one never stands behind the chunks of others.
_CONTEXT = {"data_copy_concurrency": {"limit": os.cpu_count() or 1}}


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
        self._is_of_use = bool(self._compressor or not left)
        self._dtype = np.dtype(f"{'c' if dtype.kind == 'c' else 'u'}{dtype.itemsize}")  # Only the bits count.
        self._metadata = {
            "chunks": [shape[axis] for axis in self._order],
            "dtype": self._dtype.newbyteorder(">" if is_big else "<").str,
            "compressor": self._compressor and {"id": self._compressor},
        }

    def decode(self, chunks: Iterable[tuple[Shape, Any]], box: Box, out: Array) -> bool:
        """Gives False if it cannot, as for a chunk that is damaged or has several streams. Absent chunks are zeros."""
        if not self._is_of_use:
            return False
        context = tensorstore.Context(_CONTEXT)
        store, box = tensorstore.KvStore.open("memory://", context=context).result(), tuple(box[a] for a in self._order)
        for cell, data in chunks:
            check_stated_size(self._compressor, data := bytes(data), self._limit)
            store[".".join([str(cell[axis]) for axis in self._order]) or "0"] = data
        spec = {"driver": "zarr", "metadata": self._metadata | {"shape": [span[-1] + 1 for span in box]}}
        target = tensorstore.array(
            out.view(self._dtype).transpose(self._order), copy=False, write=True, context=context
        )
        try:
            array = tensorstore.open(spec, kvstore=store, context=context, open=True, assume_metadata=True).result()
            target.write(array[slices(tuple(range(s[0], s[-1] + 1, s.step) for s in box))].translate_to[0]).result()
        except ValueError:
            return False
        return True
