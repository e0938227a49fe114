"""Whole calls whose results land in CUDA memory, beside the other ways to get them there. It needs PyTorch."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import check, medians, noise, report
from clsched.limits import format_size
from clsched_client import Client

PATCH = (32, 32, 32)


async def cuda(client: Client) -> None:
    if (await client.devices())[0].kind != "gpu":
        return
    import torch

    async def finished(work: Callable[[], Any]) -> Any:
        result = work()
        torch.cuda.synchronize()
        return result

    array = noise((515, 511, 510), np.int16)
    volume, own = await client.put(array), torch.from_numpy(array).cuda()
    out, on_host = await client.cuda_array(array.T.shape, np.int16), await client.shared_array(array.T.shape, np.int16)
    host_tensor, ordinary, ordinary_too = (
        torch.from_numpy(on_host),
        *(own.new_empty(array.T.shape) for _ in "12"),
    )
    torch.cuda.cudart().cudaHostRegister(host_tensor.data_ptr(), on_host.nbytes, 0)  # Pinned, the way up is fastest.

    async def through_the_host() -> None:
        await volume.T.read(out=on_host)
        await finished(partial(ordinary_too.copy_, host_tensor))

    runs = {"a cuda_array": partial(volume.T.read, out=out), "a PyTorch tensor": partial(volume.T.read, out=ordinary)}
    seconds = await medians(runs | {"host": through_the_host}, 21)
    torch.cuda.cudart().cudaHostUnregister(host_tensor.data_ptr())
    for result in (torch.from_dlpack(out), ordinary, ordinary_too):
        check(result.cpu().numpy(), array.T)
    for name in runs:
        measure, baseline = f"{format_size(array.nbytes)} permuted into {name}", seconds["host"] * 1e3
        ours = seconds[name] * 1e3
        report(measure, f"{ours:.2f} ms", f"through shared host memory {baseline:.2f} ms", baseline / ours)

    large = await volume.tile((4, 2, 2)).keep()
    out, expected = await client.cuda_array(large.T.shape, np.int16), own.tile((4, 2, 2)).permute(2, 1, 0).contiguous()
    target = torch.empty_like(expected)
    runs = {"ours": partial(large.T.read, out=out), "copy": partial(finished, partial(target.copy_, expected))}
    ours, copy = (each * 1e3 for each in (await medians(runs, 21)).values())
    check(torch.equal(torch.from_dlpack(out), expected), True)
    measure = f"{format_size(large.nbytes)} permuted into a cuda_array"
    report(measure, f"{ours:.2f} ms", f"a device copy {copy:.2f} ms", copy / ours)
    del large, expected, target

    out, rng, times = await client.cuda_array((1024, *PATCH), np.float32), np.random.default_rng(), []
    windows = own.unfold(0, PATCH[0], 1).unfold(1, PATCH[1], 1).unfold(2, PATCH[2], 1)

    def sliced(origins: np.ndarray) -> Any:
        d, h, w = PATCH
        return torch.stack([own[z : z + d, y : y + h, x : x + w] for z, y, x in origins.tolist()]).float() * 0.25 + 1

    def indexed(origins: np.ndarray) -> Any:
        return windows[tuple(torch.from_numpy(origins).cuda().T)].float() * 0.25 + 1

    for _ in range(30):
        origins, marks = rng.integers(0, np.subtract(array.shape, PATCH), (1024, 3)), [time.perf_counter()]
        await volume.patches(origins, PATCH).rescale(0.25, 1).read(out=out)
        marks.append(time.perf_counter())
        results = []
        for way in (sliced, indexed):
            results.append(await finished(partial(way, origins)))
            marks.append(time.perf_counter())
        check([torch.equal(torch.from_dlpack(out), result) for result in results], [True, True])
        times.append(np.diff(marks) * 1e3)
    ours, *theirs = np.median(times, axis=0)
    for name, each in zip(("slicing and stacking", "indexing unfolded windows"), theirs, strict=True):
        report("1,024 normalised patches, new origins", f"{ours:.2f} ms", f"PyTorch {name} {each:.2f} ms", each / ours)
