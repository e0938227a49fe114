"""A link: one direct connection, on which frames of bulk data travel both ways. Both ends use this class.

The event loop waits until the socket is ready, so an idle link has no thread. A thread then moves the bytes straight
between the socket and the caller's memory, in one system call that holds no interpreter lock.

That call gives up after `_CALL_SECONDS`, so nobody's memory is held for longer, however slow the network. A receive
then gives what it has got, and a send copies what is left to a backlog. So any operation can be cancelled within that
time, and a frame that was begun always goes out whole.
"""

import asyncio
import contextlib
import socket
import struct
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, NoReturn, TypeVar

from clsched.errors import Unavailable
from clsched.limits import CHUNK_BYTES, PIECE_BYTES
from clsched.tasks import wait_out

T = TypeVar("T")

_HEADER = struct.Struct("<QIIQ")
_CALL_SECONDS = 0.02
_NOTHING = memoryview(b"")


class Frame(NamedTuple):
    """A header, which `size` bytes follow. One of all zeros is a heartbeat."""

    job_id: int
    number: int
    """Of the job's input or output."""
    size: int
    offset: int


HEARTBEAT = _HEADER.pack(0, 0, 0, 0)


class Threads(NamedTuple):
    """How a link submits its calls. A slow link's mostly wait, so they must not take the threads of fast ones."""

    fast: Callable[[Callable[[], Any]], Future[Any]]
    slow: Callable[[Callable[[], Any]], Future[Any]]


