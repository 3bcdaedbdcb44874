"""A C rank and an mpi4py rank share a job with one of ours."""

import os
import subprocess
import sys
from pathlib import Path

IN_C = r"""
#include <mpi.h>
#include <stdio.h>

int main(void) {
    double values[3] = {1, 2, 3.5};
    MPI_Init(NULL, NULL);
    MPI_Send(values, sizeof values, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
    MPI_Recv(values, sizeof values, MPI_BYTE, 0, 2, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    printf("C got %g %g %g\n", values[0], values[1], values[2]);
    return MPI_Finalize();
}
"""

IN_PYTHON = """
import numpy as np
from mpi4py import MPI

values = np.arange(1e6)
MPI.COMM_WORLD.Sendrecv_replace([values, MPI.BYTE], 0, 1, 0, 2)
print("Python got", (values == 2 * np.arange(1e6)).all())
"""


def test_c_and_python_ranks_share_a_job_with_ours(tmp_path):
    (tmp_path / "peer.c").write_text(IN_C)
    (tmp_path / "peer.py").write_text(IN_PYTHON)
    subprocess.run(
        [os.environ.get("MPICC", "mpicc"), "peer.c", "-o", "peer"], cwd=tmp_path, check=True
    )
    ours = Path(os.environ["RANKWIRE"]).parent / "examples" / "foreign_peer"
    programs = [
        "-n",
        "1",
        ours,
        ":",
        "-n",
        "1",
        "./peer",
        ":",
        "-n",
        "1",
        sys.executable,
        "peer.py",
    ]
    printed = subprocess.check_output(
        [os.environ.get("MPIEXEC", "mpiexec"), *programs], cwd=tmp_path, text=True, timeout=60
    )
    assert "C got 2 4 7" in printed and "True" in printed
