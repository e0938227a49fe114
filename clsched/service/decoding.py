"""From a job's message to the engine's description of it. The description refers to no message afterwards."""

from enum import Flag, auto
from functools import cached_property, lru_cache, partial
from typing import Protocol, cast

from clsched.endpoints.derived import expanded
from clsched.endpoints.file import JobFiles
from clsched.endpoints.inline import InlineSink, InlineSource
from clsched.endpoints.keep import ChangeSink, KeepSink
from clsched.endpoints.resident import OpenedSource, ResidentSource
from clsched.endpoints.save import SavedFile, SaveSink
from clsched.endpoints.shared import SharedPlaces
from clsched.endpoints.stream import Listener, Streams
from clsched.endpoints.zeros import StoredZerosSource, ZerosSource
from clsched.engine.endpoint import JobSpec, Recipe, Sink, Source
from clsched.errors import InvalidArgument, PermissionDenied
from clsched.fairness import Flow, Priority
from clsched.graph.grain import Access, Grain
from clsched.limits import KIB, Limits
from clsched.queue.placement import eligible, roomiest
from clsched.queue.waiter import Waiter
from clsched.service.calls import Core
from clsched.store.changes import Append, Write
from clsched.store.clients import Client
from clsched.store.grid import fits
from clsched.store.resolving import Reading, Resolver
from clsched.store.tensors import Derived, Resident, Terms
from clsched.tensor import TensorInfo
from clsched.wire import clsched_pb2 as pb
from clsched.wire.graphs import decode_nodes, output_values
from clsched.wire.tensors import decode_info, decode_new_labels, short

_PRIORITIES: dict[int, Priority] = {pb.PRIORITY_LOW: "low", pb.PRIORITY_NORMAL: "normal", pb.PRIORITY_HIGH: "high"}
_NAMES, _NAME_LENGTH = 8, 256  # In listings and logs.
_OPERANDS_PER_NODE = 4  # On average.
_SMALL_BYTES = 512  # A message's nodes are decoded at once if they take no more.
_CLIENT_RUN_BYTES = 4 * KIB  # What a client spends on each contiguous run of a box, as bytes moved.
_DEFAULT_OUTPUTS = [pb.Output()]
_decode_few = lru_cache(128)(decode_nodes)


class Mode(Flag):
    """What the call that brought a job can do for it."""

    UNARY = 0
    UPLOADS = auto()
    DOWNLOADS = auto()
    VALIDATE = auto()
    PIPELINE = UPLOADS | DOWNLOADS


class Updates(Listener, Protocol):
    """What a Pipeline tells its client of a job that runs."""

    def progress(self, done: int, total: int) -> None: ...


def decode_job(
    core: Core, client: Client, message: pb.Job, mode: Mode, updates: Updates | None
) -> tuple[JobSpec, Streams | None]:
    """The streams are there if any input or output has one."""
    priority = decode_priority(message.priority)
    if mode is Mode.PIPELINE and not message.id:
        raise InvalidArgument("the job needs an id")
    if (size := message.ByteSize()) > core.limits.graph_nodes:  # A smaller message holds no more than that of anything.
        _check_counts(message, core.limits)
    endpoints = _Endpoints(core, client, message, mode, updates)
    # Slicing a repeated field is several times as quick as iterating over it.
    inputs = [endpoints.source(number, given) for number, given in enumerate(message.inputs[:])]
    sinks = [endpoints.sink(number, given) for number, given in enumerate(message.outputs[:] or _DEFAULT_OUTPUTS)]
    timeout = message.timeout_seconds if message.HasField("timeout_seconds") else None
    job_id, device = message.id if mode is Mode.PIPELINE else None, message.device
    on_progress = updates.progress if updates and message.progress else None
    recipe, dry_run = _recipe(message, len(inputs)), mode is Mode.VALIDATE
    sources = cast("list[Source]", inputs)
    if endpoints.derived_values:
        recipe, sources = expanded(recipe, inputs, client.tenant)
    terms = timeout, device, job_id, size, dry_run, on_progress, names_in(message)
    return JobSpec(client, recipe, sources, sinks, Waiter(client.flow(priority)), *terms), endpoints.streams


def flow_of(client: Client, message: pb.Job) -> Flow:
    """Even that of a job which will be refused."""
    return client.flow(_PRIORITIES.get(message.priority, "normal"))


def names_in(message: pb.Job) -> list[str]:
    """Those of the first tensors that the job reads, and of the first that it keeps or changes."""
    names = [given.resident.name for given in message.inputs[:_NAMES]]
    for output in message.outputs[:_NAMES]:
        if output.WhichOneof("sink"):
            names.append(output.keep.name or output.write.ref.name or output.append.name)
    return [name[:_NAME_LENGTH] for name in dict.fromkeys(names) if name]


def decode_priority(number: int) -> Priority:
    if (priority := _PRIORITIES.get(number or pb.PRIORITY_NORMAL)) is None:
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


