"""Files under the data root."""

import contextlib
import os
import re
import threading
import weakref
from collections.abc import AsyncIterator, Mapping
from functools import partial
from pathlib import Path

from cachetools import LRUCache

from clsched.errors import Error, PermissionDenied, brief
from clsched.formats import FileTensors, open_file, open_url
from clsched.lending import lenders
from clsched.limits import MIB
from clsched.queue.threads import FairThreads
from clsched.queue.waiter import Waiter
from clsched.store.clients import SHARED_PREFIX, Client
from clsched.store.outputs import FileOutput

_CACHED_FILES, _CACHED_PARTS = 64, 1 << 16
_LARGE_CHUNKS, LARGE_CHUNK_BYTES = 2, 16 * MIB  # High priority has one more.
_THREADS, _TENANT_THREADS = 16, 4

_Key = tuple[Path, Path, bool]  # The root, the path, and whether the stored numbers are wanted.


class DataRoot:
    """Gives each tenant the files in its own folder and in the shared one, and keeps the headers last used."""

    def __init__(
        self, directory: Path | None, stores: Mapping[str, str] | None = None, *, writable: bool = False
    ) -> None:
        """`stores` has the URL of each object store, by its name."""
        self.threads = FairThreads("files", "the disk", _THREADS, _TENANT_THREADS)
        """For all but a file's data: reading its headers, and beginning and ending one that is saved."""
        self._stores, self._writable = stores or {}, writable
        self._directory, self._large_chunks = directory, lenders([None] * (_LARGE_CHUNKS + 1), urgent=1)
        self._cache: LRUCache[_Key, FileTensors] = LRUCache(_CACHED_PARTS, _weight)
        self._parsing: weakref.WeakValueDictionary[_Key, threading.Lock] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()  # It guards those two.

    @contextlib.asynccontextmanager
    async def turn(self, waiter: Waiter, chunk_bytes: int) -> AsyncIterator[None]:
        """Held while a chunk is in host memory, so that all jobs together hold only a few large ones."""
        flow, is_large = waiter.flow, chunk_bytes > LARGE_CHUNK_BYTES
        with waiter.waiting_for("the disk"):
            async with self._large_chunks[flow.priority].lent(flow) if is_large else contextlib.nullcontext():
                yield

    def open(self, tenant: str, path: str, *, raw: bool) -> FileTensors:
        """Blocks. Callers that want the same file at once wait for one of them to parse it."""
        if "://" in path:
            url, inside = self._in_store(tenant, path)
            key, parse = (Path(path), Path(inside), raw), partial(open_url, url, inside, path, Path("/"))
        else:
            key = *self._place(tenant, path), raw
            parse = partial(open_file, key[1], key[0])
        with self._lock:
            parsing = self._parsing.setdefault(key, threading.Lock())
        with parsing:
            with self._lock:
                cached = self._cache.pop(key, None)
            tensors = cached if cached and _is_current(cached) else parse(raw=raw)
            with self._lock:
                self._cache[key] = tensors
        return tensors

    def check_writable(self, client: Client, path: str) -> None:
        if self._directory and not self._writable:
            raise PermissionDenied("this server writes no files; start it with --writable", "NOT_WRITABLE")
        if client.tenant.name:
            client.check_may_write(path)
        if "://" in path:
            raise PermissionDenied(
                f"a file is saved under the data root, and not at {brief(path)}", "OUTSIDE_DATA_ROOT"
            )

    def output(self, tenant: str, path: str, *, replace: bool) -> FileOutput:
        """Blocks."""
        return FileOutput(*self._place(tenant, path), path, replace=replace)

    def _in_store(self, tenant: str, path: str) -> tuple[str, str]:
        """The store's URL, and the path under that. Only the operator ever names a URL."""
        name, _, given = path.partition("://")
        if name not in self._stores:
            cure = f"its stores are {brief(sorted(self._stores))}" if self._stores else "start it with --store NAME=URL"
            raise PermissionDenied(
                f"this server has no store named {brief(name)}, and takes no URL; {cure}", "NO_SUCH_STORE"
            )
        parts = [part for part in given.split("/") if part not in ("", ".")]
        # A web server may take any of these for a way up.
        if any(part == ".." or re.search(r"\\|\.\.;|%(2e|2f|5c|25)", part.lower()) for part in parts):
            raise PermissionDenied(f"the path {brief(path)} leaves its place in the store", "OUTSIDE_DATA_ROOT")
        is_own = tenant and not f"{'/'.join(parts)}/".startswith(SHARED_PREFIX)
        return self._stores[name], "/".join([tenant, *parts] if is_own else parts)

    def _place(self, tenant: str, path: str) -> tuple[Path, Path]:
        """The folder that a path must stay in, and the whole path."""
        if self._directory is None:
            raise PermissionDenied("this server has no files; start it with --data-root", "NO_DATA_ROOT")
        shared = bool(tenant) and path.startswith(SHARED_PREFIX)
        root = Path(os.path.realpath(self._directory / (SHARED_PREFIX if shared else tenant)))
        return root, root / (path.removeprefix(SHARED_PREFIX) if shared else path)


def _weight(tensors: FileTensors) -> int:
    """Even the largest file fits, or loading each of its tensors would parse it again."""
    return min(max(tensors.parts, _CACHED_PARTS // _CACHED_FILES), _CACHED_PARTS)


def _is_current(tensors: FileTensors) -> bool:
    with contextlib.suppress(Error):
        tensors.disk.check()
        return True
    return False
