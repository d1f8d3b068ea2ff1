"""Calls inside `torch.compile(fullgraph=True)`."""

import pytest
import torch

import tc

PROGRAM = tc.define("""
def dense(float(B, K) X, float(N, K) W, def act, float gain = 1.0) -> (O, at) {
    S(b, n) +=! X(b, k) * W(n, k)
    O(b, n) = act(S(b, n)) * gain
    at(b) argmax=! S(b, n)
}
def cube(float x) -> (y) { y = x * x * x }
def every(float(N) X, int step) -> (O) { O(i) = X(step * i) }
def append(inout float(L) cache, float(N) X, int position) -> (total) { cache(position + i) = X(i)  total +=! cache(l) }
""")
COMPILERS = ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def model(x, w):
    out, at = PROGRAM.dense(x.cos(), w, PROGRAM.cube, gain=0.5, options=tc.Options(fast_math=False))
    return tc.stdlib.softmax(out + 1)[:, 0] * at


@pytest.mark.parametrize("compiler", COMPILERS)
def test_values_and_gradients_at_several_shapes(compiler):
    compiled, w = torch.compile(model, fullgraph=True, backend=compiler), torch.randn(3, 4, requires_grad=True)
    for batch in (5, 2):
        x = torch.randn(batch, 4, requires_grad=True)
        got, expected = compiled(x, w), model(x, w)
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(*(torch.autograd.grad(out.sum(), (x, w)) for out in (got, expected)))


def test_the_graph_holds_a_custom_operator():
    from torch._dynamo.backends.common import aot_autograd

    targets = []

    def record(graph, inputs):
        targets.extend(node.target for node in graph.graph.nodes)
        return graph

    compiled = torch.compile(
        lambda x: PROGRAM.every(x, 2) + 1, fullgraph=True, backend=aot_autograd(fw_compiler=record)
    )
    assert compiled(torch.arange(5.0)).tolist() == [1, 3, 5]
    assert torch.ops.tc.run.default in targets


def test_numbers_that_change():
    def f(x, w, step, gain):
        return PROGRAM.every(PROGRAM.dense(x, w, "tanh", gain, backend="reference")[0][0], step, backend="reference")

    compiled, x, w = torch.compile(f, fullgraph=True, backend="aot_eager"), torch.randn(1, 2), torch.randn(7, 2)
    for step, gain in ((2, 0.5), (3, 1.5), (4, 2.5), (4, 3.5)):
        torch.testing.assert_close(compiled(x, w, step, gain), f(x, w, step, gain))


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_float_that_changes_is_not_compiled_for(compiler):
    def f(x, w, rate):
        tc.stdlib.sgd_step(x, x.cos(), rate / 2, backend="reference")
        return PROGRAM.dense(x.clone(), w, "tanh", rate, backend="reference")[0]

    compiled, x = torch.compile(f, fullgraph=True, backend=compiler), torch.randn(1, 2)
    w = torch.randn(7, 2, requires_grad=True)
    for step in range(6):
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            found = [(y := g(x.clone(), w, 0.1 * 0.9**step), torch.autograd.grad(y.sum(), w)) for g in (compiled, f)]
        torch.testing.assert_close(*found)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_writes(compiler):
    @torch.compile(fullgraph=True, backend=compiler)
    def step(cache, x, position, total):
        PROGRAM.append(cache, x + position, position, outputs=total)
        return cache * 2

    cache, total = torch.zeros(12), torch.zeros(())
    for position in range(12):  # more than Dynamo would recompile for
        doubled = step(cache, torch.ones(1), position, total)
    assert (cache.tolist(), total.item()) == (list(range(1, 13)), 78)
    assert torch.equal(doubled, cache * 2)
