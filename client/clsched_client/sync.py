"""The client without `await`. It is safe from several threads, and inside a running event loop such as Jupyter's."""

import atexit
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, overload

import numpy as np
from numpy.typing import DTypeLike

from clsched.graph.expression import flatten
from clsched.graph.graph import Graph
from clsched.labels import KEY
from clsched.limits import MIB
from clsched.ops.downsampling import DownsampleMethod
from clsched.tensor import Array, Quantization
from clsched_client._api.arguments import AxesLike, Names
from clsched_client._api.background import block_on, submit
from clsched_client._api.changes import appending, checked_data, writing
from clsched_client._api.prefetch import Feed, prefetched
from clsched_client._api.session import Address, Path, Session
from clsched_client._interop.arrays import as_array
from clsched_client._interop.cuda import cards_for
from clsched_client._interop.cuda_array import CudaArray
from clsched_client._interop.labelled import with_labels_of
from clsched_client._interop.numpy import announce
from clsched_client._lazy import Lazy
from clsched_client._transport.connection import TLS
from clsched_client._transport.leaves import Handle
from clsched_client._transport.values import KeepOptions, RunOptions, SaveOptions, options_of

__all__ = ["Client", "Tensor", "connect"]

K = TypeVar("K")
T = TypeVar("T")
P = ParamSpec("P")

_LOOPED_BYTES = MIB  # A loop reads this much at a time.


