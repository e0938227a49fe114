"""The page's files, and the JSON that it asks for."""

import math
import re
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from importlib import resources
from pathlib import PurePath

import numpy as np
from aiohttp import web

from clsched.errors import InvalidArgument, brief
from clsched.formats.ome_zarr import MOST_LISTED_CHANNELS
from clsched.images import LABEL_IMAGE
from clsched.units import ome_unit
from clsched.web.contrast import Histograms, Part
from clsched.web.image import Image, can_overlay, where
from clsched.web.replies import ETAG, Replies
from clsched.web.selections import indexed
from clsched_client import Client, Tensor

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_MOST_LISTED = 500


class Page:
    def __init__(self, client: Client, replies: Replies, histograms: Histograms, first_view: dict[str, str]) -> None:
        """`first_view` has what the page's address is to say if it names no tensor."""
        self._client, self._replies, self._histograms, self._first_view = client, replies, histograms, first_view
        self._files = {file.name: file.read_bytes() for file in (resources.files(__package__) / "static").iterdir()}

    async def file(self, request: web.Request) -> web.Response:
        if (name := request.match_info.get("file", "index.html")) not in self._files:
            raise web.HTTPNotFound
        return web.Response(body=self._files[name], content_type=_TYPES[PurePath(name).suffix], charset="utf-8")

    async def devices(self, request: web.Request) -> web.Response:
        return web.json_response([asdict(device) for device in await self._client.devices()])

    async def tensors(self, request: web.Request) -> web.Response:
        """With the name of the one that is `open`, it also lists those that may be its labels."""
        word = request.query.get("filter", "").casefold()
        named = {tensor.name: tensor for tensor in await self._client.tensors() if tensor.name}
        names, shown = sorted(named, key=_natural), named.get(request.query.get("open", ""))
        found = [name for name in names if word in name.casefold()]
        image = None if shown is None else Image.of(shown)
        others = (name for name in names if named[name] is not shown and named[name].dtype.kind != "c")
        answer = {
            "tensors": [_summary(named[name]) for name in found[:_MOST_LISTED]],
            "unlisted": max(len(found) - _MOST_LISTED, 0),
            "overlays": [name for name in others if image and can_overlay(named[name].shape, image)][:_MOST_LISTED],
            "first": self._first_view or ({"name": names[0]} if names else None),
        }
        return web.json_response(answer)

    async def tensor(self, request: web.Request) -> web.StreamResponse:
        async def describe(tensor: Tensor) -> object:
            image = Image.of(tensor)
            axes = [
                asdict(axis) | {"size": size, "kind": kind, "unit": ome_unit(axis, kind) or axis.unit}
                for axis, kind, size in zip(image.axes, image.kinds, image.values.shape, strict=True)
            ]
            labels = image.channel_labels() if image.channel_count <= MOST_LISTED_CHANNELS else []
            return _summary(tensor) | {
                "id": str(tensor.version).rpartition(".")[0].partition("@")[0],
                "version": request[ETAG],
                "axes": axes,
                "channels": [{"name": name, "colour": colour} for name, colour in labels],
                "colours": image.colours,
                "isInk": tensor.attrs.get("photometric") == "miniswhite" or "cyan" in image.photo_channels,
                "isLabels": LABEL_IMAGE in tensor.attrs or tensor.attrs.get("photometric") == "palette",
                "madeFrom": tensor.made_from,
                "attrs": tensor.attrs,
            }

        return await self._about(request, describe)

    async def histograms(self, request: web.Request) -> web.StreamResponse:
        async def measure(tensor: Tensor) -> object:
            given = {key: _number(request, key) for key in ("row", "projected") if key in request.query}
            part = Part(_channels(request, tensor), **given)
            return [each._asdict() for each in await self._histograms.of(tensor, part)]

        return await self._about(request, measure)

    async def extremes(self, request: web.Request) -> web.StreamResponse:
        async def measure(tensor: Tensor) -> object:
            channels = _channels(request, tensor)
            values = Image.of(tensor).channel(slice(channels.start, channels.stop))
            return [_finite(each) for each in await self._histograms.extremes(values)]

        return await self._about(request, measure)

    async def peak(self, request: web.Request) -> web.StreamResponse:
        """Where in a selection its greatest value lies, and that value."""

        async def find(tensor: Tensor) -> object:
            part = indexed(Image.of(tensor).values, request)
            part = where(part == part, part, -np.inf) if part.dtype.kind == "f" else part
            at, value = await self._client.read([part.argmax(), part.max()], priority="high")
            return {"at": list(map(int, np.unravel_index(at, part.shape))), "value": _finite(value)}

        return await self._about(request, find)

    async def _about(self, request: web.Request, answer: Callable[[Tensor], Awaitable[object]]) -> web.StreamResponse:
        async def reply(tensor: Tensor) -> web.Response:
            return web.json_response(await answer(tensor))

        return await self._replies.about(request, request.query.get("name", ""), reply)


def _summary(tensor: Tensor) -> dict[str, object]:
    return {"name": tensor.name, "dtype": tensor.dtype.name, "shape": tensor.shape, "nbytes": tensor.nbytes}


def _natural(name: str) -> tuple[str, str]:
    """Each number gets its length in front, so that 2 comes before 10."""
    return re.sub(r"0*([0-9]+)", lambda number: f"{len(number[1]):06}{number[1]}", name.casefold()), name


def _finite(value: object) -> float | None:
    return number if math.isfinite(number := float(np.asarray(value))) else None


def _channels(request: web.Request, tensor: Tensor) -> range:
    start = _number(request, "channel")
    return range(Image.of(tensor).channel_count)[start : start + min(_number(request, "count"), MOST_LISTED_CHANNELS)]


def _number(request: web.Request, key: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text := request.query.get(key, "")):
        raise InvalidArgument(f"{key} must be a whole number, not {brief(text)}")
    return int(text)
