"""Putting and reading whole tensors, a part at a time if they do not fit on the device. Each is atomic all the same."""

import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from clsched.boxes import box_size, cells, run_shape
from clsched.errors import Error, NotFound, ResourceExhausted, name_taken
from clsched.graph.expression import Expression, apply
from clsched.labels import NO_LABELS
from clsched.limits import MIB
from clsched.ops import Index
from clsched.tensor import Array, TensorInfo
from clsched.view import whole_box
from clsched.wire import clsched_pb2 as pb
from clsched_client._arrays import AnyArray
from clsched_client._dispatch import Dispatcher
from clsched_client._encoding import Change, Keep
from clsched_client._leaves import Handle, Zeros, borrowed
from clsched_client._retry import retry
from clsched_client._servers import Server
from clsched_client._values import Options

_MOST_PART_BYTES, _PART_SHARE = 256 * MIB, 16  # The share is of the device's memory.


def _is_too_large(error: Error) -> bool:
    return isinstance(error, ResourceExhausted) and error.reason in ("TENSOR_TOO_LARGE", "OUT_OF_MEMORY")


async def put(dispatcher: Dispatcher, array: AnyArray, source: Expression, sink: Keep, options: Options) -> Expression:
    """`source` is the array as it lies. Each further way takes less of the device's memory, and more time."""
    try:
        return (await dispatcher.run([source], [sink], options))[0]
    except ResourceExhausted as error:
        if not isinstance(array, np.ndarray):
            raise
        if source.op:  # Permuting on the device takes the memory twice.
            return await put(dispatcher, array, Expression(source.info, source=array), sink, options)
        if not _is_too_large(error):
            raise
        server = await dispatcher.server_for(sink.name) if sink.name else dispatcher.servers.next()
        if not server.has_state_dir:
            raise
    return await _put_in_parts(dispatcher, array, source.info, sink._replace(server=server), options)


async def _put_in_parts(
    dispatcher: Dispatcher, array: Array, info: TensorInfo, sink: Keep, options: Options
) -> Expression:
    """Fills an unnamed tensor in the state directory of the sink's server, and then gives that the name."""
    assert sink.server
    if sink.name and not options.replace:  # The server would tell only after all the work.
        with contextlib.suppress(NotFound):
            await retry(lambda: dispatcher.locate(pb.TensorRef(name=sink.name)))
            raise name_taken(sink.name)
    async with _unnamed(dispatcher, [Expression(info, source=Zeros(stored=True))], [sink.server], options) as (staged,):
        for index, each in _parts(info, await _part_bytes(sink.server), options):
            await dispatcher.run([borrowed(array[index])], [Change(staged.source, [at.start for at in index])], each)
        return (await dispatcher.run([staged], [sink], replace(options, progress=None, device=None)))[0]


async def read_in_parts(
    dispatcher: Dispatcher, tensors: Sequence[Expression], arrays: Sequence[Any], options: Options
) -> None:
    """Reads copies, which cost nothing, so that no write comes between the parts."""
    async with _unnamed(dispatcher, tensors, [tensor.source.server for tensor in tensors], options) as copies:
        for copy, out in zip(copies, arrays, strict=True):
            for index, each in _parts(copy.info, await _part_bytes(copy.source.server), options):
                await dispatcher.run([apply(Index(index), [copy])], [out[(*index, ...)]], each)


def needs_parts(error: Error, tensors: Sequence[Expression], arrays: Sequence[AnyArray]) -> bool:
    whole = all(isinstance(tensor.source, Handle) for tensor in tensors)
    return _is_too_large(error) and whole and all(isinstance(array, np.ndarray) for array in arrays)


@contextlib.asynccontextmanager
async def _unnamed(
    dispatcher: Dispatcher, values: Sequence[Expression], servers: Sequence[Server], options: Options
) -> AsyncIterator[list[Expression]]:
    sinks = [Keep.new("", NO_LABELS)._replace(server=server) for server in servers]
    leaves = await dispatcher.run(values, sinks, Options(priority=options.priority, device=options.device))
    try:
        yield leaves
    finally:  # An error's traceback would keep their handles, and so their data.
        for server, sink in zip(servers, sinks, strict=True):
            server.lease.drop(sink.id)


async def _part_bytes(server: Server) -> int:
    devices = (await retry(lambda: server.call("ListDevices"))).devices
    spare = min(device.memory_total - device.memory_used + device.memory_cached for device in devices)
    most = min(
        _MOST_PART_BYTES, server.limits.tenant_memory // 4, *(each.memory_total // _PART_SHARE for each in devices)
    )
    return int(min(most, max(spare // 4, most // _PART_SHARE)))


def _parts(info: TensorInfo, nbytes: int, options: Options) -> Iterator[tuple[tuple[slice, ...], Options]]:
    """The index of each contiguous part, and the options of its job. Progress is reported when a part is done."""
    whole, done = whole_box(info.shape), 0
    for box in cells(whole, run_shape(info.shape, nbytes // info.dtype.itemsize), whole):
        yield tuple(slice(span.start, span.stop) for span in box), Options(priority=options.priority)
        done += box_size(box) * info.dtype.itemsize
        if options.progress:
            options.progress(done, info.nbytes)
