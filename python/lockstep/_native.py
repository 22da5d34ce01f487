"""The C API through ctypes, which releases the GIL for each call."""

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from ctypes import POINTER, Structure, c_bool, c_char_p, c_double, c_int, c_int64, c_void_p
from typing import Any

from lockstep import errors
from lockstep._programs import CARRIES_MPI, NATIVE

MAX_RANK = 8
IN_TRAIN, IN_EVAL, IN_PREDICT = 1, 4, 8
WHOLE_BATCHES, OWN_SHARES = 1, 2
OK, PEER_FAILED = 0, 6
ERROR_OF_STATUS: dict[int, type[errors.Error]] = {
    1: errors.InputError,
    2: errors.UnsupportedError,
    3: errors.OutOfMemoryError,
    4: errors.WriteError,
    5: errors.StalledError,
    PEER_FAILED: errors.PeerError,
    7: errors.DivergedError,
}


class Shape(Structure):
    _fields_ = [("rank", c_int), ("dims", c_int64 * MAX_RANK)]


class ArrayView(Structure):
    _fields_ = [("dtype", c_int), ("shape", Shape), ("elements", c_void_p)]


class SettingInfo(Structure):
    _fields_ = [("name", c_char_p), ("argument", c_char_p), ("help", c_char_p), ("uses", c_int)]


class Job(Structure):
    _fields_ = [
        ("graph", c_void_p),
        ("data", c_void_p),
        ("eval_data", c_void_p),
        ("settings", c_void_p),
        ("folder", c_char_p),
        ("feeding", c_int),
        ("fetches", POINTER(c_char_p)),
    ]


class Evaluation(Structure):
    """A score over a data set."""

    samples: int
    loss: float
    _has_accuracy: bool
    _accuracy: float
    _fields_ = [
        ("samples", c_int64),
        ("loss", c_double),
        ("_has_accuracy", c_bool),
        ("_accuracy", c_double),
    ]

    @property
    def accuracy(self) -> float | None:
        """From 0 to 1, if the labels are classes."""
        return self._accuracy if self._has_accuracy else None

    def __repr__(self) -> str:
        accuracy = "" if self.accuracy is None else f", accuracy={self.accuracy:.4f}"
        return f"Evaluation(samples={self.samples}, loss={self.loss:.4f}{accuracy})"


class Progress(Structure):
    """Where a run stands, and what its last step did: the C API's lk_progress."""

    step: int
    total_steps: int  # 0 if the run has no set end.
    finished: bool
    samples: int
    loss: float  # Of the global batch, before the update.
    lr: float
    step_ms: float
    saved_step: int  # Of the newest whole checkpoint, or 0.
    _evaluated: bool
    _evaluation: Evaluation
    _fields_ = [
        ("step", c_int64),
        ("total_steps", c_int64),
        ("finished", c_bool),
        ("samples", c_int64),
        ("loss", c_double),
        ("lr", c_double),
        ("step_ms", c_double),
        ("saved", c_bool),
        ("_evaluated", c_bool),
        ("_evaluation", Evaluation),
        ("loss_scale", c_double),
        ("skipped", c_bool),
        ("saved_step", c_int64),
        ("save_ms", c_double),
    ]

    @property
    def evaluation(self) -> Evaluation | None:
        """The score on `eval_data`, if this step took one."""
        return self._evaluation if self._evaluated else None

    def __repr__(self) -> str:
        return f"Progress(step={self.step}, total_steps={self.total_steps}, loss={self.loss:.4f})"


NoticeHandler = ctypes.CFUNCTYPE(None, c_char_p, c_void_p)
FatalHandler = ctypes.CFUNCTYPE(None, c_char_p, c_bool, c_void_p)

