"""A file that a job writes under the data root, within its tenant's folder and quota."""

import contextlib
import json
import os
import stat
from collections.abc import Mapping
from pathlib import Path

from clsched.errors import InvalidArgument, NotFound
from clsched.formats import writers
from clsched.formats.disk import Disk
from clsched.images import Note
from clsched.tensor import Shape

_LEDGER = ".clsched-saved"  # It lists the paths that have been saved in a folder, since only those count for a quota.


class FileOutput:
    """Everything here blocks. Close it whatever happens."""

    def __init__(self, root: Path, path: Path, name: str, *, replace: bool) -> None:
        """`name` is the path as the client gave it."""
        self._root, self._path, self._name, self._replace = root, path, name, replace
        self._cleanup = contextlib.ExitStack()
        self.close = self._cleanup.close
        self.output: writers.Output

    def guarded(self) -> contextlib.AbstractContextManager[None]:
        return writers.writing(self._name, "the server")

    def check(self, members: Mapping[str, writers.Member], chunks: Shape) -> None:
        disk = Disk(self._root)
        writers.check_members(self._name, members, chunks, disk)
        with self.guarded():
            *folders, name = disk.resolved(self._path) or [""]
            if not name or any(part.startswith(".clsched-") for part in (*folders, name)):
                raise InvalidArgument("that name is the server's own")
            self._folders, self._last = folders, name

    def begin(self, members: Mapping[str, writers.Member], chunks: Shape, note: Note) -> None:
        """It has been checked. The folder is then held open, so that no link that is swapped in can lead elsewhere."""
        with self.guarded():
            self._root.mkdir(exist_ok=True)
            self._cleanup.callback(os.close, folder := os.open(self._root, os.O_PATH))
            for name in self._folders:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
                folder = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                self._cleanup.callback(os.close, folder)
            self._place = Path(f"/proc/self/fd/{folder}", self._last)
            self._check_place()
            self._draft = writers.FileDraft(self._place)
            self._cleanup.callback(self._draft.close)
            self.output = writers.begin(self._draft, self._name, members, chunks, note)
            self._cleanup.callback(self.output.close)

    def complete(self) -> None:
        with self.guarded():
            self.output.finish()
            self._draft.flush()

    def publish(self) -> None:
        with self.guarded():
            self._check_place()
            if (path := "/".join([*self._folders, self._last])) not in _saved_paths(self._root):
                flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
                with os.fdopen(os.open(self._root / _LEDGER, flags, 0o666), "w") as ledger:
                    ledger.write(f"\n{json.dumps(path)}")  # It is one write, so others cannot come in between.
            self._draft.publish(replace=self._replace)

    def saved_bytes(self) -> int:
        """Those of the files that have been saved in the same root, and that this one is not to replace."""
        own = "/".join([*self._folders, self._last])
        return sum(_size(self._root / path) for path in _saved_paths(self._root) if path != own or not self._replace)

    def _check_place(self) -> None:
        writers.check_place(self._place, is_store=writers.is_store(self._name), replace=self._replace)


def _saved_paths(root: Path) -> set[str]:
    """Other saves may add to the ledger meanwhile."""
    paths, disk, ledger = set(), Disk(root), root / _LEDGER
    with contextlib.suppress(NotFound), disk.descriptor(ledger) as descriptor:
        for line in os.pread(descriptor, disk.regular(descriptor, ledger).st_size, 0).splitlines():
            with contextlib.suppress(ValueError):  # A crash may have cut it off.
                paths.add(str(json.loads(line)))
    return paths


def _size(path: Path) -> int:
    with contextlib.suppress(OSError):
        return sum(map(_size, path.iterdir())) if stat.S_ISDIR((status := path.lstat()).st_mode) else status.st_size
    return 0
