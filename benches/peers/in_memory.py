"""A peer's shuffle of a table in memory: in_memory.py PEER KEYS PARTITIONS FOLDER [BATCH_ROWS].

It prints the time of one shuffle for each line on standard input.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engines import dask_client, spark_session


def serve(shuffle: Callable[[], Any], count: Callable[[Any], int], rows: int) -> None:
    for _ in sys.stdin:
        start = time.perf_counter()
        parts = shuffle()
        seconds = time.perf_counter() - start
        assert count(parts) == rows
        del parts
        print(seconds, flush=True)


def polars(keys: list[str], partitions: int, folder: Path) -> None:
    import polars as pl

    table = pl.read_parquet(folder / "*.parquet", glob=True).rechunk()
    if batch_rows := next((int(rows) for rows in sys.argv[5:] if int(rows) < 1 << 17), 0):
        table = pl.concat(table.iter_slices(batch_rows), rechunk=False)
    key = pl.col(keys[0]) if len(keys) == 1 else pl.struct(keys)
    number = (key.hash() % partitions).cast(pl.UInt32).alias("partition")
    serve(
        lambda: table.with_columns(number).partition_by(
            "partition", include_key=False, maintain_order=False
        ),
        lambda parts: sum(map(len, parts)),
        len(table),
    )


def mpi4py(keys: list[str], partitions: int, folder: Path) -> None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    table = pq.read_table(sorted(folder.glob("*.parquet"))[world.rank :: world.size])
    # PyArrow sends all of a view's buffers with each slice, so plain strings are the fast way.
    plain = [f.with_type(pa.string()) if f.type == pa.string_view() else f for f in table.schema]
    batches = table.cast(pa.schema(plain)).to_batches(max_chunksize=1 << 17)

    def shuffle() -> list[Any]:
        mine: list[Any] = []
        sinks = [pa.BufferOutputStream() for _ in range(world.size)]
        writers = [pa.ipc.new_stream(sink, batches[0].schema) for sink in sinks]
        for batch in batches:
            hashes = batch[keys[0]].to_numpy().astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
            numbers = ((hashes >> np.uint64(32)) % np.uint64(partitions)).astype(np.uint16)
            ordered = batch.take(np.argsort(numbers, kind="stable"))
            start = 0
            for number, rows in enumerate(np.bincount(numbers, minlength=partitions)):
                owner = number % world.size
                (mine.append if owner == world.rank else writers[owner].write)(
                    ordered.slice(start, rows)
                )
                start += rows
        for writer in writers:
            writer.close()
        outgoing = [sink.getvalue() for sink in sinks]
        incoming = [pa.allocate_buffer(size) for size in world.alltoall([len(b) for b in outgoing])]
        requests = [world.Irecv(buffer, rank) for rank, buffer in enumerate(incoming)]
        MPI.Request.Waitall(
            requests + [world.Isend(buffer, rank) for rank, buffer in enumerate(outgoing)]
        )
        return mine + [batch for buffer in incoming for batch in pa.ipc.open_stream(buffer)]

    while True:
        go = np.array([world.rank == 0 and sys.stdin.readline() != ""])
        # A blocking wait would spin, and take a core from the other contenders.
        turn = world.Ibcast(go)
        while not turn.Test():
            time.sleep(0.02)
        if not go[0]:
            return
        world.Barrier()
        start = time.perf_counter()
        parts = shuffle()
        world.Barrier()
        seconds = time.perf_counter() - start
        assert world.allreduce(sum(map(len, parts))) == world.allreduce(len(table))
        del parts
        world.Barrier()
        if world.rank == 0:
            print(seconds, flush=True)


def spark(keys: list[str], partitions: int, folder: Path) -> None:
    table = spark_session(partitions).read.parquet(str(folder)).cache()
    shuffled = table.repartition(partitions, *keys)
    serve(
        lambda: shuffled.write.format("noop").mode("overwrite").save(),
        lambda _: shuffled.count(),
        table.count(),
    )


def dask(keys: list[str], partitions: int, folder: Path) -> None:
    import dask.dataframe as dd
    from dask.distributed import wait

    with dask_client():
        table = dd.read_parquet(folder, dtype_backend="pyarrow").persist()

        def shuffle() -> Any:
            parts = table.shuffle(keys, npartitions=partitions).persist()
            wait(parts)
            return parts

        serve(shuffle, len, len(table))


if __name__ == "__main__":
    name, key_list, count, path = sys.argv[1:5]
    peers = {"polars": polars, "mpi4py": mpi4py, "spark": spark, "dask": dask}
    peers[name](key_list.split(","), int(count), Path(path))
