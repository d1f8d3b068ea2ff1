"""Scans, however they are written, run in parallel and agree with the reference."""

import os
import random as python_random
import re

import numpy as np
import pytest

import tc
from tests.agreement import assert_agrees, assert_agrees_in_any_order, for_gpu, last_def, random

COUNT = int(os.environ.get("TC_FUZZ_PROGRAMS", 12))
BACKENDS = ["cpu", "simulator", "reversed", pytest.param("cuda", marks=pytest.mark.gpu)]
HEAD = "def f<T>(T({shape}) X, T({shape}) A, int n) -> (T({shape}) O, last) {{ "
STEPS = [
    "h(c) + X[t]",
    "h(c) - X[t] * A[t]",
    "A[t] * h(c) + X[t]",
    "(h(c) + X[t]) * A[t]",
    "X[t] - h(c)",
    "max(h(c), X[t] + t / 4)",
    "min(X[t] - t / 4, h(c))",
    "A[t] > 0 ? h(c) + X[t] : h(c)",
]
RANGES = ["0:t + 1", "0:t", "t:L", "t + 1:L", "2:t", "0:L - t", "0:min(t + 3, L)", "max(t - 2, 0):L"]
GUARDS = ["u <= t", "u > t", "u + t < L && A[u] > 0", "t < u + 5"]


def generated(rng):
    """A body in which `X[t]` stands for the access to step `t` of column `c`."""
    t, ends = rng.choice(["t", "t", "L - 1 - t"]), rng.choice(["0:L", "0:L", "3:L - 1", "0:n"])
    step = f"h(c) = {rng.choice(STEPS)}".replace("[t]", f"[{t}]")
    stores = rng.choice([f"{step}  O[{t}] = h(c)", f"O[{t}] = h(c) * 3  {step}", step, f"{step}  O[{t}] += h(c)"])
    op, nothing = rng.choice([("+", "0"), ("+", "0"), ("max", "T(-inf)"), ("min", "T(inf)")])
    return rng.choice(
        [
            *[f"h(c) = X[1]  O = A  for t in {ends} {{ {stores} }}  last = h"] * 3,
            f"O = X  for t in 1:L {{ O[t] = {rng.choice(STEPS[:-1]).replace('h(c)', 'O[t - 1]')} }}  last = 0",
            f"O[t] {op}=! X[u] * A[u] where t in 0:L, u in {rng.choice(RANGES)}  last = 0",
            f"O[t] {op}=! {rng.choice(GUARDS)} ? X[u] : {nothing} where t in 0:L, u in 0:L, c in 0:C  last = 0",
        ]
    )


def source_of(body, time_last):
    opening, closing = ("(c, ", ")") if time_last else ("(", ", c)")
    head = HEAD.format(shape="C, L" if time_last else "L, C")
    return head + body.replace("[", opening).replace("]", closing) + " }"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(COUNT))
