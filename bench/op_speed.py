"""Times single ops on large fp32 inputs beside PyTorch, on one thread.

Each runs within a training step, whose trace gives the time of the handles that came from it. The
sides take turns, and in each round count with their fastest run.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx.parser
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from harness import table_head, table_row, write_case
from op_profile import traced

# Gives Lockstep's time and PyTorch's.
Timer = Callable[[], tuple[float, float]]

ROWS, IMAGES = (1024, 4096), (16, 64, 64, 64)
OPS: dict[str, tuple[tuple[int, ...], Callable[[Tensor], Tensor]]] = {
    "add": (ROWS, lambda x: x + x[:, :1]),
    "div": (ROWS, lambda x: 3 / x),
    "pow": (ROWS, lambda x: x**1.7),
    "mod": (ROWS, lambda x: torch.fmod(x, 0.3)),
    "floor mod": (ROWS, lambda x: torch.remainder(x, 0.3)),
    "where": (ROWS, lambda x: torch.where(x < 1, x, 0.5)),
    "clip": (ROWS, lambda x: x.clamp(0.6, 1.2)),
    "exp": (ROWS, torch.exp),
    "log": (ROWS, torch.log),
    "sqrt": (ROWS, torch.sqrt),
    "sin": (ROWS, torch.sin),
    "atan": (ROWS, torch.atan),
    "erf": (ROWS, torch.erf),
    "tanh": (ROWS, torch.tanh),
    "sigmoid": (ROWS, torch.sigmoid),
    "softplus": (ROWS, F.softplus),
    "elu": (ROWS, F.elu),
    "relu": (ROWS, torch.relu),
    "gelu": (ROWS, F.gelu),
    "softmax": (ROWS, lambda x: x.softmax(1)),
    "log softmax": (ROWS, lambda x: x.log_softmax(1)),
    "layer norm": (ROWS, lambda x: F.layer_norm(x, [ROWS[1]])),
    "dropout": (ROWS, lambda x: F.dropout(x, 0.1)),
    "mean": (ROWS, lambda x: x.mean(1, keepdim=True)),
    "mean of a middle axis": (IMAGES, lambda x: x.mean(2)),
    "max": (ROWS, lambda x: x.amax(1, keepdim=True)),
    "argmax": (ROWS, lambda x: x.argmax(1, keepdim=True).float()),
    "cumsum": (ROWS, lambda x: x.cumsum(1)),
    "top 10": (ROWS, lambda x: x.topk(10)[0]),
    "top 500": (ROWS, lambda x: x.topk(500)[0]),
    "concat": (ROWS, lambda x: torch.cat([x, x], 1)),
    "gather": (ROWS, lambda x: x.index_select(1, torch.arange(ROWS[1]) * 7 % ROWS[1])),
    "cosine similarity": (ROWS, lambda x: F.cosine_similarity(x[:, :2048], x[:, 2048:])[:, None]),
    "max pool": (IMAGES, lambda x: F.max_pool2d(x, 3, 2, 1)),
    "average pool": (IMAGES, lambda x: F.avg_pool2d(x, 3, 2, 1)),
    "global pool": (IMAGES, lambda x: F.adaptive_avg_pool2d(x, 1)),
    "pad": (IMAGES, lambda x: F.pad(x, [1, 1, 1, 1])),
    "group norm": (IMAGES, lambda x: F.group_norm(x, 8)),
    "bilinear resize": (IMAGES, lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")),
    "nearest resize": (IMAGES, lambda x: F.interpolate(x, scale_factor=2)),
    "abs": (ROWS, torch.abs),
    "round": (ROWS, torch.round),
    "square": (ROWS, lambda x: x**2),
    "reciprocal root": (ROWS, torch.rsqrt),
    "maximum": (ROWS, lambda x: torch.maximum(x, x[:, :1])),
    "sign": (ROWS, torch.sign),
    "tan": (ROWS, torch.tan),
    "leaky relu": (ROWS, F.leaky_relu),
    "relu6": (ROWS, F.relu6),
    "selu": (ROWS, F.selu),
    "silu": (ROWS, F.silu),
    "mish": (ROWS, F.mish),
    "hard sigmoid": (ROWS, F.hardsigmoid),
    "hard swish": (ROWS, F.hardswish),
    "log sigmoid": (ROWS, F.logsigmoid),
    "glu": (ROWS, F.glu),
    "softmax of channels": (IMAGES, lambda x: x.softmax(1)),
    "log softmax of channels": (IMAGES, lambda x: x.log_softmax(1)),
    "log sum exp": (ROWS, lambda x: x.logsumexp(1, keepdim=True)),
    "min": (ROWS, lambda x: x.amin(1, keepdim=True)),
    "product": (ROWS, lambda x: x.prod(1, keepdim=True)),
    "variance": (ROWS, lambda x: x.var(1, keepdim=True)),
    "L2 norm": (ROWS, lambda x: x.norm(dim=1, keepdim=True)),
    "normalize": (ROWS, F.normalize),
    "argmax of channels": (IMAGES, lambda x: x.argmax(1).float()),
    "cumsum of a middle axis": (IMAGES, lambda x: x.cumsum(2)),
    "sort": (ROWS, lambda x: x.sort(1)[0]),
    "gather elements": (ROWS, lambda x: x.gather(1, (x * 2000).long())),
    "scatter add": (ROWS, lambda x: x.scatter_add(1, (x * 2000).long(), x)),
    "triangle": (IMAGES, torch.tril),
    "roll": (IMAGES, lambda x: x.roll(3, 2)),
    "repeat": (ROWS, lambda x: x.repeat(1, 2)),
    "reflection pad": (IMAGES, lambda x: F.pad(x, [1, 1, 1, 1], "reflect")),
    "pixel shuffle": (IMAGES, lambda x: F.pixel_shuffle(x, 2)),
    "unfold": (IMAGES, lambda x: F.unfold(x, 3, stride=2)),
    "adaptive pool": (IMAGES, lambda x: F.adaptive_avg_pool2d(x, 8)),
    "instance norm": (IMAGES, F.instance_norm),
    "local response norm": (IMAGES, lambda x: F.local_response_norm(x, 5)),
    "bicubic resize": (IMAGES, lambda x: F.interpolate(x, scale_factor=2, mode="bicubic")),
    "grid sample": (IMAGES, lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1) - 1)),
}
# These take other branches below 0, on either side.
SIGNED = {"softplus", "elu", "selu", "relu", "relu6", "leaky relu", "gelu", "silu", "mish", "sign"}


def input_of(name: str) -> Tensor:
    shape = OPS[name][0]
    return torch.randn(shape) if name in SIGNED else torch.rand(shape) + 0.5


class Op(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class Around(nn.Module):
    """Nodes of the op have "/op/" in their names. Two readers make it store its result."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.op, self.head = Op(function), nn.Linear(1, 2)

    def forward(self, x: Tensor) -> Tensor:
        y = self.op(x)
        axes = list(range(1, y.dim()))
        scores: Tensor = self.head((y.mean(axes) + y.amax(axes))[:, None])
        return scores


