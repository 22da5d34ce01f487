"""Runs the manual's examples that need Python, and the `lockstep` commands within its text."""

import copy
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from PIL import Image

import lockstep
from lockstep.export import export_module
from manual import PAGES, blocks, commands_in_text, is_lockstep
from support import ROOT, SECONDS_TO_END, SGD, assert_same_weights, samples, shell, train_in_pytorch


def follow(page: str, session: dict[str, Any], **variables: str) -> None:
    """A block that begins with a file's name is that file. The others make one Python session."""
    for block in blocks("python", "sh python", page=page):
        if file := re.match(r"# (\w+\.py)\n", block.code):
            Path(file[1]).write_text(block.code)
        elif block.kind == "python":
            exec(block.code, session)
        else:
            shell(block.code, Path(), 0, SECONDS_TO_END, **variables)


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


def check_python() -> None:
    make_photos(Path("photos"))
    pretrained = stand_in_for_download(Path("cache"))
    follow("python.md", {}, TORCH_HOME="cache")

    assert len(Path("fine_tune.py").read_text().splitlines()) < 15
    by_script, by_command = (torchvision.models.resnet18(num_classes=3) for _ in range(2))
    lockstep.load_weights(by_script, "run")
    lockstep.load_weights(by_command, "run2")
    assert_same_weights(torch.load("tuned.pt"), by_script, tolerance=0)
    for tuned in (by_script, by_command):
        assert 0 < (tuned.conv1.weight - pretrained["conv1.weight"]).abs().max() < 1e-3
    ids = np.ones((1, 5), np.int64)
    assert lockstep.predict("bert.onnx", (ids, ids))["output"].shape == (1, 2)


def check_from_pytorch() -> None:
    follow("from-pytorch.md", {}, PET_STANDALONE="1", PET_LOCAL_ADDR="127.0.0.1")
    assert_same_weights(torch.load("lockstep.pt"), torch.load("ddp.pt"))


class Classifier(torch.nn.Linear):
    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return super().forward(image.flatten(1))


def check_data() -> None:
    images = np.zeros((5, 1, 28, 28), np.uint8)
    follow("data.md", {"np": np, "images": images, "labels": np.arange(5)})
    export_module(Classifier(784, 5), {"image": torch.rand(2, 1, 28, 28)}, "model.onnx")
    assert lockstep.evaluate("model.onnx", "train.npz").samples == 5


def check_batches() -> None:
    texts = [np.array([3, 1, 4]), np.array([], np.int64), np.array([1, 5])]
    follow("batches.md", {"np": np, "texts": texts, "labels": np.arange(3)})
    bags = torch.nn.EmbeddingBag(6, 3, mode="sum", include_last_offset=True)
    arrays = np.load("train.npz")
    inputs = torch.tensor(arrays["x"]), torch.tensor(arrays["x.offsets"])
    axes = {"x": {0: "rows"}, "x.offsets": {0: "offsets"}}
    torch.onnx.export(
        bags, inputs, "model.onnx", input_names=list(axes), dynamic_axes=axes, dynamo=False
    )
    (got,) = lockstep.predict("model.onnx", "train.npz").values()
    want = [bags.weight.detach().numpy()[text].sum(0) for text in texts]
    np.testing.assert_allclose(got, want, atol=1e-6, equal_nan=False)


def write_samples(x: torch.Tensor, label: torch.Tensor) -> None:
    Path("train").mkdir(exist_ok=True)
    np.save("train/x.npy", x)
    np.save("train/label.npy", label)


def check_onnx() -> None:
    """Each way to export trains as PyTorch does, and the weights load back."""
    *exports, load = blocks("python", "sh python", page="onnx.md")
    x, label = samples()
    write_samples(x, label)
    for export in exports:
        model = torch.nn.Sequential(torch.nn.Linear(6, 3), torch.nn.Tanh())
        want = train_in_pytorch(copy.deepcopy(model), [(x, label)])
        session = {"torch": torch, "safetensors": safetensors, "model": model, "example": x[:2]}
        exec(export.code, session)
        lockstep.train("model.onnx", "train", out="run", batch=len(x), **SGD)
        shell("lockstep export run -o model.safetensors; rm -r run", Path())
        exec(load.code, session)
        assert_same_weights(model, want)


def check_fine_tuning() -> None:
    define, load = blocks("python", "sh python", page="fine-tuning.md")
    (train,) = blocks("sh", page="fine-tuning.md")
    ids = torch.arange(18).view(2, 9)
    write_samples(ids[:, :-1], ids[:, 1:])
    session: dict[str, Any] = {"example": ids[:, :-1]}
    exec(define.code, session)
    exec(blocks("python", page="onnx.md")[0].code, session)
    frozen, trained = (session["model"].transformer.h[i].mlp.c_fc.weight for i in (3, 4))
    frozen_before, trained_before = frozen.clone(), trained.clone()
    shell(train.code.replace("mpirun", "lockstep-mpirun"), Path())
    exec(load.code, session)
    assert torch.equal(frozen, frozen_before)
    assert 0 < (trained - trained_before).abs().max() < 1e-3


# Each runs all the Python of its page.
CHECKS: dict[str, Callable[[], None]] = {
    "batches.md": check_batches,
    "data.md": check_data,
    "fine-tuning.md": check_fine_tuning,
    "from-pytorch.md": check_from_pytorch,
    "onnx.md": check_onnx,
    "python.md": check_python,
}


@pytest.mark.parametrize("page", sorted({block.page for block in blocks("python", "sh python")}))
def test_a_page(page: str) -> None:
    assert page in CHECKS, "no test runs this page's Python"
    CHECKS[page]()


@pytest.mark.parametrize("command", list(filter(is_lockstep, commands_in_text())))
def test_a_command_in_the_text(case: Path, command: str) -> None:
    lockstep.train("net.onnx", "data.npz", out="RUN")
    shell("mv net.onnx model.onnx; " + re.sub(r"[][]", "", command), case)


def test_the_wheel_is_as_small_as_the_page_says() -> None:
    budget = re.search(r"The wheel \(under (\d+) MB\)", PAGES["python.md"])
    (wheel,) = ROOT.glob("build/dist/*.whl")
    assert budget and wheel.stat().st_size < int(budget[1]) * 10**6
