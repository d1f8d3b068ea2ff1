"""What the gradient of a loop stores, and loops whose length comes at launch."""

import numpy as np
import pytest

import tc
from tc import Spec
from tc.autodiff import checkpoints
from tests.autodiff import kit
from tests.autodiff.test_kernels import derived

WARP = """def f(double(N) a, double(N) c) -> (d) {
    T(i, j) = i == 0 && j == 0 ? 0.0 : inf where i in 0:N + 1, j in 0:N + 1
    for i in 0:N { for j in 0:N { T(i + 1, j + 1) = fabs(a(i) - c(j)) + min(T(i, j), min(T(i, j + 1), T(i + 1, j))) } }
    d = T(N, N) }"""
LU = """def f(double(N, N) X) -> (A) { A(i, j) = X(i, j) + (i == j ? 9 : 0)
    for k in 0:N { A(i, k) = A(i, k) / A(k, k) where i in k + 1:N
                   A(i, j) = A(i, j) - A(i, k) * A(k, j) where i in k + 1:N, j in k + 1:N } }"""
RING = """def f(double(N, N) X) -> (O) { O = X
    for t in 0:3 * N { O(t % N, d) = sin(O((t + 1) % N, d)) * O(t % N, d) } }"""
WAVE = """def f(double(N) X, double(N) c, int steps) -> (U) { U = X  P = X
    for t in 0:steps { W = U  W(x) = 2 * U(x) - P(x) + 0.1 * sin(c(x)) * (U(x - 1) + U(x + 1))  P = U  U = W } }"""


def largest(source, *arguments):
    return max(statement.target.size for statement in derived(kit.function(source).grad(), *arguments))


@pytest.mark.parametrize(("source", "shapes", "result"), [(WARP, 2 * [1], 0), (LU, [2], 2), (RING, [2], 2)])
def test_a_tape_keeps_only_what_is_read_and_destroyed(source, shapes, result):
    assert largest(source, *(Spec([200] * rank, "double") for rank in (*shapes, result))) <= 3 * 201**2
    rng = np.random.default_rng(0)
    gradient, arguments, values = kit.check(kit.function(source), [rng.standard_normal([7] * n) for n in shapes])
    kit.check(gradient, arguments)
    for backend in ("cpu", "simulator"):
        kit.assert_same(gradient(*arguments, backend=backend), values)


def test_a_long_loop_keeps_checkpoints():
    field = Spec(1 << 17, "double")  # 1 MiB
    assert largest(WAVE, field, field, 2000, field) == 50 << 17
    assert largest(WAVE, field, field, 100_000, field) <= 128 << 17


@pytest.mark.parametrize("steps", [-1, 0, 1, 64, 101])
def test_checkpoints_change_no_value(steps, monkeypatch):
    arguments = [*np.random.default_rng(0).uniform(-1, 0, (2, 6)), steps]
    _, arguments, values = kit.check(kit.function(WAVE), arguments, 1e-5)
    monkeypatch.setattr(checkpoints, "LARGEST_TAPE", 0)
    gradient = kit.function(f"# cut\n{WAVE}").grad()
    assert ("segment" in gradient.inlined(*arguments)) == (steps > 1)
    kit.assert_same(gradient(*arguments, backend="cpu" if steps == 101 else "reference"), values)


@pytest.mark.parametrize("backend", ["reference", "cpu", "simulator"])
@pytest.mark.parametrize(
    ("loop", "is_compiled_once"),
    [
        ("for t in 0:n { s(d) = sin(s(d)) * X(t, d) }", True),  # no longer than X
        ("for t in 0:n { s(d) = 0.5 * s(d) + X(1, d) }", True),  # with no tape
        ("for t in 1:n + 1 { s(d) = sin(s(d)) * X(1, d) }", False),
        ("for t in 0:n { for u in 0:t { s(d) = sin(s(d)) + X(u % 5, d) } }", False),
    ],
)
def test_a_length_that_comes_at_launch(loop, is_compiled_once, backend):
    source = f"def f(double(5, 2) X, int n) -> (s) {{ s(d) = X(0, d)  {loop} }}"
    f, (x,) = kit.function(source), kit.randoms(source)
    for n in (3, 5, np.array(0, np.int32)):
        gradient, arguments, values = kit.check(f, [x, n])
        kit.assert_same(gradient(*arguments, backend=backend), values)
    assert (gradient.inlined(x, 3, x[0]) == gradient.inlined(x, 4, x[0])) == is_compiled_once


@pytest.mark.parametrize("backend", ["reference", "cpu", "simulator"])
def test_a_loop_that_runs_past_its_data_fails_and_stays_inside_its_tape(backend):
    source = "def f(double(5, 2) X, int n) -> (s) { s(d) = X(0, d)  for t in 0:n { s(d) = sin(s(d)) * X(t, d) } }"
    with pytest.raises(tc.BoundsError):
        kit.function(source).grad()(*kit.randoms(source), 40, np.ones(2), backend=backend)
