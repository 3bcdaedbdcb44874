"""Starting contenders, and timing them in turns."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

Result = dict[str, Any]
Contender = Callable[[], float]
Argument = str | int | Path

PEERS = Path(__file__).parent / "peers"
# Open MPI, then MPICH.
OVER_TCP = {
    "OMPI_MCA_btl": "tcp,self",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "MPIR_CVAR_NOLOCAL": "1",
}


def mpiexec(ranks: int) -> list[Argument]:
    """With 0 ranks, the program runs without a launcher."""
    return [os.environ.get("MPIEXEC", "mpiexec"), "-n", ranks] if ranks else []


def peer(script: str, *arguments: Argument) -> list[Argument]:
    return [sys.executable, PEERS / f"{script}.py", *arguments]


def output_of(command: Sequence[Argument], env: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(
        words, env=os.environ | (env or {}), capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


@dataclass
class Bench:
    command: str
    rust_cases: str
    memory_cases: str
    memory: Path
    """A scratch folder on tmpfs."""
    disk: Path
    quick: bool

    def rust(
        self, case: str, ranks: int = 2, env: dict[str, str] | None = None
    ) -> Iterator[Result]:
        """A case that times both sides itself."""
        printed = output_of([*mpiexec(ranks), self.rust_cases, *case.split()], env)
        return map(json.loads, printed.splitlines())

    def lineitem(self, scale: float = 1) -> Path:
        folder = self.memory / f"sf{scale}"
        if not folder.exists():
            options = ["--tables", "lineitem", "--parts", "8", "--output-dir", str(folder)]
            output_of(["tpchgen-cli", "parquet", "-s", str(scale), *options])
        return folder / "lineitem"


Case = Callable[[Bench], Iterator[Result]]


def rust(case: str, ranks: int = 2, env: dict[str, str] | None = None) -> Case:
    return lambda bench: bench.rust(case, ranks, env)


@contextmanager
def resident(command: Sequence[Argument], env: dict[str, str] | None = None) -> Iterator[Contender]:
    """A program that loads its data, and then prints the time of one run for each line it reads."""
    words = [str(word) for word in command]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        words, env=os.environ | (env or {}), stdin=pipe, stdout=pipe, text=True
    ) as process:

        def run() -> float:
            assert process.stdin and process.stdout
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        run()
        yield run


def whole(command: Sequence[Argument], output: Path, check: Callable[[Path], None]) -> Contender:
    """A command that writes `output`, timed from its start to its exit."""

    def run() -> float:
        shutil.rmtree(output, ignore_errors=True)
        start = time.perf_counter()
        output_of(command)
        seconds = time.perf_counter() - start
        check(output)
        return seconds

    return run


def in_turns(contenders: dict[str, Contender], rounds: int) -> dict[str, float]:
    """The median time of each."""
    times = [[run() for run in contenders.values()] for _ in range(rounds)]
    return dict(zip(contenders, map(median, zip(*times, strict=True)), strict=True))


def result(case: str, ours: float, peer_time: float, against: str, note: str = "") -> Result:
    return {"case": case, "ours": ours, "peer": peer_time, "against": against} | (
        {"note": note} if note else {}
    )
