"""What goes into the engine: a job's description, and the two protocols by which its data gets in and out.

Every box may have steps, and its buffer is row-major.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from clsched.boxes import Box
from clsched.device import Buffer
from clsched.graph.grain import Grain
from clsched.graph.graph import Node
from clsched.labels import NO_LABELS, Labels
from clsched.queue.device_job import DeviceJob
from clsched.queue.waiter import Waiter
from clsched.queue.worker import Worker
from clsched.region import Region
from clsched.store.clients import Client
from clsched.store.contents import Contents
from clsched.store.tensors import Resident
from clsched.store.transaction import Transaction
from clsched.tensor import TensorInfo


class Endpoint:
    """A source or a sink. It serves one job, and reaches a device only through that job's steps."""

    info: TensorInfo
    """It is known once a source's `inspect`, or a sink's `prepare`, has returned."""
    home: Worker | None = None
    """The device that its memory is on, if any."""

    def open(self) -> None:
        """Takes hold of whatever must outlast the job. It is called as the job is accepted, and must not fail."""
        return

    def close(self) -> None:
        """Lets go of that. It is called once, when no device works for the job any more."""
        return

    def grain(self, worker: Worker) -> Grain:
        """Which boxes it can take, and which are cheap, for a job on that device."""
        return Grain()

    def lend(self, device_job: DeviceJob, box: Box | None = None) -> Buffer | None:
        """Its own memory of a box, or of all of it, if kernels can use that in place of a copy."""
        return None


class Source(Endpoint, ABC):
    """Where an input comes from."""

    labels: Labels = NO_LABELS
    contents: Contents | None = None
    """The input, if the store has it. A sink may share that."""
    known_as = ""
    """The name by which errors call it."""
    data: bytes | None = None
    """Its bytes, if they came with the job. A batch then uploads them itself."""

    async def inspect(self, waiter: Waiter) -> None:
        """Does whatever I/O has to come before planning."""
        return

    @abstractmethod
    async def read(self, device_job: DeviceJob, box: Box, buffer: Buffer, region: Region) -> None:
        """Writes at least the elements in the region. Several boxes may be read at once, and one more than once."""


class Sink(Endpoint, ABC):
    """Where an output goes."""

    resident = False
    """Whether the output goes into the store. Such a sink's `home` binds the job to that device."""
    inline = False
    """Whether it goes in the reply, as `data`. A batch then sets that itself, and calls nothing."""
    data: bytes | memoryview | None = None
    notes: Sequence[str] = ()
    """What its user should know."""

    @property
    def kept(self) -> tuple[Resident, TensorInfo] | None:
        """What a job that has succeeded left resident or changed, with its metadata as the job left it."""
        return None

    def prepare(self, info: TensorInfo, worker: Worker, transaction: Transaction, origin: Source | None) -> bool:
        """Checks that it can take this output, before the job has any memory. Gives whether that has to be written.

        `origin` is the input that the output is, if no operator comes between them.
        """
        self.info = info
        return True

    async def begin(self, waiter: Waiter) -> None:
        """Does whatever I/O has to come before the first write, once all sinks are prepared."""
        return

    async def finish(self, waiter: Waiter) -> None:
        """Does whatever I/O has to come after the last write to any sink."""
        return

    async def publish(self, waiter: Waiter) -> None:
        """Makes it take effect outside the store. By now the job can no longer be cancelled."""
        return

    @abstractmethod
    async def write(self, device_job: DeviceJob, box: Box, buffer: Buffer) -> None:
        """Each element comes once. Writes begin in the order of the tiles, and several may be under way.

        If the grain's access is WHOLE, the buffer is the job's own, and `device_job.keep` may take it over.
        """


class Recipe(NamedTuple):
    """A graph's nodes and outputs, not yet built. Building them can take far more time and memory than they came in."""

    build: Callable[[], tuple[Sequence[Node], tuple[int, ...]]]
    """It may be called on any thread once the sources have been inspected, or not at all."""
    node_count: int
    argument_bytes: int
    """The size of the nodes' arguments, at a byte or more for each index."""
    key: Hashable = None
    """If it has one, that is equal only for recipes whose nodes and outputs are equal."""


class JobSpec(NamedTuple):
    client: Client
    recipe: Recipe
    sources: Sequence[Source]
    """One for each input of the graph."""
    sinks: Sequence[Sink]
    """One for each output."""
    waiter: Waiter
    timeout_seconds: float | None = None
    device: str = ""
    """A device's position, kind or part of its name."""
    id: int | None = None
    """The client's own number for the job."""
    request_bytes: int = 0
    """The host memory that the recipe and the sources hold."""
    dry_run: bool = False
    """Whether the job ends once it has been checked and planned."""
    on_progress: Callable[[int, int], None] | None = None
    """It is called as tiles finish, with the work done and in all."""
    names: Sequence[str] = ()
    """Those of the first tensors that it reads, keeps or changes."""
