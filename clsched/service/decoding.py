"""From a job's message to the engine's description of it. The description refers to no message afterwards."""

from collections.abc import Callable, Sequence
from enum import Flag, auto
from functools import partial

from clsched.engine.files import JobFiles
from clsched.engine.sharing import CardSink, CardSource, HostSink, HostSource
from clsched.engine.sinks import ChangeSink, InlineSink, KeepSink
from clsched.engine.sources import InlineSource, OpenedSource, ResidentSource, StoredZerosSource, ZerosSource
from clsched.engine.spec import JobSpec, Recipe, Sink, Source
from clsched.engine.streams import Streams
from clsched.errors import InvalidArgument, PermissionDenied
from clsched.limits import Limits
from clsched.queue.fairness import Priority
from clsched.queue.placement import eligible, roomiest
from clsched.service.core import Core
from clsched.store.changes import Append, Write
from clsched.store.clients import Client
from clsched.store.grid import fits
from clsched.store.shared import CardRegion
from clsched.store.tensors import Resident, Terms
from clsched.wire import clsched_pb2 as pb
from clsched.wire.graphs import decode_nodes, output_values
from clsched.wire.tensors import decode_info, decode_new_labels

PRIORITIES: dict[int, Priority] = {
    pb.PRIORITY_UNSPECIFIED: "normal",
    pb.PRIORITY_LOW: "low",
    pb.PRIORITY_NORMAL: "normal",
    pb.PRIORITY_HIGH: "high",
}
_OPERANDS_PER_NODE = 4  # On average.
_SHORT_NODES = 8  # Only such a graph is searched for a view that may move.
_DEFAULT_OUTPUTS = [pb.Output()]
_parse_node = pb.Node.FromString


class Mode(Flag):
    """What the call that brought a job can do for it."""

    UNARY = 0
    UPLOADS = auto()
    DOWNLOADS = auto()
    VALIDATE = auto()
    PIPELINE = UPLOADS | DOWNLOADS


def decode_job(
    core: Core, client: Client, message: pb.Job, mode: Mode, on_started: Callable[[], None]
) -> tuple[JobSpec, Streams | None]:
    """The streams are there if any input or output has one, and then `on_started` is theirs."""
    priority = decode_priority(message.priority)
    if mode is Mode.PIPELINE and not message.id:
        raise InvalidArgument("the job needs an id")
    if (size := message.ByteSize()) > core.limits.graph_nodes:  # A smaller message holds no more than that of anything.
        _check_counts(message, core.limits)

    # Slicing a repeated field is several times as quick as iterating over it.
    streams = files = None
    sources: list[Source] = []
    for number, given in enumerate(message.inputs[:]):
        if (kind := given.WhichOneof("source")) == "file":
            files, file = files or JobFiles(core.files, client.tenant), given.file
            sources.append(files.source(file.path, _key(file), file.version, file.raw))
        elif kind != "streamed":
            sources.append(_source(core, client, number, message, given, kind, mode))
        elif mode & (Mode.UPLOADS | Mode.VALIDATE):
            streams = streams or Streams(client, on_started)
            sources.append(streams.source(number, decode_info(given.streamed)))
        else:
            raise InvalidArgument("a job with streamed inputs goes in an Upload or a Pipeline call")
    sinks: list[Sink] = []
    for number, output in enumerate(message.outputs[:] or _DEFAULT_OUTPUTS):
        if (kind := output.WhichOneof("sink") or ("streamed" if mode is Mode.DOWNLOADS else None)) != "streamed":
            sinks.append(_sink(core, client, output, kind))
        elif mode & (Mode.DOWNLOADS | Mode.VALIDATE):
            streams = streams or Streams(client, on_started)
            sinks.append(streams.sink(number))
        else:
            raise InvalidArgument("a job with streamed outputs goes in a Download or a Pipeline call")

    timeout = message.timeout_seconds if message.HasField("timeout_seconds") else None
    job_id = message.id if mode is Mode.PIPELINE else None
    recipe = _recipe(message, len(sources))
    spec = JobSpec(
        client, recipe, sources, sinks, priority, timeout, message.device, job_id, size, mode is Mode.VALIDATE
    )
    return spec, streams


def decode_priority(number: int) -> Priority:
    if (priority := PRIORITIES.get(number)) is None:
        raise InvalidArgument(f"there is no priority {number}")
    return priority


