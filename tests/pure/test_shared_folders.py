"""Folders that other processes change while they are listed."""

import itertools
import os
import shutil

import pytest
import zarr

from clsched.device.caches import trim_folder
from clsched.errors import InvalidArgument
from clsched.formats.writers import FileDraft, check_place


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


def at_each_listing(root, make, victim, call):
    """Yields a folder for each listing that `call` makes of it, in which the victim was deleted just before that."""
    scandir = os.scandir
    for moment in itertools.count():
        make(folder := root / str(moment))
        listings = itertools.count()

        def late(path, moment=moment, folder=folder, listings=listings):
            if next(listings) == moment:
                shutil.rmtree(folder / victim, ignore_errors=True)
            return scandir(path)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "scandir", late)
            call(folder)
        if next(listings) <= moment:
            assert moment > 1
            return
        yield folder


def test_the_cache_on_disk_loses_its_oldest_programs(tmp_path):
    programs(tmp_path, "abcd")
    trim_folder(tmp_path, 450_000, before=2000)
    assert names_in(tmp_path / "prefix") == ["a", "b"]
    trim_folder(tmp_path, 0, before=1000)
    assert names_in(tmp_path / "prefix") == ["a"]


def test_the_cache_is_trimmed_although_another_process_trims_it_too(tmp_path):
    for folder in at_each_listing(
        tmp_path, lambda root: programs(root, "abcd"), "prefix/d", lambda root: trim_folder(root, 450_000, before=2000)
    ):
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


def test_a_store_may_be_replaced_although_another_save_is_replacing_it(tmp_path):
    def make(folder):
        zarr.create_array(folder, shape=(2, 2), chunks=(1, 1), dtype="u1")[:] = 1

    def check(place):
        check_place(place, is_store=True, replace=True)
        (place / "notes.txt").touch()
        with pytest.raises(InvalidArgument, match="also holds 'notes"):
            check_place(place, is_store=True, replace=True)

    for folder in at_each_listing(tmp_path, make, "c/1", check):
        assert names_in(folder / "c") == ["0"]


def test_an_abandoned_draft_goes_although_another_save_is_deleting_it(tmp_path):
    def make(folder):
        (folder / ".clsched-old/partial").mkdir(parents=True)
        (folder / ".clsched-old/lock").touch()

    for folder in at_each_listing(tmp_path, make, ".clsched-old", lambda root: FileDraft(root / "a.npy").close()):
        assert not names_in(folder)
