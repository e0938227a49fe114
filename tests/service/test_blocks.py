"""Every operator on tensors that lie in many blocks: larger than the device, appended to, or under patches."""

import asyncio

import nibabel
import numpy as np
import pytest
import zarr

from clsched.limits import MIB
from clsched_client import InvalidArgument, NotFound, connect, stack
from tests.support import oracles
from tests.support.arrays import assert_same, noise
from tests.support.servers import TWO_DEVICES, eventually

MEMORY = 8 * MIB
SHAPE, CHUNKS = (256, 256, 256), (32, 32, 32)  # Of uint16, it is four times that.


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


@pytest.mark.slow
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


@pytest.mark.slow
async def test_a_preview_a_histogram_and_patches_of_it_and_all_of_it(server, volume):
    tensor = await (await server.client()).open("large.zarr")
    assert_same(await tensor.downsample(2).read(), oracles.downsample(volume, (2, 2, 2), "mean"))
    assert server.worker.bytes_uploaded == volume.nbytes
    assert_same(await tensor.histogram(16, (0, 65536)).read(), np.histogram(volume, 16, (0, 65536))[0])
    origins = np.random.default_rng(0).integers(0, 240, (50, 3))
    boxes = [volume[z : z + 9, y : y + 9, x : x + 9] for z, y, x in origins]
    assert_same(await tensor.patches(origins, (9, 9, 9)).read(), np.stack(boxes))
    assert_same(await tensor.read(), volume)
    assert_same(await tensor.T.read(), volume.T)


async def test_a_compressed_stream_is_cut_in_its_own_order(server, volume, data_root):
    array = volume[:, :, :80] % 4
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), data_root / "large.nii.gz")
    tensor = await (await server.client()).open("large.nii.gz")
    assert_same(await tensor[:, :, 3].read(), array[:, :, 3])
    assert server.worker.bytes_uploaded <= array.nbytes // 8
    assert_same(await tensor[5].read(), array[5])


@pytest.mark.slow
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


async def test_an_urgent_read_from_disk_passes_others(server, volume):
    tensor, threads = await (await server.client()).open("large.zarr"), server.worker.disk._lenders["low"]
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
