"""Times Lockstep and PyTorch in turns on two cores, and prints a table of docs/performance.md.

Run it from the project's root, with nothing else running.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from harness import lockstep, metric, table_head, table_row, timer_command, write_workload
from op_profile import traced
from workloads import STANDARD, workload

WARMUP = 3
TURN_SECONDS = 2
PEAK = "build/bin/peak"


def ceiling(precision: str) -> float:
    """The FLOP/s of one core's arithmetic units."""
    output = subprocess.run([PEAK], capture_output=True, text=True, check=True).stdout
    return 1e9 * float(json.loads(output)[precision])


class Contest:
    """One workload, at the global batch of two ranks. Each method times a turn, in ms per step."""

    def __init__(self, name: str, precision: str, folder: Path) -> None:
        torch.manual_seed(0)
        self.name, self.precision, self.work = name, precision, workload(name)
        self.batch = 2 * self.work.rank_batch
        self.train = [*write_workload(folder, self.work), "--precision", precision]
        costs = traced([*self.train, "--batch", self.work.rank_batch], steps=1)
        self.flops_per_core = sum(cost.flops for cost in costs)
        self.steps = max(round(TURN_SECONDS * 1e3 / sum(cost.ms for cost in costs)), 5)

    def ours(self, ranks: int, *flags: object) -> float:
        with tempfile.TemporaryDirectory() as scratch:
            run = Path(scratch, "run")
            options = ["--batch", self.batch, "--steps", WARMUP + self.steps, "--device", "cpu"]
            options += ["--checkpoint-every", 0, "--out", run, *flags]
            lockstep(*self.train, *options, ranks=ranks)
            return statistics.median(metric(run, "step_ms")[WARMUP:])

    def theirs(self, *flags: object) -> float:
        words = timer_command(self.name, self.precision, self.steps, *flags)
        output = subprocess.run(words, capture_output=True, text=True, check=True).stdout
        return float(json.loads(output.splitlines()[-1])["step_ms"])


def medians(turn: Callable[[], Sequence[float]], rounds: int) -> list[float]:
    return [
        statistics.median(column) for column in zip(*(turn() for _ in range(rounds)), strict=True)
    ]


def against_pytorch(contest: Contest, args: argparse.Namespace) -> list[float]:
    floor_ms = 1e3 * contest.flops_per_core / args.ceiling

    def turn() -> list[float]:
        ours, ddp = contest.ours(2), contest.theirs()
        best = min(ddp, contest.theirs("--ranks", 1, "--threads", 2, "--rank-batch", contest.batch))
        if args.compiled:
            best = min(best, contest.theirs("--mode", "default"))
        return [ours, ddp / ours, best / ours, floor_ms / ours, best / floor_ms]

    return medians(turn, args.rounds)


def against_itself(contest: Contest, args: argparse.Namespace) -> list[float]:
    def turn() -> list[float]:
        ranks, threads = contest.ours(2), contest.ours(1, "--threads", 2)
        half = contest.ours(1, "--threads", 1, "--batch", contest.work.rank_batch)
        return [ranks, ranks / threads, half / ranks, ranks / contest.ours(2, "--no-sync-bn")]

    return medians(turn, args.rounds)


TABLES = {
    "pytorch": (against_pytorch, ["Over DDP", "Over the best", "Share of the ceiling", "Bound"]),
    "layouts": (against_itself, ["Two threads", "Two ranks", "Sync batch norm"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=STANDARD, help="or `wide`, for wide.py's")
    parser.add_argument("--against", choices=TABLES, default="pytorch")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="bf16")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compiled", action="store_true", help="also time torch.compile")
    parser.add_argument("--peak", type=float, help="a core's GFLOP/s; needed on Arm")
    args = parser.parse_intermixed_args()
    if args.workloads == ["wide"]:
        from wide import WIDE

        args.workloads = list(WIDE)
    args.ceiling = 1e9 * args.peak if args.peak else ceiling(args.precision)
    measure, titles = TABLES[args.against]
    print(f"The ceiling is {args.ceiling / 1e9:.0f} GFLOP/s per core.\n")
    table_head("Workload", "Batch", "ms per step", *titles)
    rows = []
    for name in args.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            contest = Contest(name, args.precision, Path(scratch))
            ms, *ratios = measure(contest, args)
        table_row(name, contest.batch, f"{ms:.1f}", *ratios)
        rows.append(ratios)
    table_row("geometric mean", "", "", *map(statistics.geometric_mean, zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
