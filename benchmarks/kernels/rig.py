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
from benchmarks.kernels.peers import Peer, array_program
from clsched import TensorInfo, TensorPack
from clsched.device import ConfiguredOperator, Device
from clsched.tensor import DTYPES

_PLAIN_COPY = "kernel void copy(global const T *src, global T *dst) { dst[get_global_id(0)] = src[get_global_id(0)]; }"
# For each float, the bits of noise to keep and to set: magnitudes from 1/128 to 2, of both signs.
_FINITE = {"float16": (0x9FFF, 0x2000), "bfloat16": (0x83FF, 0x3C00), "float32": (0x83FFFFFF, 0x3C000000)}
_FINITE["float64"] = (0x807FFFFFFFFFFFFF, 0x3F80000000000000)
_SHARES = 16


class Rig:
    """Random source bytes on the host and on the device, shared by all cases."""

    def __init__(self, device: Device, largest: int) -> None:
        """No case's source or result has more than `largest` bytes."""
        self.device, self.gpu, self.queue = device, device.kind != "cpu", device.compute.raw
        self.noise = np.random.default_rng().bit_generator.random_raw(largest // 8 + 1).view(np.uint8)
        self.src, self.dst = device.allocate(self.noise.nbytes), device.allocate(largest)
        self._word, word_type = (16, "uint4") if self.gpu else (64, "uint16")
        self._copy = cl.Program(device.context, _PLAIN_COPY).build([f"-DT={word_type}"]).copy
        self._fetched = np.empty(largest, np.uint8)
        self._threads = ThreadPoolExecutor(os.cpu_count())
        self._filled: Any = None
        self._expected: dict[str, list[np.ndarray]] = {}
        self._values: dict[str, np.ndarray] = {}
        self.fill(None)

    def fill(self, kind: tuple[str, float] | None) -> None:
        """Puts noise in the source: any bits, or finite values of a dtype of which some share are constant."""
        if self._filled and self._filled[0] == kind:
            return
        data = self.noise
        if kind:
            words = np.empty_like(data).view(f"u{DTYPES[kind[0]].itemsize}")
            keep, put = map(words.dtype.type, _FINITE.get(kind[0], (np.iinfo(words.dtype).max, 0)))
            shares = (np.array_split(each, _SHARES) for each in (data.view(words.dtype), words))
            list(self._threads.map(lambda bits, out: np.bitwise_or(bits & keep, put, out=out), *shares))
            runs = words[: len(words) // 64 * 64].reshape(-1, 64)
            runs[np.random.default_rng().random(len(runs)) < kind[1]] = 100
            data = words.view(np.uint8)
        cl.enqueue_copy(self.queue, self.src.raw, data)
        self._filled = kind, data

    def seconds(self, start: Callable[[], Any], wait: Callable[[], Any]) -> float:
        """The time of one run among several started back to back: the median of three rounds, after one to warm up."""
        rounds, runs = [], 1
        for _ in range(4):
            began = time.perf_counter()
            for _ in range(runs):
                start()
            wait()
            rounds.append((time.perf_counter() - began) / runs)
            runs = max(1, min(40 if self.gpu else 2, int(0.1 / min(rounds))))
        return statistics.median(rounds[1:])

    def copy_seconds(self, nbytes: int) -> float:
        """The faster of the driver's copy, which PoCL runs on one core, and a one-line kernel."""
        queue, src, dst, items = self.queue, self.src.raw, self.dst.raw, nbytes // self._word // 256 * 256
        return min(
            self.seconds(lambda: cl.enqueue_copy(queue, dst, src, byte_count=nbytes), queue.finish),
            self.seconds(lambda: self._copy(queue, (items,), (256,), src, dst), queue.finish),
        )

    def start(self, configured: ConfiguredOperator, pack: TensorPack) -> None:
        for window in configured.windows:
            configured.enqueue(window, pack, self.device.compute, [], None)

    def values(self, info: TensorInfo, start: int) -> np.ndarray:
        """Finite noise on the host, from that byte on."""
        if info.dtype.name not in self._values:
            self.fill((info.dtype.name, 0) if info.dtype.name in _FINITE else None)
            self._values[info.dtype.name] = self._filled[1]
        data = self._values[info.dtype.name][start : start + info.nbytes]
        return (data > 127 if info.dtype == bool else data.view(info.dtype)).reshape(info.shape)

    def own_seconds(self, case: Case, *, check: bool = True) -> float:
        """Enqueues the same windows as a server does. The result goes to a poisoned buffer, and is checked."""
        source = self._source(case)
        configured = self.device.configure(case.graph)
        pack = TensorPack(self.src, self.dst, self.device.allocate(configured.workspace()))
        result = self._fetched[: case.graph.results[0].nbytes]
        cl.enqueue_fill_buffer(self.queue, self.dst.raw, np.uint8(0xA5), 0, result.nbytes)

        seconds = self.seconds(lambda: self.start(configured, pack), self.queue.finish)
        pack.workspace.release()
        if check:
            cl.enqueue_copy(self.queue, result, self.dst.raw)
            if not self._is_right(case, source, result, slack=1e-6):
                raise SystemExit(f"clsched gave a wrong result for {case.name}")
        return seconds

    def peer_seconds(self, case: Case, peer: Peer) -> float:
        """A peer that computes may round differently, as by fusing a multiplication with an addition."""
        start, wait, fetch = peer(source := self._source(case), case.call, self.gpu)
        seconds = self.seconds(start, wait)
        if not self._is_right(case, source, fetch(), slack=1e-2):
            raise ValueError("its result is wrong")
        return seconds

    def _source(self, case: Case) -> np.ndarray:
        info = case.graph.inputs[0]
        special = case.computes and (info.dtype.name in _FINITE or case.constant)
        self.fill((info.dtype.name, case.constant) if special else None)
        # A copy's floats are compared as integers, since NaNs would not compare.
        dtype = info.dtype if case.computes else f"u{info.dtype.itemsize}"
        return self._filled[1][: info.nbytes].view(dtype).reshape(info.shape)

    def _is_right(self, case: Case, source: np.ndarray, result: np.ndarray, slack: float) -> bool:
        view = case.expected(source)
        if not case.computes:
            result = result.reshape(-1).view(view.dtype).reshape(view.shape)
            axis = next((a for a, size in enumerate(view.shape) if size >= _SHARES), 0)
            return all(self._threads.map(np.array_equal, *(np.array_split(x, _SHARES, axis) for x in (result, view))))
        info = case.graph.results[0]
        if case.name not in self._expected:
            self._expected = {case.name: self._computed(case, view)}
        expected = self._expected[case.name]
        cuts = np.cumsum([share.size for share in expected])[:-1]
        # Only sums of floats are not exact. The magnitudes average under 1.
        rounds = case.call.op in ("sum", "mean", "downsample") and info.dtype.kind not in "iu"
        rounding = 2.0**-7 if info.dtype.itemsize == 2 else slack
        tolerance = slack * (source.size / info.size if case.call.op == "sum" else 1)

        def agrees(mine: np.ndarray, right: np.ndarray) -> bool:
            if mine.tobytes() == right.astype(info.dtype, copy=False).tobytes():
                return True
            near = np.isclose(mine.astype("f8"), right.ravel().astype("f8"), max(rounding, slack), tolerance)
            return bool(near.all() if rounds else slack > 1e-6 and near.mean() > 0.99)

        return all(self._threads.map(agrees, np.split(result.reshape(-1).view(info.dtype), cuts), expected))

    def _computed(self, case: Case, view: np.ndarray) -> list[np.ndarray]:
        """NumPy's result in consecutive shares, which threads work out side by side."""
        _, _, op, args = case.call
        if op in ("sum", "mean") and view.dtype.kind not in "iu":
            return [np.asarray(getattr(np, op)(view, args["axis"], np.float64))]
        if op in ("min", "max", "sum", "mean"):
            return [np.asarray(array_program(np, view, op, args))]
        step = -(-len(view) // _SHARES // (block := args.get("factors", [1])[0])) * block
        shares = [view[start : start + step] for start in range(0, len(view), step)]
        results = list(self._threads.map(lambda share: array_program(np, share, op, args), shares))
        return [sum(results)] if op == "histogram" else results
