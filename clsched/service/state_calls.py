"""The calls that look at or change what a server holds, without running a job."""

import math
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import asdict
from functools import partial

from clsched import __version__
from clsched.errors import Cancelled, InvalidArgument, NotFound
from clsched.graph.growth import growth_of
from clsched.labels import Labels
from clsched.limits import CHUNK_BYTES
from clsched.queue.waiter import Waiter
from clsched.service.calls import Call
from clsched.service.decoding import decode_terms, readable
from clsched.service.encoding import encode_tensor
from clsched.store import copies
from clsched.store.resolving import Resolver
from clsched.store.tensors import Definition, Derived, Resident
from clsched.tensor import TensorInfo
from clsched.wire import clsched_pb2 as pb
from clsched.wire.graphs import decode_definition
from clsched.wire.tensors import encode_info, encode_labels

_PAGE_TENSORS, _MAX_DELETIONS = 1000, 4096
_PAGE_SECONDS = 0.01  # A derived tensor may stand on thousands of others.


async def get_server_info(call: Call, request: pb.GetServerInfoRequest) -> pb.GetServerInfoResponse:
    return pb.GetServerInfoResponse(
        version=__version__,
        server_run=call.core.engine.store.server_run,
        limits={name: math.ceil(value) for name, value in asdict(call.client.tenant.limits).items()},
        lease_seconds=call.core.engine.clients.lease_seconds,
        shared_memory=call.core.shared is not None,
        state_dir=call.core.engine.store.state is not None,
        device_memory=min(worker.pool.capacity for worker in call.core.engine.workers),
    )


async def list_devices(call: Call, request: pb.ListDevicesRequest) -> pb.ListDevicesResponse:
    response = pb.ListDevicesResponse()
    for worker in call.core.engine.workers:
        device, cache, told = worker.device, worker.cache, response.devices.add()
        told.name, told.kind, told.lost, told.queued = device.name, device.kind, worker.lost, worker.queued
        told.memory_total, told.memory_used, told.memory_cached = worker.pool.capacity, worker.pool.used, cache.nbytes
        told.launches, told.jobs, told.kernel_seconds = device.program.launches, worker.jobs, worker.kernel_ns / 1e9
        told.bytes_uploaded, told.bytes_downloaded = worker.bytes_uploaded, worker.bytes_downloaded
        told.cache_hits, told.cache_misses, told.cache_evictions = cache.hits, cache.misses, cache.evictions
    return response


async def get_tensor(call: Call, request: pb.GetTensorRequest) -> pb.GetTensorResponse:
    response, tensor = pb.GetTensorResponse(), readable(call.core, call.client, request.ref)
    _describe(_resolver(call), tensor, response.tensor, request.ref.id)
    return response


async def list_tensors(call: Call, request: pb.ListTensorsRequest) -> pb.ListTensorsResponse:
    await call.turn()
    response, size = pb.ListTensorsResponse(), 0
    position, resolver, until = request.page_token, _resolver(call), time.monotonic() + _PAGE_SECONDS
    for number, tensor in enumerate(call.core.engine.store.listed(call.client, request.prefix, position)):
        if number == _PAGE_TENSORS or size > CHUNK_BYTES or (number and time.monotonic() > until):
            response.next_page_token = position
            break
        position = tensor.position
        if not tensor.lost:
            _describe(resolver, tensor, response.tensors.add())
            size += response.tensors[-1].ByteSize()
    return response


async def snapshot(call: Call, request: pb.SnapshotRequest) -> None:
    await call.turn()
    store = call.core.engine.store
    tensors = await copies.snapshot(store, call.client, request.prefix, request.id)
    keys = iter(tensors)
    try:
        async for page in _pages(call, tensors.values()):
            await call.write(pb.SnapshotResponse(tensors=page, keys=[next(keys) for _ in page]).SerializeToString())
    except BaseException:
        for tensor in tensors.values():
            store.remove(tensor)
        raise


async def name_tensors(call: Call, request: pb.NameTensorsRequest) -> None:
    store, client = call.core.engine.store, call.client
    client.tenant.limits.check("tenant_tensors", len(request.namings), "the tensors to name")
    wanted, resolver = [], _resolver(call)
    for naming in request.namings:
        resolver.refresh([source := readable(call.core, client, naming.source)])
        wanted.append((source, source.as_seen_by(naming.source.id), decode_terms(naming.keep)))
    async for page in _pages(call, await copies.share(store, client, wanted)):
        await call.write(pb.NameTensorsResponse(tensors=page).SerializeToString())


