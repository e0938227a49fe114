"""What derived tensors stand on at one instant. Names are always looked up for the tenant that made the tensor."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import xxhash

from clsched.errors import Error, InvalidArgument, NotFound, ResourceExhausted, brief
from clsched.graph.attrs import NUMBER_ATTRS, followed
from clsched.graph.growth import rows_of, with_rows
from clsched.labels import GEOMETRY_ATTRS, METADATA, Attrs, Axes
from clsched.limits import REVISIONS
from clsched.ops import Index
from clsched.store.clients import SHARED_PREFIX, Tenant
from clsched.store.records import Input
from clsched.store.tensors import Derived, Resident, Store, namespace_of
from clsched.tensor import TensorInfo

MAX_DEPTH = 8

_NUMBERS = "scale, unit or mark for no data"


class Reading(NamedTuple):
    """The first rows of a tensor, and if it is derived, those of its inputs that they are computed from."""

    tensor: Resident
    info: TensorInfo
    inputs: tuple["Reading", ...] = ()


class _Footing(NamedTuple):
    inputs: list[Resident]
    stretched: list[int]
    """The inputs that have the tensor's rows."""
    first_rows: int
    """Those that it has from its inputs' first rows. Any others came by appending."""
    depth: int
    size: int
    """Its inputs and nodes, with those of all that it stands on."""


