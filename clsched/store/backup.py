"""Copying a state directory while its server runs. Everything here blocks.

Segments never change, and none is deleted while a backup runs. So a copy of the catalog at one instant, with the
segments that it lists, is a state that existed. A backup is a state directory itself, and at each step of being brought
up to date it is whole: new segments come first, then the catalog is swapped, and only then do old segments go.

Its BACKUP file says what it is a copy of, and how it may look unless a server has changed it.
"""

import contextlib
import fcntl
import json
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import xxhash

from clsched.errors import Error, Internal, InvalidArgument, Unavailable, brief
from clsched.flushing import sync_path
from clsched.limits import PIECE_BYTES
from clsched.store.catalog import Catalog, Head, copy_live
from clsched.store.commits import behind, number_of, receipts_in
from clsched.store.segments import Segment, SegmentFolder, decode_box, locked
from clsched.store.state import format_of, sound_record

_CATALOG, _LOG, _MARKER, _DRAFTS = "catalog.sqlite", "catalog.sqlite-wal", "BACKUP", ".clsched-backup"
_THREADS = 4

_Progress = Callable[[int, int], None]


class Summary(NamedTuple):
    tensors: int
    nbytes: int
    copied_bytes: int


class _Snapshot(NamedTuple):
    head: Head | None
    tensors: int
    segments: dict[str, tuple[Segment, str]]
    """By their names, as they are to lie among the drafts, each with the name of a tensor that has it."""


def back_up(
    state: Path, dest: Path, progress: _Progress = lambda done, total: None, *, verify: bool = False
) -> Summary:
    """With `verify`, the files that the backup has already are checked too, and copied again if they are damaged."""
    with _about("the state directory", state):
        if not all((state / name).exists() for name in ("FORMAT", _CATALOG, "segments")):
            raise InvalidArgument("it is not one that a server has been given as --state-dir")
        format_of((state / "FORMAT").read_bytes())
    with ExitStack() as stack:
        with _about("the backup", dest):
            known = _claim(state, dest, stack)
        shutil.rmtree(drafts := dest / _DRAFTS, ignore_errors=True)
        drafts.mkdir()
        stack.callback(shutil.rmtree, drafts, ignore_errors=True)
        with SegmentFolder(state / "segments").preserved():
            with _about("the state directory", state):
                snapshot = _snapshot(state, drafts)
            identity = snapshot.head.identity if snapshot.head else ""
            if known not in ("", identity):
                raise InvalidArgument(f"{brief(str(dest))} is a backup of another state directory", "NOT_A_BACKUP")
            if not all(_comes_after(snapshot.head, receipt) for receipt in receipts_in(dest)):
                message = f"{brief(str(dest))} has changes that this directory lacks, which would be lost"
                raise InvalidArgument(f"{message}; give a new folder", "NOT_A_BACKUP")
            looks = [
                *_looks(dest),
                _digest(dest),
                _digest(drafts),
                *(snapshot.head.stamps[-1:] if snapshot.head else ()),
            ]
            _place(dest / _MARKER, json.dumps({"identity": identity, "looks": looks}).encode())
            copied = _copy_segments(state, dest, snapshot, progress, verify)
        _swap(dest, snapshot, (state / "FORMAT").read_bytes())
    return Summary(snapshot.tensors, sum(segment.nbytes for segment, _ in snapshot.segments.values()), copied)


