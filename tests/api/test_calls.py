import pickle
import re
import warnings

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tc

SOURCE = """
# Scales and adds.
def axpy(float(N) X, float(N) Y, float a = 2) -> (Z) { Z(i) = a * X(i) + Y(i) }
def extremes(float(N) X) -> (low, high) { low min=! X(i)  high max=! X(i) }
def put(inout float(N) X, int at, float value) -> () { X(at) = value }
def same(float(N) X) -> (A, B) { A = X  B = X }
def every(float(N) X, int step) -> (Y) { Y(i) = X(step * i) }
def apply(float(N) X, def g) -> (Y) { Y(i) = g(X(i)) }
def twice(float x) -> (y) { y = 2 * x }
def gather(float(N) X, int32(M) at) -> (Y) { Y(m) = X(at(m)) }
def scalars(int8 a, uint64 b, bool c, half d) -> (p, q, r, s) { p = a  q = b  r = c  s = d }
def halve(float x, int times) -> (y) { y = x  for t in 0:times { y = y / 2 } }
def identity<T>(T x) -> (y) { y = x }
"""
X = np.arange(6, dtype=np.float32)


@pytest.fixture(scope="module")
def program():
    return tc.define(SOURCE)


@pytest.fixture
def compilations(monkeypatch):
    from tc.api import runners

    built, build = [], runners.build
    monkeypatch.setattr(runners, "build", lambda *args: built.append(1) or build(*args))
    return built


def test_a_program_lists_and_describes_its_defs(program):
    assert list(program)[:2] == ["axpy", "extremes"]
    assert program["axpy"] is program.axpy
    assert (program.axpy.name, program.axpy.parameters, program.axpy.results) == ("axpy", ("X", "Y", "a"), ("Z",))
    assert program.axpy.__doc__ == "Scales and adds."
    with pytest.raises(AttributeError, match="did you mean axpy"):
        program.axp  # noqa: B018
    with pytest.raises(KeyError, match="did you mean gather"):
        program["gahter"]


def test_any_name_can_be_a_def_or_a_parameter():
    program = tc.define("def _script(float self) -> (y) { y = self }  def _x(float options) -> (y) { y = options }")
    assert (program["_script"](self=3.0, backend="reference"), program._x(2.0, backend="reference")) == (3, 2)


@pytest.mark.parametrize("name", ["__status", "__scratch"])
@pytest.mark.parametrize("header", ["(float NAME) -> (y)", "(inout float(N) NAME) -> (y)", "(float x) -> (y, NAME)"])
def test_the_names_of_a_plans_own_buffers_are_refused(name, header):
    with pytest.raises(tc.CompileError, match=f"`{name}` is a buffer that tc adds"):
        tc.define(f"def f{header} {{ y = 1  NAME = 2 }}".replace("NAME", name))


@pytest.mark.parametrize("name", ["__status", "__scratch"])
def test_a_saved_temporary_can_have_the_name_of_a_plans_own_buffer(name):
    import torch

    source = "def f(float(N, N) A) -> (Y) { T(i, j) +=! A(i, k) * A(k, j)  Y(i, j) +=! sin(T(i, k)) * A(k, j) }"
    ours, theirs = ((torch.arange(64.0).reshape(8, 8) / 64).requires_grad_() for _ in range(2))
    tc.define(source.replace("T(", f"{name}(")).f(ours).sum().backward()
    ((theirs @ theirs).sin() @ theirs).sum().backward()
    torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-4)


def test_a_file_name_stays_text_in_a_bounds_error(backend):
    name = "subscript is {value}.tc"
    with pytest.raises(tc.BoundsError, match=re.escape(name) + r":\d+:\d+: subscript is 9, but axis 0 of X covers 0:6"):
        tc.define(SOURCE, filename=name).gather(X, np.int32([9]), backend=backend)


def test_a_path_or_a_file_name_of_the_wrong_type_is_refused():
    with pytest.raises(tc.ArgumentError, match="path of a file, not NoneType"):
        tc.load(None)
    with pytest.raises(tc.ArgumentError, match="filename is a str, not int"):
        tc.define(SOURCE, filename=3)


