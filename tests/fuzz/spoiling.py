"""Turning a plausible request into a hostile one."""

import math
import random

from google.protobuf.message import Message

from tests.fuzz.fixtures import FILES, OUTSIDE, RESIDENT

NUMBERS = (-(2**63), -(2**31), -33, -2, -1, 0, 1, 2, 3, 33, 2**16, 2**31 - 1, 2**31, 2**32, 2**40, 2**62, 2**63 - 1)
NUMBERS += (2**64 - 1,)
TEXTS = ("", "float32", "uint8", "object", RESIDENT, "shared/x", f"../{OUTSIDE}", "a\0b", "\x1b[2J", "é" * 300, "::0")
TEXTS += ("1,...,None", "mean", "stride", "nan", *FILES)
TEXTS += ("::-1", "9" * 5000, "a b c -> c b a", "... -> (...)", "(a b) ... -> b ... a", "NHWC", "CRD", "gpu", "0", "²")
TEXTS += ("{}", "[]", '{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud800"}', '{"a":' * 5000, '{"a": ' + "9" * 5000 + "}")
_FLOATS = (math.nan, math.inf, -1.0, 0.0, 1e-9, 0.5, 60.0, 1e308)


def spoil(message: Message, rng: random.Random) -> None:
    """Sets one field, at any depth, to something hostile."""
    present = [field for field, _ in message.ListFields()]
    if not (fields := present if present and rng.random() < 0.8 else message.DESCRIPTOR.fields):
        return
    field = rng.choice(fields)
    value = getattr(message, field.name)
    repeated = not isinstance(value, Message | str | bytes | int | float)
    if field.message_type and field.message_type.GetOptions().map_entry:
        value[rng.choice("abd")] = rng.choice(NUMBERS[:-1])
    elif field.message_type:
        spoil((rng.choice(value) if value and rng.random() < 0.8 else value.add()) if repeated else value, rng)
    else:
        pools = {
            field.TYPE_STRING: TEXTS,
            field.TYPE_BYTES: (b"", b"x", bytes(16)),
            field.TYPE_DOUBLE: _FLOATS,
            field.TYPE_BOOL: (True,),
        }
        hostile = rng.choice(pools.get(field.type, NUMBERS))
        try:
            if not repeated:
                setattr(message, field.name, hostile)
            elif value and rng.random() < 0.8:
                value[rng.randrange(len(value))] = hostile
            else:
                value.extend([hostile] * rng.choice((1, 2, 30, 200)))
        except ValueError:  # It does not fit the field's type.
            pass


def garble(raw: bytes, rng: random.Random) -> bytes:
    data = bytearray(raw or b"\0")
    data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data[: rng.choice((None, None, rng.randrange(len(data))))])


def spoil_some(message: Message, rng: random.Random) -> None:
    for _ in range(rng.choice((0, 0, 1, 1, 2, 4))):
        spoil(message, rng)
