"""The calls that set up routes for bulk data, or keep them open."""

import asyncio

from clsched.errors import Error, Unavailable
from clsched.service.calls import Call
from clsched.service.decoding import decode_priority
from clsched.tasks import first
from clsched.wire import HEARTBEAT_SECONDS
from clsched.wire import clsched_pb2 as pb


async def share_memory(call: Call, request: pb.ShareMemoryRequest) -> pb.ShareMemoryResponse:
    shared = call.core.shared_memory()
    if call.core.engine.draining:
        raise Unavailable("the server is shutting down", "DRAINING")
    region, ticket = shared.offer(call.client, request.size, request.card_uuid)
    return pb.ShareMemoryResponse(region=region.id, ticket=ticket, sockets=shared.sockets)


async def open_direct(call: Call, request: pb.OpenDirectRequest) -> pb.OpenDirectResponse:
    direct = call.core.direct
    if (address := direct.address_for(request.listener_port)) is None:
        return pb.OpenDirectResponse()
    tickets = direct.offer(call.client, decode_priority(request.priority), request.connections)
    return pb.OpenDirectResponse(address=address, greeting=direct.greeting, tickets=tickets)


class Heartbeats:
    """Neither end waits for the other's, which may be stuck behind megabytes of chunks."""

    def __init__(self, call: Call) -> None:
        self._call, self._aborted = call, asyncio.Event()

    async def serve(self) -> None:
        self._call.client.resources.add(self)
        try:
            await first([self._listen(), self._beat(), self._aborted.wait()])
        finally:
            self._call.client.resources.discard(self)

    def abort(self, error: Error) -> None:
        """The client's lease has ended."""
        self._aborted.set()

    async def _listen(self) -> None:
        while await self._call.read() is not None:
            self._call.client.heard_heartbeat()

    async def _beat(self) -> None:
        while True:
            await self._call.write(b"")
            await asyncio.sleep(HEARTBEAT_SECONDS)
