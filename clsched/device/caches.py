"""Makes a missing or read-only cache directory cost only time. Must be imported before pyopencl."""

import atexit
import contextlib
import os
import shutil
import tempfile
from pathlib import Path


def _writable(directory: Path) -> bool:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return False
    return True


def _redirect() -> None:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (Path's may raise)
    if not _writable(home / "pytools"):
        os.environ["PYOPENCL_NO_CACHE"] = "1"  # or making a kernel raises OSError
    if not _writable(Path(os.environ.get("POCL_CACHE_DIR") or home / "pocl")):  # or PoCL lists no device
        with contextlib.suppress(OSError):
            os.environ["POCL_CACHE_DIR"] = scratch = tempfile.mkdtemp(prefix="clsched-pocl-")
            atexit.register(shutil.rmtree, scratch, ignore_errors=True)


_redirect()
