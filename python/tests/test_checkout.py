"""Runs the manual's examples that build, install or measure, in a fresh clone of HEAD.

They are too slow for CI, which only checks that none is left out. `make test-docs` runs them.
"""

import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest

from lockstep.export import export_module
from manual import Block, blocks, commands_in_text, is_lockstep
from support import ROOT, samples, shell, small_net

SECONDS_TO_END = 3600
TUTORIAL = "quick-start.md"

# Each command that stands within the text, as {}, at its smallest and with its blanks filled.
SMALLEST = {
    "make op-reference": "{}; git diff --exit-code",
    "make install PREFIX=DIR": "{}; DIR/bin/lockstep --version",
    "make test-cuda-full": "{}",
    "make parity": "{} WORKLOADS=mlp",
    "make bench": "{} WORKLOADS=mlp BENCH_FLAGS='--rounds 1'",
    "make bench-wide": "{} WORKLOADS=dlrm@small OPS=add BENCH_FLAGS='--rounds 1'",
    "bench/op_profile.py WORKLOAD": "python bench/op_profile.py mlp",
    "bench/quality.py --text FILE": "examples/get-fashion-mnist.sh build/fashion-mnist\n"
    "cat docs/*.md >FILE; python {} --steps 2",
    "python bench/footprint.py memory": "{} mlp",
    "python bench/footprint.py launch": "{} mlp",
    "python bench/data_rates.py waits": "{}",
    "python bench/data_rates.py images": "{} --size 64 64 --rounds 1",
    "python -m lockstep.export": f"{sys.executable} -m lockstep.export --help",
    ".bench/export/bin/python bench/checkpoint_pause.py --every 8 --saves 2 --precision bf16": (
        "{} --workload mlp"
    ),
    ".bench/wheel/bin/python bench/frontend_steps.py": (
        f"ln -s {sys.prefix} .bench/wheel; {{}} mlp --rounds 1"
    ),
    "PYTHONPATH=bench .bench/peers/bin/python tests/peers/fine_tune.py": "{} --steps 2",
    "PYTHONPATH=bench .bench/peers/bin/python tests/peers/quantize.py --full": "{}",
    "build/bin/cluster_cost table": "{}",
    "tests/hosts.sh 4 build/bin/cluster_cost": "{}",
    "LOCKSTEP_TEST_LONG=1 build/bin/test_NAME": "LOCKSTEP_TEST_LONG=1 build/bin/test_allocations",
    "LOCKSTEP_TEST_LONG=1 tests/hosts.sh 4 build/bin/test_hosts": "{}",
    "tests/fuzz/run.sh [READER...]": "FUZZ_SECONDS=1 tests/fuzz/run.sh npy",
}
INSTALLING = {
    "pip install .": "{}",
    "make wheel MPI=PREFIX": "make wheel MPI=/usr; pip install build/dist/*.whl",
}
NEEDS_A_GPU = {"bench/compare.py gpu-speed [--compiled] [WORKLOAD...]", "check-gpu bench"}
# Those that start these tests, and the one that test_watching.py runs.
TESTED_OTHERWISE = {"make test-docs", "tensorboard --logdir RUN"}

# apt-get needs root, so its packages must be there already.
STAND_INS = 'sudo() { shift 2; dpkg --status "$@" >/dev/null; }\n'
SIMULATED_GPU = """
.deps/bin/cmake --build build --target simulator
export LOCKSTEP_CUDA_LIBRARIES=$PWD/build/simulator SIMULATOR_FOLDER=$PWD/build/tests/cuda/work
export XDG_CACHE_HOME=$SIMULATOR_FOLDER/cache CHECK_SECONDS=3000
"""


def without_comments(code: str) -> list[str]:
    return [line.split(" #")[0].rstrip() for line in code.splitlines()]


def installs_package(block: Block) -> bool:
    return "pip install" in block.code


@pytest.fixture(scope="module")
def steps_of_ci(tmp_path_factory: pytest.TempPathFactory) -> set[str]:
    """What a copy of .ci/run asks of `make`, one target at a time."""
    folder = tmp_path_factory.mktemp("ci")
    (folder / "make").write_text('#!/bin/sh\necho "$@" >>calls\n')
    shell(f"chmod +x make; mkdir build; cp -R {ROOT}/.ci .; PATH=$PWD:$PATH .ci/run", folder)
    steps = set()
    for words in map(str.split, (folder / "calls").read_text().splitlines()):
        variables = [word for word in words if "=" in word]
        targets = [word for word in words if re.fullmatch(r"\w[\w-]*", word)]
        steps |= {" ".join(["make", target, *variables]) for target in targets}
    return steps


