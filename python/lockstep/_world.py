"""The job's ranks, and keeping them in step across Python code that may fail on one alone."""

import atexit
import collections
import contextlib
import ctypes
import os
import sys
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterator
from ctypes import byref, c_int64, c_void_p
from pathlib import Path

from lockstep import _native, errors
from lockstep._native import library, text_of
from lockstep._programs import point_mpi_at_its_files

_notices: collections.deque[str] = collections.deque()


def _keep_notice(message: bytes, context: int) -> None:
    """It may come on any thread, and a filter may turn a warning into an exception."""
    _notices.append(text_of(message))


def _end_at_once(message: bytes, reports: bool, context: int) -> None:
    if reports:
        os.write(2, b"lockstep: " + message + b"\n")
    os._exit(1)


_notice_handler = _native.NoticeHandler(_keep_notice)
_fatal_handler = _native.FatalHandler(_end_at_once)


class Tally(ctypes.Structure):
    """Counts that are summed over the ranks each time they meet."""

    _fields_ = [(name, c_int64) for name in ("failed", "leaving", "purpose", "ayes", "bytes")]


class World:
    def __init__(self) -> None:
        library().lk_set_notice_handler(_notice_handler, None)
        library().lk_set_fatal_handler(_fatal_handler, None)
        if "PMIX_RANK" in os.environ:
            point_mpi_at_its_files()
        self.pointer = c_void_p()
        _native.check(library().lk_world_create(byref(self.pointer)))
        self.rank: int = library().lk_world_rank(self.pointer)
        self.size: int = library().lk_world_size(self.pointer)
        self.process = os.getpid()
        self.trainers: weakref.WeakSet[_native.Handle] = weakref.WeakSet()

    def check(self, status: int) -> None:
        """For a collective call, whose status is the same on all ranks."""
        error = None if status == _native.OK else _known_to_all(_native.error_of(status))
        while _notices:
            notice = _notices.popleft()
            if self.rank == 0:
                warnings.warn(notice, errors.Notice, stacklevel=_user_stack_level())
        if error:
            raise error

    @contextlib.contextmanager
    def together(self, purpose: str) -> Iterator[Tally]:
        """Runs a block on each rank, and then meets the others.

        If it raised on any rank, it raises on all. Otherwise the tally holds the ranks' sums. Every
        collective call follows such a meeting, so a rank that leaves early is noticed at once.
        """
        tally = Tally()
        try:
            yield tally
        except BaseException as error:
            if not getattr(error, "_is_known_to_all", False):
                self._meet(tally, _known_to_all(error))
            raise
        own_purpose = tally.purpose = zlib.crc32(purpose.encode())
        verdict = self._meet(tally)
        if verdict:
            raise _known_to_all(verdict)
        if tally.leaving:
            message = f"{tally.leaving} of {self.size} ranks ended before the job was done"
            raise _known_to_all(errors.PeerError(message))
        if tally.purpose != own_purpose * self.size:
            message = f"rank {self.rank} is {purpose}, and others are not: all make the same calls"
            raise _known_to_all(errors.InputError(message))

    def _meet(self, tally: Tally, error: BaseException | None = None) -> errors.Error | None:
        """Returns the first rank's failure, if there is one."""
        if self.size == 1:
            return None
        tally.failed = error is not None
        status = library().lk_world_sum(self.pointer, byref(tally), len(Tally._fields_))
        if status == _native.OK and tally.failed:
            if error is not None:
                message = f"rank {self.rank} raised {error!r}".encode(errors="backslashreplace")
                status = library().lk_error(_native.PEER_FAILED, b"%s", message)
            status = library().lk_world_agree(self.pointer, status)
        return None if status == _native.OK else _native.error_of(status)

    def from_first_rank(self, purpose: str, make: Callable[[], bytes]) -> bytes:
        """Rank 0 alone calls `make`, and all get its result."""
        with self.together(purpose) as tally:
            made = make() if self.rank == 0 else b""
            tally.bytes = len(made)
        buffer = made if self.rank == 0 else ctypes.create_string_buffer(tally.bytes)
        self.check(library().lk_world_broadcast(self.pointer, buffer, tally.bytes))
        return bytes(buffer)

    def gather(self, purpose: str, number: int) -> list[int]:
        with self.together(purpose):
            numbers = (c_int64 * self.size)()
            numbers[self.rank] = number
        self.check(library().lk_world_sum(self.pointer, numbers, self.size))
        return list(numbers)

    def leave(self) -> None:
        """Attends the others' meetings, which fail for that, until they have all left too."""
        while True:
            tally = Tally(leaving=1)
            verdict = self._meet(tally)
            is_broken = verdict is not None and not isinstance(verdict, errors.PeerError)
            if is_broken or tally.leaving == self.size:
                break
        for trainer in list(self.trainers):
            trainer.close()
        library().lk_world_destroy(self.pointer)
        self.pointer = c_void_p()


def _known_to_all(error: BaseException) -> BaseException:
    """Marks an error that every rank is raising, so that an outer block does not meet again."""
    vars(error)["_is_known_to_all"] = True
    return error


def _user_stack_level() -> int:
    """Of the first caller outside this package."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and Path(frame.f_code.co_filename).parent == Path(__file__).parent:
        frame, level = frame.f_back, level + 1
    return level


def refuse_on_all(message: str) -> BaseException:
    """For a fault that every rank has just found in the same sums."""
    return _known_to_all(errors.InputError(message))


_world: World | None = None


def _joined() -> World:
    global _world
    if _world is None:
        _world = World()
        atexit.register(shutdown)
    return _world


def world() -> World:
    joined = _joined()
    if not joined.pointer:
        raise errors.InputError("lockstep.shutdown() has been called")
    if joined.process != os.getpid():
        raise errors.InputError("a forked process cannot use its parent's Lockstep")
    return joined


def rank() -> int:
    """This process's number, from 0. The first call into Lockstep joins the other ranks."""
    return _joined().rank


def size() -> int:
    """The number of processes: 1 without mpirun."""
    return _joined().size


def shutdown() -> None:
    """Closes all trainers and leaves the job, so that the ranks go their own ways. Exit does it."""
    if _world and _world.pointer and _world.process == os.getpid():
        _world.leave()
