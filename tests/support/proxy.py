"""A network between a client and a server on loopback, which can be slow, far, or broken. It runs on threads."""

import contextlib
import queue
import socket
import struct
import threading
import time
from collections.abc import Iterable

HOST = "127.0.0.2"
"""It listens here on the server's own ports, so that clients take it for the server's host."""

_WINDOW_BYTES = 4 << 20  # The most that Linux lets a TCP connection have in flight, by default.


class Proxy:
    def __init__(self, ports: Iterable[int], *, round_trip: float = 0, bytes_per_second: float | None = None) -> None:
        """All connections share the rate, in each direction."""
        self.connections: list[_Connection] = []
        self.round_trip, self.bytes_per_second = round_trip, bytes_per_second
        self.resets_after: list[int] = []
        """Each resets the connection that next has carried that many bytes one way."""
        self.lock, self.busy_until = threading.Lock(), [0.0, 0.0]
        self._listeners = [socket.create_server((HOST, port)) for port in ports]
        for listener in self._listeners:
            _start(self._accept, listener)

    def carried(self, port: int) -> int:
        return sum(sum(each.carried) for each in self.connections if each.port == port)

    def go_silent(self) -> None:
        """The connections that are open now drop all that they get, and never close, as behind a NAT that forgot."""
        for connection in self.connections:
            connection.silent = True

    def reset(self, port: int) -> None:
        for connection in self.connections:
            if connection.port == port:
                connection.reset()

    def __enter__(self) -> "Proxy":
        return self

    def __exit__(self, *exception: object) -> None:
        for each in (*self._listeners, *(end for connection in self.connections for end in connection.ends)):
            with contextlib.suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener: socket.socket) -> None:
        port = listener.getsockname()[1]
        with contextlib.suppress(OSError):
            while True:
                near = listener.accept()[0]
                self.connections.append(_Connection(self, port, near, socket.create_connection(("127.0.0.1", port))))


class _Connection:
    def __init__(self, proxy: Proxy, port: int, near: socket.socket, far: socket.socket) -> None:
        self.port, self.ends, self.carried, self.silent = port, (near, far), [0, 0], False
        self._proxy = proxy
        for way, end in enumerate(self.ends):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            in_flight: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
            _start(self._read, way, in_flight)
            _start(self._write, way, in_flight)

    def _read(self, way: int, in_flight: "queue.SimpleQueue[tuple[float, bytes]]") -> None:
        proxy, unacknowledged = self._proxy, []
        with contextlib.suppress(OSError):
            while data := self.ends[way].recv(4096 if proxy.bytes_per_second else 1 << 18):
                if proxy.bytes_per_second:
                    with proxy.lock:
                        start = max(proxy.busy_until[way], time.monotonic())
                        proxy.busy_until[way] = done = start + len(data) / proxy.bytes_per_second
                    _sleep_until(done)
                now = time.monotonic()
                in_flight.put((now + proxy.round_trip / 2, data))
                unacknowledged = [each for each in unacknowledged if each[0] > now]
                unacknowledged.append((now + proxy.round_trip, len(data)))
                if sum(size for _, size in unacknowledged) >= _WINDOW_BYTES:
                    _sleep_until(unacknowledged[0][0])
        in_flight.put((0, b""))

    def _write(self, way: int, in_flight: "queue.SimpleQueue[tuple[float, bytes]]") -> None:
        with contextlib.suppress(OSError):
            while (arrival := in_flight.get())[1]:
                _sleep_until(arrival[0])
                self.carried[way] += len(arrival[1])
                if self._is_due_a_reset(way):
                    self.reset()
                    return
                if not self.silent:
                    self.ends[1 - way].sendall(arrival[1])
            if not self.silent:
                self.ends[1 - way].shutdown(socket.SHUT_WR)

    def _is_due_a_reset(self, way: int) -> bool:
        with self._proxy.lock:
            resets = self._proxy.resets_after
            return bool(resets and self.carried[way] >= resets[0] and resets.pop(0))

    def reset(self) -> None:
        self.silent = True
        for end in self.ends:
            with contextlib.suppress(OSError), end:
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.shutdown(socket.SHUT_RD)  # It wakes the reader, which would keep the socket from closing.


def _sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.monotonic()))


def _start(function: object, *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()
