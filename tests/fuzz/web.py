"""Cases for the web's routes."""

import io
import json
import random
from urllib.parse import quote, urlencode

import numpy as np
import PIL.Image
from numcodecs import Blosc

from tests.fuzz import http, oracle
from tests.fuzz.fixtures import RESIDENT, TENSORS
from tests.fuzz.session import HOST, Session
from tests.fuzz.spoiling import NUMBERS, TEXTS
from tests.support import oracles

ROUTES = {
    "zarr": "/zarr/{name}.zarr/{key}",
    "ome": "/ome/{name}.zarr/{key}",
    "ome-stride": "/ome-stride/{name}.zarr/{key}",
    "npy": "/npy/{name}",
    "png": "/png/{name}",
    "api/plane": "/api/plane",
    "api/histograms": "/api/histograms",
    "api/extremes": "/api/extremes",
    "api/peak": "/api/peak",
    "api/tensor": "/api/tensor",
    "api/tensors": "/api/tensors",
    "api/devices": "/api/devices",
    "static": "/static/{key}",
    "page": "/",
    "redirect": "",
}
_STATUSES = 200, 204, 304, 307, 400, 404, 405, 409, 413


async def get(route: str, session: Session) -> str:
    rng, secret = session.rng, session.web_secret
    name = RESIDENT if rng.random() < 0.4 else rng.choice(list(TENSORS))
    parts = {"name": name, "key": _key(route, TENSORS[name].ndim, rng)}
    query = _query(route, name, rng)
    for _ in range(rng.choice((0, 0, 1, 2))):
        spoilt = parts if rng.random() < 0.3 else query
        spoilt[rng.choice(list(spoilt) or ["x"])] = _hostile(rng)
    if stranger := rng.random() < 0.05:
        secret = rng.choice((secret[:-1], secret + "0", "/", "/%ff"))
    method = "GET" if rng.random() < 0.9 else rng.choice(("HEAD", "OPTIONS", "POST", "DELETE"))
    path = secret + ROUTES[route].format(**{key: quote(text) for key, text in parts.items()})
    head = f"{method} {path}?{urlencode(query)} HTTP/1.1\r\nHost: {HOST}\r\nConnection: close".encode()
    if malformed := rng.random() < 0.15:
        head = http.spoil(head, rng)
    session.sent = head
    if rng.random() < 0.03:
        await http.leave(session.ports.web, head + b"\r\n\r\n", rng)
        return "left"
    reply = await http.exchange(session.ports.web, head + b"\r\n\r\n", has_body=method != "HEAD" and not malformed)
    if malformed:
        assert reply.status < 500, reply
        return str(reply.status)
    assert reply.status in _STATUSES, reply
    assert not stranger or reply.status >= 400, "a wrong secret was let in"
    assert reply.status < 400 or reply.body or method == "HEAD", "an error does not name its cause"
    assert reply.status != 404 or not (".zarr/" in ROUTES[route] and _is_chunk(parts["key"])), "a chunk gave 404"
    if (method, reply.status) != ("GET", 200):
        return str(reply.status)
    try:
        await _check(session, route, path, query.get("name", parts["name"]), parts["key"], query, reply)
    except oracle.Unknown:
        return "answered"
    return "right"


def _key(route: str, rank: int, rng: random.Random) -> str:
    if route == "static":
        return rng.choice(("index.html", "main.js", "icon.svg", "../app.py"))
    array = "data" if route == "zarr" else rng.choice("001")
    position = "".join(f"/{0 if rng.random() < 0.9 else rng.choice(NUMBERS)}" for _ in range(rank))
    return rng.choice(("zarr.json", f"{array}/zarr.json", ".zattrs", *[f"{array}/c{position}"] * 3))


def _is_chunk(key: str) -> bool:
    return key.split("/")[1:2] == ["c"]


def _query(route: str, name: str, rng: random.Random) -> dict[str, str]:
    query = {"name": name} if route.startswith("api/") else {}
    if route == "api/tensors":
        query |= {"filter": name[:5], "open": name}
    if route in ("api/histograms", "api/extremes"):
        query |= {
            key: rng.choice("00139")
            for key in ("channel", "count", *rng.sample(("row", "projected"), rng.randrange(3)))
        }
    if route in ("npy", "png", "api/plane", "api/peak"):
        items = rng.choices(("0", "-1", ":", "::-2", "1:", "None", "..."), k=rng.randrange(3))
        query["index"] = ",".join(items)
        if rng.random() < 0.4:
            query |= {"downsample": rng.choice(("2", "1,3")), "method": rng.choice(("mean", "min", "max", "stride"))}
    if route == "png" and rng.random() < 0.7:
        query |= {"low": "3", "high": rng.choice(("258", "65283", "1e308"))}
    return query


def _hostile(rng: random.Random) -> str:
    return rng.choice((rng.choice(TEXTS), str(rng.choice(NUMBERS)), f"::{rng.choice(NUMBERS)}", "-1e308"))


async def _check(
    session: Session, route: str, path: str, name: str, key: str, query: dict[str, str], reply: http.Reply
) -> None:
    if reply.content_type == "application/json":
        json.loads(reply.body, parse_constant=_refuse)
    if route == "static":
        assert ".." not in key, "a file was served that is not the page's"
    if name not in TENSORS or TENSORS[name].dtype.kind not in "ui" or name == "web/quantized":
        raise oracle.Unknown
    array = TENSORS[name]
    if route in ("npy", "png") or (route, name) == ("api/plane", RESIDENT):
        _check_selection(route, array, query, reply.body)
    elif _is_chunk(key) and (route == "zarr" or (route.startswith("ome") and name == RESIDENT)):
        request = f"GET {path[: path.rindex('/c')]}/zarr.json HTTP/1.1\r\nHost: {HOST}\r\n\r\n"
        metadata = json.loads((await http.exchange(session.ports.web, request.encode())).body)
        shape, position = metadata["chunk_grid"]["configuration"]["chunk_shape"], map(int, key.split("/")[2:])
        if route != "zarr":
            array = oracles.downsample(array, [2 ** int(key[0])] * 3, "mean" if route == "ome" else "stride")
        expected = array[tuple(slice(at * n, (at + 1) * n) for at, n in zip(position, shape, strict=True))]
        chunk = np.frombuffer(Blosc().decode(reply.body), array.dtype).reshape(shape)
        oracles.assert_equal(np.asarray(chunk[tuple(map(slice, expected.shape))]), expected)
    else:
        raise oracle.Unknown


def _check_selection(route: str, array: np.ndarray, query: dict[str, str], body: bytes) -> None:
    expected = oracle.index(array, query.get("index", ""))
    if "downsample" in query:
        if not expected.size:
            raise oracle.Unknown
        factors = [int(word) for word in query["downsample"].split(",")]
        factors = map(min, factors * (expected.ndim if len(factors) == 1 else 1), expected.shape)
        expected = np.asarray(oracles.downsample(expected.copy(), factors, query["method"]))
    if route != "png":
        oracles.assert_equal(np.load(io.BytesIO(body)), expected)
    elif "low" in query:
        low, high, picture = float(query["low"]), float(query["high"]), np.asarray(PIL.Image.open(io.BytesIO(body)))
        exact = np.clip((expected.astype("f8") - low) / (high - low) * 255, 0, 255)
        assert (abs(picture.squeeze() - exact.squeeze()) < 0.501).all(), "a wrong picture"
    else:
        raise oracle.Unknown


def _refuse(constant: str) -> None:
    raise AssertionError(f"{constant} is not JSON")
