"""Fine-tunes SmolLM2 with low-rank adapters under PyTorch, in TC and in `transformers`, and plots both losses.

By default it learns to say what the defs of tc's standard library do.
"""

import argparse
import itertools
import json
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import ml_dtypes  # noqa: F401  # gives NumPy the bfloat16 of the published weights
import numpy as np
import torch

import tc
from examples.chat import turn
from examples.smollm import MODEL, settings_of
from examples.weights import Checkpoint, tokenizer

PROGRAM = tc.load(Path(__file__).with_suffix(".tc"))
RANK, DROPOUT, BATCH, RATE = 8, 0.05, 4, 2e-3
IGNORED = -100  # the target of a prompt's token, or of padding
PARTS = ("input_layernorm", *(f"self_attn.{name}_proj" for name in "qkvo"), "post_attention_layernorm")
PARTS += tuple(f"mlp.{name}_proj" for name in ("gate", "up", "down"))

Batch = tuple[torch.Tensor, torch.Tensor]  # tokens, and the target at each
Adapters = list[list[torch.Tensor]]  # for each layer, A and B of its queries and then of its values
Loss = Callable[[Batch, int], torch.Tensor]


def conversations(path: Path | None) -> list[tuple[str, str]]:
    if path is None:
        return [(f"What does tc's {name} do?", " ".join(tc.stdlib[name].__doc__.split())) for name in tc.stdlib]
    lines = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
    if not lines or not all(isinstance(line, dict) and {"prompt", "answer"} <= line.keys() for line in lines):
        raise ValueError(f'each line of {path} must be like {{"prompt": "...", "answer": "..."}}')
    return [(line["prompt"], line["answer"]) for line in lines]


def batches(model: str, pairs: Sequence[tuple[str, str]]) -> Iterator[Batch]:
    """Each is as long as its longest conversation."""
    words, rng = tokenizer(model), random.Random(0)
    while True:
        chosen = [[words.encode(t).ids for t in (turn(q), f"{a}<|im_end|>")] for q, a in rng.choices(pairs, k=BATCH)]
        tokens = [torch.tensor((prompt + answer)[:-1]) for prompt, answer in chosen]
        targets = [torch.tensor([IGNORED] * (len(prompt) - 1) + answer) for prompt, answer in chosen]
        yield tuple(torch.nn.utils.rnn.pad_sequence(own, True, pad) for own, pad in ((tokens, 0), (targets, IGNORED)))


def new_adapters(model: str, device: str) -> Adapters:
    settings, generator = settings_of(model), torch.Generator().manual_seed(0)
    width = settings["hidden_size"]
    narrow = width // settings["num_attention_heads"] * settings["num_key_value_heads"]

    def pair(outputs: int) -> list[torch.Tensor]:
        return [torch.randn(RANK, width, generator=generator) / width**0.5, torch.zeros(outputs, RANK)]

    layers = (pair(width) + pair(narrow) for _ in range(settings["num_hidden_layers"]))
    return [[tensor.to(device).requires_grad_() for tensor in layer] for layer in layers]


def in_tc(model: str, adapters: Adapters, rate: float = DROPOUT) -> Loss:
    settings, checkpoint, device = settings_of(model), Checkpoint(model, "model."), adapters[0][0].device

    def weight(name: str) -> torch.Tensor:
        array = checkpoint[f"{name}.weight"]
        return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name)).to(device)

    table, norm, eps = weight("embed_tokens"), weight("norm"), settings["rms_norm_eps"]
    layers = [[weight(f"layers.{n}.{part}") for part in PARTS] for n in range(len(adapters))]
    fixed = settings["num_attention_heads"], eps, float(settings["rope_theta"])

    def loss(batch: Batch, step: int) -> torch.Tensor:
        x, kept = table[batch[0]], batch[1] != IGNORED
        for n, (frozen, own) in enumerate(zip(layers, adapters)):
            x = PROGRAM.layer(x, *frozen, *own, *fixed, step * len(layers) + n, rate)
        return PROGRAM.loss(x[kept], norm, table, batch[1][kept], eps)

    return loss


def in_pytorch(model: str, adapters: Adapters, rate: float = DROPOUT) -> Loss:
    from transformers import LlamaForCausalLM, logging

    logging.disable_progress_bar()
    network = LlamaForCausalLM.from_pretrained(model, dtype="auto").requires_grad_(False).to(adapters[0][0].device)

    def adapt(projection: torch.nn.Module, a: torch.Tensor, b: torch.Tensor) -> None:
        projection.register_forward_hook(lambda _, x, y: y + torch.nn.functional.dropout(x[0], rate) @ a.T @ b.T)

    for layer, own in zip(network.model.layers, adapters):
        adapt(layer.self_attn.q_proj, *own[:2])
        adapt(layer.self_attn.v_proj, *own[2:])

    def loss(batch: Batch, step: int) -> torch.Tensor:
        x, kept = network.model(batch[0], use_cache=False).last_hidden_state, batch[1] != IGNORED
        return torch.nn.functional.cross_entropy(network.lm_head(x[kept]), batch[1][kept])

    return loss


def train(loss: Loss, adapters: Adapters, data: Iterator[Batch]) -> Iterator[float]:
    """Yields each step's loss."""
    optimiser, device = torch.optim.AdamW(itertools.chain(*adapters), RATE), adapters[0][0].device
    for step, batch in enumerate(data):
        with torch.autocast(device.type, torch.bfloat16):
            value = loss((batch[0].to(device), batch[1].to(device)), step)
        optimiser.zero_grad()
        value.backward()
        optimiser.step()
        yield value.item()


def plot(losses: dict[str, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(6, 3.2), layout="constrained").subplots()
    for (name, values), style in zip(losses.items(), ("-", "--")):
        axes.plot(range(1, len(values) + 1), values, style, label=name)
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()
    axes.figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help='JSON lines, each with a "prompt" and an "answer"')
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--model", default=MODEL, help="on the Hugging Face hub, or a folder")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--alone", action="store_true", help="do not train in transformers too")
    parser.add_argument("--out", type=Path, default=Path("build/finetune"), help="for the adapters and the plot")
    args = parser.parse_args()
    losses: dict[str, list[float]] = {}
    try:
        pairs = conversations(args.data)
        args.out.mkdir(parents=True, exist_ok=True)
        for name, build in [("tc", in_tc), ("PyTorch", in_pytorch)][: 2 - args.alone]:
            adapters, start = new_adapters(args.model, args.device), time.perf_counter()
            for value in itertools.islice(
                train(build(args.model, adapters), adapters, batches(args.model, pairs)), args.steps
            ):
                losses.setdefault(name, []).append(value)
                taken, start = time.perf_counter() - start, time.perf_counter()
                print(f"{name} {len(losses[name]):4}/{args.steps}: loss {value:.3f}, {taken:.2f} s", file=sys.stderr)
            torch.save(adapters, args.out / f"{name}.pt")
    except (OSError, ValueError, tc.Error) as error:
        parser.exit(1, f"{error}\n")
    plot(losses, args.out / "loss.png")
    print(f"The adapters and loss.png are in {args.out}")


if __name__ == "__main__":
    main()
