"""Importing this registers tc's operators with PyTorch, so that a program saved by `torch.export` can be loaded."""

from tc.api import torch_operator  # noqa: F401
