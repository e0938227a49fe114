"""Whatever the disk does, nothing that was acknowledged is lost, and no file is left behind for good."""

import asyncio
import contextlib
import errno
import gc
import json
import random
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest

from clsched.limits import MIB
from clsched_client import Error, Internal, InvalidArgument, ResourceExhausted, connect
from tests.support.arrays import assert_same, noise
from tests.support.failing_disk import Disk, Fault
from tests.support.servers import ServerProcess, eventually, running

OLD, NEW, OTHER = (noise((6, 50), seed=seed) for seed in range(3))
BEFORE = {"t": OLD, "other": OTHER}
CHANGES = {
    "put": (lambda client, t: client.put(NEW, name="u"), BEFORE | {"u": NEW}),
    "replace": (lambda client, t: client.put(NEW, name="t", replace=True), BEFORE | {"t": NEW}),
    "write": (lambda client, t: t.write(NEW), BEFORE | {"t": NEW}),
    "append": (lambda client, t: t.append(NEW), BEFORE | {"t": np.concatenate([OLD, NEW])}),
    "delete": (lambda client, t: t.delete(), {"other": OTHER}),
}
MANNERS = [(errno.EIO, False, False), (errno.ENOSPC, False, True), (errno.EIO, True, False), (errno.EIO, True, True)]


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def disk(state):
    """Files must go when their last user does, and not when the garbage collector comes by."""
    gc.disable()
    with Disk(state).installed() as disk:
        yield disk
    gc.enable()


@contextlib.asynccontextmanager
async def session(state):
    async with running(state_dir=state, memory=16 * MIB) as server:
        yield await server.client()


def files(state):
    return sorted(file.name for file in (state / "segments").iterdir())


async def held(client):
    arrays = await client.read({tensor.name: tensor for tensor in await client.tensors()})
    return {name: array.tolist() for name, array in arrays.items()}


async def outcomes(client, change, arm):
    """Makes the change on a disk that may fail, and gives the states that its answer allows."""
    await client.put(OTHER, name="other", replace=True)
    tensor, (call, after) = await client.put(OLD, name="t", replace=True), CHANGES[change]
    arm()
    try:
        await call(client, tensor)
        allowed = [after]
    except Error as error:
        assert error.reason in ("DISK_FULL", "DISK_FAILED", "OUTCOME_UNKNOWN")
        allowed = [BEFORE, after] if error.reason == "OUTCOME_UNKNOWN" else [BEFORE]
    return [{name: array.tolist() for name, array in each.items()} for each in allowed]


async def assert_recovers(state, allowed):
    async with session(state) as client:
        assert await held(client) in allowed
        await client.delete(await client.tensors())
    assert not files(state)


async def fail_each_step(disk, tmp_path, change, manners):
    async with running(state_dir=disk.folder, memory=16 * MIB) as server:
        client = await server.client()
        await outcomes(client, change, lambda: disk.arm(None))
        kinds, step = set(disk.calls), 0
        while step <= len(disk.calls):  # Settling after a failure takes further calls, which fail in their turn.
            for manner in manners(step):
                await client.delete(await client.tensors())
                await eventually(lambda: not files(disk.folder))
                fault = Fault(step, *manner)
                allowed = await outcomes(client, change, lambda fault=fault: disk.arm(fault))
                assert await held(client) in allowed, fault
                await eventually(server.engine.store.state.folder.unwanted.empty)
                image, disk.fault = disk.image(tmp_path / f"{fault}"), None
                await assert_recovers(image, allowed)
                shutil.rmtree(image)
            step += 1
    assert kinds >= {"SQLite's write", "SQLite's sync", "replace", "fsync"} | (
        {"write"} if change != "delete" else set()
    )


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
async def test_a_call_fails_at_each_step_in_some_manner(disk, tmp_path, change):
    await fail_each_step(disk, tmp_path, change, lambda step: [random.Random(f"{change}{step}").choice(MANNERS)])


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
async def test_a_call_fails_at_each_step_in_every_manner(disk, tmp_path, change):
    await fail_each_step(disk, tmp_path, change, lambda step: MANNERS)


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("seed", range(4))
async def test_a_server_is_killed_after_a_call_has_failed(state, tmp_path, change, seed):
    rng, file = random.Random(f"{change}{seed}"), tmp_path / "fault"
    fault = Fault(rng.randrange(6 * seed, 6 * seed + 6), *rng.choice(MANNERS))
    environment = {"CLSCHED_STATE_DIR": str(state), "FAULT_FILE": str(file)}
    with ServerProcess(module="tests.support.failing_disk", env=environment) as server:
        async with connect(server.address) as client:
            allowed = await outcomes(client, change, lambda: file.write_text(json.dumps(fault)))
            server.process.kill()
    await assert_recovers(state, allowed)


