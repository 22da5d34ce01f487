"""Times `lockstep eval` and `predict` beside ONNX Runtime, in fp32 on two threads.

A command's rate comes from the difference between a short and a long data set, without its start.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from harness import lockstep, table_head, table_row, write_workload
from workloads import workload

MODELS = "mlp resnet20 resnet50 se_resnext50 gpt_mini mobilenet_v3@large bert@large"
TURN_SECONDS = 2


def compare(name: str, folder: Path, rounds: int) -> list[float]:
    work = workload(name)
    batch = 2 * work.rank_batch
    lockstep(*write_workload(folder, work), "--steps", 1, "--batch", 2, "--out", folder / "run")
    lockstep("export", folder / "run", "-o", folder / "trained.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session = onnxruntime.InferenceSession(folder / "trained.onnx", options)
    x, y = (t.numpy() for t in work.batch(batch))

    def theirs(count: int) -> float:
        session.run(None, {"x0": x})
        began = time.perf_counter()
        for _ in range(count):
            session.run(None, {"x0": x})
        return (time.perf_counter() - began) / count

    count = max(round(TURN_SECONDS / theirs(1)), 2)
    for size in (1, 1 + count):
        (folder / str(size)).mkdir()
        np.save(folder / str(size) / "x0.npy", np.concatenate([x] * size))
        np.save(folder / str(size) / "label.npy", np.concatenate([y] * size))

    def seconds(verb: str, size: int) -> float:
        words = [verb, folder / "trained.onnx", "--data", folder / str(size), "--batch", batch]
        words += ["-o", folder / "out.npz"] if verb == "predict" else []
        began = time.perf_counter()
        lockstep(*words, "--device", "cpu", "--threads", 2)
        return time.perf_counter() - began

    def turn() -> list[float]:
        peer = theirs(count) * count
        return [peer / (seconds(v, 1 + count) - seconds(v, 1)) for v in ("eval", "predict")]

    return [statistics.median(c) for c in zip(*(turn() for _ in range(rounds)), strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=MODELS.split())
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    table_head("Workload", "`eval` over ONNX Runtime", "`predict`")
    for name in args.workloads:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            table_row(name, *compare(name, Path(scratch), args.rounds))


if __name__ == "__main__":
    main()
