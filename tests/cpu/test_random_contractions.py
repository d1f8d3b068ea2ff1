"""Random contractions, alone and in chains, agree with the reference exactly: their data are small integers."""

import os
import random

import numpy as np
import pytest

import tc

COUNT = int(os.environ.get("TC_FUZZ_PROGRAMS", 6))
LENGTHS = [1, 2, 3, 5, 8, 13, 16, 27, 49, 70, 129, 300, 1100]
TERMS = [
    ("+=!", "{a} * {b}"),
    ("+=!", "{a} * {b}"),
    ("+=!", "(k + m > 2 ? {a} : 0) * {b}"),
    ("+=!", "n + k < N ? {a} * {b} : 0"),
    ("+=!", "{a} * {b} - abs({a}) * {b} * 2"),
    ("+=!", "abs({a} - {b})"),
    ("max=!", "{a} + {b}"),
]
ENDINGS = [
    "O({result}) = S({kept})",
    "O({result}) = max(S({kept}) + n, m)",
    "O(m, g) min=! S({kept})",
    "O(g, m, h) +=! S({kept}) % 3 * (n + h) where h in 0:19",
    "top(g, m) max=! S({kept})  O({result}) = S({kept}) - top(g, m)",
]


def laid_out(rng, shape, dtype):
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else list(range(len(shape)))
    stored = np.random.default_rng(rng.getrandbits(32)).integers(-2, 3, [shape[n] for n in order]).astype(dtype)
    return np.transpose(stored, np.argsort(order))[..., :: rng.choice([1, 1, 1, 1, -1])]


@pytest.mark.parametrize("seed", range(COUNT))
def test_random_contraction(seed):
    rng = random.Random(f"{os.environ.get('TC_FUZZ_SEED', 0)} {seed}")
    while True:
        lengths = {index: rng.choice(LENGTHS if index in "mnk" else [1, 1, 2, 3, 7]) for index in "gmnkxyp"}
        if 3000 < np.prod(list(lengths.values())) < 6_000_000:
            break
    left, right, kept, result = (rng.sample(indices, len(indices)) for indices in ("gmxkp", "gnykp", "gmnxy", "gmnxy"))
    operator, term = rng.choice(TERMS)
    source = f"""def f<T>(T({", ".join(left).upper()}) A, T({", ".join(right).upper()}) B) -> (O) {{
        S({", ".join(kept)}) {operator} {term.format(a=f"A({', '.join(left)})", b=f"B({', '.join(right)})")}
        {rng.choice(ENDINGS).format(kept=", ".join(kept), result=", ".join(result))}
    }}"""
    dtype = rng.choice(["float32", "float32", "float32", "float64", "int32", "int8"])
    arguments = [laid_out(rng, [lengths[index] for index in indices], dtype) for indices in (left, right)]
    choices = {"tile": [(5, 9, 7), (64, 32, 16)], "vector": [4], "unroll": [1, 3], "split": [2, 7]}
    options = tc.Options(**{name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.15})
    print(source, [(a.shape, a.strides, a.dtype) for a in arguments], options)
    function = tc.define(source).f
    wanted = function(*arguments, backend="reference")
    np.testing.assert_array_equal(function(*arguments, backend="cpu", options=options), wanted)
