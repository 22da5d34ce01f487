"""Holds a model exported by paddle2onnx, and one by Keras, against its source.

Each must predict as its source does, and follow its source's losses under SGD on two ranks. Run it
from the project's root, in the environment of exporters-environment.yml, once for each source.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]

SAMPLES, BATCH, EPOCHS, CLASSES, RATE = 14, 5, 4, 5, 0.02
TOLERANCE = 1e-4


@dataclass
class Source:
    shape: tuple[int, ...]
    predict: Callable[[Array], Array]
    step: Callable[[Array, Array], float]  # Trains on a batch, and gives its loss.
    flags: list[str]


def paddle_source(path: Path) -> Source:
    """Paddle exports for inference, so its batch norm stays frozen on both sides."""
    import paddle
    import paddle2onnx
    from paddle import nn

    paddle.seed(0)
    model = nn.Sequential(
        nn.Conv2D(3, 8, 3), nn.BatchNorm2D(8, use_global_stats=True), nn.ReLU(), nn.MaxPool2D(2),
        nn.Conv2DTranspose(8, 8, 2, stride=2), nn.Hardswish(), nn.AdaptiveAvgPool2D(2),
        nn.Flatten(), nn.LayerNorm(32), nn.Linear(32, CLASSES),
    )  # fmt: skip
    model.eval()
    stem = str(path.with_suffix(""))
    paddle.jit.save(model, stem, [paddle.static.InputSpec([None, 3, 12, 12], "float32", "x")])
    # The default optimizer would install packages of its own as it runs.
    paddle2onnx.export(f"{stem}.json", f"{stem}.pdiparams", str(path), 13, optimize_tool=None)
    optimizer = paddle.optimizer.SGD(RATE, parameters=model.parameters())

    def step(x: Array, labels: Array) -> float:
        loss = nn.functional.cross_entropy(model(paddle.to_tensor(x)), paddle.to_tensor(labels))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return float(loss)

    return Source(
        (3, 12, 12), lambda x: np.asarray(model(paddle.to_tensor(x))), step, ["--as-exported"]
    )


def keras_source(path: Path) -> Source:
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    biased = {"bias_initializer": "random_normal"}  # tf2onnx drops a bias of zeros.
    x = y = keras.Input((12, 12, 3), name="x")
    for layer in (
        layers.Conv2D(8, 3, strides=2, padding="same", activation="relu", **biased),
        layers.DepthwiseConv2D(3, **biased),
        layers.MaxPool2D(),
        layers.UpSampling2D(interpolation="bilinear"),
        layers.Reshape((16, 8)),
        layers.LSTM(8, return_sequences=True, use_bias=False),
        layers.LayerNormalization(beta_initializer="random_normal"),
        layers.GlobalAveragePooling1D(),
        layers.Dense(CLASSES, **biased),
    ):
        y = layer(y)
    model = keras.Model(x, y)
    model(np.zeros((2, 12, 12, 3)))
    model.export(path, format="onnx", verbose=False)
    model.compile(keras.optimizers.SGD(RATE), keras.losses.SparseCategoricalCrossentropy(True))

    def step(x: Array, labels: Array) -> float:
        model.reset_metrics()
        return float(model.train_on_batch(x, labels))

    # ONNX's LSTM has two biases where Keras has one or none, so they are left out on both sides.
    return Source((12, 12, 3), lambda x: np.asarray(model(x)), step, ["--freeze", "B0_*"])


def on_two_ranks(*args: object) -> None:
    mpirun = [".deps/bin/mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "btl", "^tcp"]
    binary = os.environ.get("LOCKSTEP", "build/bin/lockstep")
    subprocess.run([*mpirun, "-np", "2", binary, *map(str, args)], check=True, timeout=300)


def relative_error(got: Array, want: Array) -> float:
    return float(np.abs(got - want).max() / np.abs(want).max())


def compare(make_source: Callable[[Path], Source], folder: Path) -> bool:
    model, data, run = folder / "model.onnx", folder / "data.npz", folder / "run"
    source = make_source(model)
    random = np.random.default_rng(0)
    x = random.standard_normal((SAMPLES, *source.shape), np.float32)
    labels = random.integers(CLASSES, size=SAMPLES)
    np.savez(data, x=x, label=labels)

    on_two_ranks("predict", model, "--data", data, "-o", folder / "out.npz")
    (predicted,) = np.load(folder / "out.npz").values()
    output_error = relative_error(predicted, source.predict(x))

    on_two_ranks(
        "train", model, "--data", data, "--out", run, *source.flags, "--quiet", "--no-shuffle",
        "--loss", "cross-entropy", "--optimizer", "sgd", "--lr", RATE, "--batch", BATCH,
        "--epochs", EPOCHS,
    )  # fmt: skip
    ours = [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    starts = list(range(0, SAMPLES, BATCH)) * EPOCHS
    theirs = [
        source.step(x[start : start + BATCH], labels[start : start + BATCH]) for start in starts
    ]
    loss_error = relative_error(np.array(ours), np.array(theirs))
    print(f"outputs differ by {output_error:.1e}, and {len(ours)} losses by {loss_error:.1e}")
    print(f"the first batch's loss falls from {ours[0]:.3f} to {ours[-len(starts) // EPOCHS]:.3f}")
    return output_error <= TOLERANCE and loss_error <= TOLERANCE


def main() -> int:
    sources = {"paddle": paddle_source, "keras": keras_source}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=sources)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        return int(not compare(sources[args.source], Path(scratch)))


if __name__ == "__main__":
    sys.exit(main())
