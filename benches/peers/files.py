"""A peer's shuffle from Parquet to Snappy Parquet: files.py PEER KEYS PARTITIONS INPUT OUTPUT."""

import os
import sys

from engines import dask_client, spark_session


def polars(keys: list[str], partitions: int, source: str, output: str) -> None:
    import polars as pl

    key = pl.col(keys[0]) if len(keys) == 1 else pl.struct(keys)
    by = pl.PartitionBy(output, key={"partition": key.hash() % partitions}, include_key=False)
    pl.scan_parquet(f"{source}/*.parquet").sink_parquet(
        by, compression="snappy", mkdir=True, maintain_order=False
    )


def duckdb(keys: list[str], partitions: int, source: str, output: str) -> None:
    import duckdb

    duckdb.sql("SET preserve_insertion_order = false")
    duckdb.sql(f"SET partitioned_write_max_open_files = {max(partitions, 100)}")
    numbered = duckdb.read_parquet(f"{source}/*.parquet").select(
        f"*, hash({', '.join(keys)}) % {partitions} AS part"
    )
    numbered.write_parquet(output, compression="snappy", partition_by=["part"])


def daft(keys: list[str], partitions: int, source: str, output: str) -> None:
    os.environ |= {"DO_NOT_TRACK": "1", "DAFT_ANALYTICS_ENABLED": "0", "DAFT_PROGRESS_BAR": "0"}
    import daft

    table = daft.read_parquet(source).with_column("part", daft.col(keys[0]).hash() % partitions)
    table.write_parquet(output, compression="snappy", partition_cols=["part"])


def spark(keys: list[str], partitions: int, source: str, output: str) -> None:
    spark_session(partitions).read.parquet(source).repartition(partitions, *keys).write.parquet(
        output
    )


def dask(keys: list[str], partitions: int, source: str, output: str) -> None:
    import dask.dataframe as dd

    with dask_client():
        table = dd.read_parquet(source, dtype_backend="pyarrow")
        table.shuffle(keys, npartitions=partitions).to_parquet(output, write_index=False)


if __name__ == "__main__":
    name, key_list, count, *paths = sys.argv[1:]
    peers = {"polars": polars, "duckdb": duckdb, "daft": daft, "spark": spark, "dask": dask}
    peers[name](key_list.split(","), int(count), *paths)
