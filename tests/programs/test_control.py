"""Loops with a step or a `while` give what the same loops give in Python, and cost what they run."""

import numpy as np
import pytest

import tc
from tests.autodiff import kit
from tests.programs.running import BACKENDS, assert_agree, run

HUGE = 2**31 - 1  # a back end that sat out the iterations up to it would take minutes
RNG = np.random.default_rng(0)
COLLATZ = """def steps(int start, int limit) -> (count) {
    n = start  count = 0
    for t in 0:limit while n != 1 { n = n % 2 == 0 ? n / 2 : 3 * n + 1  count += 1 } }
"""
HALVE = """def halve(double(N) X, int limit) -> (U, count) {
    U = X  top max=! X(i)  count = 0
    for t in 0:limit while top > 1 { U(i) = U(N - 1 - i) / 2  top max=! U(i)  count += 1 } }
"""
ROWS = HALVE + "def f(double(B, N) X, int limit) -> (U, count) { U(b, *), count(b) = halve(X(b, *), limit) }"


def collatz(n, limit=HUGE):
    count = 0
    while n != 1 and count < limit:
        n, count = 3 * n + 1 if n % 2 else n // 2, count + 1
    return count


def halve(x, limit=HUGE):
    count = 0
    while x.max() > 1 and count < limit:
        x, count = x[::-1] / 2, count + 1
    return x, count


def rows(x, limit):
    return tuple(np.array(part) for part in zip(*(halve(row, limit) for row in x)))


def spread(*shape):
    """Rows that need different numbers of halvings, some none."""
    return RNG.uniform(0, 1, shape) * 2.0 ** RNG.integers(-1, 9, (*shape[:-1], 1))


def stepped(x, lo, hi, step):
    total = 0
    for t in range(lo, hi, step):
        total = total * 0.5 + x[t] * t
    return total


STEPPED = (
    "def f(double(N) X, int lo, int hi, int step) -> (s) { s = 0.0  for t in lo:hi:step { s = s * 0.5 + X(t) * t } }"
)
STARTS = np.arange(1, 71, dtype=np.int32)
CASES = {
    "backwards": (STEPPED, [spread(20), 19, 2, -3], stepped),
    "long strides": (STEPPED, [spread(99), 3, 99, 16], stepped),
    "each point by itself": (
        COLLATZ + "def f(int(N) X, int limit) -> (O) { O(i) = steps(X(i), limit) }",
        [STARTS, HUGE],
        lambda x, limit: np.array([collatz(n) for n in x]),
    ),
    "repeated launches": (HALVE, [spread(2, 40_001)[0] * 50, HUGE], halve),
    "a block for each row": (ROWS, [spread(6, 70), HUGE], rows),
    "limits from data": (
        COLLATZ + "def f(int(N) X, int(N) limit) -> (O) { O(i) = X(i) > 0 ? steps(X(i), limit(i)) : -1 }",
        [STARTS - 3, np.int32([5, HUGE] * 35)],
        lambda x, limits: np.array([collatz(n, limit) if n > 0 else -1 for n, limit in zip(x, limits)]),
    ),
    "one block": (HALVE, [spread(2, 300)[0] * 50, HUGE], halve),
    "the limit comes first": (ROWS, [spread(5, 3), 2], rows),
    "large rows": (ROWS, [spread(2, 300_001) * 4, HUGE], rows),
    "nested": (
        COLLATZ
        + """def f(int most) -> (n) { n = 0  for t in 1:2000000000 while steps(t, 2000000000) < most { n = t } }""",
        [100],
        lambda most: 26,
    ),
    "nested launches": (
        HALVE
        + """def f(double(N) X, int limit) -> (U, total) { U = X  total = 0
            for s in 0:limit while total < 9 { U(i) = U(i) * 8  U, n = halve(U, limit)  total += n } }""",
        [np.linspace(0, 0.9, 70_001), HUGE],
        lambda x, limit: (x[::-1], 9),
    ),
    "a table that is not filled": (
        "def f(double(N) X) -> (double(N) Y) { for t in N - 1:-1:-2 while X(t) > 0 { Y(t) = X(t) } }",
        [np.array([1.0, 1, -1, 1, 2, 3, 4])],
        lambda x: np.array([0, 0, 0, 0, 2, 0, 4]),
    ),
    "the condition guards the body": (
        "def f(double(N) X) -> (s) { s = 0.0  for t in 0:1000 while s < 3 { s += X(t) } }",
        [np.ones(3)],
        lambda x: 3,
    ),
    "inout": (
        """def fill(inout double(N) Y, double top) -> () { for t in 0:N while Y(t) < top { Y(t) = top } }
        def f(double(B, N) X) -> (Y) { Y = X  for b in 0:B { fill(Y(b, *), 2.5) } }""",
        [np.array([[1.0, 2, 3, 1], [3, 1, 1, 1], [0, 0, 0, 0]])],
        lambda x: np.array([[2.5, 2.5, 3, 1], [3, 1, 1, 1], [2.5] * 4]),
    ),
    "never": (
        "def f(double x) -> (y) { y = x  z = 0  for t in 0:2000000000 while z > 0 { y += 1 } }",
        [2.0],
        lambda x: x,
    ),
}
QUICK = list(CASES)[:5]


