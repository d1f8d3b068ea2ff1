"""Names what a picture shows, with one call of resnet.tc."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import tc
from examples.weights import Checkpoint, Weights, configuration, resident, stack

MODEL = "timm/resnet18.a1_in1k"
CLASS_NAMES = "microsoft/resnet-50"  # its configuration lists ImageNet's classes, and timm's does not
PROGRAM = tc.load(Path(__file__).with_suffix(".tc"))
NORM_PARTS = ("running_mean", "running_var", "weight", "bias")


def arrange(weights: Weights) -> dict[str, np.ndarray]:
    """The arguments of `resnet18`, from tensors named as timm and torchvision name them."""

    def norm(name: str) -> np.ndarray:
        return stack(weights, [f"{name}.{part}" for part in NORM_PARTS])

    arrays = {"stem": weights["conv1.weight"], "stem_norm": norm("bn1")}
    for n in range(1, 5):
        first, *rest = (f"layer{n}.{block}.conv{k}.weight" for block in (0, 1) for k in (1, 2))
        norms = [f"layer{n}.{block}.bn{k}" for block in (0, 1) for k in (1, 2)]
        if n > 1:
            arrays[f"down{n}"] = weights[f"layer{n}.0.downsample.0.weight"]
            norms.append(f"layer{n}.0.downsample.1")
        arrays[f"first{n}"], arrays[f"rest{n}"] = weights[first], stack(weights, rest)
        arrays[f"norms{n}"] = np.stack([norm(name) for name in norms])
    return arrays | {"fc_weight": weights["fc.weight"], "fc_bias": weights["fc.bias"]}


class ResNet18:
    def __init__(self, weights: Weights, backend: str | None = None) -> None:
        self.weights = {name: resident(array, backend) for name, array in arrange(weights).items()}
        self.backend = backend

    def __call__(self, images: np.ndarray) -> Any:
        return PROGRAM.resnet18(resident(images, self.backend), **self.weights, backend=self.backend)

    def first_block(self, x: np.ndarray) -> Any:
        x, weights = resident(x, self.backend), self.weights
        return PROGRAM.block(x, x, weights["first1"], weights["rest1"][0], weights["norms1"][:2], backend=self.backend)


def read_picture(path: Path, settings: dict[str, Any]) -> np.ndarray:
    """Its central square as a batch of one, scaled and normalised as the model was trained."""
    from PIL import Image, ImageOps  # the model itself runs without it

    with Image.open(path) as picture:
        upright = ImageOps.exif_transpose(picture).convert("RGB")
    square = ImageOps.fit(upright, settings["input_size"][1:], bleed=(1 - settings["crop_pct"]) / 2)
    pixels = (np.asarray(square) / 255 - settings["mean"]) / settings["std"]
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--model", default=MODEL, help="a timm ResNet-18 on the Hugging Face hub, or its folder")
    parser.add_argument("--backend", choices=["cpu", "cuda", "simulator", "reference"])
    args = parser.parse_args()

    try:
        image = read_picture(args.picture, configuration(args.model)["pretrained_cfg"])
        logits = ResNet18(Checkpoint(args.model), args.backend)(image)
    except (OSError, tc.BackendError) as error:
        parser.exit(1, f"{error}\n")
    chances = tc.stdlib.softmax(logits[0], backend=args.backend).tolist()
    names = configuration(CLASS_NAMES)["id2label"]
    for n in np.argsort(chances)[::-1][:5]:
        print(f"{chances[n]:6.1%}  {names[str(n)]}")


if __name__ == "__main__":
    main()
