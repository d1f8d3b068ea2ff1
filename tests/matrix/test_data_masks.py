"""A mask read from data skips the tiles that it leaves dead."""

import numpy as np
import pytest

import tc

ATTENTION = """def f<T>(T(H,L,D) Q, T(H,L,D) K, T(H,L,D) V, int32(L) doc) -> (O) {{
    S(h,t,u) +=! Q(h,t,d) * K(h,u,d)  S(h,t,u) = {} ? S(h,t,u) * rsqrt(D) : -inf
    O(h,t,d) +=! softmax(S)(h,t,u) * V(h,u,d) }}"""
LENGTH = 530
PACKED = np.repeat(np.int32([0, 1, 2, 3]), [130, 7, 250, 143])
CASES = {
    "packed": ("half", "u <= t && doc(t) == doc(u)", PACKED),
    "in any order": ("float", "doc(t) == doc(u)", PACKED[::-1] * 5 % 3),
    "earlier ones, so that some rows have none": ("half", "doc(u) < doc(t)", PACKED),
    "later ones": ("bfloat16", "doc(t) <= doc(u)", PACKED),
    "padding": ("half", "doc(u) == 2", PACKED),
    "nothing": ("half", "doc(u) == 9", PACKED),
}


@pytest.mark.parametrize("name", [n if n == "packed" else pytest.param(n, marks=pytest.mark.slow) for n in CASES])
def test_values(name, draw, agree):
    element, mask, documents = CASES[name]
    executable = agree(ATTENTION.format(mask), *(draw(element, 1, LENGTH, 32) for _ in range(3)), documents)
    assert "live_tiles" in executable.source


@pytest.mark.slow
def test_each_kernel_of_the_gradient_skips_too(draw, gpu_backend):
    gradient = tc.define(ATTENTION.format("doc(t) == doc(u)")).f.grad(["Q", "K", "V"])
    q, k, v, seed = (draw("half", 1, 4 * LENGTH, 16) for _ in range(4))
    arguments = q, k, v, PACKED.repeat(4), seed
    executable = gradient.compile(*arguments, backend=gpu_backend)
    assert executable.source.count("int live_tiles") == executable.source.count("streamed in tiles") > 1
    for got, wanted in zip(executable(*arguments), gradient(*arguments, backend="reference")):
        np.testing.assert_allclose(got, wanted, atol=5e-3)
