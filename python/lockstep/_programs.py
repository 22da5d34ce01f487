"""The wheel's native folder, and the entry points that hand over to the programs in it."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

NATIVE = Path(__file__).resolve().parent / "native"
CARRIES_MPI = (NATIVE / "libexec/mpirun").exists()


def point_mpi_at_its_files() -> None:
    """Open MPI has the folder where it was first installed compiled in."""
    if CARRIES_MPI:
        os.environ.update(dict.fromkeys(["OPAL_PREFIX", "PRTE_PREFIX", "PMIX_PREFIX"], str(NATIVE)))


def _become(program: Path) -> NoReturn:
    point_mpi_at_its_files()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which is inherited.
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [str(program), *sys.argv[1:]])


def command() -> NoReturn:
    _become(NATIVE / "bin/lockstep")


def mpirun() -> NoReturn:
    _become(NATIVE / "bin/mpirun")
