"""What Lockstep raises and warns of."""


class Error(RuntimeError):
    """The base of Lockstep's errors."""


class InputError(Error, ValueError):
    """Wrong usage or bad input."""


class UnsupportedError(Error, NotImplementedError):
    """Sound input that this build or machine cannot run."""


class OutOfMemoryError(Error, MemoryError):
    """The job does not fit."""


class WriteError(Error, OSError):
    """A file could not be written."""


class StalledError(Error, TimeoutError):
    """Another rank stayed silent for too long. The process ends a second later."""


class PeerError(Error):
    """Another rank has failed or left."""


class DivergedError(Error, FloatingPointError):
    """The loss or the weights stopped being finite."""


class Stopped(SystemExit):
    """A signal stopped the job, after saving. Uncaught, it exits with 75, as the command does."""

    def __init__(self, step: int) -> None:
        super().__init__(75)
        self.step = step


class Notice(UserWarning):
    """Something to know that is no error, such as a skipped checkpoint."""
