"""Stencil pipelines and time steps run on overlapped tiles, and agree with the reference bit for bit on integers."""

import os
import random as python_random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import tc
from tc.analysis import overlap
from tc.runtime import simulator
from tc.runtime.executor import trips
from tests.agreement import assert_agrees, assert_agrees_in_any_order, for_gpu, last_def, random

COUNT = int(os.environ.get("TC_FUZZ_PROGRAMS", 8))
BACKENDS = ["cpu", "simulator", "reversed", pytest.param("cuda", marks=pytest.mark.gpu)]
SHAPES = [(20_011,), (70, 301), (530, 37), (64, 512), (3, 41, 150), (24, 29, 40), (90, 70, 3)]
EDGES = {
    "clamped": "min(max({i} + {k}, 0), {n} - 1)",
    "mirrored": "{n} - 1 - abs({n} - 1 - abs({i} + {k}))",
    "periodic": "({i} + {k}) % {n}",
    "left out": "{i} + {k}",
}


def generated(rng, shape):
    """Stages that each read earlier ones nearby, as a pipeline or as the body of a loop."""
    indices, sizes = "zyx"[-len(shape) :], "DHW"[-len(shape) :]
    point, moving = ", ".join(indices), [i for i, n in zip(indices, shape) if n > 3]
    edge, looped = rng.choice(list(EDGES)), rng.random() < 0.6
    every = " where " + ", ".join(f"{i} in 0:{n}" for i, n in zip(indices, sizes))

    def read(tensor, along):
        offsets = {i: rng.randint(-2, 2) for i in along}
        at = (EDGES[edge].format(i=i, k=offsets[i], n=n) if i in along else i for i, n in zip(indices, sizes))
        return f"{rng.randint(1, 5)} * {tensor}({', '.join(at)})"

    def stage(target, sources):
        along = rng.choice([moving, moving, [rng.choice(moving)]])
        terms = " + ".join(read(source, along) for source in [sources[-1], *rng.choices(sources, k=2)])
        return f"{target}({point}) = ({terms} + {rng.choice(['1', *indices, 't' * looped or '2'])}) % 1009"

    whole = "" if edge == "left out" else every
    if looped:
        steps = rng.choice(
            [
                [stage("U", ["U"])],
                [stage("V", ["U"]), stage("U", ["X", "V"])],
                [stage("U", ["U", "V"]), stage("V", ["V", "U"])],
                ["T = U", stage("T", ["V", "U"]), "V = U", "U = T"],
                [f"U({', '.join(str(n // 2) for n in shape)}) += t", stage("U", ["U"])],
            ]
        )
        steps = "  ".join(s + whole * ("% 1009" in s) for s in steps)
        body = f"U = X  V = X  for t in {rng.choice(['0:n', '2:n', '0:8', '1:12'])} {{ {steps} }}"
    else:
        stages = [stage("A", ["X"]), stage("V", ["A"]), stage("B", ["X", "A", "V"]), stage("U", ["A", "B"])]
        body = "  ".join(s + whole for s in stages)
    return f"def f(int32({', '.join(sizes)}) X, int n) -> (U{rng.choice(['', ', V'])}) {{ {body} }}"


@pytest.fixture
def tiles_always_pay(monkeypatch):
    """At sizes that the reference can run, they seldom would."""
    monkeypatch.setattr(overlap, "apart", lambda members, target: 1e18)


@pytest.mark.filterwarnings("ignore::tc.TCWarning")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(COUNT))
def test_generated_stencil(seed, backend, tiles_always_pay):
    rng = python_random.Random(f"{os.environ.get('TC_FUZZ_SEED', 0)} {seed}")
    shape = rng.choice(SHAPES)
    source, args = generated(rng, shape), [random(*shape, dtype="int32", below=1009), rng.randint(0, 13)]
    print(source, shape, args[1])
    assert_agrees_in_any_order(lambda: last_def(source), args, backend)


HEAT = """def f(float(H, W) X, int steps) -> (U) { U = X
    for t in 0:steps { U(y, x) = 0.2 * (U(y, x) + U(y - 1, x) + U(y + 1, x) + U(y, x - 1) + U(y, x + 1)) } }"""
WAVE = """def f(float(D, H, W) X, float(D, H, W) c) -> (U) { U = X  P = X
    for t in 0:12 { N = U
        N(z, y, x) = 2 * U(z, y, x) - P(z, y, x) + c(z, y, x) / 16
            * (U(z - 1, y, x) + U(z + 1, y, x) + U(z, y - 1, x) + U(z, y + 1, x) + U(z, y, x - 1) + U(z, y, x + 1))
        P = U  U = N } }"""
SEPARABLE = """def f<T>(T(H, W, 3) X, T(7) g) -> (O) {
    A(y, x, c) +=! g(k) * X(y, min(max(x + k - 3, 0), W - 1), c) where x in 0:W
    O(y, x, c) +=! g(k) * A(min(max(y + k - 3, 0), H - 1), x, c) where y in 0:H }"""
