"""Checks GPT-2 and ResNet-18 against PyTorch on their published weights, and measures both on this CPU.

Each side of each model runs in a fresh process, so that the peak memory is its own and tc's cache starts empty.
That is why the frameworks are imported inside the functions.
"""

import argparse
import importlib
import itertools
import multiprocessing
import os
import re
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tc
from examples import gpt2, resnet
from examples.weights import Checkpoint, fetch, tokenizer

TOKENS = 20
IMAGES = 20
ROUNDS = 3  # after the first, which compiles
TOLERANCE = 1e-3
MOST_LAUNCHES = 8  # in a block of GPT-2

Clock = Callable[[], float]
Steps = Callable[[], Iterator[np.ndarray]]  # gives the logits of each token or image


@dataclass(frozen=True)
class Run:
    logits: np.ndarray
    cold: float  # seconds for the very first two steps, which compile
    first: float  # median seconds for the first step of a round, which for GPT-2 reads the whole prompt
    later: float  # median seconds for each later step
    peak: int  # bytes resident, at most
    growth: int  # of them, since the imports
    compiled_late: bool  # whether the cache grew after the second step


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def processor_time() -> float:
    """Seconds used by this process and by the compilers that it has run."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def measure(clock: Clock, load: Callable[[], Steps], *imports: str) -> Run:
    for name in imports:
        importlib.import_module(name)
    imported = peak_bytes()
    steps = load()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TC_CACHE_DIR"] = cache
        rounds, files = [], []
        for _ in range(1 + ROUNDS):
            logits, seconds, start = [], [], clock()
            for result in steps():
                seconds.append(clock() - start)
                logits.append(result)
                files.append(len(list(Path(cache).rglob("*"))))
                start = clock()
            rounds.append(seconds)
    return Run(
        logits=np.stack(logits),
        cold=sum(rounds[0][:2]),
        first=statistics.median(seconds[0] for seconds in rounds[1:]),
        later=statistics.median(step for seconds in rounds[1:] for step in seconds[1:]),
        peak=peak_bytes(),
        growth=peak_bytes() - imported,
        compiled_late=files[-1] > files[1],
    )


def prompt() -> list[int]:
    return tokenizer(gpt2.MODEL).encode(gpt2.PROMPT).ids


def images() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((IMAGES, 1, 3, 224, 224), np.float32)


def activations() -> np.ndarray:
    return np.random.default_rng(0).random((1, 64, 56, 56), np.float32)


def tc_gpt2(backend: str = "cpu", layers: int | None = None) -> Steps:
    model, tokens = gpt2.Gpt2.load(backend=backend, layers=layers), prompt()
    return lambda: (logits for _, logits in model.generate(tokens, TOKENS))


def torch_gpt2(**changes: int) -> Steps:
    import torch
    from transformers import GPT2LMHeadModel, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    model, start = GPT2LMHeadModel.from_pretrained(gpt2.MODEL, **changes).eval(), torch.tensor([prompt()])

    @torch.inference_mode()
    def steps() -> Iterator[np.ndarray]:
        tokens, cache = start, None
        for _ in range(TOKENS):
            output = model(tokens, cache=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.cache
            yield output.logits[0, 0].numpy()

    return steps


def tc_resnet() -> Steps:
    model, batches = resnet.ResNet18(Checkpoint(resnet.MODEL), "cpu"), images()
    return lambda: map(model, batches)


def torch_resnet() -> Steps:
    import torch

    from examples.torch_resnet import resnet18

    weights = {name: torch.from_numpy(array) for name, array in Checkpoint(resnet.MODEL).items()}
    batches = torch.from_numpy(images())
    return lambda: (resnet18(batch, weights).numpy() for batch in batches)


def simulated_gpt2_block() -> float:
    """The error of the model cut to one layer, reading the prompt and then one token."""
    pairs = zip(tc_gpt2("simulator", layers=1)(), torch_gpt2(n_layer=1)())
    return max(float(np.abs(ours - theirs).max()) for ours, theirs in itertools.islice(pairs, 2))


def simulated_resnet_block() -> float:
    import torch

    from examples.torch_resnet import block

    weights = Checkpoint(resnet.MODEL)
    theirs = block(torch.from_numpy(activations()), {n: torch.from_numpy(a) for n, a in weights.items()}, "layer1.0")
    return float(np.abs(resnet.ResNet18(weights, "simulator").first_block(activations()) - theirs.numpy()).max())


def assembled(function: tc.Function, *args: Any, **weights: Any) -> tc.Executable:
    """For sm_90, once every kernel has been through the assembler."""
    compiled = function.compile(*args, **weights, backend="cuda", arch="sm_90")
    if "bytes spilled" not in compiled.explain():
        raise tc.BackendError("compiling for sm_90 needs NVRTC; `tc doctor` says how to install it")
    return compiled


def block_launches(compiled: tc.Executable) -> int:
    """Those in the loop over layers, not counting the second stages of split reductions."""
    repeated = [kernel for kernel in compiled.explain().split("\n\n") if re.search(r"^ +repeated ", kernel, re.M)]
    return sum("the parts of a split reduction" not in kernel for kernel in repeated)


def gpt2_launches() -> list[int]:
    """In a block, for the prompt and for one token."""
    model = gpt2.Gpt2.load()
    cache = model.empty_cache(len(prompt()) + TOKENS)
    specs = (tc.Spec((length,), np.int64) for length in (len(prompt()), 1))
    return [block_launches(assembled(gpt2.PROGRAM.gpt2, tokens, 0, *cache, **model.weights)) for tokens in specs]


def resnet_launches() -> int:
    weights = resnet.arrange(Checkpoint(resnet.MODEL))
    return len(assembled(resnet.PROGRAM.resnet18, images()[0], **weights).plan["launches"])


def alone(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def table(title: str, ours: Run, theirs: Run, step: str, first: str | None = None) -> None:
    rows = {f"first two {step}s from cold, s": [f"{run.cold:.2f}" for run in (ours, theirs)]}
    if first:
        rows[f"{first}, ms"] = [f"{run.first * 1e3:.1f}" for run in (ours, theirs)]
    rows[f"each {step}, ms"] = [f"{run.later * 1e3:.1f}" for run in (ours, theirs)]
    rows["peak memory, MiB"] = [f"{run.peak >> 20}" for run in (ours, theirs)]
    rows["  since the imports, MiB"] = [f"{run.growth >> 20}" for run in (ours, theirs)]
    print(f"\n{title:<32}{'tc':>10}{'PyTorch':>10}")
    for name, (left, right) in rows.items():
        print(f"  {name:<30}{left:>10}{right:>10}")


def error_check(what: str, error: float) -> tuple[bool, str]:
    return error < TOLERANCE, f"{what}: greatest error {error:.1e}"


def check_gpt2(clock: Clock) -> Iterator[tuple[bool, str]]:
    fetch(gpt2.MODEL, "model.safetensors")
    ours = alone(measure, clock, tc_gpt2)
    theirs = alone(measure, clock, torch_gpt2, "transformers.models.gpt2.modeling_gpt2")
    table(gpt2.MODEL, ours, theirs, "token", f"a prompt of {len(prompt())} tokens")
    yield error_check("logits on cpu", np.abs(ours.logits - theirs.logits).max())
    chosen = ours.logits.argmax(-1).tolist()
    text = tokenizer(gpt2.MODEL).decode(chosen)
    yield chosen == theirs.logits.argmax(-1).tolist(), f"the same {TOKENS} greedy tokens: {text!r}"
    yield not ours.compiled_late, "nothing is compiled after the second token"
    yield error_check("one block in the simulator", alone(simulated_gpt2_block))
    counts = alone(gpt2_launches)
    yield max(counts) <= MOST_LAUNCHES, f"compiles for sm_90; launches in a block, for the prompt and a token: {counts}"


def check_resnet(clock: Clock) -> Iterator[tuple[bool, str]]:
    fetch(resnet.MODEL, "model.safetensors")
    ours, theirs = alone(measure, clock, tc_resnet), alone(measure, clock, torch_resnet, "torch")
    table(resnet.MODEL, ours, theirs, "image")
    yield error_check("logits on cpu", np.abs(ours.logits - theirs.logits).max())
    yield error_check("one block in the simulator", alone(simulated_resnet_block))
    count = alone(resnet_launches)
    yield count > 0, f"compiles for sm_90, to {count} launches"


def main() -> int:
    checks = {"gpt2": check_gpt2, "resnet": check_resnet}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=checks)
    parser.add_argument("--busy", action="store_true", help="count processor time, which other programs disturb less")
    args = parser.parse_args()
    failures = 0
    for name in [args.only] if args.only else checks:
        for passed, text in checks[name](processor_time if args.busy else time.perf_counter):
            print(f"  {'ok' if passed else 'FAILED':<8}{text}", flush=True)
            failures += not passed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
