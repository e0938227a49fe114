"""Tokens and certificates that follow their files, on SIGHUP or when the files change."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from clsched.errors import Error

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0


class Watched(NamedTuple):
    what: str
    files: Sequence[Path]
    load: Callable[[], None]
    """Takes the files in, or raises and changes nothing."""


class _Attempt(NamedTuple):
    contents: object
    worked: bool


class Reloader:
    """It compares the files' contents, since Kubernetes swaps a secret by moving a link above them."""

    def __init__(self, watched: Sequence[Watched]) -> None:
        self._watched, self._asked = watched, asyncio.Event()
        self._tried: dict[str, _Attempt] = {}
        self._task = asyncio.create_task(self._run()) if watched else None

    def reload(self) -> None:
        self._asked.set()

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        seen: dict[str, object] = {}
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), POLL_SECONDS)
            asked = self._asked.is_set()
            self._asked.clear()
            for what, files, load in self._watched:
                before, seen[what] = seen.get(what), await asyncio.to_thread(_contents, files)
                # A file that is still being written would revoke the tokens that it has not got to.
                if asked or before == seen[what]:
                    self._load(what, load, seen[what], asked=asked)

    def _load(self, what: str, load: Callable[[], None], contents: object, *, asked: bool) -> None:
        """Files that were refused are tried again each time, since a certificate can become valid. One error is logged.

        What was loaded at the start is not known here, so the files are loaded once more. That changes nothing.
        """
        last = self._tried.get(what)
        if not asked and last == _Attempt(contents, worked=True):
            return
        try:
            load()
        except (Error, OSError) as error:
            self._tried[what] = _Attempt(contents, worked=False)
            if asked or last != self._tried[what]:
                log.error("reloading failed; the old files stay in use", extra={"what": what, "error": str(error)})
        else:
            self._tried[what] = _Attempt(contents, worked=True)
            log.log(logging.INFO if asked or last else logging.DEBUG, "reloaded", extra={"what": what})


def _contents(files: Sequence[Path]) -> object:
    try:
        return [file.read_bytes() for file in files]
    except OSError as error:
        return error.errno
