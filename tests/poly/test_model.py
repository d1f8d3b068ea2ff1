"""isl's view of an expression, and the expression that comes back from isl, both mean what it does."""

from tc.ir import build
from tc.ir.dtypes import F32, I32
from tc.ir.expr import Tensor, Var, axis
from tc.poly.model import Model, follows
from tc.poly.translation import expression
from tests.poly.enumeration import evaluate, points


def test_a_set_has_just_the_points_where_its_conditions_hold(draws):
    for draw in draws:
        model, conditions, found = Model(), [draw.condition(draw.indices)], []
        members = model.as_set(model.where(draw.ranges, conditions), draw.indices, "S")
        members.foreach_point(lambda point, found=found: found.append(point.get_multi_val()))
        coordinates = sorted(tuple(values.get_val(n).to_python() for n in range(3)) for values in found)
        assert coordinates == [tuple(point.values()) for point in points(draw.ranges, conditions)]


def test_a_witness_is_one_of_the_points(draws):
    for draw in draws:
        model, conditions = Model(), [draw.condition(draw.indices), draw.condition(draw.indices)]
        witness, wanted = model.witness(model.where(draw.ranges, conditions)), points(draw.ranges, conditions)
        assert witness in wanted if wanted else witness is None


def test_values_and_conditions_survive_the_round_trip(draws):
    for draw in draws:
        over, model = [draw.i, draw.j, draw.scalar], Model()
        value, condition = draw.integer(over), draw.condition(over)
        function, members = model.value(value), model.condition(condition)
        back = [expression(model, function, model.context), expression(model, members, model.context)]
        for point in points([*draw.scalars, *draw.axes]):
            assert [evaluate(e, point) for e in back] == [evaluate(e, point) for e in (value, condition)]


def test_what_is_not_affine_is_one_opaque_symbol():
    i, j, narrow = axis("i", 9), axis("j", 9), Var("n", I32)
    datum = build.cast(build.load(Tensor("ids", I32, (9,)), [i]), j.dtype)
    positive = build.lt(0, build.load(Tensor("X", F32, (9,)), [i]))
    assert follows([build.add(datum, j), positive], [j])
    assert not any(follows([e], [i]) for e in (datum, positive, build.mul(i, j)))
    assert not follows([build.add(narrow, 1)], [narrow])  # it may wrap
    model = Model()
    assert model.where([], [build.lt(datum, j), build.lt(j, datum)]).is_empty()
    assert not model.where([], [build.lt(datum, j)]).is_empty()
