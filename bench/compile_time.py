"""How the time from TC source to CUDA or C source grows with a program's length: `python -m bench.compile_time`."""

from __future__ import annotations

import itertools
import os
import sys
import tempfile
import time
from typing import Any
from unittest import mock

import tc

Case = tuple[str, list[tc.Spec]]  # the source of `f`, and its arguments
TARGETS: dict[str, dict[str, Any]] = {"cpu": {"backend": "cpu"}, "cuda": {"backend": "cuda", "arch": "sm_90"}}

_LAYER = """
def layer(half(L, D) X, half(D) g, half(D) b, half(3 * D, D) Wq, half(3 * D) bq, half(D, D) Wo, half(D) bo,
          half(F, D) W1, half(F) b1, half(D, F) W2, half(D) b2) -> (Y) {
    QKV = linear(layer_norm(X, g, b), Wq, bq)
    Q = split_heads(QKV(*, 0:D), 8)
    K = split_heads(QKV(*, D:2 * D), 8)
    V = split_heads(QKV(*, 2 * D:3 * D), 8)
    Z = add(X, linear(merge_heads(causal_attention(Q, K, V, 0)), Wo, bo))
    Y = add(Z, linear(gelu_tanh(linear(layer_norm(Z, g, b), W1, b1)), W2, b2))
}
"""
_WEIGHTS = [(512,), (512,), (1536, 512), (1536,), (512, 512), (512,), (2048, 512), (2048,), (512, 2048), (512,)]


def perceptron(layers: int) -> Case:
    """Its layers all differ in size, so that none is checked or lowered just once for all."""
    widths = [512 + 8 * (n * 37 % 211) for n in range(layers + 1)]
    parameters = "".join(f", float(N{n + 1}, N{n}) W{n}, float(N{n + 1}) b{n}" for n in range(layers))
    body = "".join(f"    H = relu(linear(H, W{n}, b{n}))\n" for n in range(layers))
    specs = [tc.Spec((256, widths[0]), "float32")]
    for inputs, outputs in itertools.pairwise(widths):
        specs += [tc.Spec((outputs, inputs), "float32"), tc.Spec((outputs,), "float32")]
    return f"def f(float(B, N0) X{parameters}) -> (H) {{\n    H = X\n{body}}}", specs


def transformer(layers: int) -> Case:
    """Equal layers, each with weights of its own."""
    names = [[f"W{layer}_{n}" for n in range(len(_WEIGHTS))] for layer in range(layers)]
    parameters = [f"half({', '.join(map(str, shape))}) {name}" for own in names for name, shape in zip(own, _WEIGHTS)]
    body = "".join(f"    H = layer(H, {', '.join(own)})\n" for own in names)
    source = f"{_LAYER}def f(half(L, D) X, {', '.join(parameters)}) -> (H) {{\n    H = X\n{body}}}"
    return source, [tc.Spec(shape, "float16") for shape in [(256, 512), *_WEIGHTS * layers]]


def gathers(depth: int) -> Case:
    read = f"{'X(' * depth}i{')' * depth}"
    return f"def f(int32(N) X) -> (Y) {{ Y(i) = {read} where i in 0:N }}", [tc.Spec((1000,), "int32")]


# A short and a long program of each kind, and how many times as long the second may take.
GROWTH = {perceptron: (20, 200, 12), transformer: (2, 20, 3), gathers: (6, 30, 10)}


def seconds(case: Case, target: str) -> float:
    """The processor's time, with an empty cache, and stopping short of machine code."""
    source, specs = case
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TC_CACHE_DIR=cache, TC_VERIFY=""),
        mock.patch.object(tc.Executable, "build"),
    ):
        start = time.process_time()
        assert tc.define(source).f.compile(*specs, **TARGETS[target]).source
        return time.process_time() - start


def main() -> int:
    missed = False
    for (kind, (few, many, most)), target in itertools.product(GROWTH.items(), TARGETS):
        # The least of three also leaves out imports and the grammar, which are paid for once.
        short, long = (min(seconds(kind(length), target) for _ in range(3)) for length in (few, many))
        times = f"{few}: {short:.2f} s; {many}: {long:.2f} s; {long / short:.1f} times (at most {most})"
        print(f"{kind.__name__} for {target}, {times}", flush=True)
        missed |= long > most * short
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