def function(source):
    return kit.function(source)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in CASES])
def test_loops_give_what_python_gives(name, backend):
    source, arguments, python = CASES[name]
    for got, wanted in zip(run(function(source), arguments, backend), kit.as_tuple(python(*arguments)), strict=True):
        assert_agree(got, wanted, 1e-13)


def test_every_small_range_is_pythons():
    f, x = function(STEPPED), spread(8)
    for lo, hi, step in np.ndindex(8, 10, 7):
        if step != 3:
            assert f(x, lo, hi - 1, step - 3, backend="reference") == stepped(x, lo, hi - 1, step - 3)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_condition_that_lets_a_subscript_out_is_an_error_as_it_runs(backend):
    with pytest.raises(tc.BoundsError, match="subscript is 3"):
        function(CASES["the condition guards the body"][0])(np.zeros(3), backend=backend)


def test_a_condition_on_the_variable_proves_the_body_safe():
    f = function("def f(float(N) X) -> (s) { s = 0.0  for t in 0:1000 while t < N && X(t) > 0 { s += X(t) } }")
    assert not f.compile(tc.Spec((9,)), backend="cuda", arch="sm_90").plan["checks"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("for t in 0:N:0 { s += 1 }", "step cannot be 0"),
        ("for t in 0:N:N - 4 { s += 1 }", "step cannot be 0: N = 4"),
        ("for t in 0:N:0.5 { s += 1 }", "a step must be an integer"),
        ("for k in 1:3 { for t in 0:N:k { s += 1 } }", "step cannot depend on the loop variable `k`"),
        ("for t in N:0:-2 { s += X(t) }", "reaches 4 when t = 4"),
        ("for t in 0:9 while X(i) > 1 { s += 1 }", "`i` is an index.*reduce it first"),
        ("for t in 0:9 while X { s += 1 }", "this has 1 axis"),
        ("for t in 0:9 while s { s += 1 }", "is a float; compare it"),
        ("for t in 0:9 while gap > 1 { gap = 0  s += 1 }", "`gap` is read before"),
        ("for t in 0:9 while bump(s) > 1 { s += 1 }", "inout"),
        ("while s > 1 { s += 1 }", "belongs to a `for` loop"),
    ],
)
def test_a_bad_loop_is_refused(body, message):
    bump = "def bump(inout double x) -> (y) { x += 1  y = x }"
    with pytest.raises(tc.CompileError, match=message):
        function(f"{bump}\ndef f(double(N) X) -> (s) {{ s = 0.0  {body} }}")(np.ones(4), backend="reference")


def test_while_is_still_a_name():
    f = function("def f(int while) -> (s) { s = 0  for t in while:while + 9:while while while > s { s += 1 } }")
    assert f(2, backend="reference") == 2


def test_a_step_hides_no_scan_and_no_wavefront():
    scan = "def f(float(N) X) -> (S) { S = X  for t in N - 2:-1:-1 { S(t) += S(t + 1) } }"
    table = """def f(float(N, N) X) -> (A) { A = X
        for i in N - 2:-1:-1 { for j in 2:N:2 { A(i, j) = max(A(i + 1, j), A(i, j - 2)) + X(i, j) } } }"""
    for source, shape, mapping in ((scan, (1 << 20,), "scan"), (table, (2048, 2048), "wavefront")):
        assert mapping in function(source).compile(tc.Spec(shape), backend="cuda", arch="sm_90").source


