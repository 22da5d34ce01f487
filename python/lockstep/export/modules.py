"""Fits a module and a batch to what the exporter takes: positional tensors in, tensors out."""

import copy
import inspect
import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep._arrays import LABEL, as_array, parts_of, widened
from lockstep.errors import InputError
from lockstep.export.recipe import export_for_training

NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def _parameters(module: nn.Module) -> dict[str, inspect.Parameter]:
    found = inspect.signature(module.forward).parameters
    return {name: parameter for name, parameter in found.items() if parameter.kind in NAMED}


def _inputs_by_name(module: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
    # Hugging Face models take `labels` to compute a loss, which Lockstep adds by itself.
    named = {
        name: batch[name] for name in _parameters(module) if name in batch and name != "labels"
    }
    others = {name: value for name, value in batch.items() if name != LABEL}
    if not named and len(others) != 1:
        raise InputError(
            f"forward() takes {list(_parameters(module))}, and the data has {list(batch)}"
        )
    return named or others


def _inputs_in_order(module: nn.Module, batch: object) -> dict[str, Any]:
    """The last of several arrays is the label, unless forward() cannot do without it."""
    parts, parameters = parts_of(batch), _parameters(module)
    required = sum(parameter.default is parameter.empty for parameter in parameters.values())
    inputs = parts[: max(len(parts) - 1, required, 1)]
    names = [*parameters, *(f"x{i}" for i in range(len(parameters), len(inputs)))]
    return dict(zip(names, inputs, strict=False))


def _as_traced(name: str, value: object, module: nn.Module) -> Tensor:
    """Two samples, since a size of 1 would be taken as fixed, in the type that a module expects."""
    array = as_array(name, value[:2] if isinstance(value, np.ndarray | Tensor) else value)
    if len(array) == 0:
        raise InputError(f"'{name}' has no samples")
    array = widened(array[[0, min(1, len(array) - 1)]])
    has_embedding = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in module.modules())
    are_pixels = array.dtype == np.uint8 and (array.ndim > 2 or not has_embedding)
    if array.dtype.kind == "f" or are_pixels:
        return torch.from_numpy(array.astype(np.float32))
    return torch.from_numpy(array if array.dtype == bool else array.astype(np.int64))


def _adapted(module: nn.Module, names: list[str]) -> nn.Module:
    """A twin that shares the module's state. Unlike a wrapper, it keeps the parameters' names."""
    parameters = _parameters(module)
    plain: Any = type(module)

    def forward(self: nn.Module, *inputs: Tensor) -> Any:
        if not all(name in parameters for name in names):
            result = plain.forward(self, *inputs)
            return getattr(result, "logits", result)
        arguments: dict[str, Any] = dict(zip(names, inputs, strict=True))
        if "input_ids" in arguments and "attention_mask" in parameters:
            # Without a mask, transformers uses an op that TorchScript's exporter lacks.
            arguments.setdefault("attention_mask", torch.ones_like(arguments["input_ids"]))
        if "use_cache" in parameters:
            arguments["use_cache"] = False
        result = plain.forward(self, **arguments)
        return getattr(result, "logits", result)

    twin = copy.copy(module)
    twin.__class__ = type(
        plain.__name__, (plain,), {"forward": forward, "__module__": plain.__module__}
    )
    return twin


def _check(module: nn.Module) -> None:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise InputError("give the module itself, without its DataParallel wrapper")
    if hasattr(module, "_orig_mod") or isinstance(module, torch.jit.ScriptModule):
        raise InputError("give the module itself, from before torch.compile or torch.jit")
    for name, parameter in module.named_parameters():
        if not parameter.is_cpu or parameter.dtype != torch.float32:
            raise InputError(
                f"'{name}' is {parameter.dtype} on {parameter.device}: keep the module in float32 "
                "on the CPU, and choose with precision= and device="
            )
    for name, part in module.named_modules():
        if getattr(part, "track_running_stats", False) and part.momentum is None:
            raise InputError(f"ONNX has no cumulative average: give '{name}' a momentum")


def _mute_harmless_warnings() -> None:
    """The tracer's warnings about the user's own code still show."""
    for category in (DeprecationWarning, FutureWarning):  # Of the exporter that we choose.
        warnings.simplefilter("ignore", category)
    warnings.filterwarnings("ignore", ".*num_batches_tracked")
    warnings.filterwarnings("ignore", "Exporting aten::index")
    libraries = r"(torch|torchvision|timm|transformers)\b"  # They check shapes in Python.
    warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=libraries)


def export_module(
    module: nn.Module,
    example: object,
    path: str | os.PathLike[str],
    *,
    dynamic_sequence: bool = False,
) -> list[str]:
    """Writes the module in training mode, and leaves it as it was. Returns its inputs' names.

    `example` is a batch: an array, a tuple that may end in the label, or a dict by the names of
    forward()'s parameters. Axis 0 is left open, and with `dynamic_sequence` axis 1 too. If the
    module returns an object with `logits`, those are the output.
    """
    _check(module)
    find_inputs: Any = _inputs_by_name if isinstance(example, Mapping) else _inputs_in_order
    inputs = find_inputs(module, example)
    names = list(inputs)
    tensors = tuple(_as_traced(name, value, module) for name, value in inputs.items())
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        _mute_harmless_warnings()
        twin = _adapted(module, names)
        export_for_training(twin, tensors, os.fspath(path), names, dynamic_sequence)
    return names
