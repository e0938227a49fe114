"""Object stores, as the place where the files of a Zarr store lie. TensorStore makes the requests.

No error has any text of a URL or of an answer, since either may hold credentials. And no request goes to a cloud's
metadata address unless the environment asks for that, as TensorStore's would by default.
"""

import copy
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from cachetools import LRUCache

from clsched.errors import Error, InvalidArgument, NotFound, PermissionDenied, Unavailable, brief
from clsched.formats.disk import Disk, digest
from clsched.formats.reader import joined
from clsched.formats.zarr_chunks import Place

SCHEMES = "s3", "gs", "https", "http"

_RETRIES = {"max_retries": 4, "initial_delay": "0.1s", "max_delay": "2s"}
_REQUESTS = {"limit": 32}  # Of each open store. By default all would share one queue, and a slow one would fill it.
_KNOWN_CHUNKS = 1 << 14
_CAUSES: dict[str, tuple[type[Error], str, str]] = {
    "PERMISSION_DENIED": (PermissionDenied, "denies access to it", "STORE_DENIED"),
    "UNAUTHENTICATED": (PermissionDenied, "does not accept the credentials", "STORE_DENIED"),
    "NOT_FOUND": (NotFound, "has no such bucket", "NO_SUCH_FILE"),
    "OUT_OF_RANGE": (InvalidArgument, "has only a part of it", "BAD_FILE"),
}


def is_url(text: str) -> bool:
    return text.partition("://")[0].lower() in SCHEMES and "://" in text


def spec_of(url: str) -> dict[str, Any]:
    """TensorStore's description of a prefix, with the credentials, the region and the endpoint all settled."""
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in SCHEMES or not parts.hostname:
        raise InvalidArgument("a store's URL begins with s3://, gs:// or https://, and then names a bucket or a host")
    path, environment = f"{parts.path.strip('/')}/".lstrip("/"), os.environ
    if parts.scheme == "s3":
        endpoint = environment.get("AWS_ENDPOINT_URL_S3") or environment.get("AWS_ENDPOINT_URL")
        region = environment.get("AWS_REGION") or environment.get("AWS_DEFAULT_REGION") or (endpoint and "us-east-1")
        given = {key: value for key, value in (("endpoint", endpoint), ("aws_region", region)) if value}
        spec = {"driver": "s3", "bucket": parts.hostname, "path": path, "s3_request_retries": _RETRIES}
        return spec | given | {"aws_credentials": {"type": _aws_credentials()}}
    if parts.scheme == "gs" and (
        _uses_own_role() or Path(environment.get("GOOGLE_APPLICATION_CREDENTIALS", "")).is_file()
    ):
        return {"driver": "gcs", "bucket": parts.hostname, "path": path, "gcs_request_retries": _RETRIES}
    if parts.scheme == "gs":
        return spec_of(f"https://storage.googleapis.com/{parts.hostname}/{path}")
    base = parts._replace(path=f"/{path}", fragment="").geturl()
    return {"driver": "http", "base_url": base, "http_request_retries": _RETRIES}


def _uses_own_role() -> bool:
    return os.environ.get("CLSCHED_INSTANCE_ROLE", "").lower() in ("1", "true")


def _aws_credentials() -> str:
    if os.environ.get("AWS_ACCESS_KEY_ID"):
        return "environment"
    if _uses_own_role():
        return "default"
    profiles = os.environ.get("AWS_SHARED_CREDENTIALS_FILE") or os.path.expanduser("~/.aws/credentials")  # noqa: PTH111
    return "profile" if Path(profiles).is_file() else "anonymous"


