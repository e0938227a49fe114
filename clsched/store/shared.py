"""Memory that a client on this host shares with the server: the host's, pinned in place, or a card's."""

import mmap
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from clsched import memfd
from clsched.device import Buffer
from clsched.device.memory import Pinned, check_host_room
from clsched.device.queues import DriverError
from clsched.errors import InvalidArgument, ResourceExhausted, exhaustion
from clsched.queue.worker import Worker
from clsched.store.clients import Client
from clsched.tensor import TensorInfo


class SharedRegion(ABC):
    """It counts against its tenant's quota until its last holder has released it. Its maker is the first holder."""

    def __init__(
        self, client: Client, size: int, workers: Sequence[Worker], on_unused: Callable[["SharedRegion"], None]
    ) -> None:
        """`workers` are the devices that will reach it. `on_unused` is to call `unmap`, off the event loop."""
        tenant = client.tenant
        if not client.leased or not size:
            raise InvalidArgument("shared memory needs a client id, and a size of one byte or more")
        tenant.limits.check("tenant_shared_arrays", tenant.shared_arrays + 1, "the tenant's shared arrays")
        tenant.limits.check("tenant_shared_bytes", tenant.shared_bytes + size, "the tenant's shared bytes")
        tenant.shared_arrays += 1
        tenant.shared_bytes += size
        self.id, self.client, self.size, self.workers = secrets.token_hex(16), client, size, workers
        self._holders, self._on_unused = 1, on_unused

    @abstractmethod
    def map(self, descriptor: int) -> None:
        """Blocks."""

    @abstractmethod
    def unmap(self) -> None:
        """Blocks. It undoes as much as `map` has done, if that was called at all."""

    def check_span(self, offset: int, info: TensorInfo) -> None:
        if offset + info.nbytes > self.size:
            message = f"{info} at byte {offset} reaches outside its shared region of {self.size} bytes"
            raise InvalidArgument(message, "OUT_OF_BOUNDS")

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self.client.tenant.shared_arrays -= 1
            self.client.tenant.shared_bytes -= self.size
            self._on_unused(self)


class HostRegion(SharedRegion):
    views: dict[Worker, memoryview]
    _pins: Sequence[Pinned] = ()

    def map(self, descriptor: int) -> None:
        """Each device gets its own mapping, since a driver pins one range of addresses only once."""
        self.views = {}
        try:
            status = os.fstat(descriptor)
            # Touching a mapping past the end of its file, or a huge page that cannot be had, is a fatal SIGBUS.
            if not memfd.cannot_shrink(descriptor) or status.st_blksize > mmap.PAGESIZE * 16:
                raise InvalidArgument("shared memory must be an ordinary memfd that is sealed against shrinking")
            for worker in self.workers:
                memory = np.frombuffer(mmap.mmap(descriptor, self.size), np.uint8)
                if worker.device.kind != "cpu" and not worker.lost:
                    self._pins = [*self._pins, worker.device.pin(memory)]
                self.views[worker] = memory.data
            check_host_room(0)
        except (OSError, ValueError) as error:
            message = f"the descriptor is not a writable, sealed memfd of {self.size} bytes: {error}"
            raise exhaustion(error) or InvalidArgument(message) from None
        except DriverError as error:
            raise ResourceExhausted(f"the driver could not pin {self.size} bytes: {error}", "OUT_OF_MEMORY") from None

    def unmap(self) -> None:
        for pin in self._pins:
            pin.close()
        self._pins, self.views = (), {}


class CardRegion(SharedRegion):
    """It has one worker: that of the card on which it lies."""

    whole: Buffer | None = None

    def map(self, descriptor: int) -> None:
        self.whole = self.workers[0].device.import_memory(descriptor, self.size)

    def unmap(self) -> None:
        if self.whole and (importer := self.workers[0].device.importer):
            importer.close(self.whole)
        self.whole = None
