"""Each of PyTorch's tracers and transforms either works, or is refused by its name."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import tc

SOURCE = """
def scale(float(N) X, float(N) W, float gain) -> (Y, total) { Y(i) = gain * X(i) * W(i)  total +=! Y(i) * Y(i) }
def square(float x) -> (y) { y = x * x }
def take(float(N) X, int64(M) at) -> (Y) { Y(m) = X(at(m)) }
def outer_take(float(N) X, int64(M) at) -> (Y) { Y = take(X, at) }
def put(inout float(L) cache, float(N) X, int position) -> () { cache(position + i) = X(i) }
def bump(inout float(N) X) -> (total) { total +=! X(i)  X(i) = X(i) + 1 }
"""
X, W = torch.tensor([1.0, 2, 3]), torch.tensor([4.0, 5, 6])


@pytest.fixture(params=["cold", "warm"])
def program(request):
    """A warm call has a runner for plain tensors, which a tracer must not be given."""
    program = tc.define(SOURCE)
    if request.param == "warm":
        program.scale(X, W, 2.0), program.square(X[0]), program.bump(X.clone())
    return program


class Model(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale, self.weight = scale, torch.nn.Parameter(W.clone())

    def forward(self, x):
        return self.scale(x + 1, self.weight, 2.0)[1]


def by_hand(x, w, gain):
    return gain * x * w, (gain * x * w).square().sum()


@pytest.mark.parametrize(
    "settings", [{}, {"pre_dispatch": True}, {"tracing_mode": "fake"}, {"tracing_mode": "symbolic"}]
)
def test_make_fx(program, settings):
    graph = make_fx(lambda x, w: program.scale(x, w, 2.0), **settings)(X, W)
    x = (W + 1).requires_grad_()
    torch.testing.assert_close(graph(x, X), by_hand(x, X, 2))
    torch.testing.assert_close(*(torch.autograd.grad(f[1], x) for f in (graph(x, X), by_hand(x, X, 2))))


def test_make_fx_of_a_backward_pass(program):
    graph = make_fx(lambda x: torch.autograd.grad(program.scale(x, W, 2.0)[1], x))(X.clone().requires_grad_())
    torch.testing.assert_close(graph(W), (8 * W**3,))


def test_make_fx_of_writes_and_of_an_executable(program):
    compiled = program.scale.compile(X, W, 1.0)

    def step(x, total):
        program.bump(x, outputs=total)
        return [compiled(x, x, gain)[0] for gain in np.float32([1, 2])]

    x, total = X.clone(), torch.zeros(())
    once, twice = make_fx(step)(W.clone(), total.clone())(x, total)
    assert (x.tolist(), total.item(), once.tolist(), twice.tolist()) == ([2, 3, 4], 6, [4, 9, 16], [8, 18, 32])


def test_an_array_that_a_tracer_cannot_see_is_refused(program):
    with pytest.raises(tc.ArgumentError, match="W must be a tensor too"):
        make_fx(lambda x: program.scale(x, np.ones(3, np.float32), 2.0))(X)


@pytest.mark.parametrize("strict", [False, True])
def test_export(program, strict):
    exported, plain = torch.export.export(Model(program.scale), (X,), strict=strict), Model(by_hand)
    for module in (exported.module(), exported.run_decompositions().module()):
        torch.testing.assert_close(module(W), plain(W))
        torch.testing.assert_close(*(torch.autograd.grad(m(W), [*m.parameters()]) for m in (module, plain)))


def test_a_graph_from_another_process_says_so():
    make_fx(lambda x: tc.define(SOURCE).square(x))(X[0])
    with pytest.raises(tc.BackendError, match="the tc def scale of another process"):
        torch.ops.tc.run("scale.0123", [X, W], [2.0])


def test_vmap(program):
    x = torch.arange(24.0).reshape(2, 3, 4).requires_grad_()
    mapped = [torch.vmap(torch.vmap(lambda row, f=f: f(row, W, 2.0), 1)) for f in (program.scale, by_hand)]
    torch.testing.assert_close(*(f(x) for f in mapped))
    torch.testing.assert_close(*(torch.autograd.grad(f(x)[1].sum(), x) for f in mapped))
    assert torch.vmap(lambda row: row + program.scale(X, W, 2.0)[0])(torch.zeros(1, 3)).tolist() == [[8, 20, 36]]
    assert torch.vmap(program.square)(torch.zeros(0)).shape == (0,)
    with pytest.raises(tc.ArgumentError, match=r"under torch\.vmap"):
        torch.vmap(program.bump)(torch.zeros(2, 3))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "transform"),
    [
        ("torch.jit.trace", lambda f, x: torch.jit.trace(f, x)),
        ("torch.fx.symbolic_trace", lambda f, x: torch.fx.symbolic_trace(lambda y: f(y))),
        ("torch.func.functionalize", lambda f, x: torch.func.functionalize(f)(x)),
    ],
)
def test_the_others_are_refused_by_name(program, name, transform):
    with pytest.raises(tc.ArgumentError, match=name):
        transform(program.square, X[1].clone())
    assert program.square(X[1]) == 4


def test_a_mode_that_only_counts_changes_nothing(program):
    with FlopCounterMode(display=False):
        assert program.scale(X, W.numpy(), 2.0)[0].tolist() == [8, 20, 36]


@pytest.mark.parametrize("unchecked", [False, True])
def test_only_a_call_that_waits_for_a_check_is_kept_out_of_cuda_graphs(unchecked):
    program = tc.define(SOURCE)

    def step(x, at, cache):
        program.put(cache, x.detach(), 1, unchecked=unchecked)
        program.bump(cache)
        taken = program.outer_take(program.scale(x, x, 2.0)[0], at, unchecked=unchecked)
        return torch.autograd.grad(taken.sum(), x)

    graph = make_fx(step, tracing_mode="fake")(X.clone().requires_grad_(), torch.tensor([2, 0]), torch.zeros(9))
    ours = [node.target for node in graph.graph.nodes if getattr(node.target, "namespace", "") == "tc"]
    unsafe = [torch.Tag.cudagraph_unsafe in operator.tags for operator in ours]
    assert unsafe == [not unchecked, False, False, not unchecked, False, False]


def test_a_first_call_in_inference_mode_leaves_later_results_ordinary():
    square = tc.define(SOURCE).square
    with torch.inference_mode():
        assert square(X[1]).is_inference()
    assert not square(X[1]).is_inference()
