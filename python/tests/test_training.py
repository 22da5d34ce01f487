"""Training, scoring and fetching in one process, held against PyTorch."""

import gc
import json
import threading
import time
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lockstep
from lockstep._arrays import as_array
from support import SGD, assert_same_weights, in_batches, samples, small_net, train_in_pytorch

X, Y = samples()
BATCHES = in_batches(X, Y, 16)
IN_ORDER: dict[str, Any] = {"batch": 16, "no_shuffle": True}


class Unsized:
    def __iter__(self) -> Any:
        return iter(BATCHES)


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        ((X, Y), IN_ORDER),
        ({"input": X.numpy(), "label": Y.numpy(), "notes": "ignored"}, IN_ORDER),
        ((np.asfortranarray(X.numpy().astype(">f8")), Y.numpy().astype(np.int32)), IN_ORDER),
        (BATCHES, {}),
        (Unsized(), {}),
        ([{"label": y, "picture": x} for x, y in BATCHES], {}),
        (DataLoader(TensorDataset(X, Y), 16), {}),
    ],
)
def test_each_form_of_data_trains_as_pytorch_does(data: Any, settings: dict[str, Any]) -> None:
    model = small_net()
    assert lockstep.train(model, data, epochs=2, **SGD, **settings).step == 6
    assert_same_weights(model, train_in_pytorch(small_net(), BATCHES * 2))


def test_arrays_are_borrowed_and_kept_alive() -> None:
    for tensor in (X, X.bfloat16(), X.clone().requires_grad_()):
        assert as_array("x", tensor).ctypes.data == tensor.data_ptr()
    x = X.numpy().copy()
    watcher = weakref.ref(x)
    with lockstep.Trainer(small_net(), (x, Y), fetch=["output"], **IN_ORDER) as trainer:
        x[:] = 0
        del x
        gc.collect()
        assert watcher() is not None
        trainer.step()
        assert np.ptp(trainer.fetch("output"), axis=0).max() == 0
    assert watcher() is None


def test_bfloat16_tensors_are_read() -> None:
    model = small_net()
    lockstep.train(model, (X.bfloat16(), Y), **SGD, **IN_ORDER)
    rounded = in_batches(X.bfloat16().float(), Y, 16)
    assert_same_weights(model, train_in_pytorch(small_net(), rounded))


def tied_language_model() -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(128, 8), nn.Linear(8, 8), nn.Linear(8, 128))
    model[2].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    return model


def test_ties_and_frozen_weights_hold_over_batches_of_several_lengths() -> None:
    ids = [torch.randint(128, (4, length)) for length in (5, 9, 3)]
    batches = [(x[:, :-1], x[:, 1:].clone()) for x in ids]
    model = tied_language_model()
    lockstep.train(model, batches, dynamic_sequence=True, **SGD)
    assert model[2].weight is model[0].weight
    assert_same_weights(model, train_in_pytorch(tied_language_model(), batches))

    batches[1][1][:3] = -100
    logits = torch.cat([model(x).flatten(0, 1) for x, _ in batches])
    want = nn.functional.cross_entropy(logits, torch.cat([y.flatten() for _, y in batches]))
    score = lockstep.evaluate(model, batches, dynamic_sequence=True)
    assert (score.samples, score.loss) == (12, pytest.approx(want.item(), rel=1e-5))


def test_a_module_trains_on_a_text_and_resumes_from_its_path() -> None:
    Path("input.txt").write_text("abcd" * 300)
    first = lockstep.train(tied_language_model(), "input.txt", context=8, steps=1, lr=0.1, out="r")
    assert lockstep.resume("r", steps=30).loss < first.loss / 10


def test_fetched_values_are_pytorchs() -> None:
    model = small_net()
    with lockstep.Trainer(model, example=BATCHES[0], fetch=["output", "0.weight.grad"]) as trainer:
        progress = trainer.step(BATCHES[2])
        output = model(BATCHES[2][0])
        loss = nn.functional.cross_entropy(output, BATCHES[2][1])
        loss.backward()
        assert (progress.step, progress.total_steps, progress.samples) == (1, 0, 8)
        assert (progress.loss, progress.lr) == pytest.approx((loss.item(), 1e-3), rel=1e-5)
        np.testing.assert_allclose(trainer.fetch("output"), output.detach(), atol=1e-5)
        np.testing.assert_allclose(trainer.fetch("0.weight.grad"), model[0].weight.grad, atol=1e-5)