def test_results_come_bare_as_a_tuple_or_as_none(program, backend):
    assert_array_equal(program.axpy(X, X, backend=backend), 3 * X)
    low, high = program.extremes(X, backend=backend)
    assert (type(low), low.shape, low, high) == (np.ndarray, (), 0, 5)
    assert program.put(X.copy(), 1, 9.0, backend=backend) is None


def test_results_alias_nothing(program, backend):
    arrays = [X, *program.same(X, backend=backend), *program.same(X, backend=backend)]
    assert not any(np.shares_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n])


def test_named_arguments_and_defaults(program, backend):
    assert_array_equal(program.axpy(a=0.5, Y=X + 1, X=X, backend=backend), 1.5 * X + 1)
    assert_array_equal(program.axpy(Y=X + 1, X=X, backend=backend), 3 * X + 1)


@pytest.mark.parametrize(
    ("args", "named", "words"),
    [
        ((X,), {}, "missing its argument Y"),
        ((X, X, 1, 2), {}, "takes 3 arguments, but got 4"),
        ((X, X), {"X": X}, "X both by position and by name"),
        ((X, X), {"bakend": "cpu"}, "did you mean backend"),
        ((X, [1.0]), {}, "Y must be an array, not a list; convert it with numpy.asarray"),
        ((X, None), {}, "Y must be an array, not None"),
        ((X, X, "2"), {}, "a must be a number, not a str"),
        ((X, X, 1j), {}, "is float, and its argument is complex"),
        ((X, X, np.timedelta64(1)), {}, "a must be a number"),
        ((X, tc.Spec(6)), {}, "only compile"),
        ((X, np.ma.array(X, mask=X > 2)), {}, "mask would be ignored"),
        ((X, X.astype(object)), {}, "Y has elements of type object"),
        ((X, X.astype(object)), {}, "Y has elements of type object"),
        ((X, X.astype(np.float64)), {}, "double|float64"),
        ((X, 1.0), {}, "Y"),
        ((X, X), {"backend": "gpu"}, "backend is one of 'cuda'"),
        ((X, X), {"backend": ["cpu"]}, "backend is one of 'cuda'"),
        ((X, X), {"options": {"tf32": True}}, "options is a tc.Options"),
    ],
)
def test_arguments_that_do_not_fit(program, args, named, words):
    program.axpy(X, X, backend="reference")
    with pytest.raises(tc.ArgumentError, match=words):
        program.axpy(*args, **{"backend": "reference", **named})


def test_launch_scalars_never_recompile(program, backend, compilations):
    x = np.zeros(7, np.float32)
    for at in range(7):
        program.put(
            x, np.int64(at) if at % 2 else at, (float, np.float32, ml_dtypes.bfloat16)[at % 3](at), backend=backend
        )
    assert (x.tolist(), len(compilations)) == (list(range(7)), 1)


def test_scalars_keep_their_values_or_are_refused(program, backend):
    results = program.scalars(-128, 2**64 - 1, True, 1e9, backend=backend)
    assert [r.item() for r in results] == [-128, 2**64 - 1, True, np.inf]
    with pytest.raises(tc.ArgumentError, match="128"):
        program.scalars(128, 2**64 - 1, True, 1.0, backend=backend)
    program.scalars(0, 0, 1, 1.0, backend=backend)
    with pytest.raises(tc.ArgumentError, match="c is 2"):
        program.scalars(0, 0, 2, 1.0, backend=backend)
    assert program.twice(-np.inf, backend=backend) == -np.inf
    assert program.twice(2**70, backend=backend) == 2.0**71
    for huge in (1e39, 10**400):
        with pytest.raises(tc.ArgumentError, match="too large"):
            program.twice(huge, backend=backend)
    assert [program.identity(n, backend=backend).item() for n in (1, 2**40, 0.5)] == [1, 2**40, 0.5]


