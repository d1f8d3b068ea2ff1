"""The built-ins, and the points where differences say nothing: ties, zeros and sides not taken."""

import numpy as np
import pytest
from scipy import special

import tc
from tc.ir.words import MATH
from tests.autodiff import kit

ARITIES = {**MATH, "min": 2, "max": 2, "abs": 1}
POSITIVE = {"erfcinv", "log", "log10", "log2", "normcdfinv", "pow", "rsqrt", "sqrt", "y0", "y1"}


def gradient(source, *arguments, backend="reference"):
    """For cotangents of 1."""
    f, arguments = kit.function(source), [np.array(a, float) if isinstance(a, list) else a for a in arguments]
    return f.grad()(*arguments, *map(np.ones_like, kit.float_results(f, arguments)), backend=backend)


def pointwise(expression, arity=1):
    parameters = ", ".join(f"double(N) {name}" for name in "ABCD"[:arity])
    return f"def f({parameters}) -> (O) {{ O(i) = {expression} }}"


@pytest.mark.parametrize("name", ARITIES)
def test_each_built_in_twice(name):
    arity, rng = ARITIES[name], np.random.default_rng(3)
    points = rng.uniform(0.1, 0.9, (arity, 6)) * (1 if name in POSITIVE else rng.choice([-1, 1], (arity, 6)))
    f = kit.function(pointwise(f"{name}({', '.join(f'{x}(i)' for x in 'ABCD'[:arity])})", arity))
    derived, arguments, _ = kit.check(f, list(points + 2 * (name == "acosh")))
    kit.check(derived, arguments)


def test_the_float_remainder():
    kit.check(kit.function(pointwise("A(i) % B(i)", 2)), [np.array([5.5, -5.5, 5.5]), np.array([2.1, 2.1, -2.1])])


@pytest.mark.parametrize(("element", "tolerance"), [("double", 1e-13), ("float", 3e-6)])
def test_digamma_keeps_its_digits(element, tolerance):
    x = np.array([1e-6, 0.3, 1, 2.5, 9, 150, 1e7, -0.4, -7.25], tc.Spec((), element).dtype)
    got = gradient(pointwise("lgamma(A(i))").replace("double", element), x)
    np.testing.assert_allclose(got, special.digamma(x.astype(float)), rtol=tolerance)


@pytest.mark.parametrize(
    ("expression", "points", "slopes"),
    [
        ("max(A(i), 0)", [-1, 0, 1], [0, 0, 1]),
        ("max(A(i), 2 * A(i))", [-1, 0, 1], [1, 1.5, 2]),
        ("fmax(A(i), sqrt(A(i)))", [-1, 4], [1, 1]),
        ("abs(A(i))", [-2, 0, 2], [-1, 0, 1]),
        ("pow(A(i), 0) + pow(A(i), 2)", [0, -3], [0, -6]),
        ("pow(0, A(i))", [2], [0]),
        ("hypot(A(i), 0)", [0, -2], [0, -1]),
        ("j1(A(i)) + cyl_bessel_i1(A(i))", [0], [1]),
        ("A(i) * detach(A(i)) + floor(A(i)) + int(A(i))", [2.5], [2.5]),
    ],
)
def test_special_points(expression, points, slopes):
    assert gradient(pointwise(expression), points).tolist() == slopes


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    "body",
    [
        "O(i) = X(i) > 0 ? sqrt(X(i)) : 0",
        "R(i) = sqrt(X(i))  O(i) = X(i) > 0 ? R(i) : 0",
        "O(i) = X(i) > 0 ? root(X(i)) : 0",
        "R(i) = sqrt(X(i))  O +=! R(i) where i in 2:3",
        "R(i) = sqrt(X(i))  R(i) = 0 where i in 0:2  O = R",
        "R(i) = sqrt(X(i))  O = R(int(X(2)) - 2)",
        "R = X  for t in 0:1 { R(i) = sqrt(R(i)) }  O(i) = X(i) > 0 ? R(i) : 0",
    ],
)
def test_what_is_not_taken_gives_no_nan(body, backend):
    source = f"def root(double x) -> (y) {{ r = sqrt(x)  y = r * r / r }}  def f(double(3) X) -> (O) {{ {body} }}"
    np.testing.assert_allclose(gradient(source, [-1, 0, 4], backend=backend), [0, 0, 0.25])