class Tensor(Lazy):
    """Made by a Client, and like `clsched_client.Tensor`. `np.asarray(tensor)` reads it."""

    __slots__ = ("_rows",)
    _rows: Callable[[], Array]
    """If a loop gave it, this has its values from one read of many rows."""

    def read(self, *, out: Any = None, **options: Unpack[RunOptions]) -> Array:
        return block_on(self._usable.read(self, out=out, **options))

    def submit(self, *, out: Any = None, **options: Unpack[RunOptions]) -> Future[Array]:
        """Starts a read. Cancelling the future cancels the job."""
        return submit(self._usable.read(self, out=out, **options))

    def keep(self, name: str | None = None, *, lazy: bool = False, **options: Unpack[KeepOptions]) -> "Tensor":
        return block_on(self._usable.keep([self], [name], lazy=lazy, **options))[0]

    def save(
        self,
        path: Path,
        *,
        chunks: Sequence[int] | None = None,
        levels: int | None = None,
        method: DownsampleMethod | None = None,
        **options: Unpack[SaveOptions],
    ) -> None:
        block_on(self._usable._save({str(self.attrs.get(KEY, "tensor")): self}, path, chunks, levels, method, options))

    def write(self, data: Any, **options: Unpack[RunOptions]) -> None:
        block_on(self._usable._change(writing, self, self._data(data, writing), options_of(options)))

    def append(self, data: Any, **options: Unpack[RunOptions]) -> "Tensor":
        return block_on(self._usable._change(appending, self, self._data(data, appending), options_of(options)))

    def delete(self) -> None:
        block_on(self._usable.delete(self))

    def __setitem__(self, index: Any, data: Any) -> None:
        self[index].write(data)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a tensor on a server cannot become an array without a copy")
        announce(self.nbytes)
        array = self._rows().copy() if hasattr(self, "_rows") else self.read()
        return array if dtype is None else array.astype(dtype, copy=False)

    def __iter__(self) -> Iterator[Any]:
        """NumPy's numbers, or else lazy rows. Small rows that become arrays are read many at a time."""
        count = max(_LOOPED_BYTES * len(self) // max(self.nbytes, 1), 1)
        if self.ndim == 1:
            blocks = [self] if len(self) <= count else (self[at : at + count] for at in range(0, len(self), count))
            return itertools.chain.from_iterable(map(np.asarray, blocks))
        handles = [leaf.source for leaf in flatten([self._expression]).leaves if isinstance(leaf.source, Handle)]
        sees_writes = all(each.made_from is None for each in handles)  # Not those to a derived tensor's inputs.
        return self._looped_rows(count, handles) if count > 1 and sees_writes else super().__iter__()

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(f"only an integer tensor of rank 0 is an index, and this is {self._expression.info}")
        return int(self)

    def __complex__(self) -> complex:
        return complex(self._number())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._number().item(), digits)

    def __format__(self, specification: str) -> str:
        return format(self._number(), specification) if specification or not self.shape else repr(self)

    def __str__(self) -> str:
        return repr(self) if self.shape else str(self._number())

    def __dlpack__(self, **options: Any) -> Any:
        """Reads it, which is how `torch.as_tensor` takes it."""
        if self.dtype.isbuiltin != 1:
            raise BufferError(f"NumPy cannot export {self.dtype}; use `to_torch(tensor.read())`")
        return self.read().__dlpack__(**options)

    def _looped_rows(self, count: int, handles: list[Handle]) -> Iterator["Tensor"]:
        """A block is read again once this client has written to what it is made of."""
        block = functools.lru_cache(1)(
            lambda start, revisions: np.asarray(self[start : start + count] if len(self) > count else self)
        )

        def values(position: int) -> Array:
            return block(position // count * count, tuple([each.revision for each in handles]))[position % count]  # type: ignore[no-any-return]

        for position in range(len(self)):
            row = self[position]
            row._rows = functools.partial(values, position)
            yield row

    def _data(self, data: Any, kind: object) -> Any:
        """A CUDA array is taken here, since the current card and stream are this thread's."""
        return data if isinstance(data, Lazy) else checked_data(data, self._expression, kind)

    @property
    def _usable(self) -> "Session[Tensor]":
        session: Session[Tensor] = self._attached
        session._check_process()
        return session


def _blocking(call: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(call)
    def blocking(self: "Client", /, *arguments: P.args, **options: P.kwargs) -> T:
        return block_on(call(self._usable, *arguments, **options))

    return blocking


class Client:
    """Made by `connect`. Its calls are those of `clsched_client.Client`."""

    run = _blocking(Session[Tensor].run)
    save = _blocking(Session[Tensor].save)
    zeros = _blocking(Session[Tensor].zeros)
    open = _blocking(Session[Tensor].open)
    load = _blocking(Session[Tensor].load)
    load_all = _blocking(Session[Tensor].load_all)
    inspect = _blocking(Session[Tensor].inspect)
    get = _blocking(Session[Tensor].get)
    attach = _blocking(Session[Tensor].attach)
    tensors = _blocking(Session[Tensor].tensors)
    snapshot = _blocking(Session[Tensor].snapshot)
    delete = _blocking(Session[Tensor].delete)
    devices = _blocking(Session[Tensor].devices)
    jobs = _blocking(Session[Tensor].jobs)
    cancel = _blocking(Session[Tensor].cancel)
    tenants = _blocking(Session[Tensor].tenants)
    shared_array = _blocking(Session[Tensor].shared_array)

    def __init__(self, session: Session[Tensor]) -> None:
        self._session = session

    def tensor(self, array: Any, *, quantization: Quantization | None = None, axes: AxesLike = None) -> Tensor:
        return self._session.tensor(array, quantization=quantization, axes=axes)

    def apply(self, graph: Graph, inputs: Any) -> list[Tensor]:
        return self._session.apply(graph, inputs)

    @overload
    def read(self, tensors: Sequence[Tensor], *, out: Any = None, **options: Unpack[RunOptions]) -> list[Array]: ...
    @overload
    def read(
        self, tensors: Mapping[K, Tensor], *, out: Any = None, **options: Unpack[RunOptions]
    ) -> dict[K, Array]: ...
    def read(self, tensors: Any, *, out: Any = None, **options: Unpack[RunOptions]) -> Any:
        return block_on(self._usable.read(tensors, out=out, **options))

    def submit(self, tensors: Any, *, out: Any = None, **options: Unpack[RunOptions]) -> Future[Any]:
        """Starts a `read` of a list or a dict. Cancelling the future cancels the job."""
        given = dict(tensors) if isinstance(tensors, Mapping) else list(tensors) if type(tensors) is list else tensors
        return submit(self._usable.read(given, out=out, **options))

    def prefetch(
        self, batches: Iterable[Any], *, ahead: int = 2, cuda: bool = False, **options: Unpack[RunOptions]
    ) -> Iterator[Any]:
        return prefetched(Feed(self._usable, batches, ahead, cuda, options), batches)

    @overload
    def keep(
        self, tensors: Sequence[Tensor], name: Names = None, *, lazy: bool = False, **options: Unpack[KeepOptions]
    ) -> list[Tensor]: ...
    @overload
    def keep(
        self,
        tensors: Mapping[K, Tensor],
        *,
        prefix: str | None = None,
        lazy: bool = False,
        **options: Unpack[KeepOptions],
    ) -> dict[K, Tensor]: ...
    def keep(
        self,
        tensors: Any,
        name: Names = None,
        *,
        prefix: str | None = None,
        lazy: bool = False,
        **options: Unpack[KeepOptions],
    ) -> Any:
        return block_on(self._usable.keep(tensors, name, prefix=prefix, lazy=lazy, **options))  # type: ignore[call-overload]

    def put(
        self,
        array: Any,
        *,
        quantization: Quantization | None = None,
        name: str | None = None,
        **options: Unpack[KeepOptions],
    ) -> Tensor:
        given = with_labels_of(array, options)
        return block_on(self._usable.put(as_array(array), quantization=quantization, name=name, **given))

    def cuda_array(self, shape: int | Sequence[int], dtype: DTypeLike, *, device: int | None = None) -> CudaArray:
        return block_on(self._usable._cuda_array(shape, dtype, cards_for(device)))  # The current card is this thread's.

    def close(self) -> None:
        atexit.unregister(self._close_at_exit)
        if self._session._first_pid == os.getpid():
            block_on(self._session.close())

    def _close_at_exit(self) -> None:
        with contextlib.suppress(RuntimeError):  # by now an embedded server gets no threads to free its devices on
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _usable(self) -> Session[Tensor]:
        self._session._check_process()
        return self._session


def connect(address: Address = ..., *, token: str | None = None, tls: bool | TLS = False) -> Client:
    """An open client, which is also a context manager. One that is left open is closed when the process exits."""
    client = Client(Session(Tensor))
    try:
        block_on(client._session._open(address, token, tls))
    except KeyboardInterrupt:  # It may have come just as the client had connected.
        client.close()
        raise
    atexit.register(client._close_at_exit)
    return client
