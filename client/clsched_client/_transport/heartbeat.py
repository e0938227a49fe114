"""Heartbeats on the gRPC connections that carry bulk data.

gRPC pings a connection on which nothing has come for a while, and drops it if no answer follows. That finds a dead
connection quickly. But on a slow link the ping waits behind megabytes of chunks, and a live one would be dropped too.
Heartbeats flow the other way, where nothing is in front of them, and so no ping is ever needed.
"""

import asyncio
import contextlib
from collections.abc import Iterator

import grpc

from clsched.errors import Error
from clsched.tasks import first
from clsched.wire import HEARTBEAT_SECONDS
from clsched_client._transport.connection import WRITE_ERRORS, Connection

_LINGERING_BEATS = 5  # So that a series of transfers shares one call.


class Heartbeat:
    """One call. If it fails, the connection goes on without it, and the next user starts another."""

    def __init__(self, connection: Connection, channel: str) -> None:
        self.users = self.unused_beats = 0
        self._answered = asyncio.Event()
        self.task = asyncio.create_task(self._run(connection, channel))

    async def flowing(self) -> None:
        """Returns when chunks can no longer get in front of the call's start."""
        await self._answered.wait()

    async def _run(self, connection: Connection, channel: str) -> None:
        with contextlib.suppress(Error, *WRITE_ERRORS), contextlib.ExitStack() as always:
            always.callback(self._answered.set)
            call = connection.method("stream_stream", "Heartbeat", channel)(metadata=connection.metadata)
            always.callback(call.cancel)
            await first([self._listen(call), self._beat(call)])

    async def _listen(self, call: grpc.aio.StreamStreamCall[bytes, bytes]) -> None:
        while isinstance(await call.read(), bytes):
            self._answered.set()

    async def _beat(self, call: grpc.aio.StreamStreamCall[bytes, bytes]) -> None:
        while self.unused_beats < _LINGERING_BEATS:
            await call.write(b"")
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self.unused_beats += not self.users


class Heartbeats:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._by_channel: dict[str, Heartbeat] = {}

    @contextlib.contextmanager
    def on(self, channel: str) -> Iterator[Heartbeat]:
        heartbeat = self._by_channel.get(channel)
        if heartbeat is None or heartbeat.task.done() or heartbeat.unused_beats == _LINGERING_BEATS:
            heartbeat = self._by_channel[channel] = Heartbeat(self._connection, channel)
        heartbeat.users, heartbeat.unused_beats = heartbeat.users + 1, 0
        try:
            yield heartbeat
        finally:
            heartbeat.users -= 1

    async def close(self) -> None:
        for heartbeat in self._by_channel.values():
            heartbeat.task.cancel()
        await asyncio.gather(*(heartbeat.task for heartbeat in self._by_channel.values()), return_exceptions=True)
