"""The codecs of a Zarr array: where its chunks lie in shards, and the steps that TensorStore cannot undo."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numcodecs
import numpy as np

from clsched.boxes import Box, cell_count, cells_of, slices, whole_box
from clsched.errors import brief
from clsched.formats.inflate import COMPRESSORS, inflate, stored_limit
from clsched.formats.reader import Unsupported, chunks_of
from clsched.formats.zarr_chunks import Place
from clsched.formats.zarr_decoder import ABSENT, Decoder
from clsched.tensor import MAX_BYTES, Array, DType, Shape

Read = Callable[[Sequence[Place]], Iterable[bytes | None]]
"""Gives the bytes at each place, or None where there is no such file."""
_Step = tuple[dict[str, Any], Shape]  # As numcodecs would configure it, and the shape that it is given.

# These give at most a few bytes for each one that they take. The others include pickle.
_FILTERS = {"bytes", "transpose", "shuffle", "delta", "bitround", "quantize", "fixedscaleoffset", "packbits", "astype"}
_CHECKSUMS = {"crc32", "crc32c", "adler32", "fletcher32", "jenkins_lookup3"}


class Codecs:
    """The steps from a chunk to its bytes. A shard has further ones inside."""

    def __init__(self, listed: list[Any], shape: Shape, dtype: DType, fill: Any = 0) -> None:
        self._shape, self._dtype, self._fill, self._steps = shape, dtype, fill, list[_Step]()
        self.innermost, self.index_bytes, itemsize = shape, 0, dtype.itemsize
        """The least that can be decoded by itself, and the size of the largest index of a shard."""
        if min(shape, default=1) < 1:
            raise ValueError(f"its chunks have the shape {brief(shape)}")
        for config in map(_configuration, listed):
            self._steps.append((config, shape))
            if config["id"] == "transpose":
                shape = tuple(shape[axis] for axis in config["order"])
            elif config["id"] == "sharding_indexed":
                self._inner = Codecs(config["codecs"], chunk := tuple(config["chunk_shape"]), dtype, fill)
                grid, left = zip(*itertools.starmap(divmod, zip(shape, chunk, strict=True)), (2, 0), strict=True)
                if any(left):
                    raise ValueError(f"its shards of {brief(shape)} are not whole chunks of {brief(chunk)}")
                self._index = Codecs(config["index_codecs"], grid, np.dtype(np.uint64))
                self.index_bytes = max(8 * math.prod(grid), self._inner.index_bytes)
                self.innermost = self._inner.innermost if len(listed) == 1 else self.innermost
            elif config["id"] not in COMPRESSORS | _FILTERS | _CHECKSUMS:
                raise Unsupported(f"it needs the codec {brief(config['id'])}, which is not supported", "BAD_FILE")
            for field in ("astype", "encode_dtype", "dtype", "decode_dtype"):
                if (stored := np.dtype(config.get(field) or "u1")).kind not in "biufc":
                    raise ValueError(f"its codec {brief(config['id'])} has the dtype {stored}")
                itemsize = max(itemsize, stored.itemsize)
        self._limit = stored_limit(math.prod(shape) * itemsize + 4 * self.index_bytes)
        self._decoder = Decoder([config for config, _ in self._steps], self._shape, dtype, self._limit)

    def fill(self, read: Read, places: Mapping[Shape, Place], box: Box, out: Array) -> None:
        """`places` has where the chunks that the box touches lie, by their positions in the grid."""
        if self.index_bytes and len(self._steps) == 1:
            self._inner.fill(read, self._in_shards(read, places, box, self._steps[0][0]), box, out)
            return
        found = zip(places, read([place.at_most(self._limit) for place in places.values()]), strict=True)
        stored, outer = {cell: data for cell, data in found if data is not None}, self._steps[self._decoder.steps :]
        is_decoded = self._decoder.decode(((cell, self._undone(stored[cell], outer)) for cell in stored), box, out)
        if is_decoded and len(stored) == cell_count((range(MAX_BYTES),) * len(box), self._shape, box):
            return
        for cell, part, place in chunks_of(box, self._shape):
            if cell not in stored:
                out[place or ...] = self._fill
            elif not is_decoded:
                out[place or ...] = self._decoded(stored[cell])[slices(part)]

    def _in_shards(
        self, read: Read, shards: Mapping[Shape, Place], box: Box, config: dict[str, Any]
    ) -> dict[Shape, Place]:
        """Where those of their chunks lie that the box touches."""
        grid, places = self._index._shape[:-1], {}
        size = 16 * math.prod(grid) + 4 * sum(step["id"] in _CHECKSUMS for step, _ in self._index._steps)
        part = slice(0, size) if config.get("index_location") == "start" else slice(-size, None)
        touched = [[cell for cell, _ in cells_of(*pair)] for pair in zip(box, self._inner._shape, strict=True)]
        indexes = read([place.within(part).at_most(size) for place in shards.values()])
        for (shard, place), data in zip(shards.items(), indexes, strict=True):
            if data is None:
                continue
            index, axes = self._index._decoded(data), zip(touched, grid, shard, strict=True)
            for cell in itertools.product(*([n for n in cells if n // count == at] for cells, count, at in axes)):
                start, nbytes = index[tuple(map(operator.mod, cell, grid))].tolist()
                if start != ABSENT:
                    places[cell] = place.within(slice(start, start + nbytes))
        return places

    def _decoded(self, data: bytes) -> Array:
        """Unlike TensorStore, it takes any chain of codecs, and names what is wrong with a chunk."""
        values = self._undone(data, self._steps)
        if (nbytes := memoryview(values).nbytes) != (wanted := math.prod(self._shape) * self._dtype.itemsize):
            raise ValueError(f"a chunk has {nbytes} bytes, and should have {wanted}")
        return np.ndarray(self._shape, self._dtype, values)

    def _undone(self, data: Any, steps: Sequence[_Step]) -> Any:
        for config, shape in reversed(steps):
            width = memoryview(data).nbytes // math.prod(shape)  # Of an element, as a filter may have left it.
            if (name := config["id"]) in COMPRESSORS:
                data = inflate(config, bytes(data), self._limit)
            elif name == "sharding_indexed":
                read, data, box = partial(_parts_of, bytes(data)), np.empty(shape, self._dtype), whole_box(shape)
                self._inner.fill(read, self._in_shards(read, {(0,) * len(shape): Place("")}, box, config), box, data)
            elif name == "transpose":
                turned = np.ndarray([shape[axis] for axis in config["order"]], f"V{width}", data)
                data = turned.transpose(np.argsort(config["order"])).tobytes()
            elif name != "bytes":
                data = numcodecs.get_codec(config).decode(data)
            elif config.get("endian") == "big":
                data = np.frombuffer(data, f"u{width // 2 if self._dtype.kind == 'c' else width}").byteswap()
        return data


def _configuration(codec: Any) -> dict[str, Any]:
    codec = {"name": codec} if isinstance(codec, str) else codec
    name = codec.get("id") or codec["name"].removeprefix("numcodecs.")
    return {**(codec if "id" in codec else codec.get("configuration", {})), "id": name}


def _parts_of(shard: bytes, places: Sequence[Place]) -> list[bytes]:
    return [shard[place.part] for place in places]