async def derive_tensors(call: Call, request: pb.DeriveTensorsRequest) -> None:
    core, client, limits = call.core, call.client, call.client.tenant.limits
    size = sum(len(each.inputs) + len(each.nodes) for each in request.derivations)
    limits.check("graph_nodes", size, "the inputs and nodes of the derived tensors")
    if not all(each.keep.name and each.inputs for each in request.derivations):
        raise InvalidArgument("a derived tensor needs a name, and one input or more")

    def inputs_of(derivation: pb.Derivation) -> list[Resident]:
        return [readable(core, client, ref) for ref in derivation.inputs]

    def define(derivation: pb.Derivation, infos: list[TensorInfo], named: list[int]) -> copies.Deriving:
        message = pb.Definition(nodes=derivation.nodes)
        for info in infos:
            encode_info(info, message.inputs.add())
        graph = decode_definition(serialized := message.SerializeToString())
        limits.check("rank", max(value.ndim for value in graph.values), "the rank of a tensor")
        limits.check("tensor_bytes", graph.results[0].nbytes, "the bytes of a tensor")
        definition, terms = Definition(graph, len(serialized)), decode_terms(derivation.keep)
        return copies.Deriving((), serialized, definition, growth_of(graph, named), terms)

    defined = []
    for derivation in request.derivations:
        _resolver(call).refresh(inputs := inputs_of(derivation))
        infos = [tensor.as_seen_by(ref.id) for tensor, ref in zip(inputs, derivation.inputs, strict=True)]
        work = partial(define, derivation, infos, [n for n, tensor in enumerate(inputs) if tensor.name])
        defined.append(await core.engine.planner.on_slow_thread(Waiter(client.flow()), work))
    # An input may have gone meanwhile.
    wanted = [each._replace(inputs=inputs_of(given)) for each, given in zip(defined, request.derivations, strict=True)]
    async for page in _pages(call, await copies.derive(core.engine.store, client, wanted)):
        await call.write(pb.DeriveTensorsResponse(tensors=page).SerializeToString())


def _resolver(call: Call) -> Resolver:
    return Resolver(call.core.engine.store, call.client.tenant)


def _describe(resolver: Resolver, tensor: Resident, message: pb.Tensor, handle_id: str = "") -> None:
    resolver.refresh([tensor])
    encode_tensor(tensor, message, tensor.as_seen_by(handle_id))
    if isinstance(tensor, Derived):
        message.made_from.CopyFrom(pb.MadeFrom(names=resolver.made_from(tensor)))


async def _pages(call: Call, tensors: Iterable[Resident]) -> AsyncIterator[list[pb.Tensor]]:
    page: list[pb.Tensor] = []
    size, resolver = 0, _resolver(call)
    for tensor in tensors:
        if len(page) == _PAGE_TENSORS or size > CHUNK_BYTES:
            yield page
            await call.turn()
            page, size, resolver = [], 0, _resolver(call)
        _describe(resolver, tensor, message := pb.Tensor())
        page.append(message)
        size += message.ByteSize()
    yield page


async def delete_tensors(call: Call, request: pb.DeleteTensorsRequest) -> pb.DeleteTensorsResponse:
    store = call.core.engine.store
    if len(request.refs) > _MAX_DELETIONS:
        raise InvalidArgument(f"{len(request.refs)} tensors to delete are over one call's limit of {_MAX_DELETIONS}")
    tensors = []
    for ref in request.refs:
        try:
            tensors.append(store.find(call.client, ref.id, ref.name, ref.server_run))
        except NotFound:
            if not ref.id or store.is_elsewhere(ref.name, ref.server_run):
                raise
    await copies.delete(store, call.client, tensors)
    return pb.DeleteTensorsResponse()


async def renew_lease(call: Call, request: pb.RenewLeaseRequest) -> pb.RenewLeaseResponse:
    return pb.RenewLeaseResponse(lease_seconds=call.core.engine.clients.lease_seconds)


async def end_lease(call: Call, request: pb.EndLeaseRequest) -> pb.EndLeaseResponse:
    if call.client.leased:
        call.core.engine.clients.end(call.client, Cancelled("the client is closed", "CLIENT_CLOSED"))
        if call.client.jobs:  # No device may write to its shared memory afterwards.
            await call.client.jobs_ended.wait()
    return pb.EndLeaseResponse()


async def inspect_file(call: Call, request: pb.InspectFileRequest) -> pb.InspectFileResponse:
    def inspect() -> pb.InspectFileResponse:
        contents = call.core.files.open(call.client.tenant.name, request.path, raw=request.raw)
        readers = contents.all()
        response = pb.InspectFileResponse(version=contents.disk.version, left_out=map(_sendable, contents.left_out()))
        for key, reader in readers.items():
            tensor = response.tensors.add(key=_sendable(key))
            encode_info(reader.info, tensor.info)
            encode_labels(Labels.of(reader.axes, reader.attrs), tensor.labels)
        return response

    return await call.core.files.threads.run(Waiter(call.client.flow()), inspect)


def _sendable(text: str) -> str:
    """A file's name need not be Unicode."""
    return text.encode(errors="replace").decode()
