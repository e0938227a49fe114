"""A job's message, and the way that each of its arrays takes: shared memory, the message itself, or a stream."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from clsched.errors import InvalidArgument
from clsched.graph.expression import Expression, Flattened
from clsched.labels import Labels
from clsched.limits import CHUNK_BYTES
from clsched.ops import Patches, Resample, Take
from clsched.ops.selection import ViewOperator
from clsched.wire import clsched_pb2 as pb
from clsched.wire.graphs import encode_op
from clsched.wire.tensors import encode_info, encode_labels
from clsched_client._interop.arrays import AnyArray, overlapping, takes_boxes, wire_bytes
from clsched_client._interop.chunked import Chunked
from clsched_client._interop.cuda_array import CudaArray
from clsched_client._transport.leaves import File, Handle, Zeros
from clsched_client._transport.pipeline import Pending, job_ids
from clsched_client._transport.servers import Server
from clsched_client._transport.stand_ins import Lent
from clsched_client._transport.transfer import Progress, Transfer
from clsched_client._transport.values import PRIORITIES, Options

_FRAMING_BYTES = 16 << 10  # Of a request, for its header and cancellations.
_SELECTIONS = ViewOperator, Take, Patches, Resample


class Keep(NamedTuple):
    name: str
    id: str
    labels: Labels
    server: Server | None = None
    """Where it must go, if that is settled."""

    @staticmethod
    def new(name: str, labels: Labels) -> "Keep":
        return Keep(name, os.urandom(12).hex(), labels)

    def unnamed(self) -> "Keep":
        """Another tensor like it."""
        return Keep.new("", self.labels)._replace(server=self.server)

    def encode(self, options: Options, message: pb.Keep) -> None:
        message.CopyFrom(pb.Keep(id=self.id, name=self.name, replace=bool(options.replace), ttl_seconds=options.ttl))
        encode_labels(self.labels, message.labels)


class Edit(NamedTuple):
    """A write to a region of a resident tensor, or an append to it."""

    tensor: Handle
    starts: Sequence[int] = ()
    steps: Sequence[int] = ()
    appends: bool = False


class Save(NamedTuple):
    """A tensor of a file that the server writes."""

    path: str
    key: str
    labels: Labels
    chunks: Sequence[int]


Remote = Keep | Edit | Save
Sink = AnyArray | Remote


class Work(NamedTuple):
    """What one job is to do."""

    flat: Flattened
    outputs: Sequence[Expression]
    sinks: Sequence[Sink]
    options: Options


def _stored_bytes(flat: Flattened, outputs: Sequence[Expression]) -> int:
    """About how much a job reads of the largest input that the server has already."""
    read = {leaf: leaf.info.nbytes * isinstance(leaf.source, Handle | File) for leaf in flat.leaves}
    for step in flat.steps:
        read[step] = max(read[operand] for operand in step.operands)
        if isinstance(step.op, _SELECTIONS) and step.info.size < (whole := step.operands[0].info.size):
            read[step] = read[step] * step.info.size // whole
    return max(read[output] for output in outputs)


class Encoded:
    """It serves one attempt, on one server."""

    def __init__(self, server: Server, work: Work, stand_ins: Lent) -> None:
        flat, outputs, sinks, options = work
        self._stand_ins, self._arrays = stand_ins, (flat.leaves, sinks)
        self.progress = Progress(options.progress)
        self.transfer: Transfer | None = None
        self.regions: list[str] = []
        self.inline: list[tuple[int, AnyArray]] = []
        """The outputs that come in the reply."""
        self._server, self._options, limits, (leaves, steps, numbers) = server, options, server.limits, flat
        message = self._message = pb.Job(priority=PRIORITIES[options.priority])
        if options.timeout is not None:
            message.timeout_seconds = options.timeout
        if options.traceparent:
            message.traceparent = options.traceparent
        if options.progress is not None:
            message.progress = True
        if options.device is not None:
            message.device = str(options.device)

        buffered = min(limits.client_buffer_bytes, limits.server_buffer_bytes)
        room = budget = min(CHUNK_BYTES, limits.inline_result_bytes, buffered // 4)
        for number, leaf in enumerate(leaves):
            room -= self._input(number, leaf, message.inputs.add(), room)
        for step in steps:
            node = message.nodes.add()
            if len(numbers) > 2 or len(step.operands) > 1:
                node.operands.extend([numbers[operand] for operand in step.operands])
            if step.name:
                node.name = step.name
            encode_op(step.op, step.operands[0].info, node)  # type: ignore[arg-type]
        room = budget
        for number, (output, sink) in enumerate(zip(outputs, sinks, strict=True)):
            room -= self._output(number, sink, message.outputs.add(value=numbers[output]), room)
        self._reply_bytes = budget - room
        if options.progress is not None and self.transfer and not self.transfer.outputs:
            self.progress.unstreamed = _stored_bytes(flat, outputs)

    def pending(self, *, direct: bool) -> Pending:
        message, limits = self._message, self._server.limits
        del self._message
        message.id, message.direct = next(job_ids), direct
        raw = message.SerializeToString()
        if len(raw) + _FRAMING_BYTES > limits.request_bytes:  # gRPC would refuse it by ending the whole Pipeline call.
            limits.check("graph_nodes", len(message.nodes), "the graph's nodes")
            limits.check("request_bytes", len(raw) + _FRAMING_BYTES, "the bytes of the job's graph and indices")
        return Pending(message.id, raw, len(raw) + self._reply_bytes, self.transfer, self.progress)

    def _input(self, number: int, leaf: Expression, message: pb.Input, room: int) -> int:
        """Gives the bytes that it put inline."""
        source = leaf.source
        if isinstance(source, Handle):
            message.resident.CopyFrom(source.ref)
        elif isinstance(source, File):
            version = source.version if source.inspected_by is self._server else ""
            file = pb.FileRef(path=source.path, key=source.key, version=version, raw=source.raw)
            (message.opened if source.opened else message.file).CopyFrom(file)
        elif isinstance(source, Zeros):
            encode_info(leaf.info, message.zeros.info)
        elif isinstance(source, Chunked):
            encode_info(leaf.info, message.streamed)
            message.on_request.CopyFrom(pb.OnRequest(lazy=True, chunk=source._chunk, order=source._order))
            self._streams().add_input(number, source)
        elif source.shape != leaf.info.shape or source.dtype.itemsize != leaf.info.dtype.itemsize:
            raise InvalidArgument(f"a borrowed array of {leaf.info} has changed to {source.dtype}{list(source.shape)}")
        elif place := self._shared_place(source, is_output=False):
            message.shared.place.CopyFrom(place)
            encode_info(leaf.info, message.shared.info)
        elif source.nbytes <= room:
            message.inline.data = bytes(wire_bytes(source))
            encode_info(leaf.info, message.inline.info)
            return leaf.info.nbytes
        else:
            encode_info(leaf.info, message.streamed)
            message.on_request.SetInParent()
            message.on_request.whole = isinstance(source, CudaArray) or self._overwritten[number]
            self._streams().add_input(number, source)
        return 0

    @cached_property
    def _overwritten(self) -> list[bool]:
        """Which inputs an output may overwrite. Those have to go whole, before any output comes."""
        leaves, sinks = self._arrays
        inputs = [leaf.source if isinstance(leaf.source, np.ndarray) else np.empty(0) for leaf in leaves]
        return overlapping(inputs, [sink for sink in sinks if isinstance(sink, np.ndarray)])

    def _output(self, number: int, sink: Sink, message: pb.Output, room: int) -> int:
        """Gives the bytes that will come inline."""
        if isinstance(sink, Keep):
            sink.encode(self._options, message.keep)
        elif isinstance(sink, Save):
            message.save.CopyFrom(
                pb.Save(path=sink.path, key=sink.key, chunks=sink.chunks, replace=bool(self._options.replace))
            )
            encode_labels(sink.labels, message.save.labels)
        elif isinstance(sink, Edit) and sink.appends:
            message.append.CopyFrom(sink.tensor.ref)
        elif isinstance(sink, Edit):
            message.write.CopyFrom(pb.Write(ref=sink.tensor.ref, starts=sink.starts, steps=sink.steps))
        elif place := self._shared_place(sink, is_output=True):
            message.shared.CopyFrom(place)
        elif sink.nbytes <= room:
            self.inline.append((number, sink))
            return sink.nbytes
        else:
            message.streamed.CopyFrom(pb.Streamed(boxes=takes_boxes(sink)))
            self._streams().add_output(number, sink)
        return 0

    def _shared_place(self, array: AnyArray, *, is_output: bool) -> pb.SharedPlace | None:
        if isinstance(array, CudaArray):
            array = self._stand_ins.get((array, is_output), array)
        if place := self._server.regions.find(array):
            self.regions.append(place.region)
        return place

    def _streams(self) -> Transfer:
        self.transfer = self.transfer or Transfer(self._options.priority, self.progress)
        return self.transfer
