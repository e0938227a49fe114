"""Kills a server with a state directory in the middle of changes, again and again, and checks what is left."""

import asyncio
import random
import tempfile
from pathlib import Path

import numpy as np

from clsched_client import Client, Error, connect
from tests.support.arrays import noise
from tests.support.processes import server

Group = dict[str, np.ndarray]

_WRITERS, _COLUMNS = 3, 3000


class Writer:
    """Changes the two tensors under its own prefix, one call at a time."""

    def __init__(self, prefix: str, rng: random.Random) -> None:
        self.prefix, self._rng = prefix, rng
        self.acknowledged: Group = {}
        self.attempted: Group = {}
        """What the group is if the last call took effect."""
        self.changes = 0

    async def run(self, client: Client) -> None:
        while True:
            await self._change(client)
            self.acknowledged, self.changes = self.attempted, self.changes + 1

    async def verify(self, client: Client) -> None:
        found = await client.read(
            {each.name.removeprefix(self.prefix): each for each in await client.tensors(self.prefix)}
        )
        for model in (self.acknowledged, self.attempted):
            if found.keys() == model.keys() and all(np.array_equal(found[key], model[key]) for key in model):
                self.acknowledged = self.attempted = model
                return
        raise AssertionError(f"{self.prefix} is neither as it was acknowledged nor as it was to become")

    async def _change(self, client: Client) -> None:
        rng, group = self._rng, self.acknowledged
        key, kind = rng.choice("ab"), rng.choice(["put", "group", "delete", *["write", "append"] * 3])
        if kind == "group":
            self.attempted = {each: self._rows(rng.choice([1, 30, 400])) for each in "ab"}
            tensors = {each: client.tensor(array) for each, array in self.attempted.items()}
            await client.keep(tensors, prefix=self.prefix, replace=True)
        elif kind == "put" or key not in group:
            self.attempted = group | {key: self._rows(rng.choice([1, 30, 400]))}
            await client.put(self.attempted[key], name=self.prefix + key, replace=True)
        elif kind == "delete":
            tensors = await client.tensors(self.prefix)
            self.attempted = {}
            await client.delete(tensors)
        elif kind == "append":
            tensor, rows = await client.get(self.prefix + key), self._rows(rng.choice([1, 20]))
            self.attempted = group | {key: np.concatenate([group[key], rows])}
            await tensor.append(rows)
        else:
            tensor, changed = await client.get(self.prefix + key), group[key].copy()
            index = np.s_[rng.randrange(len(changed)) :: rng.choice([1, 7]), rng.randrange(_COLUMNS) :]
            changed[index] = noise(changed[index].shape, changed.dtype, rng.getrandbits(32))
            self.attempted = group | {key: changed}
            await tensor[index].write(changed[index])

    def _rows(self, count: int) -> np.ndarray:
        return noise((count, _COLUMNS), np.uint16, self._rng.getrandbits(32))


async def survive(folder: Path, kills: int, seed: int = 0) -> tuple[int, int]:
    """Gives how many changes were acknowledged, and how many a kill interrupted."""
    rng = random.Random(seed)
    writers, interrupted = [Writer(f"{n}/", random.Random(rng.random())) for n in range(_WRITERS)], 0
    for left in range(kills, -1, -1):
        with server("--state-dir", str(folder), "--memory", "64MiB") as served:
            async with connect(served.address) as client:
                for writer in writers:
                    await writer.verify(client)
                if not left:
                    await client.delete(await client.tensors())
                    break
                tasks = [asyncio.create_task(writer.run(client)) for writer in writers]
                enough = sum(writer.changes for writer in writers) + rng.randrange(1, 30)
                while sum(writer.changes for writer in writers) < enough and not any(task.done() for task in tasks):
                    await asyncio.sleep(0.005)
                await asyncio.sleep(rng.uniform(0, 0.02))
                for task in tasks:
                    if task.done():
                        task.result()
                served.process.kill()
                await asyncio.wait(tasks, timeout=0.1)  # Answers that were on their way still count.
                for task in tasks:
                    task.cancel()
                for outcome in await asyncio.gather(*tasks, return_exceptions=True):
                    if not isinstance(outcome, Error | asyncio.CancelledError):
                        raise outcome
                interrupted += sum(writer.attempted is not writer.acknowledged for writer in writers)
    if leftovers := list((folder / "segments").iterdir()):
        raise AssertionError(f"{len(leftovers)} files outlived their tensors")
    return sum(writer.changes for writer in writers), interrupted


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        acknowledged, interrupted = asyncio.run(survive(Path(name), kills=300))
    print(f"Nothing was lost: {acknowledged} changes were acknowledged, and {interrupted} interrupted.")
