"""Calls under `torch.autocast`."""

import pytest
import torch
from torch import bfloat16, float16, float32, float64
from torch.nn import functional

import tc

PROGRAM = tc.define("""
def plus<T>(T(N) X, T(N) Y) -> (O) { O(i) = X(i) + Y(i) }
def declared(half(N) X, float(N) Y, int32(N) Z) -> (A, B, C) { A = X  B = Y  C = Z }
def accumulate<T>(inout T(N) total, T(N, K) W, T(K) x) -> () { total(n) += W(n, k) * x(k) }
""")
generator = torch.Generator().manual_seed(0)
X, W, C = (torch.randn(shape, generator=generator) for shape in [(5, 8), (3, 8), 3])


def autocast(dtype=bfloat16):
    return torch.autocast("cpu", dtype)


@pytest.mark.parametrize("backend", ["reference", "cpu", "simulator"])
def test_float_weights_train_with_narrow_activations(backend):
    found = []
    for linear in (lambda *args: tc.stdlib.linear(*args, backend=backend), functional.linear):
        leaves = [t.clone().requires_grad_() for t in (X, W, C)]
        with autocast():
            y = linear(*leaves)
        found.append((y, *torch.autograd.grad(y, leaves, X[:, :3].bfloat16())))
    assert [t.dtype for t in found[0]] == [bfloat16, float32, float32, float32]
    torch.testing.assert_close(*found, rtol=2e-2, atol=2e-2)


def test_a_warm_call_follows_the_context():
    def call():
        return tc.stdlib.linear(X, W, C, backend="reference")

    assert call().dtype is float32
    for dtype in (bfloat16, float16, bfloat16):
        with autocast(dtype):
            got = call()
            with torch.autocast("cpu", enabled=False):
                assert call().dtype is float32
        assert torch.equal(got, tc.stdlib.linear(X.to(dtype), W.to(dtype), C.to(dtype), backend="reference"))
    assert call().dtype is float32
    with pytest.raises(tc.ArgumentError, match="never converted"):
        tc.stdlib.linear(X.bfloat16(), W, C)


@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 1, 8), (1, 3, 8), (5, 3, 1), (0, 3, 8)])
def test_the_type_does_not_depend_on_lengths(rows, columns, depth):
    x = X[:rows, :depth]
    with autocast():
        assert tc.stdlib.linear(x, W[:columns, :depth], C[:columns], backend="reference").dtype is bfloat16
        assert tc.stdlib.layer_norm(x, W[0, :depth], W[1, :depth], backend="reference").dtype is float32
        assert tc.stdlib.pairwise_distances(x, W[:columns, :depth], backend="reference").dtype is float32


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (bfloat16, bfloat16, bfloat16),
        (bfloat16, float32, float32),
        (float16, bfloat16, float32),
        (float32, float64, float64),
    ],
)
def test_with_no_contraction_the_widest_wins(first, second, expected):
    with autocast():
        got = PROGRAM.plus(C.to(first), C.to(second), backend="reference")
    assert torch.equal(got, C.to(first).to(expected) + C.to(second).to(expected)) and got.dtype is expected


def test_declared_types_doubles_and_writes():
    whole, total, output = C.int(), torch.zeros(3), torch.zeros(5, 3)
    with autocast():
        a, b, _ = PROGRAM.declared(C, C.bfloat16(), whole, backend="reference")
        assert tc.stdlib.linear(X.double(), W.double(), C.double(), backend="reference").dtype is float64
        PROGRAM.accumulate(total, W, X[0].bfloat16(), backend="reference")
        tc.stdlib.linear(X, W, C, outputs=output, backend="reference")
        for wrong in ((C.double(), C, whole), (C, C, C)):
            with pytest.raises(tc.ArgumentError, match="must be"):
                PROGRAM.declared(*wrong)
    torch.testing.assert_close((a, b), (C.half(), C.bfloat16().float()))
    torch.testing.assert_close((total, output), (W @ X[0].bfloat16().float(), functional.linear(X, W, C)))


def test_with_transforms_and_the_compiler():
    def f(x, w):
        with autocast():
            return tc.stdlib.linear(x, w, C, backend="reference")

    w = W.clone().requires_grad_()
    expected = f(X, w)
    cotangent = torch.ones_like(expected)
    gradient = torch.autograd.grad(expected, w, cotangent)
    for variant in (torch.compile(f, fullgraph=True, backend="aot_eager"), torch.vmap(f, (0, None))):
        got = variant(X, w)
        torch.testing.assert_close((got, torch.autograd.grad(got, w, cotangent)), (expected, gradient))
    with autocast():
        torch.testing.assert_close(tc.stdlib.linear.grad("weight")(X, W, C, cotangent, backend="reference"), *gradient)
