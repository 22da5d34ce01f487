"""Trains PyTorch models on two ranks, and holds each to the parity check of the benchmarks.

Run it from the project's root, with bench/ on PYTHONPATH. A model's name is one that zoo.py takes,
followed by +dynamo for that exporter; otherwise TorchScript's is tried first.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
import zoo

from harness import Shortfall, lockstep, parity

BATCH = 5  # The shards differ in size, and the last batch is short.
SMALL_BYTES = 4096  # Masks and positions are smaller, and may take reference kernels.
USUAL = """
    torchvision:resnet18@48 torchvision:mobilenet_v3_small torchvision:efficientnet_b0
    convnext vit unet lstm gru dlrm volumes
    transformers:gpt2 transformers:bert transformers:llama transformers:t5
    convnext+dynamo unet+dynamo transformers:llama+dynamo
"""


def check_kernels(case: Path) -> None:
    """With --accumulate, this also refuses a model that only seems to mix its samples."""
    job = [case / "model.onnx", "--data", case / "data", "--batch", 4, "--accumulate", 2]
    report = json.loads(lockstep("inspect", *job, "--loss", "cross-entropy", "--json").stdout)
    if "cannot_plan" in report:
        raise Shortfall(report["cannot_plan"])
    slow = [kernel for kernel in report["slow_fallbacks"] if kernel["output_bytes"] > SMALL_BYTES]
    if slow:
        raise Shortfall(f"{len(slow)} slow kernel(s) on large tensors, such as {slow[0]}")


def check(name: str, folder: Path) -> str:
    torch.manual_seed(0)
    case = zoo.build(name.removesuffix("+dynamo"))
    with torch.no_grad():
        *targets, classes = case.model.eval()(*case.inputs).shape
    labels = torch.randint(classes, targets)
    used = parity(
        folder, case.model.train(), case.inputs, labels, case.optimizer, BATCH,
        by_dynamo=name.endswith("+dynamo"),
    )  # fmt: skip
    check_kernels(folder / "step")
    return f"used {used:.2f} of the allowance"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=USUAL.split())
    parser.add_argument("--keep", type=Path, help="a new folder for the files, which then stay")
    args = parser.parse_args()
    failures = 0
    for name in args.models:
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            try:
                verdict = check(name, args.keep / name if args.keep else Path(scratch))
            except Shortfall as error:
                verdict = f"FAILS: {error}"
                failures += 1
            except Exception as error:
                verdict = f"FAILS outside Lockstep: {error!r:.300}"
                failures += 1
        print(f"{name}: {verdict} ({time.monotonic() - start:.0f} s)", flush=True)
    print(f"{len(args.models) - failures} of {len(args.models)} models pass")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
