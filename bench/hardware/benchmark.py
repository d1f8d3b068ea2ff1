"""The benchmark, at its GPU sizes."""

from __future__ import annotations

import os
import tempfile
from multiprocessing.connection import Connection

import torch

from bench import measure


def work(channel: Connection) -> None:
    if not torch.cuda.is_available():
        raise RuntimeError(f"PyTorch {torch.__version__} sees no GPU; the benchmark needs its CUDA build")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool would start, and take the cores, during another's turn
    measure.work(channel, "cuda", 0.06, ["compiled"], tempfile.gettempdir())
