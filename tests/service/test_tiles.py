"""Jobs in tiles that are forced small, between every kind of source and sink."""

import asyncio
import contextlib
import itertools
import os
import threading
from unittest import mock

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from clsched import ArgMax, ArgMin, Mean, Median, Quantile, Std, TensorInfo, Var
from clsched.device import open_devices
from clsched.engine import execution
from clsched.graph import cropping, quantiles, tiling
from clsched.graph.expression import Expression
from clsched.limits import MIB
from clsched.service import server
from clsched.tensor import DTYPES
from clsched_client import Chunked, sample, sync
from clsched_client._transport.leaves import File, Zeros
from tests.support import oracles
from tests.support.arrays import assert_same, noise
from tests.support.graphs import compute, grow
from tests.support.resampling import turned
from tests.support.servers import running

_STATISTICS = ArgMax, ArgMin, Mean, Median, Quantile, Std, Var


class Bench:
    """A server with two devices, and a way to make each kind of endpoint. Each source method gives a tensor."""

    def __init__(self, running, root, loop):
        self.running, self.root, self._loop, self._names = running, root, loop, (f"t{n}" for n in itertools.count())
        self.client, self._held = sync.connect(running.address), []

    def on_loop(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def clear(self):
        self._held.clear()
        self.client.delete(self.client.tensors())
        self.on_loop(self.running.empty())

    @contextlib.contextmanager
    def small(self, tile, available=MIB, *, streams=False, spills=False):
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(tiling.Memory, "of", lambda *_: tiling.Memory(available, tile, MIB)))
            stack.enter_context(mock.patch.object(tiling, "_TILE_COST", 0))
            stack.enter_context(mock.patch.object(cropping, "_GAP_BYTES", 2))
            if spills:
                stack.enter_context(mock.patch.object(execution, "_KEPT_SHARE", 0))
            stack.enter_context(mock.patch("clsched.engine.job.CHUNK_BYTES", -1))  # Nothing is a row of a batch.
            if streams:
                stack.enter_context(mock.patch("clsched_client._transport.encoding.CHUNK_BYTES", 0))
            yield

    def borrowed(self, array):
        return self.client.tensor(array)

    def chunked(self, array):
        order = np.roll(range(array.ndim), 1).tolist()
        chunked = Chunked(array.shape, array.dtype, lambda index: array[index], chunks=[2] * array.ndim, order=order)
        return self.client.tensor(chunked)

    def shared(self, array):
        memory = self.client.shared_array(array.nbytes + 24, "u1")[24:].view(array.dtype).reshape(array.shape)
        memory[...] = array
        return self.client.tensor(memory)

    def resident(self, array):
        return self.client.put(array, device=0)

    def elsewhere(self, array):
        return self.patched(array, device=1)

    def appended(self, array, name=None):
        if not array.ndim:
            return self.client.put(array, name=name, device=0)
        tensor = self.client.put(array[:1], name=name, device=0)
        for start in range(1, len(array), 2):
            tensor = tensor.append(array[start : start + 2])
        return tensor

    def patched(self, array, name=None, device=0):
        """A copy keeps the write from being folded in."""
        index, before = (slice(None, None, 2),) * array.ndim, array.copy()
        before[index] = 7
        tensor = self.client.put(before, name=name, device=device)
        self._held.append(tensor.keep())
        tensor[index].write(array[(*index, ...)])
        return tensor

    def cached(self, array):
        return self.client.put(array, name=next(self._names), device=0)

    def evicted(self, array):
        tensor = self.patched(array, next(self._names))
        self.on_loop(self._evict())
        return tensor

    def grown(self, array):
        return self.appended(array, next(self._names))

    def opened(self, array):
        np.save(self.root / (name := f"{next(self._names)}.npy"), array.T.copy().T)
        return self.client.open(name, device=1)

    def opened_in_blocks(self, array):
        with (
            mock.patch("clsched.store.contents.fits", lambda *_: False),
            mock.patch("clsched.store.grid._MOST_BLOCK_BYTES", 64),
        ):
            return self.client.open(self._zarr(array), device=0)

    def chunked_file(self, array):
        return self._leaf(array, File(self._zarr(array), None))

    def compressed_file(self, array):
        np.savez_compressed(self.root / (name := f"{next(self._names)}.npz"), a=array.T.copy().T)
        return self._leaf(array, File(name, "a"))

    def zeros(self, array):
        array[...] = 0
        return self._leaf(array, Zeros())

    def read(self, tensor):
        return tensor.read()

    def read_shared(self, tensor):
        out = self.client.shared_array(tensor.nbytes + 8, "u1")[8:].view(tensor.dtype).reshape(tensor.shape)
        return tensor.read(out=out).copy()

    def keep(self, tensor):
        return tensor.keep(device=0)

    def keep_named(self, tensor):
        return tensor.keep(next(self._names), device=0)

    def write(self, tensor, name=None):
        index = (slice(1, None, 2),) * tensor.ndim
        target = self.client.zeros([2 * size + 1 for size in tensor.shape], tensor.dtype, name=name, device=0)
        target[index].write(tensor)
        return target[index]

    def write_stored(self, tensor):
        return self.write(tensor, next(self._names))

    def append(self, tensor):
        return self.client.zeros((1, *tensor.shape), tensor.dtype, device=0).append(tensor[None])[1]

    def _leaf(self, array, source):
        like = self.client.tensor(array)
        return like._with(Expression(TensorInfo(array.shape, array.dtype), source=source))

    def _zarr(self, array):
        name = f"{next(self._names)}.zarr"
        zarr.create_array(self.root / name, data=array, chunks=(3,) * array.ndim, compressors=None)
        return name

    async def _evict(self):
        self.running.worker.pool.make_room(1 << 40)


