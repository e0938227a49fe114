"""python -m benchmarks.kernels.formulas SUITE... [--peers A,B] [--only TEXT]

A case is a NumPy expression over named inputs. Its score is the time of a plain device copy with the same traffic,
over the case's time. The first call is from an expression to its result, with whatever has to be compiled.
"""

import argparse
import asyncio
import json
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyopencl as cl

from benchmarks.kernels.peers import Runner, repeating
from benchmarks.kernels.rig import Rig
from clsched import TensorInfo, TensorPack
from clsched.device import open_devices
from clsched.graph.expression import Expression, flatten
from clsched_client._lazy import Lazy

Arrays = dict[str, np.ndarray]

_TO_TORCH = {r"\.astype\('(\w+)'\)": r".to(torch.\1)", r"\.transpose\(": ".permute(", r"\)\.max\(": ").amax("}
_TO_TORCH |= {r"\.std\((\w+)\)": r".std(\1, correction=0)"}


def _eager(xp: Any, text: str, arrays: Arrays) -> Callable[[], Any]:
    code, inputs = compile(text, "case", "eval"), {name: xp.asarray(array) for name, array in arrays.items()}
    return lambda: xp.asarray(eval(code, {"np": xp}, inputs), order="C")


def numpy(text: str, arrays: Arrays) -> Runner:
    return repeating(_eager(np, text, arrays), id, np.asarray)


def cupy(text: str, arrays: Arrays) -> Runner:
    import cupy

    return repeating(_eager(cupy, text, arrays), lambda _: cupy.cuda.Device().synchronize(), cupy.asnumpy)


def numexpr(text: str, arrays: Arrays) -> Runner:
    """It takes the formula, and NumPy a transposition or a reduction around that. It has no narrow dtypes."""
    import numexpr

    formula, tail = re.fullmatch(r"(.*?)((?:\.(?:transpose|max|sum|mean)\([\d, ()]*\))?)", text).groups()
    if re.search(r"\[|\.astype|\.(std|var|arg|any|T)|np\.(clip|quantile)", formula) or any(
        x.dtype == "f2" for x in arrays.values()
    ):
        raise NotImplementedError
    # Python's floats would make it work in float64.
    formula, numbers = formula.replace("np.", ""), {}
    for n, number in enumerate(re.findall(r"\d+e-\d+|\d+\.\d+", formula)):
        formula, numbers[f"number{n}"] = formula.replace(number, f"number{n}"), np.float32(number)
    code = compile(f"value{tail}", "case", "eval")
    run = lambda: np.asarray(eval(code, {"value": numexpr.evaluate(formula, arrays | numbers)}), order="C")  # noqa: E731
    return repeating(run, id, np.asarray)


def xla(text: str, arrays: Arrays) -> Runner:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_enable_x64", True)
    program, inputs = jax.jit(lambda given: eval(text, {"np": jax.numpy}, given)), jax.device_put(arrays)
    return repeating(lambda: program(inputs), lambda y: y.block_until_ready(), np.asarray)


def torch_compile(text: str, arrays: Arrays) -> Runner:
    """It has few kernels for uint16, so that is widened first, which it fuses."""
    import torch

    for pattern, replacement in _TO_TORCH.items():
        text = re.sub(pattern, replacement, text)
    for name in (name for name, array in arrays.items() if array.dtype == np.uint16):
        text = re.sub(rf"\b{name}\b", f"{name}.to(torch.int32)", text)
    functions = SimpleNamespace(
        log=torch.log, sqrt=torch.sqrt, where=torch.where, clip=torch.clamp, maximum=torch.clamp_min
    )
    torch.compiler.reset()
    program = eval(f"lambda {', '.join(arrays)}: ({text}).contiguous()", {"np": functions, "torch": torch})
    compiled, inputs = torch.compile(program, dynamic=False), [torch.from_numpy(x).cuda() for x in arrays.values()]
    return repeating(lambda: compiled(*inputs), lambda _: torch.cuda.synchronize(), lambda y: y.cpu().numpy())


PEERS = {"NumPy": numpy, "numexpr": numexpr, "CuPy": cupy, "XLA": xla, "torch.compile": torch_compile}


def is_close(result: np.ndarray, expected: np.ndarray, slack: float) -> bool:
    """It compares up to a few million elements from all over the result."""
    step = result.size // 3_000_001 | 1
    ours, theirs = (each.reshape(-1)[::step].astype(np.float64) for each in (result, expected))
    slack = slack if expected.dtype.kind == "f" or slack > 1e-3 else 0
    scale = np.median(np.abs(theirs[np.isfinite(theirs)]))
    return result.shape == expected.shape and np.allclose(ours, theirs, slack, slack * scale, equal_nan=True)


