"""python -m benchmarks.fuzz [REQUESTS] [--seed N]

Every answer must be a typed error that is not INTERNAL, or a result that equals NumPy's.
"""

import argparse
import asyncio
import contextlib
import random
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import grpc
import numpy as np

from benchmarks.fuzz import oracle
from benchmarks.fuzz.requests import FILES, RESIDENT, garble, plausible_job, plausible_keep, spoil
from benchmarks.harness import Served, noise, report, server
from clsched.limits import format_size
from clsched.wire import CLIENT_HEADER, SERVICE
from clsched.wire import clsched_pb2 as pb
from clsched_client import connect

FLAGS = ("--memory", "64MiB", "--shared-memory", "--limit", "stall_seconds=1", "--limit", "tenant_tensors=64")

_METHODS = pb.DESCRIPTOR.services_by_name["SchedulerService"].methods_by_name
_WEIGHTS = dict.fromkeys(_METHODS, 1) | {"Run": 50, "Validate": 5, "Upload": 5, "Download": 5, "Pipeline": 5}
_WEIGHTS |= {"Snapshot": 3, "NameTensors": 3}
_UNTYPED = (grpc.StatusCode.UNKNOWN, grpc.StatusCode.INTERNAL)


def make_request(name: str, rng: random.Random) -> bytes:
    request = getattr(pb, f"{name}Request")()
    if name == "Pipeline":
        request.jobs.extend(plausible_job(rng) for _ in range(3))
    elif hasattr(request, "job"):
        request.job.CopyFrom(plausible_job(rng))
    elif name == "NameTensors":
        for _ in range(rng.randrange(3)):
            request.namings.add(source={"name": RESIDENT}, keep=plausible_keep(rng))
    elif name == "InspectFile":
        request.path = rng.choice(FILES)
    elif hasattr(request, "prefix"):
        request.prefix = RESIDENT[: rng.randrange(5)]
    for _ in range(rng.choice((0, 1, 1, 2, 4))):
        spoil(request, rng)
    raw = request.SerializeToString()
    return garble(raw, rng) if rng.random() < 0.15 else raw


async def fuzz(served: Served, count: int, seed: int, sample: Callable[[int], None] = lambda done: None) -> Counter:
    rng, outcomes, numbers = random.Random(seed), Counter(), iter(range(1, count + 1))
    resident = noise((4, 6, 2), "u2", seed)
    async with connect(served.address) as client, grpc.aio.insecure_channel(served.address) as channel:
        await client.put(resident, name=RESIDENT, replace=True)

        async def send(name: str, raw: bytes, metadata: list[tuple[str, str]]) -> str:
            try:
                call = channel.unary_stream(f"/{SERVICE}/{name}")(raw, metadata=metadata, timeout=60)
                replies = [reply async for reply in call]
            except grpc.aio.AioRpcError as error:
                if error.code() in _UNTYPED or not error.trailing_metadata():
                    raise SystemExit(f"{name} gave {error.code()} {error.details()} for {raw!r}") from None
                return error.code().name
            if name == "Pipeline" and any(b"INTERNAL" in reply for reply in replies):
                raise SystemExit(f"a job failed with INTERNAL in {raw!r}")
            if name == "Run":
                job, outputs = pb.RunRequest.FromString(raw).job, pb.RunResponse.FromString(replies[0]).result.outputs
                with contextlib.suppress(oracle.Unknown):
                    for output, expected in zip(outputs, oracle.evaluate(job, resident), strict=True):
                        data = expected.tobytes() * (not output.HasField("kept"))
                        if (tuple(output.info.shape), output.data) != (expected.shape, data):
                            raise SystemExit(f"a wrong result for {job}")
                    return "equal to NumPy"
            return "OK"

        async def work(worker: int) -> None:
            for number in numbers:
                (name,) = rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
                raw = make_request(name, rng)
                if RESIDENT.encode() in raw and (
                    name == "DeleteTensors" or b"\x18\x01" in raw.partition(RESIDENT.encode())[2][:2]
                ):
                    raw = b""  # the oracle's copy of the resident tensor must stay true
                outcomes[await send(name, raw, [(CLIENT_HEADER, f"fuzz{worker}")] * (number % 2))] += 1
                sample(number)

        await asyncio.gather(*map(work, range(8)))
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("requests", type=int, nargs="?", default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, server(*FLAGS, "--data-root", root) as served:
        np.save(Path(root, FILES[0]), noise((4, 6, 2), "u2").T)
        np.savez(Path(root, FILES[1]), a=noise((2, 2, 2), "u1"), text="a")

        def sample(done: int) -> None:
            if done % max(1, args.requests // 10) == 0:
                report(f"the server after {done} requests", format_size(served.process.memory_info().rss))

        print(dict(asyncio.run(fuzz(served, args.requests, args.seed, sample))))
