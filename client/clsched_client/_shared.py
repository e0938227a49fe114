"""Arrays in memory that is shared with a server on this host."""

import asyncio
import contextlib
import fcntl
import mmap
import os
import socket
import weakref

import numpy as np

from clsched.errors import Error, PermissionDenied, ResourceExhausted, Unavailable, exhaustion
from clsched.tasks import wait_out
from clsched.tensor import Array, TensorInfo
from clsched.wire import clsched_pb2 as pb
from clsched.wire.status import from_failure
from clsched_client._connection import Connection
from clsched_client._retry import retry

_PIN_SECONDS_PER_BYTE = 1e-8  # twenty times what pinning takes


class Regions:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._spans: dict[str, range] = {}  # region -> its addresses in this process

    async def allocate(self, info: TensorInfo) -> Array:
        if not hasattr(os, "memfd_create"):
            raise PermissionDenied("shared arrays need Linux", "NO_SHARED_MEMORY")
        size = max(info.nbytes, 1)
        request = pb.ShareMemoryRequest(size=size)
        offer = await retry(lambda: self._connection.call("ShareMemory", request), _quota_patience)
        try:
            with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
                descriptor = os.memfd_create("clsched", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
                always.callback(os.close, descriptor)
                side = on_failure.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                mapping = asyncio.ensure_future(asyncio.to_thread(_map, descriptor, size))
                await wait_out(mapping)  # The thread must not outlive the descriptor, whose number would be reused.
                memory = mapping.result()
                await self._register(side, offer, descriptor, size)
                on_failure.pop_all()
        except OSError as error:
            raise exhaustion(error, "this process") or error from None
        array = np.frombuffer(memory, np.uint8)
        self._spans[offer.region] = range(array.ctypes.data, array.ctypes.data + size)
        weakref.finalize(memory, self._release, offer.region, side)
        return array[: info.nbytes].view(info.dtype).reshape(info.shape)

    def find(self, array: Array) -> pb.SharedPlace | None:
        if self._spans and array.size and array.flags.c_contiguous and array.dtype.isnative:
            address = array.ctypes.data
            for region, span in self._spans.copy().items():
                if address in span:
                    return pb.SharedPlace(region=region, offset=address - span.start)
        return None

    def forget(self, regions: list[str]) -> None:
        """The server no longer has these, so their arrays travel over the wire like any other."""
        for region in regions:
            self._spans.pop(region, None)

    def _release(self, region: str, side: socket.socket) -> None:
        self.forget([region])
        side.close()

    async def _register(self, side: socket.socket, offer: pb.ShareMemoryResponse, descriptor: int, size: int) -> None:
        side.setblocking(False)
        address = self._connection.address
        if all(side.connect_ex("\0" + path[1:] if path.startswith("@") else path) for path in offer.sockets):
            raise PermissionDenied(f"the server at {address} is not on this host", "NO_SHARED_MEMORY")
        try:
            socket.send_fds(side, [offer.ticket], [descriptor])
            async with asyncio.timeout(10 + size * _PIN_SECONDS_PER_BYTE):
                answer = pb.Failure.FromString(await asyncio.get_running_loop().sock_recv(side, 4096))
        except OSError:
            answer = pb.Failure()
        if answer.code != "OK":
            raise (
                from_failure(answer) if answer.code else Unavailable(f"the server at {address} did not take the memory")
            )


def _quota_patience(error: Error) -> float:
    """An array that was just dropped leaves the quota only when the server sees its socket close."""
    return 0.2 if isinstance(error, ResourceExhausted) else 0.0


def _map(descriptor: int, size: int) -> mmap.mmap:
    try:
        os.posix_fallocate(descriptor, 0, size)  # running out later would be a SIGBUS
    except OSError as error:
        raise ResourceExhausted(
            f"cannot make {size} bytes of shared memory: {error.strerror}", "OUT_OF_MEMORY"
        ) from None
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    return mmap.mmap(descriptor, size)
