"""Runs the examples of docs/python.md and docs/from-pytorch.md, as they stand there."""

import re
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

import lockstep
from support import ROOT, assert_same_weights, examples_in, shell

INSTALLING = "Installing"


def follow(page: str, folder: Path, **variables: str) -> None:
    """A block that begins with a file's name is that file. The others make one Python session."""
    session: dict[str, Any] = {}
    for heading, language, code in examples_in(page):
        file = re.match(r"# (\w+\.py)\n", code)
        if heading == INSTALLING:
            continue
        if file:
            (folder / file[1]).write_text(code)
        elif language == "python":
            exec(code, session)
        else:
            shell(code, folder, 0, **variables)


def make_photos(folder: Path) -> None:
    for part, count in (("train", 2), ("val", 1)):
        for colour in ("red", "green", "blue"):
            (folder / part / colour).mkdir(parents=True)
            for i in range(count):
                Image.new("RGB", (80, 60 + i), colour).save(folder / part / colour / f"{i}.jpg")


def stand_in_for_download(cache: Path) -> dict[str, torch.Tensor]:
    """Puts weights where torchvision keeps the pretrained ones."""
    file = cache / "hub/checkpoints" / Path(torchvision.models.ResNet18_Weights.DEFAULT.url).name
    file.parent.mkdir(parents=True)
    weights: dict[str, torch.Tensor] = torchvision.models.resnet18().state_dict()
    torch.save(weights, file)
    return weights


def test_the_python_page(tmp_path: Path) -> None:
    make_photos(tmp_path / "photos")
    pretrained = stand_in_for_download(tmp_path / "cache")
    follow("python.md", tmp_path, TORCH_HOME=str(tmp_path / "cache"))

    assert len((tmp_path / "fine_tune.py").read_text().splitlines()) < 15
    by_script, by_command = (torchvision.models.resnet18(num_classes=3) for _ in range(2))
    lockstep.load_weights(by_script, "run")
    lockstep.load_weights(by_command, "run2")
    assert_same_weights(torch.load("tuned.pt"), by_script, tolerance=0)
    for tuned in (by_script, by_command):
        assert 0 < (tuned.conv1.weight - pretrained["conv1.weight"]).abs().max() < 1e-3
    ids = np.ones((1, 5), np.int64)
    assert lockstep.predict("bert.onnx", (ids, ids))["output"].shape == (1, 2)


def test_the_page_on_ddp(tmp_path: Path) -> None:
    follow("from-pytorch.md", tmp_path, PET_STANDALONE="1", PET_LOCAL_ADDR="127.0.0.1")
    assert_same_weights(torch.load("lockstep.pt"), torch.load("ddp.pt"))


def test_the_wheel_is_as_small_as_the_page_says() -> None:
    budget = re.search(r"The wheel \(under (\d+) MB\)", (ROOT / "docs/python.md").read_text())
    (wheel,) = ROOT.glob("build/dist/*.whl")
    assert budget and wheel.stat().st_size < int(budget[1]) * 10**6


@pytest.mark.install
@pytest.mark.parametrize("way", [c for h, _, c in examples_in("python.md") if h == INSTALLING])
def test_a_fresh_install_trains_and_resumes_with_the_checkout_gone(case: Path, way: str) -> None:
    shell(f"{sys.executable} -m venv env; git clone --quiet {ROOT} checkout", case)
    path = f"{case}/env/bin"
    shell(f"PATH={path}:$PATH\n{way}", case / "checkout")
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