class _Endpoints:
    """Makes those of one job. This is the one place that names them."""

    def __init__(self, core: Core, client: Client, job: pb.Job, mode: Mode, updates: Updates | None) -> None:
        self._core, self._client, self._job, self._mode, self._updates = core, client, job, mode, updates
        self.streams: Streams | None = None
        self.derived_values = 0
        """The inputs and nodes that derived tensors add."""
        self._places, self._saved = SharedPlaces(), dict[str, SavedFile]()

    def _streams(self) -> Streams:
        self.streams = self.streams or Streams(self._client, self._updates)
        return self.streams

    @cached_property
    def _files(self) -> JobFiles:
        return JobFiles(self._core.files, self._client.tenant)

    @cached_property
    def _resolver(self) -> Resolver:
        return Resolver(self._core.engine.store, self._client.tenant)

    def source(self, number: int, given: pb.Input) -> Source | Reading:
        core, client = self._core, self._client
        match given.WhichOneof("source"):
            case "resident":
                if not isinstance(tensor := readable(core, client, ref := given.resident), Derived):
                    return ResidentSource(tensor, tensor.as_seen_by(ref.id), client.tenant)
                self.derived_values += self._resolver.check(tensor)
                core.limits.check("graph_nodes", self.derived_values, "the inputs and nodes of the derived tensors")
                return self._resolver.reading(tensor, tensor.as_seen_by(ref.id))
            case "inline":
                info, data = self._info(given.inline.info), given.inline.data
                if len(data) != info.nbytes and (data or self._mode is not Mode.VALIDATE):
                    message = f"input {number} has {len(data)} bytes, but {info} takes {info.nbytes}"
                    raise InvalidArgument(message, "BAD_LENGTH")
                return InlineSource(info, data)
            case "streamed":
                return self._streams().source(number, info := self._info(given.streamed), self._grain(info, given))
            case "shared":
                info, place = self._info(given.shared.info), given.shared.place
                return self._places.source(info, core.shared_memory().find(client, place.region), place.offset)
            case "file":
                return self._files.source(given.file.path, _key(given.file), given.file.version, given.file.raw)
            case "opened":
                file, worker = given.opened, roomiest(eligible(core.engine.workers, self._job.device))
                return OpenedSource(core.files, client.tenant, file.path, _key(file), file.raw, worker)
            case "zeros":
                return self._zeros(given.zeros)
        raise InvalidArgument(f"input {number} has no source, or one that this server does not know")

    def sink(self, number: int, given: pb.Output) -> Sink:
        core, client, mode = self._core, self._client, self._mode
        match given.WhichOneof("sink") or ("streamed" if mode is Mode.DOWNLOADS else None):
            case None:
                return InlineSink()
            case "keep":
                return KeepSink(decode_terms(given.keep))
            case "write":
                write = partial(Write, starts=given.write.starts[:], steps=given.write.steps[:])
                return ChangeSink(readable(core, client, given.write.ref), write)
            case "append":
                return ChangeSink(readable(core, client, given.append), Append)
            case "save":
                if (save := given.save).path not in self._saved:
                    chunks = short("chunks", save.chunks)
                    self._saved[save.path] = SavedFile(core.files, client, save.path, chunks, replace=save.replace)
                return SaveSink(self._saved[save.path], save.key, decode_new_labels(save.labels))
            case "shared":
                return self._places.sink(core.shared_memory().find(client, given.shared.region), given.shared.offset)
            case "streamed" if mode & (Mode.DOWNLOADS | Mode.VALIDATE):
                return self._streams().sink(number, in_order=mode is Mode.DOWNLOADS, boxes=given.streamed.boxes)
        raise InvalidArgument("a job with streamed outputs goes in a Download or a Pipeline call")

    def _info(self, message: pb.TensorInfo) -> TensorInfo:
        self._core.limits.check("tensor_bytes", (info := decode_info(message)).nbytes, "the bytes of a tensor")
        return info

    def _grain(self, info: TensorInfo, given: pb.Input) -> Grain | None:
        if not self._mode & (Mode.UPLOADS | Mode.VALIDATE):
            raise InvalidArgument("a job with streamed inputs goes in an Upload or a Pipeline call")
        if not given.HasField("on_request"):
            return None
        if self._mode is Mode.UPLOADS:
            raise InvalidArgument("a job with inputs on request goes in a Pipeline call")
        request, axes = given.on_request, tuple(range(info.ndim))
        chunk, order = short("a chunk", request.chunk), short("an order", request.order) or axes
        if len(chunk) not in (0, info.ndim) or min(chunk, default=1) < 1 or tuple(sorted(order)) != axes:
            raise InvalidArgument(f"a chunk needs a size of 1 or more for each axis of {info}, and an order each once")
        access = Access.ANY if request.lazy or order != axes else Access.RATHER_WHOLE
        access = Access.WHOLE if request.whole else access
        order, decodes = () if order == axes else order, max(chunk, default=1) > 1
        return Grain(access, chunk, run_bytes=_CLIENT_RUN_BYTES, order=order, decodes=decodes)

    def _zeros(self, zeros: pb.Zeros) -> Source:
        info, state = self._info(zeros.info), self._core.engine.store.state
        if zeros.stored and not state:
            raise PermissionDenied("this server stores nothing; start it with --state-dir", "NO_STATE_DIR")
        worker = roomiest(eligible(self._core.engine.workers, self._job.device))
        is_named = any(each.keep.name for each in self._job.outputs)
        if state and (zeros.stored or is_named or not fits(info.nbytes, worker)):
            return StoredZerosSource(info, state.folder, worker)
        return ZerosSource(info)


def _key(file: pb.FileRef) -> str | None:
    return file.key if file.HasField("key") else None


def _recipe(message: pb.Job, inputs: int) -> Recipe:
    """Large nodes stay serialized until they are planned: parsed, a list of indices takes eight times the memory."""
    nodes = tuple([node.SerializeToString() for node in message.nodes[:]])
    size, outputs = sum(map(len, nodes)), output_values(message)
    few = _decode_few(nodes, inputs) if size <= _SMALL_BYTES else None
    return Recipe(lambda: (few or decode_nodes(nodes, inputs), outputs), len(nodes), size, (nodes, outputs))