def test_constants_get_a_compilation_each(program, backend, compilations):
    for step in (2, 3, 2, 3):
        assert_array_equal(program.every(X, step, backend=backend), X[::step])
    assert len(compilations) == 2


def test_an_array_of_rank_0_is_read_when_it_decides_a_shape(program, backend):
    step = np.array(2, np.int32)
    for value in (2, 3, 2):
        step[...] = value
        assert_array_equal(program.every(X, step, backend=backend), X[::value])


def test_an_array_of_rank_0_that_counts_a_loop_never_recompiles(program, backend, compilations):
    assert [program.halve(8.0, np.array(n, np.int32), backend=backend) for n in range(4)] == [8, 4, 2, 1]
    assert len(compilations) == 1


def test_defs_as_arguments(program, backend):
    other = tc.define("def twice(float x) -> (y) { y = x + 100 }")
    assert_array_equal(program.apply(X, program.twice, backend=backend), 2 * X)
    assert_array_equal(program.apply(X, other.twice, backend=backend), X + 100)
    assert_array_equal(program.apply(-X, "fabs", backend=backend), X)
    with pytest.raises(tc.ArgumentError, match="g must be a def"):
        program.apply(X, np.sin, backend=backend)


def test_an_import_is_part_of_what_is_cached(backend):
    for n in (1, 2):
        library = tc.define(f"def inner(float x) -> (y) {{ y = x + {n} }}")
        assert tc.define("def f(float x) -> (y) { y = inner(x) }", imports=[library]).f(1.0, backend=backend) == 1 + n


def test_bounds_are_checked_unless_that_is_waived(program, backend):
    with pytest.raises(tc.BoundsError, match="subscript is -3, but axis 0 of X covers 0:6"):
        program.gather(X, np.int32([1, -3]), backend=backend)
    assert_array_equal(program.gather(X, np.int32([1, 3]), backend=backend), [1, 3])
    if backend != "reference":
        assert program.gather(X, np.int32([1, 2**30]), backend=backend, unchecked=True)[0] == 1


def test_a_warning_is_given_once_at_the_callers_line_even_from_the_cache(backend):
    for _ in range(2):
        f = tc.define("def f(float(M) A, float(N) B) -> (O) { O(i) = A(i) + B(i) }").f
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for length in (4, 4, 5):
                f(X, X[:length], backend=backend)
        assert [(w.category, w.filename) for w in caught] == [(tc.TCWarning, __file__)]


def test_programs_and_functions_pickle():
    library = tc.define("def inner(float x) -> (y) { y = x + 1 }")
    program = tc.define("def f(float x) -> (y) { y = 2 * inner(x) }", imports=[library])
    program.f(1.0, backend="reference")
    copy, f, relu = pickle.loads(pickle.dumps((program, program.f, tc.stdlib.relu)))
    assert [g(1.0, backend="reference") for g in (copy.f, f, relu)] == [4, 4, 1]


def test_errors_pickle():
    with pytest.raises(tc.CompileError) as caught:
        tc.define("def f(float x) -> (y) {\n y = x + }")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.line, copy.column) == (str(caught.value), 2, caught.value.column)


def test_load_names_the_file(tmp_path):
    path = tmp_path / "läyers.tc"
    path.write_text("def f(float x) -> (y) { y = x + }")
    with pytest.raises(tc.CompileError, match=re.escape(f"{path}:1:")):
        tc.load(path)
    with pytest.raises(tc.ArgumentError, match=r"tc\.load"):
        tc.define(path)


def test_a_foreign_exception_names_its_pass(monkeypatch):
    import tc.inline

    monkeypatch.setattr(tc.inline, "inline", lambda program: 1 / 0)
    with pytest.raises(tc.InternalError, match=r"(?s)inline failed on f.*ZeroDivisionError"):
        tc.define("def f(float x) -> (y) { y = x }").f.inlined(1.0)


def test_importing_loads_nothing_heavy(python):
    assert (
        python("    import sys, tc; print({'cupy', 'torch', 'islpy', 'lark', 'numpy'} & set(sys.modules))") == "set()\n"
    )
