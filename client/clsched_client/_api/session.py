"""The client's logic, once, for both kinds of tensor. `Client` adds nothing to it, and `sync.Client` only blocks."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from types import EllipsisType
from typing import Any, Generic, Self, TypeVar, Unpack, overload

import numpy as np
from numpy.typing import DTypeLike

from clsched.errors import InvalidArgument, NotFound, PermissionDenied, Unavailable, brief
from clsched.graph.expression import Expression, substitute
from clsched.graph.graph import Graph
from clsched.labels import checked_axes
from clsched.tensor import Array, Quantization, TensorInfo, integers
from clsched.wire import clsched_pb2 as pb
from clsched_client._api import status
from clsched_client._api.arguments import AxesLike, Names, checked_prefix, keep_sinks, members, prefixed
from clsched_client._api.changes import Editing, checked_data
from clsched_client._api.deriving import derive
from clsched_client._api.files import LabelledInfo, file_leaves, file_of, inspect_file, warn_of
from clsched_client._api.groups import Groups
from clsched_client._api.saving import saving
from clsched_client._interop.arrays import AnyArray, as_array, destination
from clsched_client._interop.chunked import Chunked
from clsched_client._interop.cuda import Card, cards_for
from clsched_client._interop.cuda_array import CudaArray
from clsched_client._interop.labelled import labels_of, with_labels_of
from clsched_client._lazy import L, Lazy
from clsched_client._transport.connection import TLS, Dialer, closed
from clsched_client._transport.dispatch import Dispatcher
from clsched_client._transport.embedded import embedded_server
from clsched_client._transport.leaves import File, Handle, Zeros, borrowed
from clsched_client._transport.retry import retry
from clsched_client._transport.servers import Servers
from clsched_client._transport.values import (
    DeviceStatus,
    JobStatus,
    KeepOptions,
    Options,
    RunOptions,
    SaveOptions,
    TenantStatus,
    options_of,
    text,
)

T = TypeVar("T")
K = TypeVar("K")

_Text = str | None
Sizes = int | Sequence[int]
Path = str | os.PathLike[str]
Address = str | Sequence[str] | EllipsisType

_UNKNOWN = TensorInfo((), np.uint8)  # of a file, until the server has read it


class Session(Generic[L]):
    """Cancelling the task that awaits a call cancels its job."""

    _first_pid = 0

    def __init__(self, tensor_type: type[L]) -> None:
        self._tensor_type = tensor_type
        self._cleanup = AsyncExitStack()
        self._loop: asyncio.AbstractEventLoop | None = None
        # gRPC's threads do not survive a fork, so a child cannot make a new client either.
        Session._first_pid = Session._first_pid or os.getpid()
        self._check_process()

    async def _open(self, address: Address, token: str | None, tls: bool | TLS) -> Self:
        if address is None:
            raise InvalidArgument("the address is None; leave it out to run an embedded server")
        try:
            if address is ...:
                address, token, tls = await self._cleanup.enter_async_context(embedded_server()), None, False
            servers = Servers(Dialer(token, tls), list(address) if isinstance(address, list | tuple) else [address])  # type: ignore[list-item]
            self._cleanup.push_async_callback(servers.close)
            await servers.open()
        except BaseException:
            await self._cleanup.aclose()
            raise
        self._dispatcher, self._loop = Dispatcher(servers), asyncio.get_running_loop()
        self._groups = Groups(self._dispatcher)
        return self

    async def close(self) -> None:
        """Cancels this client's jobs and frees its unnamed tensors. In a forked child it does nothing."""
        if self._first_pid == os.getpid():
            self._loop = None
            await self._cleanup.aclose()

    def tensor(self, array: Any, *, quantization: Quantization | None = None, axes: AxesLike = None) -> L:
        """A tensor whose data travels with each job that uses it. The array is borrowed, not copied."""
        if isinstance(array, Chunked):
            expression = Expression(TensorInfo(array.shape, array.dtype, quantization), source=array)
        else:
            expression = borrowed(as_array(array), quantization)
        axes = labels_of(array).get("axes") if axes is None else axes
        if axes is not None and any(labels := checked_axes(axes, expression.info.ndim)):
            expression.labels = labels
        return self._tensor_type(self, expression)

    def apply(self, graph: Graph, inputs: Any) -> list[L]:
        """A graph's outputs as lazy tensors. The inputs are a list of tensors or arrays, or a single one."""
        if not isinstance(graph, Graph):
            raise InvalidArgument(f"a graph is what Stream.finalize() gives, not {brief(graph)}")
        inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(inputs) != len(graph.inputs):
            raise InvalidArgument(f"the graph takes {len(graph.inputs)} inputs, not {len(inputs)}")
        operands = []
        for number, (given, wanted) in enumerate(zip(inputs, graph.inputs, strict=True)):
            operand = self._own(given) if isinstance(given, Lazy) else borrowed(as_array(given), wanted.quantization)
            if operand.info != wanted:
                difference = f"is {operand.info}" if str(operand.info) != str(wanted) else "has another quantization"
                raise InvalidArgument(f"the graph's input {number} must be {wanted}, and this {difference}")
            operands.append(operand)
        return [self._tensor_type(self, output) for output in substitute(graph, operands)]

    async def run(self, graph: Graph, inputs: Any, **options: Unpack[RunOptions]) -> list[Array]:
        """Applies a graph and reads its outputs, on the device that the graph names, if it names one."""
        return await self.read(self.apply(graph, inputs), device=graph.device, **options)  # type: ignore[call-overload,no-any-return]

    @overload
    async def read(self, tensors: Lazy, *, out: Any = None, **options: Unpack[RunOptions]) -> Array: ...
    @overload
    async def read(self, tensors: Sequence[Lazy], *, out: Any = None, **options: Unpack[RunOptions]) -> list[Array]: ...
    @overload
    async def read(
        self, tensors: Mapping[K, Lazy], *, out: Any = None, **options: Unpack[RunOptions]
    ) -> dict[K, Array]: ...
    async def read(self, tensors: Any, *, out: Any = None, **options: Unpack[RunOptions]) -> Any:
        """Computes a list or a dict of tensors in one job, and fetches them. `out` is a list or a dict of arrays."""
        if isinstance(tensors, Lazy):
            return await self._read_one(tensors, out, options_of(options))
        outputs, keyed = list(map(self._own, members(tensors))), isinstance(tensors, Mapping)
        if keyed and out is not None:
            if not isinstance(out, Mapping) or out.keys() - tensors.keys():
                raise InvalidArgument(f"out must be a dict with some of the tensors' keys, not {brief(out)}")
            out = [out.get(key) for key in tensors]
        given = [None] * len(outputs) if out is None else list(out) if isinstance(out, Iterable) else [out]
        if len(given) != len(outputs):
            raise InvalidArgument(f"out has {len(given)} arrays for {len(outputs)} tensors")
        arrays = [destination(array, output.info) for array, output in zip(given, outputs, strict=True)]
        if outputs:
            dispatcher = self._ready()
            await (self._groups.read if keyed else dispatcher.run)(outputs, arrays, options_of(options))
        results = list(map(_result, given, arrays))
        return dict(zip(tensors, results, strict=True)) if keyed else results

    @overload
    async def keep(
        self, tensors: Sequence[Lazy], name: Names = None, *, lazy: bool = False, **options: Unpack[KeepOptions]
    ) -> list[L]: ...
    @overload
    async def keep(
        self,
        tensors: Mapping[K, Lazy],
        *,
        prefix: str | None = None,
        lazy: bool = False,
        **options: Unpack[KeepOptions],
    ) -> dict[K, L]: ...
    async def keep(
        self,
        tensors: Any,
        name: Names = None,
        *,
        prefix: _Text = None,
        lazy: bool = False,
        **options: Unpack[KeepOptions],
    ) -> Any:
        """Computes several tensors in one job, and leaves them resident.

        For a list, `name` has a name, or None, for each. With a prefix, a dict's tensors are named `prefix + key`.
        With `lazy`, nothing is computed, and they are derived tensors.
        """
        outputs = list(map(self._own, members(tensors)))
        if isinstance(tensors, Mapping):
            if name is not None and (prefix is not None or not isinstance(name, str)):
                raise InvalidArgument("a dict's tensors are named by a prefix and their keys, and take no names")
            prefix = prefix if name is None else name
            self._ready()
            sinks, checked = keep_sinks(outputs, prefixed(prefix, tensors), options)
            if lazy and outputs:
                return self._by_key(tensors, await derive(self._dispatcher, outputs, sinks, checked))
            return self._by_key(
                tensors, await self._groups.keep(outputs, sinks, prefix or "", checked) if outputs else []
            )
        if prefix is not None:
            raise InvalidArgument("a prefix goes with a dict of tensors; for a list, give a list of names")
        names = [None] * len(outputs) if name is None else list(name) if isinstance(name, list | tuple) else [name]
        if len(names) != len(outputs):
            raise InvalidArgument(f"{len(names)} names do not go with {len(outputs)} tensors")
        return await self._keep(outputs, names, options, lazy=lazy) if outputs else []

    async def save(self, tensors: Mapping[str, Lazy], path: Path, **options: Unpack[SaveOptions]) -> None:
        """Has the server write a .safetensors or .npz file under its data root, whole or not at all."""
        if not isinstance(tensors, Mapping):
            raise InvalidArgument(f"save takes a dict of tensors, not {brief(tensors)}; a tensor has its own save")
        await self._save(tensors, path, None, None, None, options)

    async def put(
        self,
        array: Any,
        *,
        quantization: Quantization | None = None,
        name: _Text = None,
        **options: Unpack[KeepOptions],
    ) -> L:
        """Uploads a snapshot of anything with `__array__` or DLPack, in any layout or byte order."""
        source = borrowed(as_array(array), quantization)
        return (await self._keep([source], [name], with_labels_of(array, options)))[0]

    async def zeros(self, shape: Sizes, dtype: DTypeLike, *, name: _Text = None, **options: Unpack[KeepOptions]) -> L:
        """A resident tensor, with no upload. With a state directory it may be larger than the device."""
        info = TensorInfo(integers("a shape's sizes", shape), dtype)
        return (await self._keep([Expression(info, source=Zeros())], [name], options))[0]

    async def open(
        self, path: Path, key: _Text = None, *, raw: bool = False, name: _Text = None, **options: Unpack[KeepOptions]
    ) -> L:
        """A read-only tensor of any size that stays in a file under the server's data root. No data is read yet."""
        return await self._keep_file(file_of(path, key, raw=raw, opened=True), name, options)

    async def load(
        self, path: Path, key: _Text = None, *, raw: bool = False, name: _Text = None, **options: Unpack[KeepOptions]
    ) -> L:
        """Has the server read a file under its data root, with its labels. `key` picks one of several tensors."""
        return await self._keep_file(file_of(path, key, raw=raw), name, options)

    async def load_all(
        self, path: Path, prefix: _Text = "", *, raw: bool = False, **options: Unpack[KeepOptions]
    ) -> dict[str, L]:
        """Loads every tensor of a file, a sharded checkpoint or a group, or none. Each is named `prefix + key`."""
        file, start = file_of(path, None, raw=raw), "" if prefix is None else checked_prefix(prefix)
        server = self._ready().servers.home(start)
        found = await retry(lambda: inspect_file(server, file))
        keys = [tensor.key for tensor in found.tensors]
        outputs = file_leaves(server, file, found)
        sinks, checked = keep_sinks(outputs, prefixed(prefix, keys), options)
        return self._by_key(keys, await self._groups.keep(outputs, sinks, start, checked) if outputs else [])

    async def inspect(self, path: Path, *, raw: bool = False) -> dict[str, LabelledInfo]:
        """The tensors of a file under the server's data root, with their labels, by key. A .npy file's key is empty."""
        servers, file = self._ready().servers, file_of(path, None, raw=raw)
        found = await retry(lambda: inspect_file(servers.next(), file))
        return {tensor.key: LabelledInfo(tensor) for tensor in found.tensors}

    async def get(self, name: str) -> L:
        """The resident tensor that has this name now."""
        return await self._locate(pb.TensorRef(name=text("a name", name)))

    async def attach(self, tensor: Lazy) -> L:
        """Binds a named tensor that was pickled, perhaps by another process, to this client."""
        if not isinstance(tensor, Lazy) or not tensor._handle or not tensor.name:
            raise InvalidArgument(f"attach takes a named, resident tensor, not {brief(tensor)}")
        return await self._locate(tensor._handle.ref)

    async def tensors(self, prefix: str = "") -> list[L]:
        """The named tensors that this tenant may see, and this client's unnamed ones; or those whose names begin so."""
        self._ready()
        return [self._tensor_type(self, leaf) for leaf in await self._groups.listed(checked_prefix(prefix))]

    async def snapshot(self, prefix: str) -> dict[str, L]:
        """Unnamed tensors that stay as those under the prefix are now, by the rest of each name. Nothing is copied."""
        self._ready()
        leaves = await self._groups.snapshot(checked_prefix(prefix))
        return self._by_key(leaves, leaves.values())

    async def delete(self, tensors: Lazy | Sequence[Lazy] | Mapping[Any, Lazy]) -> None:
        """Frees resident tensors together, once the jobs that were started on them are done."""
        dispatcher, sources = self._ready(), [self._own(tensor).source for tensor in members(tensors)]
        if not all(isinstance(source, Handle) for source in sources):
            raise InvalidArgument("only a resident tensor can be deleted, and this is an expression")
        await dispatcher.delete(sources)

    async def devices(self) -> list[DeviceStatus]:
        """The devices of every server that answers."""
        return await status.of_all(self._ready().servers, status.devices_of)

    async def jobs(self) -> list[JobStatus]:
        """The tenant's unfinished jobs on every server that answers, oldest first. An admin gets every tenant's."""
        return await status.of_all(self._ready().servers, status.jobs_of)

    async def cancel(self, id: str) -> None:
        """Stops one of `jobs`, whose caller gets Cancelled. One that has ended, or is about to, gives NotFound."""
        await status.cancel(self._ready().servers, text("a job's id", id))

    async def tenants(self) -> list[TenantStatus]:
        """What the tenant uses of every server that answers. An admin gets that of every tenant."""
        return await status.of_all(self._ready().servers, status.tenants_of)

    async def shared_array(self, shape: Sizes, dtype: DTypeLike) -> Array:
        """An array of zeros in memory shared with a server on this host. It is freed with its last view."""
        info, servers = TensorInfo(integers("a shape's sizes", shape), dtype), self._ready().servers
        return await _first_to_share([partial(server.regions.allocate, info) for server in servers.all])

    async def cuda_array(self, shape: Sizes, dtype: DTypeLike, *, device: int | None = None) -> CudaArray:
        """An array of zeros in GPU memory shared with a server on the same card. It is freed with its last view.

        `device` is CUDA's number for the card. By default it is the current one, or else any that a server has.
        """
        return await self._cuda_array(shape, dtype, cards_for(device))

    async def _cuda_array(self, shape: Sizes, dtype: DTypeLike, cards: list[Card]) -> CudaArray:
        info, servers = TensorInfo(integers("a shape's sizes", shape), dtype), self._ready().servers
        offers = [partial(server.regions.allocate_on, card, info) for card in cards for server in servers.all]
        return await _first_to_share(offers)

    async def _read_one(self, tensor: Lazy, out: Any, options: Options) -> Any:
        output, dispatcher = self._own(tensor), self._ready()
        await dispatcher.run([output], [array := destination(out, output.info)], options)
        return _result(out, array)

    async def _change(self, kind: Editing, target: Lazy, data: Any, options: Options) -> L:
        expression, dispatcher = self._own(target), self._ready()
        data = self._own(data) if isinstance(data, Lazy) else checked_data(data, expression, kind)
        value, sink = kind(expression, data)
        sink.tensor.count(jobs=1)
        try:
            return self._tensor_type(self, (await dispatcher.run([value], [sink], options))[0])
        finally:
            sink.tensor.count(jobs=-1)

    async def _save(self, tensors: Mapping[str, Lazy], *arguments: Any) -> None:
        for tensor in tensors.values():
            self._own(tensor)
        await self._ready().run(*saving(tensors, *arguments))

    async def _keep(
        self, outputs: list[Expression], names: Sequence[Any], options: Mapping[str, Any], *, lazy: bool = False
    ) -> list[L]:
        run = partial(derive, self._ready()) if lazy else self._ready().run
        leaves = await run(outputs, *keep_sinks(outputs, names, options))
        return [self._tensor_type(self, leaf) for leaf in leaves]

    async def _keep_file(self, file: File, name: str | None, options: Mapping[str, Any]) -> L:
        (tensor,) = await self._keep([Expression(_UNKNOWN, source=file)], [name], options)
        warn_of(brief(file.path), tensor.attrs)
        return tensor

    def _by_key(self, keys: Iterable[K], leaves: Iterable[Expression]) -> dict[K, L]:
        return {key: self._tensor_type(self, leaf) for key, leaf in zip(keys, leaves, strict=True)}

    async def _locate(self, ref: pb.TensorRef) -> L:
        dispatcher = self._ready()
        return self._tensor_type(self, dispatcher.handles.leaf(*await retry(lambda: dispatcher.locate(ref))))

    def _own(self, tensor: Lazy) -> Expression:
        if not isinstance(tensor, Lazy) or tensor._attached is not self:
            raise InvalidArgument(f"{brief(tensor)} is not a tensor of this client; use client.tensor or client.attach")
        return tensor._expression

    def _check_process(self) -> None:
        if self._first_pid != os.getpid():
            cause = "this process was forked from one that had connected, and gRPC's threads do not survive a fork"
            cure = "Start workers with spawn, as in DataLoader(..., multiprocessing_context='spawn')"
            raise InvalidArgument(f"{cause}. {cure}, and connect in each", "FORKED")

    def _ready(self) -> Dispatcher:
        self._check_process()
        if self._loop is not asyncio.get_running_loop():
            raise InvalidArgument("a client belongs to the event loop that connected it") if self._loop else closed()
        return self._dispatcher


async def _first_to_share(offers: Sequence[Callable[[], Awaitable[T]]]) -> T:
    """If none will, the error is that of the first, which is the preferred one."""

    async def attempt() -> T:
        errors = []
        for offer in offers:
            try:
                return await offer()
            except (NotFound, PermissionDenied, Unavailable) as error:
                errors.append(error)
        raise errors[0]

    return await retry(attempt)


def _result(out: Any, array: AnyArray) -> Any:
    """A read gives the caller's own NumPy or CUDA array back. For any other, it gives the NumPy view that it filled."""
    return out if isinstance(out, np.ndarray) or isinstance(array, CudaArray) else array
