"""Folders that other processes change while they are listed."""

import contextlib
import itertools
import os
import shutil
from functools import partial

import pytest
import zarr

from clsched.device.caches import trim_folder
from clsched.formats.writers import FileDraft, check_place, publishing


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def programs(root, names):
    """Each is older than the one before it."""
    for age, name in enumerate(names):
        (folder := root / "prefix" / name / "kernel").mkdir(parents=True)
        for path in (folder / "code", folder.parent / "program"):
            path.write_bytes(bytes(100_000))
        for path in (folder.parent, *folder.parent.rglob("*")):
            os.utime(path, (1000 - age, 1000 - age))


def pyramid(place, levels):
    """It takes the place of any other."""
    with contextlib.closing(draft := FileDraft(place)):
        datasets = [{"path": str(level)} for level in range(levels)]
        group = zarr.create_group(draft.path, attributes={"ome": {"multiscales": [{"datasets": datasets}]}})
        for level in range(levels):
            group.create_array(str(level), shape=(1,), dtype="u1")[:] = 1
        draft.publish(replace=True)


def at_each_listing(root, make, change, call):
    """Yields a folder for each listing that `call` makes in it. The folder was changed just before that listing."""
    scandir = os.scandir
    for moment in itertools.count():
        make(folder := root / str(moment))
        listings = itertools.count()

        def late(path, moment=moment, folder=folder, listings=listings):
            if next(listings) == moment:
                change(folder)
            return scandir(path)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "scandir", late)
            call(folder)
        if next(listings) <= moment:
            assert moment > 1
            return
        yield folder


def deleting(name):
    return lambda folder: shutil.rmtree(folder / name, ignore_errors=True)


def test_the_cache_on_disk_loses_its_oldest_programs(tmp_path):
    programs(tmp_path, "abcd")
    trim_folder(tmp_path, 450_000, before=2000)
    assert names_in(tmp_path / "prefix") == ["a", "b"]
    trim_folder(tmp_path, 0, before=1000)
    assert names_in(tmp_path / "prefix") == ["a"]


def test_the_cache_is_trimmed_although_another_process_trims_it_too(tmp_path):
    make, trim = partial(programs, names="abcd"), partial(trim_folder, most_bytes=450_000, before=2000)
    for folder in at_each_listing(tmp_path, make, deleting("prefix/d"), trim):
        assert names_in(folder / "prefix") == ["a", "b"]


def test_a_program_stays_if_a_build_takes_it_up_during_the_trim(tmp_path, monkeypatch):
    programs(tmp_path, "abcd")
    rmtree = shutil.rmtree

    def beside_a_build(path, **options):
        (tmp_path / "prefix/c/last_accessed").touch()
        rmtree(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", beside_a_build)
        trim_folder(tmp_path, 450_000, before=2000)
    assert names_in(tmp_path / "prefix") == ["a", "c"]


@pytest.mark.parametrize(("old", "new"), [(3, 1), (1, 3)])
def test_a_store_may_be_replaced_although_another_save_is_replacing_it(tmp_path, old, new):
    check = partial(check_place, is_store=True, replace=True)
    for folder in at_each_listing(tmp_path, partial(pyramid, levels=old), partial(pyramid, levels=new), check):
        assert len(names_in(folder)) == 1 + new


def test_a_draft_that_may_replace_does_so_although_another_has_just_taken_the_name(tmp_path, monkeypatch):
    place, renamed = tmp_path / "a.npy", publishing._renamed

    def late(*arguments):
        place.write_text("theirs")
        return renamed(*arguments)

    monkeypatch.setattr(publishing, "_renamed", late)
    with contextlib.closing(draft := FileDraft(place)):
        draft.path.write_text("mine")
        draft.publish(replace=True)
    assert place.read_text() == "mine"


def test_an_abandoned_draft_goes_although_another_save_is_deleting_it(tmp_path):
    def make(folder):
        (folder / ".clsched-old/partial").mkdir(parents=True)
        (folder / ".clsched-old/lock").touch()

    for folder in at_each_listing(
        tmp_path, make, deleting(".clsched-old"), lambda root: FileDraft(root / "a.npy").close()
    ):
        assert not names_in(folder)
