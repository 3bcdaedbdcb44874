"""Adasum beside Horovod. Its thread never rests, so the two take turns as whole programs."""

import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from harness import PEERS, Argument, Bench, Contender, Result, in_turns, mpiexec, output_of, result

# The pause between Horovod's rounds in milliseconds: its default, and shorter ones.
CYCLE_TIMES = ["1", "0.1", "0"]
PLAIN, HUGE = "Horovod, with a cycle of ", "Horovod on huge pages, with a cycle of "
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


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
            f"{pages}{cycle} ms": printing(theirs, env | {"HOROVOD_CYCLE_TIME": cycle})
            for pages, env in {PLAIN: {}, HUGE: HUGE_PAGES}.items()
            for cycle in CYCLE_TIMES
        }
        contenders["ours"] = printing([*mpiexec(2), bench.rust_cases, "adasum", *lengths])
        times = in_turns(contenders, rounds=5)
        for ending, start in [("", PLAIN), ("_default", f"{PLAIN}1 ms"), ("_huge_pages", HUGE)]:
            best = min((each for each in times if each.startswith(start)), key=times.__getitem__)
            yield result(name + ending, times["ours"], times[best], best)
        if len(lengths) == 1:
            yield from bench.rust(f"adasum_transfers {name}_transfers {lengths[0]}")

    return run
