"""Published weights, from the Hugging Face hub or from a folder."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

import tc

Weights = Mapping[str, np.ndarray]


def fetch(model: str, filename: str) -> Path:
    """`model` is a folder, or a name on the hub. The hub's files download once, with a progress bar."""
    if Path(model).is_dir():
        return Path(model, filename)
    from huggingface_hub import hf_hub_download  # a folder needs no hub

    return Path(hf_hub_download(model, filename))


def configuration(model: str) -> dict[str, Any]:
    return json.loads(fetch(model, "config.json").read_text(encoding="utf-8"))


def tokenizer(model: str) -> Any:
    from tokenizers import Tokenizer  # the model itself runs without it

    return Tokenizer.from_str(fetch(model, "tokenizer.json").read_text(encoding="utf-8"))


class Checkpoint(Weights):
    """Reads each tensor when it is asked for. Mapping the file instead would count it twice in memory."""

    def __init__(self, model: str, prefix: str = "") -> None:
        self._file = safe_open(fetch(model, "model.safetensors"), "numpy", backend="pread")
        stored = self._file.keys()
        self._names = {name.removeprefix(prefix): name for name in stored}

    def __getitem__(self, name: str) -> np.ndarray:
        return self._file.get_tensor(self._names[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def stack(weights: Weights, names: Sequence[str]) -> np.ndarray:
    """Tensors of one shape along a new first axis, read one at a time."""
    first = weights[names[0]]
    return np.fromiter((weights[name] for name in names), (first.dtype, first.shape), len(names))


def resident(array: np.ndarray, backend: str | None) -> Any:
    """On the GPU for the cuda back end, so that no call has to copy it there."""
    if backend != "cuda":
        return array
    tc.stdlib.relu(np.zeros(1, np.float32), backend="cuda")  # with no GPU or no CuPy, raises the remedy
    import cupy

    return cupy.asarray(array)
