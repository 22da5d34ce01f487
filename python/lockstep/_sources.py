"""The kinds of data: paths, arrays that hold all samples, and iterables of batches."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lockstep._arrays import data_of_arrays, data_of_paths, is_array, is_path, name_arrays
from lockstep._native import Handle
from lockstep.errors import InputError

Path = str | os.PathLike[str]
Data = Path | Mapping[str, Any] | Iterable[Any]


def paths_in(data: object) -> list[Path]:
    """Empty unless the data is a path or a list of them."""
    parts: Sequence[Any] = data if isinstance(data, list | tuple) else [data]
    return list(parts) if all(map(is_path, parts)) else []


def holds_batches(data: object) -> bool:
    if paths_in(data) or isinstance(data, Mapping) or is_array(data):
        return False
    if isinstance(data, tuple | list) and data and is_array(data[0]):
        return False
    if not isinstance(data, Iterable):
        raise InputError(
            f"a {type(data).__name__} is no data: give a path, arrays, or an iterable of batches "
            "such as a DataLoader"
        )
    return True


def open_data_set(data: object, inputs: Sequence[str]) -> Handle:
    """For data that does not hold batches."""
    paths = paths_in(data)
    return data_of_paths(paths) if paths else data_of_arrays(name_arrays(data, inputs))
