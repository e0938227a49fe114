"""Decoding the files of a Zarr array. zarr's own codecs inflate without a bound, and take several times as long."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numcodecs
import numpy as np

from clsched.boxes import Box, slices, whole_box
from clsched.errors import brief
from clsched.formats.inflate import COMPRESSORS, inflate, stored_limit
from clsched.formats.reader import Unsupported, chunks_of
from clsched.tensor import Array, DType, Shape

Stored = Callable[[slice, int], bytes | None]
"""Gives a part of a chunk's stored bytes, which may be no longer than a limit, or None if there is no such chunk."""

_ABSENT = (1 << 64) - 1
# These give at most a few bytes for each one that they take. The others include pickle.
_FILTERS = {"bytes", "transpose", "shuffle", "delta", "bitround", "quantize", "fixedscaleoffset", "packbits", "astype"}
_CHECKSUMS = {"crc32", "crc32c", "adler32", "fletcher32", "jenkins_lookup3"}


class Codecs:
    """The steps from a chunk to its bytes, each as numcodecs would configure it. A shard has further ones inside."""

    def __init__(self, listed: list[Any], shape: Shape, dtype: DType, fill: Any = 0) -> None:
        self._shape, self._dtype, self._fill, self._steps = shape, dtype, fill, list[tuple[dict[str, Any], Shape]]()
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
                grid = [-(-size // step) for size, step in zip(shape, chunk, strict=True)]
                self._index = Codecs(config["index_codecs"], (*grid, 2), np.dtype(np.uint64))
                self.index_bytes = max(16 * math.prod(grid), self._inner.index_bytes)
                self.innermost = self._inner.innermost if len(listed) == 1 else self.innermost
            elif config["id"] not in COMPRESSORS | _FILTERS | _CHECKSUMS:
                raise Unsupported(f"it needs the codec {brief(config['id'])}, which is not supported", "BAD_FILE")
            for field in ("astype", "encode_dtype", "dtype", "decode_dtype"):
                if (stored := np.dtype(config.get(field) or "u1")).kind not in "biufc":
                    raise ValueError(f"its codec {brief(config['id'])} has the dtype {stored}")
                itemsize = max(itemsize, stored.itemsize)
        self._limit = stored_limit(math.prod(shape) * itemsize + 4 * self.index_bytes)

    def fills(self, stored: Stored, box: Box, out: Array) -> Iterator[Callable[[], None]]:
        """What fills `out` from one file, as a call for each chunk. They may run side by side."""
        if self.index_bytes and len(self._steps) == 1:
            yield from self._from_shard(stored, self._steps[0][0], box, out)
        else:
            yield partial(self._fill_chunk, stored, box, out)

    def _fill_chunk(self, stored: Stored, box: Box, out: Array) -> None:
        data = stored(slice(None), self._limit)
        out[...] = self._fill if data is None else self._decoded(data)[slices(box)]

    def _from_shard(self, stored: Stored, config: dict[str, Any], box: Box, out: Array) -> Iterator[Callable[[], None]]:
        size = 8 * math.prod(self._index._shape) + 4 * sum(step["id"] in _CHECKSUMS for step, _ in self._index._steps)
        data = stored(slice(size) if config.get("index_location") == "start" else slice(-size, None), size)
        index = None if data is None else self._index._decoded(data)
        for cell, part, place in chunks_of(box, self._inner._shape):
            start, size = (_ABSENT, _ABSENT) if index is None else index[cell].tolist()
            yield from self._inner.fills(
                partial(_part_of, stored, range(start, start + size)), part, out[place] if place else out
            )

    def _decoded(self, data: Any) -> Array:
        for config, shape in reversed(self._steps):
            width = memoryview(data).nbytes // math.prod(shape)  # Of an element, as a filter may have left it.
            if (name := config["id"]) in COMPRESSORS:
                data = inflate(config, bytes(data), self._limit)
            elif name == "sharding_indexed":
                shard, data = bytes(data), np.empty(shape, self._dtype)
                for fill in self._from_shard(lambda part, _: shard[part], config, whole_box(shape), data):  # noqa: B023
                    fill()
            elif name == "transpose":
                turned = np.ndarray([shape[axis] for axis in config["order"]], f"V{width}", data)
                data = turned.transpose(np.argsort(config["order"])).tobytes()
            elif name != "bytes":
                data = numcodecs.get_codec(config).decode(data)
            elif config.get("endian") == "big":
                data = np.frombuffer(data, f"u{width // 2 if self._dtype.kind == 'c' else width}").byteswap()
        if (nbytes := memoryview(data).nbytes) != (wanted := math.prod(self._shape) * self._dtype.itemsize):
            raise ValueError(f"a chunk has {nbytes} bytes, and should have {wanted}")
        return np.ndarray(self._shape, self._dtype, data)


def _configuration(codec: Any) -> dict[str, Any]:
    codec = {"name": codec} if isinstance(codec, str) else codec
    name = codec.get("id") or codec["name"].removeprefix("numcodecs.")
    return {**(codec if "id" in codec else codec.get("configuration", {})), "id": name}


def _part_of(stored: Stored, span: range, part: slice, limit: int) -> bytes | None:
    if span.start == _ABSENT:
        return None
    if span[part].stop - span[part].start > limit:
        raise ValueError(
            f"its index gives a chunk {span[part].stop - span[part].start} bytes, over the {limit} that it may have"
        )
    return stored(slice(span[part].start, span[part].stop), limit)