async def test_refused_and_cancelled_changes_leave_no_files(disk, state):
    large = noise((40, 500, 600))
    async with session(state) as client:
        tensor = await client.put(large[:2], name="t")
        before, disk.capacity = files(state), disk.used() + MIB
        for call in (
            lambda: client.put(large, name="u"),
            lambda: client.put(large[:9], name="t", replace=True),
            lambda: client.keep({key: client.tensor(large[:1]) for key in "abc"}, prefix="g/"),
            lambda: tensor.append(large[:9]),
            lambda: tensor.write(large[:2]),
        ):
            with pytest.raises(ResourceExhausted, match="is full"):
                await call()
            await eventually(lambda: files(state) == before)
        disk.capacity = None
        putting = asyncio.ensure_future(client.put(large, name="u"))
        await eventually(lambda: files(state) != before)
        putting.cancel()
        await eventually(lambda: files(state) == before)
        await tensor.delete()
        await eventually(lambda: not files(state))


@pytest.mark.parametrize("killed", [False, True])
async def test_with_no_byte_free_a_server_starts_reads_and_deletes(disk, state, tmp_path, killed):
    async with session(state) as client:
        await client.keep({str(n): client.tensor(OLD + n) for n in range(60)}, prefix="", attrs={"note": "x" * 50000})
        await client.put(OLD, name="brief", ttl=1000)
        image = disk.image(tmp_path / "image")
    if killed:
        shutil.rmtree(state)
        image.rename(state)
    disk.fill()
    async with session(state) as client:
        assert_same(await (await client.get("7")).read(), OLD + 7)
        with pytest.raises(ResourceExhausted, match="is full"):
            await client.put(NEW, name="new")
        for tensors in ([await client.get("7")], await client.tensors("1"), await client.tensors()):
            disk.fill()
            await client.delete(tensors)
        await eventually(lambda: not files(state))
        assert_same(await (await client.put(NEW, name="new")).read(), NEW)


def damage_log(state, older):
    log = state / "catalog.sqlite-wal"
    log.write_bytes(bytes(64) + log.read_bytes()[64:])


def cut_log(state, older):
    log = state / "catalog.sqlite-wal"
    log.write_bytes(log.read_bytes()[:-1])


def remove_log(state, older):
    (state / "catalog.sqlite-wal").unlink()


def restore_catalog(state, older):
    remove_log(state, older)
    shutil.copy(older / "catalog.sqlite", state)


def restore_over(state, older):
    remove_log(state, older)
    shutil.copytree(older, state, dirs_exist_ok=True)


