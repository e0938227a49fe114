"""Where built programs lie on disk. It must be imported before pyopencl.

The cache is bounded, and a missing or read-only folder costs only time. NVIDIA's driver has a bounded one of its own.
"""

import atexit
import contextlib
import itertools
import os
import shutil
import tempfile
import threading
import time
from operator import itemgetter
from pathlib import Path

MOST_BYTES = 256 << 20

_NAME = "clsched-kernels"
_IN_USE_SECONDS = 60  # A newer file may belong to a build that some process has not finished.
_BUILDS_PER_TRIM = 16


def _writable(directory: Path) -> bool:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return False
    return True


def _redirect() -> Path | None:
    """The folder is clsched's own, since other programs' files are not ours to delete."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (Path's may raise)
    if not _writable(home / "pytools"):
        os.environ["PYOPENCL_NO_CACHE"] = "1"  # or making a kernel raises OSError
    given = Path(os.environ.get("POCL_CACHE_DIR") or home)
    if not _writable(folder := given if given.name.startswith(_NAME) else given / _NAME):  # or PoCL lists no device
        try:
            folder = Path(tempfile.mkdtemp(prefix=f"{_NAME}-"))
        except OSError:
            return None
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ["POCL_CACHE_DIR"] = str(folder)
    # NVIDIA's cache is in the home folder. Without one, its builds would hold up the queues.
    if not os.access(os.path.expanduser("~"), os.W_OK):  # noqa: PTH111 (Path's may raise)
        os.environ.setdefault("CUDA_CACHE_PATH", str(folder / "nvidia"))
    return folder


FOLDER = _redirect()
BINARIES = str(FOLDER / "binaries") if FOLDER else None
"""For pyopencl, which keeps them for drivers that have no cache."""

_builds = itertools.count()


def trim() -> None:
    """Call it after each build. Now and then a thread deletes what has been unused longest, until the rest fits."""
    if FOLDER and next(_builds) % _BUILDS_PER_TRIM == 0:
        arguments = FOLDER, MOST_BYTES, time.time() - _IN_USE_SECONDS
        with contextlib.suppress(RuntimeError):  # With no thread to be had, a later build does it.
            threading.Thread(target=trim_folder, args=arguments, name="clsched-trim").start()


def trim_folder(folder: Path, most_bytes: int, before: float) -> None:
    """Each folder that has files, with all that is in it, is one program. None goes that was used after `before`.

    Other processes trim the same folder, so anything may vanish at any moment.
    """
    entries = []
    for parent, folders, names in os.walk(folder):
        if names and parent != str(folder):
            folders.clear()
            entries.append(Path(parent))
        else:
            entries += [Path(parent, name) for name in names]
    uses = {entry: _use(entry) for entry in entries}
    excess = sum(nbytes for _, nbytes in uses.values()) - most_bytes
    for entry, (_, nbytes) in sorted(uses.items(), key=itemgetter(1)):
        # A build may have taken it up since the listing, and PoCL aborts the process if a build's folder goes.
        if excess > 0 and _use(entry)[0] < before:
            excess -= nbytes
            shutil.rmtree(entry, ignore_errors=True)
            with contextlib.suppress(OSError):
                entry.unlink()


def _use(entry: Path) -> tuple[float, int]:
    """When it or anything in it was last changed, and the room that it takes."""
    inside = (Path(parent, name) for parent, folders, names in os.walk(entry) for name in (*folders, *names))
    found = []
    for path in entry, *inside:
        with contextlib.suppress(OSError):
            found.append(path.lstat())
    return max((each.st_mtime for each in found), default=0), sum(max(each.st_size, 4096) for each in found)
