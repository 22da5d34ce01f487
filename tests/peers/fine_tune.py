"""Fine-tunes pretrained distilgpt2 on two ranks beside PyTorch, and takes the result back out.

From the repository's root, after `make`:  PYTHONPATH=bench python tests/peers/fine_tune.py [TEXT]
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from safetensors.torch import load_model
from torch import Tensor
from transformers import AutoTokenizer, GPT2LMHeadModel

from harness import Shortfall, lockstep, metric, write_case
from workloads import cross_entropy

MODEL = "distilbert/distilgpt2"
RATE, BATCH, LENGTH = 5e-5, 2, 32
MOST_LOSS_GAP = 1e-4  # Relative, at any step.
MOST_WEIGHT_GAP = 1e-2  # Relative to how far training moved the weights.
MOST_LOGIT_GAP = 1e-4  # Relative to the largest.


class Logits(GPT2LMHeadModel):
    """Returns a plain tensor. Unlike a wrapper, a subclass leaves the parameters' names alone."""

    def forward(self, ids: Tensor) -> Any:
        return super().forward(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits


def pretrained() -> Any:
    return Logits.from_pretrained(MODEL, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)


def samples_from(text: Path, count: int) -> tuple[Tensor, Tensor]:
    needed = count * LENGTH + 1
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = torch.tensor(tokenizer(text.read_text(), truncation=True, max_length=needed).input_ids)
    if len(ids) < needed:
        raise Shortfall(f"{text} has {len(ids)} tokens, and these steps need {needed}")
    return ids[:-1].view(count, LENGTH), ids[1:].view(count, LENGTH)


def train_in_pytorch(model: Any, x: Tensor, label: Tensor) -> list[float]:
    optimizer = torch.optim.AdamW(model.train().parameters(), RATE, weight_decay=0.01, fused=True)
    losses = []
    for ids, targets in zip(x.split(BATCH), label.split(BATCH), strict=True):
        loss = cross_entropy(model(ids), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def distance(model: Any, other: Any) -> float:
    pairs = zip(model.parameters(), other.parameters(), strict=True)
    return float(sum(float((a - b).square().sum()) for a, b in pairs) ** 0.5)


def require(what: str, gap: float, most: float) -> None:
    print(f"{what}: {gap:.2g}, of {most:g} allowed")
    if not gap <= most:
        raise Shortfall(f"{what} is too large")


def check_exports(run: Path, tuned_by_pytorch: Any, ids: Tensor) -> None:
    model = pretrained()
    moved = distance(model, tuned_by_pytorch)
    lockstep("export", run, "-o", run / "tuned.safetensors")
    load_model(model, run / "tuned.safetensors", strict=True)
    if model.lm_head.weight is not model.transformer.wte.weight:
        raise Shortfall("the head is no longer tied to the embedding")
    require("the weights' gap", distance(model, tuned_by_pytorch) / moved, MOST_WEIGHT_GAP)

    lockstep("export", run, "-o", run / "tuned.onnx")
    session = onnxruntime.InferenceSession(run / "tuned.onnx", providers=["CPUExecutionProvider"])
    got = session.run(None, {"x0": ids.numpy()})[0]
    want = model.eval()(ids).numpy()
    require("ONNX Runtime's gap", np.abs(got - want).max() / np.abs(want).max(), MOST_LOGIT_GAP)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, default=Path("LICENSE"))
    parser.add_argument("--steps", type=int, default=24)
    arguments = parser.parse_args()
    x, label = samples_from(arguments.text, arguments.steps * BATCH)
    model = pretrained()
    with tempfile.TemporaryDirectory() as name:
        run = Path(name) / "run"
        train = write_case(Path(name), model, [x], label)
        lockstep(*train, "--lr", RATE, "--batch", BATCH, "--no-shuffle", "--out", run, ranks=2)
        ours = np.array(metric(run, "loss"))
        theirs = np.array(train_in_pytorch(model, x, label))
        for step, (own, other) in enumerate(zip(ours, theirs, strict=True), start=1):
            print(f"step {step:3}: Lockstep {own:.5f}, PyTorch {other:.5f}")
        require("the losses' gap", np.max(np.abs(ours - theirs) / theirs), MOST_LOSS_GAP)
        with torch.no_grad():
            check_exports(run, model, x[:3])


if __name__ == "__main__":
    try:
        main()
    except Shortfall as shortfall:
        sys.exit(f"fine_tune: {shortfall}")