CORNERS = """def f(float(H, W, 2) X) -> (R) { G(y, x) +=! X(y, x, c) * X(y, x, c)
    dx(y, x) = G(y, x + 1) - G(y, x - 1)  dy(y, x) = G(y + 1, x) - G(y - 1, x)
    a(y, x) +=! dx(y + i, x + j) * dx(y + i, x + j) where i in -1:2, j in -1:2
    b(y, x) +=! dy(y + i, x + j) * dy(y + i, x + j) where i in -1:2, j in -1:2
    R(y, x) = a(y, x) * b(y, x) - 0.04 * (a(y, x) + b(y, x)) }"""
POINT_BY_POINT = """def f(inout int32(N, N) U, inout int32(N, N) V, int steps) -> () { for t in 0:steps {
    for y in 1:N - 1 { for x in 1:N - 1 { V(y, x) = (U(y - 1, x) + 2 * U(y, x + 1) + U(y + 1, x - 1)) % 1009 } }
    for y in 1:N - 1 { for x in 1:N - 1 { U(y, x) = (V(y + 1, x) + 3 * V(y, x - 1) + t) % 1009 } } } }"""
CASES = {
    "time steps": (HEAT, lambda: [random(150, 1400), 11]),
    "in three dimensions": (WAVE, lambda: [random(33, 40, 70), np.tanh(random(1, 33, 40, 70)[0])]),
    "separable": (SEPARABLE, lambda: [random(200, 301, 3), random(7)]),
    "separable, of 16 bits": (SEPARABLE, lambda: [random(200, 301, 3, dtype="half"), random(7, dtype="half")]),
    "corners": (CORNERS, lambda: [random(300, 410, 2)]),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_tiles_overlap(name, backend, tiles_always_pay):
    source, args = CASES[name][0], CASES[name][1]()
    assert_agrees_in_any_order(lambda: last_def(source), args, backend)
    compiled = last_def(source).compile(*args, backend="cpu") if backend == "cpu" else for_gpu(last_def(source), args)
    assert "overlapped tiles" in compiled.explain()


def test_loops_over_the_points_are_tiled_in_time_too(tiles_always_pay):
    function, x = last_def(POINT_BY_POINT), random(2, 150, 150, dtype="int32")
    u, v = x.copy()
    for t in range(7):
        v[1:-1, 1:-1] = (u[:-2, 1:-1] + 2 * u[1:-1, 2:] + u[2:, :-2]) % 1009
        u[1:-1, 1:-1] = (v[2:, 1:-1] + 3 * v[1:-1, :-2] + t) % 1009
    assert "overlapped tiles" in function.compile(*x, 7, backend="cpu").explain()
    function(*x, 7, backend="cpu")
    np.testing.assert_array_equal(x, [u, v])


def test_a_pipeline_stores_nothing():
    compiled = for_gpu(last_def(CORNERS), [tc.Spec((4000, 6000, 2), np.float32)])
    assert (len(compiled.plan["launches"]), compiled.scratch_bytes) == (1, 0)


@pytest.mark.parametrize("steps", [-1, 0, 1, 2, 7, 24])
def test_any_number_of_steps_changes_no_bit(steps):
    x, function = random(150, 700), last_def(HEAT)
    np.testing.assert_array_equal(function(x, steps, backend="cpu"), function(x, steps, backend="reference"))


def test_a_host_may_run_the_iterations_that_ours_skip():
    function, args = last_def(HEAT), [random(150, 200), 9]
    assert " by " in for_gpu(function, args).explain()
    with mock.patch.object(simulator, "trips", lambda repeat, scalars: trips(replace(repeat, period=1), scalars)):
        assert_agrees(function, args, "simulator")


def test_buffers_take_turns_where_tiles_do_not_pay():
    function = last_def("""def f(int32(N, N, N) X) -> (U) { U = X  for t in 0:5 {
        U(z, y, x) = (U(z - 7, y, x) + U(z + 7, y - 7, x) + U(z, y + 7, x - 7) + U(z, y, x + 7)) % 1009 } }""")
    assert_agrees(function, [random(32, 32, 32, dtype="int32")], "cpu")
    repeat = for_gpu(function, [tc.Spec((400, 400, 400), np.int32)]).plan["launches"][-1]
    assert (repeat["to"], len(repeat["launches"])) == (3, 2)


def test_buffers_take_turns_when_a_step_also_updates_part_of_its_state():
    function = last_def("""def f(int32(H, W) X) -> (U) { U = X  for t in 1:4 {
        U(t, x) max= U((x + 1) % H, x) where x in 0:W
        U(y, 2 * x) += X(y, t) where y in 0:H, x in 0:W / 2
        U(y, x) = U(y, x) % 7 - 3 } }""")
    assert_agrees(function, [random(128, 256, dtype="int32")], "cpu")
