"""The loops that isl builds visit a domain's points in order, and no others."""

from tc.loops import For, If
from tc.poly import nests
from tests.poly.enumeration import evaluate, points


def visited(instructions, point):
    for instruction in instructions:
        match instruction:
            case For(index, lo, hi, step, body):
                for value in range(evaluate(lo, point), evaluate(hi, point), step):
                    assert index.bounds[0] <= value <= index.bounds[1]
                    yield from visited(body, point | {index: value})
            case If(condition, then, otherwise):
                yield from visited(then if evaluate(condition, point) else otherwise, point)
            case coordinates:
                yield [evaluate(e, point) for e in coordinates]


def test_a_nest_visits_each_point_in_order(draws):
    for draw in draws:
        conditions = [draw.condition([*draw.indices, draw.scalar]) for _ in range(draw.randint(0, 2))]
        nest = nests.scan(draw.ranges, conditions, lambda coordinates: [tuple(coordinates)])
        for outer in points(draw.scalars):
            wanted = [[point[index] for index in draw.indices] for point in points(draw.ranges, conditions, outer)]
            assert list(visited(nest, outer)) == wanted
