"""Servers that only carry bytes: `python -m benchmarks.data_plane.baselines grpc|sockets|flight`, and their clients."""

import asyncio
import socket
import struct
import sys
import threading
from functools import partial
from typing import Any

import grpc
import numpy as np

from clsched.cli.process import tune_process
from clsched.limits import MIB

CONNECTIONS = 4

_PIECE_BYTES = 4 * MIB
_REQUEST = struct.Struct("<?I")


async def serve_grpc() -> None:
    """Echoes bare bytes on grpc.aio."""

    async def echo(request: bytes, context: Any) -> bytes:
        return request

    async def echo_stream(requests: Any, context: Any) -> None:
        while (request := await context.read()) is not grpc.aio.EOF:
            await context.write(request)

    handlers = {
        "Echo": grpc.unary_unary_rpc_method_handler(echo),
        "EchoStream": grpc.stream_stream_rpc_method_handler(echo_stream),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Bare", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    tune_process()
    print(f"listening on 127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


class Bare:
    def __init__(self, address: str) -> None:
        channel = grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self.echo = channel.unary_unary("/Bare/Echo")
        self.echo_stream = channel.stream_stream("/Bare/EchoStream")


def serve_sockets() -> None:
    """A thread for each connection. It drops what it is sent, and sends one piece over and over."""

    def serve(connection: socket.socket) -> None:
        piece = bytearray(np.random.default_rng().bytes(_PIECE_BYTES))
        while request := connection.recv(_REQUEST.size, socket.MSG_WAITALL):
            uploads, count = _REQUEST.unpack(request)
            for _ in range(count):
                connection.recv_into(piece, 0, socket.MSG_WAITALL) if uploads else connection.sendall(piece)
            connection.sendall(b".")

    listener = socket.create_server(("127.0.0.1", 0))
    print(f"listening on 127.0.0.1:{listener.getsockname()[1]}", flush=True)
    while True:
        connection = listener.accept()[0]
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=serve, args=[connection], daemon=True).start()


class Sockets:
    def __init__(self, address: str) -> None:
        self.connections = [socket.create_connection(address.split(":")) for _ in range(CONNECTIONS)]

    async def upload(self, array: np.ndarray) -> None:
        await _on_threads(partial(self._move, True), self.connections, array)

    async def download(self, out: np.ndarray) -> None:
        await _on_threads(partial(self._move, False), self.connections, out)

    def _move(self, uploads: bool, connection: socket.socket, part: np.ndarray) -> None:
        connection.sendall(_REQUEST.pack(uploads, part.nbytes // _PIECE_BYTES))
        for piece in part.reshape(-1, _PIECE_BYTES):
            connection.sendall(piece) if uploads else connection.recv_into(piece, 0, socket.MSG_WAITALL)
        assert connection.recv(1) == b"."


def serve_flight() -> None:
    import pyarrow as pa
    from pyarrow import flight

    batch = pa.record_batch([np.frombuffer(np.random.default_rng().bytes(MIB), np.uint8)], ["data"])

    class Server(flight.FlightServerBase):
        def do_put(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
            for _ in reader:
                pass

        def do_get(self, context: Any, ticket: Any) -> Any:
            return flight.RecordBatchStream(pa.Table.from_batches([batch] * int(ticket.ticket)))

    server = Server("grpc://127.0.0.1:0")
    print(f"listening on 127.0.0.1:{server.port}", flush=True)
    server.serve()


class Flight:
    """Arrow Flight, with a thread for each connection."""

    def __init__(self, address: str) -> None:
        from pyarrow import flight

        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self.clients = [flight.connect(f"grpc://{address}", generic_options=options) for _ in range(CONNECTIONS)]

    async def upload(self, array: np.ndarray) -> None:
        import pyarrow as pa
        from pyarrow import flight

        def send(client: Any, part: np.ndarray) -> None:
            with client.do_put(flight.FlightDescriptor.for_path("data"), pa.schema([("data", pa.uint8())]))[
                0
            ] as writer:
                for row in part.reshape(-1, MIB):
                    writer.write_batch(pa.record_batch([row], ["data"]))

        await _on_threads(send, self.clients, array)

    async def download(self, out: np.ndarray) -> None:
        from pyarrow import flight

        def receive(client: Any, part: np.ndarray) -> None:
            reader = client.do_get(flight.Ticket(str(part.nbytes // MIB)))
            for row, chunk in zip(part.reshape(-1, MIB), reader, strict=True):
                row[:] = chunk.data[0].to_numpy()

        await _on_threads(receive, self.clients, out)


async def _on_threads(move: Any, connections: list[Any], array: np.ndarray) -> None:
    parts = zip(connections, np.split(array, CONNECTIONS), strict=True)
    await asyncio.gather(*(asyncio.to_thread(move, connection, part) for connection, part in parts))


if __name__ == "__main__":
    {"flight": serve_flight, "sockets": serve_sockets, "grpc": lambda: asyncio.run(serve_grpc())}[sys.argv[1]]()
