"""safetensors files, and checkpoints that are sharded over several."""

import itertools
import json
import re
from bisect import bisect_right
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from clsched.errors import InvalidArgument, brief
from clsched.formats.disk import Disk, File
from clsched.formats.raw import Raw
from clsched.formats.reader import MAX_HEADER_BYTES, FileTensors, Reader, Unsupported
from clsched.labels import KEY, MAX_ATTRS_BYTES, METADATA
from clsched.limits import KIB
from clsched.tensor import DTYPES, TensorInfo

_COMMON_METADATA_BYTES = KIB // 4
_MOST_METADATA_BYTES = MAX_ATTRS_BYTES - 2 * KIB
_DTYPES = {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)}
_DTYPES |= {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"}
_DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
_DTYPES |= {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"}


def read_safetensors(contents: FileTensors, file: File, *, sharded: bool = False) -> None:
    """The safetensors library does not tell where a tensor lies, which reading into a caller's buffer needs."""
    with file.opened() as stream:
        length = int.from_bytes(stream.read(8), "little")
        try:
            if length > MAX_HEADER_BYTES:
                raise ValueError(f"its length of {length} bytes is over the limit of {MAX_HEADER_BYTES}")
            entries = dict(json.loads(stream.read(length)).items())
            metadata = entries.pop(METADATA, None)
            spans = sorted((int(entry["data_offsets"][0]), int(entry["data_offsets"][1])) for entry in entries.values())
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
            raise ValueError(f"the header is truncated or is not a safetensors header: {brief(str(error))}") from None
    if any(before[1] > after[0] for before, after in itertools.pairwise(spans)):
        raise ValueError("its header gives the same bytes to two tensors")
    file.require(8 + length + max((end for _, end in spans), default=0))
    for key, entry in entries.items():
        if key in contents.readers or key in contents.refused:
            raise ValueError(f"two of its files hold {brief(key)}, so they are not shards of one checkpoint")
        contents.add(key, _tensor, file, 8 + length, entry)
    contents.checkpoint = True
    if len(entries) == 1 and (reader := contents.readers.get(key := next(iter(entries)))) and not sharded:
        reader.labelled(attrs={KEY: key})
    if isinstance(metadata, dict):
        _share_out(metadata, [contents.readers[key] for key in entries if key in contents.readers])


def read_index(contents: FileTensors, file: File) -> None:
    """The index says which shard holds each tensor. A shard that is missing costs only its own tensors."""
    index = json.loads(file.read(MAX_HEADER_BYTES))
    if not isinstance(index, dict) or not isinstance(places := index.get("weight_map"), dict):
        raise ValueError("it has no weight_map, so it is not the index of a checkpoint")
    shards: dict[Path, FileTensors] = {}
    contents.checkpoint = True

    def tensor(key: str, path: Path) -> Reader:
        refuse_pickle(file.disk, path)
        if (shard := shards.get(path)) is None:
            shard = FileTensors(file.disk, file.disk.name(path))
            read_safetensors(shard, file.disk.file(path), sharded=True)
            shards[path] = shard
        return shard.one(key)

    for key, name in places.items():
        contents.add(key, tensor, key, file.path.parent / name)
    for shard in shards.values():
        for key in sorted({*shard.readers, *shard.refused} - places.keys()):
            with contents.member(key):
                raise Unsupported(f"it lies in {shard.name}, but the index does not list it", "NO_SUCH_KEY")


def read_folder(contents: FileTensors, paths: Sequence[Path]) -> None:
    """A checkpoint with no index. Its shards' names may still tell that one is missing."""
    names = {path.name for path in paths}
    for path in paths:
        if match := re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\..*)", path.name):
            series = [name for name in names if name.startswith(match[1]) and name.endswith(match[3])]
            if len(series) < int(match[4]):
                raise ValueError(f"it has only {len(series)} of the shards {brief(f'{match[1]}*{match[3]}')}")
        read_safetensors(contents, contents.disk.file(path), sharded=len(paths) > 1)


def refuse_pickle(disk: Disk, path: Path) -> None:
    if path.suffix.lower() in (".pt", ".pth", ".ckpt", ".pkl", ".pickle") or path.match("pytorch_model*.bin"):
        message = f"{disk.name(path)} is a pickle, and reading one can run any code; save it as .safetensors"
        raise InvalidArgument(message, "BAD_FILE")


def _share_out(metadata: dict[str, Any], readers: Sequence[Reader]) -> None:
    """Every tensor gets the short entries. Each of the others goes to one, since there may be thousands of tensors."""
    sizes = {key: len(json.dumps({key: value})) for key, value in metadata.items()}
    keys = sorted(metadata, key=sizes.__getitem__)
    totals = list(itertools.accumulate(sizes[key] for key in keys))
    count = bisect_right(totals, _COMMON_METADATA_BYTES)
    rest, common = deque(keys[count:]), {key: metadata[key] for key in keys[:count]}
    for reader in readers:
        own, room = dict(common), _MOST_METADATA_BYTES
        while rest and (room := room - sizes[rest[0]]) >= 0:
            key = rest.popleft()
            own[key] = metadata[key]
        reader.labelled(attrs={METADATA: own} if own else None)
    if rest and readers:
        readers[0].warn(f"there is no room in the attrs for {brief(list(rest))} of the file's metadata")


def _tensor(file: File, base: int, entry: Any) -> Reader:
    if (dtype := DTYPES.get(_DTYPES.get(entry["dtype"], ""))) is None:
        raise Unsupported(f"it has the unsupported dtype {brief(entry['dtype'])}")
    start, end = map(int, entry["data_offsets"])
    reader = Raw(file, base + start, entry["shape"], dtype)
    if start < 0 or end - start != reader.info.nbytes:
        raise ValueError("its offsets do not match its shape")
    return reader


def header(infos: Mapping[str, TensorInfo], metadata: dict[str, str]) -> bytes:
    """What a file starts with if those tensors follow in that order. The library writes only from memory."""
    names, end = {ours: theirs for theirs, ours in _DTYPES.items()}, 0
    entries: dict[str, object] = {METADATA: metadata} if metadata else {}
    for key, info in infos.items():
        entries[key] = {"dtype": names[info.dtype.name], "shape": info.shape, "data_offsets": [end, end + info.nbytes]}
        end += info.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