@pytest.mark.slow
@pytest.mark.parametrize("mishap", [damage_log, cut_log, remove_log, restore_catalog, restore_over])
async def test_a_catalog_that_has_lost_changes_is_refused_and_then_costs_no_file(disk, state, tmp_path, mishap, caplog):
    async with session(state) as client:
        await client.put(OLD, name="old")
    older = disk.image(tmp_path / "older")
    async with session(state) as client:
        await client.put(NEW, name="new")
        latest, harmed = disk.image(tmp_path / "latest"), disk.image(tmp_path / "harmed")
    mishap(harmed, older)
    logs = [log.read_bytes() for log in harmed.glob("*-wal")]
    with pytest.raises(InvalidArgument, match=r"lacks changes that were acknowledged.* delete the receipt"):
        await session(harmed).__aenter__()
    assert (files(harmed), [log.read_bytes() for log in harmed.glob("*-wal")]) == (files(latest), logs)

    for receipt in harmed.glob("commit-*"):
        receipt.unlink()
    for _ in range(2):
        async with session(harmed) as client:
            assert await held(client) == {"old": OLD.tolist()}
    (aside,) = harmed.glob("segments/*.unlisted")
    assert (aside.read_bytes().startswith(NEW.tobytes()), "set aside" in caplog.text) == (True, True)

    for file in [*harmed.glob("commit-*"), *harmed.glob("catalog*")]:
        file.unlink()
    for file in latest.glob("catalog*"):
        shutil.copy(file, harmed)
    await assert_recovers(harmed, [{"old": OLD.tolist(), "new": NEW.tolist()}])


@pytest.mark.parametrize("tables", [["tensors"], ["segments"], ["tensors", "segments"]])
async def test_rows_that_the_catalog_has_lost_cost_no_file(state, tables):
    async with session(state) as client:
        await client.put(OLD, name="t")
    with contextlib.closing(sqlite3.connect(state / "catalog.sqlite")) as catalog, catalog:
        for table in tables:
            catalog.execute(f"DELETE FROM {table}")
    if len(tables) == 2:  # No damaged entry explains the loss, as when an older catalog lies under a newer log.
        with pytest.raises(InvalidArgument, match="does not have the tensors"):
            await session(state).__aenter__()
        next(state.glob("commit-*")).unlink()
    for _ in range(2):
        async with session(state):
            (file,) = (state / "segments").iterdir()
            assert file.read_bytes().startswith(OLD.tobytes())


@pytest.mark.parametrize("count", [3, 42, 60])
async def test_an_older_catalog_under_the_current_log_costs_no_file(disk, state, tmp_path, count):
    async with session(state) as client:
        await client.put(OLD, name="scan")
        for number in range(count):
            await client.zeros(1, "u1", name=str(number))
    older = disk.image(tmp_path / "older")
    async with session(state) as client:
        await client.put(NEW, name="scan", replace=True)
    async with session(state) as client:
        await (await client.get("1")).delete()
        harmed = disk.image(tmp_path / "harmed")
    shutil.copy(older / "catalog.sqlite", harmed)
    with contextlib.suppress(InvalidArgument, Internal):
        async with session(harmed):
            pass
    assert [file.read_bytes().startswith(NEW.tobytes()) for file in harmed.glob("segments/*")] == [True]


async def test_what_format_1_does_not_list_is_set_aside(state):
    shutil.copytree(Path(__file__).parents[1] / "state-format-1", state)
    (stray := state / "segments" / ("0" * 32)).write_bytes(b"perhaps acknowledged")
    async with session(state) as client:
        assert len(await client.tensors()) == 6
    assert stray.with_suffix(".unlisted").read_bytes() == b"perhaps acknowledged"


async def test_errors_name_the_tensor_behind_a_copy(state):
    async with session(state) as client:
        await client.put(noise((40, 500, 600)), name="group/volume")
    for file in (state / "segments").iterdir():
        file.write_bytes(b"damaged" + file.read_bytes()[7:])
    async with session(state) as client:
        tensor = await client.get("group/volume")
        copy = (await client.snapshot("group/"))["volume"]
        for each in (tensor, copy, copy[0], (await copy.keep())[0]):
            with pytest.raises(Internal, match="tensor 'group/volume': its stored data is damaged"):
                await each.read()