def test_a_nan_that_is_taken_shows():
    source = "def f(double(N) X) -> (O) { R(i) = sqrt(X(i))  O(i) = i > 0 ? R(i) : 0 }"
    np.testing.assert_array_equal(gradient(source, [-1, -1, 4]), [0, np.nan, 0.25])


def test_a_cotangent_of_zero_keeps_its_second_derivative():
    f = kit.function("def f(double(N) X) -> (O) { R(i) = exp(X(i))  O(i) = X(i) > 0 ? R(i) : 0 }")
    kit.check(f.grad(), [np.array([-1.0, 1.0]), np.zeros(2)])


def test_ties_share_equally():
    np.testing.assert_allclose(gradient("def f(double(N) X) -> (m) { m max=! X(i) }", [3, 1, 3]), [0.5, 0, 0.5])
    continued = "def f(double(1) S, double(N) X) -> (m) { m = S  m(j) min= X(i) }"
    kit.assert_same(gradient(continued, [1], [1, 2, 1, 1]), ([0.25], [0.25, 0, 0.25, 0.25]))
    scattered = "def f(double(2) S, double(N) X, int(N) at) -> (m) { m = S  m(at(i)) max= X(i) }"
    kit.assert_same(gradient(scattered, [1, 0], [1, 5, 5], np.int32([0, 1, 1])), ([0.5, 0], [0.5, 0.5, 0.5]))


def test_only_extremes_have_ties():
    continued = "def f(double(1) S, double(N) X) -> (m) {{ m = S  m(j) {} X(i) }}"
    kit.assert_same(gradient(continued.format("+="), [4], [2, 2]), ([1], [1, 1]))
    kit.assert_same(gradient(continued.format("*="), [4], [2, 2]), ([4], [8, 8]))
    apart = "def f(double(1) S, double(N) X) -> (m) { top max=! X(i)  m(j) = max(S(j), top) }"
    kit.assert_same(gradient(apart, [2], [2, 2]), ([0.5], [0.25, 0.25]))


def test_a_product_is_right_at_zeros():
    source, x = "def f(double(3, 3) X) -> (p) { p(i) *=! X(i, k) }", [[2, 3, 4], [2, 0, 4], [0, 3, 0]]
    assert gradient(source, x).tolist() == [[12, 8, 6], [0, 8, 0], [0, 0, 0]]
    kit.check(kit.function(source).grad(), [np.array(x, float), np.ones(3)])


@pytest.mark.parametrize("statement", ["p *=! X(i)", "p(j) = 1.0 where j in 0:1  p(i / 9) *= X(i)"])
@pytest.mark.parametrize("zeros", [3, 4])
def test_a_product_has_higher_derivatives_at_as_many_zeros(statement, zeros):
    f, x = kit.function(f"def f(double(N) X) -> (p) {{ {statement} }}"), np.array([0.0] * zeros + [2, 3])
    arguments = [x, *map(np.ones_like, kit.float_results(f, [x])), *np.eye(len(x))[: zeros - 1]]
    for _ in range(zeros):
        f = f.grad("X")
    np.testing.assert_allclose(f(*arguments, backend="reference"), 6 * np.eye(len(x))[zeros - 1])


@pytest.mark.parametrize(
    "statements",
    [
        "O = Y  O(i) max= X(k)",
        "O = Y  O(i) min= X(k) where i in 1:2",
        "O = Y  O(i) max= X(k) where i in 0:2, k in i:3",
        "O = Y  for t in 0:min(n, 3) { O(i) max= X(k) }",
        "O = Y  O(i) max= X(k) where i in 0:n",
        "O(b) = b < n ? continued(Y(b), X) : 0 where b in 0:2",
    ],
)
@pytest.mark.parametrize("element", ["double", "half"])
def test_the_inlined_text_shares_ties_as_its_def_does(statements, element):
    source = f"""def continued(double y, double(3) X) -> (m) {{ m = y  m max= X(k) }}
    def f(double(2) Y, double(3) X, int n) -> (O) {{ {statements} }}""".replace("double", element)
    arguments = [np.ones(length, tc.Spec((), element).dtype) for length in (2, 3)] + [1]
    text = kit.function(source).inlined(*arguments)
    kit.assert_same(gradient(text, *arguments), gradient(source, *arguments))


