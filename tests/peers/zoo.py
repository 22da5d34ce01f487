"""Small configurations of well-known architectures, each with a batch of inputs.

A name is one of OWN, or LIBRARY:NAME for any classifier of torchvision or timm, or for a model type
of transformers. Dropout is off, since its masks could not be compared.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.auto import modeling_auto

SAMPLES, CLASSES, VOCABULARY, LENGTH, WIDTH = 14, 10, 96, 12, 32


@dataclass
class Case:
    model: nn.Module
    inputs: list[Tensor]
    optimizer: str = "adamw"


def images(side: int) -> Tensor:
    return torch.randn(SAMPLES, 3, side, side)


def tokens(length: int = LENGTH) -> Tensor:
    return torch.randint(4, VOCABULARY, (SAMPLES, length))


def padding_mask() -> Tensor:
    return (torch.arange(LENGTH) < torch.randint(3, LENGTH + 1, (SAMPLES, 1))).long()


# ---- Models written here ----


def conv_block(channels_in: int, channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels_in, channels, 3, padding=1, bias=False),
        nn.BatchNorm2d(channels),
        nn.ReLU(),
        nn.Conv2d(channels, channels, 3, padding=1, padding_mode="reflect"),
        nn.GroupNorm(4, channels),
        nn.SiLU(),
    )


class UNet(nn.Module):
    """It goes up once by a transposed convolution and once by interpolation."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([conv_block(3, 8), conv_block(8, 16), conv_block(16, 32)])
        self.grow = nn.ConvTranspose2d(32, 16, 2, stride=2)
        self.up = nn.ModuleList([conv_block(32, 16), conv_block(24, 8)])
        self.head = nn.Conv2d(8, CLASSES, 1)

    def forward(self, x: Tensor) -> Tensor:
        top = self.down[0](x)
        middle = self.down[1](F.max_pool2d(top, 2))
        x = self.grow(self.down[2](F.max_pool2d(middle, 2)))
        x = F.interpolate(self.up[0](torch.cat([middle, x], 1)), scale_factor=2, mode="bilinear")
        scores: Tensor = self.head(self.up[1](torch.cat([top, x], 1)))
        return scores.flatten(2).transpose(1, 2)


class Recurrent(nn.Module):
    def __init__(self, kind: Callable[..., nn.Module]) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 16)
        self.layers = kind(16, WIDTH, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * WIDTH, CLASSES)

    def forward(self, ids: Tensor) -> Tensor:
        steps, _ = self.layers(self.embedding(ids))
        scores: Tensor = self.head(steps.mean(1) + steps[:, -1])
        return scores


class Dlrm(nn.Module):
    """Dense features and embedding bags, joined by their pairwise dot products."""

    def __init__(self) -> None:
        super().__init__()
        self.bottom = nn.Sequential(nn.Linear(13, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU())
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(VOCABULARY, 16, mode=mode) for mode in ("sum", "mean", "max")
        )
        self.top = nn.Sequential(nn.Linear(16 + 6, 32), nn.ReLU(), nn.Linear(32, 2))

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        dense = self.bottom(dense)
        features = torch.stack([dense, *(bag(ids[:, i]) for i, bag in enumerate(self.bags))], 1)
        products = features @ features.transpose(1, 2)
        pairs = products[:, [1, 2, 2, 3, 3, 3], [0, 0, 1, 0, 1, 2]]
        scores: Tensor = self.top(torch.cat([dense, pairs], 1))
        return scores


class Volumes(nn.Module):
    """The layers that the other models lack: 3-D and 1-D ones, odd pads and resizes, and Einsum."""

    def __init__(self) -> None:
        super().__init__()
        self.solid = nn.Sequential(
            nn.Conv3d(2, 8, 3, stride=(2, 1, 1), padding=1, bias=False),
            nn.BatchNorm3d(8),
            nn.MaxPool3d(2, stride=1, padding=1, dilation=(1, 2, 1)),
            nn.ConvTranspose3d(8, 4, 3, stride=2, padding=(1, 0, 1), output_padding=1, groups=2),
            nn.Tanh(),
            nn.InstanceNorm3d(4, affine=True),
            nn.AvgPool3d(3, stride=2, padding=1, count_include_pad=False),
        )
        self.line = nn.ConvTranspose1d(4, 6, 4, stride=3, dilation=2)
        self.head = nn.Parameter(torch.randn(CLASSES, 6, 6) / 6)

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(self.solid(x).mean(2), (1, 2, 2, 0), mode="replicate")
        x = F.interpolate(x, size=(5, 11), mode="bicubic", align_corners=True)
        x = F.interpolate(F.pad(x, (1, 0, -1, 2), value=0.5), scale_factor=1.5)
        x = F.avg_pool1d(self.line(x.flatten(2)), 40)
        return torch.einsum("bit,bjt,cij->bc", x, x.tanh(), self.head)


