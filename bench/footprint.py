"""Measures a two-rank job's peak memory and time to its first step, beside `inspect`'s prediction
and PyTorch DDP's. Run from the project's root."""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from harness import (
    MPI_ENV,
    OPTIMIZER_FLAGS,
    Shortfall,
    command,
    lockstep,
    timer_command,
    write_case,
)
from workloads import STANDARD, WORKLOADS

STEPS = {"mlp": 100, "resnet20": 10}


def family(process: int) -> Iterator[int]:
    yield process
    with suppress(OSError):
        for children in Path(f"/proc/{process}/task").glob("*/children"):
            for child in children.read_text().split():
                yield from family(int(child))


def mappings(process: int) -> Iterator[tuple[str, Counter[str]]]:
    """Each one's file or "", and its figures in KiB."""
    with suppress(OSError):
        text = Path(f"/proc/{process}/smaps").read_text()
        for name, rows in re.findall(r"^\w+-\w+ \S+ \S+ (.*)\n((?:[A-Z].*\n)+)", text, re.M):
            figures = re.findall(r"^(Size|Rss|Pss|Anonymous): +(\d+)", rows, re.M)
            yield name if "/" in name else "", Counter({key: int(kib) for key, kib in figures})


def resident_kib(job: int) -> int:
    """Of a process and its descendants, with shared pages once. A file counts as the most that any
    of them has of it, whoever else has it open."""
    private = 0
    files: Counter[str] = Counter()
    shared: Counter[str] = Counter()
    for process in family(job):
        own: Counter[str] = Counter()
        for name, kib in mappings(process):
            private += kib["Anonymous"]
            if "/memfd:" in name or "/dev/shm/" in name:
                # Shares add up to too much if one rank ends between two readings.
                shared[name] = min(shared[name] + kib["Pss"], kib["Size"])
            elif name:
                own[name] += kib["Rss"] - kib["Anonymous"]
        files |= own
    return private + shared.total() + files.total()


def peak_mib(words: list[str]) -> float:
    peak = 0
    with subprocess.Popen(words, env=MPI_ENV, stdout=subprocess.DEVNULL) as job:
        while job.poll() is None:
            peak = max(peak, resident_kib(job.pid))
            time.sleep(0.01)
    if job.returncode:
        raise Shortfall(f"{words[0]} exited with {job.returncode}")
    return round(peak / 1024, 1)


def seconds_to_first_step(train: list[object], run: Path, ranks: int) -> float:
    """Until the first step's row is in the metrics."""
    shutil.rmtree(run, ignore_errors=True)
    metrics = run / "metrics.jsonl"
    began = time.perf_counter()
    words = command(*train, "--steps", 1, "--checkpoint-every", 0, "--out", run, ranks=ranks)
    with subprocess.Popen(words, env=MPI_ENV, stdout=subprocess.DEVNULL) as job:
        while job.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.002)
        seconds = time.perf_counter() - began
    if job.returncode:
        raise Shortfall(f"lockstep exited with {job.returncode}")
    return seconds


def memory(
    name: str, train: list[object], run: Path, ddp_precision: str | None
) -> dict[str, float]:
    steps = STEPS.get(name, 3)
    train = [*train, "--steps", steps]
    report = json.loads(lockstep("inspect", *train[1:], "--ranks", 2, "--json").stdout)
    predicted = report["peak_mib_per_host"]
    measured = peak_mib(command(*train, "--out", run, ranks=2))
    result = {"predicted_mib": predicted, "measured_mib": measured}
    result["error_percent"] = round(100 * (predicted / measured - 1), 1)
    if ddp_precision:
        result["ddp_mib"] = peak_mib(timer_command(name, ddp_precision, 2, "--warmup", 1))
        result["share_of_ddp"] = round(measured / result["ddp_mib"], 2)
    return result


def launch(train: list[object], run: Path) -> dict[str, float]:
    return {
        f"{ranks}_rank_s": round(
            statistics.median(seconds_to_first_step(train, run, ranks) for _ in range(5)), 2
        )
        for ranks in (1, 2)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("memory", "launch"))
    parser.add_argument("workloads", nargs="*", default=STANDARD)
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="bf16")
    parser.add_argument("--no-ddp", action="store_true", help="leave PyTorch's memory out")
    args = parser.parse_intermixed_args()
    for name in args.workloads:
        torch.manual_seed(0)
        work = WORKLOADS[name]
        batch = 2 * work.rank_batch
        x, y = work.batch(4 * batch)
        with tempfile.TemporaryDirectory() as scratch:
            run = Path(scratch, "run")
            train = write_case(Path(scratch), work.build(), [x], y)
            train += [*OPTIMIZER_FLAGS[work.optimizer], "--batch", batch]
            train += ["--precision", args.precision, "--device", "cpu"]
            if args.what == "memory":
                ddp_precision = None if args.no_ddp else args.precision
                print(name, memory(name, train, run, ddp_precision), flush=True)
            else:
                print(name, launch(train, run), flush=True)


if __name__ == "__main__":
    main()
