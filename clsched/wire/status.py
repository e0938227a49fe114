"""Errors to and from gRPC statuses and Failure messages."""

from collections.abc import Iterable

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from clsched.errors import BadIndex, Error, Internal
from clsched.wire import clsched_pb2 as pb

_DOMAIN = "clsched"
_DETAILS_HEADER = "grpc-status-details-bin"
_MAX_MESSAGE_BYTES = 1500  # it travels twice, once percent-encoded, in headers that gRPC limits to 8 KiB

_CLASSES: dict[str, type[Error]] = {kind.code: kind for kind in Error.__subclasses__()}


def to_status(error: Error) -> grpc.Status:
    status = status_pb2.Status(code=grpc.StatusCode[error.code].value[0], message=_message(error))
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain=_DOMAIN))
    return rpc_status.to_status(status)  # type: ignore[no-any-return]


def from_status(code: grpc.StatusCode, message: str, trailers: Iterable[tuple[str, str | bytes]]) -> Error:
    info = error_details_pb2.ErrorInfo()
    for key, value in trailers:
        if key == _DETAILS_HEADER:
            for detail in status_pb2.Status.FromString(value).details:
                detail.Unpack(info)
    return from_failure(pb.Failure(code=code.name, reason=info.reason, message=message))


def to_failure(error: Error) -> pb.Failure:
    return pb.Failure(code=error.code, reason=error.reason, message=_message(error))


def from_failure(failure: pb.Failure) -> Error:
    kind = BadIndex if failure.reason == "BAD_INDEX" else _CLASSES.get(failure.code, Internal)
    return kind(failure.message, failure.reason or failure.code)


def _message(error: Error) -> str:
    return str(error).encode(errors="backslashreplace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
