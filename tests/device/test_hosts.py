"""What differs from one host to another: containers' limits, and the modules that Python has."""

import secrets
import subprocess
import sys
from types import SimpleNamespace

import pyopencl as cl
import pytest

from clsched import __version__
from clsched.device import memory, open_devices
from clsched.errors import Unavailable
from clsched.limits import GIB
from tests.support.servers import command


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/\n", {"memory.max": GIB}),
        ("0::/pods/a\n", {"pods/a/memory.max": "max", "pods/memory.max": GIB}),
        ("5:cpu:/x\n4:memory:/docker/abc\n", {"memory/memory.limit_in_bytes": GIB}),
    ],
)
def test_a_containers_limit_is_found(tmp_path, groups, files):
    for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
        (path := (tmp_path / "sys/fs/cgroup" / name).resolve()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(text))
    assert list(memory.container_limits(tmp_path)) == [GIB]


async def test_the_default_memory_heeds_it(monkeypatch):
    monkeypatch.setattr(memory, "container_limits", lambda: [GIB])
    (device, *_) = await open_devices("cpu")
    await device.close()
    assert device.pool.capacity == int(0.6 * GIB)


@pytest.mark.parametrize(("integrated", "expected"), [(True, 0.6 * GIB), (False, 0.9 * 8 * GIB)])
def test_an_integrated_gpus_memory_counts_as_the_hosts(monkeypatch, integrated, expected):
    monkeypatch.setattr(memory, "container_limits", lambda: [GIB])
    gpu = SimpleNamespace(type=cl.device_type.GPU, host_unified_memory=integrated, global_mem_size=8 * GIB)
    assert memory.default_capacity(gpu) == int(expected)


async def test_a_cpu_that_is_too_new_for_pocl_is_told_what_to_install(monkeypatch):
    def fail(*arguments):
        raise Unavailable("the build failed\nerror: unknown target CPU 'generic'")

    monkeypatch.setattr("clsched.device.discovery._open", fail)
    with pytest.raises(Unavailable, match=r"too old for the CPU.*apt install pocl-opencl-icd"):
        await open_devices("cpu")


def python(code):
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_the_client_imports_without_posix_modules_or_a_driver():
    blocked = "fcntl", "resource", "pyopencl", "typer"
    assert python(f"import sys; sys.modules |= dict.fromkeys({blocked}); import clsched_client.sync; print(1)") == "1\n"


def test_shared_memory_needs_no_memfd_in_python():
    code = """
import fcntl, os
for name in "memfd_create", "F_ADD_SEALS", "F_GET_SEALS", "F_SEAL_SHRINK":
    vars(os).pop(name, None), vars(fcntl).pop(name, None)
from clsched_client import sync
with sync.connect() as client:
    print(client.tensor([1, 2, 3])[::-1].read(out=client.shared_array(3, "i8")))
"""
    assert python(code) == "[3 2 1]\n"


def test_the_version():
    assert command("--version").stdout == f"clsched {__version__}\n"


async def test_a_compiler_warning_stays_out_of_the_log(start, capfd):
    """A CPU without AVX-512 warns of every wide vector. The name is new, so that no cache has the program."""
    program = (await start()).worker.device.program
    capfd.readouterr()
    assert not program._build(f"#warning wide\nvoid unused_{secrets.token_hex()}(void) {{}}", 1)
    assert capfd.readouterr().err == ""
