"""Bulk data on gRPC, spread over several connections: one HTTP/2 connection keeps only one core busy."""

import asyncio
import contextlib
from collections.abc import Coroutine, Mapping
from typing import Any

from clsched.errors import NotFound, Unavailable
from clsched.limits import CHUNK_BYTES
from clsched.tasks import first, together, wait_out
from clsched.wire import clsched_pb2 as pb
from clsched.wire.chunks import decode_chunk, encode_chunk
from clsched.wire.link import lost
from clsched_client._interop.arrays import AnyArray
from clsched_client._interop.chunked import Chunked
from clsched_client._transport.connection import WRITE_ERRORS, Connection
from clsched_client._transport.heartbeat import Heartbeats
from clsched_client._transport.pipeline import Pending
from clsched_client._transport.transfer import Transfer

_STRIPES = 4
_CHUNKS_PER_STRIPE = 2  # Fewer are not worth another call.


class Stripes:
    """The route that every server has. Urgent transfers get connections of their own."""

    def __init__(self, connection: Connection, heartbeats: Heartbeats) -> None:
        self._connection, self._heartbeats = connection, heartbeats

    async def carry(self, transfer: Transfer, pending: Pending) -> None:
        """Returns early if the job has ended, whose last update then tells why."""
        await transfer.started.wait()
        if pending.outcome.done():
            return
        sending, receiving = (_channels(transfer, side, pending.id) for side in (transfer.inputs, transfer.outputs))
        uploads = [self._upload(transfer, channel, pending.id) for channel in sending]
        stripes = [self._download(transfer, channel, pending.id) for channel in receiving]
        await together([*stripes, first([asyncio.wait([pending.outcome]), *uploads])] if uploads else stripes)

    async def _upload(self, transfer: Transfer, channel: str, job_id: int) -> None:
        """It goes on until it is cancelled, or the job has ended."""

        async def next_chunk() -> tuple[bytes, int]:
            stream, offset, data = await transfer.next_piece(lambda nbytes: CHUNK_BYTES)
            return encode_chunk(pb.UploadRequest(input=stream, offset=offset, job_id=job_id), data), len(data)

        with self._heartbeats.on(channel) as heartbeat:
            await heartbeat.flowing()
            chunk, size = await next_chunk()  # Holding one, the call cannot come after the job's end.
            call = self._connection.method("stream_unary", "Upload", channel)(metadata=self._connection.metadata)

            async def write() -> None:
                nonlocal chunk, size
                with contextlib.suppress(*WRITE_ERRORS):
                    while True:
                        await call.write(chunk)
                        transfer.sent(size)
                        await self._connection.pacer.turn(transfer.flow)
                        chunk, size = await next_chunk()  # Freed any sooner, its pages would go back to the kernel.

            async def status() -> None:
                await call

            # A write would wait for ever on a call that ended before it began.
            await self._see_through(call, together([status(), write()]))

    async def _download(self, transfer: Transfer, channel: str, job_id: int) -> None:
        async def read() -> None:
            while isinstance(raw := await call.read(), bytes):
                message, data = decode_chunk(pb.DownloadResponse, raw)
                transfer.place(message.output, message.offset, data)
                transfer.received(message.output, len(data))
                del raw, data  # So gRPC reuses their memory for the next chunk, while it is in the cache.
                await self._connection.pacer.turn(transfer.flow)

        with self._heartbeats.on(channel):
            request, metadata = pb.DownloadRequest(job_id=job_id).SerializeToString(), self._connection.metadata
            call = self._connection.method("unary_stream", "Download", channel)(request, metadata=metadata)
            await self._see_through(call, read())

    async def _see_through(self, call: Any, work: Coroutine[Any, Any, object]) -> None:
        """A cancellation cancels the call, and not the task that works on it.

        gRPC never frees the message of a read or a write whose task is cancelled.
        """
        task = asyncio.create_task(work)
        try:
            with self._connection.typed_errors():
                await asyncio.shield(task)
        except NotFound as error:
            if error.reason != "NO_SUCH_JOB":
                raise
        except Unavailable as error:
            raise (lost(error) if error.reason == "UNREACHABLE" else error) from None
        finally:
            call.cancel()
            await wait_out(asyncio.gather(task, return_exceptions=True))


def _channels(transfer: Transfer, arrays: Mapping[int, AnyArray | Chunked], start: int) -> list[str]:
    chunks = sum(-(-array.nbytes // CHUNK_BYTES) for array in arrays.values())
    kind, count = (
        "urgent" if transfer.flow.priority == "high" else "bulk",
        min(_STRIPES, -(-chunks // _CHUNKS_PER_STRIPE)),
    )
    return [f"{kind} stripe {(start + n) % _STRIPES}" for n in range(count)]
