"""Bad input gives an exception of the right type, which names the cause."""

from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import lockstep
from support import assert_same_weights, in_batches, samples, small_net

X, Y = samples()
BATCHES = in_batches(X, Y, 16)
DATA_SET = TensorDataset(X, Y)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"weight_decy": 1}, "did you mean 'weight_decay'"),
        ({"learning_rate": 1}, "did you mean 'lr'"),
        ({"lr": -1}, "--lr -1"),
        ({"model": "absent.onnx"}, "absent.onnx"),
        ({"model": 3}, "not a int"),
        ({"model": None}, "needs a model"),
        ({"model": small_net().double()}, "keep the module in float32"),
        ({"model": torch.compile(small_net(), backend="eager")}, "before torch.compile"),
        ({"model": torch.jit.script(small_net())}, "before torch.compile or torch.jit"),
        ({"model": small_net(), "data": "absent"}, "absent does not exist"),
        ({"model": small_net(), "data": "data.npz"}, "needs example="),
        ({"model": nn.BatchNorm1d(6, momentum=None)}, "a momentum"),
        ({"model": None, "out": "absent"}, "absent"),
        ({"data": None}, "no data"),
        ({"data": DATA_SET}, "such as a DataLoader"),
        ({"data": (X, Y[:5])}, "label"),
        ({"data": (X, Y, Y)}, "has 3 arrays"),
        ({"data": {"z": X, "label": Y}}, "needs 'x'"),
        ({"data": (X.numpy().astype(object), Y)}, "'x' holds object"),
        ({"data": (X.to("meta"), Y)}, "give CPU tensors"),
        ({"data": []}, "no batches"),
        ({"data": BATCHES, "batch": 4}, "'batch' does not apply"),
        ({"data": iter(BATCHES), "epochs": 2}, "only once"),
        ({"data": iter(BATCHES), "steps": 5}, "ran out after step 3 of 5"),
        ({"data": DataLoader(DATA_SET, sampler=DistributedSampler(DATA_SET, 2, 1))}, "rank 1 of 2"),
        ({"sharded": True}, "is for batches"),
        ({"out": "a\0b"}, "zero byte"),
        ({"fetch": ["nothing"]}, "nothing"),
    ],
)
def test_bad_input_is_refused(case: Path, arguments: dict[str, Any], cause: str) -> None:
    with pytest.raises(lockstep.InputError, match=cause):
        lockstep.train(**{"model": "net.onnx", "data": (X, Y), **arguments})


def test_divergence_leaves_the_module_alone() -> None:
    model = small_net()
    with pytest.raises(FloatingPointError):
        lockstep.train(model, [BATCHES[0], (X * np.inf, Y)])
    assert_same_weights(model, small_net(), tolerance=0)


def test_a_trainer_goes_on_after_a_bad_batch_but_not_after_closing(case: Path) -> None:
    with lockstep.Trainer("net.onnx", example=BATCHES[0]) as trainer:
        with pytest.raises(ValueError, match="label"):
            trainer.step((X, Y + 3))
        assert trainer.step((X, Y)).step == 1
    with pytest.raises(lockstep.InputError, match="closed"):
        trainer.step((X, Y))


def test_weights_that_do_not_fit_are_not_copied(case: Path) -> None:
    model = small_net(seed=5)
    model[3] = nn.Linear(16, 4)
    with pytest.raises(lockstep.InputError, match=r"'3.weight' is \[4, 16\] in the module"):
        lockstep.load_weights(model, "net.onnx")
    assert torch.equal(model[0].weight, small_net(seed=5)[0].weight)
    with pytest.raises(lockstep.InputError, match="none of the model's weights"):
        lockstep.load_weights(nn.Linear(1, 1), "net.onnx")
