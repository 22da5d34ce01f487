"""Data-parallel training of ONNX and PyTorch models, by a runtime in C.

Under mpirun every rank runs the same script. All calls but rank() and size() are collective: each
rank makes them, in the same order.
"""

import importlib.metadata

from lockstep._models import load_weights
from lockstep._native import Evaluation, Progress
from lockstep._scoring import evaluate, predict
from lockstep._trainer import Trainer, resume, train
from lockstep._world import rank, shutdown, size
from lockstep.errors import (
    DivergedError,
    Error,
    InputError,
    Notice,
    OutOfMemoryError,
    PeerError,
    StalledError,
    Stopped,
    UnsupportedError,
    WriteError,
)

__version__ = importlib.metadata.version(__name__)

__all__ = [
    "DivergedError",
    "Error",
    "Evaluation",
    "InputError",
    "Notice",
    "OutOfMemoryError",
    "PeerError",
    "Progress",
    "StalledError",
    "Stopped",
    "Trainer",
    "UnsupportedError",
    "WriteError",
    "evaluate",
    "load_weights",
    "predict",
    "rank",
    "resume",
    "shutdown",
    "size",
    "train",
]
