"""Bounds, injectivity and disjointness are decided exactly for quasi-affine subscripts, and safely for others."""

from tc.ir import build
from tc.ir.expr import axis
from tc.ir.program import Range
from tc.poly import proofs
from tests.poly.enumeration import evaluate, points


def test_a_subscript_escapes_only_if_some_point_does(draws):
    verdicts = set()
    for draw in draws:
        subscript, guards = build.add(draw.integer(draw.indices), 4), [draw.condition(draw.indices)]
        outside = [p for p in points(draw.ranges, guards) if not 0 <= evaluate(subscript, p) < 12]
        escape = proofs.escape(subscript, 12, draw.ranges, guards)
        assert bool(escape) == bool(outside)
        if escape:
            assert escape.certain and escape.point in outside and escape.value == evaluate(subscript, escape.point)
        verdicts.add(bool(escape))
    assert verdicts == {True, False}


def test_an_escape_is_certain_only_if_it_needs_no_scalar(draws):
    for draw in draws:
        escape = proofs.escape(build.add(draw.i, draw.scalar), draw.i.extent, draw.axes, [])
        assert escape and not escape.certain
    i = axis("i", 5)
    assert proofs.escape(build.mul(i, i), 16, [Range.of(i)], []) == proofs.Escape(True, 16, {i: 4})


def test_injective_means_that_no_two_points_meet(draws):
    verdicts = set()
    for draw in draws:
        subscripts = [draw.integer([*draw.indices, draw.scalar], 1) for _ in range(draw.randint(2, 3))]
        places = [
            (point[draw.scalar], *(evaluate(s, point) for s in subscripts))
            for point in points([*draw.scalars, *draw.ranges])
        ]
        verdict = proofs.injective(subscripts, draw.ranges, draw.scalars)
        assert verdict == (len(set(places)) == len(places))
        verdicts.add(verdict)
    assert verdicts == {True, False}


def test_disjoint_means_different_at_every_point(draws):
    verdicts = set()
    for draw in draws:
        first, second = ([draw.integer(draw.indices, 1) for _ in range(2)] for _ in range(2))
        meets = any(all(evaluate(a, p) == evaluate(b, p) for a, b in zip(first, second)) for p in points(draw.ranges))
        assert proofs.disjoint(first, second, draw.ranges) != meets
        verdicts.add(meets)
    assert verdicts == {True, False}
