"""Writes a trainable ONNX file of a torchvision, timm or Hugging Face model."""

import argparse
import sys
from pathlib import Path

import torch

from lockstep.errors import InputError
from lockstep.export import catalogs, export_module

EXAMPLES = """examples:
  python -m lockstep.export resnet18 --pretrained --classes 10 -o resnet18.onnx
  python -m lockstep.export timm:convnext_tiny -o convnext.onnx
  python -m lockstep.export distilbert/distilgpt2 -o gpt.onnx
"""


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m lockstep.export",
        description=__doc__,
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("model", help="a name, which may begin with torchvision:, timm: or hf:")
    add("-o", "--out", type=Path, required=True, metavar="FILE.onnx")
    add("--classes", type=positive, metavar="N", help="give it a new head, if its own has others")
    add(
        "--pretrained",
        action=argparse.BooleanOptionalAction,
        help="download its weights; the default only for Hugging Face",
    )
    add("--image-size", type=positive, metavar="N", help="by default, the model's own")
    add("--task", choices=catalogs.TASKS, help="for Hugging Face; by default, the model's own")
    add("--seed", type=int, default=0, metavar="N", help="for the weights that are new")
    return parser.parse_args()


def describe(built: catalogs.Built, path: Path) -> None:
    count = sum(parameter.numel() for parameter in built.module.parameters())
    print(f"{path}: {count:,} parameters, {'pretrained' if built.pretrained else 'random'}")
    for name, example in built.example.items():
        dims = ["length"] if built.is_text else map(str, example.shape[1:])
        print(f"input {name}: [batch, {', '.join(dims)}]")
    if built.pretrained and built.pixel_mean:
        normalization = catalogs.NORMALIZATION_OF_MEAN.get(tuple(built.pixel_mean))
        advice = f"--normalize {normalization}" if normalization else "which --normalize lacks"
        print(f"its images had the mean {list(built.pixel_mean)}: {advice}")


def try_example(built: catalogs.Built) -> None:
    try:
        with torch.no_grad():
            built.module.eval()(next(iter(built.example.values())))
    except (AssertionError, RuntimeError, ValueError) as error:
        raise InputError(f"the model does not take this --image-size: {error}") from None


def export(arguments: argparse.Namespace) -> None:
    if not arguments.out.parent.is_dir():
        raise InputError(f"there is no folder {arguments.out.parent}")
    catalog, name = catalogs.split_name(arguments.model)
    if arguments.task and catalog != "hf":
        raise InputError("--task is for Hugging Face models")
    torch.manual_seed(arguments.seed)
    request = catalogs.Request(
        name, arguments.classes, arguments.pretrained, arguments.image_size, arguments.task
    )
    built = catalogs.CATALOGS[catalog](request)
    if arguments.image_size:
        try_example(built)
    export_module(built.module, built.example, arguments.out, dynamic_sequence=built.is_text)
    describe(built, arguments.out)


if __name__ == "__main__":
    try:
        export(parse_arguments())
    except (InputError, OSError) as error:  # A failed download is an OSError.
        print(f"lockstep.export: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
