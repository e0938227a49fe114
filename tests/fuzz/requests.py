"""Requests that are often right."""

import math
import random
from collections.abc import Callable

from google.protobuf.message import Message

from clsched.tensor import DTYPES
from clsched.wire import clsched_pb2 as pb
from tests.fuzz.fixtures import FILES, RESIDENT

_RANK = 3


def plausible_request(name: str, rng: random.Random, listener_port: int) -> Message:
    request, kept = getattr(pb, f"{name}Request")(), f"kept/{rng.randrange(9)}"
    match name:
        case "Run" | "Validate" | "Upload" | "Download":
            request.job.CopyFrom(plausible_job(rng))
        case "Pipeline":
            request.jobs.extend(plausible_job(rng) for _ in range(3))
            request.cancel.extend(job.id for job in request.jobs if rng.random() < 0.1)
            if rng.random() < 0.3:
                request.deletions.add(id=1 << 40, ref={"name": kept})
        case "GetTensor":
            request.ref.name = rng.choice((RESIDENT, kept))
        case "ListTensors" | "Snapshot":
            request.prefix = rng.choice(("", "fu", "kept/", "web/"))
        case "NameTensors":
            for _ in range(rng.randrange(3)):
                request.namings.add(source={"name": RESIDENT}, keep=plausible_keep(rng))
        case "DeriveTensors":
            nodes = plausible_job(rng).nodes
            request.derivations.add(
                inputs=[{"name": rng.choice((RESIDENT, kept))}], nodes=nodes, keep=plausible_keep(rng)
            )
        case "DeleteTensors":
            request.refs.append(pb.TensorRef(name=kept) if rng.random() < 0.5 else pb.TensorRef(id="gone"))
        case "InspectFile":
            request.path = rng.choice(list(FILES))
        case "ShareMemory":
            request.size = 4096
        case "OpenDirect":
            request.priority, request.connections, request.listener_port = rng.randrange(4), 2, listener_port
    return request


def plausible_job(rng: random.Random) -> pb.Job:
    job = pb.Job(id=rng.randrange(1, 1 << 60), inputs=[_input(rng)])
    makers = operators(rng)
    for kind in rng.choices(list(makers), k=rng.choice((0, 1, 1, 2, 3))):
        for each, fields in [*_PRELUDES.get(kind, ()), (kind, makers[kind]())]:
            job.nodes.add(operands=[len(job.nodes)] * 2 if each == "concatenate" else [], **{each: fields})
    if rng.random() < 0.05:
        job.outputs.add(keep=plausible_keep(rng))
    return job


def plausible_keep(rng: random.Random) -> pb.Keep:
    axes = [pb.Axis(name=name, spacing=rng.uniform(-2, 2), unit="meter") for name in rng.sample("tczyx", _RANK)]
    labels = pb.Labels(axes=axes * rng.randrange(2), attrs='{"a": [1, null]}' * rng.randrange(2))
    return pb.Keep(name=f"kept/{rng.randrange(9)}", replace=True, ttl_seconds=rng.choice((1, 60)), labels=labels)


def _input(rng: random.Random) -> pb.Input:
    shape, size = [rng.choice((1, 2, 4, 6)) for _ in range(_RANK)], rng.choice((1, 2, 4, 8))
    info = pb.TensorInfo(shape=shape, dtype=f"uint{8 * size}")
    if rng.random() < 0.1:
        info.quantization.CopyFrom(pb.Quantization(scales=[0.5] * shape[1], axis=1))
    file = pb.FileRef(path=rng.choice(list(FILES)))
    sources = {
        "inline": (60, pb.InlineTensor(info=info, data=rng.randbytes(size * math.prod(shape)))),
        "resident": (25, pb.TensorRef(name=RESIDENT)),
        "zeros": (5, pb.Zeros(info=info, stored=rng.random() < 0.5)),
        "file": (4, file),
        "opened": (5, file),
        "shared": (1, pb.SharedTensor(info=info, place={"region": "none"})),
    }
    (kind,) = rng.choices(list(sources), [weight for weight, _ in sources.values()])
    return pb.Input(**{kind: sources[kind][1]})


# These nodes come before an operator that would otherwise refuse nearly every input.
_FLOAT = "astype", {"dtype": "float32"}
_PRELUDES = {
    "squeeze": [("expand_dims", {"axes": [1]})],
    "broadcast": [("slice", {"starts": [0, 0, 0], "ends": [1, 1, 4]})],
    "space_to_depth": [("tile", {"reps": [1, 1, 2, 2]})],
    "depth_to_space": [("tile", {"reps": [1, 4, 1, 1]})],
    "quantize": [_FLOAT],
    **{
        kind: [("astype", {"dtype": "uint8"})]
        for kind in ("var", "std", "median", "quantile", "bincount", "resample", "resize")
    },
    "dequantize": [_FLOAT, ("quantize", {"quantization": {"scales": [300], "zero_points": [3]}, "dtype": "uint8"})],
}


