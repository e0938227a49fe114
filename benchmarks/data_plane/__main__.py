"""python -m benchmarks.data_plane [PART...] [--scale N]

The parts are memory, small, bulk, urgent, far, shared, cuda and break-even. --scale divides the sizes, for a small
machine.
"""

import argparse
import asyncio

from benchmarks.data_plane import cuda, shared, wire
from benchmarks.harness import server
from clsched_client import connect


async def main(names: list[str], scale: int) -> None:
    with server("--shared-memory", "--memory", f"{24576 // scale}MiB") as served:
        async with connect(served.address) as client:
            print((await client.devices())[0].name)
            parts = {
                "memory": lambda: wire.memory(client, served, scale),
                "small": lambda: wire.small(client, scale),
                "bulk": lambda: wire.bulk(client, scale),
                "urgent": lambda: wire.urgent(served, scale),
                "far": lambda: wire.far(scale),
                "shared": lambda: shared.shared(client, scale),
                "cuda": lambda: cuda.cuda(client),
                "break-even": lambda: shared.break_even(client, scale),
            }
            for name in names or parts:
                await parts[name]()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--scale", type=int, default=1)
    args = parser.parse_args()
    asyncio.run(main(args.parts, args.scale))
