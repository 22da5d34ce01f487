"""Models as users bring them, from torchvision, timm and transformers, with their own dropout.

Each is timed at a small and a large batch, as NAME@small and NAME@large.
"""

from dataclasses import replace
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

from workloads import Workload, conv_bn

VOCABULARY = 8000


class Logits(nn.Module):
    """Token 0 is padding."""

    def __init__(self, model: nn.Module, masks: bool) -> None:
        super().__init__()
        self.model, self.masks = model, masks

    def forward(self, ids: Tensor) -> Tensor:
        mask = (ids != 0).long() if self.masks else None
        logits: Tensor = self.model(input_ids=ids, attention_mask=mask).logits
        return logits


def transformer(task: Any, kind: str, masks: bool, **sizes: int) -> nn.Module:
    sizes |= {"hidden_size": 384, "num_attention_heads": 6, "num_hidden_layers": 4}
    configuration = transformers.AutoConfig.for_model(
        kind, vocab_size=VOCABULARY, use_cache=False, **sizes
    )
    return Logits(task.from_config(configuration), masks)


def bert() -> nn.Module:
    task = transformers.AutoModelForSequenceClassification
    return transformer(task, "bert", True, intermediate_size=1536)


def llama() -> nn.Module:
    task = transformers.AutoModelForCausalLM
    return transformer(task, "llama", False, intermediate_size=1024, num_key_value_heads=2)


def padded_tokens(rows: int) -> tuple[Tensor, Tensor]:
    real = torch.arange(128) < torch.randint(32, 129, (rows, 1))
    return torch.randint(1, VOCABULARY, (rows, 128)) * real, torch.randint(2, (rows,))


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 128)
        self.layers = nn.LSTM(128, 256, num_layers=2, batch_first=True)
        self.head = nn.Linear(256, 2)

    def forward(self, ids: Tensor) -> Tensor:
        scores: Tensor = self.head(self.layers(self.embedding(ids))[0].mean(1))
        return scores


def twice(channels_in: int, channels: int) -> nn.Module:
    first, second = conv_bn(channels_in, channels, 3), conv_bn(channels, channels, 3)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = (32, 64, 128)
        self.down = nn.ModuleList(twice(c // 2 if c > 32 else 3, c) for c in widths)
        self.bottom = twice(128, 256)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * c, c, 2, 2) for c in widths[::-1])
        self.up = nn.ModuleList(twice(2 * c, c) for c in widths[::-1])
        self.head = nn.Conv2d(32, 8, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([skips.pop(), grow(x)], 1))
        scores: Tensor = self.head(x).flatten(2).transpose(1, 2)
        return scores


def segmented_images(rows: int) -> tuple[Tensor, Tensor]:
    return torch.randn(rows, 3, 96, 96), torch.randint(8, (rows, 96 * 96))


class Dlrm(nn.Module):
    """A row holds 13 dense features, and then 4 ids for each of 8 tables."""

    def __init__(self, table_rows: int = 20000) -> None:
        super().__init__()
        self.bottom = nn.Sequential(nn.Linear(13, 512), nn.ReLU(), nn.Linear(512, 64), nn.ReLU())
        self.bags = nn.ModuleList(nn.EmbeddingBag(table_rows, 64, mode="sum") for _ in range(8))
        self.top = nn.Sequential(
            nn.Linear(64 + 81, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 2)
        )

    def forward(self, x: Tensor) -> Tensor:
        dense, ids = self.bottom(x[:, :13]), x[:, 13:].long().reshape(-1, 8, 4)
        bags = (bag(ids[:, i]).to(dense.dtype) for i, bag in enumerate(self.bags))
        features = torch.stack([dense, *bags], 1)
        pairs = (features @ features.transpose(1, 2)).flatten(1)
        scores: Tensor = self.top(torch.cat([dense, pairs], 1))
        return scores


def clicks(rows: int, table_rows: int = 20000) -> tuple[Tensor, Tensor]:
    x = torch.cat([torch.randn(rows, 13), torch.randint(table_rows, (rows, 32))], 1)
    return x, torch.randint(2, (rows,))


class Gru(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 96)
        self.layer = nn.GRU(96, 192, batch_first=True, bidirectional=True)
        self.head = nn.Linear(384, 2)

    def forward(self, ids: Tensor) -> Tensor:
        scores: Tensor = self.head(self.layer(self.embedding(ids))[0].amax(1))
        return scores


def waveform_net() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv1d(1, 64, 80, stride=4), nn.GELU()]
    for width in (64, 128, 256):
        layers += [nn.Conv1d(width, 2 * width, 5, padding=2), nn.GroupNorm(8, 2 * width)]
        layers += [nn.GELU(), nn.MaxPool1d(4)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(512, 35))


def images(build: Any, side: int, optimizer: str) -> Workload:
    return Workload(build, (3, side, side), 1000, 4, 256, optimizer)


SMALL = {
    "mobilenet_v3": images(torchvision.models.mobilenet_v3_large, 160, "sgd"),
    "efficientnet": images(torchvision.models.efficientnet_b0, 128, "sgd"),
    "convnext": images(lambda: timm.create_model("convnext_atto"), 128, "adamw"),
    "vit": images(lambda: timm.create_model("vit_tiny_patch16_224", img_size=160), 160, "adamw"),
    "bert": Workload(bert, (128,), 2, 2, 256, "adamw", draw=padded_tokens),
    "llama": Workload(llama, (256,), VOCABULARY, 1, 64, "adamw", tokens=True),
    "lstm": Workload(Lstm, (128,), 2, 8, 512, "adamw", draw=padded_tokens),
    "unet": Workload(UNet, (3, 96, 96), 8, 1, 128, "adamw", draw=segmented_images),
    "dlrm": Workload(Dlrm, (45,), 2, 256, 16384, "sgd", draw=clicks),
    "densenet": images(torchvision.models.densenet121, 96, "sgd"),
    "regnet": images(torchvision.models.regnet_y_800mf, 128, "sgd"),
    "shufflenet": images(torchvision.models.shufflenet_v2_x1_0, 160, "sgd"),
    "squeezenet": images(torchvision.models.squeezenet1_1, 160, "sgd"),
    "swin": images(
        lambda: timm.create_model("swin_tiny_patch4_window7_224", img_size=112), 112, "adamw"
    ),
    "mixer": images(lambda: timm.create_model("mixer_s16_224", img_size=128), 128, "adamw"),
    "gru": Workload(Gru, (128,), 2, 8, 512, "adamw", draw=padded_tokens),
    "waveform": Workload(waveform_net, (1, 8000), 35, 4, 256, "adamw"),
}
WIDE = {
    f"{name}@{size}": replace(work, rank_batch=factor * work.rank_batch)
    for name, work in SMALL.items()
    for size, factor in (("small", 1), ("large", 8))
}
