"""A job's bulk data, spread over several connections: one HTTP/2 connection keeps only one core busy."""

import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterator
from functools import cache, partial

from clsched.errors import NotFound
from clsched.limits import CHUNK_BYTES
from clsched.tasks import together
from clsched.tensor import Array, raw_bytes
from clsched.wire import clsched_pb2 as pb
from clsched.wire.chunks import decode_chunk, encode_chunk
from clsched.wire.pacer import Pacer
from clsched_client._arrays import slabs, wire_bytes
from clsched_client._connection import WRITE_ERRORS, Connection
from clsched_client._values import call_back

_STRIPES = 4
_CHUNKS_PER_STRIPE = 2  # fewer are not worth another call


class Stripes:
    def __init__(self, progress: Callable[[int, int], object] | None) -> None:
        self.inputs: dict[int, Array] = {}
        self.outputs: dict[int, Array] = {}
        self.moved = 0
        self._progress = progress

    @property
    def total(self) -> int:
        return sum(array.nbytes for array in (*self.inputs.values(), *self.outputs.values()))

    async def carry(self, connection: Connection, pacer: Pacer, job_id: int) -> None:
        """Returns early if the job has ended, whose last update then tells why."""
        _keep_chunks_on_the_heap()
        self._connection, self._pacer, self._job_id, self._total = connection, pacer, job_id, self.total
        chunks, targets = self._chunks(), {number: raw_bytes(array) for number, array in self.outputs.items()}
        # At once, since one device's outputs may be ready while another's inputs wait for memory.
        uploads = [partial(self._upload, channel, chunks) for channel in _channels(self.inputs, job_id)]
        downloads = [partial(self._download, channel, targets) for channel in _channels(self.outputs, job_id)]
        await together(map(self._guarded, uploads + downloads))

    async def _guarded(self, stripe: Callable[[], Awaitable[None]]) -> None:
        try:
            with self._connection.typed_errors():
                await stripe()
        except NotFound as error:
            if error.reason != "NO_SUCH_JOB":
                raise

    def _chunks(self) -> Iterator[tuple[bytes, int]]:
        for number, array in self.inputs.items():
            offset = 0
            for slab in slabs(array):
                yield (
                    encode_chunk(pb.UploadRequest(input=number, offset=offset, job_id=self._job_id), wire_bytes(slab)),
                    slab.nbytes,
                )
                offset += slab.nbytes

    async def _upload(self, channel: int, chunks: Iterator[tuple[bytes, int]]) -> None:
        first = list(itertools.islice(chunks, 1))  # holding a chunk, the call cannot come after its job's end
        if not first:
            return
        call = self._connection.method("stream_unary", "Upload", channel)(metadata=self._connection.metadata)

        async def write() -> None:
            with contextlib.suppress(*WRITE_ERRORS):
                for chunk, size in itertools.chain(first, chunks):
                    await call.write(chunk)
                    self._advance(size)
                    await self._pacer.turn()
                await call.done_writing()

        async def status() -> None:
            await call

        try:
            await together([status(), write()])  # a write would wait for ever on a call that ended before it began
        finally:
            call.cancel()

    async def _download(self, channel: int, targets: dict[int, memoryview]) -> None:
        request = pb.DownloadRequest(job_id=self._job_id).SerializeToString()
        call = self._connection.method("unary_stream", "Download", channel)(request, metadata=self._connection.metadata)
        try:
            while isinstance(raw := await call.read(), bytes):
                message, data = decode_chunk(pb.DownloadResponse, raw)
                targets[message.output][message.offset : message.offset + len(data)] = data
                self._advance(len(data))
                del raw, data  # so that gRPC reuses their memory for the next chunk, while it is in the cache
                await self._pacer.turn()
        finally:
            call.cancel()

    def _advance(self, size: int) -> None:
        self.moved += size
        if self._progress:
            call_back(self._progress, self.moved, self._total)


@cache
def _keep_chunks_on_the_heap() -> None:
    """Makes and frees one large, untouched block: glibc keeps free memory up to twice the largest that it has freed.

    Without this, a young process gives its chunks' memory back to the kernel and faults it in again, all the time.
    """
    bytes(24 * CHUNK_BYTES)


def _channels(arrays: dict[int, Array], first: int) -> list[int]:
    chunks = sum(-(-array.nbytes // CHUNK_BYTES) for array in arrays.values())
    return [(first + n) % _STRIPES for n in range(min(_STRIPES, -(-chunks // _CHUNKS_PER_STRIPE)))]
