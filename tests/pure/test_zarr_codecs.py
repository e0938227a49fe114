"""Every chain of codecs that is supported gives what zarr itself reads."""

import numcodecs
import numpy as np
import pytest
import zarr
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, ShardingCodec, TransposeCodec, ZstdCodec
from zarr.codecs import numcodecs as wrapped

from clsched.boxes import slices
from clsched.errors import InvalidArgument, NotFound, PermissionDenied
from clsched.formats import open_file, zarr_codecs
from clsched.formats.zarr_decoder import Decoder
from tests.support.arrays import assert_same, noise

pytestmark = pytest.mark.filterwarnings("ignore")

BIG, TURN = BytesCodec(endian="big"), TransposeCodec(order=(2, 0, 1))


def shard(*codecs, chunk=(2, 4, 4), **options):
    return ShardingCodec(chunk_shape=chunk, codecs=codecs or [BytesCodec()], **options)


def version_3(filters=(), serializer="auto", compressors=()):
    return {"filters": filters, "serializer": serializer, "compressors": compressors}


CASES = [
    ("c8", lambda: version_3([TURN], BIG, [GzipCodec(), Crc32cCodec()])),
    ("u1", lambda: version_3([TURN, TURN], compressors=[BloscCodec()])),
    ("i2", lambda: version_3([TURN, wrapped.Delta(dtype="i2")], compressors=[wrapped.Shuffle(), wrapped.LZ4()])),
    (
        "f4",
        lambda: version_3([wrapped.FixedScaleOffset(offset=3, scale=2, astype="i2")], compressors=[wrapped.CRC32()]),
    ),
    ("f4", lambda: version_3([wrapped.AsType(encode_dtype="f8")], compressors=[wrapped.BZ2(), wrapped.Adler32()])),
    ("f4", lambda: version_3([wrapped.BitRound(keepbits=3)], compressors=[wrapped.Fletcher32()])),
    ("f8", lambda: version_3([wrapped.Quantize(digits=1)], compressors=[wrapped.JenkinsLookup3()])),
    ("?", lambda: version_3([wrapped.PackBits()])),
    ("u2", lambda: version_3(serializer=shard(TURN, BIG, ZstdCodec(), index_location="start"))),
    ("u2", lambda: version_3(serializer=shard(index_codecs=[BIG]))),
    ("u2", lambda: version_3(serializer=shard(shard(BytesCodec(), ZstdCodec(), chunk=(1, 2, 4))))),
    ("u2", lambda: version_3([TURN], shard(chunk=(2, 2, 2)), [GzipCodec()])),
    (">f4", lambda: {"zarr_format": 2, "order": "F", "compressors": numcodecs.Zlib()}),
    ("i4", lambda: {"zarr_format": 2, "order": "F", "filters": [numcodecs.Delta("i4", "i8"), numcodecs.Shuffle(8)]}),
    ("u2", lambda: {"zarr_format": 2, "filters": [numcodecs.LZ4()], "compressors": numcodecs.CRC32()}),
]


def written(path, dtype, options):
    array = zarr.create_array(path, shape=(9, 11, 13), dtype=dtype, chunks=(4, 8, 8), fill_value=1, **options())
    array[:5, 1:, :10] = (np.random.default_rng(0).random((5, 10, 10)) * 50 - 1).clip(0).astype(dtype)
    return array


@pytest.mark.parametrize(("dtype", "options"), CASES)
def test_any_box_is_as_zarr_reads_it(tmp_path, dtype, options):
    expected = written(tmp_path, dtype, options)[:]
    reader, expected = open_file(tmp_path).one(), expected.astype(expected.dtype.newbyteorder("="))
    assert_same(reader.read(), expected)
    assert_same(reader.read((range(1, 9, 3), range(3, 10), range(2, 13, 2))), expected[1::3, 3:10, 2::2])


@pytest.mark.slow
@pytest.mark.parametrize("compressor", [None, BloscCodec(), GzipCodec(), ZstdCodec()])
@pytest.mark.parametrize("shards", [None, (4, 9, 8)])
def test_tensorstore_decodes_any_box_of_the_usual_codecs(tmp_path, compressor, shards, monkeypatch):
    layout = {"chunks": (2, 3, 4), "shards": shards, "compressors": compressor}
    expected = zarr.create_array(tmp_path, data=noise((19, 23, 29), "u2"), **layout)[:]
    outcomes, decode = [], Decoder.decode
    monkeypatch.setattr(Decoder, "decode", lambda *given: outcomes.append(decode(*given)) or outcomes[-1])
    reader, rng = open_file(tmp_path).one(), np.random.default_rng(0)
    for _ in range(40):
        box = tuple(range(rng.integers(9), rng.integers(9, size + 1), rng.integers(1, 9)) for size in expected.shape)
        assert_same(reader.read(box), expected[slices(box)])
    assert outcomes == [True] * 40


@pytest.mark.parametrize("compressor", [numcodecs.Zlib(), numcodecs.LZ4()])
def test_a_chunk_that_tensorstore_does_not_take_is_inflated_once(tmp_path, compressor, monkeypatch):
    zarr.create_array(tmp_path, data=noise((6, 8)), chunks=(3, 4), compressors=compressor, zarr_format=2)
    calls, inflate = [], zarr_codecs.inflate
    monkeypatch.setattr(zarr_codecs, "inflate", lambda *given: calls.append(given) or inflate(*given))
    open_file(tmp_path).one().read()
    assert len(calls) == 4


@pytest.mark.parametrize("linked", ["c", "c/1", "c/1/0", "c/1/0/1"])
@pytest.mark.parametrize("target", ["root/moved", "outside", "nowhere"])
def test_a_link_on_the_way_to_a_chunk_must_lead_somewhere_inside(tmp_path, linked, target):
    expected = written(store := tmp_path / "root/a.zarr", "u2", dict)[:]
    (store / linked).rename(tmp_path / target.replace("nowhere", "lost"))
    (store / linked).symlink_to(tmp_path / ("root/nowhere" if target == "nowhere" else target))
    reader = open_file(store, tmp_path / "root").one().pinned()
    if target == "root/moved":
        assert_same(reader.read(), expected)
    else:
        with pytest.raises(NotFound if target == "nowhere" else PermissionDenied, match=linked):
            reader.read()


@pytest.mark.parametrize("case", [0, 3, 8])
@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: bytes([data[0] ^ 1]) + data[1:]])
def test_a_damaged_chunk_or_index_is_refused(tmp_path, case, damage):
    written(tmp_path, *CASES[case])
    (chunk := tmp_path / "c/0/0/0").write_bytes(damage(chunk.read_bytes()))
    with pytest.raises(InvalidArgument, match="cannot read"):
        open_file(tmp_path).one().read()