SOURCES = [
    *("borrowed", "chunked", "shared", "resident", "elsewhere", "appended", "patched", "cached", "evicted", "grown"),
    *("opened", "opened_in_blocks", "chunked_file", "compressed_file", "zeros"),
]
SINKS = ["read", "read_shared", "keep", "keep_named", "write", "write_stored", "append"]


@pytest.fixture(scope="module", params=[("cpu", None), pytest.param(("gpu", "off"), marks=pytest.mark.slow)], ids=str)
def bench(request, tmp_path_factory):
    """The second has the GPU's kernels and its way of reading files, and streams on gRPC."""
    (kernels, direct), root, loop = request.param, tmp_path_factory.mktemp("tiles"), asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever)).start()

    async def two_devices(*arguments, **options):
        devices = [(await open_devices("cpu", memory=64 * MIB, kernels=kernels))[0] for _ in range(2)]
        for device in devices:
            device.kind = "cpu" if kernels == "cpu" else "accelerator"
        return devices

    stack = contextlib.AsyncExitStack()
    with mock.patch.object(server, "open_devices", two_devices):
        starting = running(data_root=root, state_dir=root / "state", shared_memory=True, direct=direct)
        started = asyncio.run_coroutine_threadsafe(stack.enter_async_context(starting), loop).result()
    yield (bench := Bench(started, root, loop))
    bench.client.close()
    bench.on_loop(stack.aclose())
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def through(bench, sink, tensor, *sizes, **options):
    with bench.small(*sizes, **options):
        result = getattr(bench, sink)(tensor)
    return result if isinstance(result, np.ndarray) else result.read()


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_any_box(bench, source, streams):
    for shape in [(9, 14, 11), (), (3, 0, 2)]:
        tensor = getattr(bench, source)(array := noise(shape, "int32"))
        for index in [..., np.s_[1::3, ::-2, 1:], np.s_[2, :, 1], np.s_[:0]][: 4 if shape else 1]:
            for tile in (1024, MIB):
                assert_same(through(bench, "read", tensor[index].T, tile, 8192 + tile, streams=streams), array[index].T)
        assert_same(through(bench, "read", tensor, 1024, 8192, streams=streams), array)
        assert_same(through(bench, "keep", tensor, 1024), array)
    bench.clear()


@pytest.mark.parametrize("other", [False, True])
@pytest.mark.parametrize("sink", SINKS)
def test_every_sink_takes_any_box(bench, sink, other):
    for shape in [(9, 14, 11), (), (3, 0, 2)]:
        array = noise(shape, "int32")
        for source, tile in itertools.product(("chunked_file", "resident", "cached"), (1024, MIB)):
            tensor = getattr(bench, source)(array)
            assert_same(through(bench, sink, tensor.T, tile, streams=other, spills=other), array.T)
            assert_same(through(bench, sink, tensor, tile, streams=other, spills=other), array)
    bench.clear()