def test_every_command_in_the_text_is_run(steps_of_ci: set[str]) -> None:
    commands = {command for command in commands_in_text() if not is_lockstep(command)}
    in_blocks = {line for block in blocks("sh checkout") for line in without_comments(block.code)}
    listed = {*SMALLEST, *INSTALLING, *NEEDS_A_GPU, *TESTED_OTHERWISE}
    assert not commands - listed - in_blocks - steps_of_ci, "add these to SMALLEST"
    assert not listed - commands, "the manual no longer has these"


@pytest.fixture(scope="module")
def built_clone(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    """With what `make test` builds, the Pythons that examples name, a model and data."""
    clone = tmp_path_factory.mktemp("checkout")
    setup = f"""
        git clone --quiet {ROOT} .
        make configure .bench/export/installed .bench/peers/installed
        .deps/bin/cmake --build --preset release
        mkdir train
    """
    shell(setup, clone, seconds=SECONDS_TO_END)
    x, label = samples()
    export_module(small_net(), {"x": x}, clone / "model.onnx")
    np.save(clone / "train/x.npy", x)
    np.save(clone / "train/label.npy", label)
    yield clone
    shutil.rmtree(clone)


def run_in(clone: Path, code: str) -> str:
    shutil.rmtree(clone / "run", ignore_errors=True)
    path = "PATH=$PWD/build/bin:$PWD/.deps/bin:$PWD/.bench/export/bin:$PATH\n"
    return shell(STAND_INS + path + code, clone, seconds=SECONDS_TO_END)


@pytest.mark.checkout
def test_the_quick_start_reaches_its_accuracy(built_clone: Path) -> None:
    code = "".join(block.code for block in blocks("sh", "sh checkout", page=TUTORIAL))
    output = run_in(built_clone, code + "lockstep eval run --data fashion/test --json")
    assert float(re.findall(r'"accuracy": *([\d.]+)', output)[-1]) > 0.89


@pytest.mark.checkout
@pytest.mark.parametrize(
    "block",
    [b for b in blocks("sh checkout") if b.page != TUTORIAL and not installs_package(b)],
    ids=lambda block: block.page,
)
def test_a_block(built_clone: Path, steps_of_ci: set[str], block: Block, tmp_path: Path) -> None:
    code = "\n".join(line for line in without_comments(block.code) if line not in steps_of_ci)
    device = SIMULATED_GPU if "check-gpu" in code else ""
    run_in(built_clone, device + code.replace("$HOME", str(tmp_path)))


@pytest.mark.checkout
@pytest.mark.parametrize("command", SMALLEST)
def test_a_command(built_clone: Path, command: str) -> None:
    run_in(built_clone, SMALLEST[command].format(command))


@pytest.mark.checkout
@pytest.mark.parametrize(
    "way",
    [block.code for block in blocks("sh checkout") if installs_package(block)]
    + [filled.format(command) for command, filled in INSTALLING.items()],
)
def test_a_fresh_install_trains_and_resumes_with_the_checkout_gone(case: Path, way: str) -> None:
    shell(f"{sys.executable} -m venv env; git clone --quiet {ROOT} checkout", case)
    path = f"{case}/env/bin"
    shell(f"PATH={path}:$PATH\n{way}", case / "checkout", seconds=SECONDS_TO_END)
    shutil.rmtree(case / "checkout")
    jobs = """
        lockstep-mpirun -np 2 lockstep train net.onnx --data data.npz -o a --steps 4 --stop-after 2
        lockstep-mpirun -np 2 lockstep resume a
        lockstep-mpirun -np 2 python -c 'import lockstep
lockstep.train("net.onnx", "data.npz", out="b", steps=4, stop_after=2)'
        lockstep-mpirun -np 2 python -c 'import lockstep; lockstep.resume("b")'
        cmp a/checkpoints/step-*4/model.safetensors b/checkpoints/step-*4/model.safetensors
    """
    assert shell(jobs, case, PATH=f"{path}:/usr/bin:/bin").count("2 x 1 replica") == 4
