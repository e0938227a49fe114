"""The page's files, and the JSON that it polls."""

from dataclasses import asdict
from importlib import resources
from pathlib import PurePath

from aiohttp import web

from clsched.units import ome_unit
from clsched.web.contrast import Histograms, channel_labels
from clsched.web.image import Image
from clsched.web.replies import ETAG, Replies
from clsched_client import Client, Tensor

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_MOST_LISTED = 500


class Page:
    def __init__(self, client: Client, replies: Replies, histograms: Histograms) -> None:
        self._client, self._replies, self._histograms = client, replies, histograms
        self._files = {file.name: file.read_bytes() for file in (resources.files(__package__) / "static").iterdir()}

    async def file(self, request: web.Request) -> web.Response:
        if (name := request.match_info.get("file", "index.html")) not in self._files:
            raise web.HTTPNotFound
        return web.Response(body=self._files[name], content_type=_TYPES[PurePath(name).suffix], charset="utf-8")

    async def devices(self, request: web.Request) -> web.Response:
        return web.json_response([asdict(device) for device in await self._client.devices()])

    async def tensors(self, request: web.Request) -> web.Response:
        word = request.query.get("filter", "").casefold()
        found = {t.name: t for t in await self._client.tensors() if t.name and word in t.name.casefold()}
        listed = [_summary(found[name]) for name in sorted(found)[:_MOST_LISTED]]
        return web.json_response({"tensors": listed, "unlisted": len(found) - len(listed)})

    async def tensor(self, request: web.Request) -> web.StreamResponse:
        async def reply(tensor: Tensor) -> web.Response:
            image, histograms = Image.of(tensor), await self._histograms.of(tensor)
            axes = [
                asdict(axis) | {"size": size, "kind": kind, "unit": ome_unit(axis, kind) or axis.unit}
                for axis, kind, size in zip(image.axes, image.kinds, image.values.shape, strict=True)
            ]
            own = image.channel_axis is not None and image.values.shape[image.channel_axis] == len(histograms)
            labels = channel_labels(tensor, image) if own else [("", "FFFFFF")]
            channels = [
                {"name": name, "colour": colour, **histogram._asdict()}
                for (name, colour), histogram in zip(labels, histograms, strict=True)
            ]
            details = {"version": request[ETAG], "axes": axes, "channels": channels, "attrs": tensor.attrs}
            return web.json_response(_summary(tensor) | details)

        return await self._replies.about(request, request.query.get("name", ""), reply)


def _summary(tensor: Tensor) -> dict[str, object]:
    return {"name": tensor.name, "dtype": tensor.dtype.name, "shape": tensor.shape, "nbytes": tensor.nbytes}
