"""Gradients through large products store none of them, and are the reference's whatever the user has changed."""

import numpy as np
import pytest
import torch

import tc
from tests.agreement import for_gpu, last_def, random
from tests.programs.running import assert_agree

HEAD = """def f<T>(T(H, L, D) Q, T(G, L, D) K, T(G, L, D) V, T(L) c) -> (T(H, L, D) O) {{
    S(h, t, u) +=! wide(Q(h, t, d)) * K(h * G / H, u, d) where h in 0:H
    S(h, t, u) = {}
    {}
    O(h, t, d) +=! {} * V(h * G / H, u, d) }}"""
SCALED, SOFTMAX, PLAIN = "S(h, t, u) * rsqrt(D)", "P = softmax(S)", "P(h, t, u)"
BY_HAND = """top(h, t) max=! S(h, t, u)  E(h, t, u) = exp(S(h, t, u) - top(h, t))
    total(h, t) +=! E(h, t, u)  P(h, t, u) = E(h, t, u) / total(h, t)"""
VARIANTS = {
    "dropout": (f"u <= t ? {SCALED} : -inf", "P = dropout(softmax(S), 7, 0.25)", PLAIN),
    "by hand": (f"u <= t ? {SCALED} : -inf", BY_HAND, PLAIN),
    "a bias": (f"{SCALED} + c(u)", SOFTMAX, PLAIN),
    "a soft cap": (f"5 * tanh({SCALED} / 5)", SOFTMAX, PLAIN),
    "a window": (f"u <= t && t < u + 100 ? {SCALED} : -inf", SOFTMAX, PLAIN),
    "the best key": (SCALED, "top(h, t) max=! S(h, t, u)  P(h, t, u) = exp(S(h, t, u) - top(h, t))", PLAIN),
}


def attention(name):
    return last_def(HEAD.format(*VARIANTS[name]))


@pytest.mark.parametrize("groups", [8, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["dropout", *(pytest.param(n, marks=pytest.mark.slow) for n in list(VARIANTS)[1:-1])])
def test_no_scores_and_no_mask_are_stored(name, groups):
    heads, shared = tc.Spec((8, 4096, 64), "half"), tc.Spec((groups, 4096, 64), "half")
    f, given = attention(name), [heads, shared, shared, tc.Spec((4096,), "half")]
    for compiled in (for_gpu(f, given), for_gpu(f.grad(["Q", "K", "V"]), [*given, heads])):
        assert compiled.scratch_bytes < 8 * 4096 * 4096 // 4
        assert "atomic" not in compiled.source.partition("__global__")[2]
        assert "repeated" not in compiled.explain()


@pytest.mark.parametrize("backend", ["cpu", "simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["float", pytest.param("half", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [n if n == "by hand" else pytest.param(n, marks=pytest.mark.slow) for n in VARIANTS])
def test_gradients(name, dtype, backend):
    shapes = (2, 203, 24), (1, 203, 24), (1, 203, 25), (203,), (2, 203, 25)
    given = [np.ascontiguousarray(random(*shape, dtype=dtype)[..., : 24 if shape[1:] else None]) for shape in shapes]
    given[1][0, 7] = given[1][0, 150]  # so that some maxima tie
    gradient = attention(name).grad(["Q", "K", "V"])
    for got, wanted in zip(gradient(*given, backend=backend), gradient(*given, backend="reference")):
        assert_agree(got, wanted, 2e-5 if dtype == "float" else 6e-3)


def test_a_saved_maximum_is_not_looked_for_among_scores_that_were_made_again():
    f = last_def("""def f(float(N, D) X, float(M, D) Y) -> (best) {
        S(i, j) +=! X(i, d) * Y(j, d)  best(i) max=! S(i, j) }""")
    x, y = (torch.tensor(random(n, 300), requires_grad=True) for n in (2500, 2600))
    wanted = torch.autograd.grad((x @ y.T).amax(1).sum(), (x, y))
    torch.testing.assert_close(torch.autograd.grad(f(x, y).sum(), (x, y)), wanted)