def test_the_plan_names_the_flag_of_a_loop_that_repeats_its_launches():
    plan = function(HALVE).compile(tc.Spec((1 << 22,), "float64"), 50, backend="cuda", arch="sm_90").plan
    (loop,) = (entry for entry in plan["launches"] if "repeat" in entry)
    assert all(loop["while"] in launch["args"] for launch in loop["launches"])


ROOT = """def root(double a, int limit) -> (x) { x = a
    for t in 0:limit while fabs(x * x - a) > 1e-3 { x = (x + a / x) / 2 } }
"""
DESCENT = """def f(double(N, N) A, double(N) b, int limit) -> (x) {
    x(i) = 0.0 where i in 0:N  r = b  rr = dot(r, r)
    for t in 0:limit while rr > 1e-4 {
        q = matmul(r, A)  alpha = rr / dot(r, q)
        x(i) += alpha * r(i)  r(i) += -alpha * q(i)  rr = dot(r, r) } }"""
GRADIENTS = {
    "step": (STEPPED, [spread(20), 19, 2, -3]),
    "mapped": (
        ROOT + "def f(double(N) A, int limit) -> (X) { X(i) = root(A(i), limit) }",
        [np.array([1, 2.0, 900]), 30],
    ),
    "long strides": (STEPPED, [spread(99), 3, 99, 16]),
    "descent": (DESCENT, [np.eye(5) + 0.1 * RNG.uniform(size=(5, 5)), spread(5) + 1, 100]),
    "rows": (ROWS, [spread(6, 20), 12]),
    "by the variable": (
        """def f(double(N) X) -> (s) { s = 0.1
            for t in 0:1000 while s < 3 { s += sin(s) * X(t)  for u in 0:t { s += X(u) / 9 } } }""",
        [np.full(9, 0.9)],
    ),
    "a huge limit": (
        ROOT + "def f(double(N) A, int limit) -> (X) { X(i) = root(A(i), limit) }",
        [np.array([1, 2.0, 900]), HUGE],
    ),
}


@pytest.mark.parametrize(
    "name", [n if n in ("step", "mapped") else pytest.param(n, marks=pytest.mark.slow) for n in GRADIENTS]
)
def test_gradients_follow_the_iterations_that_ran(name):
    source, arguments = GRADIENTS[name]
    gradient, given, wanted = kit.check(function(source), arguments)
    for backend in ("cpu", "simulator"):
        kit.assert_same(gradient(*given, backend=backend), wanted)


def test_every_loop_of_a_gradient_may_end_early():
    source, arguments = GRADIENTS["a huge limit"]
    text = function(source).grad().inlined(*arguments, np.ones(3))
    loops = [line for line in text.splitlines() if line.lstrip().startswith("for ")]
    assert loops and all(" while " in line for line in loops)


@pytest.mark.slow
def test_the_iteration_that_is_not_run_gives_a_gradient_no_nan():
    """After one step the residual is exactly 0, and so the next step would divide 0 by 0."""
    arguments = np.eye(40) * 2, np.ones(40), 10, np.ones(40)
    for backend in ("reference", "cpu"):
        assert all(np.isfinite(g).all() for g in function(DESCENT).grad()(*arguments, backend=backend))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "simulator"])
def test_the_idle_points_of_a_class_of_sizes_end_too(backend):
    """They hold zeros, which never reach 1."""
    points, by_rows = (
        function(CASES["each point by itself"][0]),
        function(ROWS.replace("top > 1", "top > 1 || top == 0")),
    )
    for n in (40, 50, 61):
        assert_agree(points(STARTS[:n], HUGE, backend=backend), [collatz(k) for k in STARTS[:n]])
        for shape in ((n, 70), (n // 10, 100_000)):
            x = spread(*shape)
            assert_agree(by_rows(x, HUGE, backend=backend)[0], rows(x, HUGE)[0])
