"""Workloads for an operator: finding and stopping a job, and backing up."""

import asyncio
import tempfile
from pathlib import Path

from clsched.store.backup import back_up
from clsched_client import Cancelled, NotFound
from tests.soak.job import Job
from tests.soak.world import VOLUME


async def cancel(job: Job) -> None:
    """The job may be past stopping by the time that it is found."""
    client, name = job.client, job.world.new_name() + "."
    keeping = asyncio.ensure_future(job.world.huge[:24].T.keep(name, **job.options))
    try:
        found = []
        while not found and not keeping.done():
            found = [each for each in await client.jobs() if name in each.tensors]
        (refusal,) = await asyncio.gather(client.cancel(found[0].id if found else "none"), return_exceptions=True)
        if isinstance(refusal, NotFound):
            await (await keeping).delete()
        elif refusal:
            raise refusal
        else:
            (error,) = await asyncio.gather(keeping, return_exceptions=True)
            if not isinstance(error, Cancelled):  # If the server dies before it tells the owner, that repeats the job.
                kept = await keeping
                assert job.met_outage(), "a job that was cancelled went on"
                await kept.delete()
        job.world.deleted_names.append(name)
    finally:
        keeping.cancel()
        await asyncio.gather(keeping, return_exceptions=True)


async def backup(job: Job) -> None:
    """It checks each file that it copies, while others come and go."""

    def copy() -> int:
        with tempfile.TemporaryDirectory() as folder:
            return back_up(job.world.processes.state_dir, Path(folder)).nbytes

    assert await asyncio.to_thread(copy) >= VOLUME.nbytes
