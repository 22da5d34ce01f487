"""Times a step of a DLRM with large tables, of which a batch looks up few rows.

LOCKSTEP=PATH times another build. Ranks that share no memory exchange as separate hosts would.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch

from harness import MPI_ENV, OPTIMIZER_FLAGS, lockstep, metric, table_head, table_row, write_case
from wide import Dlrm, clicks

BATCH, WARMUP, STEPS = 1024, 3, 12
LAYOUTS = {"one core": (1, "1"), "two ranks": (2, "1"), "two ranks, no shared memory": (2, "0")}


def step_ms(train: list[object], ranks: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        options = ["--batch", BATCH, "--steps", WARMUP + STEPS, "--device", "cpu", "--threads", 1]
        lockstep(*train, *options, "--checkpoint-every", 0, "--out", run, ranks=ranks)
        return statistics.median(metric(run, "step_ms")[WARMUP:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="in each of the eight tables")
    rows = parser.parse_args().rows
    torch.manual_seed(0)
    x, labels = clicks(8 * BATCH, rows)
    with tempfile.TemporaryDirectory() as scratch:
        train = write_case(Path(scratch), Dlrm(rows), [x], labels)
        table_head("Layout", "SGD with momentum, ms", "AdamW, ms")
        for name, (ranks, shares_memory) in LAYOUTS.items():
            MPI_ENV["LOCKSTEP_SHARED_MEMORY"] = shares_memory
            optimizers = (OPTIMIZER_FLAGS[optimizer] for optimizer in ("sgd", "adamw"))
            table_row(name, *(step_ms([*train, *flags], ranks) for flags in optimizers))


if __name__ == "__main__":
    main()
