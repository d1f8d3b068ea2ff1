"""Tensors that require gradients."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tc

SOURCE = """
def layer<T>(T(B, K) X, T(N, K) W, T(N) bias, T gain = 1.0) -> (O) {
    S(b, n) +=! X(b, k) * W(n, k)
    O(b, n) = tanh(S(b, n) + bias(n)) * gain
}
def rectified(float(B, K) X, float(N, K) W) -> (O) { S(b, n) +=! X(b, k) * W(n, k)  O(b, n) = max(S(b, n), 0) }
def several(double(N) X, double(N) Y) -> (root, at, product, fixed) {
    root(i) = sqrt(X(i))  at argmax=! X(i)  product +=! X(i) * Y(i)  fixed(i) = detach(X(i))
}
def every(double(N) X, int step) -> (O) { O(i) = exp(X(step * i)) }
def plus(double(N) X, double(N) Y) -> (O) { O(i) = X(i) + Y(i) }
def lookup(double(V) E, int64(N) ids) -> (O) { O(i) = E(ids(i)) }
def recur(double(L, D) U, double(D, D) W) -> (h) {
    h = U(0, *)
    for t in 1:L { s(n) +=! W(n, k) * h(k)  h(n) = tanh(s(n) + U(t, n)) }
}
def push(inout double(N) state, double(N) X) -> () { state(i) += X(i) }
"""


@pytest.fixture(scope="module")
def program():
    return tc.define(SOURCE)


def leaves(*shapes, dtype=torch.float64, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def saved_by(call):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        return call(), saved


@pytest.mark.parametrize("backend", ["reference", "cpu", "simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradients_match_pytorch(program, backend):
    device = "cuda" if backend == "cuda" and torch.cuda.is_available() else "cpu"  # host tensors are copied there
    x, w, bias = inputs = leaves((5, 7), (3, 7), 3, device=device)
    for gain in (0.5, 2.0):
        got = torch.autograd.grad(program.layer(x, w, bias, gain, backend=backend).sum(), inputs)
        torch.testing.assert_close(got, torch.autograd.grad(((x @ w.T + bias).tanh() * gain).sum(), inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_gradients(program, dtype):
    x, w, bias = inputs = leaves((5, 7), (3, 7), 3, dtype=dtype)
    got = torch.autograd.grad(program.layer(x, w, bias).sum(), inputs)
    expected = torch.autograd.grad((x.double() @ w.double().T + bias).tanh().sum(), inputs)
    torch.testing.assert_close(got, expected, atol=8 * torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize(("name", "shapes"), [("layer", [(2, 3), (2, 3), 2, ()]), ("recur", [(3, 2), (2, 2)])])
def test_second_derivatives(program, name, shapes):
    def f(*inputs):
        return program[name](*inputs, backend="reference")

    assert torch.autograd.gradcheck(f, leaves(*shapes), fast_mode=True)
    assert torch.autograd.gradgradcheck(f, leaves(*shapes), fast_mode=True)


def test_a_third_derivative(program):
    (x,) = leaves(3)
    value = program.every(2 * x, 1, backend="reference")
    for _ in range(3):
        (value,) = torch.autograd.grad(value.sum(), x, create_graph=True)
    torch.testing.assert_close(value, 8 * (2 * x).exp())


def test_a_contraction_is_saved_and_not_repeated(program):
    x, w, bias = leaves((5, 7), (3, 7), 3)
    _, saved = saved_by(lambda: program.layer(x, w, bias, backend="reference"))
    assert sorted(tuple(tensor.shape) for tensor in saved) == [(3,), (3, 7), (5, 3), (5, 7)]


def test_a_result_is_saved_in_place_of_what_it_came_from(program):
    x, w = leaves((5, 7), (3, 7), dtype=torch.float32)
    out, saved = saved_by(lambda: program.rectified(x, w, backend="reference"))
    assert {tensor.data_ptr() for tensor in saved} == {x.data_ptr(), w.data_ptr(), out.data_ptr()}


def test_results_that_are_unused_or_have_no_gradient(program):
    x, y = torch.tensor([0.0, 4.0], dtype=torch.float64, requires_grad=True), torch.tensor([2.0, 3.0]).double()
    root, at, product, fixed = program.several(x, y, backend="reference")
    assert [result.requires_grad for result in (root, at, product, fixed)] == [True, False, True, False]
    product.backward()  # the infinite slope of `root` at 0 takes no part
    assert x.grad.tolist() == [2, 3]


def test_grad_modes(program):
    x, y = leaves(3, 3)
    assert program.plus(x, y).requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not program.plus(x, y).requires_grad


def test_version_counters(program):
    (leaf,) = leaves(4)
    x = leaf * 1
    curved, straight = program.every(x, 1, backend="reference"), program.plus(x, x, backend="reference")
    x.add_(1)
    straight.mul_(2).sum().backward(retain_graph=True)  # it needs neither its argument nor its result
    assert leaf.grad.tolist() == [4] * 4
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        curved.sum().backward()


def test_constants_get_programs_of_their_own(program):
    (x,) = leaves(6)
    for step in (2, 3, *torch.tensor([2, 3], dtype=torch.int32)):
        got = torch.autograd.grad(program.every(x, step, backend="reference").sum(), x)
        torch.testing.assert_close(got, torch.autograd.grad(x[:: int(step)].exp().sum(), x))


def test_arrays_of_other_libraries_are_constants(program):
    (e,), ids = leaves(4), np.array([1, 1, 3])
    out = program.lookup(e, ids)
    ids[:] = 0
    out.sum().backward()
    assert e.grad.tolist() == [0, 2, 0, 1]
    assert program.plus(np.ones(4), e).requires_grad
    with pytest.raises(tc.BoundsError):
        program.lookup(e, np.array([1, 1, 4]))


def test_checkpointing_and_executables(program):
    x, w, bias = inputs = leaves((5, 7), (3, 7), 3)
    compiled = program.layer.compile(x, w, bias, backend="reference")
    got = torch.autograd.grad(checkpoint(compiled, *inputs, use_reentrant=False).sum(), inputs)
    torch.testing.assert_close(got, torch.autograd.grad((x @ w.T + bias).tanh().sum(), inputs))


def test_nothing_outlives_the_graph(program):
    x, w = leaves((5, 7), (3, 7), dtype=torch.float32)
    gc.disable()
    try:
        out = weakref.ref(program.rectified(x, w, backend="reference"))
        assert out() is None
    finally:
        gc.enable()


def test_writes_are_refused(program):
    (x,), state = leaves(3), torch.zeros(3, dtype=torch.float64)
    with pytest.raises(tc.ArgumentError, match="X requires a gradient, but a call that updates its inout parameter"):
        program.push(state, x)
    with pytest.raises(tc.ArgumentError, match="writes to outputs="):
        program.plus(x, x, outputs=state)
    assert not state.any()
    with torch.no_grad():
        program.push(x, torch.ones(3, dtype=torch.float64))  # as an optimiser would


def test_pytorch_is_not_imported_for_a_gradient(python):
    script = """
    import sys, numpy, tc
    tc.define("def f(double(N) X) -> (s) { s +=! X(i) }").f.grad()(numpy.ones(2), 1.0, backend="reference")
    print("torch" in sys.modules)
    """
    assert python(script).strip() == "False"


def test_a_warm_call_does_not_lose_a_forward_mode_tangent():
    plus, x = tc.define(SOURCE).plus, torch.ones(3, dtype=torch.float64)
    with torch.autograd.forward_ad.dual_level():
        assert plus(x, x).tolist() == [2, 2, 2]
        dual = plus(x, torch.autograd.forward_ad.make_dual(x, 3 * x))
        assert torch.autograd.forward_ad.unpack_dual(dual).tangent.tolist() == [3, 3, 3]


def test_a_loop_whose_length_comes_at_launch():
    f = tc.define("def f(double(N) X, int64 n) -> (O) { O = X  for t in 0:n { O(i) = sin(O(i)) } }").f
    x = torch.tensor([0.5, 1.0], dtype=torch.float64, requires_grad=True)
    for n in (3, 1):
        assert torch.autograd.gradcheck(lambda x, n=n: f(x, n, backend="reference"), x)
        assert torch.autograd.gradgradcheck(lambda x, n=n: f(x, n, backend="reference"), x)
