"""A durable tensor's description, as the JSON that the catalog keeps. docs/storage.md has the format."""

import json
from typing import NamedTuple

from clsched.labels import Axis, Labels, axes_json
from clsched.store.opened import FileRecord
from clsched.tensor import DTYPE_NAMES, DTYPES, Quantization, TensorInfo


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

    @property
    def key(self) -> str:
        return f"{self.tenant}/{self.id}"

    def encode(self) -> str:
        fields, info = self._asdict(), self.info
        del fields["info"], fields["labels"]
        fields |= {"shape": info.shape, "dtype": DTYPE_NAMES[info.dtype]}
        fields |= {"quantization": info.quantization and vars(info.quantization), "axes": axes_json(self.labels.axes)}
        fields |= {"attrs": self.labels.attrs, "file": self.file and self.file._asdict()}
        return json.dumps(fields, separators=(",", ":"))

    @staticmethod
    def decode(text: str) -> "Record":
        fields = json.loads(text)
        quantization, file = fields.pop("quantization"), fields.pop("file")
        quantization = quantization and Quantization(**quantization)
        info = TensorInfo(fields.pop("shape"), DTYPES[fields.pop("dtype")], quantization)
        labels = Labels(tuple(axis and Axis(**axis) for axis in fields.pop("axes")), fields.pop("attrs"))
        if file:
            file = FileRecord(**file | {"chunk": tuple(file["chunk"]), "order": file["order"] and tuple(file["order"])})
        return Record(info=info, labels=labels, file=file, **fields)
