"""What every case has: its random numbers, the addresses, a raw channel, and the count of outcomes."""

import asyncio
import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import grpc

from clsched.wire import CLIENT_HEADER, SERVICE
from clsched.wire import clsched_pb2 as pb
from clsched.wire.status import from_status

HOST = "127.0.0.1"
TENANT, TOKEN = "fuzz", "a-token-for-the-fuzzer"


class Ports(NamedTuple):
    grpc: int
    health: int
    metrics: int
    web: int


@dataclass
class Session:
    channel: grpc.Channel
    """It blocks, because grpc.aio hides a refusal behind INTERNAL if the refusal overtakes a message."""
    health_channel: grpc.Channel
    ports: Ports
    web_secret: str
    outcomes: dict[str, Counter]
    client_id: str | None
    rng: random.Random
    sent: object = None
    """The request under test, which a failure shows."""

    def start(self, name: str, messages: Iterable[bytes]) -> Any:
        """On the wire every call is a stream each way, so this can send a call too many messages or too few."""
        metadata = [("authorization", f"Bearer {TOKEN}")]
        metadata += [(CLIENT_HEADER, self.client_id)] if self.client_id else []
        return self.channel.stream_stream(f"/{SERVICE}/{name}")(iter(messages), metadata=metadata)

    async def call(self, name: str, messages: Iterable[bytes]) -> list:
        """Gives the responses, or raises the typed error."""
        call = self.start(name, messages)
        try:
            replies = await asyncio.to_thread(list, call)
        except grpc.RpcError as error:
            trailers = error.trailing_metadata()
            assert trailers, f"an error without a reason: {error}"
            assert_typed(error.code().name, error.details())
            raise from_status(error.code(), error.details(), trailers) from None
        finally:
            call.cancel()
        return [getattr(pb, f"{name}Response").FromString(reply) for reply in replies]

    async def run(self, job: pb.Job) -> pb.OutputResult:
        (reply,) = await self.call("Run", [pb.RunRequest(job=job).SerializeToString()])
        return reply.result.outputs[0]


def assert_typed(code: str, message: str) -> None:
    assert message and code not in ("UNKNOWN", "INTERNAL"), f"an untyped error: {code} {message}"
