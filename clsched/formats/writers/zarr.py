"""Zarr 3, as a plain array or as the levels of an OME-Zarr 0.5 image. TensorStore encodes it, on its own threads."""

import errno
import json
import math
import os
import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from clsched.boxes import Box, box_shape, box_size, cells, common, index_of, overlap, pieces, slices, whole_box
from clsched.errors import InvalidArgument, brief
from clsched.formats.ome_zarr import MOST_LISTED_CHANNELS, Json, channels_metadata, image_metadata
from clsched.formats.writers.output import Member, Output
from clsched.formats.zarr import AXES_ATTRIBUTE
from clsched.images import LABEL_IMAGE, as_ome, channel_labels, window_of
from clsched.labels import axes_json
from clsched.limits import KIB, MIB, PIECE_BYTES, format_size
from clsched.netcdf import for_xarray
from clsched.tensor import Array, Shape
from clsched.units import kind_of, kinds_of

_CHUNK_BYTES, _MOST_CHUNK_BYTES = 512 * KIB, 256 * MIB
_SHARD_BYTES, _MOST_SHARD_CHUNKS = PIECE_BYTES, 4096
_HELD_BYTES = 256 * MIB  # Further files that have come only in part wait on the disk.
# So much is encoded and flushed behind the callers' backs. One file keeps about one core busy.
_WRITING_BYTES = min(os.cpu_count() or 1, 16) * _SHARD_BYTES
_LEAST_FILE_BYTES = _WRITING_BYTES // 256  # A smaller file counts as that much.
_FILES_PER_CALL = 32
_SAMPLE_SIZE = 1 << 18
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CODECS = [_BYTES, {"name": "zstd", "configuration": {"level": 1, "checksum": False}}]


def check_chunks(member: Member, chunks: Shape) -> None:
    if len(chunks) != member.info.ndim or min(chunks, default=1) < 1:
        raise InvalidArgument(f"chunks needs a size of 1 or more for each axis of {member.info}, not {brief(chunks)}")
    if math.prod(map(min, chunks, member.info.shape)) * member.info.dtype.itemsize > _MOST_CHUNK_BYTES:
        raise InvalidArgument(f"a chunk of shape {chunks} is over the limit of {format_size(_MOST_CHUNK_BYTES)}")


@dataclass
class _Part:
    """The values of one of the store's files, while they are coming."""

    left: int
    values: Array | None
    spool: Path


