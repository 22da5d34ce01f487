"""Measures how long a step waits for arrays and tokens, and the image pipeline's rate beside
PyTorch's DataLoader. Run from the project's root."""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, io, transforms
from torchvision.transforms import v2

from harness import OPTIMIZER_FLAGS, lockstep, metric, write_case
from workloads import WORKLOADS

BATCH, SIDE, CLASSES = 64, 224, 4
PHOTOS = 16 * BATCH
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Each is larger than the processor's caches, or else a case of tokens.
WAITS = {
    "mlp, float32": ("mlp", np.float32, 60000, 400),
    "mlp, uint8": ("mlp", np.uint8, 60000, 400),
    "resnet20, float32": ("resnet20", np.float32, 20000, 34),
    "gpt_mini, tokens": ("gpt_mini", np.uint16, 40000, 3),
}


def waiting_percent(case: str, folder: Path) -> float:
    """The slower rank's time to feed a step, from the run's profile."""
    name, dtype, rows, steps = WAITS[case]
    work = WORKLOADS[name]
    x, y = work.batch(rows)
    train = write_case(folder, work.build(), [x[:2]], y) + OPTIMIZER_FLAGS[work.optimizer]
    if work.tokens:
        x.numpy().astype(dtype).tofile(folder / "tokens.bin")
        train[train.index("--data") + 1] = folder / "tokens.bin"
    else:
        np.save(folder / "data" / "x0.npy", x.abs().numpy().astype(dtype))
    train += ["--batch", 2 * work.rank_batch, "--steps", steps, "--precision", "bf16"]
    lockstep(*train, "--checkpoint-every", 0, "--out", folder / "run", ranks=2)
    replicas = json.loads((folder / "run" / "profile.json").read_text())["replicas"]
    return float(max(100 * r["op_ms"]["feed"] / sum(r["op_ms"].values()) for r in replicas))


def photo(random: np.random.Generator, width: int, height: int) -> Image.Image:
    """Noise with a photograph's spectrum: amplitude falls as 1/f, and faster in the colours."""
    frequency = np.hypot(*np.meshgrid(np.fft.rfftfreq(width), np.fft.fftfreq(height))) + 1e-3
    planes = []
    for power, contrast in ((1.0, 45), (1.4, 14), (1.4, 14)):
        spectrum = np.fft.rfft2(random.normal(size=(height, width))) / frequency**power
        plane = np.fft.irfft2(spectrum, (height, width))
        plane = 128 + contrast * (plane - plane.mean()) / plane.std()
        planes.append(Image.fromarray(plane.clip(0, 255).astype(np.uint8)))
    return Image.merge("YCbCr", planes)


def write_photos(folder: Path, width: int, height: int) -> float:
    """Returns their mean size in kB."""
    random = np.random.default_rng(0)
    distinct = [photo(random, *((width, height) if i % 4 else (height, width))) for i in range(32)]
    for index in range(PHOTOS):
        path = folder / f"class{index % CLASSES}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        distinct[index % len(distinct)].save(path, quality=90)
    return statistics.mean(path.stat().st_size for path in folder.glob("*/*")) / 1e3


def loader_rate(folder: Path, reads_tensors: bool) -> float:
    """Of the second and third epochs, with a worker per core."""
    if reads_tensors:
        steps = [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()]
        steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, DEVIATION, True)]
        images = datasets.ImageFolder(folder, v2.Compose(steps), loader=io.decode_image)
    else:
        steps = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()]
        steps += [transforms.ToTensor(), transforms.Normalize(MEAN, DEVIATION)]
        images = datasets.ImageFolder(folder, transforms.Compose(steps))
    workers = len(os.sched_getaffinity(0))
    loader = DataLoader(images, BATCH, True, num_workers=workers, persistent_workers=True)
    sum(len(labels) for _, labels in loader)
    began = time.perf_counter()
    count = sum(len(labels) for _ in range(2) for _, labels in loader)
    return count / (time.perf_counter() - began)


class Glance(nn.Module):
    """Reads one pixel, so that a step costs next to nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.classes = nn.Linear(3, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.classes(x[:, :, 0, 0])
        return logits


def image_rates(folder: Path, width: int, height: int, rounds: int) -> dict[str, float]:
    kilobytes = write_photos(folder / "photos", width, height)
    train = write_case(folder, Glance(), [torch.zeros(2, 3, SIDE, SIDE)], torch.zeros(2))
    train[train.index("--data") + 1] = folder / "photos"
    train += ["--augment", "crop-flip", "--batch", BATCH, "--epochs", 3, "--checkpoint-every", 0]

    def our_rate() -> float:
        run = Path(tempfile.mkdtemp(dir=folder))
        lockstep(*train, "--out", run, ranks=len(os.sched_getaffinity(0)))
        return 1e3 * BATCH / statistics.mean(metric(run, "step_ms")[PHOTOS // BATCH :])

    contenders: dict[str, Callable[[], float]] = {
        "lockstep": our_rate,
        "pillow": lambda: loader_rate(folder / "photos", False),
        "torchvision_v2": lambda: loader_rate(folder / "photos", True),
    }
    turns = [{name: rate() for name, rate in contenders.items()} for _ in range(rounds)]
    result = {"kB": round(kilobytes)} | {
        f"{name}_per_s": round(statistics.median(turn[name] for turn in turns))
        for name in contenders
    }
    ratios = [turn["lockstep"] / max(turn["pillow"], turn["torchvision_v2"]) for turn in turns]
    return {**result, "over_best": round(statistics.median(ratios), 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("waits", "images"))
    parser.add_argument("--size", type=int, nargs=2, default=(500, 375), help="of the JPEGs")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        if args.what == "images":
            print(image_rates(Path(scratch), args.size[0], args.size[1], args.rounds))
            return
        for index, case in enumerate(WAITS):
            print(f"{case}: {waiting_percent(case, Path(scratch, str(index))):.2f}%", flush=True)


if __name__ == "__main__":
    main()
