"""Memory-bound programs at random sizes, strides, alignments and options agree with the reference."""

import os
import random as python_random

import numpy as np
import pytest

import tc
from tests.agreement import assert_agrees, last_def, random

COUNT = int(os.environ.get("TC_FUZZ_PROGRAMS", 10))
LENGTHS = [1, 2, 3, 4, 7, 8, 12, 31, 32, 48, 64, 100, 128, 131, 256, 515, 1024, 2050, 4099, 33_000]
BODIES = [
    "O({kept}) +=! X(a, b, c) * w(b)",
    "O({kept}) max=! b % 3 > 0 ? X(a, b, c) : Y(a, b, c)",
    "O({order}) = X(a, b, c) - Y(a, b, c) * w(b)",
    "O({order}) = c > 0 ? X(a, b, c - 1) : w(b) where c in 0:C, a in 0:A, b in 0:B",
    "m({kept}) max=! X(a, b, c)  s({kept}) +=! exp(wide(X(a, b, c)) - m({kept}))  O({order}) = X(a, b, c) / s({kept})",
    "m({kept}) +=! wide(X(a, b, c)) / {count}  O({kept}) +=! (X(a, b, c) - m({kept})) * (X(a, b, c) - m({kept}))",
    "S(a, b, c) = X(a, b, c) + Y(a, b, c)  m({kept}) min=! S(a, b, c)  O({order}) = (S(a, b, c) - m({kept})) * w(b)",
    "O(a, c) argmin=! X(a, b, c)",
    "O(a, b) +=! X(a, b, c) where a in 0:A, b in 0:B, c in min(b, C):C",
]
OPTIONS = {"threads": [32, 64, 512], "vector": [1, 2], "unroll": [1, 3], "split": [1, 2, 7]}


def laid_out(rng, shape, dtype):
    """Dense, permuted in memory, a slice of something larger, or reversed."""
    order = rng.sample(range(3), 3) if rng.random() < 0.3 else [0, 1, 2]
    margin = rng.choice([0, 0, 0, 1, 4])
    stored = random(*(shape[n] + margin * (n == order[-1]) for n in order), dtype=dtype)[..., margin:]
    return np.transpose(stored, np.argsort(order))[:, :: rng.choice([1, 1, 1, 1, -1])]


@pytest.mark.parametrize("backend", ["simulator", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(COUNT))
def test_generated_layout(seed, backend):
    rng = python_random.Random(f"{os.environ.get('TC_FUZZ_SEED', 0)} {seed}")
    while np.prod(shape := [rng.choice(LENGTHS) for _ in "abc"]) > 400_000:
        pass
    kept = rng.sample("abc", rng.choice([1, 1, 2]))
    count = " * ".join(index.upper() for index in "abc" if index not in kept)
    order = rng.sample("abc", 3) if rng.random() < 0.5 else "abc"
    body = rng.choice(BODIES).format(kept=", ".join(kept), order=", ".join(order), count=f"({count})")
    dtype = rng.choice(["float", "float", "double", "bfloat16"])
    function = last_def(f"def f<T>(T(A, B, C) X, T(A, B, C) Y, T(B) w) -> (O) {{ {body} }}")
    args = [laid_out(rng, shape, dtype), laid_out(rng, shape, dtype)[::-1], random(shape[1], dtype=dtype)]
    options = tc.Options(**{name: rng.choice(values) for name, values in OPTIONS.items() if rng.random() < 0.2})
    print(body, dtype, [(a.shape, a.strides) for a in args], options)
    assert_agrees(function, args, backend, options)
