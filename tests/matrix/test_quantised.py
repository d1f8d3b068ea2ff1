"""Products of bytes and of packed weights, on tensor cores."""

import numpy as np
import pytest

import tc

RNG = np.random.default_rng(0)
FOUR_BITS = """def f(half(M,K) A, uint8(N,J) W, half(N,G) s) -> (half(M,N) C) {
    C(m,n) +=! A(m,k) * (half(((W(n,k / 2) >> (4 * (k % 2))) & 15) - 8) * s(n,k / 64)) }"""


def any_bytes(element, *shape):
    return RNG.integers(0, 256, shape, np.uint8).view(element)


@pytest.mark.parametrize(
    ("left", "right", "a", "b", "shape"),
    [
        ("int8", "int8", "m,k", "n,k", (70, 160, 40)),
        ("uint8", "int8", "m,k", "k,n", (33, 67, 48)),
        pytest.param("int8", "uint8", "k,m", "k,n", (144, 300, 80), marks=pytest.mark.slow),
        pytest.param("uint8", "uint8", "k,m", "n,k", (17, 1000, 9), marks=pytest.mark.slow),
    ],
)
def test_bytes_of_either_sign_in_any_layout(left, right, a, b, shape, agree):
    sizes = dict(zip("mkn", shape))
    source = f"def f({left}({a.upper()}) A, {right}({b.upper()}) B) -> (C) {{ C(m,n) +=! A({a}) * B({b}) }}"
    arguments = [any_bytes(t, *(sizes[i] for i in s.split(","))) for t, s in ((left, a), (right, b))]
    assert f"tc_mma_{left[0].replace('i', 's')}8_{right[0].replace('i', 's')}8(" in agree(source, *arguments).source


@pytest.mark.slow
def test_a_sum_of_bytes_wraps_and_may_be_masked_or_searched(agree):
    source = "def f(uint8(M,K) A, uint8(N,K) B) -> (C) { C(m,n) +=! A(m,k) * B(n,k) }"
    agree(source, *[np.full((16, 40000), 255, np.uint8)] * 2)
    source = "def f(int8(M,K) A, int8(N,K) B) -> (C) { C(m,n) +=! A(m,k) * B(n,k) where k in 0:m + 1 }"
    assert "on s8" in agree(source, any_bytes("int8", 200, 208), any_bytes("int8", 40, 208)).source
    source = "def f(int8(M,K) A, int8(N,K) B) -> (I) { S(m,n) +=! A(m,k) * B(n,k)  I(m) argmax=! S(m,n) }"
    assert "on s8" in agree(source, any_bytes("int8", 100, 64), any_bytes("int8", 150, 64)).source


@pytest.mark.parametrize(
    ("m", "k", "n", "split"), [(16, 576, 200, 2), pytest.param(100, 256, 72, None, marks=pytest.mark.slow)]
)
def test_four_bit_weights_wait_in_registers_as_words(m, k, n, split, draw, agree):
    executable = agree(
        FOUR_BITS, draw("half", m, k), any_bytes("uint8", n, k // 2), draw("half", n, k // 64), split=split
    )
    assert "mma.sync" in executable.source and ">(&W_words" in executable.source


@pytest.mark.slow
@pytest.mark.parametrize(("at", "shape"), [("n,k", (90, 272)), ("k,n", (272, 96)), ("n,k", (90, 300))])
def test_eight_bit_weights_under_a_range(at, shape, draw, agree):
    source = f"""def f(bfloat16(M,K) A, int8({at.upper()}) W, int used) -> (C) {{
        C(m,n) +=! A(m,k) * bfloat16(W({at})) where k in 0:used }}"""
    agree(source, draw("bfloat16", 24, max(shape)), any_bytes("int8", *shape), 201)


def test_a_split_product_stays_on_tensor_cores_though_its_parts_are_float():
    source = "def f(half(M,K) A, half(N,K) B, half(K) s) -> (C) { C(m,n) +=! A(m,k) * (B(n,k) * s(k)) }"
    specs = [tc.Spec(shape, "float16") for shape in ((64, 1 << 16), (64, 1 << 16), (1 << 16,))]
    text = tc.define(source).f.compile(*specs, backend="cuda", arch="sm_90").source
    assert "split-K" in text and "mma.sync" in text
