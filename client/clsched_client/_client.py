"""The asynchronous face of the client."""

from collections.abc import AsyncIterable, AsyncIterator, Generator, Iterable, Sequence
from typing import Any, NoReturn, Self, Unpack

from clsched.errors import InvalidArgument
from clsched.labels import KEY
from clsched.ops.downsampling import DownsampleMethod
from clsched.tensor import Array
from clsched_client._api.changes import appending, writing
from clsched_client._api.prefetch import Feed, prefetched_async
from clsched_client._api.session import Address, Path, Session
from clsched_client._lazy import Lazy
from clsched_client._transport.connection import TLS
from clsched_client._transport.values import KeepOptions, RunOptions, SaveOptions, options_of


class Tensor(Lazy):
    """A resident tensor, a borrowed array, or an expression over those. Made by a Client."""

    __slots__ = ()

    async def read(self, *, out: Any = None, **options: Unpack[RunOptions]) -> Array:
        """Runs the expression and fetches the result, into `out` if given. Cancelling the task cancels the job."""
        return await self._attached._read_one(self, out, options_of(options))  # type: ignore[no-any-return]

    async def keep(self, name: str | None = None, *, lazy: bool = False, **options: Unpack[KeepOptions]) -> "Tensor":
        """Runs the expression and leaves the result resident. Cancelling the task cancels the job.

        With `lazy` it names the expression itself, as a read-only tensor that follows its named inputs.
        """
        return (await self._attached.keep([self], [name], lazy=lazy, **options))[0]  # type: ignore[no-any-return]

    async def save(
        self,
        path: Path,
        *,
        chunks: Sequence[int] | None = None,
        levels: int | None = None,
        method: DownsampleMethod | None = None,
        **options: Unpack[SaveOptions],
    ) -> None:
        """Has the server write it under its data root, in the format that the extension names, whole or not at all.

        An .ome.zarr gets `levels`, by default down to one that fits a screen. The `method` of those is "mean", or for a
        label image "mode".
        """
        await self._attached._save({str(self.attrs.get(KEY, "tensor")): self}, path, chunks, levels, method, options)

    async def write(self, data: Any, **options: Unpack[RunOptions]) -> None:
        """Writes an array, a number or an expression to a resident tensor, or to a region as in `t[3].write(x)`."""
        await self._attached._change(writing, self, data, options_of(options))

    async def append(self, data: Any, **options: Unpack[RunOptions]) -> "Tensor":
        """Grows a resident tensor along axis 0, and gives a handle with the new shape. This one keeps its own."""
        return await self._attached._change(appending, self, data, options_of(options))  # type: ignore[no-any-return]

    async def delete(self) -> None:
        """Frees a resident tensor, once the jobs that were started on it are done."""
        await self._attached.delete(self)

    def __setitem__(self, index: Any, data: Any) -> NoReturn:
        raise InvalidArgument("an assignment cannot be awaited; use `await tensor[index].write(data)`")

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise InvalidArgument("an asynchronous tensor is not an array; use `await tensor.read()`")

    def __dlpack__(self, **options: object) -> NoReturn:
        raise InvalidArgument("an asynchronous tensor is not an array; use `to_torch(await tensor.read())`")


class Client(Session[Tensor]):
    """Made by `connect`. Use it from the event loop that connected it."""

    def prefetch(
        self,
        batches: Iterable[Any] | AsyncIterable[Any],
        *,
        ahead: int = 2,
        cuda: bool = False,
        **options: Unpack[RunOptions],
    ) -> AsyncIterator[Any]:
        """The results of tensors, or of lists or dicts of them, in order. `ahead` more are read meanwhile.

        With `cuda` they are CUDA arrays from a ring, each valid for the work that is enqueued before the next is asked
        for. Closing or dropping the iterator cancels the rest.
        """
        return prefetched_async(Feed(self, batches, ahead, cuda, options), batches)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class _Connecting:
    def __init__(self, address: Address, token: str | None, tls: bool | TLS) -> None:
        self._client, self._arguments = Client(Tensor), (address, token, tls)

    def __await__(self) -> Generator[Any, None, Client]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Client:
        return await self._client._open(*self._arguments)

    async def __aexit__(self, *exception: object) -> None:
        await self._client.close()


def connect(address: Address = ..., *, token: str | None = None, tls: bool | TLS = False) -> _Connecting:
    """Gives a Client, by `async with`, or by `await` and later `close()`.

    `address` is `host:port`, `unix:path`, or a list of servers. With it left out, a server runs inside this process.
    """
    return _Connecting(address, token, tls)