def operators(rng: random.Random) -> dict[str, Callable[[], dict]]:
    """For each operator, what makes its fields."""

    def few(low: int, high: int, count: int = _RANK) -> list[int]:
        return [rng.randint(low, high) for _ in range(count)]

    def pairs(firsts: list[int], seconds: list[int], *keys: str) -> list[dict]:
        return [dict(zip(keys, pair, strict=True)) for pair in zip(firsts, seconds, strict=True)]

    def dtype() -> str:
        return rng.choice(list(DTYPES))

    return {
        "restride": lambda: {"sizes": (sizes := few(1, 3)), "strides": few(-2, 3), "offset": 5, "shape": sizes},
        "index": lambda: {"items": [{"range": each} for each in pairs(few(-3, 1), few(-2, 2), "start", "step")]},
        "slice": lambda: {"starts": few(0, 1), "ends": few(-3, 5)},
        "strided_slice": lambda: {
            "starts": few(-3, 1),
            "ends": few(-3, 5),
            "strides": few(1, 2),
            "end_mask": rng.randrange(8),
        },
        "permute": lambda: {"axes": rng.sample(range(_RANK), _RANK)},
        "reshape": lambda: {"shape": [rng.choice((1, 2)), -1, rng.choice((1, 2))]},
        "flip": lambda: {"axes": few(-3, 2, 1)},
        "squeeze": lambda: {"axes": [1]},
        "expand_dims": lambda: {"axes": few(0, 2, 1)},
        "broadcast": lambda: {"shape": [4, 4, rng.choice((2, 4))]},
        "tile": lambda: {"reps": few(0, 3)},
        "rearrange": lambda: {"pattern": "(a d) b c -> c (d b) a", "sizes": {"d": 2}},
        "channel_shuffle": lambda: {"groups": 2},
        "space_to_depth": lambda: {"block_size": 2, "mode": rng.choice(("DCR", "CRD"))},
        "depth_to_space": lambda: {"block_size": 2, "mode": rng.choice(("DCR", "CRD"))},
        "concatenate": lambda: {"axis": rng.randrange(_RANK)},
        "pad": lambda: {"axes": pairs(few(0, 2), few(0, 2), "before", "after")},
        "take": lambda: {"indices": few(-1, 1, 4), "axis": rng.randrange(_RANK)},
        "patches": lambda: {"origins": few(0, 1, 2 * _RANK), "shape": rng.choice((few(1, 2), [1] * _RANK))},
        "resample": lambda: {
            "matrices": [each / 4 for each in few(-6, 6, 6)],
            "rows": 2,
            "shape": few(1, 4, 2),
            "order": rng.randrange(2),
            "edge": rng.random() < 0.5,
        },
        "resize": lambda: {"shape": few(1, 5), "order": 0},
        **dict.fromkeys(("astype", "view"), lambda: {"dtype": dtype()}),
        "rescale": lambda: {"scales": [rng.random()], "offsets": few(-9, 9, 1), "dtype": dtype()},
        "quantize": lambda: {"quantization": {"scales": [rng.choice((0.5, 300))]}, "dtype": "int8"},
        "dequantize": lambda: {"dtype": rng.choice(("", "float32", dtype()))},
        **dict.fromkeys(("min", "max", "sum", "mean"), lambda: {"axes": {"axes": few(-3, 2, 1)}, "keepdims": True}),
        "downsample": lambda: {"factors": few(1, 3), "method": rng.choice(("mean", "min", "max", "mode", "stride"))},
        **dict.fromkeys(("argmin", "argmax", "any", "all", "median"), lambda: {"axes": {"axes": few(-3, 2, 1)}}),
        **dict.fromkeys(("var", "std"), lambda: {"axes": {"axes": few(-3, 2, 1)}, "ddof": rng.randrange(2)}),
        "quantile": lambda: {"q": [rng.random()], "reduce": {"axes": {"axes": few(-3, 2, 1)}, "keepdims": True}},
        "bincount": lambda: {"length": rng.randint(0, 300)},
        "elementwise": lambda: {
            "function": rng.choice(("subtract", "floor_divide", "less", "right_shift")),
            "arguments": rng.sample([{}, {"integer": rng.randint(-2, 300)}], 2),
        },
        "histogram": lambda: {"bins": rng.randint(1, 9), "high": rng.choice((256, 7e4))},
    }
