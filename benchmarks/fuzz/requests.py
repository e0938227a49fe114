"""Making the requests."""

import math
import random

from google.protobuf.message import Message

from clsched.tensor import DTYPES
from clsched.wire import clsched_pb2 as pb

RESIDENT = "fuzz"
FILES = "fuzz.npy", "fuzz.npz"

_NUMBERS = (
    -(2**63),
    -(2**31),
    -33,
    -2,
    -1,
    0,
    1,
    2,
    3,
    33,
    2**16,
    2**31 - 1,
    2**31,
    2**32,
    2**40,
    2**62,
    2**63 - 1,
    2**64 - 1,
)
_TEXTS = (
    "",
    "float32",
    "uint8",
    "object",
    RESIDENT,
    "shared/x",
    "../x.npy",
    "a\0b",
    "\x1b[2J",
    "é" * 300,
    "::0",
    "1,...,None",
)
_TEXTS += ("::-1", "9" * 5000, "a b c -> c b a", "... -> (...)", "(a b) ... -> b ... a", "NHWC", "CRD", "gpu", "0", "²")
_TEXTS += ("{}", "[]", '{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud800"}', '{"a":' * 5000, '{"a": ' + "9" * 5000 + "}")
_FLOATS = (math.nan, math.inf, -1.0, 0.0, 1e-9, 0.5, 60.0, 1e308)


def plausible_job(rng: random.Random) -> pb.Job:
    """One that is often right."""
    job, rank = pb.Job(id=rng.randrange(1, 1 << 60)), 3
    if rng.random() < 0.3:
        job.inputs.add().resident.name = RESIDENT
    elif rng.random() < 0.05:
        job.inputs.add().file.path = rng.choice(FILES)
    else:
        shape, size = [rng.choice((1, 2, 4, 6)) for _ in range(rank)], rng.choice((1, 2, 4, 8))
        info = pb.TensorInfo(shape=shape, dtype=f"uint{8 * size}")
        job.inputs.add(inline=pb.InlineTensor(info=info, data=rng.randbytes(size * math.prod(shape))))
        if rng.random() < 0.1:
            job.inputs[0].inline.info.quantization.CopyFrom(pb.Quantization(scales=[0.5] * shape[1], axis=1))

    def few(low: int, high: int, count: int = rank) -> list[int]:
        return [rng.randint(low, high) for _ in range(count)]

    makers = {
        "restride": lambda sizes=None: {
            "sizes": (sizes := few(1, 3)),
            "strides": few(-2, 3),
            "offset": rng.randrange(6),
            "shape": sizes,
        },
        "index": lambda: {
            "items": [{"range": {"start": a, "step": b}} for a, b in zip(few(-3, 1), few(-2, 2), strict=True)]
        },
        "slice": lambda: {"starts": few(0, 1), "ends": few(-3, 5)},
        "strided_slice": lambda: {
            "starts": few(-3, 1),
            "ends": few(-3, 5),
            "strides": few(1, 2),
            "end_mask": rng.randrange(8),
        },
        "permute": lambda: {"axes": rng.sample(range(rank), rank)},
        "reshape": lambda: {"shape": [rng.choice((1, 2)), -1, rng.choice((1, 2))]},
        "flip": lambda: {"axes": few(-3, 2, 1)},
        "squeeze": lambda: {"axes": few(0, 2, 1)},
        "expand_dims": lambda: {"axes": few(0, 2, 1)},
        "broadcast": lambda: {"shape": [4, 4, 4]},
        "tile": lambda: {"reps": few(0, 3)},
        "rearrange": lambda: {"pattern": "(a d) b c -> c (d b) a", "sizes": {"d": 2}},
        "channel_shuffle": lambda: {"groups": 2},
        "space_to_depth": lambda: {"block_size": 2},
        "depth_to_space": lambda: {"block_size": 2},
        "concatenate": lambda: {"axis": rng.randrange(rank)},
        "pad": lambda: {"axes": [{"before": a, "after": b} for a, b in zip(few(0, 2), few(0, 2), strict=True)]},
        "take": lambda: {"indices": few(-1, 1, 4), "axis": rng.randrange(rank)},
        "patches": lambda: {"origins": few(0, 1, 2 * rank), "shape": few(1, 2)},
        **dict.fromkeys(("astype", "view", "dequantize"), lambda: {"dtype": rng.choice(list(DTYPES))}),
        "rescale": lambda: {"scales": [rng.random()], "offsets": few(-9, 9, 1), "dtype": rng.choice(list(DTYPES))},
        "quantize": lambda: {"quantization": {"scales": [0.5]}, "dtype": "int8"},
        **dict.fromkeys(("min", "max", "sum", "mean"), lambda: {"axes": {"axes": few(-3, 2, 1)}, "keepdims": True}),
        "downsample": lambda: {"factors": few(1, 3), "method": rng.choice(("mean", "min", "max", "stride"))},
        "histogram": lambda: {"bins": rng.randint(1, 9), "high": rng.choice((256, 7e4))},
    }
    for number, kind in enumerate(rng.choices(list(makers), k=rng.randrange(4))):
        job.nodes.add(operands=[number] * 2 if kind == "concatenate" else [], **{kind: makers[kind]()})
    if rng.random() < 0.05:
        job.outputs.add(keep=plausible_keep(rng))
    return job


def plausible_keep(rng: random.Random) -> pb.Keep:
    """It soon runs out, or the tenant would have all the tensors that it may."""
    axes = [pb.Axis(name=name, spacing=rng.uniform(-2, 2), unit="meter") for name in rng.sample("tczyx", 3)]
    labels = pb.Labels(axes=axes * rng.randrange(2), attrs='{"a": [1, null]}' * rng.randrange(2))
    return pb.Keep(name=f"kept/{rng.randrange(9)}", replace=True, ttl_seconds=1, labels=labels)


def spoil(message: Message, rng: random.Random) -> None:
    """Sets one field, at any depth, to something hostile."""
    present = [field for field, _ in message.ListFields()]
    if not (fields := present if present and rng.random() < 0.8 else message.DESCRIPTOR.fields):
        return
    field = rng.choice(fields)
    value = getattr(message, field.name)
    repeated = not isinstance(value, Message | str | bytes | int | float)
    if field.message_type and field.message_type.GetOptions().map_entry:
        value[rng.choice("abd")] = rng.choice(_NUMBERS[:-1])
    elif field.message_type:
        spoil((rng.choice(value) if value and rng.random() < 0.8 else value.add()) if repeated else value, rng)
    else:
        pools = {
            field.TYPE_STRING: _TEXTS,
            field.TYPE_BYTES: (b"", b"x", bytes(16)),
            field.TYPE_DOUBLE: _FLOATS,
            field.TYPE_BOOL: (True,),
        }
        hostile = rng.choice(pools.get(field.type, _NUMBERS))
        try:
            if not repeated:
                setattr(message, field.name, hostile)
            elif value and rng.random() < 0.8:
                value[rng.randrange(len(value))] = hostile
            else:
                value.extend([hostile] * rng.choice((1, 2, 30, 200)))
        except ValueError:  # it does not fit the field's type
            pass


def garble(raw: bytes, rng: random.Random) -> bytes:
    data = bytearray(raw or b"\0")
    data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data[: rng.choice((None, None, rng.randrange(len(data))))])
