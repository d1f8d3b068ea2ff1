"""What the head of a `for` loop means: the values of its variable, and its `while` condition."""

from __future__ import annotations

from tc.diagnostics import Origin
from tc.ir import build
from tc.ir.dtypes import BOOL
from tc.ir.expr import Tensor
from tc.ir.program import Map, Range
from tc.sema import calls, operators
from tc.sema.accesses import ALWAYS
from tc.sema.context import Frame
from tc.sema.expressions import Memo
from tc.sema.spaces import Domain, Survey, counter_type
from tc.sema.values import Array, Scalar, Uses
from tc.sema.wording import count, quoted, shown
from tc.syntax import tree


def counted(name: str, lo: Scalar, hi: Scalar, step: int) -> tuple[Range, Scalar]:
    """The loop's range, and its variable. With a step the range counts iterations, so no later stage sees one."""
    if step == 1:
        steps = Range.between(name, lo.index, hi.index)
        value = build.as_expr(steps.index)
    else:
        distance = build.sub(hi.index, lo.index) if step > 0 else build.sub(lo.index, hi.index)
        steps = Range.between(name, build.const(0), build.add(build.div(build.sub(distance, 1), abs(step)), 1))
        value = build.add(lo.index, build.mul(steps.index, step))
    dtype = counter_type(lo, hi) if step > 0 else counter_type(hi, lo, last=0)
    return steps, Scalar(build.cast(value, dtype), dtype, Uses(loops=frozenset({name}), shifted=True), exact=value)


def test(frame: Frame, condition: tree.Node) -> Tensor:
    """Emits a `while` condition, which the statements after it may then assume."""
    survey, remedy = Survey(), "reduce it first, as in `worst max=! X(i)`, and test that"
    surveyor = calls.evaluator(frame, survey, Memo())
    if isinstance(value := surveyor.value(condition), Array):
        problem = f"the condition of `while` is one scalar, and this has {count(len(value.axes), 'axis')}"
        raise frame.error(condition.span, f"{problem}; {remedy}")
    for name, (_, span) in survey.indices.items():
        problem = f"the condition of `while` is one scalar, and `{shown(name)}` is an index in {quoted(condition.span)}"
        raise frame.error(span, problem + (frame.suggest(name) or f"; {remedy}"))
    frame.assumed.append(build.TRUE)  # whether the condition is even evaluated depends on the iterations before
    scalar = calls.evaluator(frame, Domain(frame), Memo()).scalar(condition, ALWAYS, "`while`")
    frame.assumed[-1] = holds = operators.condition(frame, scalar, condition.span)
    frame.body.append(Map(tensor := Tensor("holds", BOOL, ()), (), holds, Origin(condition.span)))
    return tensor
