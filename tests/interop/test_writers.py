"""Files as other tools really write them come back with the same values and types."""

import datetime as dt
from decimal import Decimal

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

IDS = list(range(6))


def every_type():
    texts = ["a", None, "ż", "", "a long string that no view holds inline", "a"]
    return pa.table({
        "id": IDS,
        "uint": pa.array([0, 1, None, 2**64 - 1, 4, 5], pa.uint64()),
        "half": pa.array([0.5, None, 1, 2, 3, 4], pa.float32()).cast(pa.float16()),
        "text": texts,
        "large": pa.array(texts, pa.large_string()),
        "view": pa.array(texts, pa.string_view()),
        "json": pa.array(["{}"] * 6, pa.json_()),
        "uuid": pa.array([bytes([n] * 16) for n in IDS], pa.uuid()),
        "small": pa.array([Decimal(n) / 4 for n in IDS], pa.decimal128(9, 2)),
        "wide": pa.array([Decimal(n) / 4 for n in IDS], pa.decimal256(50, 2)),
        "seconds": pa.array(IDS, pa.timestamp("s", "Asia/Tokyo")),
        "nanos": pa.array(IDS, pa.timestamp("ns")),
        "date64": pa.array([dt.date(2020, 1, n + 1) for n in IDS], pa.date64()),
        "time": pa.array(IDS, pa.time32("s")),
        "duration": pa.array(IDS, pa.duration("ms")),
        "null": pa.nulls(6),
        "list": [[1, None], None, [], [2], [3], [4]],
        "fixed": pa.array([[n, n] for n in IDS], pa.list_(pa.int8(), 2)),
        "struct": [{"a": n, "b": [str(n)]} if n else None for n in IDS],
        "map": pa.array([[(str(n), n)] for n in IDS], pa.map_(pa.string(), pa.int32())),
    }, metadata={"owner": "analytics"})  # fmt: skip


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "brotli", "lz4", "zstd"])
def test_pyarrow_types_and_codecs(shuffle, codec):
    path = shuffle.input / "Données 1.PARQUET"
    pq.write_table(every_type(), path, compression=codec, row_group_size=4)
    shuffle(key="text")
    assert shuffle.table().equals(pq.read_table(path))
    assert shuffle.table().schema.metadata[b"owner"] == b"analytics"


def test_duckdb_types(shuffle):
    duckdb.sql(f"""COPY (SELECT i AS id, INTERVAL (i) MONTH + INTERVAL 3 DAY + INTERVAL 5 SECOND AS span,
        uuid() AS u, '{{"a": 1}}'::JSON AS j, TIMETZ '10:00:00+00' AS t, i::DECIMAL(4, 1) AS d,
        'x'::ENUM('x', 'y') AS e, MAP {{i: [INTERVAL 1 YEAR]}} AS m, {{'a': i}}::VARIANT AS v
        FROM range(9) r(i)) TO '{shuffle.input}/noextension' (FORMAT parquet)""")
    shuffle(key="span")
    queries = ["DESCRIBE FROM {}", "SELECT COLUMNS(*)::VARCHAR FROM {} t ORDER BY t.id"]
    for query in queries:
        before, after = (
            f"read_parquet('{p}')" for p in (shuffle.input / "*", shuffle.output / "*.parquet")
        )
        assert (
            duckdb.sql(query.format(after)).fetchall()
            == duckdb.sql(query.format(before)).fetchall()
        )


def test_polars_enums_and_categoricals(shuffle):
    sizes = pl.Series(["L", "S", "S", "L", None, "L"], dtype=pl.Enum(["S", "M", "L"]))
    frame = pl.DataFrame(
        {"id": IDS, "size": sizes, "kind": pl.Series(list("abcabc"), dtype=pl.Categorical)}
    )
    frame.write_parquet(shuffle.input / "a.parquet", row_group_size=2)
    shuffle(key="size")
    result = pl.read_parquet(shuffle.output).sort("id")
    assert result.equals(frame) and result.schema == frame.schema


def read_pandas(shuffle):
    return pd.read_parquet(shuffle.output).sort_values("id")


def test_pandas_ordered_categories_keep_order_and_unused_values(shuffle):
    order = pd.CategoricalDtype(["low", "unused", "medium", "high"], ordered=True)
    levels = pd.Series(["high", None, "low", "medium", "high", "low"] * 5000, dtype=order)
    frame = pd.DataFrame({"id": range(len(levels)), "level": levels})
    frame.to_parquet(shuffle.input / "a.parquet", row_group_size=7000)
    shuffle(key="level", partitions=2)
    pd.testing.assert_frame_equal(read_pandas(shuffle).reset_index(drop=True), frame)
    assert all(part.to_pandas()["level"].dtype == order for part in shuffle.parts())
    high = duckdb.sql(f"SELECT count(*) FROM '{shuffle.output}/*.parquet' WHERE level = 'high'")
    assert high.fetchall() == [(10_000,)]


