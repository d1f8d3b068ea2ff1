"""The shape of the IR that sema makes, its modules, and the stated limits."""

import sys
import time

import numpy as np
import pytest

import tc
from tc import sema
from tc.ir import walk
from tc.ir.arguments import ArrayArgument, NumberArgument
from tc.ir.dtypes import F32, I32
from tc.ir.program import Call, statements
from tc.resources import folder

X = np.float32([1, 2, 4])


def checked(body, n=None, results="O", library=""):
    module = sema.define(f"{library}def f(float(N) X, int32(N) ids, int n) -> ({results}) {{ {body} }}", "test.tc")
    arguments = {"X": ArrayArgument(F32, (8,)), "ids": ArrayArgument(I32, (8,)), "n": n or NumberArgument(2)}
    return sema.check(module.definitions["f"], arguments)


@pytest.mark.parametrize(
    ("body", "is_constant"),
    [
        ("O(i) = X(i) where i in 0:n", True),
        ("O(i) = X(i + n)", True),
        ("O(i) +=! X(i + k) where k in 0:n", True),
        ("O(i) = X(i / n) where i in 0:N", True),
        ("O = X  require n > 0", True),
        ("O = every(X, n + 1)", True),
        ("O = X  for t in 0:n * n { O(i) += 1 }", True),
        ("O = X(n)", False),
        ("O(i) = X(i) * n", False),
        ("O = X(n * 2:n * 2 + 2)", False),
        ("O +=! X(k) where k in 0:n", False),
        ("O = X  O(i) = 0 where i in 0:n", False),
        ("O = X  O(n + i) = X(i)", False),
        ("O = X  for t in 0:n { O(i) += 1 }", False),
    ],
)
def test_which_integers_are_constants(body, is_constant):
    result = checked(body, library="def every(float(N) X, int s) -> Y { Y(i) = X(s * i % N) where i in 0:2 }")
    assert result.constants == ({"n"} if is_constant else set())
    assert ("n" in [parameter.name for parameter in result.program.parameters]) is not is_constant


def test_an_array_that_decides_a_shape_is_asked_for():
    with pytest.raises(sema.NeedsValue) as caught:
        checked("O = X(0:n)", ArrayArgument(I32, ()))
    assert caught.value.parameter == "n"
    assert not checked("O = X(n)", ArrayArgument(I32, ())).constants


@pytest.mark.parametrize(
    ("body", "has_checks"),
    [
        ("O(i) = X(ids(i))", True),
        ("O(i) = X(ids(i) % N)", False),
        ("O(i) = ids(i) >= 0 && ids(i) < N ? X(ids(i)) : 0", False),
        ("O(i) = i + n >= 0 && i + n < N ? X(i + n) : 0 where i in 0:N", False),
        ("O(i) +=! X(j) where i in 0:N, j in max(0, i - n):i", False),
        ("O(i) +=! X(j) where i in 0:N, j in i - n:i", True),
    ],
)
def test_only_what_is_not_proved_is_checked(body, has_checks):
    assert any(walk.has_checks(*s.expressions) for s in statements(checked(body).program.body)) is has_checks


@pytest.mark.parametrize(
    ("body", "kinds"),
    [
        ("O(i) = X(i)", "Map"),
        ("O(i) +=! X(i) * X(k)", "Reduce"),
        ("O(i) += X(i) * X(k)", "Reduce"),
        ("O(i) = X(i - 1)", "Map Update"),
        ("O(ids(i)) += X(i)", "Map Update"),
    ],
)
def test_a_declared_result_has_zeros_only_if_they_are_needed(body, kinds):
    program = checked(body, results="float(N) O").program
    assert [type(node).__name__ for node in program.body] == kinds.split()
    assert [node.origin.name for node in program.body][-1] == "O"


def test_a_callee_is_checked_once_for_each_signature():
    calls = [node for node in checked("O = relu(relu(X))").program.body if isinstance(node, Call)]
    assert calls[0].callee is calls[1].callee
    assert [call.site.ordinal for call in calls] == [1, 2]


def test_a_def_sees_the_names_of_its_own_file():
    first = tc.define("def relu(float x) -> y { y = 1 }\ndef g(float x) -> y { y = relu(x) }")
    second = tc.define("def g(float x) -> y { y = 2 }\ndef h(float x) -> y { y = relu(x) }")
    program = tc.define(
        "def relu(float x) -> y { y = 3 }\ndef f() -> (a, b) { a = g(7)  b = h(7) }", imports=[first, second]
    )
    assert program.f(backend="reference") == (1, 7)