@pytest.mark.parametrize("slope", ["sqrt(X(i))", "cbrt(X(i))", "pow(X(i), 0.25)", "acos(1 - X(i))", "1 / (1 / X(i))"])
def test_the_order_of_reading_does_not_change_a_gradient_at_a_singularity(slope):
    source = f"def f(double(N) X) -> (O) {{{{ T(i) = {slope}  O(i) = T({{0}}) * T({{0}}) }}}}"
    straight = gradient(source.format("i"), [0, 1])
    np.testing.assert_array_equal(gradient(source.format("N - 1 - i"), [0, 1]), straight)
    if "/" not in slope:
        assert straight[0] == 0
        np.testing.assert_array_equal(gradient(pointwise(f"{slope} * {slope}".replace("X", "A")), [0, 1]), straight)


def test_half_gradients_are_half_and_sum_in_float():
    x, w = np.ones((5000, 2), np.float16), np.ones(2, np.float16)
    dx, dw = gradient("def f(half(N, D) X, half(D) w) -> (O) { O(n, d) = X(n, d) * w(d) }", x, w)
    assert (dx.dtype, dw.dtype, dw.tolist()) == (np.float16, np.float16, [5000, 5000])


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("source", "bad"),
    [
        ("def f(double(4) X, int(2) at) -> (O) { O(i) = X(at(i)) }", np.int32([0, 4])),
        ("def f(double(2, 2) X, int(2) at) -> (O) { O(i) = X(i, at(i)) }", np.int32([0, -1])),
        ("def f(double(4) X, int at) -> (O) { O(i) = X(at + i) where i in 0:2 }", 3),
    ],
)
def test_the_gradient_of_a_call_that_leaves_a_tensor_fails_too(source, bad, backend):
    with pytest.raises(tc.BoundsError):
        kit.function(source).grad()(*kit.randoms(source), bad, np.ones(2), backend=backend)


@pytest.mark.parametrize("backend", ["reference", "cpu", "simulator"])
@pytest.mark.parametrize(("end", "n"), [("0", 0), ("n", 0), ("n", 1), ("min(n, 1)", 0), ("min(n, 1)", 1)])
def test_a_write_that_may_be_empty_erases_only_what_it_reaches(backend, end, n):
    source = f"def f(double(2, 1) X, int n) -> (O) {{ O = X  O(j, i) = 5 where j in 0:2, i in 0:{end} }}"
    assert gradient(source, [[1], [2]], n, backend=backend).tolist() == [[1 - n]] * 2


@pytest.mark.parametrize("backend", ["cpu", "simulator"])
def test_a_loop_that_reads_the_diagonal_of_its_rows(backend):
    source = """def f(double(2, 5) X, int n) -> (T) {
        T = X
        for t in 0:6 { T(i, n) = sin(T(i, i)) + tanh(T(i, min(t, 4))) where i in 0:2 }
    }"""
    gradient, arguments, values = kit.check(kit.function(source), [*kit.randoms(source), 3])
    kit.assert_same(gradient(*arguments, backend=backend), values)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("statements", "wanted"),
    [
        ("m max=! X(i)", [0, 0.5, 0, 0.5]),
        ("m min=! X(i) where i in 0:3", [0, 1, 0, 0]),
        ("m = X(2)  m max= X(i) where i in 0:2", [0, 1, 0, 0]),
        ("m = X(3)  m max= X(2 * i) where i in 0:2", [0, 0, 0, 1]),
        ("m = X(3)  m max= X(i) where i in 0:2", [0, 0.5, 0, 0.5]),
        ("m(j) = X(0) where j in 0:1  m(i % 1) max= X(i) where i in 1:3", [0, 1, 0, 0]),
        ("m = max(X(0), X(1)) + min(X(3), X(2))", [0, 1, 0, 1]),
        ("m = max(X(1), X(3))", [0, 0.5, 0, 0.5]),
        ("m = max(X(0), nan) + max(X(1), 0)", [0, 1, 0, 0]),
        ("m = fmax(X(0), X(1)) + fmin(X(3), 0)", [1, 0, 0, 0]),
        ("P(h, w) = X(2 * h + w) where h in 0:2, w in 0:2  m = max_pool2d(P, 2)", [0, 0.5, 0, 0.5]),
    ],
)
def test_an_extreme_that_is_nan_sends_its_gradient_to_the_nans(statements, wanted, backend):
    source = f"def f(double(4) X) -> (m) {{ {statements} }}"
    assert gradient(source, [1, np.nan, 3, np.nan], backend=backend).tolist() == wanted
