"""The HTTP server: its routes, its secret, its headers, and the status for each error."""

import contextlib
import hmac
import logging
import socket
import ssl
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from clsched import errors
from clsched.web.contrast import Histograms
from clsched.web.page import Page
from clsched.web.replies import ETAG, Replies
from clsched.web.selections import Selections
from clsched.web.zarr_routes import METHODS, ZarrRoutes, is_chunk
from clsched_client import Client

_SECRET = web.AppKey("secret", str)
_GRACE_SECONDS = 2

# neuroglancer draws a 403 as zeros, so a server that refuses this process's token counts as a bad gateway.
_STATUSES = {"INVALID_ARGUMENT": 400, "NOT_FOUND": 404, "UNAUTHENTICATED": 502, "PERMISSION_DENIED": 502}
_STATUSES |= {"RESOURCE_EXHAUSTED": 503, "UNAVAILABLE": 503, "CANCELLED": 503, "DEADLINE_EXCEEDED": 504}
_HEADERS = {
    "Cache-Control": "private, no-cache",
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
# Viewers run at other origins. The secret is what keeps other sites out.
_CROSS_ORIGIN = {"Access-Control-Allow-Origin": "*", "Access-Control-Expose-Headers": "ETag"}
_PREFLIGHT = {
    "Access-Control-Allow-Methods": "GET, HEAD",
    "Access-Control-Allow-Headers": "*",
    "Access-Control-Allow-Private-Network": "true",
    "Access-Control-Max-Age": "3600",
}

log = logging.getLogger(__name__)
# The error for a malformed request quotes that request, and with it the secret.
log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))


@contextlib.asynccontextmanager
async def serve(
    client: Client,
    listener: socket.socket,
    secret: str,
    tls: ssl.SSLContext | None = None,
    first_view: dict[str, str] | None = None,
) -> AsyncIterator[None]:
    """Serves the client's named tensors under the path `/SECRET/`. A request whose reader leaves is cancelled."""
    app = _application(client, secret, first_view)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, logger=log, shutdown_timeout=_GRACE_SECONDS)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, ssl_context=tls).start()
        yield
    finally:
        await runner.cleanup()


def routes(client: Client, first_view: dict[str, str] | None = None) -> dict[str, Handler]:
    """The handler for each path under the secret."""
    replies, histograms = Replies(client), Histograms(client)
    page, selections = Page(client, replies, histograms, first_view or {}), Selections(replies)
    groups, name = "|".join(["zarr", *METHODS]), r"{name:[\s\S]+}"
    return {
        f"{{group:{groups}}}/{name}.zarr/{{key:.*}}": ZarrRoutes(replies, histograms).get,
        f"npy/{name}": selections.npy,
        f"png/{name}": selections.png,
        "": page.file,
        "static/{file}": page.file,
        "api/devices": page.devices,
        "api/tensors": page.tensors,
        "api/tensor": page.tensor,
        "api/histograms": page.histograms,
        "api/extremes": page.extremes,
        "api/peak": page.peak,
        "api/plane": selections.plane,
    }


def _application(client: Client, secret: str, first_view: dict[str, str] | None = None) -> web.Application:
    application = web.Application(middlewares=[_guard])
    application[_SECRET] = secret
    application.on_response_prepare.append(_add_headers)
    # The printed URL ends in a slash, and `$URL/npy/...` adds another.
    for path, handler in routes(client, first_view).items():
        application.router.add_get(f"/{{secret}}{{slashes:/+}}{path}", handler)
    application.router.add_get("/{secret}", _to_the_page)
    return application


async def _to_the_page(request: web.Request) -> web.Response:
    return web.Response(status=307, headers={"Location": f"{request.app[_SECRET]}/"})


def _knows_secret(request: web.Request) -> bool:
    given = request.rel_url.raw_path[1:].partition("/")[0]
    return hmac.compare_digest(given.encode(errors="replace"), request.app[_SECRET].encode())


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A chunk never gets 404 or 410, even under an old secret, because readers would fill it with zeros."""
    try:
        if not _knows_secret(request):
            raise errors.NotFound("nothing is here; use the whole URL that clsched printed")
        return web.Response(status=204, headers=_PREFLIGHT) if request.method == "OPTIONS" else await handler(request)
    except web.HTTPException as error:
        status, text = error.status, error.text
    except Exception as error:
        cause = errors.typed(error)
        # The rest of such a message is gRPC's own.
        text = f"{str(cause).partition(': ')[0] if cause.reason == 'UNREACHABLE' else cause}\n"
        status = _STATUSES.get(cause.code, 500)
    request.pop(ETAG, None)
    headers = {"Allow": "GET, HEAD, OPTIONS"} if status == 405 else None
    return web.Response(status=409 if status == 404 and is_chunk(request) else status, text=text, headers=headers)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    if _knows_secret(request) or response.status == 409:  # neuroglancer draws a reply that it may not read as zeros.
        response.headers.update(_CROSS_ORIGIN)
    if ETAG in request:
        response.etag = request[ETAG]
