"""Putting off the signals that stop a job until its ranks can stop together."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@contextlib.contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Lists those that arrive within the block. A second Ctrl-C takes its usual course."""
    caught: list[int] = []
    process = os.getpid()

    def note(number: int, frame: object) -> None:
        if os.getpid() != process:
            # A forked worker gets the job's signals too, and must last until the job has saved.
            if number == signal.SIGTERM:
                os._exit(128 + number)
        elif number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        else:
            caught.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in STOPPING if is_main}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
