"""The CUDA driver, by way of NVIDIA's cuda-bindings. Every call here blocks, and may run on any thread."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from clsched.errors import Internal, NotFound, ResourceExhausted, Unavailable
from clsched.tensor import integer

_CONTEXT_EVENTS_VERSION = 12050  # From CUDA 12.5 on, one event can follow all of a context's streams.
_BLOCKING_SYNC, _DISABLE_TIMING = 1, 2


@cache
def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise Unavailable("CUDA arrays need `pip install cuda-bindings`, as in clsched[cuda]", "NO_CUDA") from None
    try:
        (code,) = driver.cuInit(0)
    except RuntimeError as error:
        raise Unavailable(f"CUDA arrays need NVIDIA's driver: {str(error).splitlines()[0]}", "NO_CUDA") from None
    if code:
        raise Unavailable(f"CUDA arrays need an NVIDIA GPU, and its driver says {code.name}", "NO_CUDA")
    return driver


def _call(name: str, *arguments: Any) -> Any:
    code, *results = getattr(_driver(), name)(*arguments)
    if code.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise ResourceExhausted("the card has too little free memory; the server takes its --memory", "OUT_OF_MEMORY")
    if code:
        raise Internal(f"{name} failed with {code.name} in this process", "CUDA_FAILED")
    return results[0] if results else None


def cards_for(number: int | None) -> list["Card"]:
    """The card with that number in CUDA. With none, all that this process sees, the thread's current one first."""
    numbers = range(_call("cuDeviceGetCount"))
    if number is None:
        current = int(_call("cuCtxGetDevice")) if int(_call("cuCtxGetCurrent")) else 0
        return [Card.numbered(each) for each in sorted(numbers, key=lambda each: each != current)]
    if (number := integer("cuda_array: device", number)) not in numbers:
        raise NotFound(f"this process has no CUDA device {number}; it sees {len(numbers)}", "NO_SUCH_CARD")
    return [Card.numbered(number)]


class Card:
    """It works in the primary context, which PyTorch, CuPy and JAX use too."""

    @staticmethod
    @cache
    def numbered(number: int) -> "Card":
        return Card(number)

    def __init__(self, number: int) -> None:
        self.number, self._device = number, _call("cuDeviceGet", number)
        self.uuid: bytes = _call("cuDeviceGetUuid", self._device).bytes
        self._context = None  # It takes memory on the card, so it is made only for a card that is used.

    def synchronize(self) -> None:
        """Waits for all that this process has started on the card, on any stream."""
        with self._current():
            _call("cuCtxSynchronize")

    def fence(self) -> Callable[[], None]:
        """Returns at once. What it gives waits for all that this process has started on the card so far."""
        if _call("cuDriverGetVersion") < _CONTEXT_EVENTS_VERSION:
            return self.synchronize
        with self._current():
            event = _call("cuEventCreate", _BLOCKING_SYNC | _DISABLE_TIMING)
            weakref.finalize(
                wait := partial(_call, "cuEventSynchronize", event), _driver().cuEventDestroy, event
            ).atexit = False
            _call("cuCtxRecordEvent", self._context, event)
        return wait

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Either address may be the host's. The copy is complete on return."""
        with self._current():
            _call("cuMemcpy", target, source, nbytes)
            _call("cuStreamSynchronize", 0)

    def rounded(self, nbytes: int) -> int:
        """The size of an allocation that holds that many bytes."""
        least = _driver().CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        unit: int = _call("cuMemGetAllocationGranularity", self._properties(), least)
        return -(-nbytes // unit) * unit

    def allocate(self, size: int) -> tuple["Allocation", int]:
        """Zeroed memory of a `rounded` size, and a descriptor for it, which the caller closes."""
        properties, access = self._properties(), _driver().CUmemAccessDesc()
        access.location = properties.location
        access.flags = _driver().CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        with self._current(), contextlib.ExitStack() as always:
            handle = _call("cuMemCreate", size, properties, 0)
            always.callback(_call, "cuMemRelease", handle)  # The mapping keeps the memory.
            memory = Allocation(address := int(_call("cuMemAddressReserve", size, 0, 0, 0)))
            weakref.finalize(memory, self._free, address, size).atexit = False
            _call("cuMemMap", address, size, 0, handle, 0)
            _call("cuMemSetAccess", address, size, [access], 1)
            _call("cuMemsetD8", address, 0, size)
            _call("cuStreamSynchronize", 0)
            return memory, _call("cuMemExportToShareableHandle", handle, properties.requestedHandleTypes, 0)

    def _free(self, address: int, size: int) -> None:
        """Kernels of other libraries may still be reading it. After a fault or a fork, nothing can be freed."""
        with contextlib.suppress(Internal), self._current():
            _call("cuCtxSynchronize")
            _call("cuMemUnmap", address, size)
            _call("cuMemAddressFree", address, size)

    def _properties(self) -> Any:
        driver = _driver()
        properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.number
        properties.requestedHandleTypes = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        return properties

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        if self._context is None:
            self._context = _call("cuDevicePrimaryCtxRetain", self._device)
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent")


class Allocation:
    """The memory is freed when this is dropped."""

    def __init__(self, address: int) -> None:
        self.address = address
