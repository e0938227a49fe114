"""The course of a soak. It runs in rounds, and after each the server must be empty again."""

import asyncio
import contextlib
import gc
import itertools
import random
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Coroutine
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from clsched.limits import MIB
from clsched_client import NotFound, connect
from tests.soak.growth import Usage, growth
from tests.soak.job import Job
from tests.soak.mix import MIX, NEVER_INTERRUPTED
from tests.soak.processes import HANG_SECONDS, Processes
from tests.soak.storing import verify_named
from tests.soak.world import PREFIX, World, write_files

_IN_FLIGHT = 48
_JOBS_PER_VICTIM = 10_000
_ROUNDS, _LEAST_ROUND_JOBS = 12, 2000  # Of a long life.
_RESTART_JOBS = 1000
_EMPTYING_SECONDS = 60
_EMPTY_STATE_BYTES = 8 * MIB  # SQLite keeps its free pages, and a write-ahead log of 4 MiB.


async def soak(folder: Path, jobs: int, seed: int, lives: int, restarts: int) -> dict[str, Counter]:
    """Gives how the jobs of each kind ended. It runs a few more than `jobs`, as the load goes on through each fault."""
    with Processes(folder) as processes:
        write_files(processes.data_root)
        processes.start()
        async with (
            connect(processes.address) as client,
            connect(processes.unix_address) as unix_client,
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as http,
        ):
            run = Run(World(processes, client, unix_client, http), seed, (await client.devices())[0].name)
            try:
                await run.run(jobs, lives, restarts)
            except BaseException:
                processes.kill()  # A process that hangs would not heed SIGTERM, and would hold up the clients' closing.
                raise
            finally:
                for kind, outcomes in run.outcomes.items():
                    print(f"{kind:16}{outcomes.total():>9,}  {dict(outcomes.most_common())}")
                print(processes.logged(), end="", flush=True)
    return run.outcomes


async def _in_time(step: Awaitable[Any]) -> Any:
    """A step between the jobs can hang too."""
    return await asyncio.wait_for(step, HANG_SECONDS)


