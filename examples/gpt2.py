"""Continues a text with GPT-2, one call of gpt2.tc for each token."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tc
from examples.weights import Checkpoint, Weights, configuration, resident, stack, tokenizer

MODEL = "distilbert/distilgpt2"
PROMPT = "The best way to make a program fast is"
PROGRAM = tc.load(Path(__file__).with_suffix(".tc"))
CACHE_PAGE = 256  # tokens; so that most requests have one shape of cache, and share the kernels for a token
LAYER_PARTS = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")


class Gpt2:
    def __init__(self, weights: Weights, layers: int, heads: int, backend: str | None = None) -> None:
        arrays = {"wte": weights["wte.weight"], "wpe": weights["wpe.weight"]}
        for kind in ("weight", "bias"):
            arrays[f"ln_f_{kind}"] = weights[f"ln_f.{kind}"]
            for part in LAYER_PARTS:
                names = [f"h.{n}.{part}.{kind}" for n in range(layers)]
                arrays[f"{part.replace('.', '_')}_{kind}"] = stack(weights, names)
        self.weights = {name: resident(array, backend) for name, array in arrays.items()}
        self.layers, self.heads, self.backend = layers, heads, backend

    @classmethod
    def load(cls, model: str = MODEL, backend: str | None = None, layers: int | None = None) -> "Gpt2":
        """With `layers`, only the first so many."""
        settings = configuration(model)
        return cls(Checkpoint(model, "transformer."), layers or settings["n_layer"], settings["n_head"], backend)

    def empty_cache(self, length: int) -> list[Any]:
        """Keys and values, with room for `length` tokens at least."""
        positions = self.weights["wpe"]
        if length > len(positions):
            raise ValueError(f"the model holds {len(positions)} tokens, not {length}")
        room = min(length + -length % CACHE_PAGE, len(positions))
        shape = (self.layers, self.heads, room, positions.shape[1] // self.heads)
        return [resident(np.zeros(shape, positions.dtype), self.backend) for _ in range(2)]

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[tuple[int, Any]]:
        """The likeliest next token with its logits, `count` times. Only the first two compile anything."""
        if not prompt:
            raise ValueError("the prompt is empty")
        cache = self.empty_cache(len(prompt) + count)
        tokens, position = resident(np.array(prompt, np.int64), self.backend), 0
        for _ in range(count):
            logits, best = PROGRAM.gpt2(tokens, position, *cache, **self.weights, backend=self.backend)
            tokens, position = best.reshape(1), position + len(tokens)
            yield int(best), logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=20, help="how many to add")
    parser.add_argument("--model", default=MODEL, help="a GPT-2 on the Hugging Face hub, or its folder")
    parser.add_argument("--backend", choices=["cpu", "cuda", "simulator", "reference"])
    args = parser.parse_args()

    from tokenizers.decoders import DecodeStream

    try:
        words, stream = tokenizer(args.model), DecodeStream(skip_special_tokens=False)
        model = Gpt2.load(args.model, args.backend)
        print(args.prompt, end="", flush=True)
        for token, _ in model.generate(words.encode(args.prompt).ids, args.tokens):
            print(stream.step(words, token) or "", end="", flush=True)  # a character can span tokens
    except (OSError, ValueError, tc.BackendError) as error:
        parser.exit(1, f"\n{error}\n")
    print()


if __name__ == "__main__":
    main()
