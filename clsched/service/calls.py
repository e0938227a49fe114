"""What every call has in common: its client, its messages as bytes, and its errors."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from clsched.errors import InvalidArgument
from clsched.limits import KIB
from clsched.service.auth import Tokens
from clsched.service.core import Core, typed
from clsched.service.streams import stalled
from clsched.store.clients import Client
from clsched.wire import CLIENT_HEADER, SERVICE
from clsched.wire import clsched_pb2 as pb
from clsched.wire.status import to_status

M = TypeVar("M", bound=Message)

_HEAVY_MESSAGE_BYTES = 32 * KIB  # a longer one waits its turn before it is parsed


class Call:
    def __init__(self, core: Core, client: Client, context: Any) -> None:
        self.core, self.client, self._context = core, client, context

    async def read(self) -> bytes | None:
        """The next message, or None at the end. A client's cancellation looks like the end too."""
        raw = await self._context.read()
        self.client.last_seen = time.monotonic()
        return None if raw is grpc.aio.EOF else raw

    async def parse(self, kind: type[M], raw: bytes) -> M:
        if len(raw) > _HEAVY_MESSAGE_BYTES:
            await self.core.turnstile.turn()
        return kind.FromString(raw)

    async def write(self, raw: bytes) -> None:
        await self.in_time(self._context.write(raw))

    async def in_time(self, transfer: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(seconds := self.core.limits.stall_seconds):
                return await transfer
        except TimeoutError:
            raise stalled(seconds) from None


Handler = Callable[..., Awaitable[Message | None]]
"""Takes the Call, and the request unless the client streams. Gives the response unless the server does."""


def service_handler(core: Core, tokens: Tokens, handlers: dict[str, Handler]) -> grpc.GenericRpcHandler:
    """Messages stay bytes in gRPC, so that a malformed one gets a typed error and a chunk is not copied again."""
    open_calls = 0

    def adapt(method: Any) -> Any:
        handler, request_type = handlers[method.name], getattr(pb, method.input_type.name)

        async def serve(raw: Any, context: Any) -> bytes | None:
            nonlocal open_calls
            open_calls += 1
            client = None
            try:
                core.limits.check("calls", open_calls, "the server's open calls")
                metadata = context.invocation_metadata()
                client_id = next((value for key, value in metadata if key == CLIENT_HEADER), None)
                client = core.clients.enter(*tokens.identify(metadata), client_id, context.peer())
                call = Call(core, client, context)
                if method.client_streaming:
                    response = await handler(call)
                elif raw is None:
                    raise InvalidArgument("the call has no request")
                else:
                    response = await handler(call, await call.parse(request_type, raw))
                return None if response is None else response.SerializeToString()
            except DecodeError:
                status = to_status(InvalidArgument(f"the request is not a valid {method.input_type.name}", "MALFORMED"))
            except grpc.aio.BaseError:
                raise  # the call is over, and there is nobody to tell
            except Exception as error:
                status = to_status(typed(error, call=method.name))
            finally:
                open_calls -= 1
                if client:
                    core.clients.leave(client)
            await context.abort_with_status(status)
            return None

        arity = ["stream" if streams else "unary" for streams in (method.client_streaming, method.server_streaming)]
        return getattr(grpc, f"{arity[0]}_{arity[1]}_rpc_method_handler")(serve)

    (service,) = pb.DESCRIPTOR.services_by_name.values()
    return grpc.method_handlers_generic_handler(SERVICE, {method.name: adapt(method) for method in service.methods})