class ZarrOutput(Output):
    def __init__(self, path: Path, members: Mapping[str, Member], chunks: Shape, *, sharded: bool) -> None:
        """A lone member is an image too if its axes allow it. Several are levels, and the first is the finest."""
        self._path, self._members, self._finest = path, members, next(iter(members))
        first, self._units, self._arrays = members[self._finest], dict[str, Shape](), dict[str, Any]()
        self._axes, chunks = as_ome(first.axes), chunks or _usual_chunks(first)
        self._parts, self._held, self._lock = dict[tuple[str, Box], _Part](), 0, threading.Lock()
        self._writes, self._unflushed_bytes = deque[tuple[Any, int]](), 0
        self._sampled = _sampled_box(first)
        self._sample = np.zeros(box_shape(self._sampled), first.info.dtype) if self._axes else None
        for level, (key, member) in enumerate(members.items()):
            own = tuple(max(min(pair), 1) for pair in zip(chunks, member.info.shape, strict=True))
            self._units[key] = unit = _shard(member, own) if sharded else own
            own_path = path / str(level) if self._axes else path
            self._arrays[key] = _created(own_path, self._metadata(member, unit, own if sharded else None))

    def unit(self, key: str) -> Shape:
        return self._units[key]

    def write(self, key: str, box: Box, values: Array) -> None:
        if key == self._finest and self._sample is not None and (both := common(self._sampled, box)):
            self._sample[index_of(both, self._sampled)] = values[index_of(both, box)]
        for piece in pieces(box, self._units[key], _FILES_PER_CALL, range(len(box))):
            self._write_piece(key, piece, values[index_of(piece, box)])

    def _write_piece(self, key: str, box: Box, values: Array) -> None:
        touched = list(cells(whole_box(self._members[key].info.shape), self._units[key], box))
        if sum(map(box_size, touched)) == values.size:  # A call for each file would keep the threads at the GIL.
            self._begin(key, box, values, len(touched), is_own=False)
            return
        for cell in touched:
            part = overlap(box, cell) or ()
            own = values[index_of(part, box)]
            if (whole := own if part == cell else self._gathered(key, cell, part, own)) is not None:
                self._begin(key, cell, whole, 1, is_own=part != cell)

    def finish(self) -> None:
        """An image's own metadata comes last, so no reader takes the store for one before it is whole."""
        assert not self._parts
        self._wait(0)
        if self._sample is None:
            return
        levels = {str(level): as_ome(member.axes) for level, member in enumerate(self._members.values())}
        ome, attrs = image_metadata(levels, kinds_of(self._axes), name="image"), self._members[self._finest].attrs
        ome |= (
            {LABEL_IMAGE: attrs[LABEL_IMAGE]} if isinstance(attrs.get(LABEL_IMAGE), dict) else self._omero(self._sample)
        )
        group = {"zarr_format": 3, "node_type": "group", "attributes": {"ome": ome}}
        (self._path / "zarr.json").write_text(json.dumps(group, indent=1))

    def close(self) -> None:
        while self._writes:
            self._writes.popleft()[0].exception()

    def _begin(self, key: str, box: Box, values: Array, files: int, *, is_own: bool) -> None:
        """Begins to write so many whole files. Values that are not the writer's own are copied first."""
        write = self._arrays[key][slices(box)].write(values, can_reference_source_data_indefinitely=is_own)
        with self._lock:
            self._writes.append((write.commit, nbytes := max(values.nbytes, files * _LEAST_FILE_BYTES)))
            self._unflushed_bytes += nbytes
        _awaited(write.copy)
        self._wait(_WRITING_BYTES)

    def _wait(self, most_bytes: int) -> None:
        """Until the files that are being written have no more than that."""
        while True:
            with self._lock:
                if self._unflushed_bytes <= most_bytes:
                    return
                oldest, nbytes = self._writes.popleft()
                self._unflushed_bytes -= nbytes
            _awaited(oldest)

    def _metadata(self, member: Member, unit: Shape, chunks: Shape | None) -> Json:
        info, axes, attrs = member
        attrs = for_xarray(attrs, info.dtype.kind)
        if any(axes) and not (self._axes and all(axis.placed for axis in self._axes)):  # OME-Zarr places every axis.
            attrs = attrs | {AXES_ATTRIBUTE: axes_json(axes)}
        sharding = {"chunk_shape": chunks, "codecs": _CODECS, "index_codecs": [_BYTES, {"name": "crc32c"}]}
        return {
            "shape": info.shape,
            "data_type": info.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": unit}},
            "codecs": _CODECS if chunks is None else [{"name": "sharding_indexed", "configuration": sharding}],
            "attributes": attrs,
        } | ({"dimension_names": [axis and axis.name for axis in axes]} if any(axes) else {})

    def _omero(self, sample: Array) -> Json:
        kinds, attrs = kinds_of(self._axes), self._members[self._finest].attrs
        channels = np.moveaxis(sample, kinds.index("channel"), 0) if "channel" in kinds else sample[None]
        count = self._members[self._finest].info.shape[kinds.index("channel")] if "channel" in kinds else 1
        if sample.dtype.kind == "c" or not 0 < count <= MOST_LISTED_CHANNELS:
            return {}
        windows = [window_of(np.sort(each[np.isfinite(each)].astype(float))) for each in channels]
        return {"omero": channels_metadata(channel_labels(attrs, count), windows)}

    def _gathered(self, key: str, cell: Box, part: Box, values: Array) -> Array | None:
        """Gives all of the cell once this was its last part."""
        nbytes, shape = box_size(cell) * values.itemsize, box_shape(cell)
        with self._lock:
            if (held := self._parts.get((key, cell))) is None:
                spool = self._path.with_name(f"{list(self._members).index(key)}-{[span.start for span in cell]}")
                held = self._parts[key, cell] = _Part(box_size(cell), None, spool)
                if self._held + nbytes <= _HELD_BYTES:
                    held.values, self._held = np.empty(shape, values.dtype), self._held + nbytes
                else:
                    with spool.open("xb") as file:
                        os.posix_fallocate(file.fileno(), 0, nbytes)  # Running out of space later would be a SIGBUS.
        whole = np.memmap(held.spool, values.dtype, "r+", shape=shape) if held.values is None else held.values
        whole[index_of(part, cell)] = values
        with self._lock:
            held.left -= values.size
            if held.left:
                return None
            del self._parts[key, cell]
            self._held -= 0 if held.values is None else nbytes
        held.spool.unlink(missing_ok=True)
        return whole


