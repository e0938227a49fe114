"""The keys of the Zarr groups under /zarr, /ome and /ome-stride."""

import math
import re

from aiohttp import web

from clsched.errors import InvalidArgument, NotFound, brief
from clsched.web.arrays import Method, group_metadata
from clsched.web.contrast import Histograms
from clsched.web.editions import Edition, Editions
from clsched.web.plain import plain_arrays
from clsched.web.pyramid import Pyramid
from clsched.web.replies import Replies
from clsched_client import Tensor

METHODS: dict[str, Method] = {"ome": "mean", "ome-stride": "stride"}

_CHUNK = re.compile(r"(?P<array>[^/]+)/(?P<chunk>c([/.].*)?|[0-9][0-9/.]*)")
_ROWS = "-of-"
_METADATA = re.compile(r"((?P<array>[^/]+)/)?zarr\.json")


def is_chunk(request: web.Request) -> bool:
    """Whether a reader would take a 404 for a chunk of zeros."""
    return ".zarr/" in request.path and bool(_CHUNK.fullmatch(request.path.rpartition(".zarr/")[2]))


class ZarrRoutes:
    def __init__(self, replies: Replies, histograms: Histograms) -> None:
        self._replies, self._histograms, self._editions = replies, histograms, Editions()

    async def get(self, request: web.Request) -> web.StreamResponse:
        key, method = request.match_info["key"], METHODS.get(group := request.match_info["group"])
        if not (parts := _METADATA.fullmatch(key) or _CHUNK.fullmatch(key)):
            # Readers probe for the keys of Zarr v2, and must find none.
            raise NotFound(f"there is no key {brief(key)}; this is a Zarr v3 group, described by its zarr.json")

        async def reply(tensor: Tensor) -> web.StreamResponse:
            shifts = bool(method and tensor.ndim and (first := tensor.axes[0]) and first.spacing < 0)
            # An append moves all rows along a reversed axis. So the group names levels that have only today's rows.
            path, _, rows = (parts["array"] or "").partition(_ROWS) if shifts else (parts["array"], "", "")
            if rows and not (rows.isdecimal() and len(rows) < 20 and int(rows) <= len(tensor)):
                raise NotFound(f"{brief(tensor.name)} does not have {brief(rows)} rows; open it again")
            edition = self._edition(group, tensor, parts, lasting=bool(rows), shifts=shifts)
            pyramid = Pyramid(tensor[: int(rows)] if rows else tensor, method) if method else None
            arrays = pyramid.arrays if pyramid else plain_arrays(tensor)
            members = {name: edition.of(array) for name, array in arrays.items()}
            if not path:
                suffix = f"{_ROWS}{len(tensor)}" if shifts else ""
                lasting = self._edition(group, tensor, parts, lasting=shifts, shifts=shifts)
                members |= {name + suffix: lasting.of(array) for name, array in arrays.items()}
                attributes = await pyramid.attributes(self._histograms, suffix) if pyramid else {}
                return web.json_response(group_metadata(members, attributes))
            if not (array := members.get(path)):
                raise NotFound(f"there is no array {brief(path)}; this group has {', '.join(arrays)}")
            if parts.re is _METADATA:
                return web.json_response(array.metadata())
            values = array.chunk(_position(parts["chunk"], len(array.chunk_shape)))
            nbytes = math.prod(array.chunk_shape) * values.dtype.itemsize
            return await self._replies.send(request, values, array.encoded, nbytes=nbytes)

        return await self._replies.about(request, request.match_info["name"], reply)

    def _edition(self, group: str, tensor: Tensor, parts: re.Match[str], *, lasting: bool, shifts: bool) -> Edition:
        """Levels whose paths say their rows have editions of their own, which appends leave alone."""
        group, shifts = group + _ROWS * lasting, shifts and not lasting
        if parts.re is _METADATA:
            return self._editions.current(group, tensor, shifts=shifts)
        if edition := self._editions.of_reader(group, tensor, parts["chunk"], shifts=shifts):
            return edition
        raise NotFound(f"{brief(tensor.name)} no longer has the layout that this reader knows; open it again")


def _position(key: str, rank: int) -> list[int]:
    if not re.fullmatch(r"(c|[0-9]{1,19})([/.][0-9]{1,19})*", key):
        raise InvalidArgument(f"a chunk's key is c and a number for each axis, as in c/0/2, not {brief(key)}")
    return [] if (key, rank) == ("0", 0) else [int(number) for number in re.findall("[0-9]+", key)]