class Run:
    def __init__(self, world: World, seed: int, device: str) -> None:
        self._world, self._processes, self._rng = world, world.processes, random.Random(seed)
        self._kinds = [kind for kind in MIX if kind != "cuda" or ("NVIDIA" in device and find_spec("cuda"))]
        self._weights = list(itertools.accumulate(MIX[kind][0] for kind in self._kinds))
        self.outcomes: dict[str, Counter] = defaultdict(Counter, {kind: Counter() for kind in self._kinds})
        self._usual_seconds: dict[str, float] = {}
        self._samples: dict[str, dict[int, Usage]] = defaultdict(dict)
        self._faults: list[str] = []  # These fail the soak only at its end, so that it shows how they go on.
        self._started, self._start_time = 0, time.monotonic()

    async def run(self, jobs: int, lives: int, restarts: int) -> None:
        asyncio.get_running_loop().set_exception_handler(lambda _, context: self._faults.append(repr(context)))
        signals = itertools.cycle((signal.SIGKILL, signal.SIGTERM))
        restart_jobs = min(_RESTART_JOBS, jobs // lives // (restarts + 1))
        life_jobs = jobs // lives - restarts * restart_jobs
        rounds = min(_ROUNDS, max(1, life_jobs // _LEAST_ROUND_JOBS))
        for _ in range(lives):
            first_job, self._samples["server"] = self._started, {}
            for _ in range(rounds):
                await self._round(-(-life_jobs // rounds), [])
            self._judge("server", first_job)
            if restarts:
                await self._round(restart_jobs, list(itertools.islice(signals, restarts)))
        self._judge("client")
        self._judge("web")
        assert not self._faults, "\n".join(self._faults)
        assert not self._processes.logged(), "the server or the web process logged something"

    async def _round(self, jobs: int, restarts: list[signal.Signals]) -> None:
        """Runs that many jobs, or that many after each restart."""
        world = self._world
        await _in_time(world.fill(self._rng))
        for kind in self._kinds:  # So even the shortest run has every kind, and each has a usual time.
            await self._job(kind, interruptible=False)
        assert self._processes.has_direct_connections(), "no transfer has used the direct port"
        if not restarts:
            await self._load(jobs, self._kill_clients(jobs))
        for how in restarts:
            unnamed = await _in_time(world.client.zeros(1, "u1"))
            await self._load(0, self._restart(how))
            await _in_time(verify_named(world))
            try:
                await _in_time(unnamed.read())
                raise AssertionError("an unnamed tensor outlived its server")
            except NotFound as error:
                assert error.reason == "SERVER_RESTARTED", error
            await self._load(jobs, asyncio.sleep(0))
        await _in_time(verify_named(world))
        await _in_time(self._empty())
        self._sample()

    async def _load(self, jobs: int, fault: Coroutine) -> None:
        """Runs that many jobs, and more until the fault is over."""
        last = self._started + jobs

        async def work() -> None:
            while self._started < last or not faulting.done():
                await self._job(self._rng.choices(self._kinds, cum_weights=self._weights)[0])

        async with asyncio.TaskGroup() as group:
            faulting = group.create_task(fault)
            for _ in range(_IN_FLIGHT):
                group.create_task(work())

    async def _job(self, kind: str, interruptible: bool = True) -> None:
        self._started += 1
        job, usual = Job(self._world, self._rng), self._usual_seconds.get(kind)
        try:
            outcome = await job.run(MIX[kind][1], usual if interruptible and kind not in NEVER_INTERRUPTED else None)
        except Exception as error:
            error.add_note(f"in a job of the kind {kind!r} with {job.options}; outage: {job.met_outage()}")
            raise
        self.outcomes[kind][outcome] += 1
        self._usual_seconds[kind] = job.seconds or usual

    async def _restart(self, how: signal.Signals) -> None:
        await self._reach(self._started + self._rng.randrange(100, 400))
        await self._processes.restart(how)
        self._world.forget_unnamed()
        self.outcomes["restarts"][how.name] += 1

    async def _kill_clients(self, jobs: int) -> None:
        for due in range(self._started, self._started + max(1, jobs - _JOBS_PER_VICTIM), _JOBS_PER_VICTIM):
            await self._reach(due)
            name = self._world.new_name()
            command = sys.executable, "-m", "tests.soak.victim", self._processes.address, name
            victim = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
            try:
                await _in_time(victim.stdout.readline())
                await asyncio.sleep(self._rng.uniform(0, 0.5))
            finally:
                with contextlib.suppress(ProcessLookupError):
                    victim.kill()
                status = await victim.wait()
            assert status == -signal.SIGKILL, "a client failed before it was killed"
            written = await _in_time((await _in_time(self._world.client.get(name))).read())
            assert written.min() == written.max(), "a killed client's write took effect in part"
            self.outcomes["killed clients"]["SIGKILL"] += 1

    async def _reach(self, job: int) -> None:
        while self._started < job:
            await asyncio.sleep(0.02)

    async def _empty(self) -> None:
        """Only names are deleted. The rest must go because its handles were dropped, or its client was killed."""
        world, state_dir, deadline = self._world, self._processes.state_dir, time.monotonic() + _EMPTYING_SECONDS
        world.forget_all()
        while True:
            gc.collect()
            await world.client.delete(await world.client.tensors(PREFIX))  # A cancelled call may yet name a tensor.
            devices = await world.unix_client.devices() + await world.client.devices()
            files = list((state_dir / "segments").iterdir())
            if not files and not any(device.memory_used or device.queued for device in devices):
                break
            assert time.monotonic() < deadline, f"the server did not become empty: {devices[-1]}, {files}"
            await asyncio.sleep(0.2)
        state_bytes = sum(path.stat().st_size for path in state_dir.iterdir())
        assert state_bytes < _EMPTY_STATE_BYTES, f"the empty state directory takes {state_bytes} bytes"

    def _sample(self) -> None:
        watched = {"server": self._processes.server, "client": psutil.Process(), "web": self._processes.web}
        for name, process in watched.items():
            self._samples[name][self._started] = Usage.of(process)
        usage = "; ".join(f"{name} {self._samples[name][self._started]}" for name in watched)
        print(f"{self._started:,} jobs in {time.monotonic() - self._start_time:.0f} s; {usage}", flush=True)

    def _judge(self, name: str, first_job: int = 0) -> None:
        grown = growth(self._samples[name], first_job)
        verdict = "too few jobs to judge growth" if grown is None else "; ".join(grown) or "no growth"
        print(f"the {name}: {verdict}", flush=True)
        self._faults += [f"the {name}'s {each}" for each in grown or ()]