def test_scores_and_predictions_are_pytorchs() -> None:
    model, loader = small_net(), DataLoader(TensorDataset(X, Y), 7)
    with lockstep.Trainer(model, (X, Y), eval_data=loader, out="run", **SGD) as trainer:
        last = trainer.fit()
        trainer.export("trained.onnx")
        scores = [last.evaluation, trainer.evaluate((X, Y))]
        outputs = [trainer.predict(X)]
    for source in (model, "run", Path("trained.onnx")):
        scores.append(lockstep.evaluate(source, loader))
        outputs.append(lockstep.predict(source, loader))
    want = model.eval()(X).detach()
    accuracy = (want.argmax(1) == Y).float().mean().item()
    for score in scores:
        assert score and (score.samples, score.accuracy) == (40, pytest.approx(accuracy))
        assert score.loss == pytest.approx(nn.functional.cross_entropy(want, Y).item(), rel=1e-5)
    for output in outputs:
        np.testing.assert_allclose(output["output"], want, atol=1e-5)


def test_a_trainer_scores_by_its_own_loss() -> None:
    model, target = small_net(), X[:, :3]
    with lockstep.Trainer(model, (X, target), loss="mse") as trainer:
        score = trainer.evaluate((X, target))
    assert score.accuracy is None
    assert score.loss == pytest.approx((model.eval()(X) - target).square().mean().item(), rel=1e-5)


class Noisy(TensorDataset):
    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return X[index] + torch.randn(6), Y[index]


def shuffled(**options: Any) -> Any:
    return DataLoader(Noisy(X, Y), 16, shuffle=True, **options)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "data",
    [
        lambda: (X, Y),
        shuffled,
        lambda: shuffled(num_workers=1, generator=torch.Generator()),
        lambda: DataLoader(TensorDataset(X, Y), 16, True, num_workers=1, persistent_workers=True),
        Unsized,
    ],
)
def test_a_resumed_run_is_the_unbroken_one(data: Any) -> None:
    whole, resumed = small_net(), small_net(seed=5)
    settings: dict[str, Any] = {"epochs": 4, "seed": 3, "out": "run", "resume": True}
    lockstep.train(whole, data(), epochs=4, seed=3)
    assert lockstep.train(small_net(), data(), stop_after=4, **settings).step == 4
    assert lockstep.resume("run", data(), epochs=4, stop_after=7).step == 7
    lockstep.train(resumed, data(), **settings)
    assert_same_weights(resumed, whole, tolerance=0)


def test_a_run_without_a_checkpoint_starts_again_from_its_own_weights() -> None:
    with lockstep.Trainer(small_net(), BATCHES, out="run", **SGD) as trainer:
        trainer.step()
    model = small_net(seed=5)
    with pytest.warns(lockstep.Notice, match="no checkpoint"):
        lockstep.train(model, BATCHES, out="run", resume=True)
    assert_same_weights(model, train_in_pytorch(small_net(), BATCHES))


def test_epochs_of_a_loader_differ_and_leave_pytorchs_generator_alone() -> None:
    model, losses = small_net(), []
    state = torch.get_rng_state()
    loader = DataLoader(TensorDataset(X, Y), 20, shuffle=True)
    lockstep.train(model, loader, epochs=3, lr=0, callback=lambda step: losses.append(step.loss))
    assert len(set(losses)) == 6
    assert torch.equal(state, torch.get_rng_state())


def test_stop_saves_and_fit_goes_on() -> None:
    model = small_net()
    with lockstep.Trainer(model, BATCHES, epochs=2, out="run", **SGD) as trainer:
        stopped = trainer.fit(lambda progress: trainer.stop() if progress.step == 2 else None)
        assert (stopped.step, stopped.saved_step, stopped.finished) == (2, 2, False)
        assert_same_weights(model, train_in_pytorch(small_net(), BATCHES[:2]))
        assert trainer.fit().finished
    assert_same_weights(model, train_in_pytorch(small_net(), BATCHES * 2))


def test_settings_reach_the_run(case: Path) -> None:
    patterns = ["1.*", "3.bias"]
    lockstep.train("net.onnx", case / "data.npz", out="r", betas=(0.5, 0.75), freeze=patterns)
    assert json.loads(Path("r/run.json").read_text())["settings"]["betas"] == [0.5, 0.75]
    model = small_net(seed=5)
    lockstep.load_weights(model, "r")
    pairs = zip(model.named_parameters(), small_net().parameters(), strict=True)
    assert [name for (name, a), b in pairs if not torch.equal(a, b)] == ["0.weight", "3.weight"]


def test_other_threads_run_during_a_step() -> None:
    model = nn.Sequential(nn.Linear(6, 2048), nn.Linear(2048, 2048), nn.Linear(2048, 3))
    ticks, done = [], threading.Event()

    def tick() -> None:
        while not done.wait(0.001):
            ticks.append(time.monotonic())

    with lockstep.Trainer(model, samples(2048), batch=2048, threads=1) as trainer:
        threading.Thread(target=tick, daemon=True).start()
        start = time.monotonic()
        trainer.step()
        end = time.monotonic()
        done.set()
    margin = (end - start) / 4
    assert any(start + margin < moment < end - margin for moment in ticks)
