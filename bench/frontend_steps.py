"""Times a step through the command, C and Python in turns, from each run's own metrics.

--bare trains one linear layer on the workload's batches. Such steps are so short that the front
ends' own costs show, and that most of them run undisturbed even on a busy machine.

After `make test test-python`:  .bench/wheel/bin/python bench/frontend_steps.py [WORKLOAD...]
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from torch import nn

import lockstep
from harness import MPI_ENV, OPTIMIZER_FLAGS, metric, write_case
from workloads import WORKLOADS

BATCHES, WARM_UP, BARE_STEPS = 8, 10, 1000
USUAL_STEPS = {"mlp": 150}  # Others take 25.
WAYS = ["command", "C, data set", "C, shares", "Python, arrays", "Python, shares", "Python, whole"]


def train_in_python(folder: Path, way: str, settings: dict[str, Any]) -> None:
    """Runs on each rank, with PyTorch loaded as it is for a user."""
    x, label = (np.load(folder / "data" / f"{name}.npy") for name in ("x0", "label"))
    data: Any = (x, label)
    if way != "Python, arrays":
        del settings["batch"]
        settings["sharded"] = way == "Python, shares"
        parts, own = (lockstep.size(), lockstep.rank()) if settings["sharded"] else (1, 0)
        cut = (np.split(array, BATCHES * parts)[own::parts] for array in data)
        data = list(zip(*cut, strict=True))
    lockstep.train(folder / "model.onnx", data, out=folder / "run", **settings)


def command_for(way: str, folder: Path, settings: dict[str, Any]) -> list[Any]:
    model, run = folder / "model.onnx", folder / "run"
    if way.startswith("Python"):
        keywords = {name.replace("-", "_"): value for name, value in settings.items()}
        return [sys.executable, __file__, "--rank-of", json.dumps([str(folder), way, keywords])]
    if way == "command":
        options = [f"--{name}={value}" for name, value in settings.items()]
        return [
            "build/bin/lockstep",
            "train",
            model,
            "--data",
            folder / "data",
            "-o",
            run,
            *options,
        ]
    data = [folder / "share.npz", "feed"] if way == "C, shares" else [folder / "data", "draw"]
    pairs = [word for pair in settings.items() for word in pair]
    return ["build/bin/frontend_steps", model, run, *data, *pairs]


def step_ms(way: str, folder: Path, ranks: int, settings: dict[str, Any]) -> float:
    shutil.rmtree(folder / "run", ignore_errors=True)
    of_wheel = Path(sys.executable).with_name("lockstep-mpirun")
    mpirun = of_wheel if "Python" in way else ".deps/bin/mpirun"
    launcher = [mpirun, "-np", ranks] if ranks > 1 else []
    words = [str(word) for word in (*launcher, *command_for(way, folder, settings))]
    done = subprocess.run(words, env=MPI_ENV, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{way}: {done.stderr}")
    return float(median(metric(folder / "run", "step_ms")[WARM_UP:]))


def compare(name: str, folder: Path, arguments: argparse.Namespace) -> None:
    workload = WORKLOADS[name]
    batch = 2 * workload.rank_batch
    x, label = workload.batch(BATCHES * batch)
    bare = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), workload.classes))
    write_case(folder, bare if arguments.bare else workload.build(), [x], label)
    share = batch // arguments.ranks
    np.savez(folder / "share.npz", x0=x[:share], label=label[:share])
    flags = OPTIMIZER_FLAGS[workload.optimizer]
    settings: dict[str, Any] = {f[2:]: v for f, v in zip(flags[::2], flags[1::2], strict=True)}
    steps = BARE_STEPS if arguments.bare else USUAL_STEPS.get(name, 25)
    settings |= {"batch": batch, "steps": WARM_UP + steps}
    settings |= {"precision": arguments.precision, "checkpoint-every": 0}
    rounds = [
        {way: step_ms(way, folder, arguments.ranks, settings) for way in WAYS}
        for _ in range(arguments.rounds)
    ]
    for way in WAYS:
        ratios = sorted(times[way] / times["command"] for times in rounds)
        print(
            f"{name:9} {way:15} {median(times[way] for times in rounds):8.3f} ms"
            f"  {median(ratios):.2f} of the command's ({ratios[0]:.2f} to {ratios[-1]:.2f})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["mlp", "resnet20"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ranks", type=int, default=2, help="1 uses threads instead")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--bare", action="store_true")
    parser.add_argument("--rank-of", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank_of:
        folder, way, settings = arguments.rank_of
        train_in_python(Path(folder), way, settings)
        return
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, Path(folder), arguments)


if __name__ == "__main__":
    main()
