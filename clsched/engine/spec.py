"""What goes into the engine: a job's description, and the two protocols by which data gets in and out."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from clsched.device import Buffer
from clsched.errors import Error
from clsched.graph.block_map import BlockMap
from clsched.graph.graph import Graph, Node
from clsched.labels import NO_LABELS, Labels
from clsched.queue.block import Block
from clsched.queue.cache import CachedBlock
from clsched.queue.device_job import DeviceJob
from clsched.queue.fairness import Priority
from clsched.queue.worker import Worker
from clsched.store.clients import Client
from clsched.store.contents import Contents
from clsched.store.shared import CardRegion
from clsched.store.tensors import Resident
from clsched.store.transaction import Transaction
from clsched.tensor import TensorInfo
from clsched.view import Box


class CardPlace(NamedTuple):
    """Where a tensor lies in memory that the caller has on one of the server's cards."""

    region: CardRegion
    offset: int

    @property
    def worker(self) -> Worker:
        return self.region.workers[0]

    def buffer(self, nbytes: int) -> Buffer:
        assert self.region.whole
        return self.region.whole.part(self.offset, nbytes)


class Endpoint:
    """A source or a sink. It serves one job, and never owns a buffer that the job passes to it."""

    card: CardPlace | None = None
    """Kernels on that card use such memory in place where they can, and then nothing calls `fill` or `drain`."""

    def open(self) -> None:
        """Takes hold of whatever must outlast the job. It is called as the job is accepted, and must not fail."""

    def close(self) -> None:
        """Lets go of that. It is called once, when no device works for the job any more."""


class Source(Endpoint, ABC):
    """Where an input comes from."""

    info: TensorInfo
    """It is known once `inspect` has returned. So are the `labels`."""
    labels: Labels = NO_LABELS
    contents: Contents | None = None
    """The input, if the store has it. A job on its device reads it in place, and calls no `fill`."""
    whole: Block | CachedBlock | None = None
    """The one block that those contents begin with the input in. If there is none, `block_map` tells where it lies."""
    block_map: BlockMap | None = None
    subject: object = "the input"
    """What errors in reading it are about."""
    scratch_bytes = 0
    """The device memory that `fill` may allocate."""
    data: bytes | None = None
    """The input's bytes, if they are at hand. A small job then uploads them itself, in the step that it computes in."""
    reads_caller = False
    """Whether `fill` reads the caller's own memory, which a sink of the same job may write to."""
    order: tuple[int, ...] | None = None
    """The order of axes in which `fill` writes the input, if the device has to put that right."""
    croppable = False
    """Whether it can give just a box of the input."""

    async def inspect(self) -> None:
        """Finds out `info`, if that takes I/O."""

    def crop(self, box: Box) -> None:
        """Makes `fill` write only this box, which is all that the job reads. It is called only if `croppable`."""

    def refine(self) -> bool:
        """Makes the job read the input in small blocks, which takes less memory. Gives whether that is a change."""
        return False

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise error.within(str(self.subject)) from None

    @abstractmethod
    async def fill(self, device_job: DeviceJob, buffer: Buffer) -> None:
        """Writes every byte of the buffer."""


class Sink(Endpoint, ABC):
    """Where an output goes."""

    resident = False
    """Whether the output stays on the device."""
    shares = False
    """Whether it can `share` an input that the store has, if that is the output as it stands."""
    home: Worker | None = None
    """The device that the output must be made on, if any."""
    inline = False
    """Whether the output goes in the reply. A small job then sets `data` itself, and calls no `drain`."""
    data: bytes | None = None

    @property
    def tensor(self) -> Resident | None:
        """What a job that has succeeded left resident, or changed."""
        return None

    @property
    def info(self) -> TensorInfo | None:
        """That tensor's metadata as the job left it."""
        return None

    def share(self, contents: Contents) -> None:
        """It is called in place of `drain`."""

    def prepare(self, info: TensorInfo, transaction: Transaction, origin: Source | None) -> None:
        """Checks that it can take this output, before the job has any device memory.

        `origin` is the input that the output is, if no operator comes between them.
        """

    @abstractmethod
    async def drain(self, device_job: DeviceJob, buffer: Buffer) -> None:
        """Reads all of the buffer, or takes it over with `device_job.keep`."""


class Recipe(NamedTuple):
    """A graph's nodes and outputs, not yet built. Building them can take far more time and memory than they came in."""

    key: Hashable
    """It is equal only for recipes whose nodes are equal, apart from `offset`."""
    build: Callable[[], Sequence[Node]]
    """It may be called on any thread, or not at all."""
    outputs: tuple[int, ...]
    node_count: int
    argument_bytes: int
    """The size of the nodes' arguments, at a byte or more for each index."""
    offset: int | None = None
    """The offset of the first node, if that is a Restride, and the only reader of the only input.

    One plan then serves every offset, as a viewer needs that steps through a volume.
    """

    @staticmethod
    def of(graph: Graph) -> "Recipe":
        return Recipe(graph.nodes, lambda: graph.nodes, graph.outputs, len(graph.nodes), 0)


class JobSpec(NamedTuple):
    client: Client
    recipe: Recipe
    sources: Sequence[Source]
    """One for each input of the graph."""
    sinks: Sequence[Sink]
    """One for each output."""
    priority: Priority = "normal"
    timeout_seconds: float | None = None
    device: str = ""
    """A device's position, kind or part of its name."""
    id: int | None = None
    """The client's own number for the job."""
    request_bytes: int = 0
    """The host memory that the recipe and the sources hold."""
    dry_run: bool = False
    """Whether the job ends once it has been checked and planned."""
