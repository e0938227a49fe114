"""Keeps a Zarr reader from decoding a tensor's chunks by the metadata of one that had the name before.

A reader never asks for the metadata again, and its requests say nothing of it but how they spell a chunk's key. So each
layout that a name has had is an *edition*, and editions take turns with the spellings that Zarr allows. When those run
out the chunks get wider, so that an older reader cannot decode them.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from cachetools import LRUCache

from clsched.labels import axes_json
from clsched.limits import REVISIONS
from clsched.netcdf import PACKING_ATTRS
from clsched.web.arrays import ZarrArray
from clsched_client import Tensor

_NAMES = 4096
_EDITIONS = 64
_SPELLINGS = ("default", "/"), ("v2", "/"), ("default", "."), ("v2", ".")


@dataclass
class Edition:
    number: int
    layout: object
    rows: int
    """The most that a reader has been told of."""
    rank: int

    def of(self, array: ZarrArray) -> ZarrArray:
        lap, spelling = self._turn
        chunk_shape = [*array.chunk_shape[:-1], *(size + lap for size in array.chunk_shape[-1:])]
        return array._replace(chunk_shape=chunk_shape, key_encoding=spelling)

    def spells(self, key: str) -> bool:
        name, separator = self._turn[1]
        return key.startswith("c") == (name == "default") and {"/": ".", ".": "/"}[separator] not in key

    @property
    def _turn(self) -> tuple[int, tuple[str, str]]:
        lap, turn = divmod(self.number % _EDITIONS, len(_SPELLINGS) if self.rank > 1 else 2)  # Short keys look alike.
        return lap, _SPELLINGS[turn]


class Editions:
    """A tensor's generation is where its editions start, so that processes agree that have seen different ones."""

    def __init__(self) -> None:
        self._known: LRUCache[Hashable, list[Edition]] = LRUCache(_NAMES)

    def current(self, group: str, tensor: Tensor, *, shifts: bool) -> Edition:
        """The one for a new reader. `shifts` says that an append moves the other rows, as along a reversed axis."""
        known, rows = self._known.setdefault((group, tensor.name), []), _rows(tensor)
        for edition in _fitting(known, tensor, shifts):
            if edition.number >= tensor.generation:
                edition.rows = rows
                return edition
        changes = int(str(tensor.version).rpartition(".")[2]) % REVISIONS
        number = max([tensor.generation + changes * shifts, *(edition.number + 1 for edition in known)])
        known.append(edition := Edition(number, _layout(tensor), rows, tensor.ndim))
        del known[:-_EDITIONS]
        return edition

    def of_reader(self, group: str, tensor: Tensor, key: str, *, shifts: bool) -> Edition | None:
        """The one for a reader that asks for that chunk, unless its metadata no longer suits the tensor."""
        for edition in _fitting(self._known.get((group, tensor.name), ()), tensor, shifts):
            if edition.spells(key):
                return edition
        return edition if (edition := self.current(group, tensor, shifts=shifts)).spells(key) else None


def _fitting(known: Sequence[Edition], tensor: Tensor, shifts: bool) -> list[Edition]:
    layout, rows = _layout(tensor), _rows(tensor)
    return [each for each in reversed(known) if each.layout == layout and rows * shifts <= each.rows <= rows]


def _rows(tensor: Tensor) -> int:
    return tensor.shape[0] if tensor.ndim else 0


def _layout(tensor: Tensor) -> object:
    """All that a reader needs to give each number its value and its place. Appends leave it the same."""
    quantization, attrs = tensor.quantization, tensor.attrs
    # Scales along axis 0 grow with the tensor, so the tensor's own identity stands for them.
    scales = str(tensor.version).partition(".")[0] if quantization and quantization.axis == 0 else quantization
    return tensor.dtype, tensor.ndim, tensor.shape[1:], axes_json(tensor.axes), scales, [*map(attrs.get, PACKING_ATTRS)]
