"""Servers that only carry bytes: `python -m benchmarks.data_plane.baselines grpc|flight`, and their clients."""

import asyncio
import sys
from collections.abc import AsyncIterator
from typing import Any

import grpc
import numpy as np

from clsched.cli.serve import tune_process
from clsched.limits import MIB

CONNECTIONS = 4


async def serve_grpc() -> None:
    """Bare bytes on grpc.aio. It drops what it is sent, and sends one chunk over and over."""
    chunk = np.random.default_rng().bytes(MIB)

    async def echo(request: bytes, context: Any) -> bytes:
        return request

    async def echo_stream(requests: Any, context: Any) -> None:
        while (request := await context.read()) is not grpc.aio.EOF:
            await context.write(request)

    async def sink(requests: AsyncIterator[bytes], context: Any) -> bytes:
        return str(sum([len(request) async for request in requests])).encode()

    async def source(request: bytes, context: Any) -> None:
        for _ in range(int(request)):
            await context.write(chunk)

    handlers = {
        "Echo": grpc.unary_unary_rpc_method_handler(echo),
        "EchoStream": grpc.stream_stream_rpc_method_handler(echo_stream),
        "Sink": grpc.stream_unary_rpc_method_handler(sink),
        "Source": grpc.unary_stream_rpc_method_handler(source),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Bare", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    tune_process()
    print(f"listening on 127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


class Bare:
    def __init__(self, address: str) -> None:
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self.channels = [grpc.aio.insecure_channel(address, options) for _ in range(CONNECTIONS)]
        self.echo = self.channels[0].unary_unary("/Bare/Echo")
        self.echo_stream = self.channels[0].stream_stream("/Bare/EchoStream")

    async def upload(self, array: np.ndarray) -> None:
        async def send(channel: grpc.aio.Channel, part: np.ndarray) -> None:
            call = channel.stream_unary("/Bare/Sink")()
            for row in part.reshape(-1, MIB):
                await call.write(row.tobytes())
            await call.done_writing()
            assert int(await call) == part.nbytes

        await asyncio.gather(*map(send, self.channels, np.split(array, CONNECTIONS)))

    async def download(self, out: np.ndarray) -> None:
        async def receive(channel: grpc.aio.Channel, part: np.ndarray) -> None:
            call = channel.unary_stream("/Bare/Source")(str(part.nbytes // MIB).encode())
            for row in part.reshape(-1, MIB):
                row.data[:] = await call.read()

        await asyncio.gather(*map(receive, self.channels, np.split(out, CONNECTIONS)))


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

        await self._each(send, array)

    async def download(self, out: np.ndarray) -> None:
        from pyarrow import flight

        def receive(client: Any, part: np.ndarray) -> None:
            reader = client.do_get(flight.Ticket(str(part.nbytes // MIB)))
            for row, chunk in zip(part.reshape(-1, MIB), reader, strict=True):
                row[:] = chunk.data[0].to_numpy()

        await self._each(receive, out)

    async def _each(self, move: Any, array: np.ndarray) -> None:
        parts = zip(self.clients, np.split(array, CONNECTIONS), strict=True)
        await asyncio.gather(*(asyncio.to_thread(move, client, part) for client, part in parts))


if __name__ == "__main__":
    serve_flight() if sys.argv[1] == "flight" else asyncio.run(serve_grpc())
