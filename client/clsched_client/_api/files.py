"""Files under a server's data root, and what they hold."""

import os
import warnings
from dataclasses import dataclass

from clsched.errors import brief
from clsched.graph.expression import Expression
from clsched.labels import Attrs, Axes, parsed_attrs, warnings_in
from clsched.tensor import TensorInfo
from clsched.wire import clsched_pb2 as pb
from clsched.wire.tensors import decode_info, decode_labels
from clsched_client._transport.leaves import File
from clsched_client._transport.servers import Server
from clsched_client._transport.values import text


@dataclass(frozen=True, init=False, eq=False)
class LabelledInfo(TensorInfo):
    """What `inspect` tells of a tensor. It equals the plain TensorInfo, whatever its labels."""

    axes: Axes
    attrs: Attrs

    def __init__(self, message: pb.FileTensor) -> None:
        info, labels = decode_info(message.info), decode_labels(message.labels)
        vars(self).update(vars(info), axes=labels.axes or (None,) * info.ndim, attrs=parsed_attrs(labels.attrs))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorInfo):
            return NotImplemented
        return (self.shape, self.dtype, self.quantization) == (other.shape, other.dtype, other.quantization)

    __hash__ = TensorInfo.__hash__


def file_of(path: str | os.PathLike[str], key: str | None, *, raw: bool, opened: bool = False) -> File:
    return File(text("a path", os.fspath(path)), text("a key", key) if key else key, raw=bool(raw), opened=opened)


async def inspect_file(server: Server, file: File) -> pb.InspectFileResponse:
    request = pb.InspectFileRequest(path=(path := file.path), raw=file.raw)
    response: pb.InspectFileResponse = await server.call("InspectFile", request)
    if response.left_out:
        warnings.warn(f"left out {'; '.join(response.left_out)}", stacklevel=1)
    for tensor in response.tensors:
        name = f"{brief(tensor.key)} of {brief(path)}" if tensor.key else brief(path)
        warn_of(name, parsed_attrs(tensor.labels.attrs))
    return response


def warn_of(name: str, attrs: Attrs) -> None:
    for cause in warnings_in(attrs):
        warnings.warn(f"{name}: {cause}", stacklevel=1)


def file_leaves(server: Server, file: File, found: pb.InspectFileResponse) -> list[Expression]:
    file = file._replace(version=found.version, inspected_by=server)
    return [Expression(decode_info(tensor.info), source=file._replace(key=tensor.key)) for tensor in found.tensors]
