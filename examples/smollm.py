"""Serves SmolLM2, or another Llama with tied embeddings: one call of smollm.tc for each token of a whole batch."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # gives NumPy the bfloat16 of the published weights
import numpy as np

import tc
from examples.weights import Checkpoint, Weights, configuration, resident, stack

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROGRAM = tc.load(Path(__file__).with_suffix(".tc"))
CHUNK = 256  # tokens of a prompt that one call reads, which bounds its scratch
SMALLEST_CACHE = 512  # tokens; a cache doubles when it is full
MATRICES = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gated": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}


@dataclass(frozen=True)
class Sampling:
    """The default takes the likeliest token."""

    seed: int = 0
    temperature: float = 1.0
    top_k: int = 1
    top_p: float = 1.0


def settings_of(model: str) -> dict[str, Any]:
    settings = configuration(model)
    rotary = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    is_plain = rotary.get("rope_type", "default") == "default" and not settings.get("attention_bias")
    if settings.get("model_type") != "llama" or not settings.get("tie_word_embeddings") or not is_plain:
        raise ValueError(f"{model} is not a Llama with tied embeddings, no biases and plain rotary positions")
    return {**settings, **rotary}


def _stored(matrices: Iterator[np.ndarray], count: int, eight_bits: bool) -> tuple[np.ndarray, np.ndarray]:
    """Stacked one at a time, with a scale for each row."""
    for n, matrix in enumerate(matrices):
        if n == 0:
            stacked = np.empty((count, *matrix.shape), np.int8 if eight_bits else matrix.dtype)
            scales = np.ones((count, len(matrix)), np.float32)
        if eight_bits:
            scales[n] = np.maximum(np.abs(matrix).max(1).astype(np.float32) / 127, 1e-30)
            matrix = tc.stdlib.quantize_per_channel(matrix, scales[n], np.zeros(len(matrix), np.int32))
        stacked[n] = matrix
    return stacked, scales


class SmolLm:
    def __init__(self, model: str = MODEL, backend: str | None = None, eight_bits: bool = False) -> None:
        self.settings, self.backend = settings_of(model), backend
        arrays = self._arranged(Checkpoint(model, "model."), self.settings["num_hidden_layers"], eight_bits)
        self.weights = {name: resident(array, backend) for name, array in arrays.items()}
        # A processor multiplies in float whatever it reads, but tensor cores want 16 bits on both sides.
        self.dtype = arrays["final_norm"].dtype if backend == "cuda" else np.dtype(np.float32)

    @staticmethod
    def _arranged(weights: Weights, layers: int, eight_bits: bool) -> dict[str, np.ndarray]:
        arrays = {"final_norm": weights["norm.weight"]}
        for name, part in (("attention_norm", "input_layernorm"), ("perceptron_norm", "post_attention_layernorm")):
            arrays[name] = stack(weights, [f"layers.{n}.{part}.weight" for n in range(layers)])
        table, scale = _stored(iter([weights["embed_tokens.weight"]]), 1, eight_bits)
        arrays |= {"table": table[0], "table_scale": scale[0]}
        for name, parts in MATRICES.items():
            joined = (np.concatenate([weights[f"layers.{n}.{p}.weight"] for p in parts]) for n in range(layers))
            arrays[name], arrays[f"{name}_scale"] = _stored(joined, layers, eight_bits)
        for name in ("gated", "gated_scale"):
            arrays[name] = arrays[name].reshape(layers, 2, -1, *arrays[name].shape[2:])
        return arrays

    def generate(self, prompts: Sequence[Sequence[int]], count: int, sampling: Sampling = Sampling()) -> Iterator[Any]:
        """The next token of each prompt, `count` times."""
        if not prompts or not all(prompts):
            raise ValueError("a prompt is empty")
        longest = max(map(len, prompts))
        padded = np.array([[0] * (longest - len(prompt)) + list(prompt) for prompt in prompts], np.int64)
        return Session(self, [longest - len(prompt) for prompt in prompts], sampling).generate(padded, count)


class Session:
    """The cache of a batch of sequences, which start at `first`."""

    def __init__(self, model: SmolLm, first: Sequence[int] = (0,), sampling: Sampling = Sampling()) -> None:
        self.model, self.length, settings = model, 0, model.settings
        self._clock, self._first = (resident(np.array(n, np.int32), model.backend) for n in ([0], first))
        width = settings["hidden_size"] // settings["num_attention_heads"]
        shape = (settings["num_hidden_layers"], len(first), settings["num_key_value_heads"], 0, width)
        self._cache = [resident(np.zeros(shape, model.dtype), model.backend) for _ in range(2)]
        constants = {"eps": settings["rms_norm_eps"], "theta": settings["rope_theta"], **asdict(sampling)}
        self._advance = functools.partial(PROGRAM.advance, **model.weights, **constants, backend=model.backend)
        self._replay: Callable[[Any], tuple[Any, Any]] | None = None

    def read(self, tokens: Any) -> tuple[Any, Any]:
        """Adds a batch of tokens, and returns the logits of the next ones, and those that were drawn."""
        self._make_room(self.length + tokens.shape[1])
        if self.model.backend == "cuda" and tokens.shape[1] == 1 and self._replay:
            results = self._replay(tokens)
        else:
            results = self._advance(tokens, self._clock, self._first, *self._cache)
            if self.model.backend == "cuda" and tokens.shape[1] == 1:
                self._replay = self._captured(tokens)
        self.length += tokens.shape[1]
        return results

    def generate(self, tokens: np.ndarray, count: int) -> Iterator[list[int]]:
        """Reads a batch of prompts, and yields what follows. The last that it yields has not been read."""
        for start in range(0, tokens.shape[1], CHUNK):
            _, drawn = self.read(resident(tokens[:, start : start + CHUNK].copy(), self.model.backend))
        for left in reversed(range(count)):
            yield drawn.tolist()
            if left:
                _, drawn = self.read(drawn.reshape(-1, 1))

    def _make_room(self, length: int) -> None:
        limit, (*before, room, width) = self.model.settings["max_position_embeddings"], self._cache[0].shape
        if length > limit:
            raise ValueError(f"the model holds {limit} tokens, not {length}")
        for n, old in enumerate(self._cache if length > room else ()):
            larger = min(limit, max(SMALLEST_CACHE, 1 << (length - 1).bit_length()))
            self._cache[n] = resident(np.zeros((*before, larger, width), old.dtype), self.model.backend)
            self._cache[n][..., :room, :], self._replay = old, None

    def _captured(self, example: Any) -> Callable[[Any], tuple[Any, Any]]:
        """A step as a CUDA graph. The clock is on the device, so each replay goes on from the last."""
        import cupy

        tokens, stream = cupy.empty_like(example), cupy.cuda.Stream(non_blocking=True)
        with stream:
            stream.begin_capture()
            results = self._advance(tokens, self._clock, self._first, *self._cache, unchecked=True)
            graph = stream.end_capture()

        def replay(given: Any) -> tuple[Any, Any]:
            tokens[...] = given
            graph.launch()
            return results

        return replay
