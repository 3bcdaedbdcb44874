"""Arrow files in and out, and Spark's buckets."""

import polars as pl
import pyarrow as pa
import pytest
from conftest import command
from test_writers import every_type


@pytest.mark.parametrize("codec", [None, "lz4", "zstd"])
@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_input_keeps_its_types(shuffle, writer, codec):
    table = every_type()
    with writer(
        shuffle.input / "data", table.schema, options=pa.ipc.IpcWriteOptions(compression=codec)
    ) as sink:
        sink.write_table(table, max_chunksize=4)
    shuffle("--format", "arrow", "--compression", codec or "none", key=["map", "struct"])
    assert shuffle.table().equals(table, check_metadata=True)


def test_arrow_input_becomes_parquet_that_pyarrow_would_write(shuffle, tmp_path):
    table = every_type()
    with pa.ipc.new_file(shuffle.input / "data", table.schema) as sink:
        sink.write_table(table)
    pa.parquet.write_table(table, tmp_path / "expected")
    shuffle(key="id")
    assert shuffle.table().equals(pa.parquet.read_table(tmp_path / "expected"))


def test_replaced_dictionaries_become_one_small_one_per_file(shuffle):
    def part(start):
        words = pa.array([f"word {n:030}" for n in range(start, start + 100)]).dictionary_encode()
        narrow = words.cast(pa.dictionary(pa.int8(), pa.string()))
        nested = pa.ListArray.from_arrays(list(range(101)), words)
        level = pa.DictionaryArray.from_arrays([2, 0] * 50, ["low", "unused", "high"], ordered=True)
        return pa.table(
            {"id": range(start, start + 100), "narrow": narrow, "nested": nested, "level": level}
        )

    parts = [part(start) for start in range(0, 2000, 100)]
    with pa.ipc.new_stream(shuffle.input / "data", parts[0].schema) as sink:
        for table in parts:
            sink.write_table(table)
    shuffle("--format", "arrow", key="narrow", partitions=20)
    expected = [row for table in parts for row in table.to_pylist()]
    assert shuffle.table().to_pylist() == expected
    assert pl.read_ipc(shuffle.output / "*.arrow").sort("id").to_dicts() == expected
    for table in shuffle.parts():
        assert len(table["narrow"].chunk(0).dictionary) == len(table)
        assert table["level"].chunk(0).dictionary.to_pylist() == ["low", "unused", "high"]


def test_polars_arrow_files(shuffle):
    frame = pl.DataFrame(
        {
            "id": [0, 1, 2],
            "text": ["a" * 20, None, "b"],
            "kind": pl.Series(list("xyx"), dtype=pl.Enum(["y", "x"])),
        }
    )
    frame.write_ipc(shuffle.input / "a.arrow", compression="zstd")
    shuffle("--format", "arrow", key="kind")
    result = pl.read_ipc(shuffle.output / "*.arrow").sort("id")
    assert result.equals(frame) and result.schema == frame.schema


KEYS = {
    "long": "id - 50",
    "small": "cast(nullif(id % 7, 0) AS short)",
    "flag": "id % 2 = 0",
    "text": "concat('ż', repeat('é', id % 9), id)",
    "single": "cast(element_at(array('-0.0', 'NaN', '1.5'), cast(id % 3 + 1 AS int)) AS float)",
    "double": "id / 7",
    "cents": "cast((id - 50) / 8 AS decimal(12, 3))",
    "wide": "cast((id - 50) * 128 AS decimal(30, 0))",
    "day": "date_add(date'1969-12-01', cast(id AS int))",
    "instant": "timestamp_micros(id * 1000003)",
}


def test_spark_joins_two_bucketed_tables_with_no_exchange(spark, tmp_path):
    table = spark.range(100).selectExpr(
        "id", *(f"{value} AS {name}" for name, value in KEYS.items())
    )
    table.write.parquet(str(tmp_path / "in"))

    def bucketed(name, keys, *options):
        flags = [word for key in keys for word in ("--key", key)]
        done = command(*flags, *options, "--output", tmp_path / name, tmp_path / "in", mpi=True)
        assert done.returncode == 0, done.stderr
        return str(tmp_path / name)

    every = spark.read.parquet(bucketed("every", KEYS, "--partitions", 13, "--hash", "spark"))
    bucket = r"cast(regexp_extract(_metadata.file_name, '_(\\d+)', 1) AS int)"
    assert every.where(f"pmod(hash({', '.join(KEYS)}), 13) = {bucket}").count() == 100

    left = bucketed("left", ["text"], "--partitions", 8, "--hash", "spark")
    for name, folder in [("l", left), ("r", bucketed("right", ["text"], "--like", left))]:
        columns = table.schema.toDDL()
        spark.sql(
            f"CREATE TABLE {name} ({columns}) USING parquet CLUSTERED BY (text) INTO 8 BUCKETS LOCATION '{folder}'"
        )
    joined = spark.sql("SELECT /*+ MERGE(r) */ l.id, r.id FROM l JOIN r USING (text)")
    assert sorted(map(tuple, joined.collect())) == [(n, n) for n in range(100)]
    plan = joined._jdf.queryExecution().executedPlan().toString()
    assert "SortMergeJoin" in plan and "Exchange" not in plan
