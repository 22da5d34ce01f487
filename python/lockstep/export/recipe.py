"""Export a PyTorch module as a forward-only ONNX file that can be trained faithfully."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode


class RefuseLabelSmoothing(TorchFunctionMode):
    """TorchScript's exporter fails on it, and dynamo's drops it without a word."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.cross_entropy and kwargs.get("label_smoothing"):
            raise ValueError(
                "no exporter keeps label_smoothing: export the logits, and use --label-smoothing"
            )
        return func(*args, **kwargs)


def export_for_training(
    model: nn.Module,
    example_inputs: tuple[Tensor, ...],
    path: str | Path,
    input_names: Sequence[str],
    dynamic_sequence: bool = False,
    by_dynamo: bool = False,
) -> None:
    """Write `model` to `path` in training mode, leaving its buffers and modes as they were.

    Axis 0 of every input is dynamic; with `dynamic_sequence`, so is axis 1. `model` must take
    positional tensors and return tensors. A model in training mode keeps its eval-mode
    submodules (frozen BatchNorm); one in eval mode is exported wholly in training mode.
    The metadata entry "lockstep.trainable" names the parameters to train, one per line.
    TorchScript's exporter is tried first, unless `by_dynamo` is set.
    """
    if any(isinstance(m, nn.RNNBase) and m.dropout for m in model.modules()):
        raise ValueError("no exporter keeps an RNN's own dropout: put nn.Dropout between layers")
    axes = {
        name: {0: "batch", 1: f"{name}_length"}
        if dynamic_sequence and x.dim() > 1
        else {0: "batch"}
        for name, x in zip(input_names, example_inputs, strict=True)
    }
    # Tracing runs a real forward pass, which moves BatchNorm's running statistics.
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    modes = {module: module.training for module in model.modules()}
    if not model.training:
        model.train()
    norms = {
        name: m for name, m in model.named_modules() if isinstance(m, _BatchNorm) and m.training
    }
    try:
        if by_dynamo:
            raise NotImplementedError("the caller asked for it")
        if dynamic_sequence and any(isinstance(m, nn.MultiheadAttention) for m in modes):
            raise NotImplementedError("it would fix nn.MultiheadAttention's sequence length")
        with warnings.catch_warnings():
            # It would store len(x) as the example's number.
            warnings.filterwarnings("error", "Using len to get tensor shape")
            torch.onnx.export(
                model, example_inputs, path, input_names=input_names, output_names=["output"],
                opset_version=20, dynamo=False, do_constant_folding=False,
                training=torch.onnx.TrainingMode.PRESERVE,
                dynamic_axes={**axes, "output": {0: "batch"}},
            )  # fmt: skip
    except Exception as error:  # nn.RMSNorm, enable_gqa, Dropout2d, ...: the types vary
        with torch.no_grad(), torch.random.fork_rng(), RefuseLabelSmoothing():
            model(*example_inputs)  # If the model itself fails, no exporter is to blame.
        warnings.warn(f"using the dynamo exporter, not TorchScript: {error!s:.200}", stacklevel=2)
        for norm in norms.values():
            norm.eval()  # dynamo cannot write training-mode BatchNorm; switched back on below
        shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
        for x, dynamic in zip(example_inputs, axes.values(), strict=True):
            shapes[x] = dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC)
        torch.onnx.export(
            model, example_inputs, path, input_names=input_names, output_names=["output"],
            opset_version=20, dynamo=True, optimize=False, external_data=False, verbose=False,
            dynamic_shapes=shapes.dynamic_shapes(model, example_inputs),  # type: ignore[no-untyped-call]
        )  # fmt: skip
    finally:
        for name, saved in buffers.items():
            model.get_buffer(name).copy_(saved)
        for module, training in modes.items():
            module.training = training

    proto = onnx.load(path, load_external_data=False)
    graph = proto.graph
    first = {id(p): name for name, p in model.named_parameters()}
    tied = {name: first[id(p)] for name, p in model.named_parameters(remove_duplicate=False)}
    for value in (*graph.initializer, *graph.value_info):
        value.name = tied.get(value.name, value.name)
    for tensor in graph.initializer:
        if tensor.name in buffers:
            tensor.CopyFrom(
                numpy_helper.from_array(buffers[tensor.name].cpu().numpy(), tensor.name)
            )
    for index, node in enumerate(list(graph.node)):
        node.input[:] = [tied.get(name, name) for name in node.input]
        if node.op_type == "Dropout" and len(node.input) == 2:
            # Attention dropout comes out without its training_mode input, which turns it off.
            node.input.append(f"lockstep.true.{index}")
            graph.initializer.append(
                helper.make_tensor(node.input[2], onnx.TensorProto.BOOL, [], [1])
            )
        is_eval_norm = node.op_type == "BatchNormalization" and len(node.output) == 1
        if is_eval_norm and node.input[3].rpartition(".")[0] in norms:
            kept = [a for a in node.attribute if a.name != "training_mode"]
            node.ClearField("attribute")
            node.attribute.extend([*kept, helper.make_attribute("training_mode", 1)])
            node.output.extend([f"lockstep.mean.{index}", f"lockstep.var.{index}"])

    stored = {tensor.name for tensor in graph.initializer}
    trainable = [name for name, p in model.named_parameters() if p.requires_grad and name in stored]
    proto.metadata_props.add(key="lockstep.trainable", value="\n".join(trainable))
    onnx.save(proto, path)
