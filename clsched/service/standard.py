"""gRPC's standard services: health and reflection."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from clsched.errors import Error
from clsched.service.auth import Tokens
from clsched.tasks import peer_timeout
from clsched.wire import SERVICE
from clsched.wire.status import to_status

HEALTH_REQUEST_BYTES = 1024
_MAX_WATCHES = 256
_REQUEST_SECONDS = 10


class Health:
    """Anyone may call it, so its calls must not use up the server's.

    gRPC's own servicer will not do: before version 1.86, it forgets every watcher as soon as one of them leaves.
    """

    def __init__(self) -> None:
        self.watches = 0
        self.draining = asyncio.Event()
        self.handler = _handler(health.SERVICE_NAME, Check=self._check, Watch=self._watch)

    async def _check(self, requests: AsyncIterator[bytes], context: Any) -> None:
        if (status := self._status(await _service_asked_for(requests, context))) == "SERVICE_UNKNOWN":
            await context.abort(grpc.StatusCode.NOT_FOUND, f'this server has only the services "" and "{SERVICE}"')
        await context.write(_response(status))

    async def _watch(self, requests: AsyncIterator[bytes], context: Any) -> None:
        service = await _service_asked_for(requests, context)
        if self.watches == _MAX_WATCHES:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"health has {_MAX_WATCHES} watches; use Check")
        self.watches += 1
        try:
            await context.write(_response(status := self._status(service)))
            if status == "SERVING":
                await self.draining.wait()
                await context.write(_response(self._status(service)))
            await asyncio.Event().wait()  # The protocol leaves it to the watcher to end the call.
        finally:
            self.watches -= 1

    def _status(self, service: str) -> str:
        if service not in ("", SERVICE):
            return "SERVICE_UNKNOWN"
        return "NOT_SERVING" if self.draining.is_set() else "SERVING"


async def _service_asked_for(requests: AsyncIterator[bytes], context: Any) -> str:
    try:
        async with peer_timeout(_REQUEST_SECONDS):
            raw = await anext(requests)
    except (TimeoutError, StopAsyncIteration):
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the call has no request")
    if len(raw) > HEALTH_REQUEST_BYTES:
        await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"the request is over {HEALTH_REQUEST_BYTES} bytes")
    return str(health_pb2.HealthCheckRequest.FromString(raw).service)


def _response(status: str) -> bytes:
    return bytes(health_pb2.HealthCheckResponse(status=status).SerializeToString())


def reflection_handler(tokens: Tokens) -> grpc.GenericRpcHandler:
    servicer = reflection.aio.ReflectionServicer([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME])

    async def describe(requests: AsyncIterator[bytes], context: Any) -> None:
        parsed = (reflection_pb2.ServerReflectionRequest.FromString(raw) async for raw in requests)
        async for response in servicer.ServerReflectionInfo(parsed, context):
            tokens.identify(context.invocation_metadata())  # It may have been revoked since the call began.
            await context.write(response.SerializeToString())

    return _handler(reflection.SERVICE_NAME, ServerReflectionInfo=describe)


def _handler(service: str, **methods: Callable[[AsyncIterator[bytes], Any], Awaitable[None]]) -> grpc.GenericRpcHandler:
    """Every method is served as a stream of bytes each way, which is what it is on the wire.

    Left to itself, gRPC would log a traceback for a malformed request, and wait forever for one that is never sent.
    """

    def adapt(method: Callable[[AsyncIterator[bytes], Any], Awaitable[None]]) -> Any:
        async def serve(requests: Any, context: Any) -> None:
            try:
                await method(aiter(requests), context)
            except DecodeError:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"the request is not a valid one for {service}")
            except Error as error:
                await context.abort_with_status(to_status(error))

        return grpc.stream_stream_rpc_method_handler(serve)

    return grpc.method_handlers_generic_handler(service, {name: adapt(method) for name, method in methods.items()})
