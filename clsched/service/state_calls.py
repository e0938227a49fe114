"""The calls that look at or change what a server holds, without running a job."""

import math
from collections.abc import AsyncIterator, Iterable
from dataclasses import asdict

from clsched import __version__
from clsched.errors import Cancelled, InvalidArgument, NotFound
from clsched.labels import Labels
from clsched.limits import CHUNK_BYTES
from clsched.queue.waiter import Waiter
from clsched.service.calls import Call
from clsched.service.decoding import decode_terms, readable
from clsched.service.encoding import encode_tensor
from clsched.store import copies
from clsched.store.tensors import Resident
from clsched.wire import clsched_pb2 as pb
from clsched.wire.tensors import encode_info, encode_labels

_PAGE_TENSORS, _MAX_DELETIONS = 1000, 4096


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
    encode_tensor(tensor, response.tensor, tensor.as_seen_by(request.ref.id))
    return response


async def list_tensors(call: Call, request: pb.ListTensorsRequest) -> pb.ListTensorsResponse:
    await call.turn()
    response, size = pb.ListTensorsResponse(), 0
    position = request.page_token
    for number, tensor in enumerate(call.core.engine.store.listed(call.client, request.prefix, position)):
        if number == _PAGE_TENSORS or size > CHUNK_BYTES:
            response.next_page_token = position
            break
        position = tensor.position
        if not tensor.lost:
            encode_tensor(tensor, response.tensors.add())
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
    wanted = []
    for naming in request.namings:
        source = readable(call.core, client, naming.source)
        wanted.append((source, source.as_seen_by(naming.source.id), decode_terms(naming.keep)))
    async for page in _pages(call, await copies.share(store, client, wanted)):
        await call.write(pb.NameTensorsResponse(tensors=page).SerializeToString())


async def _pages(call: Call, tensors: Iterable[Resident]) -> AsyncIterator[list[pb.Tensor]]:
    page: list[pb.Tensor] = []
    size = 0
    for tensor in tensors:
        if len(page) == _PAGE_TENSORS or size > CHUNK_BYTES:
            yield page
            await call.turn()
            page, size = [], 0
        encode_tensor(tensor, message := pb.Tensor())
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
        call.core.engine.clients.end(call.client, Cancelled("the client closed"))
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
