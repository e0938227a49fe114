"""Readers for the values that a format's own readers show, where those are not the stored numbers."""

import copy
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from clsched.boxes import Box
from clsched.formats.disk import digest
from clsched.formats.reader import Reader, Unsupported
from clsched.netcdf import PACKING_ATTRS, Packing, packing_of
from clsched.tensor import Array, TensorInfo

_Convert = Callable[[Array], Array]
_Keys = Collection[str]


class Decoded(Reader):
    """A function of each stored element. The shape may be smaller than the stored one, which then has padding."""

    def __init__(
        self, stored: Reader, info: TensorInfo, convert: _Convert, spent: _Keys = (), packing: Packing | None = None
    ) -> None:
        """`spent` are the attrs that hold only for the stored numbers."""
        super().__init__(stored.disk, stored.name, info, stored.chunk)
        self.axes, self.order, self.sequential = stored.axes, stored.order, stored.sequential
        self.attrs = {key: value for key, value in stored.attrs.items() if key not in spent}
        self._stored, self._convert, self._packing = stored, convert, packing

    @property
    def version(self) -> str:
        return digest([self._stored.version, self._packing])

    def pinned(self, box: Box | None = None) -> Reader:
        if (stored := self._stored.pinned(box)) is self._stored:
            return self
        reader = copy.copy(self)
        reader._stored, reader.chunks_changed_ns = stored, stored.chunks_changed_ns  # noqa: SLF001
        return reader

    def fill(self, box: Box, out: Array) -> None:
        out[...] = self._convert(self._stored.read(box))


def follow_conventions(reader: Reader, attrs: Mapping[str, Any]) -> None:
    """Has the reader decoded as netCDF's conventions say. The attrs are as stored, since their dtypes count."""
    if given := {key: attrs[key] for key in PACKING_ATTRS if key in attrs}:
        reader.decoder = partial(_unpacked, attrs=given)


def refuse_decoding(reader: Reader, cause: str) -> None:
    def refuse(_: Reader) -> Reader:
        raise Unsupported(f"{cause}; raw=True or --raw gives the stored numbers", "BAD_FILE")

    reader.decoder = refuse


def _unpacked(stored: Reader, attrs: Mapping[str, Any]) -> Reader:
    if (packing := packing_of(attrs, stored.info.dtype)) is None:
        return stored
    return Decoded(stored, TensorInfo(stored.info.shape, packing.dtype), packing.unpack, packing.spent, packing)