def test_generated_scan(seed, backend):
    rng = python_random.Random(f"{os.environ.get('TC_FUZZ_SEED', 0)} {seed}")
    time_last, length, columns = rng.random() < 0.5, rng.choice([40, 64, 131, 512, 700]), rng.choice([1, 2, 3, 8, 37])
    shape, dtype = (
        (columns, length) if time_last else (length, columns),
        rng.choice(["int32", "int64", "float", "double"]),
    )
    source = source_of(generated(rng), time_last)
    x, a = random(*shape, dtype=dtype), random(2, *shape, dtype=dtype)[1]
    args = [x, np.tanh(a) if a.dtype.kind == "f" else 2 * a - 5, rng.choice([0, 1, length // 2, length])]
    options = tc.Options(split=rng.choice([None, 2, 5]))
    print(source, dtype, shape, options)
    assert_agrees_in_any_order(lambda: last_def(source), args, backend, options)


LOOP = "def f(float(L) a, float(L) x) -> (float(L) H) {{ h = 0.0  for t in 0:L {{ h = {}  H(t) = h }} }}"
RANGE = "def f(float(L) a, float(L) x) -> (H) {{ {} }}"
SCANS = {
    "sum": LOOP.format("h + x(t)"),
    "product": LOOP.format("h * a(t)"),
    "constant decay": LOOP.format("0.9 * h + x(t)"),
    "range": RANGE.format("H(t) max=! x(u) where t in 0:L, u in 0:t + 1"),
    "guard": RANGE.format("H(t) +=! u > t ? 0 : x(u) where t in 0:L, u in 0:L"),
    "running mean": RANGE.format("H(t) +=! x(u) / t where t in 0:L, u in 0:t"),
    "with an epilogue": RANGE.format("S = cumsum(x)  H(t) = half(S(t) * a(t))"),
    "of 16 bits": RANGE.format(
        "H(t) = half(0) where t in 0:L  h = half(0)  for t in 0:L { h = max(h, half(x(t)))  H(t) = h }"
    ),
    "of bools": RANGE.format("H(t) max=! x(u) > 2 where t in 0:L, u in t:L"),
    "from the last element": RANGE.format("H = x  for t in 1:L { H(t) += a(t) * H(t - 1) }"),
}


@pytest.mark.parametrize("name", SCANS)
def test_is_parallel(name, gpu_backend):
    function, args = last_def(SCANS[name]), [np.tanh(random(1, 300)[0]), random(300)]
    for backend in ("cpu", gpu_backend):
        assert_agrees(function, args, backend)
    large = [tc.Spec((1 << 20,), np.float32)] * 2
    assert re.search(r"summarising \d{4} chunks", for_gpu(function, large).explain())


@pytest.mark.parametrize(
    "step", ["tanh(h) + x(t)", "h * h + x(t)", "a(t) > 0 ? x(t) : h + x(t)", "max(h + a(t), x(t))"]
)
def test_what_cannot_be_regrouped_is_not(step):
    assert "scan:" not in last_def(LOOP.format(step)).compile(random(300), random(300), backend="cpu").explain()


@pytest.mark.parametrize("name", ["cumsum", "linear_scan"])
def test_a_gradient_is_a_scan_backwards(name, gpu_backend):
    args = [np.tanh(random(200, 3)), random(1, 200, 3)[0]] if name == "linear_scan" else [random(3, 200)]
    gradient, args = tc.stdlib[name].grad(), [*args, args[-1]]
    for backend in ("cpu", gpu_backend):
        assert_agrees(gradient, args, backend)
    told = for_gpu(gradient, args).explain()
    assert told.count(" scan: ") == told.count("   mapping ")


def test_a_summed_area_table_is_two_scans():
    function = last_def(
        "def f(int32(H, W) X) -> (S) { S(y, x) +=! X(i, j) where y in 0:H, x in 0:W, i in 0:y + 1, j in 0:x + 1 }"
    )
    x = random(900, 1100, dtype="int32")
    np.testing.assert_array_equal(function(x, backend="cpu"), x.cumsum(0).cumsum(1))


@pytest.mark.parametrize("backend", ["cpu", "simulator"])
@pytest.mark.parametrize("split", [None, 7])
def test_zero_stays_zero_and_nan_reaches_only_what_follows(backend, split):
    a, x = np.full(3000, 10, np.float32), np.zeros(3000, np.float32)
    a[1500], a[2990], x[2980] = 0, np.nan, 1
    assert_agrees(last_def(LOOP.format("a(t) * h + x(t)")), [a, x], backend, tc.Options(split=split))
    x[100] = np.inf
    assert_agrees(last_def(LOOP.format("h + x(t)")), [a, x], backend, tc.Options(split=split))


@pytest.mark.parametrize("shape", [(200_000, 1), (200_000, 16)])
def test_a_long_sum_does_not_drift(shape):
    function = last_def("def f(float(L, C) X) -> (S) { S(t, c) +=! X(u, c) where t in 0:L, u in 0:t + 1 }")
    x = np.full(shape, 0.1, np.float32)
    np.testing.assert_allclose(function(x, options=tc.Options(split=1)), x.cumsum(0, np.float64), rtol=1e-6)


def test_a_step_past_the_end_is_reported():
    function = last_def(source_of("h(c) = X[0]  for t in 0:n { h(c) += X[t]  O[t] = h(c) }  last = h", True))
    with pytest.raises(tc.BoundsError, match="subscript is 100"):
        function(random(2, 100), random(2, 100), 101)