def pytorch_ms(function: Callable[[Tensor], Tensor], x: Tensor) -> float:
    best = float("inf")
    for _ in range(8):
        began = time.perf_counter()
        function(x)
        best = min(best, time.perf_counter() - began)
    return 1e3 * best


def lockstep_ms(train: list[object], batch: int) -> float:
    costs = traced([*train, "--batch", batch], steps=8)
    return sum(cost.ms for cost in costs if "/op/" in cost.node)


def op_timer(name: str, folder: Path) -> Timer:
    function, x = OPS[name][1], input_of(name)
    train = write_case(folder, Around(function), [x], torch.zeros(len(x), dtype=torch.int64))
    return lambda: (lockstep_ms(train, len(x)), pytorch_ms(function, x))


PADDING_MODEL = """
<ir_version: 9, opset_import: ["": 20, "lockstep": 1]>
padding (float[T, 64] x, int64[M] "x.offsets") => (float[N, 2] scores)
<float filler = {0}, int64[2] axes = {1, 2}, int64[1] last = {1}, float[1, 2] weight = {1, -1}> {
  ["/op/pad"] padded = lockstep.sequence_pad<length = 64>(x, "x.offsets", filler)
  means = ReduceMean<keepdims = 0>(padded, axes)
  column = Unsqueeze(means, last)
  scores = MatMul(column, weight)
}
"""


def sequence_pad_timer(folder: Path) -> Timer:
    """No exporter writes this op. PyTorch gets the sequences already split."""
    lengths = [1 + i * 7 % 64 for i in range(1024)]
    x = torch.rand(sum(lengths), 64)
    arrays = {"x": x.numpy(), "x.offsets": np.cumsum([0, *lengths])}
    for name, array in (arrays | {"label": np.zeros(len(lengths), np.int64)}).items():
        np.save(folder / f"{name}.npy", array)
    onnx.save(onnx.parser.parse_model(PADDING_MODEL), folder / "model.onnx")
    train: list[object] = ["train", folder / "model.onnx", "--data", folder]
    sequences = list(x.split(lengths))  # type: ignore[no-untyped-call]
    return lambda: (
        lockstep_ms([*train, "--loss", "cross-entropy"], len(lengths)),
        pytorch_ms(lambda _: pad_sequence(sequences, batch_first=True), x),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=[*OPS, "sequence pad"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    table_head("Op", "ms", "Over PyTorch")
    for name in args.ops:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            timer = op_timer(name, folder) if name in OPS else sequence_pad_timer(folder)
            rounds = [timer() for _ in range(args.rounds)]
        lead = statistics.median(theirs / ours for ours, theirs in rounds)
        table_row(name, statistics.median(ours for ours, _ in rounds), lead)


if __name__ == "__main__":
    main()
