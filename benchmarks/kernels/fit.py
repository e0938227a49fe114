"""python -m benchmarks.kernels.fit measure TIMES.json [--seeds FIRST LAST], then fit TIMES.json

Fits the weights by which gpu_shapes.py ranks a copy's tiles. `measure` times every candidate tile of some random
layouts on a GPU. `fit` needs no GPU: it prints new weights, and how well they and the present ones choose.
"""

import argparse
import asyncio
import json
from pathlib import Path

import numpy as np
import pyopencl as cl
from scipy.optimize import minimize
from scipy.special import softmax

from benchmarks.kernels import cases
from benchmarks.kernels.rig import Rig
from clsched.device import open_devices
from clsched.graph.planner import plan
from clsched.kernels import Tables, Target, gpu, gpu_shapes, gpu_tiles
from clsched.kernels.gpu_shapes import TileShape
from clsched.kernels.layout import Axis, Layout

RUNS = 6
SOFTNESS = 0.02


def tiled_layouts(suites: list[str], target: Target) -> list[tuple[Layout, int]]:
    """Each comes with the size of the larger of its two buffers."""
    layouts = []
    for graph in (case.graph for suite in suites for case in cases.load(suite, 1)):
        layout = Layout.of(plan(graph).moves[0].copy)
        if gpu.choose(layout, target, Tables()).kernel.startswith("tiles"):
            layouts.append((layout, max(graph.inputs[0].nbytes, graph.results[0].nbytes)))
    return layouts


def measure(path: Path, suites: list[str]) -> None:
    device = asyncio.run(open_devices("gpu"))[0]
    layouts = tiled_layouts(suites, target := device.program.target)
    rig, records = Rig(device, max(size for _, size in layouts)), []
    seconds_per_byte = rig.copy_seconds(224 << 20) / (224 << 20)
    for layout, _ in layouts:
        times = []
        for shape in gpu_shapes.ranked(layout, *gpu_tiles.limits(target)):
            if launch := gpu_tiles.launch_of(layout, shape, target, tables := Tables()):
                buffers, units = (rig.src, rig.dst, device.pool.read_only(tables.data)), range(launch.units)
                events = [device.program.enqueue(device.compute, launch, units, buffers) for _ in range(RUNS)]
                cl.wait_for_events(events)
                times.append((shape, (events[-1].profile.end - events[0].profile.end) / (RUNS - 1) / 1e9))
        copy = seconds_per_byte * layout.nbytes
        records.append({"layout": layout[:4], "copy": copy, "times": times})
    path.write_text(json.dumps(records))


def fit(path: Path) -> None:
    """Starts from the present weights, and maximizes the geometric mean of the chosen tiles' scores."""
    terms, scores = [], []
    for record in json.loads(path.read_text()):
        axes, *rest = record["layout"]
        layout = Layout(tuple(Axis(*axis) for axis in axes), *rest, None)
        terms.append(np.array([TileShape(*shape).cost_terms(layout) for shape, _ in record["times"]]) / layout.nbytes)
        scores.append(record["copy"] / np.array([seconds for _, seconds in record["times"]]))

    def loss(logs: np.ndarray, layouts: range) -> float:
        """Tiles are chosen softly, by how near the cheapest each is, so that the loss has a slope."""
        chosen = [softmax(-np.log(terms[n] @ np.exp(logs)) / SOFTNESS) @ np.log(scores[n]) for n in layouts]
        return -float(np.mean(chosen))

    def fitted(layouts: range) -> np.ndarray:
        weights = np.exp(minimize(loss, np.log(gpu_shapes.WEIGHTS), args=(layouts,), tol=1e-3).x)
        return weights / weights[0]

    def summary(name: str, chosen: list[float]) -> None:
        print(f"{name:28} {np.exp(np.log(chosen).mean()):.3f} / {min(chosen):.2f}")

    every = range(len(terms))
    halves = [fitted(every[1 - half :: 2]) for half in (0, 1)]
    summary("the present weights", [scores[n][np.argmin(terms[n] @ gpu_shapes.WEIGHTS)] for n in every])
    summary("fitted to the other half", [scores[n][np.argmin(terms[n] @ halves[n % 2])] for n in every])
    summary("each layout's fastest tile", [each.max() for each in scores])
    print("WEIGHTS =", tuple(float(f"{weight:.2g}") for weight in fitted(every)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("step", choices=("measure", "fit"))
    parser.add_argument("times", type=Path)
    parser.add_argument("--seeds", type=int, nargs=2, default=(1, 20))
    args = parser.parse_args()
    if args.step == "fit":
        fit(args.times)
    else:
        suites = [str(Path(__file__).parents[1] / "suites" / f"{name}.json") for name in ("hptt57", "field")]
        measure(args.times, suites + [f"random:{seed}" for seed in range(args.seeds[0], args.seeds[1] + 1)])
