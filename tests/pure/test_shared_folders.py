"""Folders that other processes change while they are listed."""

import contextlib
import errno
import itertools
import os
import shutil
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import zarr

from clsched.device.caches import trim_folder
from clsched.errors import AlreadyExists, InvalidArgument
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


def written(path, text, is_store):
    if is_store:
        path.mkdir()
    (path / "zarr.json" if is_store else path).write_text(text)


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("is_store", [False, True])
def test_without_flags_for_renames_only_a_draft_that_may_replace_does_so(tmp_path, monkeypatch, is_store, replace):
    """As on NFS. Another save takes the name just after this one has found it free."""
    place, lexists, looks = tmp_path / "a", os.path.lexists, itertools.count()

    def outdated(path):
        found = lexists(path)
        if not next(looks):
            written(place, "theirs", is_store)
        return found

    monkeypatch.setattr(publishing, "_renamed", lambda *_: False)
    with contextlib.closing(draft := FileDraft(place)):
        written(draft.path, "mine", is_store)
        monkeypatch.setattr(os.path, "lexists", outdated)
        with contextlib.nullcontext() if replace else pytest.raises(AlreadyExists):
            draft.publish(replace=replace)
    assert (place / "zarr.json" if is_store else place).read_text() == ("mine" if replace else "theirs")
    assert names_in(tmp_path) == ["a"]


@pytest.fixture
def draft(tmp_path, monkeypatch):
    """It is for the name a, on a file system whose renames have no flags."""
    monkeypatch.setattr(publishing, "_renamed", lambda *_: False)
    with contextlib.closing(made := FileDraft(tmp_path / "a")):
        yield made


@pytest.mark.parametrize(("code", "is_made"), [(errno.EPERM, False), (errno.EEXIST, True), (errno.EIO, False)])
def test_a_file_is_published_without_links_or_with_a_lost_reply_but_not_after_an_error(
    tmp_path, monkeypatch, draft, code, is_made
):
    def link(target, source):
        if is_made:
            os.link(source, target)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "hardlink_to", link)
    draft.path.write_text("mine")
    with pytest.raises(OSError, match="Input/output") if code == errno.EIO else contextlib.nullcontext():
        draft.publish(replace=False)
    draft.close()
    assert [path.read_text() for path in tmp_path.iterdir()] == ([] if code == errno.EIO else ["mine"])


def while_the_place_is_free(monkeypatch, place, intrude):
    """It happens once, just before a folder is renamed to the place."""
    rename = os.rename

    def late(source, target):
        if target == place:
            monkeypatch.setattr(os, "rename", rename)
            intrude()
        rename(source, target)

    monkeypatch.setattr(os, "rename", late)


@pytest.mark.parametrize("is_link", [False, True])
def test_a_store_that_came_while_the_old_one_stood_aside_is_replaced_too(tmp_path, monkeypatch, draft, is_link):
    place = tmp_path / "a"
    written(tmp_path / "linked" if is_link else place, "old", is_store=True)
    if is_link:
        place.symlink_to("linked")
    written(draft.path, "mine", is_store=True)
    while_the_place_is_free(monkeypatch, place, partial(written, place, "theirs", is_store=True))
    draft.publish(replace=True)
    draft.close()
    assert [path.read_text() for path in sorted(tmp_path.glob("*/zarr.json"))] == ["mine"] + ["old"] * is_link
    assert len(names_in(tmp_path)) == 1 + is_link


def test_a_folder_that_came_while_the_old_store_stood_aside_stays(tmp_path, monkeypatch, draft):
    written(place := tmp_path / "a", "old", is_store=True)
    written(draft.path, "mine", is_store=True)
    while_the_place_is_free(monkeypatch, place, partial((place / "thesis").mkdir, parents=True))
    with pytest.raises(InvalidArgument, match="not a Zarr store"):
        draft.publish(replace=True)
    draft.close()
    assert names_in(place) == ["thesis"]
    assert [path.read_text() for path in tmp_path.glob("*/zarr.json")] == ["old"]


def test_the_old_store_comes_back_if_the_new_one_cannot_take_its_place(tmp_path, monkeypatch, draft):
    written(place := tmp_path / "a", "old", is_store=True)
    written(draft.path, "mine", is_store=True)
    while_the_place_is_free(monkeypatch, place, Mock(side_effect=OSError(errno.ENOSPC, "full")))
    with pytest.raises(OSError, match="full"):
        draft.publish(replace=True)
    draft.close()
    assert (names_in(tmp_path), (place / "zarr.json").read_text()) == (["a"], "old")


def test_an_abandoned_draft_goes_although_another_save_is_deleting_it(tmp_path):
    def make(folder):
        (folder / ".clsched-old/partial").mkdir(parents=True)
        (folder / ".clsched-old/lock").touch()

    for folder in at_each_listing(
        tmp_path, make, deleting(".clsched-old"), lambda root: FileDraft(root / "a.npy").close()
    ):
        assert not names_in(folder)
