"""ResNet-18 in PyTorch, to check resnet.tc against. Tensors are named as timm and torchvision name them."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

Weights = Mapping[str, Tensor]


def conv_norm(x: Tensor, weights: Weights, conv: str, norm: str, stride: int = 1) -> Tensor:
    filters = weights[f"{conv}.weight"]
    x = F.conv2d(x, filters, stride=stride, padding=filters.shape[-1] // 2)
    return F.batch_norm(x, *(weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")))


def block(x: Tensor, weights: Weights, name: str, stride: int = 1) -> Tensor:
    y = conv_norm(x, weights, f"{name}.conv1", f"{name}.bn1", stride).relu_()
    y = conv_norm(y, weights, f"{name}.conv2", f"{name}.bn2")
    if stride > 1:
        x = conv_norm(x, weights, f"{name}.downsample.0", f"{name}.downsample.1", stride)
    return y.add_(x).relu_()


def resnet18(images: Tensor, weights: Weights) -> Tensor:
    x = F.max_pool2d(conv_norm(images, weights, "conv1", "bn1", 2).relu_(), 3, 2, 1)
    for n in range(1, 5):
        x = block(x, weights, f"layer{n}.0", 1 if n == 1 else 2)
        x = block(x, weights, f"layer{n}.1")
    return F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])
