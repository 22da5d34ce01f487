"""Trains in bf16 from the same first weights as PyTorch, and prints each side's quality and time.

PyTorch runs as one process of two threads, which also has the whole batch in its batch norm. The
two shuffle differently. Times are those of the steps alone.
"""

import argparse
import json
import math
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from harness import lockstep, metric, table_head, table_row, write_case
from workloads import WORKLOADS, Residual, conv_bn, cross_entropy, head

Samples = tuple[Tensor, Tensor]


@dataclass
class Task:
    model: nn.Module
    train: Samples
    test: Samples
    batch: int
    steps: int
    rate: float
    warmup: int


def read_idx(path: Path) -> Tensor:
    raw = path.read_bytes()
    dims = np.frombuffer(raw, ">i4", raw[3], 4)
    return torch.tensor(np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(dims))


def fashion(folder: Path) -> Task:
    """The net and recipe of `make demo`, whose data is in `folder`."""

    def part(name: str) -> Samples:
        images, labels = (read_idx(folder / name / f"{a}.idx") for a in ("image", "label"))
        return images[:, None] / 255, labels.long()

    layers = [conv_bn(1, 16, 3), nn.ReLU()]
    for width in (32, 64):
        body = nn.Sequential(conv_bn(width, width, 3), nn.ReLU(), conv_bn(width, width, 3))
        layers += [conv_bn(width // 2, width, 3, 2), nn.ReLU(), Residual(body, width, width, 1)]
    *pool, classifier = head(64, 10)
    model = nn.Sequential(*layers, *pool, nn.Dropout(0.05), classifier)
    return Task(model, part("train"), part("test"), 128, 1407, 0.005, 50)


def text(path: Path) -> Task:
    """gpt_mini on a file's bytes, of which the last 64 windows are held out."""
    tokens = torch.tensor(np.fromfile(path, np.uint8)).long()
    count = (len(tokens) - 1) // 256
    x, y = (tokens[shift : shift + 256 * count].view(count, 256) for shift in (0, 1))
    model = WORKLOADS["gpt_mini"].build()
    return Task(model, (x[:-64], y[:-64]), (x[-64:], y[-64:]), 16, 100, 0.001, 20)


def by_lockstep(task: Task, folder: Path) -> list[float]:
    train = write_case(folder, task.model, [task.train[0]], task.train[1])
    np.savez(folder / "test.npz", x0=task.test[0].numpy(), label=task.test[1].numpy())
    train += [
        "--batch",
        task.batch,
        "--steps",
        task.steps,
        "--optimizer",
        "adamw",
        "--lr",
        task.rate,
    ]
    train += ["--schedule", "cosine", "--warmup", task.warmup, "--precision", "bf16"]
    lockstep(*train, "--device", "cpu", "--out", folder / "run", ranks=2)
    score = json.loads(
        lockstep("eval", folder / "run", "--data", folder / "test.npz", "--json").stdout
    )
    return [score["loss"], score["accuracy"], sum(metric(folder / "run", "step_ms")) / 1e3]


def by_pytorch(task: Task) -> list[float]:
    (x, y), model = task.train, task.model
    if x.dim() == 4:
        model = model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batches: list[Tensor] = []
    began = time.perf_counter()
    for step in range(task.steps):
        batches = batches or list(torch.randperm(len(x)).split(task.batch))[::-1]
        rows = batches.pop()
        cosine = (1 + math.cos(math.pi * (step - task.warmup) / (task.steps - task.warmup))) / 2
        share = (step + 1) / task.warmup if step < task.warmup else cosine
        optimizer.param_groups[0]["lr"] = task.rate * share
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = cross_entropy(model(x[rows]), y[rows])
        loss.backward()
        optimizer.step()
    seconds = time.perf_counter() - began
    with torch.no_grad():
        logits = torch.cat([model.eval()(part) for part in task.test[0].split(task.batch)])
    hits = logits.argmax(-1) == task.test[1]
    return [cross_entropy(logits, task.test[1]).item(), hits.float().mean().item(), seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion", type=Path, default=Path("build/fashion-mnist"))
    parser.add_argument("--text", type=Path, required=True, help="a megabyte or more")
    parser.add_argument("--steps", type=int, help="cuts each task short")
    args = parser.parse_args()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    table_head("Task", "Trained by", "Test loss", "Accuracy", "Seconds")
    for name, task in (("Fashion-MNIST", fashion(args.fashion)), ("text", text(args.text))):
        if args.steps:
            task.steps, task.warmup = args.steps, task.warmup * args.steps // task.steps
        with tempfile.TemporaryDirectory() as scratch:
            ours = by_lockstep(task, Path(scratch))
        for side, (loss, accuracy, seconds) in (("Lockstep", ours), ("PyTorch", by_pytorch(task))):
            table_row(name, side, f"{loss:.3f}", f"{accuracy:.1%}", f"{seconds:.0f}")


if __name__ == "__main__":
    main()
