"""The package's copies of the C headers' structures and numbers agree with the headers."""

import ctypes
from pathlib import Path

import numpy as np

import lockstep
from lockstep import _arrays, _native, _trainer, errors
from support import ROOT, shell

STRUCTURES: dict[str, type[ctypes.Structure]] = {
    "lk_shape": _native.Shape,
    "lk_array_view": _native.ArrayView,
    "lk_setting_info": _native.SettingInfo,
    "lk_job": _native.Job,
    "lk_evaluation": _native.Evaluation,
    "lk_progress": _native.Progress,
}
CONSTANTS = "MAX_RANK IN_TRAIN IN_EVAL IN_PREDICT WHOLE_BATCHES OWN_SHARES OK PEER_FAILED"
ERRORS = {
    "INVALID": errors.InputError,
    "UNSUPPORTED": errors.UnsupportedError,
    "NO_MEMORY": errors.OutOfMemoryError,
    "IO": errors.WriteError,
    "TIMEOUT": errors.StalledError,
    "DIVERGED": errors.DivergedError,
}
DTYPES = {f"{kind.upper()}{8 * size}": f"{kind}{size}" for kind in "iuf" for size in (2, 4, 8)}


def test_the_command_has_the_packages_version(tmp_path: Path) -> None:
    assert shell("lockstep --version", tmp_path).startswith(f"lockstep {lockstep.__version__}\n")


def test_the_compiler_agrees(tmp_path: Path) -> None:
    facts = {f"LK_{name}": getattr(_native, name) for name in CONSTANTS.split()}
    facts["LK_FOR_INFERENCE"] = _trainer.FOR_INFERENCE
    status_of = {error: status for status, error in _native.ERROR_OF_STATUS.items()}
    facts |= {f"LK_{name}": status_of[error] for name, error in ERRORS.items()}
    dtypes = DTYPES | {"I8": "i1", "U8": "u1", "BOOL": "?", "BF16": _arrays.BFLOAT16}
    facts |= {f"LK_{n}": _arrays._CODE_OF_DTYPE[np.dtype(dtype)] for n, dtype in dtypes.items()}
    for name, structure in STRUCTURES.items():
        facts[f"sizeof({name})"] = ctypes.sizeof(structure)
        for field, *_ in structure._fields_:
            member = "learning_rate" if field == "lr" else field.lstrip("_")
            facts[f"offsetof({name}, {member})"] = getattr(structure, field).offset
    checks = [f'_Static_assert({fact} == {value}, "{fact}");' for fact, value in facts.items()]
    (tmp_path / "check.c").write_text("\n".join(["#include <lockstep/lockstep.h>", *checks]))
    shell(f"cc -fsyntax-only -I {ROOT}/include check.c", tmp_path)
