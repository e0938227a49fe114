"""Every operator on tensors that lie in many blocks: larger than the device, appended to, or under patches."""

import asyncio

import nibabel
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import clsched
from clsched import Graph, TensorInfo, TensorPack
from clsched.device import open_devices
from clsched.graph.block_map import BlockMap, GridMap
from clsched.graph.expression import flatten
from clsched.graph.planner import plan
from clsched.limits import MIB
from clsched.ops import Index
from clsched.tensor import DTYPES
from clsched.view import box_shape, whole_box
from clsched_client import InvalidArgument, NotFound, ResourceExhausted, connect, stack
from tests import oracles
from tests.arrays import assert_same, noise
from tests.servers import TWO_DEVICES, eventually
from tests.test_graphs import compute, grow

MEMORY = 8 * MIB
SHAPE, CHUNKS = (256, 256, 256), (32, 32, 32)  # Of uint16, it is four times that.


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def device(request):
    device = asyncio.run(open_devices("cpu", kernels=request.param))[0]
    yield device
    asyncio.run(device.close())


def index_of(box):
    return (*(slice(span.start, span.stop, span.step) for span in box), ...)


async def run_in_blocks(device, graph, array, block_map, memory):
    """Grids and patches have noise wherever a later patch hides them, or the tensor does not reach."""
    layers, hidden = [], np.zeros(array.shape, bool)
    for box in reversed(block_map.patches):
        layers.insert(0, np.where(hidden, noise(array.shape, array.dtype, 9), array))
        hidden[index_of(box)] = True
    for space, _, held in reversed(block_map.grids):
        layers.insert(
            0, layer := noise([max(n, span.stop) for n, span in zip(array.shape, space, strict=True)], array.dtype, 8)
        )
        layer[index_of(held)] = np.where(hidden, layer[index_of(whole_box(array.shape))], array)[index_of(held)]
    planned = plan(graph, None, {0: block_map}, memory)
    sources = [TensorInfo(box_shape(read.block), array.dtype) for read in planned.reads]
    operator = device.configure_plan(planned, (TensorInfo((0,), "u1"), *sources), graph.results)
    blocks = []
    for read in planned.reads:  # Only the box that the plan says it reads is right.
        layer = noise(layers[read.layer].shape, array.dtype, 7)
        layer[index_of(read.box)] = layers[read.layer][index_of(read.box)]
        blocks.append(await device.upload(layer[index_of(read.block)]))
    pack = TensorPack([device.allocate(0), *blocks], [device.allocate(info.nbytes) for info in graph.results])
    await operator.run(pack, device.compute)
    results = [await device.download(buffer, info) for buffer, info in zip(pack.dst, graph.results, strict=True)]
    for buffer in (*pack.src, *pack.dst):
        buffer.release()
    return results


