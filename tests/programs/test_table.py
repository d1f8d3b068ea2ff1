import copy

import numpy as np
import pytest

import tc
from tests.programs.running import BACKENDS, assert_agree, run
from tests.programs.table import CASES, OUT_OF_BOUNDS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::tc.TCWarning")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_answers(name, backend):
    case = CASES[name]
    given, expected = copy.deepcopy(case.arguments), copy.deepcopy(case.arguments)
    results, answers = run(tc.define(case.source).f, given, backend), case.answer(*expected)
    assert [result.dtype.name for result in results] == (case.types or ["float32"] * len(answers))
    for n, (result, answer) in enumerate(zip(results, answers, strict=True)):
        assert_agree(result, answer, 2e-6, f"result {n}")
    for n, (argument, after) in enumerate(zip(given, expected)):
        assert_agree(argument, after, 2e-6, f"argument {n}")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", OUT_OF_BOUNDS)
def test_bounds_errors(name, backend):
    source, arguments, words = OUT_OF_BOUNDS[name]
    with pytest.raises(tc.BoundsError, match=words):
        run(tc.define(source).f, copy.deepcopy(arguments), backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_long_sum_does_not_drift(backend):
    x = np.full(1 << 20, 0.1, np.float32)
    (total,) = run(tc.define("def f(float(N) X) -> (s) { s +=! X(i) }").f, [x], backend)
    assert total == pytest.approx(x.sum(dtype=np.float64), rel=2e-5)  # one running total is 1% out


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("columns", [3, 5, 100])
def test_a_loop_writes_the_diagonal_of_rows_that_it_carries(backend, columns):
    source = """def f(double(2, N) X) -> (T) {
        T = X
        for t in 0:3 {
            a(i) = T(i, t)
            T(i, i) = T(i, i) + a(i) where i in 0:2
        }
    }"""
    x = np.arange(1.0, 2 * columns + 1).reshape(2, columns)
    wanted = x.copy()
    for t in range(3):
        wanted[[0, 1], [0, 1]] += wanted[:, t]
    (rows,) = run(tc.define(source).f, [x], backend)
    assert rows.tolist() == wanted.tolist()
