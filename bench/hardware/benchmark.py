"""The benchmark, at its GPU sizes."""

from __future__ import annotations

import tempfile
from multiprocessing.connection import Connection

import torch

from bench import measure


def work(channel: Connection) -> None:
    if not torch.cuda.is_available():
        raise RuntimeError(f"PyTorch {torch.__version__} sees no GPU; the benchmark needs its CUDA build")
    measure.work(channel, "cuda", 0.3, ["compiled"], tempfile.mkdtemp(prefix="tc-bench-"))
