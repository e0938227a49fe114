"""The client's logic, once, for both kinds of tensor. `Client` adds nothing to it, and `sync.Client` only blocks."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from types import EllipsisType
from typing import Any, Generic, Self, TypeVar, Unpack, overload

import numpy as np
from numpy.typing import DTypeLike

from clsched.errors import InvalidArgument, NotFound, PermissionDenied, ResourceExhausted, Unavailable, brief
from clsched.graph.expression import Expression, substitute
from clsched.graph.graph import Graph
from clsched.tensor import Array, Quantization, TensorInfo, integers
from clsched.wire import clsched_pb2 as pb
from clsched.wire.tensors import decode_info
from clsched_client._arrays import AnyArray, as_array, destination
from clsched_client._connection import TLS, Dialer, closed
from clsched_client._cuda import Card, cards_for
from clsched_client._cuda_array import CudaArray
from clsched_client._dispatch import Dispatcher
from clsched_client._embedded import embedded_server
from clsched_client._encoding import Keep
from clsched_client._lazy import L, Lazy
from clsched_client._leaves import File, borrowed
from clsched_client._retry import retry
from clsched_client._servers import Server, Servers
from clsched_client._values import DeviceStatus, KeepOptions, Names, Options, RunOptions, text

T = TypeVar("T")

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
        return self

    async def close(self) -> None:
        """Cancels this client's jobs and frees its unnamed tensors. In a forked child it does nothing."""
        if self._first_pid == os.getpid():
            self._loop = None
            await self._cleanup.aclose()

    def tensor(self, array: Any, *, quantization: Quantization | None = None) -> L:
        """A tensor whose data travels with each job that uses it. The array is borrowed, not copied."""
        return self._tensor_type(self, borrowed(as_array(array), quantization))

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
    async def read(self, tensors: Lazy | Sequence[Lazy], *, out: Any = None, **options: Unpack[RunOptions]) -> Any:
        """Computes several tensors in one job, and fetches them. `out` is a list with an array, or None, for each."""
        if isinstance(tensors, Lazy):
            return await self._read_one(tensors, out, Options(**options))
        outputs = [self._own(tensor) for tensor in tensors]
        given = [None] * len(outputs) if out is None else list(out) if isinstance(out, Iterable) else [out]
        if len(given) != len(outputs):
            raise InvalidArgument(f"out has {len(given)} arrays for {len(outputs)} tensors")
        arrays = [destination(array, output.info) for array, output in zip(given, outputs, strict=True)]
        if outputs:
            await self._ready().run(outputs, arrays, Options(**options))
        return list(map(_result, given, arrays))

    async def keep(self, tensors: Sequence[Lazy], name: Names = None, **options: Unpack[KeepOptions]) -> list[L]:
        """Computes several tensors in one job, and leaves them resident. `name` has a name, or None, for each."""
        outputs = [self._own(tensor) for tensor in ([tensors] if isinstance(tensors, Lazy) else tensors)]
        names = [None] * len(outputs) if name is None else list(name) if isinstance(name, list | tuple) else [name]
        if len(names) != len(outputs):
            raise InvalidArgument(f"{len(names)} names do not go with {len(outputs)} tensors")
        return await self._keep(outputs, names, Options(**options)) if outputs else []

    async def put(
        self,
        array: Any,
        *,
        quantization: Quantization | None = None,
        name: str | None = None,
        **options: Unpack[KeepOptions],
    ) -> L:
        """Uploads a snapshot of anything with `__array__` or DLPack, in any layout or byte order."""
        array = as_array(array)
        source = borrowed(array, quantization)
        try:
            return (await self._keep([source], [name], Options(**options)))[0]
        except ResourceExhausted:
            if source.op is None or isinstance(array, CudaArray):
                raise
        # Permuting on the device takes the memory twice. On the host it takes only time.
        return (await self._keep([Expression(source.info, source=array)], [name], Options(**options)))[0]

    async def load(
        self,
        path: str | os.PathLike[str],
        *,
        key: str | None = None,
        name: str | None = None,
        **options: Unpack[KeepOptions],
    ) -> L:
        """Has the server read a .npy or .safetensors file under its data root. `key` picks one of several tensors."""
        file = File(text("a path", os.fspath(path)), text("a key", key) if key else key)
        return (await self._keep([Expression(_UNKNOWN, source=file)], [name], Options(**options)))[0]

    async def inspect(self, path: str | os.PathLike[str]) -> dict[str, TensorInfo]:
        """The tensors of a file under the server's data root, by key. A .npy file's key is empty."""
        servers, request = self._ready().servers, pb.InspectFileRequest(path=text("a path", os.fspath(path)))
        response = await retry(lambda: servers.next().call("InspectFile", request))
        return {tensor.key: decode_info(tensor.info) for tensor in response.tensors}

    async def get(self, name: str) -> L:
        """The resident tensor that has this name now."""
        return await self._locate(pb.TensorRef(name=text("a name", name)))

    async def attach(self, tensor: Lazy) -> L:
        """Binds a named tensor that was pickled, perhaps by another process, to this client."""
        if not isinstance(tensor, Lazy) or not tensor._handle or not tensor.name:
            raise InvalidArgument(f"attach takes a named, resident tensor, not {brief(tensor)}")
        return await self._locate(tensor._handle.ref)

    async def tensors(self) -> list[L]:
        """The named tensors that this tenant may see, and this client's unnamed ones."""
        dispatcher = self._ready()

        async def listed(server: Server) -> list[Expression]:
            leaves, request = [], pb.ListTensorsRequest()
            while True:
                page = await server.call("ListTensors", request)
                # A second handle for an unnamed tensor, whose first is still on its way, would free it when dropped.
                known = [t for t in page.tensors if t.ref.name or dispatcher.handles.holds(server, t.ref)]
                leaves += [dispatcher.handles.leaf(server, tensor) for tensor in known]
                if not page.next_page_token:
                    return leaves
                request.page_token = page.next_page_token

        answers = await retry(lambda: dispatcher.servers.ask_all(listed))
        return [self._tensor_type(self, leaf) for leaves in answers.values() for leaf in leaves]

    async def devices(self) -> list[DeviceStatus]:
        """The devices of every server that answers."""
        servers = self._ready().servers

        async def listed(server: Server) -> list[DeviceStatus]:
            await server.free_dropped()
            devices = (await server.call("ListDevices")).devices
            names = [field.name for field in pb.Device.DESCRIPTOR.fields]
            return [
                DeviceStatus(server=server.address, number=number, **{name: getattr(device, name) for name in names})
                for number, device in enumerate(devices)
            ]

        return [device for devices in (await retry(lambda: servers.ask_all(listed))).values() for device in devices]

    async def shared_array(self, shape: int | Sequence[int], dtype: DTypeLike) -> Array:
        """An array of zeros in memory shared with a server on this host. It is freed with its last view."""
        info, servers = TensorInfo(integers("a shape's sizes", shape), dtype), self._ready().servers
        return await _first_to_share([partial(server.regions.allocate, info) for server in servers.all])

    async def cuda_array(self, shape: int | Sequence[int], dtype: DTypeLike, *, device: int | None = None) -> CudaArray:
        """An array of zeros in GPU memory shared with a server on the same card. It is freed with its last view.

        `device` is CUDA's number for the card. By default it is the current one, or else any that a server has.
        """
        return await self._cuda_array(shape, dtype, cards_for(device))

    async def _cuda_array(self, shape: int | Sequence[int], dtype: DTypeLike, cards: list[Card]) -> CudaArray:
        info, servers = TensorInfo(integers("a shape's sizes", shape), dtype), self._ready().servers
        return await _first_to_share(
            [partial(each.regions.allocate_on, card, info) for card in cards for each in servers.all]
        )

    async def _read_one(self, tensor: Lazy, out: Any, options: Options) -> Any:
        output, dispatcher = self._own(tensor), self._ready()
        array = destination(out, output.info)
        await dispatcher.run([output], [array], options)
        return _result(out, array)

    async def _delete(self, tensor: Lazy) -> None:
        self._ready()
        if not (handle := tensor._handle) or not (server := handle.server):
            raise InvalidArgument("only a resident tensor can be deleted, and this is an expression")
        if handle.jobs:  # some may not have reached the server yet
            handle.unused = handle.unused if handle.unused and not handle.unused.is_set() else asyncio.Event()
            await handle.unused.wait()
        await retry(lambda: server.call("DeleteTensors", pb.DeleteTensorsRequest(refs=[handle.ref])))
        handle.deleted()

    async def _keep(self, outputs: list[Expression], names: Sequence[Any], options: Options) -> list[L]:
        sinks = [Keep.new("" if name is None else text("a name", name)) for name in names]
        return [self._tensor_type(self, leaf) for leaf in await self._ready().run(outputs, sinks, options)]

    async def _locate(self, ref: pb.TensorRef) -> L:
        dispatcher = self._ready()
        return self._tensor_type(self, dispatcher.handles.leaf(*await retry(lambda: dispatcher.locate(ref))))

    def _own(self, tensor: Lazy) -> Expression:
        if not isinstance(tensor, Lazy) or tensor._attached is not self:
            raise InvalidArgument(f"{brief(tensor)} is not a tensor of this client; use client.tensor or client.attach")
        return tensor._expression

    def _check_process(self) -> None:
        if self._first_pid != os.getpid():
            raise InvalidArgument(
                "a client cannot be used after a fork; start the process with spawn, and connect there", "FORKED"
            )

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
