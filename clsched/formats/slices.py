"""A folder of TIFF files or pictures, as one stack."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from clsched.boxes import Box
from clsched.errors import brief
from clsched.formats.numbering import in_natural_order, oddity, parsed_names
from clsched.formats.reader import UNLIKE_PALETTES, FileTensors, Format, Reader, reading, unplaced
from clsched.labels import warnings_in
from clsched.tensor import Array, TensorInfo

_EXTRA = re.compile("(?i)mask(?!ed)|thumb")

Parts = Mapping[Path, FileTensors]


def read_slices(contents: FileTensors, paths: Sequence[Path], read: Format) -> None:
    """Alike files are one stack. Otherwise each series of names is a stack, and each other file has its name as key.

    A stack that has only masks and thumbnails beside it is the folder's main tensor.
    """
    parts, spread = _data_sets(contents, paths, read)
    if spread and len(parts) == 1:
        (only,) = parts.values()
        contents.readers, contents.refused = only.readers, only.refused
        return
    if _are_alike(parts):
        _add_stacks(contents, "", parts)
        return
    series: dict[tuple[str, ...], dict[Path, FileTensors]] = {}
    for path, name in parsed_names(list(parts)).items():
        parts[path].all()  # A damaged slice must not pass for one of another kind.
        series.setdefault(name.texts, {})[path] = parts[path]
    images = {path for path in parts if not _EXTRA.search(path.name)}
    for members in series.values():
        if len(members) > 1 and _are_alike(members) and (pattern := _pattern(members)) not in contents.readers:
            _add_stacks(contents, pattern, members)
            if members.keys() == images and pattern in contents.readers:
                contents.default = pattern
                extras = [path.name for path in parts if path not in images]
                contents.readers[pattern].warn(f"masks and thumbnails are not among its slices: {brief(extras)}")
            continue
        for path, part in members.items():
            contents.readers |= {f"{path.name}/{key}".rstrip("/"): reader for key, reader in part.readers.items()}
            contents.refused |= {f"{path.name}/{key}".rstrip("/"): error for key, error in part.refused.items()}


def _data_sets(folder: FileTensors, paths: Sequence[Path], read: Format) -> tuple[Parts, bool]:
    """The contents of each file, and whether any lies in several files. Files that describe each other count once."""
    disk = folder.disk
    parts: dict[Path, FileTensors] = {}
    files: dict[Path, set[Path]] = {}
    owners: dict[Path, Path] = {}
    for path in in_natural_order(paths):
        if path in owners:
            continue
        part = FileTensors(disk, disk.name(path), folder.raw)
        with reading(part.name, disk):
            own = read(part, disk.file(path)) or {path}
            part.decode()
        # A copy of one file of a data set describes all of it again, and a later file may describe more of it.
        rivals = {owners[each] for each in own if each in owners} & parts.keys()
        if fuller := [rival for rival in rivals if len(files[rival]) >= len(own)]:
            parts[fuller[0]].warn(f"{brief(path.name)} is left out, since it describes the same data as another file")
            continue
        for rival in rivals:
            del parts[rival]
        parts[path], files[path] = part, own
        owners |= dict.fromkeys(own, path)
    return parts, any(len(own) > 1 for own in files.values())


def _are_alike(parts: Parts) -> bool:
    def likeness(path: Path, part: FileTensors) -> Any:
        return _EXTRA.findall(path.name.lower()), [
            (key, reader.info, [axis and axis.name for axis in reader.axes], reader.attrs.get("photometric"))
            for key, reader in part.readers.items()
        ]

    first = likeness(*next(iter(parts.items())))
    return all(not part.refused and likeness(path, part) == first for path, part in parts.items())


def _pattern(parts: Parts) -> str:
    """Such as `slice_*.tif`."""
    names = [path.name for path in parts]
    start = _shared_start(names)
    return f"{start}*{_shared_start([name[len(start) :][::-1] for name in names])[::-1]}"


def _shared_start(texts: Sequence[str]) -> str:
    """It ends with no digit, so that it holds no part of a number."""
    shared = itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in shared).rstrip("0123456789")


def _add_stacks(contents: FileTensors, pattern: str, parts: Parts) -> None:
    warning = oddity(list(parts))
    for key in next(iter(parts.values())).readers:
        slices = [part.readers[key] for part in parts.values()]
        contents.add(f"{pattern}/{key}".strip("/"), _Stack, contents.name, slices, warning)


class _Stack(Reader):
    def __init__(self, name: str, slices: Sequence[Reader], warning: str | None) -> None:
        first, self._slices = slices[0], slices
        info = TensorInfo((len(slices), *first.info.shape), first.info.dtype)
        super().__init__(first.disk, name, info, (1, *first.chunk))
        # Only what is true of every slice is true of the stack.
        axes = [
            axis if all(other.axes[a] == axis for other in slices) else axis and unplaced(axis.name)
            for a, axis in enumerate(first.axes)
        ]
        self.labelled([None, *axes], {k: v for k, v in first.attrs.items() if all(s.attrs.get(k) == v for s in slices)})
        if "palette" in first.attrs and "palette" not in self.attrs:
            self.warn(UNLIKE_PALETTES)
        for text in filter(None, [warning, *(text for each in slices for text in warnings_in(each.attrs))]):
            self.warn(text)

    def fill(self, box: Box, out: Array) -> None:
        for place, number in enumerate(box[0]):
            self._slices[number].read(box[1:], out[place, ...])
