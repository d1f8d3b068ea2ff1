"""What the search may try is right, and never less accurate than the default."""

import json
import random as seeded

import numpy as np
import pytest

import tc
from tc.api.tune import space
from tc.options import Cpu, Gpu
from tc.runtime import cpu
from tests.agreement import assert_agrees, last_def, random

DENSE = """def f({0}(M,K) A, {0}(N,K) B, {0}(N) c) -> (Y) {{
    Y(m,n) +=! A(m,k) * B(n,k)  Y(m,n) = fmax(Y(m,n) + c(n), 0) }}"""
ATTENTION = """def f(half(H,S,D) Q, half(H,S,D) K, half(H,S,D) V) -> (O) {
    P(h,s,t) +=! Q(h,s,d) * K(h,t,d) / 8  W = softmax(P)  O(h,s,d) +=! W(h,s,t) * V(h,t,d) }"""
CONVOLUTION = """def f(float(B,C,H,W) X, float(F,C,3,3) K) -> (O) {
    O(b,f,y,x) +=! X(b,c,y + p,x + q) * K(f,c,p,q) }"""
PROGRAMS = {
    "dense": (DENSE.format("float"), "float", [(70, 100), (90, 100), (90,)]),
    "half_dense": (DENSE.format("half"), "half", [(136, 200), (72, 200), (72,)]),
    "attention": (ATTENTION, "half", [(2, 80, 64)] * 3),
    "convolution": (CONVOLUTION, "float", [(2, 9, 12, 11), (24, 9, 3, 3)]),
    "softmax": ("def f(float(M,N) X) -> (Y) { Y = softmax(X) }", "float", [(7, 1030)]),
    "column_sum": ("def f(float(M,N) X) -> (Y) { Y(n) +=! X(m,n) }", "float", [(700, 36)]),
    "transpose": ("def f(float(M,N) X) -> (Y) { Y(n,m) = 2 * X(m,n) }", "float", [(68, 100)]),
    "pointwise": ("def f(float(M,N) X, float(N) c) -> (Y) { Y(m,n) = X(m,n) + c(n) }", "float", [(37, 52), (52,)]),
}


def check_sample(name, seed, backend, target):
    """The first candidate of this seed that is possible."""
    source, dtype, shapes = PROGRAMS[name]
    f, args = last_def(source), [random(*shape, dtype=dtype) for shape in shapes]
    rng, knobs = seeded.Random(f"{name}{seed}"), space.knobs(target)
    for _ in range(30):
        options = space.mutated(space.mutated(tc.Options(), knobs, rng), knobs, rng)
        print(options)
        try:
            f.compile(*args, backend=backend, options=options)
        except tc.ArgumentError:
            continue
        return assert_agrees(f, args, backend, options)
    pytest.fail("no candidate was possible")


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))])
def test_cuda_candidates_are_right(name, seed):
    check_sample(name, seed, "simulator", Gpu())


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("seed", range(4))
def test_cpu_candidates_are_right(name, seed):
    check_sample(name, seed, "cpu", cpu.host())


def walked(target, reads):
    walk, tried = space.Walk(target, seed=0), [tc.Options()]
    while len(tried) < 150 and (options := walk.propose(tc.Options(), tried)):
        walk.learn(tc.Options(), options, any(getattr(options, name) for name in reads))
        tried.append(options)
    return tried


@pytest.mark.parametrize("target", [Gpu(), Gpu("sm_80"), Cpu()], ids=str)
def test_a_walk_repeats_nothing_and_keeps_accuracy(target):
    tried = walked(target, ["tile", "unroll", "wgmma"])
    assert len(set(tried)) == len(tried) > 100
    assert not any(options.tf32 or options.fast_math for options in tried)
    assert any(options.wgmma for options in tried) == (target == Gpu())


def test_a_walk_leaves_alone_the_knobs_that_change_nothing():
    tried = walked(Gpu(), ["threads"])
    assert sum(options.tile is not None for options in tried) == 4
    assert {options.threads for options in tried} == set(space.knobs(Gpu())["threads"])


def test_each_kernel_takes_its_own_settings():
    f = tc.define("""def f(float(M,K) A, float(K,K) B) -> (C, s) {
        C(m,n) +=! A(m,k) * B(k,n)  s(n) +=! C(m,n) * C(M - 1 - m,n) }""").f
    a, b = np.ones((600, 512), np.float32), np.eye(512, dtype=np.float32)
    options = tc.Options(
        kernels={1: {"tile": [48, 64, 128], "mapping": "contraction", "pack": True}, 2: {"mapping": "rows"}}
    )
    compiled = f.compile(a, b, backend="cpu", options=options)
    assert "48 m x 64 n, 128 k" in compiled.explain() and "rows:" in compiled.explain()
    np.testing.assert_array_equal(compiled(a, b)[1], np.full(512, 600))
    assert eval(repr(options)) == options == tc.Options(**json.loads(json.dumps(vars(options))))


@pytest.mark.parametrize("kernels", [3, {0: {}}, {1: {"tf32": True}}, {1: {"unroll": 99}}, {1: 5}])
def test_bad_settings_for_a_kernel_are_refused(kernels):
    with pytest.raises(tc.ArgumentError, match="Options: "):
        tc.Options(kernels=kernels)


def test_trials_go_to_the_kernels_that_take_the_time():
    walks, tried = space.Walks(Cpu(), 0, {(1, 3): 0.9, (2,): 0.1}), [tc.Options()]
    for _ in range(30):
        tried.append(walks.propose(tried[0], tried))
        walks.learn(tried[0], tried[-1], changed_plan=True)
    turned = [tuple(dict(options.kernels)) for options in tried]
    assert len(set(tried)) == len(tried) and turned.count((1, 3)) > 6 * turned.count((2,)) > 0
