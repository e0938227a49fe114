"""The error classes. Each stands for one gRPC status code and carries a stable, machine-readable reason."""

import errno
import logging
import re
from typing import ClassVar, Self

__all__ = ["AlreadyExists", "Cancelled", "DeadlineExceeded", "Error", "Internal", "InvalidArgument", "NotFound"]
__all__ += ["PermissionDenied", "ResourceExhausted", "Unauthenticated", "Unavailable"]

log = logging.getLogger(__name__)

_BRIEF_LENGTH = 120


class Error(Exception):
    """The base of every error that clsched raises."""

    code: ClassVar[str] = "UNKNOWN"
    """The name of the gRPC status code, which each class here is named after."""

    def __init_subclass__(cls) -> None:
        if Error in cls.__bases__ and cls.__module__ == __name__:
            cls.code = re.sub(r"(?<=.)(?=[A-Z])", "_", cls.__name__).upper()

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason or self.code

    def within(self, place: str) -> Self:
        """The same error, with the place where it arose in front of its message."""
        return type(self)(f"{place}: {self}", self.reason)


class InvalidArgument(Error, ValueError):
    """The request is wrong, whatever the server's state."""


class BadIndex(InvalidArgument, IndexError):
    """An index or an axis does not fit the tensor."""

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message, reason or "BAD_INDEX")


class NotFound(Error):
    """The tensor, file or device does not exist, or no longer does."""


class AlreadyExists(Error):
    """The name is taken."""


class ResourceExhausted(Error):
    """The request passes a limit or does not fit in memory."""


class DeadlineExceeded(Error, TimeoutError):
    """The job's timeout passed, or its transfer stalled."""


class Unavailable(Error):
    """The server or its device cannot be reached, or is shutting down."""


class Unauthenticated(Error):
    """The token is missing or unknown."""


class PermissionDenied(Error):
    """The caller may not do this."""


class Cancelled(Error):
    """The job was cancelled before it finished."""


class Internal(Error):
    """The server or the driver failed. The server's log has the details."""


def exhaustion(error: BaseException, who: str = "the server") -> ResourceExhausted | None:
    """The error to report, if this one means that the process has run out of descriptors or of memory."""
    code = error.errno if isinstance(error, OSError) else None
    if code in (errno.EMFILE, errno.ENFILE):
        return ResourceExhausted(f"{who} has run out of file descriptors; raise `ulimit -n`", "OUT_OF_DESCRIPTORS")
    no_stack = isinstance(error, RuntimeError) and "can't start new thread" in str(error)
    if code == errno.ENOMEM or isinstance(error, MemoryError) or no_stack:
        return ResourceExhausted(f"{who} has run out of host memory or of address space", "OUT_OF_MEMORY")
    return None


def typed(error: BaseException, **context: str) -> Error:
    """The error that a server reports. What was not foreseen goes to the log, and the caller learns no more."""
    if isinstance(error, Error):
        return error.with_traceback(None)
    if exhausted := exhaustion(error):
        return exhausted
    log.error("unexpected error", exc_info=error, extra=context)
    return Internal("the server failed unexpectedly; its log has the details")


def without_frames(error: Error) -> Error:
    """A copy, for an error that is kept or raised again. The first would hold on to all that its frames refer to."""
    return type(error)(str(error), error.reason)


def brief(value: object) -> str:
    """A caller's value as it appears in a message: control characters escaped, and of bounded length."""
    text = repr(value)
    return text if len(text) <= _BRIEF_LENGTH else f"{text[: _BRIEF_LENGTH - 3]}..."


def name_taken(name: str) -> AlreadyExists:
    return AlreadyExists(f"a tensor is already named {brief(name)}; replace=True or --replace swaps it", "NAME_TAKEN")
