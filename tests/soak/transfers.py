"""Workloads for each way in and out of the server."""

import numpy as np

from clsched_client import Client, connect
from tests.soak.job import Job, check
from tests.soak.world import LARGE, SMALL


async def large_direct(job: Job) -> None:
    await _round_trip(job, job.client)


async def large_grpc(job: Job) -> None:
    """The server offers no direct port beside a Unix socket."""
    await _round_trip(job, job.world.unix_client)


async def new_client(job: Job) -> None:
    """Closing must give back the connections, the threads and the unnamed tensors, on both sides."""
    async with connect(job.world.processes.address) as client:
        await _round_trip(job, client)


async def _round_trip(job: Job, client: Client) -> None:
    array = LARGE[job.rng.randrange(70) :]
    tensor = await client.put(array, **job.options) if job.rng.random() < 0.5 else client.tensor(array)
    check(await tensor[::-1].read(**job.options), array[::-1])


async def shared(job: Job) -> None:
    """A job that fails drops its memory, so arrays are made and freed throughout."""
    idle, array = job.world.idle_shared, job.rng.choice(SMALL)
    memory = idle.pop() if idle else await job.client.shared_array((2, max(each.size for each in SMALL)), "u2")
    source = memory[0, : array.size].reshape(array.shape)
    source[...] = array
    tensor, expected = job.view((job.client.tensor(source), array))
    check(await tensor.read(out=memory[1, : expected.size].reshape(expected.shape), **job.options), expected)
    if len(idle) < 4 and not job.met_outage():
        idle.append(memory)


async def cuda(job: Job) -> None:
    """It has a tensor of its own, since another job could delete a common one while the array is made."""
    tensor, array = job.view((await job.client.put(array := job.rng.choice(SMALL), **job.options), array))
    out = await job.client.cuda_array(array.shape, np.uint16)
    await tensor.read(out=out, **job.options)
    check(await job.client.tensor(out).read(**job.options), array)