STATUS, HANDLE, OUT = c_int, c_void_p, c_void_p
SIGNATURES: dict[str, tuple[Any, ...]] = {  # The result's type comes first.
    "lk_error_message": (c_char_p,),
    "lk_error": (STATUS, STATUS, c_char_p),
    "lk_set_notice_handler": (None, NoticeHandler, c_void_p),
    "lk_set_fatal_handler": (None, FatalHandler, c_void_p),
    "lk_world_create": (STATUS, OUT),
    "lk_world_destroy": (None, HANDLE),
    "lk_world_rank": (c_int, HANDLE),
    "lk_world_size": (c_int, HANDLE),
    "lk_world_agree": (STATUS, HANDLE, STATUS),
    "lk_world_broadcast": (STATUS, HANDLE, c_void_p, ctypes.c_size_t),
    "lk_world_sum": (STATUS, HANDLE, c_void_p, c_int),
    "lk_settings_create": (STATUS, OUT),
    "lk_settings_destroy": (None, HANDLE),
    "lk_settings_set": (STATUS, HANDLE, c_char_p, c_char_p),
    "lk_setting_at": (POINTER(SettingInfo), c_int),
    "lk_data_create": (STATUS, OUT),
    "lk_data_destroy": (None, HANDLE),
    "lk_data_add": (STATUS, HANDLE, c_char_p),
    "lk_data_add_array": (STATUS, HANDLE, c_char_p, c_int, Shape, c_void_p),
    "lk_graph_load_on_all": (STATUS, HANDLE, c_char_p, OUT),
    "lk_graph_destroy": (None, HANDLE),
    "lk_graph_weight_at": (c_char_p, HANDLE, c_int, POINTER(ArrayView)),
    "lk_graph_input_at": (c_char_p, HANDLE, c_int, POINTER(ArrayView)),
    "lk_graph_save": (STATUS, HANDLE, c_int, c_char_p),
    "lk_trainer_create": (STATUS, HANDLE, POINTER(Job), OUT),
    "lk_trainer_destroy": (None, HANDLE),
    "lk_trainer_progress": (POINTER(Progress), HANDLE),
    "lk_trainer_describe": (c_char_p, HANDLE),
    "lk_trainer_step": (STATUS, HANDLE),
    "lk_trainer_feed": (STATUS, HANDLE, HANDLE),
    "lk_trainer_fetch": (STATUS, HANDLE, c_char_p, POINTER(ArrayView)),
    "lk_trainer_save": (STATUS, HANDLE),
    "lk_trainer_graph": (STATUS, HANDLE, OUT),
    "lk_evaluate": (STATUS, HANDLE, HANDLE, HANDLE, HANDLE, POINTER(Evaluation)),
    "lk_predict": (STATUS, HANDLE, HANDLE, HANDLE, HANDLE, c_char_p),
}


@contextlib.contextmanager
def _brief_spins() -> Iterator[None]:
    """For OpenMP, which reads this as it loads. Its long spins are ruinous on shared cores."""
    with contextlib.ExitStack() as stack:
        if not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
            os.environ["GOMP_SPINCOUNT"] = "5000"
            stack.callback(os.environ.pop, "GOMP_SPINCOUNT")
        yield


@functools.cache
def library() -> ctypes.CDLL:
    """Loads it on first use, with its symbols hidden from other libraries."""
    if CARRIES_MPI:  # The wheel's UCX has no networks, so it need not hook the memory calls.
        os.environ.setdefault("UCX_MEM_EVENTS", "no")
    with _brief_spins():
        loaded = ctypes.CDLL(str(NATIVE / "lib/liblockstep.so"))
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def text_of(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")


def bytes_of(text: str | os.PathLike[str]) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise errors.InputError(f"{text!r} holds a zero byte")
    return encoded


def error_of(status: int) -> errors.Error:
    return ERROR_OF_STATUS.get(status, errors.Error)(text_of(library().lk_error_message()))


def check(status: int) -> None:
    """For a call that is not collective."""
    if status != OK:
        raise error_of(status)


def _release(destroy: Callable[[int], None], address: int, owner: int, borrowed: object) -> None:
    if os.getpid() == owner:  # A forked worker has the memory, but none of the threads.
        destroy(address)


class Handle:
    """Owns a C object, and keeps what it borrows alive until it has been destroyed."""

    def __init__(self, pointer: c_void_p, destroy: Callable[[int], None], borrowed: object = None):
        self._address = pointer.value or 0
        self._finalizer = weakref.finalize(
            self, _release, destroy, self._address, os.getpid(), borrowed
        )
        # At exit, shutdown() closes things in the right order.
        self._finalizer.atexit = False  # type: ignore[misc]

    def close(self) -> None:
        self._finalizer()

    @property
    def address(self) -> int:
        if not self._finalizer.alive:
            raise errors.InputError("the trainer is closed")
        return self._address
