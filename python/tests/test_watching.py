"""TensorBoard itself reads the event files."""

import contextlib
import json
import re
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lockstep
from support import SECONDS_TO_END, shell, started

STEPS = 6
KEY_OF_TAG = {
    "train/loss": "loss",
    "train/lr": "lr",
    "eval/loss": "eval_loss",
    "eval/accuracy": "eval_accuracy",
}


def train_with_steps_taken_twice(folder: Path) -> None:
    """The first launch goes on past the last checkpoint that survives it."""
    lockstep.train(
        "net.onnx", "data.npz", eval_data="data.npz", eval_every=2, out="RUN", tensorboard=True,
        batch=8, schedule="cosine", steps=STEPS, checkpoint_every=2, stop_after=4,
    )  # fmt: skip
    shell("rm -r RUN/checkpoints/step-00000004; lockstep resume RUN --tensorboard", folder)
    assert len(list(folder.glob("RUN/events.*"))) == 2


def assert_logged(tag: str, points: list[tuple[int, float]]) -> None:
    key = KEY_OF_TAG[tag]
    rows = map(json.loads, Path("RUN/metrics.jsonl").read_text().splitlines())
    want = [(row["step"], row[key]) for row in rows if key in row]
    assert want[-1][0] == STEPS
    np.testing.assert_allclose(points, want, rtol=1e-6, equal_nan=False)


def test_its_reader_finds_each_step_once(case: Path) -> None:
    train_with_steps_taken_twice(case)
    events = EventAccumulator("RUN").Reload()
    assert set(events.Tags()["scalars"]) == {*KEY_OF_TAG, "train/samples_per_second"}
    for tag in KEY_OF_TAG:
        assert_logged(tag, [(event.step, event.value) for event in events.Scalars(tag)])


def test_its_server_does_too(case: Path) -> None:
    train_with_steps_taken_twice(case)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with started("exec tensorboard --logdir RUN --host 127.0.0.1 --port 0", case) as server:
        assert server.stdout
        lines = (re.search(r"http://127\.0\.0\.1:\d+/", line) for line in server.stdout)
        address = next(filter(None, lines))[0]
        points: list[tuple[int, float]] = []
        deadline = time.monotonic() + SECONDS_TO_END / 10
        while len(points) < STEPS and time.monotonic() < deadline:
            time.sleep(0.2)
            # The tag is not found until the server has loaded it.
            with contextlib.suppress(urllib.error.HTTPError):
                reply = direct.open(f"{address}data/plugin/scalars/scalars?run=.&tag=train/loss")
                points = [(step, value) for _, step, value in json.load(reply)]
    assert_logged("train/loss", points)
