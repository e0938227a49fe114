"""What every route does: look a tensor up, honour ETags, and send values with bounded memory."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Literal

from aiohttp import web

from clsched import __version__
from clsched.errors import NotFound, Unavailable, brief
from clsched.limits import KIB, MIB
from clsched.tasks import SharedCalls, in_thread, peer_timeout
from clsched.tensor import Array
from clsched_client import Client, Tensor

ETAG = web.RequestKey("etag", str)
Encode = Callable[[Array], bytes]
_Priority = Literal["high", "normal"]

_BUDGET_BYTES = 512 * MIB
_LARGE_BYTES = 8 * MIB  # Larger replies leave half of the budget free, so that they cannot hold up viewers.
_SENT_BYTES = 256 * KIB
_STALL_SECONDS = 20
_ATTEMPTS = 8


class Replies:
    def __init__(self, client: Client) -> None:
        self._look_up = SharedCalls(client.get)  # That costs nearly as much as a chunk.
        self._held_bytes = 0
        self._freed = asyncio.Event()

    async def about(
        self, request: web.Request, name: str, reply: Callable[[Tensor], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Replies from the tensor that has the name now, unless the reader has that reply already.

        The version is taken before the values. A write between the two then costs the reader only a second download.
        """
        for _ in range(_ATTEMPTS):
            tensor = await self._look_up(name)
            # A handle keeps its shape, but its version moves on with whatever the client has seen since.
            request[ETAG] = hashlib.sha256(f"{__version__} {tensor.version} {tensor.shape}".encode()).hexdigest()[:32]
            if any(etag.value == request[ETAG] for etag in request.if_none_match or ()):
                return web.Response(status=304)
            try:
                return await reply(tensor)
            except NotFound as error:
                if error.reason != "TENSOR_GONE":
                    raise
        raise Unavailable(f"{brief(name)} is being replaced faster than it can be read")

    async def send(
        self,
        request: web.Request,
        values: Tensor,
        encode: Encode,
        *,
        nbytes: int,
        content_type: str = "application/octet-stream",
        priority: _Priority = "normal",
    ) -> web.StreamResponse:
        """Reads the values, encodes them on a thread, and sends them. `nbytes` is about the most that this gives.

        Cancelling it cancels the job. The reply begins only when it is whole, so that an error still has a status.
        """
        async with self._holding(nbytes):
            body = await _encoded(values, encode, priority)
            response = web.StreamResponse(headers={"Content-Type": content_type, "Content-Length": str(len(body))})
            try:
                await response.prepare(request)
                # The pieces are copies. A view that waits in the transport would keep the whole body alive.
                for start in range(0, 0 if request.method == "HEAD" else len(body), _SENT_BYTES):
                    async with peer_timeout(_STALL_SECONDS):
                        await response.write(body[start : start + _SENT_BYTES])
            except (TimeoutError, ConnectionError):
                if request.transport:
                    request.transport.abort()
            return response

    @contextlib.asynccontextmanager
    async def _holding(self, nbytes: int) -> AsyncIterator[None]:
        while self._held_bytes + nbytes > (_BUDGET_BYTES // 2 if nbytes > _LARGE_BYTES else _BUDGET_BYTES):
            self._freed.clear()
            await self._freed.wait()
        self._held_bytes += nbytes
        try:
            yield
        finally:
            self._held_bytes -= nbytes
            self._freed.set()


async def _encoded(values: Tensor, encode: Encode, priority: _Priority) -> bytes:
    """The array goes with this call, so a slow reader holds only the encoded copy."""
    array = await values.read(priority=priority)
    return await in_thread(lambda: encode(array))