def measure(rig: Rig, case: dict[str, Any], peers: list[str]) -> dict[str, tuple[float, float]]:
    """Each library's score, and the seconds of its first call. The first peer's result is taken as right."""
    device, arrays = rig.device, {}
    for number, (name, (shape, dtype)) in enumerate(case["inputs"].items()):
        arrays[name] = rig.values(TensorInfo(shape, dtype), start=number * 4096)
    sources = [device.allocate(array.nbytes) for array in arrays.values()]
    for buffer, array in zip(sources, arrays.values(), strict=True):
        cl.enqueue_copy(rig.queue, buffer.raw, array)

    began, leaves = time.perf_counter(), [Expression(TensorInfo(x.shape, x.dtype)) for x in arrays.values()]
    tensors = {name: Lazy(None, leaf) for name, leaf in zip(arrays, leaves, strict=True)}
    value = eval(case["expression"], {"np": np}, tensors)._expression
    configured = device.configure(flatten([*leaves, value]).graph([value]))
    pack = TensorPack(sources, device.allocate(value.info.nbytes), device.allocate(configured.workspace()))
    rig.start(configured, pack)
    rig.queue.finish()
    first, result = time.perf_counter() - began, np.empty(value.info.shape, value.info.dtype)
    copy = rig.copy_seconds((sum(array.nbytes for array in arrays.values()) + result.nbytes) // 2)
    row = {"clsched": (copy / rig.seconds(lambda: rig.start(configured, pack), rig.queue.finish), first)}
    cl.enqueue_copy(rig.queue, result, pack.dst[0].raw)
    for buffer in (*sources, *pack.dst, pack.workspace):
        buffer.release()

    for who in peers[:1] if "quantile" in case["expression"] else peers:  # Compilers add nothing to a sort.
        try:
            began = time.perf_counter()
            start, wait, fetch = PEERS[who](case["expression"], arrays)
        except NotImplementedError:
            continue
        wait()
        first = time.perf_counter() - began
        score = copy / rig.seconds(start, wait)
        if is_close(result, fetch(), 2e-3 if result.dtype == "f2" or who != peers[0] else 1e-4):
            row[who] = score, first
        elif who == peers[0]:
            raise SystemExit(f"clsched and {who} disagree on {case['name']}")
        else:
            print(f"{who} is left out of {case['name']}, for another result")
    return row


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("suites", nargs="+", type=Path)
    parser.add_argument("--peers", help=f"some of {', '.join(PEERS)}, with commas. The first checks the results")
    parser.add_argument("--only", default="", help="a part of the cases' names")
    args = parser.parse_args()
    device = asyncio.run(open_devices())[0]
    peers = (args.peers or ("NumPy,numexpr" if device.kind == "cpu" else "CuPy,XLA,torch.compile")).split(",")
    suites = {path.stem: json.loads(path.read_text(encoding="utf-8-sig")) for path in args.suites}
    for case in (case for suite in suites.values() for case in suite) if device.kind == "cpu" else ():
        longest = max((shape for shape, _ in case["inputs"].values()), key=len).copy()
        for shape in (shape for shape, _ in case["inputs"].values() if shape == longest):
            shape[0] //= 4
    rig = Rig(device, (400 if device.kind == "cpu" else 1600) << 20)
    for name, suite in suites.items():
        rows = []
        for case in (case for case in suite if args.only in case["name"]):
            with np.errstate(all="ignore"):
                rows.append(measure(rig, case, peers))
            print(
                *(f"{who} {score:.2f} ({first:.2f} s) " for who, (score, first) in rows[-1].items()),
                case["name"],
                flush=True,
            )
        print(f"\n{device.name}, {name}: geometric mean / worst case; the slowest first call; clsched's lead")
        for who in ("clsched", *peers) if rows else ():
            if found := [(*row[who], row["clsched"][0] / row[who][0]) for row in rows if who in row]:
                scores, firsts, leads = zip(*found, strict=True)
                spans = (f"{statistics.geometric_mean(each):.2f} / {min(each):.2f}" for each in (scores, leads))
                print(f"{who}, {len(found)} cases: {next(spans)}; {max(firsts):.2f} s; {next(spans)}")


if __name__ == "__main__":
    main()
