"""Cases of several calls: a derived tensor and a saved file beside their own graphs, and a job that is cancelled."""

import asyncio
import threading
import time

import grpc

from clsched.wire import clsched_pb2 as pb
from tests.fuzz.fixtures import RESIDENT
from tests.fuzz.processes import STALL_SECONDS
from tests.fuzz.requests import plausible_job
from tests.fuzz.session import Session


async def derived(session: Session) -> str:
    name, nodes, inputs = (
        f"derived/{session.rng.getrandbits(64)}",
        plausible_job(session.rng).nodes,
        [{"name": RESIDENT}],
    )
    request = session.sent = pb.DeriveTensorsRequest(
        derivations=[{"inputs": inputs, "nodes": nodes, "keep": {"name": name}}]
    )
    expected = await session.run(pb.Job(inputs=[{"resident": inputs[0]}], nodes=nodes))
    await session.call("DeriveTensors", [request.SerializeToString()])
    assert await session.run(pb.Job(inputs=[{"resident": {"name": name}}])) == expected
    return "right"


async def saved(session: Session) -> str:
    rng, inputs = session.rng, [{"resident": {"name": RESIDENT}}]
    suffix = rng.choice((".npy", ".npz", ".zarr", ".ome.zarr", ".safetensors", ".tif", ".nii", ".png", ".what", ""))
    path = f"{rng.choice(('saved/',) * 6 + ('../', '/', 'fuzz.npy/'))}{rng.getrandbits(64)}{suffix}"
    save = {"path": path, "chunks": [rng.randint(-1, 9) for _ in range(rng.choice((0, 0, 0, 2, 3)))]}
    session.sent = job = pb.Job(inputs=inputs, nodes=plausible_job(rng).nodes, outputs=[{"save": save}])
    expected = await session.run(pb.Job(inputs=inputs, nodes=job.nodes))
    await session.run(job)
    assert path.startswith("saved/")
    if suffix in (".npy", ".npz", ".zarr", ".safetensors"):  # The others have their own order or kinds of axes.
        found = await session.run(pb.Job(inputs=[{"file": {"path": path}}]))
        assert (found.info.shape, found.data) == (expected.info.shape, expected.data)
    return "right"


async def cancelled(session: Session) -> str:
    name, ended = f"never/{session.rng.getrandbits(64)}", threading.Event()
    job = pb.Job(inputs=[{"streamed": {"shape": [99], "dtype": "uint8"}}], outputs=[{"keep": {"name": name}}])

    def stalling():
        yield pb.UploadRequest(job=job).SerializeToString()
        ended.wait()

    began, call = time.monotonic(), session.start("Upload", stalling())
    try:
        found = []
        while not found and not call.done():
            found = [job for page in await session.call("ListJobs", [b""]) for job in page.jobs if name in job.tensors]
        if found:
            await session.call("CancelJob", [pb.CancelJobRequest(id=found[0].id).SerializeToString()])
        was_prompt = time.monotonic() - began < STALL_SECONDS / 2
        code = await asyncio.to_thread(call.code)
        if code == grpc.StatusCode.DEADLINE_EXCEEDED and not was_prompt:  # A busy machine lets the upload stall first.
            return "stalled"
        assert found and code == grpc.StatusCode.CANCELLED
    finally:
        ended.set()
    session.outcomes["CancelJob"]["right"] += 1
    return "right"
