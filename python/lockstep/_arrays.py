"""NumPy arrays and PyTorch tensors, as the C library borrows and lends them."""

import ctypes
import math
import os
import sys
from collections.abc import Mapping, Sequence
from ctypes import byref, c_void_p
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lockstep._native import MAX_RANK, ArrayView, Handle, Shape, bytes_of, check, library
from lockstep.errors import InputError

Array: TypeAlias = NDArray[Any]
Arrays = dict[str, Array]
LABEL = "label"
OFFSETS = ".offsets"

BFLOAT16 = np.dtype([("bfloat16", np.uint16)])  # NumPy lacks it.
_DTYPES = ["f4", "f8", "f2", BFLOAT16, "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "?"]
_CODE_OF_DTYPE = {np.dtype(dtype): code for code, dtype in enumerate(_DTYPES, start=1)}


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return hasattr(value, "__array__")


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _view_tensor(name: str, tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if not tensor.is_cpu:
        raise InputError(f"'{name}' is on {tensor.device}: give CPU tensors, also for a GPU")
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(BFLOAT16)
    return tensor.numpy(force=True)


def as_array(name: str, value: object) -> Array:
    """Copies only what is not row-major, aligned and in the machine's byte order."""
    array = _view_tensor(name, value) if is_tensor(value) else np.asarray(value)
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    if dtype not in _CODE_OF_DTYPE:
        raise InputError(f"'{name}' holds {array.dtype}, and must hold real numbers or bools")
    if not 1 <= array.ndim <= MAX_RANK:
        raise InputError(f"'{name}' has {array.ndim} axes, and must have 1 to {MAX_RANK}")
    is_ready = dtype == array.dtype and array.flags.c_contiguous and array.flags.aligned
    return array if is_ready else np.array(array, dtype, order="C")


def widened(array: Array) -> Array:
    """bfloat16 as float32, and any other array as it is."""
    if array.dtype != BFLOAT16:
        return array
    return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def view_of(view: ArrayView) -> Array:
    """It lasts only as long as the C object's memory."""
    dtype, shape = np.dtype(_DTYPES[view.dtype - 1]), view.shape.dims[: view.shape.rank]
    size = math.prod(shape) * dtype.itemsize
    memory = (ctypes.c_char * size).from_address(view.elements) if size else b""
    return widened(np.frombuffer(memory, dtype).reshape(shape))


def parts_of(batch: object) -> Sequence[object]:
    """A batch that is no mapping is one array, or several in order."""
    if is_array(batch):
        return [batch]
    if isinstance(batch, list | tuple):
        return batch
    raise InputError(
        f"a batch is an array, or a tuple, list or dict of arrays, and not a {type(batch).__name__}"
    )


def name_arrays(batch: object, inputs: Sequence[str]) -> Arrays:
    """Takes a mapping's arrays by name, or else the model's inputs in order and then the label."""
    names = [*inputs, LABEL]
    if isinstance(batch, Mapping):
        known = [name + ending for name in names for ending in ("", OFFSETS)]
        for name in inputs:
            if name not in batch:
                raise InputError(f"the model needs '{name}', and the data has {list(batch)}")
        return {name: as_array(name, batch[name]) for name in known if name in batch}
    parts = parts_of(batch)
    if not len(inputs) <= len(parts) <= len(names):
        raise InputError(f"the data has {len(parts)} arrays, and the model takes {names}")
    return {name: as_array(name, part) for name, part in zip(names, parts, strict=False)}


def without_samples(arrays: Arrays) -> Arrays:
    return {name: array[: int(name.endswith(OFFSETS))].copy() for name, array in arrays.items()}


def _empty_data(borrowed: object) -> Handle:
    pointer = c_void_p()
    check(library().lk_data_create(byref(pointer)))
    return Handle(pointer, library().lk_data_destroy, borrowed)


def data_of_arrays(arrays: Arrays) -> Handle:
    data = _empty_data(arrays)
    for name, array in arrays.items():
        code, shape = _CODE_OF_DTYPE[array.dtype], Shape(array.ndim, array.shape)
        elements = array.ctypes.data
        check(library().lk_data_add_array(data.address, bytes_of(name), code, shape, elements))
    return data


def data_of_paths(paths: Sequence[str | os.PathLike[str]]) -> Handle:
    data = _empty_data(None)
    for path in paths:
        check(library().lk_data_add(data.address, bytes_of(path)))
    return data
