"""The roles of a contraction's axes, and its operands."""

import pytest

from tc.analysis.contraction import recognise
from tc.diagnostics import Origin, Source, Span
from tc.ir import build, walk
from tc.ir.dtypes import F32, I64
from tc.ir.expr import Site, Tensor, axis
from tc.ir.kernel import Kernel
from tc.ir.program import Range, Reduce

ORIGIN = Origin(Span(Source("test", ""), 0, 0))
b, m, i, n, k = (axis(name, 8) for name in "bmink")


def read(*subscripts, dtype=F32):
    return build.load(Tensor("X", dtype, (16,) * len(subscripts)), subscripts)


def contraction(value, axes=(m, n), op="add", over=None):
    target = Tensor("O", F32, tuple(a.extent for a in axes))
    statement = Reduce(target, axes, op, (over or Range.of(k),), value, ORIGIN)
    return recognise(Kernel(axes, (statement,), frozenset([target])))


def test_roles_come_from_the_accesses():
    found = contraction(build.mul(read(b, n, k), read(b, m, build.add(i, k))), (b, m, i, n))
    assert (found.batch, found.rows, found.columns, found.depth) == ((b,), (m, i), (n,), (k,))


def test_factors_join_their_side_or_leave_the_sum():
    left, weight, right, scale = read(m, k), read(k), read(k, n), read(m, n)
    (accumulation,) = contraction(build.mul(build.mul(build.mul(left, right), scale), weight)).accumulations
    assert accumulation.products == ((build.mul(left, weight), right),)
    assert accumulation.factors == (("mul", scale),)


def test_a_guard_goes_to_the_operand_that_it_can():
    left, right, guard = read(m, k), read(k, n), build.le(k, m)
    found = contraction(build.select(guard, build.mul(left, right), 0))
    assert (found.left, found.right) == ((build.select(guard, left, 0),), (right,))


def test_any_function_of_the_operands_will_do():
    left, right = build.op("exp", read(m, k)), read(k, n)
    found = contraction(build.add(left, right), op="min")
    assert (found.left, found.right, found.accumulations[0].products) == ((left,), (right,), ())


def test_a_check_is_never_taken_out_from_under_its_guard():
    row = read(k, dtype=I64)
    gathered = build.select(build.check(row, 16, Site(ORIGIN, "X", 0)), read(row, n), 0)
    assert walk.has_checks(*contraction(build.mul(read(m, k), gathered)).right)
    assert contraction(build.select(build.le(k, m), build.mul(read(m, k), gathered), 0)) is None


@pytest.mark.parametrize("value", [build.mul(read(m, n, k), read(k)), build.mul(read(m, k), read(m, n, k))])
def test_an_operand_of_every_axis_leaves_nothing_to_reuse(value):
    assert contraction(value) is None


def test_a_range_that_varies_is_a_box_with_a_guard():
    over = Range.between("k", build.const(0), build.add(m, 1))
    left, right = read(m, over.index), read(over.index, n)
    found = contraction(build.mul(left, right), over=over)
    (index,) = found.depth
    assert found.live == (build.lt(index, build.add(m, 1)),) and not found.is_exact
    assert found.left == (build.select(found.live[0], walk.substitute(left, {over.index: index}), 0),)
