"""The wheel's native folder, and the entry points that hand over to the programs in it."""

import os
import shutil
import signal
import sys
from pathlib import Path
from typing import NoReturn

NATIVE = Path(__file__).resolve().parent / "native"
MPIRUN = NATIVE / "bin/mpirun"


def point_mpi_at_its_files() -> None:
    """Open MPI has the folder where it was first installed compiled in."""
    if MPIRUN.exists():
        os.environ.update(dict.fromkeys(["OPAL_PREFIX", "PRTE_PREFIX", "PMIX_PREFIX"], str(NATIVE)))


def _become(program: str | Path) -> NoReturn:
    point_mpi_at_its_files()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which is inherited.
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [str(program), *sys.argv[1:]])


def command() -> NoReturn:
    _become(NATIVE / "bin/lockstep")


def mpirun() -> NoReturn:
    """The wheel's launcher, or the machine's if the wheel was built against the machine's MPI."""
    if MPIRUN.exists():
        _become(MPIRUN)
    for folder in os.get_exec_path():
        found = shutil.which("mpirun", path=folder)
        if found and not os.path.samefile(found, sys.argv[0]):
            _become(found)
    sys.exit("mpirun: this Lockstep was built against the machine's MPI, which is not on the PATH")
