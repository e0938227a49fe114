"""What every call has in common: the server's parts, its client, its messages as bytes, and its errors."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from clsched.endpoints.stream import Streams
from clsched.engine.engine import Engine
from clsched.engine.job import Job
from clsched.errors import Error, InvalidArgument, PermissionDenied, typed
from clsched.limits import KIB, Limits
from clsched.service.auth import Access, Identity, Tokens, revoked
from clsched.service.direct_port import DirectPort
from clsched.service.metrics import Metrics
from clsched.service.shared_memory import SharedMemory
from clsched.service.spin import Spinner
from clsched.service.turns import JobTurns
from clsched.store.clients import Client
from clsched.store.files import DataRoot
from clsched.store.stall import StallTimeout
from clsched.wire import CLIENT_HEADER, SERVICE
from clsched.wire import clsched_pb2 as pb
from clsched.wire.pacer import Pacer
from clsched.wire.status import to_status

M = TypeVar("M", bound=Message)

_HEAVY_MESSAGE_BYTES = 32 * KIB  # A longer one waits its turn before it is parsed.
# These end at once, and are let past the limit on calls so that a full server costs no client its lease.
_LEASE_CALLS = ("RenewLease", "EndLease")


@dataclass
class Core:
    """What all of a server's calls share. Owned by the event loop's thread."""

    engine: Engine
    limits: Limits
    files: DataRoot
    spinner: Spinner
    pacer: Pacer
    direct: DirectPort
    tokens: Tokens
    turns: JobTurns
    shared: SharedMemory | None = None
    metrics: Metrics | None = None
    streaming: dict[tuple[Client, int], tuple[Job, Streams]] = field(default_factory=dict)
    """The unfinished jobs of Pipeline calls whose chunks come in other calls, by client and job id."""

    def shared_memory(self) -> SharedMemory:
        if self.shared is None:
            raise PermissionDenied("this server shares no memory; start it with --shared-memory", "NO_SHARED_MEMORY")
        return self.shared


class Call:
    def __init__(self, core: Core, identity: Identity, client: Client, context: Any, traceparent: str) -> None:
        self.core, self.identity, self.client, self.traceparent = core, identity, client, traceparent
        self.flow = client.flow()
        """That of its latest job, which the next message most likely shares."""
        self._context = context
        self.send: Callable[[bytes], Awaitable[None]] = context.write
        """Unlike `write`, it waits for as long as the client does not read."""

    def cause_of_end(self, otherwise: Error) -> Error:
        """What the jobs of a call that has been cut off fail with."""
        return otherwise if self.core.tokens.is_valid(self.identity) else revoked()

    async def turn(self) -> None:
        """Comes before a millisecond or so of work on the event loop."""
        await self.core.pacer.turn(self.flow)

    async def read(self) -> bytes | None:
        """The next message, or None at the end. A client's cancellation looks like the end too."""
        raw = await self._context.read()
        self.client.heard()
        return None if raw is grpc.aio.EOF else raw

    async def parse(self, kind: type[M], raw: bytes) -> M:
        if len(raw) > _HEAVY_MESSAGE_BYTES:
            await self.turn()
        return kind.FromString(raw)

    async def write(self, raw: bytes) -> None:
        await self.in_time(self.send(raw))

    async def in_time(self, transfer: Awaitable[Any]) -> Any:
        async with StallTimeout(self.client):
            return await transfer


Handler = Callable[..., Awaitable[Message | None]]
"""Takes the Call, and the request unless the client streams. Gives the response unless the server does."""


def service_handler(core: Core, access: Access, handlers: dict[str, Handler]) -> grpc.GenericRpcHandler:
    """Messages stay bytes in gRPC, so that a malformed one gets a typed error and a chunk is not copied again."""
    clients = core.engine.clients

    def adapt(method: Any) -> Any:
        handler, request_type = handlers[method.name], getattr(pb, method.input_type.name)

        async def request(call: Call) -> Message:
            if (raw := await call.in_time(call.read())) is None:
                raise InvalidArgument("the call has no request")
            return await call.parse(request_type, raw)  # type: ignore[no-any-return]

        async def serve(_: object, context: Any) -> bytes | None:
            client = None
            try:
                metadata = context.invocation_metadata()
                headers = dict(metadata)
                identity, limited = access.tokens.identify(metadata), method.name not in _LEASE_CALLS
                client_id, peer = headers.get(CLIENT_HEADER), context.peer()
                client = clients.enter(identity.tenant, identity.may_publish, client_id, peer, limited=limited)
                call = Call(core, identity, client, context, headers.get("traceparent", ""))
                async with access.call(identity, client):
                    response = await (handler(call) if method.client_streaming else handler(call, await request(call)))
                return None if response is None else response.SerializeToString()
            except DecodeError:
                status = to_status(InvalidArgument(f"the request is not a valid {method.input_type.name}", "MALFORMED"))
            except grpc.aio.BaseError:
                raise  # The call is over, and there is nobody to tell.
            except Exception as error:
                status = to_status(typed(error, call=method.name))
            finally:
                if client:
                    clients.leave(client)
            await context.abort_with_status(status)
            return None

        # gRPC would itself await a unary call's request, unseen by the limits. Enough calls that never send theirs
        # would make it turn every other away. So each method is served as if its client streamed.
        if method.server_streaming:
            return grpc.stream_stream_rpc_method_handler(serve)
        return grpc.stream_unary_rpc_method_handler(serve)

    (service,) = pb.DESCRIPTOR.services_by_name.values()
    return grpc.method_handlers_generic_handler(SERVICE, {method.name: adapt(method) for method in service.methods})
