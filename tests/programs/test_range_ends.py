"""Ranges whose ends are read from data or passed at launch are checked before their loops run."""

from itertools import pairwise

import numpy as np
import pytest

import tc
from tc import sema
from tc.ir import walk
from tc.ir.arguments import ArrayArgument
from tc.ir.dtypes import F32, I32, I64
from tests.programs.running import BACKENDS, assert_agree, run

FAR = 2**40
X = np.float32([1, 2, 4, 8, 16, 32])
HELPERS = """
def at(float(N) x, int64 n) -> (y) { y = x(n) }
def total(float(N) x, int64 lo, int64 hi) -> (y) { y +=! x(p) where p in lo:hi }
"""
ROWS = "where p in start(r):start(r + 1)"

# For each statement, what it gives for the row `lo:hi`. Every one is in bounds for rows within 0:3.
STATEMENTS = {
    f"O(r) +=! X(p) {ROWS}": lambda lo, hi: X[lo:hi].sum(),
    f"O(r) max=! X(p) {ROWS}": lambda lo, hi: X[lo:hi].max(initial=-np.inf),
    f"O(r) argmax=! X(p) {ROWS}": lambda lo, hi: hi - 1 if lo < hi else -1,
    f"O(r) +=! X(5 - 2 * p) {ROWS}": lambda lo, hi: X[::-2][lo:hi].sum(),
    f"O(r) +=! X(p + q) {ROWS}, q in 0:2": lambda lo, hi: X[lo:hi].sum() + X[lo + 1 : hi + 1].sum(),
    f"O(r) +=! X(p) * X(q) {ROWS}, q in start(r):start(r + 1)": lambda lo, hi: X[lo:hi].sum() ** 2,
    f"O(r) +=! X(p - start(r)) {ROWS}": lambda lo, hi: X[: max(0, hi - lo)].sum(),
    f"O(r) +=! X(p / 2) {ROWS}": lambda lo, hi: X.repeat(2)[lo:hi].sum(),
    f"O(r) +=! X(r % N) > 0 ? X(p) : 0 {ROWS}": lambda lo, hi: X[lo:hi].sum(),
    f"O(r) +=! at(X, p) {ROWS}": lambda lo, hi: X[lo:hi].sum(),
    f"O(r) +=! X(p) * at(X, start(0)) {ROWS}": lambda lo, hi: X[lo:hi].sum(),
    f"O(r) +=! sum(X(p:p + 2)) {ROWS}": lambda lo, hi: X[lo:hi].sum() + X[lo + 1 : hi + 1].sum(),
    "O(r) = total(X, start(r), start(r + 1))": lambda lo, hi: X[lo:hi].sum(),
}


def rows(statement):
    return tc.define(f"{HELPERS} def f(float(N) X, int64(R) start) -> (O) {{ {statement} }}").f


def over(statement):
    return tc.define(f"{HELPERS} def f(float(N) X, int64 lo, int64 hi) -> (O) {{ {statement} }}").f


