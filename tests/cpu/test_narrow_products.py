"""Products of 16-bit operands. `kernels/cpu/pairs.h` plays the paired instruction on a processor that lacks it."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import tc
from tc.options import Cpu
from tc.runtime import cpu

BF16 = ml_dtypes.bfloat16
PRODUCT = "def f(bfloat16(M,K) A, bfloat16(N,K) B) -> (float(M,N) C) { C(m,n) +=! float(A(m,k)) * B(n,k) }"
BATCHED = "def f(bfloat16(B,L,K) X, bfloat16(N,K) W) -> (float(B,L,N) C) { C(b,l,n) +=! float(X(b,l,k)) * W(n,k) }"
CASES = {
    "odd depth": (PRODUCT, (37, 301, BF16), (53, 301, BF16)),
    "triangle": (PRODUCT.replace("B(n,k)", "B(n,k) where k in 0:m + 1"), (90, 90, BF16), (40, 90, BF16)),
    "convolution": (
        "def f(bfloat16(C,L) X, bfloat16(F,C,P) W) -> (O) { O(m,t) +=! X(c,t + p) * W(m,c,p) }",
        (11, 70, BF16),
        (24, 11, 3, BF16),
    ),
}


@pytest.fixture
def paired(monkeypatch):
    target = replace(cpu.host(), multiplies_pairs=True)
    monkeypatch.setattr(cpu, "host", lambda: target)


def integers(rng, *shape):
    return rng.integers(-9, 10, shape).astype(BF16)


@pytest.mark.parametrize("name", CASES)
def test_pairs_agree_with_the_reference(paired, agrees, name):
    assert "by pairs" in agrees(*CASES[name])


@pytest.mark.parametrize("options", [tc.Options(), tc.Options(vector=4)], ids=["whole", "narrow"])
@pytest.mark.parametrize("result", ["float", "double"])
def test_other_numbers_of_lanes(paired, agrees, result, options):
    source = f"""def f(bfloat16(M,K) A, bfloat16(N,K) B) -> (O) {{
        C(m,n) +=! float(A(m,k)) * B(n,k)  O(m,n) = float({result}(C(m,n)) / 3) }}"""
    agrees(source, (20, 33, BF16), (40, 33, BF16), options=options)


def test_pairs_keep_tiny_and_infinite_numbers(paired):
    f, rng = tc.define(PRODUCT).f, np.random.default_rng(0)
    for left, right in (2.0**-129, 2.0**100), (2.0**100, 2.0**-129), (2.0**-70, 2.0**-70), (2.0**-56, 2.0**-56):
        a, b = (integers(rng, n, 33).astype(np.float64) * scale for n, scale in ((20, left), (40, right)))
        np.testing.assert_array_equal(f(a.astype(BF16), b.astype(BF16)), (a @ b.T).astype(np.float32))
    a, b = integers(rng, 20, 33), integers(rng, 40, 33)
    a[3, 32], a[4, 1], b[7, 0] = np.inf, np.nan, -np.inf
    np.testing.assert_array_equal(f(a, b), f(a, b, backend="reference"))


@pytest.mark.parametrize("pairs", [False, True])
def test_lengths_that_change(request, pairs):
    if pairs:
        request.getfixturevalue("paired")
    f, rng = tc.define(BATCHED).f, np.random.default_rng(0)
    w = integers(rng, 100, 75)
    for length in (40, 41, 84, 33, 256):
        x = integers(rng, 3, length, 75)
        np.testing.assert_array_equal(f(x, w), x.astype(np.float32) @ w.astype(np.float32).T)


@pytest.mark.parametrize("target", [Cpu(32, 16), Cpu(64, 32)], ids=["32 bytes", "64 bytes"])
def test_bytes_are_multiplied_in_pairs(monkeypatch, target):
    monkeypatch.setattr(cpu, "host", lambda: target)
    f = tc.define("def f(uint8(M,K) A, int8(N,K) B) -> (C) { C(m,n) +=! int32(A(m,k)) * int32(B(n,k)) }").f
    a, b = (np.random.default_rng(n).integers(0, 256, (n, 301)).astype(t) for n, t in ((37, "u1"), (53, "i1")))
    assert "by pairs" in f.compile(a, b).explain()
    np.testing.assert_array_equal(f(a, b), a.astype(np.int32) @ b.astype(np.int32).T)


def test_a_narrow_operand_is_turned_in_tiles():
    f = tc.define(PRODUCT).f
    assert "tc_transpose(" in f.compile(*[tc.Spec((256, 256), "bfloat16")] * 2, backend="cpu").source


def test_a_costly_cotangent_is_stored_narrow(paired):
    f = tc.define("def f(bfloat16(L,D) X, bfloat16(D,F) W) -> (Y) { Y = silu(matmul(X, W)) }").f.grad("X")
    rng = np.random.default_rng(0)
    given = [(rng.standard_normal(shape) / 4).astype(BF16) for shape in ((40, 64), (64, 96), (40, 96))]
    assert f.compile(*given).source.count("tc_pair_rows(&") == 2
    np.testing.assert_allclose(*(f(*given, backend=b).astype(np.float32) for b in ("cpu", "reference")), atol=0.02)
