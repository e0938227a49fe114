"""Arrays in memory that is shared with a server on this host: the host's own, or a card's."""

import asyncio
import contextlib
import mmap
import os
import socket
import weakref
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from clsched import memfd
from clsched.errors import Error, PermissionDenied, ResourceExhausted, Unavailable, exhaustion
from clsched.tasks import in_thread, peer_timeout
from clsched.tensor import Array, TensorInfo
from clsched.view import View
from clsched.wire import clsched_pb2 as pb
from clsched.wire.status import from_failure
from clsched_client._interop.arrays import AnyArray, is_wire_ready
from clsched_client._interop.cuda import Card
from clsched_client._interop.cuda_array import CudaArray
from clsched_client._interop.dlpack import Described
from clsched_client._transport.connection import Connection
from clsched_client._transport.retry import retry

M = TypeVar("M")

_PIN_SECONDS_PER_BYTE = 1e-8  # twenty times what pinning takes


class Regions:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._spans: dict[str, range] = {}  # region -> its addresses in this process

    async def allocate(self, info: TensorInfo) -> Array:
        if not memfd.AVAILABLE:
            raise PermissionDenied("shared arrays need Linux", "NO_SHARED_MEMORY")
        memory, _ = await self._share(pb.ShareMemoryRequest(size=max(info.nbytes, 1)), _host_memory)
        return np.frombuffer(memory, np.uint8)[: info.nbytes].view(info.dtype).reshape(info.shape)

    async def allocate_on(self, card: Card, info: TensorInfo) -> CudaArray:
        def card_memory(size: int) -> tuple[object, int, int]:
            memory, descriptor = card.allocate(size)
            return memory, memory.address, descriptor

        request = pb.ShareMemoryRequest(size=card.rounded(max(info.nbytes, 1)), card_uuid=card.uuid)
        memory, address = await self._share(request, card_memory)
        return CudaArray(Described(card.number, address, View.contiguous(info.shape), info.dtype), memory)

    def find(self, array: AnyArray) -> pb.SharedPlace | None:
        """The host's addresses and the cards' are one space, so an address tells its region."""
        if not self._spans or not array.size:
            return None
        if isinstance(array, CudaArray):
            address = array._address
        elif is_wire_ready(array):
            address = array.ctypes.data
        else:
            return None
        for region, span in self._spans.copy().items():
            if address in span:
                return pb.SharedPlace(region=region, offset=address - span.start)
        return None

    def forget(self, regions: list[str]) -> None:
        """The server no longer has these, so their arrays travel over the wire like any other."""
        for region in regions:
            self._spans.pop(region, None)

    async def _share(self, request: pb.ShareMemoryRequest, make: Callable[[int], tuple[M, int, int]]) -> tuple[M, int]:
        """`make` blocks, and gives the memory, its address and a descriptor. The region lasts as long as the memory."""
        offer = await retry(lambda: self._connection.call("ShareMemory", request), _quota_patience)
        try:
            with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
                side = on_failure.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))

                def made() -> tuple[M, int, int]:
                    memory, address, descriptor = make(request.size)
                    always.callback(os.close, descriptor)
                    return memory, address, descriptor

                memory, address, descriptor = await in_thread(made)
                await self._register(side, offer, descriptor, request.size)
                on_failure.pop_all()
        except OSError as error:
            raise exhaustion(error, "this process") or error from None
        self._spans[offer.region] = range(address, address + request.size)
        weakref.finalize(memory, self._release, offer.region, side)
        return memory, address

    def _release(self, region: str, side: socket.socket) -> None:
        self.forget([region])
        side.close()

    async def _register(self, side: socket.socket, offer: pb.ShareMemoryResponse, descriptor: int, size: int) -> None:
        side.setblocking(False)
        address = self._connection.address
        if all(side.connect_ex("\0" + path[1:] if path.startswith("@") else path) for path in offer.sockets):
            await self._connection.call("GetServerInfo")  # It fails if the cause is that the server has just gone.
            raise PermissionDenied(f"the server at {address} is not on this host", "NO_SHARED_MEMORY")
        try:
            socket.send_fds(side, [offer.ticket], [descriptor])
            async with peer_timeout(10 + size * _PIN_SECONDS_PER_BYTE):
                answer = pb.Failure.FromString(await asyncio.get_running_loop().sock_recv(side, 4096))
        except OSError:
            answer = pb.Failure()
        if answer.code in ("", "UNAUTHENTICATED"):  # A ticket is good only while its server and its lease last.
            raise Unavailable(f"the server at {address} did not take the memory", "UNREACHABLE")
        if answer.code != "OK":
            raise from_failure(answer)


def _quota_patience(error: Error) -> float:
    """An array that was just dropped leaves the quota only when the server sees its socket close."""
    return 0.2 if isinstance(error, ResourceExhausted) else 0.0


def _host_memory(size: int) -> tuple[mmap.mmap, int, int]:
    with contextlib.ExitStack() as on_failure:
        descriptor = memfd.create()
        on_failure.callback(os.close, descriptor)
        try:
            os.posix_fallocate(descriptor, 0, size)  # Running out later would be a SIGBUS.
        except OSError as error:
            message = f"cannot make {size} bytes of shared memory: {error.strerror}"
            raise ResourceExhausted(message, "OUT_OF_MEMORY") from None
        memfd.seal_size(descriptor)
        memory = mmap.mmap(descriptor, size)
        on_failure.pop_all()
    return memory, np.frombuffer(memory, np.uint8).ctypes.data, descriptor
