"""Forward and backward together, through PyTorch's autograd: what a training step pays for a layer."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bench.workloads import Workload, fn


@dataclass(frozen=True)
class Training(Workload):
    """The last parameter of the def is the cotangent of its result. The def does not use it."""

    def contenders(self, torch: Any) -> dict[str, Callable[..., Any]]:
        def step(forward: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
            *inputs, cotangent = arguments
            inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
            result = forward(*inputs, cotangent)
            return result.detach(), *torch.autograd.grad(result, [x for x in inputs if x.requires_grad], cotangent)

        return {name: functools.partial(step, forward) for name, forward in super().contenders(torch).items()}


def _conv(dtype: str, stride: int) -> str:
    return f"""def f({dtype}(N,C,H,H) X, {dtype}(C,C,3,3) K, {dtype}(C) c, {dtype}(N,C,E,E) G) -> (O) {{
        O = conv2d(X, K, c, stride={stride}, padding=1) }}"""


def _mlp(torch: Any, x: Any, w: Any, c: Any, v: Any, e: Any, _: Any) -> Any:
    return fn(torch).linear(fn(torch).gelu(fn(torch).linear(x, w, c)), v, e)


_ALL = [
    Training(
        "train_bias_gelu",
        "training",
        2,
        "def f(float(N,D) X, float(D) c, float(N,D) G) -> (O) { O(n,d) = gelu(X(n,d) + c(d)) }",
        {"N": 16384, "D": 4096},
        lambda torch, x, c, _: fn(torch).gelu(x + c),
        {"N": 512},
    ),
    Training(
        "train_softmax",
        "training",
        2,
        "def f(float(N,D) X, float(N,D) G) -> (O) { O = softmax(X) }",
        {"N": 65536, "D": 1024},
        lambda torch, x, _: x.softmax(1),
        {"N": 2048},
    ),
    Training(
        "train_layer_norm",
        "training",
        4,
        "def f(float(N,D) X, float(D) w, float(D) c, float(N,D) G) -> (O) { O = layer_norm(X, w, c) }",
        {"N": 16384, "D": 4096},
        lambda torch, x, w, c, _: fn(torch).layer_norm(x, w.shape, w, c),
        {"N": 512},
    ),
    Training(
        "train_cross_entropy",
        "training",
        2,
        "def f(float(N,V) X, int64(N) y, float(N) G) -> (O) { O = cross_entropies(X, y) }",
        {"V": 50257, "N": 4096},
        lambda torch, x, y, _: fn(torch).cross_entropy(x, y, reduction="none"),
        {"N": 64},
    ),
    Training(
        "train_mlp",
        "training",
        9,
        """def f(float(B,D) X, float(H,D) W, float(H) c, float(D,H) V, float(D) e, float(B,D) G) -> (O) {
                 O = mlp(X, W, c, V, e, gelu) }""",
        {"B": 4096, "D": 1024, "H": 4096},
        _mlp,
        {"B": 256, "D": 256, "H": 1024},
        6 * 4096 * 1024 * 4096,
        6 * 256 * 256 * 1024,
    ),
    Training(
        "train_conv",
        "training",
        4,
        _conv("float", 1),
        {"N": 64, "C": 128, "H": 28, "E": 28},
        lambda torch, x, k, c, _: fn(torch).conv2d(x, k, c, padding=1),
        {"N": 8, "C": 32},
        3 * 64 * 9 * (28 * 128) ** 2,
        3 * 8 * 9 * (28 * 32) ** 2,
    ),
    Training(
        "train_strided_conv",
        "training",
        8,
        _conv("float", 2),
        {"N": 64, "C": 128, "H": 56, "E": 28},
        lambda torch, x, k, c, _: fn(torch).conv2d(x, k, c, stride=2, padding=1),
        {"N": 8, "C": 32},
        3 * 64 * 9 * (28 * 128) ** 2,
        3 * 8 * 9 * (28 * 32) ** 2,
    ),
]
WORKLOADS = {workload.name: workload for workload in _ALL}
