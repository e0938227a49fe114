"""Workloads for files, groups, and named tensors that change."""

import asyncio
import shutil

import numpy as np

from clsched_client import Tensor
from tests.soak.job import Job, check
from tests.soak.world import AXES, CHECKPOINT, FILES, HUGE, SMALL, VOLUME, VOLUME_NAME, Named, World
from tests.support.arrays import noise

_MOST_ROWS = 60


async def from_file(call: str, job: Job) -> None:
    path, array = job.rng.choice(list(FILES.items()))
    assert (await job.client.inspect(path))[""].shape == array.shape
    tensor, array = job.view((await getattr(job.client, call)(path, **job.options), array))
    check(await tensor.read(**job.options), array)


async def load_all(job: Job) -> None:
    client, prefix = job.client, job.world.new_name() + "/"
    tensors = await client.load_all("model.safetensors", prefix, **job.options)
    assert [each.name for each in await client.tensors(prefix)] == [prefix + key for key in CHECKPOINT]
    before = await client.snapshot(prefix)
    turned = await client.keep({key: t.T for key, t in tensors.items()}, prefix=prefix, replace=True, **job.options)
    old, new = await client.read(before, **job.options), await client.read(turned, **job.options)
    for key, array in CHECKPOINT.items():
        check(old[key], array)
        check(new[key], array.T)
    await client.delete(turned)
    job.world.deleted_names += [prefix + key for key in CHECKPOINT]


async def huge_plane(job: Job) -> None:
    position = job.rng.randrange(len(HUGE))
    check(await job.world.huge[position, ::-2].read(**job.options), HUGE[position, ::-2])


async def huge_scan(job: Job) -> None:
    """It reads more than the device holds."""
    tensor = await job.client.open("huge.npy", **job.options)
    check(await tensor.max((1, 2)).read(**job.options), await asyncio.to_thread(HUGE.max, (1, 2)))


async def huge_copy(job: Job) -> None:
    """The result is larger than the device too, so it goes to the state directory tile by tile."""
    kept, position = await (job.world.huge + 1).transpose(1, 0, 2).keep(**job.options), job.rng.randrange(512)
    check(await kept[position].read(**job.options), HUGE[:, position] + 1)


async def save(job: Job) -> None:
    path = f"{job.world.new_name()}/saved{job.rng.choice(('.npy', '.zarr', '.ome.zarr', '.tif'))}"
    await (job.world.volume[::2] + 1).save(path, **job.options)
    check(await (await job.client.open(path, **job.options)).read(**job.options), VOLUME[::2] + 1)
    shutil.rmtree((job.world.processes.data_root / path).parent)


async def derived(job: Job) -> None:
    named, dark = await _take_named(job), job.rng.randrange(999)
    tensor = await (named.handle - dark).keep(name := job.world.new_name() + ".", lazy=True, **job.options)
    rows = noise((2, *named.handle.shape[1:]), "u2", job.rng.getrandbits(32))
    named.states.append(np.concatenate([named.states[0], rows]))
    grown = await named.handle.append(rows, **job.options)
    check(await (await job.client.get(name)).read(**job.options), named.states[-1] - dark)
    await tensor.delete()
    job.world.deleted_names.append(name)
    await _give_back(job, named, grown)


async def named_read(job: Job) -> None:
    z, y = job.rng.randrange(len(VOLUME)), job.rng.randrange(100)
    check(await job.world.volume[z, y : y + 32].read(**job.options), VOLUME[z, y : y + 32])


async def zeros(job: Job) -> None:
    """An unnamed tensor changes on the device alone."""
    array = job.rng.choice(SMALL)
    tensor = await job.client.zeros(array.shape, "u2", **job.options)
    await tensor[1::2].write(array[1::2], **job.options)
    grown = await tensor.append(array[:2], **job.options)
    expected = np.concatenate([array, array[:2]])
    expected[: len(array) : 2] = 0
    check(await grown.read(**job.options), expected)


async def write(job: Job) -> None:
    named, rng = await _take_named(job), job.rng
    changed = named.states[0].copy()
    index = np.s_[rng.randrange(len(changed)) :: job.step(), rng.randrange(8) :: job.step()]
    changed[index] = data = noise(changed[index].shape, "u2", rng.getrandbits(32))
    named.states.append(changed)
    # A read that races the write must see all of it or none.
    racing = asyncio.ensure_future(named.handle.read())
    try:
        await named.handle[index].write(data, **job.options)
        check(await racing, *named.states)
    finally:
        racing.cancel()
        await asyncio.gather(racing, return_exceptions=True)
    await _give_back(job, named, named.handle)


async def append(job: Job) -> None:
    named = await _take_named(job)
    rows = noise((job.rng.randint(1, 6), *named.handle.shape[1:]), "u2", job.rng.getrandbits(32))
    named.states.append(np.concatenate([named.states[0], rows]))
    await _give_back(job, named, await named.handle.append(rows, **job.options))


async def snapshot(job: Job) -> None:
    named = await _take_named(job)
    (copy,) = (await job.client.snapshot(named.handle.name)).values()
    named.states.append(np.full_like(named.states[0], value := job.rng.randrange(999)))
    await named.handle[...].write(value, **job.options)
    check(await copy.read(**job.options), named.states[0])
    await _give_back(job, named, named.handle)


async def group(job: Job) -> None:
    """Larger tensors, replaced and deleted in pairs. The writer's model allows for outages, but not for cancelling."""
    if not job.world.idle_writers:
        return await load_all(job)
    writer = job.world.idle_writers.pop()
    try:
        await writer.verify(job.client)
        await writer._change(job.client)
        writer.acknowledged = writer.attempted
    finally:
        job.world.idle_writers.append(writer)
    return None


async def verify_named(world: World) -> None:
    """Reads every named tensor by its old handle and by its name. No job runs meanwhile, so no error has a cause."""
    listed = {tensor.name: tensor for tensor in await world.client.tensors() if tensor.name}
    assert not listed.keys() & world.deleted_names, "a deleted tensor came back"
    assert (listed[VOLUME_NAME].axes, listed[VOLUME_NAME].attrs) == (AXES, {"kvp": 120})
    check(await world.volume.read(), VOLUME)
    check(await world.huge[-1].read(), HUGE[-1])
    for named in world.named:
        check(await listed[named.handle.name].read(), *named.states)
        check(await named.handle.read(), *(state[: len(named.handle)] for state in named.states))
    for writer in world.idle_writers:
        await writer.verify(world.client)


async def _take_named(job: Job) -> Named:
    """A job that fails never gives its tensor back, since its change might still land on top of the next one."""
    world = job.world
    if world.idle_named:
        return world.idle_named.pop(job.rng.randrange(len(world.idle_named)))
    array, name = job.rng.choice(SMALL[:3]), world.new_name() + "."  # With the dot, no name is another's prefix.
    if job.rng.random() < 0.5:
        named = Named(await job.client.put(array, name=name, **job.options), [array])
    else:
        named = Named(await job.client.zeros(array.shape, "u2", name=name, **job.options), [np.zeros_like(array)])
    world.named.add(named)
    return named


async def _give_back(job: Job, named: Named, handle: Tensor) -> None:
    named.handle, named.states = handle, named.states[-1:]
    check(await handle.read(**job.options), named.states[0])
    if len(handle) < _MOST_ROWS:
        job.world.idle_named.append(named)
    else:
        job.world.named.remove(named)
        await handle.delete()
        job.world.deleted_names.append(handle.name)
