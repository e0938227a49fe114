"""Zarr arrays, read by zarr through a store and decompressors of our own, which are confined and bounded."""

import asyncio
import copy
import json
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

import numcodecs
import numpy as np
import zarr
from numcodecs.abc import Codec
from zarr.abc.codec import BytesBytesCodec
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest
from zarr.registry import register_codec
from zarr.storage import StorePath

from clsched.boxes import Box, slices, whole_box
from clsched.errors import brief
from clsched.formats.disk import digest
from clsched.formats.inflate import COMPRESSORS, inflate, stored_limit
from clsched.formats.reader import Reader, Unsupported, chunks_of, reading, tensor_info
from clsched.formats.zarr_trees import Tree, joined
from clsched.tensor import DTYPES, Array, DType, Shape

_BOUNDED = "clsched.bounded"
_INDEX_ENTRY_BYTES = 16
_LAYOUT = (
    *("shape", "fill_value", "data_type", "chunk_grid", "chunk_key_encoding", "codecs"),
    *("dtype", "chunks", "order", "filters", "compressor", "dimension_separator"),
)
# These give at most a few bytes for each one that they take. The others include pickle.
_HARMLESS = frozenset(
    {"bytes", "transpose", "shuffle", "delta", "bitround", "quantize", "fixedscaleoffset", "packbits", "astype"}
    | {"crc32", "crc32c", "adler32", "fletcher32", "jenkins_lookup3"}
)


