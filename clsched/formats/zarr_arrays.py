"""One array of a Zarr store: its metadata, and which chunks a box touches."""

import copy
import itertools
import json
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import zarr
from zarr.storage import MemoryStore, StorePath

from clsched.boxes import Box, cells_of, whole_box
from clsched.errors import brief
from clsched.formats.disk import digest
from clsched.formats.reader import Reader, Unsupported, joined, reading, tensor_info
from clsched.formats.zarr_chunks import Place
from clsched.formats.zarr_codecs import Codecs
from clsched.formats.zarr_trees import Tree
from clsched.tensor import DTYPES, Array

_LAYOUT = (
    *("shape", "fill_value", "data_type", "chunk_grid", "chunk_key_encoding", "codecs"),
    *("dtype", "chunks", "order", "filters", "compressor", "dimension_separator"),
)


class ZarrArray(Reader):
    parallel = True

    def __init__(self, tree: Tree, key: str, metadata: dict[str, Any], name: str) -> None:
        version_2 = metadata["zarr_format"] == 2
        kind = metadata["dtype" if version_2 else "data_type"]
        if not isinstance(kind, str) or not (version_2 or (kind in DTYPES and DTYPES[kind].isbuiltin == 1)):
            raise Unsupported(f"it has the unsupported dtype {brief(kind)}")
        info = tensor_info(metadata["shape"], np.dtype(kind))
        outer = metadata["chunks"] if version_2 else metadata["chunk_grid"]["configuration"]["chunk_shape"]
        if version_2:
            order = [{"id": "transpose", "order": range(info.ndim)[::-1]}] * (metadata.get("order") == "F")
            listed = [*order, *(metadata.get("filters") or []), *filter(None, [metadata.get("compressor")])]
            bare: dict[str, Any] = {"filters": None, "compressor": None}
        else:
            listed, bare = metadata["codecs"], {"codecs": [{"name": "bytes", "configuration": {"endian": "little"}}]}
        parsed: Any = zarr.Array.from_dict(StorePath(MemoryStore()), copy.deepcopy(metadata) | bare).metadata
        fill = 0 if parsed.fill_value is None else parsed.fill_value
        self._codecs = Codecs(listed, tuple(outer), np.dtype(kind), fill)
        super().__init__(tree.disk, f"{brief(key)} of {name}" if key else name, info, self._codecs.innermost)
        self.disk.check_chunk(self.chunk_bytes, info.nbytes)
        self.disk.check_chunk(self._codecs.index_bytes, 0)
        self._tree, self._key, self._metadata, self._outer = tree, key, metadata, tuple(outer)
        self._chunk_key = parsed.encode_chunk_key
        self._may_nest = version_2 and not metadata.get("dimension_separator") and info.ndim > 1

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
            (reader := copy.copy(self))._tree = tree = self._tree.pinned(self._key, cells)  # noqa: SLF001
        if (inventory := tree.inventory) is not None:
            # A chunk that was deleted has left its time only on its folder.
            sparse = len(inventory) < math.prod(map(len, cells))
            reader.chunks_changed_ns = max(inventory.changed_ns, inventory.folders_changed_ns * sparse)
        return reader

    def fill(self, box: Box, out: Array) -> None:
        cells = itertools.product(
            *([cell for cell, _ in cells_of(*pair)] for pair in zip(box, self._outer, strict=True))
        )
        self._codecs.fill(self._read, {cell: Place(self._chunk_key(cell)) for cell in cells}, box, out)

    def _read(self, places: Sequence[Place], *, nested: bool = False) -> list[bytes | None]:
        """Older writers put the chunk 0.1 in 0/1 without saying so in the metadata."""
        keys = (joined(self._key, place.key.replace(".", "/") if nested else place.key) for place in places)
        found = list(self._tree.chunks([Place(key, *place[1:]) for key, place in zip(keys, places, strict=True)]))
        if self._may_nest and not nested and (absent := [n for n, data in enumerate(found) if data is None]):
            for number, data in zip(absent, self._read([places[n] for n in absent], nested=True), strict=True):
                found[number] = data
        return found
