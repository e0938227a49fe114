"""python -m benchmarks.planning

What a new request costs: planning as a graph grows, a new shape against its repeat, and a server's start.
"""

import asyncio
import itertools
import random
import statistics
import time

import numpy as np
import psutil

from benchmarks.harness import check, noise, report, server, timed
from clsched import Concatenate, Flip, Graph, Permute, Slice, TensorInfo
from clsched.graph.graph import Node
from clsched.graph.planner import plan
from clsched.limits import MIB, format_size
from clsched_client import connect


def chain(nodes: int) -> list[Node]:
    return [Node(Flip((0,)) if n % 2 else Permute((1, 0)), (n,)) for n in range(nodes)]


def diamonds(nodes: int) -> list[Node]:
    """Each splits its input in two, transposes the halves' join, and hands that on."""
    graph = []
    for n in range(0, nodes, 4):
        graph += [Node(Slice((0,), (24,)), (n,)), Node(Slice((24,), (64,)), (n,))]
        graph += [Node(Concatenate(0), (n + 2, n + 1)), Node(Permute((1, 0)), (n + 3,))]
    return graph


def planning_seconds(nodes: list[Node]) -> float:
    start = time.perf_counter()
    plan(Graph((TensorInfo((64, 64), np.float32),), tuple(nodes), (len(nodes),)))
    return time.perf_counter() - start


async def new_shapes(address: str, process: psutil.Process) -> None:
    array = noise((2 * MIB,))
    async with connect(address) as client:
        flat, extra = await client.put(array), []
        for number, rows in enumerate(random.sample(range(16, 16_384), 10_000)):
            count = MIB // rows * rows
            expression = flat[:count].reshape(rows, -1).T
            if number < 300:
                (first, result), (repeat, _) = [await timed(expression.read()) for _ in range(2)]
                check(result, array[:count].reshape(rows, -1).T)
                extra.append(first - repeat)
            else:
                await expression.keep("shape", replace=True)
            if number == 299:
                report("a new 1 MiB shape, more than its repeat (median)", f"{statistics.median(extra) * 1e3:.2f} ms")
            if number in (299, 4999, 9999):
                report(f"the server's memory after {number + 1} shapes", format_size(process.memory_info().rss))


async def new_transpositions(address: str) -> None:
    """Whole reads, each of a shape that the server has not seen."""
    async with connect(address) as client:
        for dtype, mib in itertools.product((np.uint8, np.float32), (2, 4, 8, 16, 32)):
            array = noise((mib * MIB // np.dtype(dtype).itemsize,), f"u{np.dtype(dtype).itemsize}")
            flat, times = await client.put(array), []
            for rows in random.sample(range(300, 3000), 15):
                count = len(array) // rows * rows
                expression, out = flat[:count].reshape(rows, -1).T, np.ones((count // rows, rows), array.dtype)
                times.append([(await timed(expression.read(out=out)))[0] for _ in range(2)])
            check(out, array[:count].reshape(rows, -1).T)
            first, repeat = np.median(times, axis=0) * 1e3
            measure = f"a new transposition of {mib} MiB of {np.dtype(dtype)}"
            report(measure, f"{first:.2f} ms", f"its repeat {repeat:.2f} ms", first / repeat)


def main() -> None:
    for shape in (chain, diamonds):
        few, many = (min(planning_seconds(shape(nodes)) for _ in range(3)) for nodes in (400, 4000))
        report(
            f"validating and planning 4,000 nodes: {shape.__name__}",
            f"{many * 1e3:.0f} ms",
            f"400 nodes {few * 1e3:.1f} ms",
            many / few,
        )
    with server():
        pass
    start = time.perf_counter()
    with server() as served:
        report("from starting a server to `listening`, with a warm cache", f"{time.perf_counter() - start:.2f} s")
        asyncio.run(new_transpositions(served.address))
        asyncio.run(new_shapes(*served))


if __name__ == "__main__":
    main()
