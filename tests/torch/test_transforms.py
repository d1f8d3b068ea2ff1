"""`torch.func` and forward mode, against the same functions written in PyTorch."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import tc

PROGRAM = tc.define("""
def layer(double(K) x, double(N, K) W, def act, double gain = 2.0) -> (y, at, total) {
    s(n) +=! x(k) * W(n, k)
    y(n) = act(s(n)) * gain
    at argmax=! s(n)
    total +=! y(n) * y(n)
}
def power(double(N) X, int steps) -> (Y) { Y = X  for t in 0:steps { Y(i) = Y(i) * X(i) } }
def head(double(N) X, int count) -> (Y) { Y(i) = X(i) where i in 0:count }
def take(double(N) X, int64 at) -> (y) { y = X(at) }
def roots(double(N) X) -> (A, B) { A(i) = 2 * X(i)  B(i) = sqrt(X(i)) }
def bump(inout double(N) X) -> () { X(i) = X(i) + 1 }
""")
generator = torch.Generator().manual_seed(0)
X, W, BATCH = (torch.randn(shape, dtype=torch.float64, generator=generator) for shape in [3, (4, 3), (3, 5)])


def ours(x, w, backend="reference"):
    y, at, total = PROGRAM.layer(x, w, "tanh", backend=backend)
    return y * at + total


def theirs(x, w):
    y = 2 * (w @ x).tanh()
    return y * (w @ x).argmax() + y.square().sum()


def summed(f):
    return lambda x, w: f(x, w).sin().sum()


def with_duals(f):
    x = X.clone().requires_grad_()
    with forward_ad.dual_level():
        y = f(forward_ad.make_dual(x, X.cos()), W)
        (gradient,) = torch.autograd.grad(y.square().sum(), x)
        return *forward_ad.unpack_dual(y), *forward_ad.unpack_dual(gradient)


def mapped_then_backward(f):
    w = W.clone().requires_grad_()
    return torch.autograd.grad(func.vmap(f, (1, None))(BATCH, w).square().sum(), w)


def backward_of_a_gradient(f):
    w = W.clone().requires_grad_()
    return torch.autograd.grad(func.grad(summed(f))(X, w).square().sum(), w)


TRANSFORMS = {
    "grad": lambda f: func.grad(summed(f), (0, 1))(X, W),
    "grad of a constant": lambda f: func.grad(lambda y: y * summed(f)(X, W))(X[0]),
    "vjp": lambda f: func.vjp(f, X, W)[1](W[:, 0]),
    "vmap": lambda f: func.vmap(f, (1, None), 1)(BATCH, W),
    "vmap twice": lambda f: func.vmap(func.vmap(f, (1, None)), (None, 0))(BATCH, torch.stack([W, -W])),
    "vmap of grad": lambda f: func.vmap(func.grad(summed(f), 1), (1, None))(BATCH, W),
    "grad of vmap": lambda f: func.grad(summed(func.vmap(f, (1, None))), 1)(BATCH, W),
    "jacrev": lambda f: func.jacrev(f, (0, 1))(X, W),
    "jacrev twice": lambda f: func.jacrev(func.jacrev(f), 1)(X, W),
    "backward of vmap": mapped_then_backward,
    "backward of grad": backward_of_a_gradient,
    "vectorize": lambda f: torch.autograd.functional.hessian(summed(f), (X, W), vectorize=True),
    "make_fx of grad": lambda f: make_fx(func.grad(summed(f)))(X + 1, W)(X, W),
    "vmap of make_fx": lambda f: func.vmap(make_fx(lambda x, w: f(x, w))(X, W), (1, None))(BATCH, W),
    "compile": lambda f: torch.compile(func.vmap(func.grad(summed(f)), (1, None)), fullgraph=True, backend="aot_eager")(
        BATCH, W
    ),
    "jvp": lambda f: func.jvp(f, (X, W), (X.cos(), W.sin())),
    "jacfwd": lambda f: func.jacfwd(f, (0, 1))(X, W),
    "jacfwd twice": lambda f: func.jacfwd(func.jacfwd(f), 1)(X, W),
    "jacrev of jacfwd": lambda f: func.jacrev(func.jacfwd(f), 1)(X, W),
    "hessian": lambda f: func.hessian(summed(f), (0, 1))(X, W),
    "vmap of hessian": lambda f: func.vmap(func.hessian(summed(f)), (1, None))(BATCH, W),
    "linearize": lambda f: func.linearize(f, X, W)[1](X.cos(), W.sin()),
    "duals": with_duals,
    "vectorized forward mode": lambda f: torch.autograd.functional.jacobian(
        f, (X, W), vectorize=True, strategy="forward-mode"
    ),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Attempted to insert a get_attr")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_agrees_with_pytorch(name):
    torch.testing.assert_close(TRANSFORMS[name](ours), TRANSFORMS[name](theirs))


@pytest.mark.parametrize("backend", ["cpu", "simulator"])
def test_compiled_gradients_of_each_sample(backend):
    transform = TRANSFORMS["vmap of grad"]
    torch.testing.assert_close(transform(lambda x, w: ours(x, w, backend)), transform(theirs))


def test_a_batch_is_one_call():
    graph = make_fx(func.vmap(lambda x: PROGRAM.layer(x, W, "tanh")))(BATCH.T)
    assert [node.target for node in graph.graph.nodes].count(torch.ops.tc.run.default) == 1


def test_a_result_with_no_cotangent_gives_no_nan():
    gradient = func.grad(lambda x: PROGRAM.roots(x, backend="reference")[0].sum())(torch.zeros_like(X))
    assert gradient.tolist() == [2, 2, 2]


def test_integers_in_a_batch():
    take = func.vmap(lambda at: PROGRAM.take(X, at, backend="reference"))
    assert torch.equal(take(torch.tensor([2, 0])), X[[2, 0]])
    with pytest.raises(tc.BoundsError, match="subscript is 3"):
        take(torch.tensor([2, 3]))
    steps = torch.tensor(2, dtype=torch.int32)
    torch.testing.assert_close(func.vmap(lambda x: PROGRAM.power(x, steps, backend="reference"))(W), W**3)
    with pytest.raises(tc.ArgumentError, match=r"count decides a shape or a loop, so vmap cannot"):
        func.vmap(lambda count: PROGRAM.head(X, count))(torch.tensor([1, 2], dtype=torch.int32))


def test_what_is_refused():
    with pytest.raises(tc.ArgumentError, match="inout parameter"):
        func.grad(lambda x: PROGRAM.bump(x * 2))(X)
    with pytest.raises(tc.ArgumentError, match="W must be an array, not None"):
        func.vmap(lambda x: PROGRAM.layer(x, None, "tanh"))(W)
    with pytest.raises(tc.ArgumentError, match="was compiled for X"):
        func.vmap(PROGRAM.roots.compile(X, backend="reference"))(BATCH)
    with pytest.raises(tc.ArgumentError, match="a traced graph that calls layer"):
        func.grad(summed(make_fx(lambda x, w: ours(x, w))(X, W)))(X, W)
