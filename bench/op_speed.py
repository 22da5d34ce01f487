"""Times single ops on large fp32 inputs beside PyTorch, on one thread.

Each runs within a training step, whose trace gives the time of the handles that came from it. Both
sides count with their fastest run.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness import table_head, table_row, write_case
from op_profile import traced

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
}


class Op(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class Around(nn.Module):
    """Nodes of the op have "/op/" in their names. A sum keeps it from fusing with what follows."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.op, self.head = Op(function), nn.Linear(1, 2)

    def forward(self, x: Tensor) -> Tensor:
        y = self.op(x)
        scores: Tensor = self.head(y.mean(list(range(1, y.dim())))[:, None])
        return scores


def pytorch_ms(function: Callable[[Tensor], Tensor], x: Tensor) -> float:
    best = float("inf")
    for _ in range(8):
        began = time.perf_counter()
        function(x)
        best = min(best, time.perf_counter() - began)
    return 1e3 * best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=list(OPS))
    torch.set_num_threads(1)
    table_head("Op", "ms", "Over PyTorch")
    for name in parser.parse_args().ops:
        shape, function = OPS[name]
        x = torch.rand(shape) + 0.5
        with tempfile.TemporaryDirectory() as scratch:
            labels = torch.zeros(len(x), dtype=torch.int64)
            train = write_case(Path(scratch), Around(function), [x], labels)
            costs = traced([*train, "--batch", len(x)], steps=8)
        ours = sum(cost.ms for cost in costs if "/op/" in cost.node)
        table_row(name, ours, pytorch_ms(function, x) / ours)


if __name__ == "__main__":
    main()
