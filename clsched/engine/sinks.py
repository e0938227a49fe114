"""The sinks that need no call of their own: the reply and a resident tensor."""

import math

from clsched.device import Buffer
from clsched.engine.spec import Sink
from clsched.errors import InvalidArgument
from clsched.limits import CHUNK_BYTES
from clsched.queue.device_job import DeviceJob
from clsched.store.tensors import Claim, Resident, Transaction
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

    def __init__(
        self, name: str = "", *, tensor_id: str = "", replace: bool = False, ttl_seconds: float | None = None
    ) -> None:
        if ttl_seconds is not None and not 0 < ttl_seconds < math.inf:
            raise InvalidArgument(f"ttl must be a positive number of seconds, not {ttl_seconds}")
        self._terms = tensor_id, name, replace, ttl_seconds

    @property
    def tensor(self) -> Resident | None:
        return self._claim.tensor

    def prepare(self, info: TensorInfo, transaction: Transaction) -> None:
        self._claim = Claim(*self._terms, info)
        transaction.claims.append(self._claim)

    async def drain(self, device_job: DeviceJob, buffer: Buffer) -> None:
        self._claim.block = device_job.keep(buffer)