def _created(path: Path, metadata: Json) -> Any:
    import tensorstore

    context = {"file_io_locking": {"mode": "none"}}  # Nobody else knows of the store yet.
    store = {"driver": "file", "path": f"{path.absolute()}/"}
    spec = {"driver": "zarr3", "kvstore": store, "metadata": metadata | {"attributes": {}}, "context": context}
    array, document = _awaited(tensorstore.open(spec, create=True)), path / "zarr.json"
    # TensorStore takes no integer of over 64 bits, which an attr may be.
    document.write_text(json.dumps(json.loads(document.read_bytes()) | {"attributes": metadata["attributes"]}))
    return array


def _awaited(future: Any) -> Any:
    """TensorStore's errors have only text, with the paths of the files in it."""
    try:
        return future.result()
    except ValueError as error:
        codes = (code for code in errno.errorcode if f"os_error_code='{code}'" in str(error))
        raise OSError(code := next(codes, errno.EIO), os.strerror(code)) from error


def _is_apart(member: Member, axis: int) -> bool:
    return kind_of(member.axes[axis]) in ("time", "channel") and axis < member.info.ndim - 2


def _usual_chunks(member: Member) -> Shape:
    """About as long along each axis, so that a plane across any of them reads little. Times and channels lie apart."""
    shape = member.info.shape
    chunk = [1 if _is_apart(member, axis) else 1 << max(size - 1, 0).bit_length() for axis, size in enumerate(shape)]
    while math.prod(map(min, chunk, shape)) * member.info.dtype.itemsize > _CHUNK_BYTES:
        chunk[chunk.index(max(chunk))] //= 2
    return tuple(chunk)


def _shard(member: Member, chunk: Shape) -> Shape:
    """Whole chunks. The later axes are doubled first, since a tile tends to have whole rows."""
    shard, shape = list(chunk), member.info.shape
    most = min(_SHARD_BYTES // member.info.dtype.itemsize, _MOST_SHARD_CHUNKS * math.prod(chunk))
    while axes := [a for a in range(len(shard))[::-1] if shard[a] < shape[a] and not _is_apart(member, a)]:
        if 2 * math.prod(shard) > most:
            break
        shard[min(axes, key=lambda a: shard[a] // chunk[a])] *= 2
    return tuple(
        min(size, -(-max(whole, 1) // step) * step) for size, whole, step in zip(shard, shape, chunk, strict=True)
    )


def _sampled_box(member: Member) -> Box:
    """Evenly spaced positions, in every channel if those are few. The steps are odd, unlike most patterns in data."""
    shape, steps = member.info.shape, [1] * member.info.ndim
    kept = [
        kind == "channel" and size <= MOST_LISTED_CHANNELS
        for kind, size in zip(kinds_of(member.axes), shape, strict=True)
    ]
    while box_size(box := tuple(range(min(s, n) // 2, n, s) for n, s in zip(shape, steps, strict=True))) > _SAMPLE_SIZE:
        axis = max((a for a in range(len(shape)) if not kept[a]), key=lambda a: len(box[a]))
        steps[axis] += 2 * (1 + steps[axis] // 8)
    return box
