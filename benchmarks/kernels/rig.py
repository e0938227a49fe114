"""Timing and checking one case on one device."""

import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyopencl as cl

from benchmarks.kernels.cases import Case
from benchmarks.kernels.peers import Peer
from clsched import TensorPack
from clsched.device import Device

_PLAIN_COPY = "kernel void copy(global const T *src, global T *dst) { dst[get_global_id(0)] = src[get_global_id(0)]; }"


class Rig:
    """Random source bytes on the host and on the device, shared by all cases."""

    def __init__(self, device: Device, cases: list[Case]) -> None:
        self.device, self.gpu, self.queue = device, device.kind != "cpu", device.compute.raw
        result_bytes = max(case.graph.results[0].nbytes for case in cases)
        source_bytes = max(result_bytes, *(case.graph.inputs[0].nbytes for case in cases))
        self.noise = np.random.default_rng().bit_generator.random_raw(source_bytes // 8 + 1).view(np.uint8)
        self.src, self.dst = device.allocate(self.noise.nbytes), device.allocate(result_bytes)
        cl.enqueue_copy(self.queue, self.src.raw, self.noise)
        self._word, word_type = (16, "uint4") if self.gpu else (64, "uint16")
        self._copy = cl.Program(device.context, _PLAIN_COPY).build([f"-DT={word_type}"]).copy
        self._fetched = np.empty(result_bytes, np.uint8)
        self._threads = ThreadPoolExecutor(os.cpu_count())

    def seconds(self, start: Callable[[], Any], wait: Callable[[], Any]) -> float:
        """The time of one run among several started back to back: the median of three rounds, after one to warm up."""
        rounds, runs = [], 40 if self.gpu else 2
        for _ in range(4):
            began = time.perf_counter()
            for _ in range(runs):
                start()
            wait()
            rounds.append((time.perf_counter() - began) / runs)
        return statistics.median(rounds[1:])

    def copy_seconds(self, nbytes: int) -> float:
        """The faster of the driver's copy, which PoCL runs on one core, and a one-line kernel."""
        queue, src, dst, items = self.queue, self.src.raw, self.dst.raw, nbytes // self._word // 256 * 256
        return min(
            self.seconds(lambda: cl.enqueue_copy(queue, dst, src, byte_count=nbytes), queue.finish),
            self.seconds(lambda: self._copy(queue, (items,), (256,), src, dst), queue.finish),
        )

    def own_seconds(self, case: Case, *, check: bool = True) -> float:
        """Enqueues the same windows as a server does. The result goes to a poisoned buffer, and is checked."""
        configured, pack = self.device.configure(case.graph), TensorPack(self.src, self.dst)
        result = self._fetched[: case.graph.results[0].nbytes]
        cl.enqueue_fill_buffer(self.queue, self.dst.raw, np.uint8(0xA5), 0, result.nbytes)

        def start() -> None:
            for window in configured.windows:
                configured.enqueue(window, pack, self.device.compute, [])

        seconds = self.seconds(start, self.queue.finish)
        if check:
            cl.enqueue_copy(self.queue, result, self.dst.raw)
            self._check(case, result, "clsched")
        return seconds

    def peer_seconds(self, case: Case, name: str, peer: Peer) -> float:
        start, wait, fetch = peer(self._source(case), *case.layout, self.gpu)
        seconds = self.seconds(start, wait)
        self._check(case, fetch(), name)
        return seconds

    def _source(self, case: Case) -> np.ndarray:
        info = case.graph.inputs[0]
        return self.noise[: info.nbytes].view(f"u{info.dtype.itemsize}").reshape(info.shape)  # NaNs would not compare

    def _check(self, case: Case, result: np.ndarray, who: str) -> None:
        expected = case.expected(self._source(case))
        result = result.reshape(-1).view(expected.dtype).reshape(expected.shape)
        axis = next((a for a, size in enumerate(expected.shape) if size >= 16), 0)
        if not all(self._threads.map(np.array_equal, *(np.array_split(x, 16, axis) for x in (result, expected)))):
            raise SystemExit(f"{who} gave a wrong result for {case.name}")
