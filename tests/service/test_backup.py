"""Backups of a state directory, and servers that start on them."""

import asyncio
import itertools
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from clsched.store import backup
from clsched.store.backup import back_up
from clsched_client import Error, connect
from tests.support.arrays import assert_same, noise
from tests.support.servers import command, eventually, running

ARRAY = noise((300, 200))


async def tensors_of(folder, scratch=None):
    """With a scratch folder, the server starts on a copy."""
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
        folder = shutil.copytree(folder, scratch)
    async with running(state_dir=folder) as server:
        return {tensor.name: await tensor.read() for tensor in await (await server.client()).tensors()}


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    for name in found:
        assert_same(found[name], expected[name])


def files_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
async def served(start, tmp_path):
    """A client of a server that has `a`, and a backup of that."""
    client = await (await start(state_dir=tmp_path / "state")).client()
    await client.put(ARRAY, name="a")
    back_up(tmp_path / "state", tmp_path / "copy")
    return client, tmp_path / "state", tmp_path / "copy"


async def test_a_later_backup_copies_only_what_is_new_and_drops_what_has_gone(served):
    client, state, copy = served
    await client.put(ARRAY[:10], name="b")
    (first,) = (copy / "segments").iterdir()
    before = first.stat()
    outcome = await asyncio.to_thread(command, "backup", state, copy)
    assert outcome.stdout == f"{copy}: 2 tensors in 121.1 KiB, of which 3.906 KiB were new\n", outcome.stderr
    assert (first.stat().st_ino, first.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert_equal(await tensors_of(copy), {"a": ARRAY, "b": ARRAY[:10]})

    await (await client.get("a")).delete()
    assert back_up(state, copy) == (1, ARRAY[:10].nbytes, 0)
    assert not first.exists()
    assert_equal(await tensors_of(copy), {"b": ARRAY[:10]})


@pytest.mark.slow
async def test_backups_beside_changes_are_states_that_existed(spawn, tmp_path):
    state, history = tmp_path / "state", [{}]

    async def change(client):
        now = {"movie": ARRAY[:0]}
        movie = await client.zeros((0, 200), ARRAY.dtype, name="movie")
        history.append(dict(now))
        for n in itertools.count():
            data, name = noise((3, 200), seed=n), f"t{n // 4 % 3}"
            if n % 4 == 0:
                await client.put(data, name=name, replace=True)
                now[name] = data
            elif n % 4 == 1:
                movie, now["movie"] = await movie.append(data), np.vstack([now["movie"], data])
            elif n % 4 == 2:
                await movie[:3].write(data)
                now["movie"] = np.vstack([data, now["movie"][3:]])
            elif name == "t1":
                await (await client.get(name)).delete()
                del now[name]
            history.append(dict(now))

    def describe(tensors):
        return {name: array.tobytes() for name, array in tensors.items()}

    async with connect(spawn("--state-dir", state).address) as client:
        changing, taken = asyncio.create_task(change(client)), []
        for number in range(12):
            acknowledged = await eventually(lambda n=number: len(history) > 15 * (n + 1) and len(history))
            await asyncio.to_thread(back_up, state, tmp_path / "copy")
            taken.append((acknowledged, shutil.copytree(tmp_path / "copy", tmp_path / str(number))))
        last = len(history)
        await eventually(lambda: len(history) > last + 1)
        assert not changing.done()
        changing.cancel()
    for acknowledged, folder in taken:
        assert describe(await tensors_of(folder)) in map(describe, history[acknowledged - 1 :])


async def test_a_tensor_that_is_deleted_during_a_backup_is_in_it_and_then_goes(served, monkeypatch):
    (client, state, copy), begun, release, copy_segments = (
        served,
        threading.Event(),
        threading.Event(),
        backup._copy_segments,
    )
    monkeypatch.setattr(
        backup, "_copy_segments", lambda *given: begun.set() or (release.wait() and copy_segments(*given))
    )
    await client.put(ARRAY[::-1], name="a", replace=True)
    taking = asyncio.ensure_future(asyncio.to_thread(back_up, state, copy))
    try:
        await eventually(begun.is_set)
        with pytest.raises(Error, match="another backup is using it"):
            back_up(state, copy)
        await (await client.get("a")).delete()
        await client.zeros(1, "u1", name="later")
    finally:
        release.set()
    await taking
    assert_equal(await tensors_of(copy), {"a": ARRAY[::-1]})
    await eventually(lambda: not any((state / "segments").iterdir()))


@pytest.mark.parametrize("is_first", [False, True])
async def test_a_backup_that_is_cut_off_at_any_step_leaves_a_whole_one(served, tmp_path, monkeypatch, is_first):
    """Each step is a rename or a deletion. What a kill before it would leave is copied aside."""
    (client, state, copy), moments = served, []
    await client.put(ARRAY[1:], name="a", replace=True)
    if is_first:
        shutil.rmtree(copy)

    def watched(call):
        def step(*given, **options):
            moments.append(shutil.copytree(copy, tmp_path / f"moment {len(moments)}"))
            return call(*given, **options)

        return lambda path, *rest, **options: (step if copy in path.parents else call)(path, *rest, **options)

    with monkeypatch.context() as patch:
        for name in "replace", "unlink":
            patch.setattr(Path, name, watched(getattr(Path, name)))
        back_up(state, copy)
    assert len(moments) >= 6
    for moment in moments:
        if not is_first:
            found = (await tensors_of(moment, tmp_path / "scratch"))["a"]
            assert_same(found, ARRAY[-len(found) :])
        back_up(state, moment)
        assert {file.name for file in (moment / "segments").iterdir()} == {
            f.name for f in (copy / "segments").iterdir()
        }
    assert_equal(await tensors_of(moments[len(moments) // 2]), {"a": ARRAY[1:]})


async def test_an_older_state_never_replaces_a_later_one(served, tmp_path):
    client, state, older = served
    await client.put(ARRAY, name="b")
    back_up(state, later := tmp_path / "later")
    for _ in range(3):
        with pytest.raises(Error, match="has changes that this directory lacks"):
            back_up(older, later)
        async with running(state_dir=older) as restored:
            await (await restored.client()).put(ARRAY[:1], name="c", replace=True)
    assert_equal(await tensors_of(later), {"a": ARRAY, "b": ARRAY})


async def test_verify_mends_a_damaged_backup(served):
    _, state, copy = served
    assert back_up(state, copy, verify=True).copied_bytes == 0
    (file,) = (copy / "segments").iterdir()
    file.write_bytes(file.read_bytes()[::-1])
    assert (await asyncio.to_thread(command, "backup", state, copy, "--verify")).returncode == 0
    assert_equal(await tensors_of(copy), {"a": ARRAY})


async def test_a_folder_that_holds_something_else_is_refused_and_stays_as_it_is(served, tmp_path):
    (_, state, copy), notes = served, tmp_path / "notes"
    notes.mkdir()
    (notes / "thesis.txt").write_text("x")
    await tensors_of(other := tmp_path / "other")
    back_up(other, tmp_path / "of other")
    async with running(state_dir=copy) as server:
        with pytest.raises(Error, match="a server or another backup is using it"):
            back_up(state, copy)
        await (await server.client()).put(ARRAY, name="only here")
    for dest, cause in (
        (notes, "holds something else"),
        (notes / "thesis.txt", "not a folder"),
        (other, "holds something else"),
        (tmp_path / "of other", "another state directory"),
        (copy, "a server has changed it"),
        (state, "lies in the state directory"),
        (state / "inner", "lies in the state directory"),
    ):
        before = files_of(tmp_path)
        with pytest.raises(Error, match=cause):
            back_up(state, dest)
        assert files_of(tmp_path) == before
    with pytest.raises(Error, match="--state-dir"):
        back_up(notes, tmp_path / "new")


@pytest.mark.parametrize("damage", ["flipped", "missing", "old catalog"])
async def test_damage_never_replaces_a_good_backup(tmp_path, damage):
    state, copy = tmp_path / "state", tmp_path / "copy"
    for data in ARRAY, ARRAY[1:]:
        async with running(state_dir=state) as server:
            await (await server.client()).put(data, name="a", replace=True)
            await eventually(lambda: len(list((state / "segments").iterdir())) == 1)
        if data is ARRAY:
            back_up(state, copy)
    (segment,) = (state / "segments").iterdir()
    if damage == "flipped":
        segment.write_bytes(b"\0" * 8 + segment.read_bytes()[8:])
    elif damage == "missing":
        segment.unlink()
    else:
        shutil.copy(copy / "catalog.sqlite", state)
    with pytest.raises(Error, match="lacks changes" if damage == "old catalog" else "tensor 'a': its stored data is"):
        back_up(state, copy)
    assert_equal(await tensors_of(copy), {"a": ARRAY})


@pytest.mark.parametrize("version", [1, 2])
async def test_a_directory_of_each_format_is_backed_up_as_it_is(tmp_path, version):
    state = shutil.copytree(Path(__file__).parents[1] / f"state-format-{version}", tmp_path / "state")
    before = files_of(state)
    for _ in range(2):
        assert back_up(state, tmp_path / "copy").tensors
    assert files_of(state) == before
    assert (tmp_path / "copy/FORMAT").read_bytes() == (state / "FORMAT").read_bytes()
    assert {f.name: f.read_bytes() for f in (tmp_path / "copy/segments").iterdir()} == {
        f.name: f.read_bytes() for f in (state / "segments").iterdir()
    }
    async with running(state_dir=tmp_path / "copy") as copied, running(state_dir=state) as original:
        assert len(copied.engine.store) == len(original.engine.store) > 0