@pytest.mark.parametrize("backend", [*BACKENDS[:3], pytest.param("simulator", marks=pytest.mark.slow), BACKENDS[4]])
@pytest.mark.parametrize("statement", STATEMENTS)
def test_a_row_that_ends_far_out_is_refused_at_once(statement, backend):
    f, start = rows(statement), np.int64([0, 2, 1, 3])
    assert_agree(run(f, [X, start], backend)[0], [STATEMENTS[statement](*row) for row in pairwise(start)])
    for wild in ([0, 1, 2, FAR], [0, 0, -FAR, 1]):
        with pytest.raises(tc.BoundsError):
            run(f, [X, np.int64(wild)], backend)
        if backend in ("cpu", "simulator"):
            assert f(X, np.int64(wild), backend=backend, unchecked=True).shape == (3,)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("statement", "wanted"),
    [
        ("O +=! X(k) where k in lo:hi", 6),
        ("O = X  O(i) = 2 * X(i) where i in lo:hi", [1, 4, 8, 8, 16, 32]),
        ("O = X  O(i) +=! X(k) where i in lo:hi, k in 0:i", [0, 1, 3, 0, 0, 0]),
    ],
)
def test_ends_passed_at_launch(statement, wanted, backend):
    f = over(statement)
    assert run(f, [X, 1, 3], backend)[0].tolist() == wanted
    assert_agree(run(f, [X, FAR, -FAR], backend)[0], run(f, [X, 2, 2], backend)[0])
    with pytest.raises(tc.BoundsError, match=r"subscript is \d{10}.*, but axis 0 of \w+ covers 0:6"):
        run(f, [X, 0, FAR], backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("statement", "start", "wanted"),
    [
        (f"O(r) +=! X(p) {ROWS}", [FAR, FAR, -FAR], [0, 0]),
        (f"O(r) +=! p >= 0 && p < N ? X(p) : 0 {ROWS}", [-3, 2, 9], [3, 60]),
        (f"O(r) +=! X(r % N) < 2 ? X(p) : 0 {ROWS}", [0, 2, 9], [3, 0]),
        (f"O(r) +=! X(p) * X(q) {ROWS}, q in r:1", [0, 2, FAR], [3, 0]),
        ("O(r) = r < 1 ? total(X, start(r), start(r + 1)) : 0 where r in 0:2", [0, 2, FAR], [3, 0]),
    ],
)
def test_an_end_that_is_never_read_is_no_error(statement, start, wanted, backend):
    assert run(rows(statement), [X, np.int64(start)], backend)[0].tolist() == wanted


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("call", ["O(r) +=! X(p) where p in r + 7:start(r)", "O(r) = total(X, r + 7, start(r))"])
def test_a_range_that_is_empty_or_else_out_of_bounds(call, backend):
    assert run(rows(call), [X, np.int64([0, 8])], backend)[0].tolist() == [0, 0]
    with pytest.raises(tc.BoundsError):
        run(rows(call), [X, np.int64([0, 9])], backend)


def test_a_call_for_each_value_from_an_index_to_a_scalar():
    f = over("O(r) +=! p > 1 ? at(X, p) : 0 where r in 0:lo, p in r:hi")
    assert f(X, 2, 4, backend="reference").tolist() == [12, 12]


@pytest.mark.parametrize("backend", ["reference", "cpu", "simulator"])
@pytest.mark.parametrize("length", [0, 1])
def test_the_shortest_axes(length, backend):
    f, x = over("O +=! X(k) where k in lo:hi"), X[:length]
    assert [f(x, 0, hi, backend=backend) for hi in (0, length)] == [0, length]
    with pytest.raises(tc.BoundsError):
        f(x, 0, FAR, backend=backend)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_an_end_whose_subscript_overflows_back_into_bounds(backend):
    with pytest.raises(tc.BoundsError):
        over("O +=! X(4 * k) where k in lo:hi")(X, 0, 2**62 + 1, backend=backend)


@pytest.mark.parametrize("backend", ["reference", "cpu", "simulator"])
@pytest.mark.parametrize(("op", "wanted"), [("+=!", [1, 1, 1, 0, 0, 0]), ("max=!", [0, 1, 1, 0, 0, 0])])
def test_gradients(op, wanted, backend):
    by_rows, ones = rows(f"O(r) {op} X(p) {ROWS}").grad("X"), np.ones(2, np.float32)
    assert by_rows(X, np.int64([0, 2, 3]), ones, backend=backend).tolist() == wanted
    with pytest.raises(tc.BoundsError):
        by_rows(X, np.int64([0, 2, FAR]), ones, backend=backend)
    at_launch = over(f"O {op} X(k) where k in lo:hi").grad("X")
    assert at_launch(X, 2, 3, 1.0, backend=backend).tolist() == [0, 0, 1, 0, 0, 0]
    with pytest.raises(tc.BoundsError):
        at_launch(X, 0, FAR, 1.0, backend=backend)


@pytest.mark.parametrize(
    ("element", "subscript", "checked"),
    [(I64, "t", False), (I32, "t - start(e)", False), (I64, "2 * t + start(0)", True)],
)
def test_the_terms_need_no_checks_unless_a_subscript_may_overflow(element, subscript, checked):
    source = f"""def f(float(T, K) X, float(T, N) Y, {element}(E) start) -> (W) {{
        W(e, n, k) +=! X({subscript}, k) * Y(t, n) where t in start(e):start(e + 1)
    }}"""
    shapes = {"X": ArrayArgument(F32, (9, 4)), "Y": ArrayArgument(F32, (9, 5)), "start": ArrayArgument(element, (3,))}
    (product,) = sema.check(sema.define(source, "f.tc", []).definitions["f"], shapes).program.body
    assert walk.has_checks(product.value) == checked
    assert product.ranges[0].index.within == (0, 9)
