"""What a job's inputs come from and its outputs go to, as its message names them."""

import math
from collections.abc import Callable
from typing import Any

from clsched.errors import InvalidArgument, PermissionDenied
from clsched.graph.graph import Graph
from clsched.queue.job import Fate, Sink
from clsched.queue.worker import Block, Worker
from clsched.service.core import Core
from clsched.service.streams import Stream, Streams
from clsched.store.clients import Client
from clsched.store.files import FileSource
from clsched.store.shared import Region, SharedSpan
from clsched.store.tensors import Claim
from clsched.tensor import TensorInfo
from clsched.wire import clsched_pb2 as pb
from clsched.wire.graphs import output_values
from clsched.wire.tensors import decode_info


class Bindings:
    """Holds the tensors and the shared regions that it has found, until `release`."""

    def __init__(self, core: Core, client: Client, message: pb.Job, streams: Callable[[], Streams]) -> None:
        self._core, self._client, self._message, self._streams = core, client, message, streams
        self.sources: list[Any] = []
        self.infos: list[Any] = []
        self.homes: list[Worker | None] = []
        self.files: list[int] = []
        """The inputs whose source and info wait for `open_files`."""
        self.sinks: list[Sink] = []
        self.keeping = False
        self.inline_bytes = 0
        self._held: list[Block | Region] = []

    def bind(self, *, stream_outputs: bool, need_data: bool) -> None:
        for number, message in enumerate(self._message.inputs):
            source, info = self._input(number, message, need_data)
            self.sources.append(source)
            self.infos.append(info)
            self.homes.append(source.worker if isinstance(source, Block) else None)
        for number, output in enumerate(self._message.outputs or [_DEFAULT_OUTPUT]):
            kind = output.WhichOneof("sink") or ("streamed" if stream_outputs else None)
            if kind == "streamed":
                self.sinks.append(self._streams().outputs.setdefault(number, Stream(self._streams(), number)))
            elif kind == "shared":
                self.sinks.append(self._shared(output.shared))
            else:
                self.sinks.append(Fate.KEEP if kind else Fate.RETURN)
                self.keeping |= kind == "keep"

    def open_files(self) -> None:
        """Blocks. A file in Fortran order is uploaded as it lies, and gains a node that reverses its axes."""
        for number in self.files:
            file = self._message.inputs[number].file
            source = self._core.files.source(self._client.tenant, file.path, file.key if file.HasField("key") else None)
            self.sources[number], self.infos[number] = source, source.info
        if transposed := [n for n in self.files if isinstance(s := self.sources[n], FileSource) and s.transposed]:
            _insert_transposes(self._message, {number: self.infos[number].ndim for number in transposed})

    def fit(self, graph: Graph) -> list[Claim]:
        """Checks the sinks against the outputs, and gives the tensors to keep."""
        claims = []
        for number, sink in enumerate(self.sinks):
            info = graph.values[graph.outputs[number]]
            if sink is Fate.RETURN:
                self.inline_bytes += info.nbytes
            elif sink is Fate.KEEP:
                keep = self._message.outputs[number].keep
                if (
                    ttl := keep.ttl_seconds if keep.HasField("ttl_seconds") else None
                ) is not None and not 0 < ttl < math.inf:
                    raise InvalidArgument(f"ttl must be a positive number of seconds, not {ttl}")
                claims.append(Claim(keep.id, keep.name, keep.replace, ttl, info))
            elif isinstance(sink, SharedSpan):
                _check_span(sink, info)
        return claims

    def release(self) -> None:
        for held in self._held:
            held.count(users=-1)
        self._held, self.sources, self.sinks = [], [], []

    def _input(self, number: int, message: pb.Input, need_data: bool) -> tuple[object, TensorInfo | None]:
        match message.WhichOneof("source"):
            case "resident":
                ref = message.resident
                tensor = self._core.store.readable(self._client, ref.id, ref.name, ref.server_run)
                tensor.block.count(users=1)
                self._held.append(tensor.block)
                return tensor.block, tensor.info
            case "inline":
                info, data = decode_info(message.inline.info), message.inline.data
                if len(data) != info.nbytes and (data or need_data):
                    raise InvalidArgument(
                        f"input {number} has {len(data)} bytes, but {info} takes {info.nbytes}", "BAD_LENGTH"
                    )
                return data, info
            case "streamed":
                info = decode_info(message.streamed)
                return self._streams().inputs.setdefault(number, Stream(self._streams(), number, info.nbytes)), info
            case "shared":
                span, info = self._shared(message.shared.place), decode_info(message.shared.info)
                _check_span(span, info)
                return span, info
            case "file":
                self.files.append(number)
                return None, None
        raise InvalidArgument(f"input {number} has no source, or one that this server does not know")

    def _shared(self, place: pb.SharedPlace) -> SharedSpan:
        if self._core.shared is None:
            raise no_shared_memory()
        span = self._core.shared.find(self._client, place)
        span.region.count(users=1)
        self._held.append(span.region)
        return span


_DEFAULT_OUTPUT = pb.Output()


def no_shared_memory() -> PermissionDenied:
    return PermissionDenied("this server shares no memory; start it with --shared-memory", "NO_SHARED_MEMORY")


def _check_span(span: SharedSpan, info: TensorInfo) -> None:
    if span.offset + info.nbytes > span.region.size:
        message = f"{info} at byte {span.offset} reaches outside its shared region of {span.region.size} bytes"
        raise InvalidArgument(message, "OUT_OF_BOUNDS")


def _insert_transposes(job: pb.Job, ranks: dict[int, int]) -> None:
    """Puts a node that reverses the axes of each of these inputs in front of the others, and renumbers the values."""
    count, outputs = len(job.inputs), output_values(job)
    replacements = {number: count + position for position, number in enumerate(ranks)}

    def renumbered(value: int) -> int:
        return replacements.get(value, value) if value < count else min(value + len(ranks), (1 << 32) - 1)

    for number, node in enumerate(job.nodes):
        node.operands[:] = [renumbered(operand) for operand in node.operands or [count + number - 1]]
    for output, value in zip(job.outputs or [job.outputs.add()], outputs, strict=True):
        output.value = renumbered(value)
    for number, rank in reversed(ranks.items()):
        job.nodes.insert(0, pb.Node(operands=[number], permute=pb.Permute(axes=range(rank)[::-1])))
