"""Workloads for the routes of the web process."""

import io
import json

import numpy as np
import PIL.Image
from numcodecs import Blosc

from clsched_client import Unavailable
from tests.soak.job import Job, check
from tests.soak.world import VOLUME, VOLUME_NAME
from tests.support import oracles

_LEVELS = {
    f"{group}/{VOLUME_NAME}.zarr/{key}": array
    for group, key, array in [
        ("zarr", "data", VOLUME),
        ("ome", "0", VOLUME),
        ("ome", "1", oracles.downsample(VOLUME, (2, 2, 2), "mean")),
        ("ome-stride", "1", VOLUME[::2, ::2, ::2]),
    ]
}


async def npy(job: Job) -> None:
    z, step = job.rng.randrange(len(VOLUME)), job.step()
    route = job.rng.choice((f"npy/{VOLUME_NAME}?", f"api/plane?name={VOLUME_NAME}&"))
    body = await _get(job, f"{route}index={z},::{step}&downsample=2&method=stride")
    check(np.load(io.BytesIO(body)), VOLUME[z, ::step][::2, ::2])


async def png(job: Job) -> None:
    z = job.rng.randrange(len(VOLUME))
    body = await _get(job, f"png/{VOLUME_NAME}?index={z}&low=0&high=65535")
    check(np.asarray(PIL.Image.open(io.BytesIO(body))), np.rint(VOLUME[z] / 257).astype("u1"))


async def chunk(job: Job) -> None:
    path, array = job.rng.choice(list(_LEVELS.items()))
    metadata = json.loads(await _get(job, f"{path}/zarr.json"))
    assert tuple(metadata["shape"]) == array.shape
    shape = metadata["chunk_grid"]["configuration"]["chunk_shape"]
    position = [job.rng.randrange(size) // extent for size, extent in zip(array.shape, shape, strict=True)]
    body = await _get(job, f"{path}/c/{'/'.join(map(str, position))}")
    expected = array[tuple(slice(at * n, (at + 1) * n) for at, n in zip(position, shape, strict=True))]
    check(np.frombuffer(Blosc().decode(body), "u2").reshape(shape)[tuple(map(slice, expected.shape))], expected)


async def page(job: Job) -> None:
    routes = {
        "": b"<title>",
        "static/index.html": b"<title>",
        "api/devices": b"memory_total",
        "api/tensors?filter=volume": VOLUME_NAME.encode(),
        f"api/tensor?name={VOLUME_NAME}": b'"kvp": 120',
        f"ome/{VOLUME_NAME}.zarr/zarr.json": b"multiscales",
    }
    route, expected = job.rng.choice(list(routes.items()))
    assert expected in await _get(job, route), route


async def _get(job: Job, route: str) -> bytes:
    async with job.world.http.get(job.world.processes.url + route) as reply:
        body = await reply.read()
    if reply.status == 503:
        raise Unavailable(body.decode(), "UNREACHABLE")
    assert reply.status == 200, (route, reply.status, body)
    return body