class ZarrArray(Reader):
    def __init__(self, tree: Tree, key: str, metadata: dict[str, Any], name: str) -> None:
        version_2 = metadata["zarr_format"] == 2
        kind = metadata["dtype" if version_2 else "data_type"]
        if not isinstance(kind, str) or not (version_2 or (kind in DTYPES and DTYPES[kind].isbuiltin == 1)):
            raise Unsupported(f"it has the unsupported dtype {brief(kind)}")
        info = tensor_info(metadata["shape"], np.dtype(kind))
        outer = metadata["chunks"] if version_2 else metadata["chunk_grid"]["configuration"]["chunk_shape"]
        self._widening = 0  # The further bytes of a chunk whose values a filter stores in a wider dtype.
        super().__init__(tree.disk, f"{brief(key)} of {name}" if key else name, info, tuple(outer))
        if version_2:
            filters = [self._version_2(config) for config in metadata.get("filters") or []]
            compressor = metadata.get("compressor") and self._version_2(metadata["compressor"])
            metadata = metadata | {"filters": filters or None, "compressor": compressor}
        else:
            metadata = metadata | {"codecs": self._version_3(metadata["codecs"])}
        if min(self.chunk, default=1) < 1:
            raise ValueError(f"its chunks have the shape {brief(self.chunk)}")
        self.disk.check_chunk(self.chunk_bytes, info.nbytes)
        self._chunks_per_file = math.prod(outer) // math.prod(self.chunk)
        self.disk.check_chunk(_INDEX_ENTRY_BYTES * self._chunks_per_file, 0)
        self._key, self._metadata, self._outer = key, metadata, tuple(outer)
        self._plain = _plain_chunks(metadata, info.dtype)
        self._open(tree)

    @property
    def version(self) -> str:
        """It does not depend on attributes, or on the store's other arrays."""
        if (inventory := self._tree.inventory) is None:
            return self.disk.version
        layout = {key: self._metadata.get(key) for key in _LAYOUT}
        return digest([json.dumps(layout, sort_keys=True), inventory.version])

    def pinned(self, box: Box | None = None) -> Self:
        if self._tree.inventory is not None:
            return self
        spans = zip(whole_box(self.info.shape) if box is None else box, self._outer, strict=True)
        cells = [range(span[0] // size, span[-1] // size + 1) if span else span for span, size in spans]
        with reading(self.name, self.disk):
            (reader := copy.copy(self))._open(tree := self._tree.pinned(self._key, cells))  # noqa: SLF001
        if (inventory := tree.inventory) is not None:
            # A chunk that was deleted has left its time only on its folder.
            sparse = len(inventory) < math.prod(map(len, cells))
            reader.chunks_changed_ns = max(inventory.changed_ns, inventory.folders_changed_ns * sparse)
        return reader

    def fill(self, box: Box, out: Array) -> None:
        if not box:
            out[...] = self._array[...]
        elif self._plain:
            for position, part, place in chunks_of(box, self.chunk):
                if (chunk := self._decoded(position, self._plain)) is None:  # Zarr knows what its fill value means.
                    out[place] = self._array[slices(tuple(span[at] for span, at in zip(box, place, strict=True)))]
                else:
                    out[place] = chunk[slices(part)]
        elif self._chunks_per_file == 1 and all(span.step <= size for span, size in zip(box, self.chunk, strict=True)):
            out[...] = self._array[slices(box)]
        else:
            # zarr would look at every chunk between those that a long step touches, and hold many shards' indices.
            for _, _, place in chunks_of(box, self._outer):
                out[place] = self._array[slices(tuple(span[at] for span, at in zip(box, place, strict=True)))]

    def _decoded(self, position: Shape, plain: "_Plain") -> Array | None:
        """zarr takes several times as long, in handing each chunk from thread to thread."""
        key = joined(self._key, self._array.metadata.encode_chunk_key(position))
        if (data := self._store.chunk(key, slice(None), stored_limit(self.chunk_bytes))) is None:
            return None
        for compressor in plain.compressors:
            data = inflate(data=data, **compressor)
        if len(data) != self.chunk_bytes:
            raise ValueError(f"the chunk {brief(key)} has {len(data)} bytes, and should have {self.chunk_bytes}")
        return np.ndarray(self.chunk, plain.dtype, data)

    def _open(self, tree: Tree) -> None:
        limit = self._chunks_per_file * stored_limit(self.chunk_bytes)
        may_nest = self._metadata["zarr_format"] == 2 and not self._metadata.get("dimension_separator")
        self._tree, self._store = tree, _Store(tree, limit + self._widening, may_nest=may_nest and self.info.ndim > 1)
        self._array: Any = zarr.Array.from_dict(StorePath(self._store, self._key), copy.deepcopy(self._metadata))

    def _version_2(self, config: dict[str, Any]) -> dict[str, Any]:
        if config["id"] in COMPRESSORS:
            return {"id": _BOUNDED, "config": config, "limit": stored_limit(self.chunk_bytes) + self._widening}
        if config["id"] not in _HARMLESS:
            raise Unsupported(f"it needs the codec {brief(config['id'])}, which is not supported", "BAD_FILE")
        for field in ("astype", "encode_dtype", "dtype", "decode_dtype"):
            if (dtype := np.dtype(config.get(field) or "u1")).kind not in "biufc":
                raise ValueError(f"its codec {brief(config['id'])} has the dtype {dtype}")
            self._widening = max(self._widening, math.prod(self.chunk) * (dtype.itemsize - self.info.dtype.itemsize))
        return config

    def _version_3(self, codecs: list[Any]) -> list[dict[str, Any]]:
        """Also finds the innermost chunk."""
        result = []
        for codec in codecs:
            codec = {"name": codec} if isinstance(codec, str) else codec
            name, config = codec["name"].removeprefix("numcodecs."), codec.get("configuration", {})
            if name == "sharding_indexed":
                self.chunk = tuple(config["chunk_shape"])
                lists = {field: self._version_3(config[field]) for field in ("index_codecs", "codecs")}
                codec = codec | {"configuration": config | lists}
            elif (bounded := self._version_2(config | {"id": name})).pop("id") == _BOUNDED:
                codec = {"name": _BOUNDED, "configuration": bounded}
            result.append(codec)
        return result


class _Plain(NamedTuple):
    """Chunks that are a file each of row-major elements, perhaps compressed, as most are."""

    dtype: DType
    compressors: list[dict[str, Any]]
    """The arguments of `inflate`, in the order of decoding."""


def _plain_chunks(metadata: dict[str, Any], dtype: DType) -> _Plain | None:
    if metadata["zarr_format"] == 2:
        compressors = [metadata["compressor"]] if metadata["compressor"] else []
        if metadata["filters"] or metadata.get("order") != "C" or any(each["id"] != _BOUNDED for each in compressors):
            return None
        return _Plain(np.dtype(metadata["dtype"]), [{"config": c["config"], "limit": c["limit"]} for c in compressors])
    first, *rest = metadata["codecs"]
    if first["name"] != "bytes" or any(codec["name"] != _BOUNDED for codec in rest):
        return None
    big = first.get("configuration", {}).get("endian") == "big"
    return _Plain(dtype.newbyteorder(">" if big else "<"), [codec["configuration"] for codec in reversed(rest)])


class _BoundedVersion2(Codec):  # type: ignore[misc]
    codec_id = _BOUNDED

    def __init__(self, config: dict[str, Any], limit: int) -> None:
        self.config, self.limit = config, limit

    def decode(self, buf: Any, out: None = None) -> bytes:
        return inflate(self.config, bytes(buf), self.limit)

    def encode(self, buf: Any) -> NoReturn:
        raise PermissionError("the store is read-only")


@dataclass(frozen=True, eq=False)
class _BoundedVersion3(BytesBytesCodec):
    config: dict[str, Any]
    limit: int

    is_fixed_size = False

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**data["configuration"])

    async def decode(self, chunks_and_specs: Any) -> list[Any]:
        async def one(chunk: Any, spec: Any) -> Any:
            data = await asyncio.to_thread(inflate, self.config, chunk.to_bytes(), self.limit)
            return spec.prototype.buffer.from_bytes(data)

        return [None if chunk is None else await one(chunk, spec) for chunk, spec in chunks_and_specs]

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> NoReturn:
        raise ValueError("a compressed chunk has no fixed size")


numcodecs.register_codec(_BoundedVersion2)
register_codec(_BOUNDED, _BoundedVersion3)


class _Store(Store):
    """It can only get chunks."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, tree: Tree, limit: int, *, may_nest: bool) -> None:
        super().__init__(read_only=True)
        self._tree, self._limit, self._may_nest = tree, limit, may_nest

    def chunk(self, key: str, part: slice, limit: int) -> bytes | None:
        """Older writers put the chunk 0.1 in 0/1 without saying so in the metadata."""
        if (data := self._tree.chunk(key, part, limit)) is not None or not self._may_nest:
            return data
        folder, _, name = key.rpartition("/")
        return self._tree.chunk(joined(folder, name.replace(".", "/")), part, limit)

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(self, key: str, prototype: Any, byte_range: ByteRequest | None = None) -> Any:
        match byte_range:
            case RangeByteRequest(start, end):
                part = slice(int(start), int(end))
            case OffsetByteRequest(offset):
                part = slice(offset, None)
            case SuffixByteRequest(suffix):
                part = slice(-suffix, None)
            case _:
                part = slice(None)
        data = await asyncio.to_thread(self.chunk, key, part, self._limit)
        return None if data is None else prototype.buffer.from_bytes(data)

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise PermissionError("the store only gives chunks")

    get_partial_values = exists = set = delete = list = list_prefix = list_dir = _refuse
