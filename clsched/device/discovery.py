"""Finding the devices to serve on."""

import asyncio
import contextlib
import logging
import shutil
import sys
from pathlib import Path

import pyopencl as cl

from clsched.device import selftest
from clsched.device.device import Device, Family, kind_of
from clsched.errors import Error, Unavailable, brief

log = logging.getLogger(__name__)

_ADVICE = (
    "Install your GPU's OpenCL driver (NVIDIA needs /etc/OpenCL/vendors/nvidia.icd too), "
    "or PoCL for the CPU (Debian: apt install pocl-opencl-icd)."
)


async def open_devices(
    selector: str | None = None, *, memory: int | None = None, kernels: Family | None = None
) -> list[Device]:
    """Opens the devices that match and pass a self-test. Raises Unavailable if there is none.

    `selector` is "gpu", "cpu" or part of a device's name. By default it is all GPUs and accelerators, or with none of
    those the CPU devices of one platform. `memory` bounds each device's pool, in bytes. `kernels` picks a family of
    kernels other than the device's own.
    """
    faults, devices = [], []
    for candidate in await asyncio.to_thread(_select, selector):
        try:
            devices.append(await asyncio.to_thread(_open, candidate, memory, kernels))
        except (cl.Error, Error, OSError) as error:
            faults.append(f"{candidate.name.strip()}: {_cause(error)}")
            log.warning("device failed its self-test", extra={"device": candidate.name, "cause": str(error)})
    if not devices:
        raise Unavailable(f"no OpenCL device passed its self-test ({'; '.join(faults)})", "NO_DEVICE")
    return devices


def _cause(error: Exception) -> str:
    if "unknown target CPU" in str(error):
        return (
            "this PoCL is too old for the CPU (the bundled one cannot run on AMD's Zen 5). Install the system's PoCL "
            "(Debian: apt install pocl-opencl-icd), and pip uninstall pocl-binary-distribution"
        )
    lines = str(error).strip().splitlines()
    return next((line for line in lines if "error:" in line), lines[0])  # of a build, the compiler's first


def _open(candidate: cl.Device, memory: int | None, kernels: Family | None) -> Device:
    # PoCL links each kernel with the system's linker and C runtime, and aborts the process if they are missing.
    if "PoCL 3" in candidate.platform.version and sys.platform == "linux" and not _can_link():
        raise Unavailable("PoCL needs a linker and the C runtime (Debian: apt install gcc libc6-dev)")
    device = Device(candidate, memory, kernels)
    selftest.run(device)
    return device


def _can_link() -> bool:
    wanted = ("lib*/gcc/*/*/libgcc.a",), ("lib*/libc.so", "lib/*/libc.so")
    return bool(shutil.which("ld")) and all(any(any(Path("/usr").glob(p)) for p in patterns) for patterns in wanted)


def _select(selector: str | None) -> list[cl.Device]:
    found = _listed()
    if selector is None:
        chosen = [d for d in found if kind_of(d) != "cpu"] or found
    else:
        words = {word.strip().lower() for word in selector.split(",")}
        names = words - {"gpu", "cpu"}
        chosen = [d for d in found if kind_of(d) in words or any(name in d.name.lower() for name in names)]
    if not chosen:
        seen = f"found only {', '.join(f'{d.name.strip()} ({kind_of(d)})' for d in found)}" if found else "found none"
        wanted = "an OpenCL device" if selector is None else f"an OpenCL device that matches {brief(selector)}"
        raise Unavailable(f"looked for {wanted}, and {seen}. {_ADVICE}", "NO_DEVICE")
    # Every CPU platform offers the same cores.
    cpu_platform = next((d.platform for d in chosen if kind_of(d) == "cpu"), None)
    return [d for d in chosen if kind_of(d) != "cpu" or d.platform == cpu_platform]


def _listed() -> list[cl.Device]:
    """Every device once, although a driver that is registered in two ways lists its devices twice."""
    devices: dict[tuple[str, str, int], cl.Device] = {}
    with contextlib.suppress(cl.Error):  # There may be no platform, and a platform may have no device.
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                for number, device in enumerate(platform.get_devices()):
                    devices.setdefault((platform.name, platform.version, number), device)
    return list(devices.values())
