"""The partition function against PyIceberg, and against docs/partitioning.md written out again."""

import datetime as dt
import math
import random
import struct
import uuid
from decimal import Decimal

import mmh3
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg import types
from pyiceberg.transforms import BucketTransform

EPOCH = dt.datetime(1970, 1, 1)
RANDOM = random.Random(1)
INTEGERS = [0, -1, 34, 2**31 - 1, -(2**31)] + [RANDOM.randint(-(10**6), 10**6) for _ in range(200)]
TEXTS = ["", "iceberg", "żółw 🐢"] + [RANDOM.randbytes(n).hex()[:n] for n in range(60)]
INSTANTS = [EPOCH + dt.timedelta(microseconds=n * 999_999_937) for n in INTEGERS[5:]]


def numbers_of(shuffle, columns, partitions=97):
    table = pa.table(columns)
    pq.write_table(
        table.append_column("id", pa.array(range(len(table)))), shuffle.input / "a.parquet"
    )
    shuffle(key=list(columns), partitions=partitions)
    found = {
        row: number for number, part in enumerate(shuffle.parts()) for row in part["id"].to_pylist()
    }
    return [found[row] for row in range(len(table))]


@pytest.mark.parametrize(
    ("values", "arrow_type", "iceberg_type"),
    [
        (INTEGERS, pa.int32(), types.IntegerType()),
        (INTEGERS + [2**63 - 1, -(2**63)], pa.int64(), types.LongType()),
        (TEXTS, pa.string(), types.StringType()),
        ([text.encode() for text in TEXTS], pa.binary(), types.BinaryType()),
        ([instant.date() for instant in INSTANTS], pa.date32(), types.DateType()),
        ([instant.time() for instant in INSTANTS], pa.time64("us"), types.TimeType()),
        (INSTANTS, pa.timestamp("us"), types.TimestampType()),
        (INSTANTS, pa.timestamp("ns"), types.TimestampType()),
        ([uuid.UUID(int=abs(n) ** 3).bytes for n in INTEGERS], pa.uuid(), types.UUIDType()),
    ],
)
def test_one_key_goes_to_its_iceberg_bucket(shuffle, values, arrow_type, iceberg_type):
    bucket = BucketTransform(97).transform(iceberg_type)
    assert numbers_of(shuffle, {"key": pa.array(values, arrow_type)}) == list(map(bucket, values))


def murmur(data):
    return mmh3.hash(data, signed=False)


def sequence(hashes):
    return murmur(b"".join(struct.pack("<I", h) for h in hashes))


def specified(value):
    match value:
        case None:
            return 0
        case str():
            return murmur(value.encode())
        case int():
            return murmur(
                struct.pack("<q", value) if -(2**63) <= value < 2**63 else str(value).encode()
            )
        case float() | Decimal() if math.isfinite(value) and value == int(value):
            return specified(int(value))
        case float():
            return murmur(
                struct.pack("<Q", 0x7FF8 << 48) if math.isnan(value) else struct.pack("<d", value)
            )
        case Decimal():
            whole, fraction = f"{value:f}".rstrip("0").split(".")
            return sequence([specified(int(whole + fraction)), specified(len(fraction))])
        case dict():
            return sequence(map(specified, value.values()))
        case [tuple(), *_]:
            return sequence(sorted(map(specified, value)))
        case _:
            return sequence(map(specified, value))


@pytest.mark.parametrize(
    "columns",
    [
        {
            "k": pa.array(
                [0.0, -0.0, 34.0, 0.1, 2.0**63, -(2.0**63), -1e300, math.inf, math.nan, None]
            )
        },
        {"k": pa.array([0, 2**63, 2**64 - 1], pa.uint64())},
        {"k": pa.array([True, False, None])},
        {
            "k": pa.array(
                map(Decimal, ["34", "-0.5", "14.20", "0", "1e25", "1" * 25 + ".5"]),
                pa.decimal128(38, 4),
            )
        },
        {"k": pa.array([[1, None, 3], [], None, [3, 1]])},
        {"k": pa.array([{"a": 1, "b": "x"}, {"a": None, "b": None}, None])},
        {
            "k": pa.array(
                [[("a", 1), ("b", 2)], [("b", 2), ("a", 1)], []], pa.map_(pa.string(), pa.int8())
            )
        },
        {"a": pa.array([1, 2, None]), "b": pa.array(["x", None, None])},
    ],
)
def test_other_keys_follow_the_specification(shuffle, columns):
    rows = zip(*(column.to_pylist() for column in columns.values()), strict=True)
    hashes = [specified(row[0] if len(row) == 1 else list(row)) for row in rows]
    assert numbers_of(shuffle, columns) == [(h & 0x7FFFFFFF) % 97 for h in hashes]