def piece_bytes(nbytes: int, links: int) -> int:
    """The size of a tensor's frames: large, since each costs a turn of the loop, but so that every link gets one."""
    return min(max(-(-nbytes // links), CHUNK_BYTES // 2), PIECE_BYTES)


def lost(cause: object) -> Unavailable:
    return Unavailable(f"a connection broke during the transfer: {cause}", "CONNECTION_LOST")


class Link:
    """Owned by the event loop's thread. One task receives, and any may send. A broken link raises CONNECTION_LOST."""

    def __init__(self, connection: socket.socket, threads: Threads, beat_seconds: float, patience: float) -> None:
        """It sends a heartbeat every `beat_seconds`, and breaks when the other end is silent for `patience` seconds."""
        limit = struct.pack("ll", 0, int(_CALL_SECONDS * 1e6))
        connection.setblocking(True)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.unread = 0
        """The bytes of the current frame that have not been received."""
        self._socket, self._threads, self._loop = connection, threads, asyncio.get_running_loop()
        self._fast = True
        self._cause: str | None = None  # Why it is closed.
        self._calls: set[asyncio.Future[Any]] = set()
        self._readable: asyncio.Future[None] | None = None
        self._turn, self._flushed = asyncio.Lock(), asyncio.Event()
        self._flushed.set()
        self._backlog = _NOTHING  # While `_sending`, only that call's thread touches it.
        self._sending = self._finished = False
        self._beat_seconds, self._patience, self._silent_seconds = beat_seconds, patience, 0.0
        self._beat()

    async def next_frame(self) -> Frame:
        """Skips whatever is unread of the last one."""
        while self.unread:
            await self.ready()
            await self.receive_into(memoryview(bytearray(min(self.unread, CHUNK_BYTES))))
        header = b""
        while True:
            with self._breaking(), contextlib.suppress(BlockingIOError):
                header += self._socket.recv(_HEADER.size - len(header), socket.MSG_DONTWAIT) or _closed()
            if len(header) == _HEADER.size:
                break
            await self._readable_now()
        frame = Frame(*_HEADER.unpack(header))
        if frame.size > PIECE_BYTES:
            self.close(f"a frame of {frame.size} bytes is over the limit of {PIECE_BYTES}")
            raise lost(self._cause)
        self.unread, self._silent_seconds = frame.size, 0
        return frame

    async def ready(self) -> None:
        """Returns when `receive_into` is likely to get bytes at once. A link that has kept up so far is not asked."""
        self._check_open()
        if not self._fast:
            await self._readable_now()

    async def _readable_now(self) -> None:
        self._check_open()
        self._readable = self._loop.create_future()
        self._watch(self._loop.add_reader, self._wake_reader)
        try:
            await self._readable
        finally:
            self._wake_reader()
            self._readable = None
        self._check_open()

    async def receive_into(self, memory: memoryview) -> int:
        """Receives some of the current frame, and gives how many bytes. Await `ready` first."""
        wanted = min(len(memory), self.unread)

        def receive() -> int:
            try:
                count = self._socket.recv_into(memory, wanted, socket.MSG_WAITALL) or _closed()
            except BlockingIOError:
                count = 0
            self.unread, self._fast = self.unread - count, count == wanted
            return count

        return await self._call(receive)

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """The right to `send` once. Senders take turns, and each waits here until the network has taken the backlog."""
        async with self._turn:
            await self._flushed.wait()
            self._check_open()
            yield

    async def send(self, job_id: int, number: int, offset: int, data: memoryview) -> None:
        """Sends a frame, even if it is cancelled. The data is not used after that."""
        self._check_open()
        parts = [self._backlog, memoryview(_HEADER.pack(job_id, number, len(data), offset)), data]

        def send() -> None:
            try:
                sent = self._socket.sendmsg(parts)
            except BlockingIOError:
                sent = 0
            for n, part in enumerate(parts):
                parts[n], sent = part[sent:], max(0, sent - len(part))
            self._backlog = memoryview(b"".join(parts))
            self._fast = not self._backlog

        self._loop.remove_writer(self._socket)  # A heartbeat may have been left over since the turn began.
        self._sending = True
        try:
            await self._call(send)
        finally:
            self._sending = False
            self._flush()

    async def beside(self, function: Callable[[], T]) -> T:
        """Calls it on one of the link's threads, where `idle` waits for it too."""
        submit = self._threads.fast if self._fast else self._threads.slow
        call: asyncio.Future[T] = asyncio.wrap_future(submit(function))
        self._calls.add(call)
        call.add_done_callback(self._call_ended)
        await wait_out(call)
        return call.result()

    async def idle(self) -> None:
        """Returns when the calls that are in threads now have ended, even if it is cancelled."""
        await wait_out(asyncio.gather(*self._calls, return_exceptions=True))

    async def flushed(self) -> None:
        """Returns when the network has taken every frame that was begun, or the link has broken."""
        with contextlib.suppress(Unavailable):
            async with self.turn():
                pass

    def finish(self) -> None:
        """Sends nothing more, which tells the other end to close the link. Until then it still receives."""
        self._finished = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self, cause: object = "it was closed") -> None:
        if self._cause is None:
            self._cause = str(cause)
            self._timer.cancel()
            self._wake_reader()
            self._loop.remove_writer(self._socket)
            self._flushed.set()
            with contextlib.suppress(OSError):  # It wakes the threads, and ends the copy that a forked child has.
                self._socket.shutdown(socket.SHUT_RDWR)
            self._call_ended(None)

    def _check_open(self) -> None:
        if self._cause is not None:
            raise lost(self._cause)

    @contextlib.contextmanager
    def _breaking(self) -> Iterator[None]:
        self._check_open()
        try:
            yield
        except (OSError, RuntimeError) as error:  # The second is for want of a thread.
            self.close(getattr(error, "strerror", None) or error)
            raise lost(self._cause) from None

    async def _call(self, function: Callable[[], T]) -> T:
        with self._breaking():
            return await self.beside(function)

    def _call_ended(self, call: "asyncio.Future[Any] | None") -> None:
        if call:
            call.exception()  # A caller that was cancelled does not look at it.
            self._calls.remove(call)
        if self._cause is not None and not self._calls:  # Any sooner, a thread could use a descriptor that is reused.
            self._socket.close()

    def _watch(self, add: Callable[[socket.socket, Callable[[], None]], None], callback: Callable[[], None]) -> None:
        add(self._socket, callback)
        self._socket.setblocking(True)  # uvloop turns that off, and the threads' calls would then move only a part.

    def _wake_reader(self) -> None:
        if self._readable and self._socket.fileno() >= 0:
            self._silent_seconds = 0
            self._loop.remove_reader(self._socket)
            if not self._readable.done():
                self._readable.set_result(None)

    def _flush(self) -> None:
        """Only a slow link has a backlog, so the loop can afford to send it."""
        with contextlib.suppress(Unavailable), self._breaking():
            if self._backlog:
                with contextlib.suppress(BlockingIOError):
                    sent = self._socket.send(self._backlog[:CHUNK_BYTES], socket.MSG_DONTWAIT)
                    self._backlog = self._backlog[sent:] or _NOTHING
            if self._backlog:
                self._flushed.clear()
                self._watch(self._loop.add_writer, self._flush)
            elif not self._flushed.is_set():
                self._loop.remove_writer(self._socket)
                self._flushed.set()

    def _beat(self) -> None:
        """Silence is counted in beats, so that a pause of this process is not held against the other."""
        self._timer = self._loop.call_later(self._beat_seconds, self._beat)
        if self._silent_seconds >= self._patience:
            self.close(f"the other end was silent for {self._patience:g} s")
        elif not (self._sending or self._finished or self._backlog):
            self._backlog = memoryview(HEARTBEAT)
            self._flush()
        if self._readable:
            self._silent_seconds += self._beat_seconds


def _closed() -> NoReturn:
    raise ConnectionError("the other end closed it")