@st.composite
def block_maps(draw, shape):
    ends = sorted({*draw(st.lists(st.integers(1, shape[0]), max_size=2)), shape[0]})
    grids, rest = [], whole_box(shape[1:])
    for start, stop in zip([0, *ends], ends, strict=False):
        space = (range(start, stop + draw(st.integers(0, 2))), *rest)
        block = tuple(draw(st.integers(max(len(span) // 3, 1), len(span))) for span in space)
        grids.append(GridMap(space, block, (range(start, stop), *rest)))
    patches = []
    for _ in range(draw(st.integers(0, 2))):
        starts = [draw(st.integers(0, size - 1)) for size in shape]
        spans = zip(starts, shape, strict=True)
        patches.append(tuple(range(at, draw(st.integers(at + 1, n)), draw(st.integers(1, 2))) for at, n in spans))
    return BlockMap(tuple(grids), tuple(patches))


@settings(max_examples=250)
@given(
    data=st.data(),
    shape=hnp.array_shapes(max_dims=3, min_side=2, max_side=7),
    dtype=st.sampled_from(["uint8", "int16", "int64"]),
    memory=st.sampled_from([2048, 8192, MIB]),
)
def test_random_graphs_on_random_blocks_equal_numpy(blocking, device, data, shape, dtype, memory):
    values = [(blocking.tensor(array := noise(shape, dtype)), array)]
    for _ in range(data.draw(st.integers(1, 3))):
        operand = [value for value in values if value[1].size < 1000 and value[1].ndim < 7][-1]
        computes = operand[1].size and data.draw(st.booleans())
        values.append(compute(data.draw, *operand) if computes else grow(data.draw, *operand, values))
    outputs = [values[-1][0]._expression]
    graph, block_map = flatten(outputs).graph(outputs), data.draw(block_maps(shape))
    assert_same(asyncio.run(run_in_blocks(device, graph, array, block_map, memory))[0], values[-1][1])


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int32", "int64", "uint64", "float16", "float32", "float64"]
)
async def test_reductions_across_blocks_keep_their_precision(device, dtype):
    array = oracles.sample((21, 10, 9), DTYPES[dtype])
    whole = whole_box(array.shape)

    async def run(op):
        graph = Graph.of(op, [TensorInfo(array.shape, dtype)])
        return (await run_in_blocks(device, graph, array, BlockMap((GridMap(whole, (2, 4, 5), whole),)), MIB))[0]

    for reducer in (clsched.Max, clsched.Sum, clsched.Mean):
        for axis in (None, 0, (1, 2)):
            oracles.assert_reduced(await run(reducer(axis)), array, reducer.name, axis)
    oracles.assert_downsampled(await run(clsched.Downsample((5, 3, 9))), array, (5, 3, 9), "mean")


def test_a_projection_reads_a_stack_of_large_planes_once():
    info = TensorInfo((1024, 4096, 4096), "u2")
    whole = whole_box(info.shape)
    maps = {0: BlockMap((GridMap(whole, (2, 4096, 4096), whole),))}
    planned = plan(Graph.of(clsched.Max(0), [info]), None, maps, 8192 * MIB)
    assert [read.block[0].start for read in planned.reads] == list(range(0, 1024, 2))
    assert planned.workspace_bytes <= 1024 * MIB


def test_too_many_blocks_are_refused_before_any_is_listed():
    info = TensorInfo((1 << 40, 4096), "u1")
    whole = whole_box(info.shape)
    with pytest.raises(ResourceExhausted, match="run it in parts"):
        plan(Graph.of(Index((slice(None), 0)), [info]), None, {0: BlockMap((GridMap(whole, (1, 4096), whole),))}, MIB)


@pytest.fixture(scope="module")
def volume(data_root):
    array = noise(SHAPE)
    zarr.create_array(data_root / "large.zarr", data=array, chunks=CHUNKS, compressors=None)
    return array


@pytest.fixture
async def server(start, data_root):
    return await start(memory=MEMORY, data_root=data_root)


async def test_planes_of_a_volume_four_times_the_memory(server, volume):
    tensor, worker = await (await server.client()).open("large.zarr"), server.worker
    assert (tensor.shape, worker.bytes_uploaded) == (SHAPE, 0)
    for axis in range(3):
        plane, neighbour = ((*[slice(None)] * axis, at) for at in (100, 101))
        before = worker.bytes_uploaded
        assert_same(await tensor[plane].read(), volume[plane])
        assert 0 < worker.bytes_uploaded - before <= volume.nbytes // 8
        before, hits = worker.bytes_uploaded, worker.cache.hits
        assert_same(await tensor[neighbour].read(), volume[neighbour])
        assert (worker.bytes_uploaded, worker.cache.hits) == (before, hits + 64)
    assert worker.cache.evictions
    await tensor.delete()
    await server.empty()


@pytest.mark.parametrize(
    "call",
    [
        lambda t: t.max(0),
        lambda t: t.sum(),
        lambda t: t.mean(2),
        lambda t: t[::-3, 7::5, ::2].T,
        lambda t: t.reshape(-1)[5 :: 257 * 256 + 1],
        lambda t: t.view("uint8")[3, :, 1::2],
        lambda t: t.take([200, 3, 200], 1),
        lambda t: t.astype("float32").max(1),
    ],
)
async def test_operators_on_it(server, volume, call):
    tensor = await (await server.client()).open("large.zarr")
    assert_same(await call(tensor).read(), call(volume))


async def test_a_preview_a_histogram_and_patches_of_it_and_all_of_it(server, volume):
    tensor = await (await server.client()).open("large.zarr")
    assert_same(await tensor.downsample(2).read(), oracles.downsample(volume, (2, 2, 2), "mean"))
    assert server.worker.bytes_uploaded == volume.nbytes
    assert_same(await tensor.histogram(16, (0, 65536)).read(), np.histogram(volume, 16, (0, 65536))[0])
    origins = np.random.default_rng(0).integers(0, 240, (50, 3))
    boxes = [volume[z : z + 9, y : y + 9, x : x + 9] for z, y, x in origins]
    assert_same(await tensor.patches(origins, (9, 9, 9)).read(), np.stack(boxes))
    assert_same(await tensor.read(), volume)
    with pytest.raises(ResourceExhausted, match="a result"):
        await tensor.T.read()


async def test_a_compressed_stream_is_cut_in_its_own_order(server, volume, data_root):
    array = volume[:, :, :80] % 4
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), data_root / "large.nii.gz")
    tensor = await (await server.client()).open("large.nii.gz")
    assert_same(await tensor[:, :, 3].read(), array[:, :, 3])
    assert server.worker.bytes_uploaded <= array.nbytes // 8
    assert_same(await tensor[5].read(), array[5])


async def test_any_device_reads_it(spawn, volume, data_root):
    np.save(data_root / "part.npy", volume[:40])
    async with connect(spawn("--data-root", data_root, "--memory", MEMORY, env=TWO_DEVICES).address) as client:
        first, second = [await client.open("large.zarr", device=n) for n in range(2)]
        assert_same(await first[3].read(device=1), volume[3])
        assert_same(await stack([first[3], second[40]]).read(), volume[[3, 40]])
        await (plane := await client.zeros(SHAPE[1:], "u2", device=1)).write(first[5])
        assert_same(await plane.read(), volume[5])

        # One that would fit is not copied whole either, and its copy stays in the file.
        part, before = await client.open("part.npy", device=0), (await client.devices())[1].bytes_uploaded
        assert_same(await part[7].read(device=1), volume[7])
        copy = await part.keep(device=1)
        assert (await client.devices())[1].bytes_uploaded - before <= volume[:40].nbytes // 4
        assert copy.device == 1
        assert_same(await copy.read(), volume[:40])
        with pytest.raises(InvalidArgument, match="read-only"):
            await copy.write(0)


async def test_a_scan_leaves_what_viewers_use_on_the_device(server, volume, data_root):
    np.save(data_root / "small.npy", small := noise((1024, 1024)))
    client = await server.client()
    viewed, scanned = await client.open("small.npy"), await client.open("large.zarr")

    async def view():
        assert_same(await viewed[:, 5].read(), small[:, 5])
        assert_same(await scanned[9, :99].read(), volume[9, :99])

    await view()
    assert await scanned.max().read() == volume.max()
    before = server.worker.bytes_uploaded
    await view()
    assert server.worker.bytes_uploaded == before


async def test_a_file_that_fits_is_read_page_by_page_into_one_block(server, data_root):
    np.save(data_root / "fits.npy", array := noise((16, 256, 512)))
    tensor, worker = await (await server.client()).open("fits.npy"), server.worker
    assert_same(await tensor[3].read(), array[3])
    assert worker.bytes_uploaded == array[3].nbytes
    results = await asyncio.gather(*(tensor[:, y].read() for y in range(20)))
    assert_same(np.stack(results, 1), array[:, :20])
    assert worker.bytes_uploaded <= array.nbytes + array[3].nbytes
    assert worker.cache.nbytes == array.nbytes
    # This result does not fit beside the block.
    assert_same(await tensor.pad(((3, 3), (0, 0), (0, 0))).read(), np.pad(array, ((3, 3), (0, 0), (0, 0))))
    np.save(data_root / "tiny.npy", array[0, 0])
    with pytest.raises(ResourceExhausted, match="a result"):  # No smaller blocks can help this one.
        await (await (await server.client()).open("tiny.npy")).broadcast_to((MEMORY, 512)).read()


async def test_an_urgent_read_from_disk_passes_others(server, volume):
    tensor, threads = await (await server.client()).open("large.zarr"), server.worker.disk["low"]
    taken, threads.free = threads.free, []
    waiting = asyncio.ensure_future(tensor[0].read(priority="low"))
    await server.queued(1)
    assert_same(await tensor[0, :99].read(priority="high"), volume[0, :99])
    assert not waiting.done()
    for thread in taken:
        threads.release(thread)
    assert_same(await waiting, volume[0])


async def test_cancelled_scans_hold_nothing(server, volume):
    tensor = await (await server.client()).open("large.zarr")
    for _ in range(3):
        before, scan = server.worker.bytes_uploaded, asyncio.ensure_future(tensor.max(1).read())
        await eventually(lambda before=before: server.worker.bytes_uploaded > before)
        scan.cancel()
    assert_same(await tensor[:, 9].read(), volume[:, 9])
    await tensor.delete()
    await server.empty()


async def test_a_file_that_has_changed_or_gone_is_an_error(server, data_root):
    array, client = noise((16, 256, 512)), await server.client()
    stored = zarr.create_array(data_root / "changing.zarr", data=array, chunks=(1, 256, 512))
    np.save(data_root / "changing.npy", array)
    np.save(data_root / "going.npy", array)
    tensors = [await client.open(name, name=name) for name in ("changing.zarr", "changing.npy", "going.npy")]
    for tensor in tensors:
        assert_same(await tensor[0].read(), array[0])
    stored[...] = array + 1
    np.save(data_root / "changing.npy", array + 1)
    (data_root / "going.npy").unlink()
    for tensor in tensors[:2]:
        for index in (slice(2), 0):
            with pytest.raises(InvalidArgument, match=f"tensor '{tensor.name}'.* has changed"):
                await tensor[index].read()
    with pytest.raises(NotFound, match=r"going\.npy"):
        await tensors[2][:2].read()
    assert_same(await (await client.open("changing.zarr"))[:2].read(), array[:2] + 1)


async def test_nor_does_a_scan_by_many_jobs_push_out_another_tensor(server, volume, data_root):
    np.save(data_root / "viewed.npy", small := noise((1024, 1024)))
    client = await server.client()
    viewed, scanned = await client.open("viewed.npy"), await client.open("large.zarr")
    await viewed[:, 5].read()
    assert_same(await scanned.read(), volume)
    before = server.worker.bytes_uploaded
    assert_same(await viewed[:, 6].read(), small[:, 6])
    assert server.worker.bytes_uploaded == before
