"""Finding the example inputs with which a module is traced."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lockstep._sources import paths_in
from lockstep.errors import InputError

USUAL_IMAGE_SIZE = 224
ARRAY_ENDINGS = (".npy", ".idx", ".npy.gz", ".idx.gz")


def _holds_images(path: Path) -> bool:
    return path.is_dir() and not any(file.name.endswith(ARRAY_ENDINGS) for file in path.iterdir())


def example_of(data: object, settings: Mapping[str, Any]) -> object:
    """`data` is a batch, all the samples, or paths."""
    paths = [Path(path) for path in paths_in(data)]
    if not paths:
        return data
    if len(paths) == 1 and not paths[0].exists() and "=" not in str(paths[0]):
        raise InputError(f"{paths[0]} does not exist")
    if len(paths) == 1 and _holds_images(paths[0]):
        side = int(settings.get("image_size") or USUAL_IMAGE_SIZE)
        return np.zeros((2, 3, side, side), np.float32)
    if len(paths) == 1 and paths[0].suffix in (".txt", ".bin"):
        if not settings.get("context"):
            raise InputError("a module that reads text needs context=, the tokens per sample")
        return np.zeros((2, int(settings["context"])), np.int64)
    raise InputError("a module that reads arrays from files needs example=, a batch like them")
