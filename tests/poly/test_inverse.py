"""Preimages, hulls and projections against enumeration."""

from tc.ir import build
from tc.ir.expr import axis
from tc.ir.program import Range
from tc.poly import inverse
from tests.poly.enumeration import evaluate, points


def test_a_preimage_takes_each_solution_once(draws):
    for draw in draws:
        element, unknown = axis("e", 9), [draw.i, draw.j]
        equations = [build.eq(build.div(draw.affine(unknown), draw.choice([1, 1, 2, 3])), element)]
        found = inverse.preimage(unknown, equations)
        for outer in points([Range.of(element)]):
            wanted = [(p[draw.i], p[draw.j]) for p in points(draw.axes, equations, outer)]
            steps = points([Range.of(step) for step in found.steps], (), outer) if found else []
            taken = [tuple(evaluate(found.indices[index], step) for index in unknown) for step in steps]
            assert sorted(solution for solution in taken if solution in wanted) == wanted


def test_a_hull_is_tight(draws):
    for draw in draws:
        conditions, value = [draw.condition(draw.indices)], draw.integer(draw.indices)
        values = [evaluate(value, point) for point in points(draw.ranges, conditions)]
        assert inverse.hull(draw.ranges, conditions, [value]) == ([(min(values), max(values))] if values else None)


def test_the_essential_conditions_keep_the_points_and_none_can_go(draws):
    for draw in draws:
        conditions = [draw.condition(draw.indices, 0) for _ in range(4)]
        kept, wanted = inverse.essential(draw.ranges, conditions), points(draw.ranges, conditions)
        assert points(draw.ranges, kept) == wanted
        assert all(points(draw.ranges, [c for c in kept if c is not gone]) != wanted for gone in kept)


def test_somewhere_is_true_just_where_there_is_a_point(draws):
    for draw in draws:
        conditions = [draw.condition([draw.i, draw.j, draw.scalar]) for _ in range(2)]
        found = inverse.somewhere([draw.j], conditions)
        for outer in points([*draw.scalars, Range.of(draw.i)]):
            assert evaluate(found, outer) == bool(points([Range.of(draw.j)], conditions, outer))
