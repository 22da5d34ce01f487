"""Graphs from files and from PyTorch modules, and weights back into modules."""

import io
import itertools
import os
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator
from ctypes import byref, c_void_p
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from lockstep._arrays import Arrays, view_of
from lockstep._native import ArrayView, Handle, bytes_of, library, text_of
from lockstep._world import world
from lockstep.errors import InputError, Notice

if TYPE_CHECKING:
    from torch.nn import Module

Model: TypeAlias = "str | os.PathLike[str] | Module"


def is_module(model: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


class Graph(Handle):
    def __init__(self, create: Callable[[Any], int]) -> None:
        """`create` is a collective call that fills in a pointer."""
        pointer = c_void_p()
        status = create(byref(pointer))
        super().__init__(pointer, library().lk_graph_destroy)
        world().check(status)

    def _listed(self, item_at: Any) -> Iterator[tuple[str, ArrayView]]:
        for index in itertools.count():
            view = ArrayView()
            name = item_at(self.address, index, view)
            if name is None:
                return
            yield text_of(name), view

    def inputs(self) -> list[str]:
        return [name for name, _ in self._listed(library().lk_graph_input_at)]

    def weights(self) -> Arrays:
        """They last as long as the graph."""
        return {name: view_of(view) for name, view in self._listed(library().lk_graph_weight_at)}


def load_graph(path: object) -> Graph:
    with world().together("loading a model"):
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"a model is a path or a torch.nn.Module, not a {type(path).__name__}")
        name = bytes_of(path)
    return Graph(lambda out: library().lk_graph_load_on_all(world().pointer, name, out))


def export_graph(module: "Module", example: Callable[[], object], dynamic_sequence: bool) -> Graph:
    """Rank 0 exports it, so all start from that rank's weights."""
    with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
        path = Path(folder, "model.onnx")

        def export() -> bytes:
            from lockstep.export import export_module

            export_module(module, example(), path, dynamic_sequence=dynamic_sequence)
            return _packed(path.parent) if world().size > 1 else b""

        packed = world().from_first_rank("exporting a module", export)
        with world().together("receiving a model"):
            if world().rank > 0:
                zipfile.ZipFile(io.BytesIO(packed)).extractall(folder)
        return load_graph(path)


def _packed(folder: Path) -> bytes:
    """A model of over 2 GB has its weights in files beside it."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for file in folder.iterdir():
            archive.write(file, file.name)
    return packed.getvalue()


def copy_weights(graph: Graph, module: "Module") -> None:
    """In place, so ties hold. Nothing is copied unless all of it fits."""
    torch = sys.modules["torch"]
    with world().together("copying weights"):
        weights = graph.weights()
        tensors = dict(module.named_buffers(remove_duplicate=False))
        tensors.update(module.named_parameters(remove_duplicate=False))
        shared = {name: tensor for name, tensor in tensors.items() if name in weights}
        if weights and not shared:
            raise InputError(
                f"the module has none of the model's weights, such as '{min(weights)}'"
            )
        for name, tensor in shared.items():
            if tensor.shape != weights[name].shape:
                raise InputError(
                    f"'{name}' is {list(tensor.shape)} in the module, and "
                    f"{list(weights[name].shape)} in the model"
                )
        with torch.no_grad():
            for name, tensor in shared.items():
                tensor.copy_(torch.from_numpy(weights[name]))
        copied = set(map(id, shared.values()))
        left = [n for n, p in module.named_parameters() if p.requires_grad and id(p) not in copied]
        if left and world().rank == 0:
            message = f"the model lacks these parameters, which stay as they are: {', '.join(left)}"
            warnings.warn(message, Notice, stacklevel=2)


def load_weights(module: "Module", source: str | os.PathLike[str]) -> None:
    """Copies the parameters and buffers of a run's newest checkpoint, or of an ONNX file."""
    copy_weights(load_graph(source), module)
