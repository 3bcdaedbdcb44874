"""Adasum beside Horovod. Its thread never rests, so the two take turns as whole programs."""

import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from harness import PEERS, Argument, Bench, Contender, Result, in_turns, mpiexec, output_of, result

# The pause between Horovod's rounds in milliseconds: its default, and shorter ones.
CYCLE_TIMES = ["1", "0.1", "0"]
HUGE_PAGES = {"HOROVOD_CYCLE_TIME": "0.1", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def horovod(bench: Bench) -> Path:
    """The programs of a conda-forge environment, which brings its own MPI."""
    prefix = bench.disk.parent / "horovod"
    if not (prefix / "bin/horovodrun").exists():
        if not shutil.which("micromamba"):
            sys.exit(
                "Horovod comes from conda-forge. Please install micromamba, and run this again."
            )
        packages = ["horovod=0.28", "pytorch=*=cpu*"]
        output_of(["micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", *packages])
    return prefix / "bin"


def printing(command: list[Argument], env: dict[str, str] | None = None) -> Contender:
    return lambda: float(output_of(command, env))


def case(name: str, lengths: list[int]) -> Callable[[Bench], Iterator[Result]]:
    def run(bench: Bench) -> Iterator[Result]:
        programs = horovod(bench)
        theirs: list[Argument] = [programs / "mpiexec", "-n", 2, programs / "python"]
        theirs += [PEERS / "horovod_adasum.py", *lengths]
        contenders = {
            f"Horovod, with a cycle of {cycle} ms": printing(theirs, {"HOROVOD_CYCLE_TIME": cycle})
            for cycle in CYCLE_TIMES
        }
        contenders["ours"] = printing([*mpiexec(2), bench.rust_cases, "adasum", *lengths])
        contenders["huge"] = printing(theirs, HUGE_PAGES)
        times = in_turns(contenders, rounds=5)
        ours, huge = times.pop("ours"), times.pop("huge")
        best = min(times, key=times.__getitem__)
        yield result(name, ours, times[best], best)
        default = next(iter(times))
        yield result(f"{name}_default", ours, times[default], f"{default}, its default")
        yield result(
            f"{name}_huge_pages", ours, huge, "Horovod at 0.1 ms, given huge pages by hand"
        )

    return run
