"""The keys of the Zarr groups under /zarr, /ome and /ome-stride."""

import math
import re

from aiohttp import web

from clsched.errors import InvalidArgument, NotFound, brief
from clsched.web.arrays import Method, group_metadata
from clsched.web.contrast import Histograms
from clsched.web.plain import plain_arrays
from clsched.web.pyramid import Pyramid
from clsched.web.replies import Replies
from clsched_client import Tensor

METHODS: dict[str, Method] = {"ome": "mean", "ome-stride": "stride"}

_CHUNK = re.compile(r"(?P<array>[^/]+)/c(?P<position>(/[^/]*)*)")
_METADATA = re.compile(r"((?P<array>[^/]+)/)?zarr\.json")


def is_chunk(request: web.Request) -> bool:
    """Whether a reader would take a 404 for a chunk of zeros."""
    return ".zarr/" in request.path and bool(_CHUNK.fullmatch(request.path.rpartition(".zarr/")[2]))


class ZarrRoutes:
    def __init__(self, replies: Replies, histograms: Histograms) -> None:
        self._replies, self._histograms = replies, histograms

    async def get(self, request: web.Request) -> web.StreamResponse:
        key, method = request.match_info["key"], METHODS.get(request.match_info["group"])
        if not (parts := _METADATA.fullmatch(key) or _CHUNK.fullmatch(key)):
            # Readers probe for the keys of Zarr v2, and must find none.
            raise NotFound(f"there is no key {brief(key)}; this is a Zarr v3 group, described by its zarr.json")

        async def reply(tensor: Tensor) -> web.StreamResponse:
            pyramid = Pyramid(tensor, method) if method else None
            arrays = pyramid.arrays if pyramid else plain_arrays(tensor)
            if not parts["array"]:
                attributes = pyramid.attributes(await self._histograms.of(tensor)) if pyramid else {}
                return web.json_response(group_metadata(arrays, attributes))
            if not (array := arrays.get(parts["array"])):
                raise NotFound(f"there is no array {brief(parts['array'])}; this group has {', '.join(arrays)}")
            if parts.re is _METADATA:
                return web.json_response(array.metadata())
            values = array.chunk(_position(parts["position"]))
            nbytes = math.prod(array.chunk_shape) * values.dtype.itemsize
            return await self._replies.send(request, values, array.encoded, nbytes=nbytes)

        return await self._replies.about(request, request.match_info["name"], reply)


def _position(text: str) -> list[int]:
    if not re.fullmatch(r"(/[0-9]{1,19})*", text):
        raise InvalidArgument(f"a chunk's key is c and a number for each axis, as in c/0/2, not {brief(f'c{text}')}")
    return [int(number) for number in text.split("/")[1:]]
