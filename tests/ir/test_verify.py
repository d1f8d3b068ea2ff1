import pytest

import tc
from tc.diagnostics import CallSite, Origin, Source, Span
from tc.ir import build
from tc.ir.dtypes import F16, F32, F64
from tc.ir.expr import Load, Op, Select, Tensor, axis
from tc.ir.program import Call, Carry, Loop, Map, Program, Range, Reduce, Update, View
from tc.ir.verify import verify

ORIGIN = Origin(Span(Source("test.tc", "O(i) = X(i)"), 0, 11))
X, T, O, CURRENT = (Tensor(name, F32, (4,)) for name in ("X", "T", "O", "current"))
SHORT, SUM = Tensor("short", F32, (3,)), Tensor("sum", F16, ())
i, j = axis("i", 4), axis("j", 3)
x = build.load(X, [i])
STEPS = Range.between("t", build.const(0), build.const(2))


def program(*body):
    return Program("f", (X,), body, (("O", O),), (), ORIGIN)


def assign(target=O, value=x):
    return Map(target, (i,), value, ORIGIN)


def call(callee, view):
    return Call(callee, (), build.TRUE, (view,), (O,), (), CallSite("g", "f", ORIGIN.span))


LOOP = Loop(STEPS, (), (assign(T),), ORIGIN)
BROKEN = {
    "O is defined twice": [assign(), assign()],
    "T is defined twice": [LOOP, assign(T), assign()],
    "T is not in scope": [LOOP, assign(value=build.load(T, [i]))],
    "j is not in scope": [assign(value=build.load(X, [j]))],
    "O is not in scope": [assign(T)],
    "do not cover short": [assign(SHORT)],
    "value of O is double": [assign(value=build.cast(x, F64))],
    "add of float, double": [assign(value=Op("add", (x, build.cast(x, F64))))],
    "neg of half": [assign(value=build.cast(Op("neg", (build.cast(x, F16),)), F32))],
    "a condition is float": [assign(value=Select(x, x, x))],
    "X has 2 subscripts": [assign(value=Load(X, (i, i)))],
    "add reduces in half": [Reduce(SUM, (), "add", (Range.of(i),), build.cast(x, F16), ORIGIN)],
    "X and short differ": [Update(SHORT, X, (Range.of(i),), (i,), x, ORIGIN)],
    "differ in type or shape": [Loop(STEPS, (Carry(X, CURRENT, CURRENT, SHORT),), (), ORIGIN)],
    "the argument for X does not fit": [call(program(assign()), View(X, (j,), (j,)))],
    "t is not in scope": [call(program(assign(value=build.cast(STEPS.index, F32))), View(X, (i,), (i,)))],
}


@pytest.mark.parametrize("words", BROKEN)
def test_names_the_fault_and_the_statement(words):
    with pytest.raises(tc.InternalError, match=rf"(?s)test.tc:1:1.*{words}.*O\(i\) = X\(i\)"):
        verify(program(*BROKEN[words]))


def test_accepts_a_valid_program():
    loop = Loop(STEPS, (Carry(X, CURRENT, CURRENT, T),), (), ORIGIN)
    assert verify(program(loop, call(program(assign()), View(T, (i,), (i,))))) is None
