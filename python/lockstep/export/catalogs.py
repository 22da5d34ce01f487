"""Builds a model from its name in torchvision, timm or Hugging Face's transformers."""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._examples import USUAL_IMAGE_SIZE
from lockstep.errors import InputError

EXAMPLE_TOKENS = 8
IMAGENET = (0.485, 0.456, 0.406)
NORMALIZATION_OF_MEAN: dict[tuple[float, ...], str] = {
    IMAGENET: "imagenet",
    (0.5,) * 3: "signed",
    (0.0,) * 3: "unit",
}
TASKS = {  # Each with its class in transformers, less "AutoModelFor".
    "causal-lm": "CausalLM",
    "masked-lm": "MaskedLM",
    "text-classification": "SequenceClassification",
    "token-classification": "TokenClassification",
    "image-classification": "ImageClassification",
}


@dataclass
class Request:
    name: str
    classes: int | None = None
    pretrained: bool | None = None  # None is the library's own default.
    image_size: int | None = None
    task: str | None = None


@dataclass
class Built:
    module: nn.Module
    example: dict[str, Tensor]
    pretrained: bool
    is_text: bool = False
    pixel_mean: Sequence[float] | None = None  # That the weights were trained with.


def _images(name: str, side: int, channels: int = 3) -> dict[str, Tensor]:
    return {name: torch.zeros(2, channels, side, side)}


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(f"this model needs `pip install {name}`: {error}") from None


def _take_new_heads(module: nn.Module, donor: nn.Module) -> None:
    """The layers whose shape follows the class count differ from the donor's."""
    layers = dict(module.named_modules())
    for name, new in donor.named_modules():
        old = layers.get(name)
        if isinstance(old, nn.Linear | nn.Conv2d) and old.weight.shape != new.weight.shape:
            module.set_submodule(name, new)


def from_torchvision(request: Request) -> Built:
    models = _library("torchvision").models
    if request.name not in models.list_models(models):
        raise InputError(f"torchvision has no classifier named '{request.name}'")
    weights = models.get_model_weights(request.name).DEFAULT
    side = request.image_size or weights.transforms().crop_size[0]
    module = models.get_model(request.name, num_classes=request.classes or 1000)
    if request.pretrained:
        module, donor = models.get_model(request.name, weights=weights), module
        _take_new_heads(module, donor)
    return Built(module, _images("image", side), bool(request.pretrained), pixel_mean=IMAGENET)


def from_timm(request: Request) -> Built:
    timm = _library("timm")
    if not timm.is_model(request.name) and ":" not in request.name:
        raise InputError(f"timm has no model named '{request.name}'")
    pretrained = bool(request.pretrained)
    usual = timm.models.get_pretrained_cfg(request.name)
    is_resized = request.image_size and usual and usual.fixed_input_size
    sizes = {"img_size": request.image_size} if is_resized else {}
    module = timm.create_model(request.name, pretrained, num_classes=request.classes, **sizes)
    channels, side, _ = module.pretrained_cfg["input_size"]
    example = _images("image", request.image_size or side, channels)
    return Built(module, example, pretrained, pixel_mean=module.pretrained_cfg["mean"])


def _usual_task(configuration: Any, has_classes: bool) -> str:
    known = _library("transformers").MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    if type(configuration) in known:
        return "image-classification"
    architecture = " ".join(configuration.architectures or [])
    own = next((task for task, kind in TASKS.items() if kind in architecture), None)
    if has_classes and own != "token-classification":
        return "text-classification"
    if not own and "LMHead" not in architecture:
        raise InputError(
            f"{architecture or 'this model'} has no head that is known: give --task, or export it "
            "from Python with lockstep.export.export_module"
        )
    return own or "causal-lm"


def _pixel_mean(name: str) -> Sequence[float] | None:
    try:
        processor, _ = _library("transformers").ImageProcessingMixin.get_image_processor_dict(name)
    except OSError:
        return None
    mean: Sequence[float] | None = processor.get("image_mean")
    return mean


def from_hugging_face(request: Request) -> Built:
    transformers = _library("transformers")
    configuration = transformers.AutoConfig.from_pretrained(request.name, trust_remote_code=False)
    task = request.task or _usual_task(configuration, request.classes is not None)
    if request.classes:
        if task.endswith("-lm"):
            raise InputError(f"--classes does not apply to --task {task}")
        configuration.num_labels = request.classes
    if task == "text-classification" and configuration.pad_token_id is None:
        configuration.pad_token_id = configuration.eos_token_id  # A decoder seeks the last token.
    kind = getattr(transformers, f"AutoModelFor{TASKS[task]}")
    pretrained = request.pretrained is not False
    if pretrained:
        module = kind.from_pretrained(
            request.name, config=configuration, dtype=torch.float32, ignore_mismatched_sizes=True
        )
    else:
        module = kind.from_config(configuration, dtype=torch.float32)

    if task == "image-classification":
        side = request.image_size or int(getattr(configuration, "image_size", USUAL_IMAGE_SIZE))
        example = _images("pixel_values", side, getattr(configuration, "num_channels", 3))
        return Built(module, example, pretrained, pixel_mean=_pixel_mean(request.name))
    example = {"input_ids": torch.ones(2, EXAMPLE_TOKENS, dtype=torch.int64)}
    if task != "causal-lm":
        example["attention_mask"] = example["input_ids"].tril(EXAMPLE_TOKENS - 2)
    return Built(module, example, pretrained, is_text=True)


CATALOGS: dict[str, Callable[[Request], Built]] = {
    "torchvision": from_torchvision,
    "timm": from_timm,
    "hf": from_hugging_face,
}


def split_name(name: str) -> tuple[str, str]:
    """Into its catalog and the rest. Without a prefix, it is the first catalog that has it."""
    prefix, _, rest = name.partition(":")
    if prefix in CATALOGS and rest:
        return prefix, rest
    if name.startswith("timm/"):
        return "timm", name.removeprefix("timm/")
    if "/" in name or Path(name, "config.json").exists():
        return "hf", name
    if importlib.util.find_spec("torchvision"):
        models = _library("torchvision").models
        if name in models.list_models(models):
            return "torchvision", name
    if importlib.util.find_spec("timm") and _library("timm").is_model(name):
        return "timm", name
    raise InputError(
        f"neither torchvision nor timm, as far as they are installed, has '{name}'; "
        "a Hugging Face name is OWNER/NAME or hf:NAME"
    )