class Resolver:
    """It serves one reader, until the store next changes. Its errors show nothing of another tenant's inputs."""

    def __init__(self, store: Store, reader: Tenant, coming: Iterable[Resident] = ()) -> None:
        """The tensors that are `coming` count as having their names already."""
        self._store, self._reader = store, reader
        self._coming = {(namespace_of(each.tenant, each.name), each.name): each for each in coming}
        self._known: dict[Derived, _Footing] = {}

    def check(self, tensor: Derived) -> int:
        """Brings its shape and revision up to date, or raises. Gives the number of its inputs and nodes, in all."""
        return self._footing(tensor, ()).size

    def refresh(self, tensors: Iterable[Resident]) -> None:
        """One that cannot be read keeps its shape, so that it can still be listed and deleted."""
        for tensor in (tensor for tensor in tensors if isinstance(tensor, Derived)):
            try:
                self.check(tensor)
            except Error as error:
                tensor.revision = _digest(error.reason) * REVISIONS

    def reading(self, tensor: Resident, info: TensorInfo, subject: Resident | None = None) -> Reading:
        if not isinstance(tensor, Derived):
            return Reading(self._store.on_working_device(tensor, subject), info)
        footing, rows = self._footing(tensor, ()), rows_of(info)
        if rows > rows_of(tensor.info):
            shortest = min(footing.stretched, key=lambda n: rows_of(footing.inputs[n].info))
            cause = self._cause((tensor,), tensor.derivation.inputs[shortest])
            raise NotFound(f"{cause} no longer has the {rows} rows of this handle; get it again", "TENSOR_GONE")
        infos = [with_rows(own, rows) if n in footing.stretched else own for n, own in enumerate(_infos(tensor))]
        inputs = (self.reading(each, own, subject or tensor) for each, own in zip(footing.inputs, infos, strict=True))
        return Reading(tensor, info, tuple(inputs))

    def made_from(self, tensor: Derived) -> list[str]:
        return [*dict.fromkeys(each.name for each in tensor.derivation.inputs if self._may_name(tensor, each))]

    def _footing(self, tensor: Derived, above: tuple[Derived, ...]) -> _Footing:
        path, known = (*above, tensor), self._known.get(tensor)
        if tensor in above:
            raise InvalidArgument(f"{path[0]} would be derived from itself", "CYCLE")
        if len(above) + (known.depth if known else 1) > MAX_DEPTH:
            message = f"{path[0]} is one of more than {MAX_DEPTH} derived tensors on top of each other"
            raise ResourceExhausted(message, "TOO_DEEP")
        if known:
            return known
        inputs, firsts, depth, size = [], [], 1, len(tensor.definition.graph.values)
        growth = tensor.derivation.growth
        for number, (given, info) in enumerate(zip(tensor.derivation.inputs, _infos(tensor), strict=True)):
            inputs.append(found := self._find(path, given))
            firsts.append(found.first_rows)
            if isinstance(found, Derived):
                below = self._footing(found, path)
                firsts[-1], depth, size = below.first_rows, max(depth, below.depth + 1), size + below.size
                self._reader.limits.check("graph_nodes", size, f"the inputs and nodes under {path[0]}")
            if not _suits(found.info, firsts[-1], info, grows=number in growth.inputs):
                change = _change(info, found.info) if self._may_name(tensor, given) else ""
                raise InvalidArgument(f"{self._cause(path, given)} no longer suits it{change}", "INPUT_CHANGED")
            if any(tensor.labels.axes) and _has_moved(given.axes, found.labels.axes):
                raise InvalidArgument(f"{self._cause(path, given)} no longer has the same axes", "INPUT_CHANGED")
            # Values with no palette are no indices, so that absence contradicts one.
            now = {"palette": None, **_attr_digests(found.labels.attrs)} if given.attrs else {}
            if changed := [key for key, digest in given.attrs.items() if now.get(key, digest) != digest]:
                raise InvalidArgument(f"{self._cause(path, given)} now has another {changed[0]}", "INPUT_CHANGED")

        rows = {n: rows_of(inputs[n].info) for n in growth.inputs}
        if growth.broadcasts:
            rows = {n: count for n, count in rows.items() if not count == rows_of(_infos(tensor)[n]) == 1} or rows
        tensor.contents.info = with_rows(tensor.info, min(rows.values(), default=tensor.first_rows))
        identity = _digest([(each.id, each.revision // REVISIONS) for each in inputs])
        tensor.revision = identity * REVISIONS + sum(each.revision for each in inputs) % REVISIONS
        tensor.generation = tensor.record.generation + sum(inputs[n].generation for n in growth.inputs)
        first_rows = min((firsts[n] for n in rows), default=tensor.first_rows)
        footing = self._known[tensor] = _Footing(inputs, list(rows), first_rows, depth, size)
        return footing

    def _find(self, path: tuple[Derived, ...], given: Input) -> Resident:
        tenant = path[-1].tenant
        if not given.name:
            found = path[-1].parts.get(given.part)
        else:
            found = self._coming.get((namespace_of(tenant, given.name), given.name))
            found = found or self._store.named(tenant, given.name)
        if found is None:
            raise NotFound(f"{self._cause(path, given)} is gone", "INPUT_GONE")
        return found

    def _cause(self, path: tuple[Derived, ...], given: Input) -> str:
        """A shared name would still tell what a private tensor is made from."""
        is_open = self._may_name(path[-1], given) and all(self._is_visible(each, each.name) for each in path)
        return f"{path[0]} is derived from {brief(given.name) if is_open else 'a tensor'}, which"

    def _may_name(self, tensor: Derived, given: Input) -> bool:
        return bool(given.name) and self._is_visible(tensor, given.name)

    def _is_visible(self, owner: Resident, name: str) -> bool:
        return owner.tenant is self._reader or name.startswith(SHARED_PREFIX)


def attrs_passed_on(given: str, derived: str) -> dict[str, int]:
    """A digest of each attr that a derived tensor may have from an input. Only an affine changes on the way."""
    own, digests, said = _attr_digests(derived), _attr_digests(given), _numbers(derived)
    passed = {key for key in own if key != _NUMBERS and (own[key] == digests.get(key) or key == "affine")}
    if said and said.items() <= _numbers(given).items():  # A mean has the scale without the mark.
        passed.add(_NUMBERS)
    return {key: digest for key, digest in digests.items() if key in passed}


@lru_cache(64)
def _attr_digests(text: str) -> Mapping[str, int]:
    """A geometry's numbers count as float32, which is how some formats hold them."""
    with np.errstate(over="ignore"):
        rounded = json.loads(text or "{}", parse_int=np.float32, parse_float=np.float32)
    attrs = _followed(text) | {key: rounded[key] for key in GEOMETRY_ATTRS if key in rounded}
    attrs[_NUMBERS] = {key: attrs.pop(key) for key in NUMBER_ATTRS if key in attrs}
    attrs.pop(METADATA, None)
    return {key: _digest(json.dumps(value, sort_keys=True, default=float)) for key, value in attrs.items()}


def _numbers(text: str) -> Attrs:
    return {key: value for key, value in _followed(text).items() if key in NUMBER_ATTRS}


def _followed(text: str) -> Attrs:
    """A whole number is the same with a point as without."""

    def number(digits: str) -> float:
        return int(value) if (value := float(digits)).is_integer() else value

    return followed(json.loads(text or "{}", parse_float=number))


def _infos(tensor: Derived) -> tuple[TensorInfo, ...]:
    return tensor.definition.graph.inputs


def _suits(now: TensorInfo, first_rows: int, info: TensorInfo, *, grows: bool) -> bool:
    """More rows must have come by appending. In a tensor that had them from the start, they would be another shape."""
    rows = rows_of(info)
    if grows:
        return now.quantization == info.quantization and with_rows(now, rows) == info
    return now == info or (first_rows <= rows < rows_of(now) and Index((slice(rows),)).validate(now) == info)


def _change(before: TensorInfo, now: TensorInfo) -> str:
    return ": it has other scales" if str(before) == str(now) else f": it was {before}, and is {now}"


def _has_moved(before: Axes, now: Axes) -> bool:
    return any(old and new and old != new for old, new in zip(before, now, strict=False))


def _digest(facts: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(facts).encode()) >> 33
