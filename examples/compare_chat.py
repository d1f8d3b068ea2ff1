"""Checks and measures SmolLM2's serving and fine-tuning beside `transformers`, each side in a fresh process."""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from examples.chat import turn
from examples.compare import alone, peak_bytes
from examples.smollm import MODEL, SmolLm
from examples.weights import fetch, tokenizer

PROMPTS, TOKENS, STEPS = 20, 64, 20
_TOPICS = ("rain", "the printing press", "how bees find flowers", "a long walk by the sea", "why bread rises")


class Run(NamedTuple):
    values: list[Any]
    seconds: list[float]  # for each of them
    peak: int


def prompts() -> list[list[int]]:
    """No two have the same length."""
    words = tokenizer(MODEL)
    questions = (f"Tell me {'a lot ' * (2 * n)}about {_TOPICS[n % len(_TOPICS)]}." for n in range(10 * PROMPTS))
    by_length = {len(ids): ids for ids in (words.encode(turn(question)).ids for question in questions)}
    return list(by_length.values())[:PROMPTS]


def timed(start: Callable[..., Iterator[Any]], *args: Any) -> Run:
    """`start` loads the model, which is not timed."""
    values, seconds, steps = [], [], start(*args)
    before = time.perf_counter()
    for value in steps:
        values.append(value)
        seconds.append(time.perf_counter() - before)
        before = time.perf_counter()
    return Run(values, seconds, peak_bytes())


def served_by_tc(count: int = PROMPTS, eight_bits: bool = False) -> Iterator[int]:
    model = SmolLm(eight_bits=eight_bits)
    return (token for prompt in prompts()[:count] for (token,) in model.generate([prompt], TOKENS))


def served_by_transformers() -> Iterator[int]:
    import torch
    from transformers import LlamaForCausalLM, logging

    logging.disable_progress_bar()
    model = LlamaForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()

    @torch.inference_mode()
    def answer(prompt: list[int]) -> Iterator[int]:
        tokens, cache = torch.tensor([prompt]), None
        for _ in range(TOKENS):
            output = model(tokens, cache=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.cache
            yield int(tokens)

    return itertools.chain.from_iterable(map(answer, prompts()))


def tuned(side: str) -> Iterator[float]:
    """Two epochs. In the first, tc compiles, and checks and differentiates the program for each new length."""
    import torch

    from examples import finetune

    torch.manual_seed(0)
    adapters, data = finetune.new_adapters(MODEL, "cpu"), finetune.batches(MODEL, finetune.conversations(None))
    epoch = list(itertools.islice(data, STEPS))
    return finetune.train(getattr(finetune, side)(MODEL, adapters), adapters, iter(2 * epoch))


def check_serving() -> Iterator[tuple[bool, str]]:
    def files() -> set[Path]:
        return set(Path(os.environ["TC_CACHE_DIR"]).rglob("*"))

    ours, theirs, built = alone(timed, served_by_tc), alone(timed, served_by_transformers), files()
    again, is_cached = alone(timed, served_by_tc), files() == built
    same = (np.reshape(ours.values, (-1, TOKENS)) == np.reshape(theirs.values, (-1, TOKENS))).all(1)
    yield same[:5].all(), f"{same.sum()} of {PROMPTS} prompts get the same {TOKENS} greedy tokens"
    a, b, narrow = (statistics.median(run.seconds) * 1e3 for run in (ours, theirs, alone(timed, served_by_tc, 3, True)))
    yield 2 * a <= b, f"a token takes {a:.1f} ms against {b:.1f}, or {narrow:.1f} with 8-bit weights"
    yield ours.peak <= theirs.peak, f"peak memory is {ours.peak >> 20} MiB against {theirs.peak >> 20}"
    a, b = sum(ours.seconds), sum(theirs.seconds)
    yield a < b, f"all take {a:.1f} s from an empty cache, against {b:.1f}"
    yield is_cached, f"a second process compiles nothing, and takes {sum(again.seconds):.1f} s"


def check_tuning() -> Iterator[tuple[bool, str]]:
    ours, theirs = (alone(timed, tuned, side) for side in ("in_tc", "in_pytorch"))
    gap = np.abs(np.divide(ours.values, theirs.values) - 1).max()
    yield (
        gap < 0.03,
        f"the loss falls from {ours.values[0]:.2f} to {ours.values[-1]:.2f}, within {gap:.1%} of PyTorch's",
    )
    a, b = (statistics.fmean(run.seconds[STEPS:]) for run in (ours, theirs))
    whole = f"the first epoch takes {sum(ours.seconds[:STEPS]):.0f} s against {sum(theirs.seconds[:STEPS]):.0f}"
    yield a <= b, f"a step of the second epoch takes {a:.2f} s against {b:.2f}; {whole}"
    yield ours.peak < theirs.peak, f"peak memory is {ours.peak >> 20} MiB against {theirs.peak >> 20}"


def main() -> int:
    checks = {"serving": check_serving, "tuning": check_tuning}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=checks)
    only, failures = parser.parse_args().only, 0
    fetch(MODEL, "model.safetensors")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TC_CACHE_DIR"] = cache
        for name in [only] if only else checks:
            print(f"\n{MODEL}, {name}")
            for passed, text in checks[name]():
                print(f"  {'ok' if passed else 'FAILED':<8}{text}", flush=True)
                failures += not passed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
