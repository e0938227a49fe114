"""Commits to the catalog that leave proof of themselves, that survive their own failure, and that can always delete.

Each commit has a *stamp*. Once it is on the disk, and before it is acknowledged, an empty file beside the catalog is
renamed to that stamp. That file is the *receipt*: a catalog that does not know it has lost acknowledged changes.

A commit that fails may still come back after a crash, and one without its receipt may be lost unnoticed. Either leaves
the directory *unsettled* until another commit has succeeded, and no file may be deleted meanwhile.
"""

import contextlib
import os
import secrets
import threading
from collections.abc import Sequence
from pathlib import Path

from clsched.errors import Error, InvalidArgument, ResourceExhausted, Unavailable, brief
from clsched.flushing import sync_path
from clsched.limits import MIB
from clsched.store.catalog import Catalog, Entry, Head
from clsched.store.segments import writing

_RECEIPTS = "commit-*"
_LEAST_RESERVE_BYTES = 2 * MIB


class Commits:
    """Every method blocks, and may be called on any thread."""

    def __init__(self, path: Path, catalog: Catalog) -> None:
        """Refuses a catalog that is older than the receipt."""
        self._path, self._catalog, self._lock = path, catalog, threading.RLock()
        self.identity, self._stamps = catalog.head or Head(secrets.token_hex(8), ())
        receipts = receipts_in(path)
        if unknown := [name for name in receipts if name not in self._stamps]:
            raise behind(f"it ends at commit {self._number}, and does not know the receipt {brief(unknown[0])}")
        self.proven = bool(receipts)
        """Whether the catalog was shown to have every change that was acknowledged."""
        self._settled = receipts == [*self._stamps[-1:]]
        self._owed: set[str] = set()

    def commit(self, removed: Sequence[str], entries: Sequence[Entry] = ()) -> Error | None:
        """If it raises, the change has not been made. If it gives an error, it has, but must not be acknowledged."""
        with self._lock:
            if entries:
                with writing():
                    self._fill_reserve()
            if not self._settled:  # So at most one change is ever in doubt.
                self._write((), ())
                self._give_receipt()
            try:
                self._write(removed, entries)
            except Error as error:
                if self.settle():
                    raise
                raise _outcome_unknown(error) from None
            try:
                self._give_receipt()
            except Error as error:
                return None if self.settle() else _outcome_unknown(error)
            return None

    def forget(self, keys: Sequence[str]) -> None:
        """Removes tensors that are gone already. If the disk fails now, they go with the next commit."""
        with self._lock, contextlib.suppress(Error):
            self._owed.update(keys)
            self.commit(())

    def settle(self) -> bool:
        """Gives whether files may be deleted."""
        with self._lock:
            if not self._settled:
                with contextlib.suppress(Error):
                    self._write((), ())
                    self._give_receipt()
            return self._settled

    def top_up(self) -> None:
        """Takes what it can of the space that the reserve lacks."""
        with self._lock, contextlib.suppress(OSError):
            self._fill_reserve()

    @property
    def _number(self) -> int:
        return number_of(self._stamps[-1]) if self._stamps else 0

    def _write(self, removed: Sequence[str], entries: Sequence[Entry]) -> None:
        try:
            self._attempt(removed, entries)
        except ResourceExhausted:
            if entries:
                raise
            with writing():
                (self._path / "reserve").write_bytes(b"")
            try:
                self._attempt(removed, entries)
            finally:
                self.top_up()

    def _attempt(self, removed: Sequence[str], entries: Sequence[Entry]) -> None:
        stamps = (*self._stamps, stamp := f"commit-{self._number + 1}-{secrets.token_hex(8)}")
        try:
            self._catalog.commit([*self._owed, *removed], entries, Head(self.identity, stamps))
        except Error:
            self._settled = self._settled and not self._catalog.may_replay(stamp)
            raise
        self._stamps, self._settled, self._owed = stamps, False, set()

    def _give_receipt(self) -> None:
        """The old one is looked for, since a rename that reported a failure may have taken effect."""
        receipt = self._path / self._stamps[-1]
        with writing():
            if not (older := receipts_in(self._path)):
                receipt.touch()
            for name in older:
                (self._path / name).replace(receipt)
            sync_path(self._path)
        self._stamps, self._settled = self._stamps[-1:], True

    def _fill_reserve(self) -> None:
        """Even a deletion writes to the catalog's log, and may write every page. This file holds the space for that."""
        wanted = _LEAST_RESERVE_BYTES + self._catalog.nbytes // MIB * MIB
        with (self._path / "reserve").open("ab", buffering=0) as file:
            if (lacking := wanted - file.tell()) < 0:
                file.truncate(wanted)
            while lacking > 0:
                lacking -= file.write(os.urandom(min(lacking, MIB)))  # A disk may compress anything else.


def receipts_in(path: Path) -> list[str]:
    return [file.name for file in path.glob(_RECEIPTS)]


def number_of(stamp: str) -> int:
    """Each commit has a higher one than the last."""
    number = stamp.split("-")[1:2]
    return int(number[0]) if number and number[0].isdecimal() else 0


def behind(sign: str) -> InvalidArgument:
    return InvalidArgument(
        f"its catalog lacks changes that were acknowledged: {sign}. Its log is damaged or missing, or the catalog is "
        "not the latest. Nothing was deleted. Put back catalog.sqlite and catalog.sqlite-wal, or restore a whole "
        "backup. To start with what this catalog has, delete the receipt, commit-*: files that the catalog does not "
        "list are then set aside",
        "STATE_BEHIND",
    )


def _outcome_unknown(cause: Error) -> Unavailable:
    return Unavailable(f"{cause}; the change may or may not last", "OUTCOME_UNKNOWN")
