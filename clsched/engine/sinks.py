"""The sinks that need no call of their own: the reply and a resident tensor."""

from clsched.device import Buffer
from clsched.engine.spec import Sink, Source
from clsched.labels import NO_LABELS
from clsched.limits import CHUNK_BYTES
from clsched.queue.device_job import DeviceJob
from clsched.store.tensors import Resident, Terms, Transaction
from clsched.tensor import TensorInfo


class InlineSink(Sink):
    inline = True

    async def drain(self, device_job: DeviceJob, buffer: Buffer) -> None:
        offsets = range(0, buffer.nbytes, CHUNK_BYTES)
        chunks = [await device_job.download(buffer, at, min(CHUNK_BYTES, buffer.nbytes - at), bytes) for at in offsets]
        self.data = b"".join(chunks)


class KeepSink(Sink):
    """The tensor appears when the job's transaction commits."""

    resident = True

    def __init__(self, terms: Terms) -> None:
        self._terms = terms

    @property
    def tensor(self) -> Resident | None:
        return self._claim.tensor

    def prepare(self, info: TensorInfo, transaction: Transaction, origin: Source | None) -> None:
        labels, block = (origin.labels, origin.block) if origin else (NO_LABELS, None)
        self._claim = transaction.claim(self._terms, info, labels, block)

    async def drain(self, device_job: DeviceJob, buffer: Buffer) -> None:
        self._claim.block = device_job.keep(buffer)
