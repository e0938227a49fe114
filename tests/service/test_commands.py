import socket
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from clsched.cli import main
from clsched_client import TLS
from tests.support.arrays import assert_same, noise
from tests.support.files import read_one
from tests.support.servers import closed_port, command


@pytest.fixture
def clsched(address, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([*map(str, arguments), "--server", address])
        return stopped.value.code or capsys.readouterr().out

    return run


@pytest.mark.slow
def test_the_demo_runs_with_no_usable_cache_directory(tmp_path):
    run = command("demo", cwd=tmp_path, env={"XDG_CACHE_HOME": "/dev/null/cache", "POCL_CACHE_DIR": "/dev/null/pocl"})
    assert (run.returncode, run.stdout.count("equal to NumPy's"), run.stderr) == (0, 3, "")
    assert np.ptp(Image.open(tmp_path / "clsched-demo.png")) == 255


def test_put_ls_get_and_rm(clsched, tmp_path):
    array, name = noise((5, 6, 7)), "[red]a\x1b[2J"
    np.save(tmp_path / "scan.npy", array)
    assert clsched("put", tmp_path / "scan.npy").startswith("scan: uint16[5, 6, 7]")
    assert "already named 'scan'" in clsched("put", tmp_path / "scan.npy")
    shown = clsched("put", tmp_path / "scan.npy", "--name", name) + clsched("ls")
    assert shown.count(r"[red]a\x1b[2J") == 2
    assert "\x1b" not in shown
    clsched("get", "scan", "-o", tmp_path / "plane.npy", "--index", ":, 2")
    assert_same(np.load(tmp_path / "plane.npy"), array[:, 2])
    assert "no tensor is named 'typo'" in clsched("rm", "scan", "typo")
    clsched("rm", "scan", name)
    assert len(clsched("ls").splitlines()) == 1
    assert "absent.npy: No such file" in clsched("put", tmp_path / "absent.npy")


def test_put_open_tells_of_a_warning_in_a_line(address, data_root):
    with (data_root / "twice.npy").open("wb") as file:
        for _ in range(2):
            np.save(file, np.arange(3))
    run = command("put", "--open", "twice.npy", "--server", address)
    assert command("rm", "twice", "--server", address).returncode == 0
    (line,) = run.stderr.splitlines()
    assert line.startswith("clsched: 'twice.npy': ")


def test_devices_top_and_bench(clsched, blocking):
    name = blocking.devices()[0].name
    assert name in clsched("devices")
    assert name in clsched("top", "--interval", "0.05")
    _, *rows = clsched("bench", "--seconds", "0.05", "--concurrency", "1,8").splitlines()
    assert [(row.split()[0], float(row.split()[1]) > 0) for row in rows] == [("1", True), ("8", True)]


def assert_refused(run, cause):
    assert (run.returncode, len(run.stderr.splitlines()) <= 2, cause in run.stderr) == (1, True, True), run.stderr


@pytest.mark.slow
def test_what_keeps_a_command_from_starting_is_said_in_a_line(spawn, tmp_path):
    assert_refused(command("serve", "--device", "no such card"), "Install your GPU's OpenCL driver")
    assert_refused(command("demo", env={"POCL_DEVICES": "none", "CLSCHED_DEVICE": "cpu"}), "OpenCL device")
    assert_refused(command("ls", "--server", (address := closed_port())), address)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_refused(command("serve", "--listen", f"127.0.0.1:{taken.getsockname()[1]}"), "Address already in use")
    first = spawn(listen=f"unix:{tmp_path}/s")
    assert_refused(command("serve", env={"CLSCHED_LISTEN": first.address}), "another server is there")
    assert command("devices", "--server", first.address).returncode == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--memory", "lots"], "not a size"),
        (["--limit", "speed=9"], "no limit 'speed'"),
        (["--listen", "50051"], "HOST:PORT"),
        (["--listen", "0.0.0.0:0"], "--insecure"),
        (["--tls-cert", "cert.pem"], "both"),
        (["--data-root", "/dev/null"], "not a directory"),
    ],
)
def test_bad_flags(flags, cause):
    with pytest.raises(SystemExit, match=cause):
        main(["serve", *flags])


