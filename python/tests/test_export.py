"""`python -m lockstep.export`, and modules that take keywords."""

import runpy
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import timm
import torch
import transformers

import lockstep
from support import SGD, assert_same_weights

IMAGES = torch.randn(3, 3, 32, 32)
IDS = torch.randint(1, 50, (3, 11))
MASK = torch.ones_like(IDS).tril(7)
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def export(words: str) -> None:
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["export", *words.split(), "-o", "model.onnx"])
        runpy.run_module("lockstep.export", run_name="__main__")


def assert_predicts(inputs: Any, want: torch.Tensor) -> None:
    got = lockstep.predict("model.onnx", inputs)["output"]
    np.testing.assert_allclose(got, want.detach(), atol=1e-4, equal_nan=False)


def test_a_timm_model_keeps_its_pretrained_body(capsys: pytest.CaptureFixture[str]) -> None:
    export("timm/resnet18.a1_in1k --pretrained --classes 5 --image-size 32")
    assert "--normalize imagenet" in capsys.readouterr().out
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=5)
    body = model.layer4[1].conv2.weight.clone()
    lockstep.load_weights(model, "model.onnx")
    assert torch.equal(model.layer4[1].conv2.weight, body)
    assert_predicts(IMAGES, model.eval()(IMAGES))


def gpt2() -> Any:
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=128, **SIZES, **rates))


def test_a_language_model_trains_on_a_text_of_any_context() -> None:
    gpt2().save_pretrained("gpt")
    export("gpt")
    assert_predicts(IDS, gpt2().eval()(IDS).logits)
    Path("input.txt").write_text("abcd" * 100)
    assert lockstep.train("model.onnx", "input.txt", context=20, steps=30, lr=0.03).loss < 1


def test_an_encoder_gets_a_head_and_heeds_its_mask() -> None:
    transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)).save_pretrained("bert")
    export("hf:bert --classes 3")
    model = transformers.BertForSequenceClassification.from_pretrained("bert", num_labels=3)
    lockstep.load_weights(model, "model.onnx")
    inputs = {"input_ids": IDS, "attention_mask": MASK}
    assert_predicts(inputs, model(**inputs).logits)
    unmasked = lockstep.predict("model.onnx", (IDS, torch.ones_like(IDS)))["output"]
    assert not np.array_equal(unmasked, lockstep.predict("model.onnx", inputs)["output"])


def test_an_image_model_of_hugging_face_exports() -> None:
    configuration = transformers.ViTConfig(image_size=32, num_labels=4, **SIZES)
    model = transformers.ViTForImageClassification(configuration)
    model.save_pretrained("vit")
    export("vit")
    assert_predicts(IMAGES, model.eval()(IMAGES).logits)


def test_a_hugging_face_module_trains_as_it_is() -> None:
    model, want = gpt2().eval(), gpt2()
    label = IDS.roll(-1, 1).masked_fill(MASK == 0, -100)
    lockstep.train(model, [{"attention_mask": MASK, "label": label, "input_ids": IDS}], **SGD)
    logits = want(IDS, attention_mask=MASK).logits
    torch.nn.functional.cross_entropy(logits.transpose(1, 2), label).backward()
    torch.optim.SGD(want.parameters(), SGD["lr"]).step()
    assert_same_weights(model, want)
    assert type(model) is type(want) and not any(part.training for part in model.modules())


def test_a_transformer_of_timm_takes_another_image_size() -> None:
    export("test_vit --image-size 32 --classes 2")
    assert lockstep.predict("model.onnx", IMAGES)["output"].shape == (3, 2)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("resnet19", "resnet19"),
        ("timm:resnet19", "resnet19"),
        ("resnet18 --task causal-lm", "--task"),
        ("squeezenet1_1 --image-size 4", "--image-size"),
    ],
)
def test_a_wrong_name_or_option_is_refused(
    words: str, cause: str, capsys: pytest.CaptureFixture[str]
) -> None:
    with pytest.raises(SystemExit, match="2"):
        export(words)
    assert cause in capsys.readouterr().err