def decode_terms(keep: pb.Keep) -> Terms:
    ttl = keep.ttl_seconds if keep.HasField("ttl_seconds") else None
    return Terms(keep.name, keep.id, keep.replace, ttl, decode_new_labels(keep.labels))


def readable(core: Core, client: Client, ref: pb.TensorRef) -> Resident:
    return core.engine.store.readable(client, ref.id, ref.name, ref.server_run)


def _check_counts(message: pb.Job, limits: Limits) -> None:
    for what in ("nodes", "inputs", "outputs"):
        limits.check("graph_nodes", len(getattr(message, what)), f"the graph's {what}")
    operands = sum(len(node.operands) for node in message.nodes)
    limits.check("graph_nodes", operands // _OPERANDS_PER_NODE, "a quarter of the graph's operands")


def _source(
    core: Core, client: Client, number: int, job: pb.Job, given: pb.Input, kind: str | None, mode: Mode
) -> Source:
    match kind:
        case "resident":
            return ResidentSource(readable(core, client, ref := given.resident), ref.id)
        case "opened":
            file, worker = given.opened, roomiest(eligible(core.engine.workers, job.device))
            return OpenedSource(core.files, client.tenant, file.path, _key(file), file.raw, worker)
        case "zeros":
            return _zeros(core, job, given.zeros)
        case "inline":
            info, data = decode_info(given.inline.info), given.inline.data
            if len(data) != info.nbytes and (data or mode is not Mode.VALIDATE):
                raise InvalidArgument(
                    f"input {number} has {len(data)} bytes, but {info} takes {info.nbytes}", "BAD_LENGTH"
                )
            return InlineSource(info, data)
        case "shared":
            info, place = decode_info(given.shared.info), given.shared.place
            if isinstance(region := core.shared_memory().find(client, place.region), CardRegion):
                return CardSource(info, region, place.offset)
            return HostSource(info, region, place.offset)
    raise InvalidArgument(f"input {number} has no source, or one that this server does not know")


def _key(file: pb.FileRef) -> str | None:
    return file.key if file.HasField("key") else None


def _zeros(core: Core, job: pb.Job, zeros: pb.Zeros) -> Source:
    info, state = decode_info(zeros.info), core.engine.store.state
    if zeros.stored and not state:
        raise PermissionDenied("this server stores nothing; start it with --state-dir", "NO_STATE_DIR")
    worker = roomiest(eligible(core.engine.workers, job.device))
    if state and (zeros.stored or any(output.keep.name for output in job.outputs) or not fits(info.nbytes, worker)):
        return StoredZerosSource(info, state.folder, worker)
    return ZerosSource(info)


def _sink(core: Core, client: Client, message: pb.Output, kind: str | None) -> Sink:
    match kind:
        case "keep":
            return KeepSink(decode_terms(message.keep))
        case "write":
            write = partial(Write, starts=message.write.starts[:], steps=message.write.steps[:])
            return ChangeSink(readable(core, client, message.write.ref), write)
        case "append":
            return ChangeSink(readable(core, client, message.append), Append)
        case "shared":
            region, offset = core.shared_memory().find(client, message.shared.region), message.shared.offset
            return CardSink(region, offset) if isinstance(region, CardRegion) else HostSink(region, offset)
    return InlineSink()


def _recipe(message: pb.Job, inputs: int) -> Recipe:
    """The nodes stay serialized until a plan is made: parsed, a list of indices takes eight times the memory."""
    nodes, outputs = message.nodes[:], output_values(message)
    key = serialized = tuple([node.SerializeToString() for node in nodes])
    offset = None
    if inputs == 1 and 0 < len(nodes) <= _SHORT_NODES and _starts_with_its_only_view(nodes, outputs):
        first = _parse_node(serialized[0])
        offset, first.restride.offset = first.restride.offset, 0
        key = first.SerializeToString(), *serialized[1:]
    return Recipe(
        key, partial(decode_nodes, serialized, inputs), outputs, len(nodes), sum(map(len, serialized)), offset
    )


def _starts_with_its_only_view(nodes: Sequence[pb.Node], outputs: tuple[int, ...]) -> bool:
    """Whether the first node is a Restride, and nothing else reads value 0. The graph checks what the first reads."""
    if 0 in outputs or not nodes[0].HasField("restride"):
        return False
    return len(nodes) == 1 or not any(0 in node.operands for node in nodes[1:])
