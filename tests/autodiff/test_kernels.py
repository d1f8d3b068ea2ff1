"""What gradients cost: launches, kinds of statement, and work. These are counts, at sizes for a GPU."""

import re

import pytest

import tc
from tc import Spec
from tc.api.binding import arrange, bind
from tc.ir import walk
from tc.ir.program import Reduce, Update, domain, statements, volume
from tc.pipeline import plans
from tests.autodiff import kit

ROWS, ROW = Spec((4096, 1024)), Spec(1024)


def compiled(gradient, *arguments):
    return gradient.compile(*arguments, backend="cuda", arch="sm_90")


def derived(gradient, *arguments):
    values = arrange(gradient.unit, arguments, {})
    return list(
        statements(plans.check(gradient.unit, bind(gradient.unit, values, True).signature(values)).program.body)
    )


def scatters(gradient, *arguments):
    return [s for s in derived(gradient, *arguments) if isinstance(s, Update) and s.op]


def terms(gradient, *arguments):
    return sum(volume(domain(s)) for s in derived(gradient, *arguments) if isinstance(s, Reduce))


def convolution(stride, dtype="float"):
    shapes = (8, 64, 28, 28), (128, 64, 3, 3), (128,), (8, 128, 28 // stride, 28 // stride)
    *arguments, cotangent = (Spec(shape, dtype) for shape in shapes)
    return *arguments, stride, 1, cotangent


@pytest.mark.parametrize(
    ("name", "arguments", "most"),
    [
        ("softmax", (ROWS, ROWS), 1),
        ("cross_entropy", (ROWS, Spec(4096, "int64"), Spec(())), 1),
        ("cross_entropies", (ROWS, Spec(4096, "int64"), Spec(4096)), 1),
        ("layer_norm", (ROWS, ROW, ROW, ROWS), 3),
        ("gelu", (ROWS, ROWS), 1),
        ("linear_scan", (Spec((512, 8192)),) * 3, 2),
    ],
)
def test_launches(name, arguments, most):
    assert len(compiled(tc.stdlib[name].grad(), *arguments).plan["launches"]) <= most


@pytest.mark.parametrize(("stride", "dtype"), [(1, "float"), (2, "half")])
@pytest.mark.parametrize("wrt", ["X", "weight"])
def test_a_convolution_has_contractions_for_gradients(wrt, stride, dtype):
    gradient, arguments = tc.stdlib.conv2d.grad(wrt), convolution(stride, dtype)
    executable = compiled(gradient, *arguments)
    assert ("mma.sync" if dtype == "half" else "contraction in tiles") in executable.explain()
    assert not re.search(r"\b(atom|red)\.", executable.ptx)
    assert terms(gradient, *arguments) == 8 * 128 * 64 * 9 * (28 // stride) ** 2  # just the forward pass's work


def test_only_what_is_asked_for_is_computed():
    arguments = Spec((64, 32)), Spec((16, 32)), Spec(16), Spec((64, 16))
    assert terms(tc.stdlib.linear.grad("bias"), *arguments) == 64 * 16
    assert terms(tc.stdlib.linear.grad("X"), *arguments) == 64 * 32 * 16


@pytest.mark.parametrize(
    ("value", "count"),
    [
        ("X(i / 2, j % 7)", 0),
        ("X(min(i + j, 63), abs(j - 2))", 0),
        ("X(i, at(i))", 0),
        ("X(i, at(i) + j)", 0),
        ("X(at(i), j)", 1),
    ],
)
def test_only_reads_that_data_may_repeat_scatter(value, count):
    f = kit.function(f"def f(float(64, 64) X, int(64) at) -> (O) {{ O(i, j) = {value} where i in 0:64, j in 0:8 }}")
    assert len(scatters(f.grad(), Spec((64, 64)), Spec(64, "int32"), Spec((64, 8)))) == count


def test_only_the_edges_pay_for_padding():
    clamped, reflected = "min(max(y - 8, 0), 99)", "99 - abs(99 - abs(x - 8))"
    f = kit.function(
        f"def f(float(100, 100) X) -> (O) {{ O(y, x) = X({clamped}, {reflected}) where y in 0:116, x in 0:116 }}"
    )
    assert not scatters(f.grad(), Spec((100, 100)), Spec((116, 116)))
    assert terms(f.grad(), Spec((100, 100)), Spec((116, 116))) <= 2 * 9 * 116


def test_a_recurrence_over_its_own_history_costs_its_length_and_not_the_square():
    source = "def f(float(L, D) U) -> (H) { H = U  for t in 1:L { H(t, d) = sin(H(t - 1, d)) + U(t, d) } }"
    body = derived(kit.function(source).grad(), Spec((1000, 8)), Spec((1000, 8)))
    assert max(s.target.size for s in body) == 8000
    stepping = [s for s in body if any(index.name == "t" for index in walk.variables(*s.expressions))]
    assert {volume(domain(s)) for s in stepping} == {8}


def test_a_stencil_does_not_repeat_its_activation():
    source = "def f(float(N) U) -> (O) { O(i) = tanh(U(i) + U(i + 1) + U(i + 2) + U(i + 3)) }"
    last = derived(kit.function(source).grad(), Spec(100), Spec(97))[-1]
    assert len(walk.tensors(last.value)) == 1
    assert len(walk.loads(last.value)) == 4