def _claim(state: Path, dest: Path, stack: ExitStack) -> str:
    """Locks the folder, and gives the identity of what it is a backup of, if that is known."""
    if dest.resolve().is_relative_to(state.resolve()):
        raise InvalidArgument("it lies in the state directory itself", "NOT_A_BACKUP")
    if dest.exists() and not dest.is_dir():
        raise InvalidArgument("it is not a folder", "NOT_A_BACKUP")
    dest.mkdir(state.stat().st_mode & 0o777 | 0o700, parents=True, exist_ok=True)
    sync_path(dest.resolve().parent)
    try:
        for path in filter(Path.exists, (dest, dest / "FORMAT")):
            stack.enter_context(locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
    except BlockingIOError:
        raise Unavailable("a server or another backup is using it", "STATE_LOCKED") from None
    if not {file.name for file in dest.iterdir()} - {"lost+found", _DRAFTS}:
        return ""
    try:
        marker = json.loads((dest / _MARKER).read_bytes())
        identity, looks = str(marker["identity"]), set(marker["looks"])
    except (FileNotFoundError, IsADirectoryError, ValueError, KeyError, TypeError):
        raise InvalidArgument("it holds something else; give a new or empty folder", "NOT_A_BACKUP") from None
    if not looks.issuperset(_looks(dest)):
        raise InvalidArgument(
            "a server has changed it, and those changes would be lost; give a new folder", "NOT_A_BACKUP"
        )
    return identity


def _snapshot(state: Path, drafts: Path) -> _Snapshot:
    """Leaves the catalog among the drafts, as one file."""
    acknowledged = max(map(number_of, receipts_in(state)), default=0)
    copy_live(state / _CATALOG, drafts / _CATALOG)
    with contextlib.closing(Catalog(drafts / _CATALOG)) as catalog:
        head, entries, is_complete = catalog.head, catalog.entries(), catalog.complete
    if (drafts / _LOG).exists():
        raise Internal("its catalog's copy could not be written out; the backup's disk may be full", "DISK_FAILED")
    if (number_of(head.stamps[-1]) if head else 0) < acknowledged:
        raise behind(f"it does not have commit {acknowledged}")
    records = [(sound_record(entry.record, entry.segments), entry.segments) for entry in entries]
    folder, segments = SegmentFolder(drafts), {}
    for record, files in records:
        if record is None or not is_complete:
            raise Internal("its catalog is damaged; the server's log says where", "DAMAGED")
        for name, box in files:
            segments[name] = Segment(folder, decode_box(box), record.info.dtype.itemsize, name), record.name
    return _Snapshot(head, sum(bool(record and record.name) for record, _ in records), segments)


def _comes_after(head: Head | None, stamp: str) -> bool:
    """A copy has the identity of its original, so only the commits tell an older one, or one that went its own way."""
    stamps = head.stamps if head else []
    return stamp in stamps or (bool(stamps) and number_of(stamp) < number_of(stamps[0]))


def _copy_segments(state: Path, dest: Path, snapshot: _Snapshot, progress: _Progress, verify: bool) -> int:
    """Each is checked before it gets its place. Gives their bytes."""

    def copy(segment: Segment, tensor: str) -> int:
        with _about("tensor", tensor):
            try:
                shutil.copyfile(state / "segments" / segment.name, draft := dest / _DRAFTS / segment.name)
            except FileNotFoundError:
                pass  # The check reports it.
            except OSError as error:
                raise Internal(f"it cannot be copied to {brief(str(dest))}: {error.strerror}", "DISK_FAILED") from None
            _check(segment)
        _move(draft, folder / segment.name)
        return segment.nbytes

    def is_there(segment: Segment) -> bool:
        if not (file := folder / segment.name).exists() or file.stat().st_size != segment.file_bytes:
            return False
        try:
            if verify:
                _check(Segment(SegmentFolder(folder), segment.box, segment.itemsize, segment.name))
        except Internal:
            return False
        return True

    (folder := dest / "segments").mkdir(exist_ok=True)
    new = [(segment, tensor) for segment, tensor in snapshot.segments.values() if not is_there(segment)]
    done, total = 0, sum(segment.nbytes for segment, _ in new)
    with ThreadPoolExecutor(_THREADS) as threads:
        for nbytes in threads.map(lambda each: copy(*each), new):
            progress(done := done + nbytes, total)
    sync_path(folder)
    return total


def _check(segment: Segment) -> None:
    for start in range(0, segment.nbytes, PIECE_BYTES):
        segment.read(start, min(start + PIECE_BYTES, segment.nbytes))


def _swap(dest: Path, snapshot: _Snapshot, format_line: bytes) -> None:
    """A receipt must never stand beside a catalog that does not know it, nor a log beside another's database."""
    for name in (_LOG, *receipts_in(dest)):
        (dest / name).unlink(missing_ok=True)
    sync_path(dest)
    _move(dest / _DRAFTS / _CATALOG, dest / _CATALOG)
    sync_path(dest)
    if not (dest / "FORMAT").exists() or (dest / "FORMAT").read_bytes() != format_line:
        _place(dest / "FORMAT", format_line)
    if snapshot.head:
        _place(dest / snapshot.head.stamps[-1], b"")
    folder = SegmentFolder(dest / "segments")
    folder.delete(name for name in folder.names() if name not in snapshot.segments)


def _looks(dest: Path) -> list[str]:
    """What any acknowledged change would have altered. Format 1 has no receipts."""
    return receipts_in(dest) or [_digest(dest)]


def _digest(folder: Path) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(f.read_bytes() for f in (folder / _CATALOG, folder / _LOG) if f.exists()))


def _place(file: Path, data: bytes) -> None:
    (draft := file.parent / _DRAFTS / file.name).write_bytes(data)
    _move(draft, file)
    sync_path(file.parent)


def _move(draft: Path, file: Path) -> None:
    sync_path(draft)
    draft.replace(file)


@contextlib.contextmanager
def _about(what: str, name: object) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise error.within(f"{what} {brief(str(name))}") from None
