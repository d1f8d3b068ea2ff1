"""One traced graph serves every size."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import tc

PROGRAM = tc.define("""
def dense(float(B, K) X, float(N, K) W) -> (O) { S(b, n) +=! X(b, k) * W(n, k)  O(b, n) = tanh(S(b, n)) }
def strided(float(B, L) X) -> (O, P) { O(b, i) +=! X(b, 2 * i + k) where k in 0:3  P(i) = X(0, i + 1) }
def flat(float(B, L) X) -> (float(B * L) O) { O(b * L + l) = X(b, l) }
def capped(float(B, L) X) -> (O) { O(l) = X(0, l) where l in 0:min(L, 12) }
def odd(float(B, L) X) -> (O) { O(l) = X(0, l) where l in 0:(L == 15 ? 2 : L) }
""")


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.delenv("TC_EXACT_SIZES", raising=False)
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_many_batch_sizes_with_gradients(compiler):
    counter, w = CompileCounterWithBackend(compiler), torch.randn(50, 40, requires_grad=True)
    compiled = torch.compile(lambda x, w: PROGRAM.dense(x.cos(), w) * 2, dynamic=True, fullgraph=True, backend=counter)
    for batch in range(2, 30):
        x = torch.randn(batch, 40, requires_grad=True)
        got, expected = compiled(x, w), torch.tanh(x.cos() @ w.T) * 2
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
        gradients = (torch.autograd.grad(out.sum(), (x, w)) for out in (got, expected))
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert counter.frame_count == 1


@pytest.mark.parametrize(("name", "graphs"), [("strided", 1), ("flat", 1), ("capped", 4)])
def test_a_size_is_fixed_only_if_no_formula_gives_the_results(name, graphs):
    counter, function = CompileCounterWithBackend("aot_eager"), PROGRAM[name]
    compiled = torch.compile(lambda x: function(x, backend="reference"), dynamic=True, fullgraph=True, backend=counter)
    for shape in [(3, 9), (4, 10), (5, 13), (2, 40)]:
        x = torch.randn(shape)
        torch.testing.assert_close(compiled(x), function(x, backend="reference"))
    assert counter.frame_count == graphs


def test_a_formula_that_fails_is_reported():
    compiled = torch.compile(lambda x: PROGRAM.odd(x, backend="reference"), dynamic=True, backend="aot_eager")
    compiled(torch.randn(3, 9))
    with pytest.raises(tc.ArgumentError, match="trace it with static shapes"):
        compiled(torch.randn(3, 15))
