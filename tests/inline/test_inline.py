"""The shape of what the inliner makes. That it computes the same is checked under tests/programs."""

import numpy as np
import pytest

import tc
from tc import reference, sema
from tc.inline import inline
from tc.ir import build, walk
from tc.ir.arguments import ArrayArgument, NumberArgument
from tc.ir.dtypes import F32, I32
from tc.ir.expr import Check, Op, Select
from tc.ir.program import Loop, Map, Update, statements
from tc.ir.verify import verify
from tests.programs.table import DOT, PRODUCT, PUT


def checked(source, **arguments):
    """A tuple is the shape of a float tensor, and a list that of an int32 one."""
    given = {
        name: NumberArgument(a) if isinstance(a, int) else ArrayArgument(F32 if isinstance(a, tuple) else I32, tuple(a))
        for name, a in arguments.items()
    }
    return sema.check(sema.define(source, "test.tc", []).definitions["f"], given).program


def flat(source, **arguments):
    program = inline(checked(source, **arguments))
    verify(program)
    return program


def test_views_and_results_are_not_copied():
    source = "def f(float(S, M, K) A, float(K, N) B) -> (O) { T = B  O(s, *, *) = times(A(s, 1:M, *), T) }"
    program = flat(PRODUCT + source, A=(2, 4, 5), B=(5, 6))
    (product,) = program.body
    assert walk.tensors(product.value) == list(program.parameters)
    assert program.results == (("O", product.target),)
    assert not any(isinstance(node, Select) for node in walk.nodes(product.value))


def test_only_statements_that_vary_are_mapped():
    source = """def g(float(N) x, float(N) w) -> (y) { norm +=! w(i) * w(i)  y(i) = x(i) / norm }
    def f(float(A, B, N) X, float(B, N) W) -> (O) { O(a, b, *) = g(X(a, b, *), W(b, *)) }"""
    assert [s.target.shape for s in flat(source, X=(2, 3, 5), W=(3, 5)).body] == [(3,), (2, 3, 5)]


def test_a_guarded_product_is_still_a_product():
    source = "def f(float(R, C) X) -> (O) { O(r) = r > 0 ? inner(X(r - 1, *), X(r, *)) : 0 where r in 0:R }"
    value = flat(DOT + source, X=(4, 3)).body[0].value
    assert isinstance(value, Op)
    assert [type(factor).__name__ for factor in value.args] == ["Select", "Load"]


def test_appending_through_nested_views_in_a_loop_touches_one_row():
    source = """def both(inout float(2, L, D) kv, float(D) row, int at) -> () {
        for h in 0:2 { put(kv(h, *, *), row, at) }
    }
    def f(inout float(A, 2, L, D) cache, float(D) row, int at) -> () {
        for a in 0:A { both(cache(a, *, *, *), row, at) }
    }"""
    program = flat(PUT + source, cache=(3, 2, 100, 8), row=(8,), at=5)
    (update,) = statements(program.body)
    assert isinstance(update, Update)
    assert update.target.shape == (3, 2, 100, 8)
    assert [r.index.extent for r in update.ranges] == [8]


def test_statements_and_checks_know_the_calls_that_led_to_them():
    source = """def pick(float(N) x, int at) -> (y) { y = x(at) }
    def g(float(N) x, int at) -> (y) { y = pick(x, at) + pick(x, at + 1) }
    def f(float(N) x, int at) -> (y) { y = g(x, at) }"""
    second = flat(source, x=(4,), at=1).body[1]
    (check,) = (node for node in walk.nodes(second.value) if isinstance(node, Check))
    for origin in (second.origin, check.site.origin):
        assert [(site.caller, site.callee, site.ordinal) for site in origin.calls] == [("f", "g", 1), ("g", "pick", 2)]


@pytest.mark.parametrize("bounds", ["0:n / 2", "n / 3:n", "0:min(n, 4)", "1:max(n, 0)", "n % 3:2 * n", "-(n / 2):0"])
def test_loop_bounds_become_linear(bounds):
    source = f"def f(int n) -> (s) {{ s = 0.0  for t in {bounds} {{ s = 2 * s + t }} }}"
    whole, inlined = checked(source, n=5), flat(source, n=5)
    (loop,) = (node for node in inlined.body if isinstance(node, Loop))
    for end in (loop.range.lo, loop.range.hi):
        assert not any(isinstance(term, Op | Select) for term in build.linear(end).terms)
    for n in range(-3, 9):
        assert reference.evaluate(inlined, {"n": n}) == reference.evaluate(whole, {"n": n})


def test_a_check_in_an_inner_loop_limits_a_loop_whose_length_is_data():
    source = """def g(float(N) x, int n) -> (s) { s = 0.0  for a in 0:n { for b in 1:3 { s += x(a) * b } } }
    def f(float(R, N) X, int32(R) lengths) -> (O) { O(r) = g(X(r, *), lengths(r)) }"""
    values = {"X": np.ones((2, 4), np.float32), "lengths": np.int32([4, 1])}
    assert reference.evaluate(flat(source, X=(2, 4), lengths=[2]), values)[0].tolist() == [12, 3]


def test_unsigned_loop_bounds():
    source = "def f(uint32 n, uint64 m) -> (s) { s = 0.0  for t in 0:n + 1 { s += t }  for u in 0:m / 2 { s += 10 } }"
    assert reference.evaluate(flat(source, n=3, m=5), {"n": 3, "m": 5}) == (26,)


def test_a_loop_with_no_known_limit_is_refused_with_advice():
    source = """def power(float x, int n) -> (y) { y = 1.0  for t in 0:n { y = y * x } }
    def f(float(B) X, int32(B) N) -> (O) { O(b) = power(X(b), N(b)) }"""
    with pytest.raises(tc.CompileError, match=r"min\(n, 1000\)"):
        flat(source, X=(3,), N=[3])
    limited = flat(source.replace("0:n", "0:min(n, 1000)"), X=(3,), N=[3])
    (powers,) = reference.evaluate(limited, {"X": np.float32([2, 3, 4]), "N": np.int32([5, 0, 2])})
    assert powers.tolist() == [32, 1, 16]


def test_two_hundred_levels_of_calls():
    source = "def d0(float(N) x) -> (y) { y +=! x(i) }\n"
    source += "".join(f"def d{n}(float(N) x) -> (y) {{ y = d{n - 1}(x) + 1 }}\n" for n in range(1, 199))
    source += "def f(float(R, N) X) -> (O) { O(r) = r > 0 ? d198(X(r - 1, *)) : 0 where r in 0:R }"
    for program in (checked(source, X=(2, 3)), flat(source, X=(2, 3))):
        assert reference.evaluate(program, {"X": np.ones((2, 3), np.float32)})[0].tolist() == [0, 201]


def test_thousands_of_statements():
    source = "def d0(float(N) x) -> (y) { y(i) = x(i) + 1 }\n"
    source += "".join(f"def d{n}(float(N) x) -> (y) {{ y = d{n - 1}(d{n - 1}(x)) }}\n" for n in range(1, 12))
    body = inline(checked(source + "def f(float(N) X) -> (O) { O = d11(X) }", X=(2,))).body
    assert len(body) == 2**11
    assert all(isinstance(node, Map) for node in body)