def test_pandas_categories_in_conflicting_orders_are_refused(shuffle):
    for name, order in [("a", ["x", "y"]), ("b", ["y", "x"])]:
        pd.DataFrame({"c": pd.Categorical(["x"], order, ordered=True)}).to_parquet(
            shuffle.input / name
        )
    assert all(word in shuffle.error() for word in ["in/a", "in/b", '"c"', "order"])


def test_pandas_category_indices_widen_when_merged(shuffle):
    for start in [0, 100]:
        ids = range(start, start + 100)
        pd.DataFrame({"id": ids, "c": pd.Categorical(map(str, ids))}).to_parquet(
            shuffle.input / str(start)
        )
    shuffle(partitions=1)
    assert shuffle.parts()[0].schema.field("c").type.index_type == pa.int16()
    assert list(read_pandas(shuffle)["c"]) == list(map(str, range(200)))


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(6, name="row"),
        pd.RangeIndex(6, name="id"),
        pd.RangeIndex(50, 20, -5),
        pd.Index(list("uvwxyz"), name="k"),
    ],
)
def test_pandas_indexes_keep_labelling_their_rows(shuffle, index):
    frame = pd.DataFrame({"id": IDS, "n": pd.array([1, None, 3, 4, 5, 6], "Int32")}, index=index)
    frame[:2].to_parquet(shuffle.input / "a.parquet")
    frame[2:].to_parquet(shuffle.input / "b.parquet")
    shuffle(key="id")
    result = pd.read_parquet(shuffle.output)
    pd.testing.assert_frame_equal(result.iloc[result["id"].argsort()], frame)


def test_pandas_default_index_is_dropped(shuffle):
    pd.DataFrame({"id": IDS}).to_parquet(shuffle.input / "a.parquet")
    shuffle(key="id")
    assert shuffle.table().column_names == ["id"]
    assert list(pd.read_parquet(shuffle.output).index) == IDS


def test_pandas_metadata_follows_a_widened_column(shuffle):
    pd.DataFrame({"id": [0], "n": pd.array([None], "Int8")}).to_parquet(shuffle.input / "a.parquet")
    pd.DataFrame({"id": [1], "n": pd.array([2**40], "Int64")}).to_parquet(
        shuffle.input / "b.parquet"
    )
    shuffle()
    assert list(read_pandas(shuffle)["n"]) == [pd.NA, 2**40]


def test_spark_output_with_int96_and_hive_folders(shuffle, spark):
    table = spark.sql("""SELECT id, timestamp'9999-12-31 23:59:59.123456' AS until, array(timestamp'1950-01-01') AS nested,
        cast(id AS decimal(30, 3)) AS amount, map('k', id) AS m, 2020 + id % 2 AS year,
        element_at(array('00501', 'a/b c%', null), cast(id % 3 + 1 AS int)) AS zip FROM range(12)""")
    table.write.mode("overwrite").partitionBy("year", "zip").parquet(str(shuffle.input))
    shuffle(key=["zip", "until"])
    result = spark.read.parquet(str(shuffle.output))
    assert result.dtypes == table.dtypes
    as_text = ["to_json(struct(*))"]
    assert sorted(result.selectExpr(*as_text).collect()) == sorted(
        table.selectExpr(*as_text).collect()
    )


def test_int96_with_nanoseconds_is_never_cut(shuffle):
    def write(values, unit):
        table = pa.table({"id": [0], "at": pa.array(values, pa.timestamp(unit))})
        pq.write_table(table, shuffle.input / "a.parquet", use_deprecated_int96_timestamps=True)

    nanoseconds = {"RANKWIRE_INT96_NANOSECONDS": "true"}
    write([dt.datetime(9999, 12, 31)], "us")
    assert "2262" in shuffle.error(env=nanoseconds)
    write([1_000_000_001], "ns")
    assert "RANKWIRE_INT96_NANOSECONDS" in shuffle.error()
    shuffle(env=nanoseconds)
    assert shuffle.table()["at"][0].value == 1_000_000_001


def test_pandas_categories_of_other_values_and_a_frame_without_columns(shuffle):
    columns = {"flag": [True, False], "price": [Decimal("1.5"), Decimal("2.5")], "n": [7, 8]}
    frame = pd.DataFrame({"id": [0, 1]} | {k: pd.Categorical(v) for k, v in columns.items()})
    pd.DataFrame().to_parquet(shuffle.input / "a.parquet")
    frame.to_parquet(shuffle.input / "b.parquet")
    shuffle(key=list(columns))
    assert read_pandas(shuffle).to_dict("list") == frame.to_dict("list")