def test_the_comment_above_a_def_is_its_doc():
    definitions = sema.define(
        "# Not this.\n\n# One.\n#  Two.\ndef f() -> () {} def g() -> () {}", "test.tc"
    ).definitions
    assert (definitions["f"].doc, definitions["g"].doc) == ("One.\n Two.", "")


def test_the_lazy_library_has_every_def_of_its_files():
    library = sema.standard_library().definitions
    modules = [sema.define(path.read_text(encoding="utf-8"), path.name) for path in folder("stdlib").glob("*.tc")]
    eager = [definition for module in modules for definition in module.definitions.values()]
    assert sorted(library) == sorted(definition.name for definition in eager)
    assert all((library[d.name].text, library[d.name].doc) == (d.text, d.doc) for d in eager)
    assert not any(module.warnings for module in modules)


def scalar_def(expression):
    return f"def f(float x) -> y {{ y = {expression} }}"


def chain(levels, wrap="{}"):
    links = [f"def d{n + 1}(float x) -> y {{ y = {wrap.format(f'd{n}(x)')} }}" for n in range(levels)]
    return "\n".join(["def d0(float x) -> y { y = x + 1 }", *links])


PAST_A_LIMIT = {
    "source": ("#" * (1 << 20) + "\n", "1 MiB"),
    "parentheses": (scalar_def("(" * 201 + "x" + ")" * 201), "200 levels"),
    "very many parentheses": (scalar_def("(" * 400_000 + "x" + ")" * 400_000), "200 levels"),
    "built-ins": (scalar_def("sin(" * 201 + "x" + ")" * 201), "200 levels"),
    "signs": (scalar_def("-" * 900_000 + "x"), "200 levels"),
    "conditionals": (scalar_def("x > 0 ? x : " * 300 + "x"), "200 levels"),
    "loops": ("def f() -> () {" + "for t in 0:1 {" * 300 + "}" * 301, "200 levels"),
    "calls": (chain(201), "200 levels"),
    "statements": ("def f(float(N) X) -> O {" + " O(i) = X(i) + 1\n" * 20_001 + "}", "20,000"),
    "inlined statements": (chain(15, "{0} + {0}"), "20,000"),
    "rank": (f"def f(float({', '.join(['N'] * 17)}) X) -> () {{}}", "rank 16"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_limit_is_refused_within_a_second(name):
    text, words = PAST_A_LIMIT[name]
    start = time.process_time()
    with pytest.raises(tc.CompileError, match=words):
        sema.define(text, "test.tc")
    assert time.process_time() - start < 1


def test_a_long_sum_is_checked_quickly():
    start = time.process_time()
    sema.define(f"def f(float(N) X) -> O {{ O(i) = {' + '.join(['X(i)'] * 1500)} }}", "test.tc")
    assert time.process_time() - start < 5


def test_the_limit_on_statements_holds_through_def_parameters(run):
    links = [f"def d{n + 1}(float x, def g) -> y {{ y = d{n}(d{n}(x, g), g) }}" for n in range(8)]
    big = f"def big(float x) -> y {{ {'y = x ' * 100} }}"
    with pytest.raises(tc.CompileError, match="20,000"):
        run("\n".join(["def d0(float x, def g) -> y { y = g(x) }", *links, big, scalar_def("d8(x, big)")]), 1.0)


def test_the_limit_on_rank_holds_through_dots(run):
    with pytest.raises(tc.CompileError, match="rank 16"):
        run("def f(float(...) X) -> O { O(..., i) = X(...) where i in 0:1 }", np.zeros((1,) * 16, np.float32))


AT_A_LIMIT = {
    "nesting": (scalar_def("-(1 + " * 200 + "x" + ")" * 200), 1),
    "nested calls": (scalar_def("relu(" * 200 + "x" + ")" * 200), 1),
    "calls": (chain(200), 2),
    "calls in nests": (chain(8, "-(" * 190 + "{}" + ")" * 190), 2),
    "names": (scalar_def("t999 where t0 = x, " + ", ".join(f"t{n + 1} = t{n} * t{n}" for n in range(999))), 1),
}


@pytest.mark.parametrize("name", AT_A_LIMIT)
def test_a_program_at_a_limit_runs(run, name):
    text, wanted = AT_A_LIMIT[name]
    limit = sys.getrecursionlimit()
    assert run(text, 1.0) == wanted
    assert sys.getrecursionlimit() == limit
