"""python -m benchmarks.kernels SUITE... [--json FILE] [--chart FILE]

A score is the time of a plain device copy with the same traffic, over the case's time.
"""

import argparse
import asyncio
import json
import statistics
from pathlib import Path

from benchmarks.kernels import cases, peers
from benchmarks.kernels.rig import Rig
from clsched.device import open_devices

Scores = dict[str, dict[str, dict[str, float]]]  # suite -> library -> case -> score


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("suites", nargs="+", help="JSON files, random:SEED, or assembly")
    parser.add_argument("--device", help="gpu, cpu, or part of a name")
    parser.add_argument("--peers", help="a comma-separated list, or none; by default, all that are installed")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()

    device = asyncio.run(open_devices(args.device))[0]
    suites = {Path(suite).stem: cases.load(suite, 4 if device.kind == "cpu" else 1) for suite in args.suites}
    graphs = [case.graph for suite in suites.values() for case in suite]
    rig = Rig(device, max(info.nbytes for graph in graphs for info in (*graph.inputs, *graph.results)))
    rivals = {name: peer for name, peer in peers.installed(rig.gpu).items() if name in (args.peers or name).split(",")}
    scores: Scores = {name: {} for name in suites}
    for name, suite in suites.items():
        for case in suite:
            copy = rig.copy_seconds(case.copy_bytes)
            row = {"clsched": copy / rig.own_seconds(case)}
            for who, peer in rivals.items() if case.call else ():
                try:
                    row[who] = copy / rig.peer_seconds(case, peer)
                except NotImplementedError:
                    continue
                except Exception as error:
                    print(f"{who} is left out of {case.name}: {str(error)[:100]!r}")
            print(*(f"{who} {score:.2f} " for who, score in row.items()), case.name, flush=True)
            for who, score in row.items():
                scores[name].setdefault(who, {})[case.name] = round(score, 4)
            if args.json:
                args.json.write_text(json.dumps({"device": device.name, "scores": scores}, indent=1))

    print(f"\n{device.name}: geometric mean / worst case")
    for name, libraries in scores.items():
        summary = (
            f"{who} {statistics.geometric_mean(s.values()):.3f} / {min(s.values()):.2f}" for who, s in libraries.items()
        )
        print(f"{name}: {'; '.join(summary)}")
        own, *others = libraries.values()
        if leads := [own[case] / score for other in others for case, score in other.items()]:
            print(f"{name}: every case is at least {min(leads):.2f} times the best peer")
    if args.chart:
        chart(device.name, scores, args.chart)


def chart(device: str, scores: Scores, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 * len(scores), 3.6), layout="constrained")
    figure.suptitle(device)
    panels = figure.subplots(1, len(scores), sharey=True, squeeze=False)[0]
    for panel, (name, libraries) in zip(panels, scores.items(), strict=True):
        for who, by_case in libraries.items():
            label = f"{who} {statistics.geometric_mean(by_case.values()):.2f}"
            panel.plot(sorted(by_case.values(), reverse=True), ".-", label=label)
        panel.set(title=name, xlabel="cases, each library's best first", ylim=(0, 1.15), xticks=[])
        panel.grid(axis="y", alpha=0.3)
        panel.legend(title="geometric mean", fontsize="small", title_fontsize="small", loc="lower left")
    panels[0].set_ylabel("share of a plain device copy")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main()