def test_converting_and_reducing_flags(clsched, tmp_path):
    array, source, out = noise((4, 6, 8), "uint16") >> 8, tmp_path / "in.npy", tmp_path / "out.npy"
    np.save(source, array)
    for flags, expected in (
        (["--max", "0", "--window", "0,255", "--permute", "1,0"], array.max(0).astype("u1").T),
        (["--index", "1", "--downsample", "2:stride", "--dtype", "float16"], array[1, ::2, ::2].astype("f2")),
        (["--sum", "all"], np.asarray(array.sum())),
        (["--rescale", "0.5,-1"], array.astype("f4") / 2 - 1),
        (["--histogram", "4,0,256"], np.histogram(array, 4, (0, 256))[0]),
    ):
        clsched("run", source, "-o", out, *flags)
        assert_same(np.load(out), expected)
    assert "--window: '5' must be 2 numbers" in clsched("run", source, "-o", out, "--window", "5")


PEAK = """
import atexit, os, pathlib
os.cpu_count = lambda: 2  # Zarr has a shard in flight for each core. With many, the smaller result would not fill them.
from clsched.cli import main
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]))
main()
"""


def peak_of(*arguments):
    """A command's memory, in KiB."""
    return int(subprocess.check_output([sys.executable, "-c", PEAK, *arguments]).split()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".npy", ".safetensors", ".npz", ".zarr", ".ome.zarr", ".ome.tif"])
def test_the_memory_of_get_does_not_grow_with_the_result(address, blocking, tmp_path, suffix):
    array, output = np.resize(np.arange(1, 252, dtype=np.uint8), (96, 2048, 2048)), tmp_path / f"out{suffix}"
    tensor, peaks = blocking.put(array, name="large"), []
    try:
        for planes in (16, 96):  # These are 64 and 384 MiB.
            peaks.append(peak_of("get", "large", "-o", output, "--index", f":{planes}", "--server", address))
    finally:
        tensor.delete()
    assert peaks[1] - peaks[0] < 48 * 1024, peaks
    assert list(tmp_path.iterdir()) == [output]
    assert np.array_equal(read_one(output), array)


@pytest.mark.slow
def test_the_memory_of_run_on_a_server_does_not_grow_with_the_result(address, tmp_path):
    source, output, peaks = tmp_path / "in.npy", tmp_path / "out.ome.zarr", []
    np.save(source, array := np.resize(np.arange(1, 252, dtype=np.uint8), (192, 2048, 2048)))
    for planes in (32, 192):
        peaks.append(peak_of("run", source, "-o", output, "--index", f":{planes}", "--server", address))
    assert peaks[1] - peaks[0] < 64 * 1024, peaks  # That is a tenth of what the result has grown by.
    assert np.array_equal(read_one(output), array)


def test_tls_options_go_before_their_variables(monkeypatch):
    assert (TLS.from_environment(), TLS.from_environment(True)) == (False, True)
    monkeypatch.setenv("CLSCHED_TLS", "1")
    assert TLS.from_environment() is True
    monkeypatch.setenv("CLSCHED_TLS_CA", "variable.pem")
    monkeypatch.setenv("CLSCHED_SERVER_NAME", "name")
    assert TLS.from_environment(False, "option.pem", None) == TLS("option.pem", server_name="name")


def test_a_log_that_nobody_reads_holds_up_neither_the_process_nor_its_exit():
    program = (
        "import logging; from clsched.service import logs; logs.configure('info'); "
        "[logging.warning('x' * 100) for _ in range(20_000)]"
    )
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as process:
        try:
            assert process.wait(60) == 0
        finally:
            process.kill()
        assert b'"level": "warning"' in process.stderr.readline()
