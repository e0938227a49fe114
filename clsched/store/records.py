"""A durable tensor's description, as the JSON that the catalog keeps. docs/storage.md has the format."""

import base64
import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from clsched.graph.growth import Growth
from clsched.labels import Axes, Axis, Labels, axes_json
from clsched.store.opened import FileRecord
from clsched.tensor import DTYPE_NAMES, DTYPES, Quantization, TensorInfo


class Input(NamedTuple):
    """Of a derived tensor. It has a name, or else it is the *part* with that id, which only the derived tensor has."""

    name: str
    part: str = ""
    axes: Axes = ()
    """Those that it had. The derived tensor's own follow from them."""
    attrs: Mapping[str, int] = MappingProxyType({})
    """A digest of each that it had, and that the derived tensor has too."""


class Derivation(NamedTuple):
    definition: bytes
    """The proto's message of that name."""
    inputs: tuple[Input, ...]
    growth: Growth

    def encode(self) -> dict[str, Any]:
        inputs = [[each.name, each.part, axes_json(each.axes), dict(each.attrs)] for each in self.inputs]
        return {"definition": base64.b64encode(self.definition).decode(), "inputs": inputs, "growth": self.growth}

    @staticmethod
    def decode(fields: dict[str, Any]) -> "Derivation":
        inputs = tuple(Input(name, part, _axes(axes), *attrs) for name, part, axes, *attrs in fields["inputs"])
        growing, broadcasts = fields["growth"]
        return Derivation(base64.b64decode(fields["definition"]), inputs, Growth(tuple(growing), broadcasts))


class Record(NamedTuple):
    tenant: str
    id: str
    name: str
    info: TensorInfo
    labels: Labels
    expires: float | None
    """In seconds since the epoch."""
    device: int
    revision: int
    """How many writes and appends it has had."""
    first_rows: int
    generation: int = 0
    """How often its name has passed to a tensor of another dtype, shape, scale or axes. More rows do not count."""
    segments: int = 0
    """The sum of their seeds, so that one that is lost or misplaced cannot pass for zeros."""
    file: FileRecord | None = None
    derivation: Derivation | None = None

    @property
    def key(self) -> str:
        return f"{self.tenant}/{self.id}"

    def encode(self) -> str:
        fields, info = self._asdict(), self.info
        del fields["info"], fields["labels"]
        fields |= {"shape": info.shape, "dtype": DTYPE_NAMES[info.dtype]}
        fields |= {"quantization": info.quantization and vars(info.quantization), "axes": axes_json(self.labels.axes)}
        fields |= {"attrs": self.labels.attrs, "file": self.file and self.file._asdict()}
        fields |= {"derivation": self.derivation and self.derivation.encode()}
        return json.dumps(fields, separators=(",", ":"))

    @staticmethod
    def decode(text: str) -> "Record":
        fields = json.loads(text)
        quantization, file = fields.pop("quantization"), fields.pop("file")
        quantization = quantization and Quantization(**quantization)
        info = TensorInfo(fields.pop("shape"), DTYPES[fields.pop("dtype")], quantization)
        labels = Labels(_axes(fields.pop("axes")), fields.pop("attrs"))
        if file:
            file = FileRecord(**file | {"chunk": tuple(file["chunk"]), "order": file["order"] and tuple(file["order"])})
        derivation = (given := fields.pop("derivation", None)) and Derivation.decode(given)
        return Record(info=info, labels=labels, file=file, derivation=derivation, **fields)


def _axes(given: list[dict[str, Any] | None]) -> Axes:
    return tuple(Axis(**axis) if axis else None for axis in given)