def small_convnext() -> nn.Module:
    stage = torchvision.models.convnext.CNBlockConfig
    stages = [stage(16, 32, 1), stage(32, None, 2)]
    model: nn.Module = torchvision.models.ConvNeXt(stages, layer_scale=0.5, num_classes=CLASSES)
    return model


def small_vit() -> nn.Module:
    model: nn.Module = torchvision.models.VisionTransformer(32, 8, 2, 4, WIDTH, 64, num_classes=10)
    nn.init.normal_(model.get_parameter("heads.head.weight"))  # Zeros would stop all gradients.
    return model


OWN: dict[str, Callable[[], Case]] = {
    "convnext": lambda: Case(small_convnext(), [images(32)]),
    "vit": lambda: Case(small_vit(), [images(32)]),
    "unet": lambda: Case(UNet(), [images(16)], "sgd"),
    "lstm": lambda: Case(Recurrent(nn.LSTM), [tokens()]),
    "gru": lambda: Case(Recurrent(nn.GRU), [tokens()]),
    "dlrm": lambda: Case(Dlrm(), [torch.randn(SAMPLES, 13), tokens().reshape(SAMPLES, 3, -1)]),
    "volumes": lambda: Case(Volumes(), [torch.randn(SAMPLES, 2, 6, 7, 8)], "sgd"),
}


# ---- Models of the libraries ----


def torchvision_case(name: str, side: int = 64) -> Case:
    model = torchvision.models.get_model(name, num_classes=CLASSES)
    return Case(model, [images(getattr(model, "image_size", side))], "sgd")


def timm_case(name: str, side: int = 64) -> Case:
    try:
        model = timm.create_model(name, num_classes=CLASSES, img_size=side)
    except TypeError:  # It takes images of any size.
        model = timm.create_model(name, num_classes=CLASSES)
    return Case(model, [images(side)], "sgd")


class Logits(nn.Module):
    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        logits: Tensor = self.model(**dict(zip(self.names, inputs, strict=True))).logits
        return logits


# Configurations name their sizes in many ways.
SMALL_SIZES = {
    2: "num_hidden_layers num_layers n_layer n_layers num_decoder_layers encoder_layers "
    "decoder_layers num_key_value_heads",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads "
    "decoder_attention_heads rotary_dim",
    8: "head_dim d_kv",
    16: "embedding_size",
    LENGTH - 2: "sliding_window",  # Shorter, it would hide whole rows, which float64 turns to NaN.
    WIDTH: "hidden_size d_model n_embd dim word_embed_proj_dim pooler_hidden_size",
    64: "intermediate_size d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim "
    "max_position_embeddings n_positions",
    VOCABULARY: "vocab_size",
    1: "pad_token_id bos_token_id eos_token_id",
}


def small_configuration(model_type: str) -> Any:
    usual = transformers.AutoConfig.for_model(model_type).to_dict()
    changes: dict[str, Any] = {name: 0.0 for name in usual if "drop" in name and usual[name]}
    for size, names in SMALL_SIZES.items():
        changes |= {name: size for name in names.split() if name in usual}
    configuration = transformers.AutoConfig.for_model(model_type, **changes)
    configuration.use_cache = False
    return configuration


def transformers_case(model_type: str) -> Case:
    """A language model, with padding masks."""
    configuration = small_configuration(model_type)
    inputs = {"input_ids": tokens(), "attention_mask": padding_mask()}
    task: Any = transformers.AutoModelForCausalLM
    if configuration.is_encoder_decoder:
        task = transformers.AutoModelForSeq2SeqLM
        inputs["decoder_input_ids"] = tokens(LENGTH - 3)
    elif model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        task = transformers.AutoModelForMaskedLM
    return Case(Logits(task.from_config(configuration), list(inputs)), list(inputs.values()))


def switch_off_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout | torchvision.ops.StochasticDepth):
            module.p = 0.0
        for rate in ("drop_prob", "drop_rate", "dropout", "attention_dropout"):
            if isinstance(getattr(module, rate, None), float):
                setattr(module, rate, 0.0)


def build(name: str) -> Case:
    """An image model's name may end in @SIDE."""
    makers: dict[str, Callable[..., Case]] = {
        "torchvision": torchvision_case,
        "timm": timm_case,
        "transformers": transformers_case,
    }
    library, _, rest = name.partition(":")
    model, *side = rest.split("@")
    case = makers[library](model, *map(int, side)) if rest else OWN[name]()
    switch_off_dropout(case.model)
    return case
