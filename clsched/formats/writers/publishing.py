"""How an output takes its name, whole or not at all. Until then it lies in a hidden folder beside its place."""

import contextlib
import ctypes
import errno
import fcntl
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from clsched.errors import AlreadyExists, InvalidArgument, brief
from clsched.flushing import sync_path
from clsched.formats.reader import MAX_HEADER_BYTES
from clsched.formats.zarr import MARKERS

T = TypeVar("T")

_PREFIX, _LOCK = ".clsched-", "lock"
_OF_A_STORE = re.compile(r"c?[0-9.]*|\..*|zarr\.json|METADATA\.ome\.xml")
_NO_REPLACE, _EXCHANGE, _HERE = 1, 2, -100  # Of Linux's renameat2.
_REPLACE_ATTEMPTS = 32


class FileDraft:
    """Close it whatever happens. What a killed process has left goes when the next draft is made beside it."""

    def __init__(self, place: Path) -> None:
        for lock in place.parent.glob(f"{_PREFIX}*/{_LOCK}"):
            with (
                contextlib.suppress(OSError),
                os.fdopen(os.open(lock, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)) as file,
            ):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(lock.parent)
        self._place, self._folder = place, Path(tempfile.mkdtemp(prefix=_PREFIX, dir=place.parent))
        self.path, self.spool = self._folder / "partial", self._folder / "spool"
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
            file = cleanup.enter_context((self._folder / "unlocked").open("x"))
            with contextlib.suppress(OSError):  # Without locks, nobody can take the draft for abandoned.
                fcntl.flock(file, fcntl.LOCK_EX)
                Path(file.name).rename(self._folder / _LOCK)
            self.close = cleanup.pop_all().close

    def flush(self) -> None:
        for written in [*self.path.rglob("*"), self.path]:
            sync_path(written)

    def publish(self, *, replace: bool) -> None:
        """It has been flushed."""
        if not self._take_free_place():
            if not replace:
                raise _exists()
            self._replace()
        sync_path(self._place.parent)

    def _take_free_place(self) -> bool:
        """It is False if something is there, even if that has only just come."""
        if _renamed(self.path, self._place, _NO_REPLACE):
            return True
        if os.path.lexists(self._place):
            return False
        # NFS has no such flag. But a folder's rename and a file's link both fail rather than lose what is in the way.
        try:
            (os.rename if self.path.is_dir() else _link)(self.path, self._place)
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
                raise
            return False
        return True

    def _replace(self) -> None:
        if not self.path.is_dir():
            self.path.replace(self._place)
        elif not _renamed(self.path, self._place, _EXCHANGE):
            self._replace_in_two_steps()

    def _replace_in_two_steps(self) -> None:
        """The old store steps aside first. It waits outside the draft, so that it outlasts a kill or an error."""
        place, old = self._place, self._folder.with_suffix(".old")
        try:
            for attempt in range(_REPLACE_ATTEMPTS):  # Something else may take the place in the moment that it is free.
                check_place(place, is_store=True, replace=True)
                _unless_gone(old.rename, self._folder / str(attempt))
                _unless_gone(place.rename, old)
                if self._take_free_place():
                    break
            else:
                raise OSError(errno.EBUSY, "other saves keep taking its name")
        except BaseException:
            with contextlib.suppress(OSError):
                old.rename(place)
            raise
        with contextlib.suppress(OSError):  # The save has succeeded, even if the old store cannot go.
            old.rename(self.path)


def check_place(place: Path, *, is_store: bool, replace: bool) -> None:
    """Only a file takes the place of a file, and a store that of a store with no more than one image."""
    if not replace and os.path.lexists(place):
        raise _exists()
    if not is_store and place.is_dir():
        raise InvalidArgument("it is a folder")
    while is_store and (descriptor := _unless_gone(os.open, place, os.O_RDONLY | os.O_NONBLOCK)) is not None:
        try:  # While it is open, no other store gets its inode.
            _check_store(place)
            break
        except (InvalidArgument, FileNotFoundError):
            # If another save has replaced it meanwhile, the check has seen parts of two stores.
            if (now := _unless_gone(place.stat)) and os.path.samestat(os.fstat(descriptor), now):
                raise
        finally:
            os.close(descriptor)


def _unless_gone(call: Callable[..., T], *arguments: object) -> T | None:
    """It is None if the path is missing, as a store's is while another save replaces it in two steps."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return call(*arguments)
    return None


def _check_store(place: Path) -> None:
    if place.is_dir() and not any(place.iterdir()):
        return
    if not any((place / marker).exists() for marker in MARKERS):
        raise InvalidArgument("it exists, and is not a Zarr store")
    if (count := _arrays_in(place)) > max(_levels_in(place), 1):
        raise InvalidArgument(f"it holds {count} arrays, which would all be lost")
    files = (name for _, _, names in os.walk(place) for name in names)
    if stranger := next((name for name in files if not _OF_A_STORE.fullmatch(name)), None):
        raise InvalidArgument(f"it also holds {brief(stranger)}, which would be lost")


def _exists() -> AlreadyExists:
    return AlreadyExists("it exists; give replace=True", "FILE_EXISTS")


def _link(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError as error:
        if error.errno in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):  # The file system has no links.
            source.rename(target)
        elif source.stat().st_nlink == 1:  # Over NFS, a link whose reply was lost is made and yet reported as failed.
            raise


def _renamed(source: Path, target: Path, flag: int) -> bool:
    """It is False if the target does not suit the flag, or the system or the file system has no such way to rename."""
    if not (rename := getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)):
        return False
    if rename(_HERE, os.fsencode(source), _HERE, os.fsencode(target), flag) == 0:
        return True
    if (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS, errno.EEXIST, errno.ENOENT):
        raise OSError(code, os.strerror(code))
    return False


def _levels_in(store: Path) -> int:
    """How many arrays are levels of the image at the root."""
    for name in ("zarr.json", ".zattrs"):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            attrs = (document := json.loads(_text(store / name))).get("attributes", document)
            (image,) = attrs.get("ome", attrs)["multiscales"]
            paths = {level["path"] for level in image["datasets"]}
            return sum(_may_be_array(child) for child in store.iterdir() if child.name in paths)
    return 0


def _text(path: Path) -> bytes:
    """Neither a pipe nor a huge file holds it up."""
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return file.read(MAX_HEADER_BYTES) or b""


def _arrays_in(folder: Path) -> int:
    """It does not open the store, since one that cannot be opened here may still hold good data.

    What is in doubt counts as an array: a link to a folder, and a folder with damaged metadata and no array inside.
    """
    with os.scandir(folder) as entries:
        inside = sum(entry.is_symlink() or _arrays_in(Path(entry)) for entry in entries if entry.is_dir())
    return inside + _may_be_array(folder, in_doubt=not inside)


def _may_be_array(folder: Path, *, in_doubt: bool = True) -> bool:
    if not (metadata := folder / "zarr.json").exists():
        return (folder / ".zarray").exists()
    try:
        return bool(json.loads(_text(metadata))["node_type"] != "group")
    except (ValueError, LookupError, TypeError):
        return in_doubt