@pytest.mark.slow
@settings(max_examples=int(os.environ.get("EXAMPLES", 200)))
@given(
    data=st.data(),
    shape=hnp.array_shapes(max_dims=3, min_side=3, max_side=12),
    dtype=st.sampled_from(["uint8", "int16", "int64"]),
    sources=st.lists(st.sampled_from(SOURCES), min_size=1, max_size=2),
    sink=st.sampled_from(SINKS),
    tile=st.sampled_from([1024, 2048, 8192]),
    streams=st.booleans(),
    spills=st.booleans(),
)
def test_random_graphs_equal_numpy(bench, data, shape, dtype, sources, sink, tile, streams, spills):
    arrays = [noise(shape, dtype, seed) for seed in range(len(sources))]
    values = [(getattr(bench, source)(array), array) for source, array in zip(sources, arrays, strict=True)]
    for _ in range(data.draw(st.integers(1, 5))):
        operand = [value for value in values if value[1].size < 3000 and value[1].ndim < 5][-1]
        computes = operand[1].size and data.draw(st.booleans())
        values.append(compute(data.draw, *operand) if computes else grow(data.draw, *operand, values))
    tensor, expected = values[-1]
    available = MIB if sink not in ("read", "read_shared") else data.draw(st.sampled_from([24 * 1024, MIB]))
    assert_same(through(bench, sink, tensor, tile, available, streams=streams, spills=spills), expected)
    with bench.small(tile, streams=streams):  # The values have sources in common.
        for result, (_, expected) in zip(bench.client.read([each for each, _ in values]), values, strict=True):
            assert_same(result, expected)
    bench.clear()


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int32", "int64", "uint64", "float16", "float32", "float64"]
)
def test_reductions_across_tiles_keep_their_precision(bench, dtype):
    tensor = bench.chunked(array := oracles.sample((41, 20, 19), DTYPES[dtype]))
    with bench.small(4096, 32 * 1024):
        for method, axis in itertools.product(("max", "sum", "mean"), (None, 0, (1, 2))):
            oracles.assert_reduced(getattr(tensor, method)(axis).read(), array, method, axis)
        for factors in (5, 3, 9), (2, 2, 2):
            oracles.assert_downsampled(tensor.downsample(factors).read(), array, factors, "mean")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["std", "nanvar", "nanmean", "argmax", "nanargmin", "median", "nanquantile"])
def test_statistics_across_tiles(bench, name):
    array = np.random.default_rng(0).integers(0, 50, (23, 12, 19)).astype("f4") + 1e4
    array[::3, 5, 2:9] = array[:, 7, 0] = np.nan if name.startswith("nan") else 0
    kind = next(each for each in _STATISTICS if each.name == name.removeprefix("nan"))
    tensor, q = bench.chunked(array), [[0.2, 0.9]] if "quantile" in name else []
    # Counting digits takes thousands of launches in tiny tiles, and a CPU is slow to run those of a GPU.
    tile = 4096 if bench.running.worker.device.kind == "cpu" else 16384
    with bench.small(tile, MIB), mock.patch.object(quantiles, "SHORT_BLOCK", 1000):
        for axes in ((0,), (1, 2), (0, 1, 2)):
            result = tensor._apply(kind(*q, axes, skip_nan=name.startswith("nan"))).read()
            oracles.assert_statistic(result, array, name, axes, *q)


def test_formulas_of_several_sources_across_tiles(bench):
    x, dark, labels = noise((23, 12, 19), "u2"), noise((12, 19), "u1"), noise((23, 12, 19), "u1", 1) % 5
    tensors = bench.chunked(x), bench.opened(dark), bench.patched(labels)
    with bench.small(4096, 32 * 1024):
        for formula in (lambda x, d, n: np.where(n == 3, x - d, 0).T, lambda x, d, n: x - x.min(0) // (x * d).max()):
            assert_same(formula(*tensors).read(), formula(x, dark, labels))
        assert_same(tensors[2].bincount(4, tensors[0]).read(), np.bincount(labels.ravel(), x.ravel())[:4])
        modes = tensors[2].downsample((5, 4, 4), "mode").read()
        oracles.assert_downsampled(modes, labels, (5, 4, 4), "mode")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["chunked", "resident", "opened_in_blocks", "elsewhere"])
def test_a_resampling_does_not_depend_on_its_tiles(bench, source):
    rng = np.random.default_rng(0)
    arrays = [noise(shape, "u2") for shape in ((2, 23, 12, 19), (2, 9, 30, 11))]
    tensors, shape, which = [getattr(bench, source)(array) for array in arrays], (14, 9, 21), [1, 0, 0]
    matrices = [turned(rng, arrays[n].shape[1:], shape) * 1.1 for n in which]
    for options in ({"fill": 9}, {"mode": "edge"}, {"order": 0}):
        for make in (
            lambda each: sample(each, which, matrices, shape, **options),  # noqa: B023
            lambda each: each[0].resample(matrices[1] * 3, shape, **options)[:, ::-2].T,  # noqa: B023
            lambda each: each[0].resample(matrices[1:], shape, **options).max(2) // 2,  # noqa: B023
        ):
            whole = make([bench.resident(array) for array in arrays]).read()
            assert_same(through(bench, "read", make(tensors), 4096, 32 * 1024), whole)
    bench.clear()
