"""From the engine's results to messages."""

import time

from clsched.engine.job import Job
from clsched.store.tensors import Resident
from clsched.tensor import TensorInfo
from clsched.wire import clsched_pb2 as pb
from clsched.wire.chunks import Parts, field
from clsched.wire.tensors import encode_info, encode_labels

# A message class is slow to look its attributes up, and these are needed for every job.
_DATA = pb.OutputResult.DATA_FIELD_NUMBER
_OUTPUTS, _TIMES = pb.JobResult.OUTPUTS_FIELD_NUMBER, pb.JobResult.TIMES_FIELD_NUMBER


def encode_result(job: Job, *, with_infos: bool) -> Parts:
    """A JobResult, with its data spliced in: the protobuf runtime would copy that three more times."""
    parts: Parts = []
    for sink, info in zip(job.sinks, job.results, strict=True):
        output: Parts = [] if sink.data is None else field(_DATA, [sink.data])
        if (kept := sink.kept) or with_infos or sink.notes:
            message = pb.OutputResult(notes=sink.notes)
            if kept:
                encode_tensor(kept[0], message.kept, kept[1])
            if with_infos:
                encode_info(info, message.info)
            output.append(message.SerializeToString())
        parts += field(_OUTPUTS, output)
    times = pb.JobTimes()
    times.queued_seconds, times.upload_seconds, times.kernel_seconds, times.download_seconds = job.times
    return parts + field(_TIMES, [times.SerializeToString()])


def result_message(job: Job) -> pb.JobResult:
    return pb.JobResult.FromString(b"".join(encode_result(job, with_infos=True)))


def encode_tensor(tensor: Resident, message: pb.Tensor, info: TensorInfo | None = None) -> None:
    """With `info`, the handle has fewer rows than the tensor may have by now."""
    info, ref = info or tensor.info, message.ref
    ref.id, ref.name, ref.server_run = tensor.handle_id(info), tensor.name, tensor.store.server_run
    encode_info(info, message.info)
    encode_labels(tensor.labels, message.labels)
    message.device = tensor.contents.worker.number
    if tensor.revision or ref.id != tensor.id:
        message.revision, message.first_id = tensor.revision, "" if ref.id == tensor.id else tensor.id
    if tensor.generation:
        message.generation = tensor.generation
    if backing := tensor.contents.backing:
        grain = backing.grain
        message.storage.CopyFrom(pb.Storage(chunk=grain.chunk, run_bytes=grain.run_bytes, decodes=grain.decodes))
        message.storage.MergeFrom(pb.Storage(layout=grain.layout, sequential=backing.sequential))
    if tensor.expires is not None:
        message.ttl_seconds = max(0.0, tensor.expires - time.time())
