"""Trains the demo's net with and without --quantize int8, and scores both in ONNX Runtime.

From the repository's root, after `make`:  PYTHONPATH=bench python tests/peers/quantize.py [--full]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

from harness import Shortfall, lockstep, write_case

DATA = Path("build/fashion-mnist")
RECIPE = ["--batch", 128, "--lr", 0.005, "--schedule", "cosine", "--warmup", 50]
FULL_LENGTH, SHORT_LENGTH = ["--epochs", 3], ["--steps", 300]
MOST_POINTS_LOST = 0.5
# The same export scored by two runtimes: their last bits move a few values to the next level.
MOST_POINTS_APART = 0.1


def read_idx(path: Path, rank: int) -> np.ndarray:
    raw = path.read_bytes()
    shape = np.frombuffer(raw, ">i4", count=rank, offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * rank).reshape(shape)


def run_in_onnx_runtime(path: Path, x: np.ndarray, optimized: bool = True) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    # Without VNNI, its int8 products would otherwise saturate at 16 bits.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    parts = np.array_split(x, len(x) // 500 + 1)
    return np.concatenate([session.run(None, {name: part})[0] for part in parts])


def export(run: Path) -> Path:
    path = run.with_suffix(".onnx")
    lockstep("export", run, "-o", path)
    onnx.checker.check_model(path, full_check=True)
    return path


def require_int8(path: Path, layers: int) -> None:
    graph = onnx.load(path).graph
    ops = Counter(node.op_type for node in graph.node)
    stored = sum(tensor.data_type == onnx.TensorProto.INT8 for tensor in graph.initializer)
    if not stored == ops["QuantizeLinear"] == ops["DequantizeLinear"] / 2 == layers:
        raise Shortfall(f"{layers} layers, but {stored} int8 weights and the nodes {dict(ops)}")


def demo_accuracy(folder: Path, quantize: str, length: list[object]) -> float:
    """In percent, on the test set."""
    run = folder / quantize
    train = ["train", folder / "net.onnx", "--data", DATA / "train", "--out", run]
    lockstep(*train, *RECIPE, *length, "--quantize", quantize, ranks=2)
    path = export(run)
    if quantize == "int8":
        require_int8(path, layers=8)
    images = read_idx(DATA / "test/image.idx", 3)[:, None].astype(np.float32)
    labels = read_idx(DATA / "test/label.idx", 1)
    accuracy = 100 * float(np.mean(run_in_onnx_runtime(path, images).argmax(1) == labels))
    report = lockstep("eval", run, "--data", DATA / "test", "--json").stdout
    own = 100 * json.loads(report)["accuracy"]
    print(
        f"--quantize {quantize}: {accuracy:.2f}% in ONNX Runtime, {own:.2f}% in `lockstep eval`,"
        f" {path.stat().st_size} bytes"
    )
    if not abs(accuracy - own) <= MOST_POINTS_APART:
        raise Shortfall("ONNX Runtime does not score the export as Lockstep scores the run")
    return accuracy


def check_imported_model(folder: Path) -> None:
    """PyTorch's Conv, ConvTranspose, Transpose with MatMul, and Gemm."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, groups=2), nn.ReLU(), nn.ConvTranspose2d(4, 3, 2), nn.ReLU(),
        nn.Linear(5, 6), nn.Flatten(), nn.Linear(90, 4),
    )  # fmt: skip
    x = torch.randn(256, 2, 6, 6)
    run = folder / "run"
    train = write_case(folder, model, [x], torch.randint(4, (256,)))
    lockstep(*train, "--quantize", "int8", "--epochs", 3, "--out", run, ranks=2)
    lockstep("predict", run, "--data", folder / "data", "-o", folder / "out.npz")
    path = export(run)
    require_int8(path, layers=4)
    # As the file stands: the optimizer would round the biases too.
    got = run_in_onnx_runtime(path, x.numpy(), optimized=False)
    errors = np.abs(got - np.load(folder / "out.npz")["output"])
    share = float(np.mean(errors.max(axis=1) < 1e-5))
    print(f"imported model: ONNX Runtime matches `lockstep predict` on {share:.1%} of the samples")
    if share < 0.95:
        raise Shortfall("more samples differ than rounding ties explain")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="the demo's three epochs")
    length: list[object] = [*(FULL_LENGTH if parser.parse_args().full else SHORT_LENGTH)]
    subprocess.run(["examples/get-fashion-mnist.sh", DATA], check=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run(["build/bin/fashion_net", folder / "net.onnx"], check=True)
        lost = demo_accuracy(folder, "none", length) - demo_accuracy(folder, "int8", length)
        print(f"int8 loses {lost:.2f} points, of {MOST_POINTS_LOST} allowed")
        if not lost <= MOST_POINTS_LOST:
            raise Shortfall("int8 loses too much")
        check_imported_model(folder / "imported")


if __name__ == "__main__":
    try:
        main()
    except Shortfall as shortfall:
        sys.exit(f"quantize: {shortfall}")