class Bucket(Disk):
    """It notices a change to the metadata, and to an object that it reads for a second time."""

    inventory = None

    def __init__(self, url: str, path: str, name: str, root: Path | None) -> None:
        """The store lies at `path` under the URL. With a root it has the server's limits."""
        super().__init__(root)
        self.disk, self._name, self._lock = self, name, threading.Lock()
        self._headers: dict[str, bytes | None] = {}
        self._named: set[str] = set()  # The members that OME's metadata tells of.
        self.generations: LRUCache[str, bytes] = LRUCache(_KNOWN_CHUNKS)
        opening = self.library("tensorstore").KvStore.open
        spec = spec_of(url)
        spec[f"{spec['driver']}_request_concurrency"] = _REQUESTS
        self._store = self._answer(lambda: opening(spec).result())
        self._prefix = f"{path}/".lstrip("/")

    @property
    def version(self) -> str:
        return digest([self._prefix, sorted((key, digest([text])) for key, text in self._headers.items() if text)])

    def check(self) -> None:
        for key, text in self._headers.items():
            if self._read(key) != text:
                raise self._changed()

    def pinned(self, key: str, cells: Sequence[range]) -> "Bucket":
        """What an earlier reader saw of the chunks does not bind this one."""
        own = copy.copy(self)
        own.generations = LRUCache(_KNOWN_CHUNKS)
        return own

    def children(self, key: str, attrs: dict[str, Any], listed: Iterable[str]) -> list[str]:
        """A store lists only all of its objects, or none at all. So a group's own metadata is asked first."""
        names = {name.partition("/")[0] for name in listed}
        if not names and isinstance(ome := attrs.get("ome", attrs), dict):
            paths = [level["path"] for image in ome.get("multiscales", ()) for level in image["datasets"]]
            paths += ["labels"] * bool(paths) + [*ome.get("labels", ())] + ["0"] * ("bioformats2raw.layout" in ome)
            self._named.update(joined(key, str(path)) for path in paths)
        start = f"{key}/".lstrip("/")
        names = names or {path.removeprefix(start).partition("/")[0] for path in self._named if path.startswith(start)}
        if not names and self._store.spec().to_json()["driver"] != "http":
            keys = self._answer(lambda: (self._store + self._prefix + start).list().result())
            names = {name.decode().partition("/")[0] for name in keys if b"/" in name}
        return sorted(name for name in names if name and not name.startswith("."))

    def place(self, key: str) -> object:
        return key

    def header(self, key: str, limit: int) -> bytes | None:
        if len(text := self._headers.setdefault(key, self._read(key)) or b"") > limit:
            raise ValueError(f"{brief(key)} has {len(text)} bytes, which is over the limit of {limit}")
        self.parts += 1
        return self._headers[key]

    def chunks(self, places: Sequence[Place]) -> Iterator[bytes | None]:
        """All are asked for at once. Only an object that the store says it does not have is a chunk of fill values."""
        missing = ""
        for (key, _, limit), request in [(place, self._request(place.key, place.part)) for place in places]:
            found = self._answer(request.result)
            with self._lock:
                if self.generations.setdefault(key, found.stamp.generation) != found.stamp.generation:
                    self._headers[""] = b"stale"  # So that nobody takes this for current again.
                    raise self._changed()
            if (data := _value(found)) is not None and not 0 < len(data) <= limit:
                raise ValueError(f"{brief(key)} has {len(data)} bytes, and should have 1 to {limit}")
            if data is None and not missing:
                self._check_array_of(missing := key)
            yield data

    def _check_array_of(self, chunk: str) -> None:
        """A store that has been deleted lacks its chunks too."""
        above = [key for key, text in self._headers.items() if text and chunk.startswith(key[: key.rfind("/") + 1])]
        if (key := max(above, key=len, default="")) and self._read(key) != self._headers[key]:
            raise self._changed()

    def _request(self, key: str, part: slice = slice(None)) -> Any:
        return self._answer(lambda: self._store.read(joined(self._prefix.rstrip("/"), key), byte_range=part))

    def _read(self, key: str) -> bytes | None:
        return _value(self._answer(self._request(key).result))

    def _answer(self, request: Callable[[], Any]) -> Any:
        try:
            return request()
        except Error:
            raise
        except (ValueError, IndexError) as error:
            status = re.search(r"http_response_code='(\d{3})'", text := str(error))
            kind, cause, reason = _CAUSES.get(text.partition(":")[0], (Unavailable, "failed to answer", "STORE_FAILED"))
            raise kind(f"the store of {self._name} {cause}{f' (HTTP {status[1]})' if status else ''}", reason) from None

    def _changed(self) -> InvalidArgument:
        return InvalidArgument(f"{self._name} has changed since it was opened", "FILE_CHANGED")


def _value(found: Any) -> bytes | None:
    return found.value if found.state == "value" else None
