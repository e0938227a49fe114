"""The sinks that need no call of their own: the reply, a new resident tensor, and a change to one."""

from collections.abc import Callable

from clsched.device import Buffer
from clsched.engine.spec import Sink, Source
from clsched.labels import NO_LABELS
from clsched.limits import CHUNK_BYTES
from clsched.queue.device_job import DeviceJob
from clsched.store.changes import Change
from clsched.store.contents import Contents
from clsched.store.tensors import Resident, Terms
from clsched.store.transaction import Transaction
from clsched.tensor import TensorInfo


class InlineSink(Sink):
    inline = True

    async def drain(self, device_job: DeviceJob, buffer: Buffer) -> None:
        offsets = range(0, buffer.nbytes, CHUNK_BYTES)
        chunks = [await device_job.download(buffer, at, min(CHUNK_BYTES, buffer.nbytes - at), bytes) for at in offsets]
        self.data = b"".join(chunks)


class KeepSink(Sink):
    """The tensor appears when the job's transaction commits."""

    resident = shares = True

    def __init__(self, terms: Terms) -> None:
        self._terms = terms

    @property
    def tensor(self) -> Resident | None:
        return self._claim.tensor

    @property
    def info(self) -> TensorInfo:
        return self._claim.info

    def prepare(self, info: TensorInfo, transaction: Transaction, origin: Source | None) -> None:
        labels, contents = (origin.labels, origin.contents) if origin else (NO_LABELS, None)
        self._claim = transaction.claim(self._terms, info, labels, contents)
        if origin and isinstance(origin.subject, Resident):
            self._claim.copy_of = origin.subject.known_as

    def share(self, contents: Contents) -> None:
        self._claim.share(contents)

    async def drain(self, device_job: DeviceJob, buffer: Buffer) -> None:
        self._claim.take(device_job.keep(buffer))


class ChangeSink(Sink):
    """The output is written to a tensor, or appended, when the job's transaction commits."""

    resident = True

    def __init__(self, tensor: Resident, change: Callable[[Resident, TensorInfo], Change]) -> None:
        self._tensor, self._make_change, self.home = tensor, change, tensor.contents.worker

    @property
    def tensor(self) -> Resident:
        return self._tensor

    @property
    def info(self) -> TensorInfo:
        return self._change.info

    def prepare(self, info: TensorInfo, transaction: Transaction, origin: Source | None) -> None:
        self._change = self._make_change(self._tensor, info)
        transaction.change(self._change)

    async def drain(self, device_job: DeviceJob, buffer: Buffer) -> None:
        self._change.block = device_job.keep(buffer)
