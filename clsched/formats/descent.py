"""Opening many files of one tree with few system calls, and within the bounds of its Disk."""

import os
from pathlib import Path

from clsched.formats.disk import PASSING_FLAGS, READ_FLAGS, Disk


class Descent:
    """Opens files below one folder. It keeps the folders on the way to the last one open, for its neighbours."""

    def __init__(self, disk: Disk, start: Path) -> None:
        self._disk, self._start, self._way = disk, start, [("", disk.open(start))]

    def close(self) -> None:
        while self._way:
            os.close(self._way.pop()[1])

    def open(self, key: str) -> int | None:
        """Gives None if nothing is there. A link that leads nowhere stands for missing data, and is an error."""
        folder = key[: key.rfind("/") + 1]
        while not folder.startswith(self._way[-1][0]):
            os.close(self._way.pop()[1])
        try:
            while (reached := self._way[-1][0]) != folder:
                below = folder[: folder.index("/", len(reached)) + 1]
                self._way.append((below, self._step(below[:-1], PASSING_FLAGS)))
            return self._step(key, READ_FLAGS)
        except FileNotFoundError:
            return None

    def _step(self, key: str, flags: int) -> int:
        reached, folder = self._way[-1]
        try:
            if (name := key[len(reached) :]) not in ("", ".."):
                return os.open(name, flags | os.O_NOFOLLOW, dir_fd=folder)
        except OSError as error:
            if isinstance(error, FileNotFoundError):
                raise
        return self._disk.open(self._start / key)  # It follows a link that stays inside, and names any other cause.
