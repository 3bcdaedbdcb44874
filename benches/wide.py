"""Inputs that nothing was tuned for, each beside its fastest peer."""

from collections.abc import Iterator
from pathlib import Path

import duckdb
import gradients
import pyarrow.parquet as pq
from harness import OVER_TCP, Bench, Case, Result, in_turns, mpiexec, peer, resident, result, rust
from tables import FileJob, ours_in_memory, timed

ROWS = "range(4000000) t(i)"
KEY = "(hash(i) % 1000000)::BIGINT AS key"
TEXT = "'customer ' || md5((i % 500000)::VARCHAR)[:(8 + i % 20)]"
POINT = f"{{'id': i, 'name': {TEXT}}}"
NUMBERS = "i AS id, (i % 1000) / 7 AS price, (i % 50)::INT AS quantity"

# Each table's query, and how many files it is cut into.
TABLES = {
    "plain": (f"SELECT {KEY}, {NUMBERS}, {TEXT} AS name FROM {ROWS}", 8),
    "2_columns": (f"SELECT {KEY}, i AS id FROM range(20000000) t(i)", 8),
    "500_columns": (
        f"SELECT {KEY}, "
        + ", ".join(f"(hash(i + {n}) % {10 * n})::INT AS c{n}" for n in range(1, 500))
        + " FROM range(100000) t(i)",
        4,
    ),
    "nested": (
        f"SELECT {KEY}, range(i % 5) AS list, {POINT} AS point FROM range(2000000) t(i)",
        8,
    ),
    "mostly_null": (
        f"SELECT {KEY}, "
        + ", ".join(f"if(hash(i + {n}) % 20 = 0, i, NULL) AS c{n}" for n in range(6))
        + f", if(i % 20 = 0, {TEXT}, NULL) AS name FROM {ROWS}",
        8,
    ),
    "skewed": (f"SELECT if(hash(i) % 10 = 0, i, 1) AS key, {NUMBERS} FROM {ROWS}", 8),
    "1000_files": (f"SELECT {KEY}, {NUMBERS}, {TEXT} AS name FROM range(1000000) t(i)", 1000),
    "one_file": (f"SELECT {KEY}, {NUMBERS}, {TEXT} AS name FROM {ROWS}", 1),
    "small": (f"SELECT {KEY}, {NUMBERS}, {TEXT} AS name FROM range(400000) t(i)", 2),
    "tiny": (f"SELECT {KEY}, {NUMBERS} FROM range(100) t(i)", 2),
}


def table(bench: Bench, name: str) -> Path:
    folder = bench.memory / name
    if not folder.exists():
        folder.mkdir()
        query, files = TABLES[name]
        rows = duckdb.sql(query).to_arrow_table()
        each = len(rows) // files
        for number in range(files):
            pq.write_table(rows.slice(number * each, each), folder / f"{number:04}.parquet")
    return folder


def in_memory(
    case: str,
    name: str,
    keys: str = "key",
    partitions: int = 16,
    batch_rows: int = 1 << 17,
    ranks: int = 2,
    env: dict[str, str] | None = None,
) -> Case:
    def run(bench: Bench) -> Iterator[Result]:
        folder = table(bench, name)
        programs = {
            "ours": ours_in_memory(bench, folder, keys, partitions, ranks, batch_rows, env),
            "polars": resident(peer("in_memory", "polars", keys, partitions, folder, batch_rows)),
        }
        times = timed(programs, 9)
        yield result(case, times["ours"], times["polars"], "polars")

    return run


def from_files(
    case: str, name: str, keys: str = "key", partitions: int = 16, ranks: int = 2
) -> Case:
    def run(bench: Bench) -> Iterator[Result]:
        job = FileJob(bench, table(bench, name), keys, partitions)
        peers = {each: job.peer(each) for each in ["polars", "duckdb"]}
        times = in_turns({"ours": job.ours(mpiexec(ranks))} | peers, 7)
        best = min(peers, key=times.__getitem__)
        yield result(case, times["ours"], times[best], best, job.notes()[best])

    return run


def cases() -> Iterator[tuple[str, Case]]:
    for name in ["2_columns", "500_columns", "nested", "mostly_null", "skewed", "tiny"]:
        yield f"memory_{name}", in_memory(f"memory_{name}", name)
        yield f"files_{name}", from_files(f"files_{name}", name)
    for name in ["1000_files", "one_file"]:
        yield f"files_{name}", from_files(f"files_{name}", name)
    for name, keys, partitions in [
        ("string_key", "name", 16),
        ("3_keys", "key,name,quantity", 16),
        ("2000_partitions", "key", 2000),
    ]:
        yield f"memory_{name}", in_memory(f"memory_{name}", "plain", keys, partitions)
        yield f"files_{name}", from_files(f"files_{name}", "plain", keys, partitions)
    yield "memory_10_row_batches", in_memory("memory_10_row_batches", "small", batch_rows=10)
    yield "memory_tcp", in_memory("memory_tcp", "plain", env=OVER_TCP)
    yield "memory_one_process", in_memory("memory_one_process", "plain", ranks=0)
    yield "files_one_process", from_files("files_one_process", "plain", ranks=0)
    for ranks in [3, 5, 8]:
        case = f"memory_{ranks}_ranks"
        yield case, in_memory(case, "plain", ranks=ranks)
        yield f"files_{ranks}_ranks", from_files(f"files_{ranks}_ranks", "plain", ranks=ranks)
        for name, size in {"16kib": 16 << 10, "8mib": 8 << 20}.items():
            case = f"allreduce_{name}_{ranks}_ranks"
            yield case, rust(f"allreduce {case} {size}", ranks)
    sizes = {"8b": 8, "1kib": 1 << 10, "32kib": 32 << 10, "8mib": 8 << 20, "1gib": 1 << 30}
    for name, size in sizes.items():
        yield f"messages_{name}", rust(f"bandwidth messages_{name} {size}")
    for name, size in {"64kib": 64 << 10, "8mib": 8 << 20}.items():
        for call in ["allreduce", "broadcast", "allgatherv", "alltoallv"]:
            # An allreduce writes its own input anyway.
            for ending in [""] if call == "allreduce" else ["", "_rewritten"]:
                case = f"{call}_{name}{ending}"
                yield case, rust(f"{call} {case} {size}")
    yield (
        "allreduce_8mib_tcp",
        rust(f"allreduce allreduce_8mib_tcp {8 << 20}", env=OVER_TCP),
    )
    yield "border_32", rust("border border_32 32")
    small = [2 * (1 + number * 37 % 2000) for number in range(300)]
    yield "adasum_300_tensors", gradients.case("adasum_300_tensors", small)
