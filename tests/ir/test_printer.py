import numpy as np
import pytest

import tc
from tc import reference
from tc.diagnostics import Origin, Source, Span
from tc.ir import build
from tc.ir.dtypes import BF16, BOOL, F16, F32, F64, I8, I32, I64, U32, U64
from tc.ir.expr import Tensor, axis
from tc.ir.printer import to_source
from tc.ir.program import Carry, Loop, Map, Program, Range, Update

ORIGIN = Origin(Span(Source("test.tc", "x"), 0, 1))
X = Tensor("X", F32, (4,))
VALUES = np.float32([1.5, -2, 0.25, 3])


def assert_round_trip(*body, results=None):
    results = results or (("O", body[-1].target),)
    program = Program("f", (X,), body, results, (), ORIGIN)
    text = to_source(program)
    got = tc.define(text).f(VALUES, backend="reference")
    for a, b in zip(got if len(results) > 1 else [got], reference.evaluate(program, {"X": VALUES})):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), text
    return text


def mapped(name, value):
    i = axis("i", 4)
    value = value(build.load(X, [i]), i)
    return Map(Tensor(name, value.dtype, (4,)), (i,), value, ORIGIN)


def test_reads_as_its_author_would_write_it():
    f = tc.define("""
        def dense(float(B, M) I, float(N, M) W, float(N) bias) -> (O) {
            O(b, n) +=! I(b, m) * W(n, m)
            O(b, n) = O(b, n) + bias(n)
        }
        def f(float(B, M) I, float(N, M) W, float(N) bias, float slope) -> (Y) {
            H = dense(I, W, bias)
            Y(b, n) = H(b, n) > 0 ? H(b, n) : slope * H(b, n)
        }""").f
    assert f.inlined(tc.Spec((2, 3), "float32"), tc.Spec((4, 3), "float32"), tc.Spec((4,), "float32"), 0.1) == (
        "def f(float(2, 3) I, float(4, 3) W, float(4) bias, float slope) -> (Y) {\n"
        "    O(b, n) +=! I(b, m) * W(n, m) where b in 0:2, n in 0:4, m in 0:3\n"
        "    H(b, n) = O(b, n) + bias(n) where b in 0:2, n in 0:4\n"
        "    Y(b, n) = H(b, n) > 0.0 ? H(b, n) : slope * H(b, n) where b in 0:2, n in 0:4\n"
        "}\n"
    )


def test_literals_are_exact():
    constants = [(0.1, t) for t in (F16, BF16, F32, F64)] + [(v, F32) for v in (-0.0, 1e-45, 7.038531e-26, -np.inf)]
    constants += [(end, t) for t in (BOOL, I8, I32, I64, U32, U64) for end in t.limits] + [(5e-324, F64)]
    body = [mapped("C", lambda x, i, c=c: build.const(*c)) for c in constants]
    assert_round_trip(*body, results=tuple((f"O{n}", s.target) for n, s in enumerate(body)))


@pytest.mark.parametrize(
    "value",
    [
        lambda x, i: build.mul(i, 1 << 30),
        lambda x, i: build.cast(build.mul(build.cast(i, I32), 1 << 30), F64),
        lambda x, i: build.cast(build.div(build.cast(i, F32), 3.0), F64),
        lambda x, i: build.sub(build.cast(i, U32), 2),
        lambda x, i: build.op("popcount", build.sub(i, 2)),
        lambda x, i: build.op("shl", build.const(1), build.add(i, 30)),
        lambda x, i: build.sub(x, build.sub(build.op("neg", build.op("neg", x)), -0.1)),
        lambda x, i: build.eq(build.lt(x, 1.0), build.lt(i, 2)),
        lambda x, i: build.select(build.lt(i, 2), build.cast(x, I8), 100),
        lambda x, i: build.cast(build.op("exp", build.const(0.1, F32)), F64),
    ],
)
def test_types_are_kept(value):
    assert_round_trip(mapped("O", value))


def test_shared_and_deep_expressions_get_names():
    def doubling(x, i):
        for _ in range(300):
            x = build.op("sin", build.add(x, x))
        return x

    def nested(x, i):
        total = x
        for _ in range(500):
            total = build.sub(x, total)
        return total

    assert len(assert_round_trip(mapped("O", doubling))) < 20_000
    assert_round_trip(mapped("O", nested))


@pytest.mark.parametrize("op", [None, "add", "mul", "min"])
@pytest.mark.parametrize("shift", [0, -1])
def test_a_predicated_write(op, shift):
    i = axis("i", 4)
    value = build.select(build.eq(i, 3), build.const(-np.inf, F32), build.load(X, [i]))
    at = build.div(build.add(i, shift), 2 if shift else 1)
    odd = build.eq(build.mod(i, 2), 1)
    assert_round_trip(Update(Tensor("O", F32, (4,)), X, (Range.of(i),), (at,), value, ORIGIN, odd, op))


def test_carried_tensors_change_places():
    other = mapped("Y", lambda x, i: build.add(x, 1.0))
    a, b, last_a, last_b = (Tensor(name, F32, (4,)) for name in "abab")
    steps = Range.between("t", build.const(0), build.const(3))
    loop = Loop(steps, (Carry(X, a, b, last_a), Carry(other.target, b, a, last_b)), (), ORIGIN)
    assert_round_trip(other, loop, results=(("A", last_a), ("B", last_b), ("C", other.target)))


@pytest.mark.parametrize("name", ["where", "float", "exp", "i", "X", "O", "", "d/dx", "2"])
def test_any_name_can_be_printed(name):
    first = mapped(name, lambda x, i: build.op("exp", x))
    assert_round_trip(first, mapped("O", lambda x, i: build.op("exp", build.load(first.target, [i]))))
