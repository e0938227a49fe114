"""What the leaves of a client's expressions stand for."""

import asyncio
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clsched.graph.expression import Expression, apply
from clsched.graph.grain import Access, Grain
from clsched.limits import CHUNK_BYTES
from clsched.ops import Permute, Restride, Selection
from clsched.tensor import Quantization, TensorInfo
from clsched.wire import clsched_pb2 as pb
from clsched.wire.tensors import decode_info, decode_labels
from clsched_client._interop.arrays import AnyArray
from clsched_client._interop.cuda_array import CudaArray
from clsched_client._transport.servers import Server


@dataclass(eq=False, repr=False)
class Handle:
    """A resident tensor, with the rows that it had. A client has one handle for each, and so sees it dropped.

    The handles from after appends keep the `first` one alive, which stands for the tensor itself.
    """

    server: Server | None
    """A handle that was unpickled has none until it is attached."""
    ref: pb.TensorRef
    device: int
    address: str
    attrs: str = ""
    """As JSON."""
    first: "Handle | None" = None

    def __post_init__(self) -> None:
        self._revision = self.generation = 0
        self.grain: Grain | None = None
        """That of its files, if it lies in some."""
        self.made_from: tuple[str, ...] | None = None
        self.jobs = 0
        """This client's unfinished jobs that use it."""
        self.unused: asyncio.Event | None = None
        self._on_drop = None
        if self.server and not self.ref.name and not self.first:
            self._on_drop = weakref.finalize(self, self.server.lease.drop, self.ref.id)
            self._on_drop.atexit = False

    @property
    def revision(self) -> int:
        """The most writes and appends that this client has heard of, through any handle of the tensor."""
        return (self.first or self)._revision

    def heard_of(self, revision: int) -> None:
        """A derived tensor's revisions have no order."""
        (self.first or self)._revision = max(self.revision, revision) if self.made_from is None else revision

    def move_to(self, server: Server, device: int) -> None:
        """Its state directory is now that server's."""
        self.server, self.device, self.address = server, device, server.address
        if self.first:
            self.first.move_to(server, device)

    def deleted(self) -> None:
        """Dropping it then costs no second call."""
        if self._on_drop:
            self._on_drop.detach()

    def count(self, *, jobs: int) -> None:
        self.jobs += jobs
        if self.unused and not self.jobs:
            self.unused.set()
        if self.first:
            self.first.count(jobs=jobs)


def in_use(leaves: Iterable[Expression], jobs: int) -> None:
    """Counts jobs for, or off, the resident tensors among the leaves."""
    for leaf in leaves:
        if isinstance(leaf.source, Handle):
            leaf.source.count(jobs=jobs)


class Handles:
    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[tuple[Server, str, str], Handle] = weakref.WeakValueDictionary()

    def leaf(self, server: Server, tensor: pb.Tensor) -> Expression:
        (axes, attrs), handle = decode_labels(tensor.labels), None
        for tensor_id in filter(None, (tensor.first_id, tensor.ref.id)):
            first, key = handle, (server, tensor.ref.name, tensor_id)
            if (handle := self._known.get(key)) is None:
                ref = pb.TensorRef(id=tensor_id, name=tensor.ref.name, server_run=tensor.ref.server_run)
                handle = self._known[key] = Handle(server, ref, tensor.device, server.address, attrs, first)
            if tensor.HasField("made_from"):
                handle.made_from = tuple(tensor.made_from.names)
            handle.heard_of(tensor.revision)
            handle.generation, storage = tensor.generation, tensor.storage
            if tensor.HasField("storage"):
                access, chunk = Access.IN_ORDER if storage.sequential else Access.ANY, tuple(storage.chunk)
                handle.grain = Grain(access, chunk, None, storage.run_bytes, (), storage.decodes, tuple(storage.layout))
        return Expression(decode_info(tensor.info), source=handle, labels=axes)

    def holds(self, server: Server, tensor: pb.Tensor) -> bool:
        return (server, tensor.ref.name, tensor.first_id or tensor.ref.id) in self._known


class Zeros:
    pass


class File(NamedTuple):
    path: str
    key: str | None
    version: str = ""
    inspected_by: Server | None = None
    """Only this server knows that version. Another may have a copy of its own."""
    opened: bool = False
    """Whether the tensor is to stay in the file."""
    raw: bool = False


def borrowed(array: AnyArray, quantization: Quantization | None = None) -> Expression:
    """An array that travels with each job. A large permuted one is sent as it lies, for the device to permute."""
    info = TensorInfo(array.shape, array.dtype, quantization)
    if isinstance(array, CudaArray):
        if not array._contiguous:
            span, view = array._span()
            return apply(Restride(Selection(view, info.shape, info.quantization)), [borrowed(span)])
    elif array.dtype == np.bool_ and array.size and array.view(np.uint8).max() > 1:
        array = array.view(np.uint8).astype(bool)  # Pillow's true is the byte 255, and devices count on 1.
    elif not array.flags.c_contiguous and array.nbytes > CHUNK_BYTES:
        order = np.argsort([-stride for stride in array.strides], kind="stable")
        if (stored := array.transpose(order)).flags.c_contiguous:
            if (quantization := info.quantization) and quantization.axis is not None:
                quantization = quantization.moved(order.tolist().index(quantization.axis))
            return apply(Permute(tuple(np.argsort(order))), [borrowed(stored, quantization)])
    return Expression(info, source=array)
