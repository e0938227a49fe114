"""The sinks in the store: a new tensor, and a change to one. Either takes effect when the job's transaction commits."""

from collections.abc import Callable

from clsched.boxes import Box
from clsched.device import Buffer
from clsched.engine.endpoint import Sink, Source
from clsched.graph.grain import Grain
from clsched.labels import NO_LABELS
from clsched.queue.device_job import DeviceJob
from clsched.queue.worker import Worker
from clsched.store.changes import Change
from clsched.store.tensors import Resident, Terms
from clsched.store.transaction import Claim, Transaction
from clsched.tensor import TensorInfo


class _StoreSink(Sink):
    resident = True
    _draft: Claim | Change

    @property
    def kept(self) -> tuple[Resident, TensorInfo] | None:
        return (self._draft.tensor, self._draft.info) if self._draft.tensor else None

    def grain(self, worker: Worker) -> Grain:
        return self._draft.grain

    async def write(self, device_job: DeviceJob, box: Box, buffer: Buffer) -> None:
        await self._draft.write(device_job, box, buffer)


class KeepSink(_StoreSink):
    def __init__(self, terms: Terms) -> None:
        self._terms = terms

    def prepare(self, info: TensorInfo, worker: Worker, transaction: Transaction, origin: Source | None) -> bool:
        labels, name = (origin.labels, origin.known_as) if origin else (NO_LABELS, "")
        claim = self._draft = transaction.claim(self._terms, info, worker, labels, name)
        return not (origin and origin.contents and claim.share(origin.contents))


class ChangeSink(_StoreSink):
    def __init__(self, tensor: Resident, change: Callable[[Resident, TensorInfo], Change]) -> None:
        self._tensor, self._make_change, self.home = tensor, change, tensor.contents.worker

    def prepare(self, info: TensorInfo, worker: Worker, transaction: Transaction, origin: Source | None) -> bool:
        self._draft = self._make_change(self._tensor, info)
        transaction.change(self._draft)
        return True
