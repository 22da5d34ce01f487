"""Times how long a checkpoint pauses training, beside a step. Run from the project's root."""

import argparse
import json
import re
import statistics
import tempfile
from pathlib import Path

import torch

from harness import OPTIMIZER_FLAGS, lockstep, metric, write_case
from workloads import WORKLOADS

WARMUP = 3


def measure(name: str, ranks: int, every: int, saves: int, flags: list[str]) -> dict[str, object]:
    """The steps before the first checkpoint give the time of a step with no writer beside it."""
    work = WORKLOADS[name]
    batch = ranks * work.rank_batch
    with tempfile.TemporaryDirectory() as scratch:
        x, y = work.batch(4 * batch)
        run = Path(scratch, "run")
        train = write_case(Path(scratch), work.build(), [x], y) + OPTIMIZER_FLAGS[work.optimizer]
        train += ["--batch", batch, "--steps", every * saves + 1, "--checkpoint-every", every]
        log = lockstep(*train, *flags, "--out", run, ranks=ranks).stdout
        steps = metric(run, "step_ms")
        size = sum(file.stat().st_size for file in max(run.glob("checkpoints/step-*")).iterdir())
    return {
        "checkpoint_mib": size >> 20,
        "step_ms": round(statistics.median(steps[WARMUP:every]), 1),
        "pauses_ms": [float(ms) for ms in re.findall(r"after a pause of ([0-9.]+) ms", log)],
        "mean_step_ms_with_saves": round(statistics.mean(steps[every:]), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `train`.")
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt2")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--every", type=int, default=15, help="steps between checkpoints")
    parser.add_argument("--saves", type=int, default=3)
    args, flags = parser.parse_known_args()
    if args.every <= WARMUP:
        parser.error(f"--every must be more than the {WARMUP} steps of warm-up")
    torch.manual_seed(0)
    print(json.dumps(measure(args.workload, args.ranks, args.every, args.saves, flags)))


if __name__ == "__main__":
    main()
