"""A class of sizes gives what the reference and an exact compilation do, at both of its ends."""

import functools
import json
import subprocess
import sys

import numpy as np
import pytest

import tc
from tc.api import backends, records
from tc.ir.arguments import ArrayArgument
from tc.ir.dtypes import F32
from tc.options import Gpu
from tc.pipeline import back, classes, plans
from tc.runtime.places import HOST
from tc.sizes.pattern import class_of
from tests.sizes.comparing import assert_alike, outcome

RANDOM = np.random.default_rng(3)


def floats(*shapes, dtype=np.float32):
    return [RANDOM.standard_normal(shape).astype(dtype) for shape in shapes]


def ids(high, count):
    return RANDOM.integers(0, high, count, np.int32)


PROGRAMS = {
    "map": ("f(float(L,D) X, float(D) c) -> (O) { O(l,d) = gelu(X(l,d) + c(d)) / L }", lambda n: floats((n, 12), 12)),
    "reversal": ("f(float(B,L) X) -> (O) { O(l,b) = X(b, L - 1 - l) where l in 0:L }", lambda n: floats((20, n))),
    "rows": ("f(float(L,D) X) -> (P) { P = softmax(X) }", lambda n: floats((n, 40))),
    "row_length": (
        "f(float(B,L) X) -> (P, at) { P = softmax(X)  at(b) argmax=! X(b,l) }",
        lambda n: floats((3, n)),
    ),
    "product": (
        "f(float(L,K) X, float(N,K) W, float(N) c) -> (O) { O = relu(linear(relu(linear(X, W, c)), W, c)) }",
        lambda n: floats((n, 32), (32, 32), 32),
    ),
    "batch": (
        "f(half(L,M,K) A, half(L,K,N) B) -> (C) { C(l,m,n) +=! A(l,m,k) * B(l,k,n) }",
        lambda n: floats((n, 16, 16), (n, 16, 24), dtype=np.float16),
    ),
    "depth": (
        "f(half(M,L) X, half(L,N) Y) -> (G) { G(m,n) +=! X(m,l) * Y(l,n) }",
        lambda n: floats((48, n), (n, 40), dtype=np.float16),
    ),
    "attention": (
        "f(float(H,L,D) Q, float(H,L,D) K, float(H,L,D) V) -> (O) { O = causal_attention(Q, K, V) }",
        lambda n: floats(*[(2, n, 16)] * 3),
    ),
    "convolution": (
        "f(float(B,C,L,W) X, float(F,C,3,3) K) -> (O) { O(b,f,h,w) +=! X(b,c,2 * h + r,w + s) * K(f,c,r,s) }",
        lambda n: floats((2 + n % 3, 4, n + 4, 10), (8, 4, 3, 3)),
    ),
    "recurrence": (
        "f(float(L,D) a, float(L,D) X) -> (H) { H = linear_scan(sigmoid(a), X) }",
        lambda n: floats(*[(n, 8)] * 2),
    ),
    "suffixes": (
        "f(float(L) X) -> (P) { P(i) *=! 1 + X(k) / 64 where i in 0:L, k in i:L }",
        lambda n: floats(n),
    ),
    "scatter": (
        "f(float(L,D) X, int32(L) to) -> (float(L,D) O) { O(to(l),d) += tanh(X(to(l),d)) }",
        lambda n: [*floats((n, 4)), ids(n, n)],
    ),
}
SLOW = {"attention", "map", "batch", "convolution", "suffixes", "reversal", "rows"}
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in PROGRAMS]


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """The kinds of plan that have been made, from an empty cache."""
    monkeypatch.setenv("TC_CACHE_DIR", str(tmp_path))
    made = []

    def counted(kind, inner, *args):
        made.append(kind)
        return inner(*args)

    for kind in ("plan", "class"):
        name = f"compile_{kind}"
        monkeypatch.setattr(back, name, functools.partial(counted, kind, getattr(back, name)))
    return made


def check(function, arguments, backend, tolerance=1e-4):
    tolerance = 4e-3 if any(a.dtype == np.float16 for a in arguments) else tolerance
    got, wanted = (outcome(functools.partial(function, backend=b), arguments)[0] for b in (backend, "reference"))
    assert_alike(got, wanted, tolerance, f"{[a.shape for a in arguments]}")
    return got


@pytest.mark.parametrize("backend", ["cpu", "simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", NAMES)
def test_one_compilation_serves_both_ends_of_a_class(name, backend, compilations):
    source, make = PROGRAMS[name]
    f = tc.define(f"def {source}").f
    for length in (41, 60, 33, 256, 34, 255) if name != "convolution" else (71, 90, 67, 252, 68, 251):
        assert not isinstance(check(f, make(length), backend), Exception)
    assert compilations == ["plan", "class"]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "simulator"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_class_and_the_gradients(name, backend):
    source, make = PROGRAMS[name]
    f = tc.define(f"def {source}").f
    for length in (5, 2, 32, 1, 0, 257, *([1024] * (backend == "cpu"))):
        check(f, make(length), backend)
    for length in (40, 33, 130):
        results = f(*(arguments := make(length)), backend="reference")
        seed = results[0] if isinstance(results, tuple) else results
        assert not isinstance(check(f.grad(), [*arguments, seed], backend, 1e-3), Exception)


@pytest.mark.parametrize("backend", ["cpu", "simulator"])
def test_slices_of_a_longer_buffer_share_a_class(backend, compilations):
    f = tc.define("def f(float(H,L,D) X, float(H,L) Y) -> (O) { O(h,d) +=! X(h,l,d) * Y(h,l) }").f
    for start, length in enumerate((40, 41, 64, 33, 256, 50)):
        x, y = floats((3, 300 + start, 8), (3, 300))
        check(f, [x[:, start : start + length], y[:, start : start + length]], backend)
    assert compilations == ["plan", "class"]


@pytest.mark.parametrize("backend", ["cpu", "simulator"])
def test_errors_and_warnings_are_those_of_the_exact_sizes(backend, monkeypatch, tmp_path):
    source = """def f(float(L) X, float(M) Y, int32(K) at) -> (O, P) {
        require L != 23
        O(i) = X(i + 4) * Y(i)
        P(k) = X(at(k))
        Q(i) = X(i) + Y(i)
    }"""
    general = tc.define(source).f
    kinds = set()
    for length, other, at in [
        (30, 30, 0),
        (40, 40, 39),
        (50, 50, 50),
        (20, 20, -1),
        (23, 23, 0),
        (3, 3, 0),
        (50, 60, 1),
    ]:
        arguments = [*floats(length, other), np.array([0, at], np.int32)]
        got, told = outcome(functools.partial(general, backend=backend), arguments)
        with monkeypatch.context() as exactly:
            exactly.setenv("TC_EXACT_SIZES", "1")
            exactly.setenv("TC_CACHE_DIR", str(tmp_path))
            wanted, expected = outcome(functools.partial(tc.define(source).f, backend=backend), arguments)
        assert_alike(got, wanted, 0, f"L = {length}")
        assert told == expected
        kinds.update([type(got), *(["warning"] * len(told))])
    assert kinds == {list, tc.BoundsError, tc.CompileError, "warning"}


def test_an_inout_argument_and_outputs_are_written_only_within_their_lengths():
    f = tc.define("def f(inout float(B,L) A, float(B) x, int at) -> (O) { A(b,at) = x(b)  O(b,l) = 2 * A(b,l) }").f
    for length in (40, 50, 33, 256):
        room, out = np.ones((2, 4, 260), np.float32), np.full(3 * length + 8, 9, np.float32)
        f(room[0, :3, :length], np.zeros(3, np.float32), length - 1, outputs=out[:-8].reshape(3, length))
        assert (room == 0).sum() == 3 and (room[0, :3, length - 1] == 0).all()
        np.testing.assert_array_equal(out, [*2 * room[0, :3, :length].ravel(), *[9] * 8])


def test_dynamic_compiles_every_class_beforehand(compilations):
    source, make = PROGRAMS["product"]
    general = tc.define(f"def {source}").f.compile(*make(20), backend="cuda", arch="sm_90", dynamic={"L": 300})
    before = len(compilations)
    for length in (1, 2, 32, 33, 99, 257, 300):
        at = general.at(tc.Spec((length, 32)), *make(1)[1:])
        plan = json.loads(json.dumps(at.plan))
        assert plan["format"] == 1 and not plan["scalars"] and at.result_specs == (tc.Spec((length, 32)),)
        assert at.scratch_bytes <= length * 32 * 4
        assert length == 1 or {"value": length, "dtype": "int64"} in plan["launches"][0]["args"]
    assert len(compilations) == before == 4
    with pytest.raises(tc.ArgumentError, match="L up to 300, not 301"):
        general.at(*make(301))
    with pytest.raises(tc.ArgumentError, match=r"X = float32\[\*, 32\], not float32\[\*, 8\]"):
        general.at(*floats((5, 8), (8, 8), 8))


def test_a_dynamic_gradient_runs_at_any_length(compilations):
    gradient = tc.define("def f(float(L) X, float(L - 1) Y) -> (O) { O(i) = X(i + 1) * sin(Y(i)) }").f.grad()
    general = gradient.compile(*floats(30, 29, 29), dynamic={"L": 40})
    before = len(compilations)
    for length in (5, 32, 33, 40):
        arguments = floats(length, length - 1, length - 1)
        assert_alike(general(*arguments), gradient(*arguments, backend="reference"), 1e-5, f"L = {length}")
    assert len(compilations) == before


@pytest.mark.parametrize(
    ("dynamic", "message"),
    [
        ({"N": 9}, "no size named N; it has L"),
        ({"L": 2.5}, "an integer from 1"),
        (["L"], "maps sizes"),
        ({"L": 2}, "up to 2"),
    ],
)
def test_a_bad_dynamic_is_refused(dynamic, message):
    with pytest.raises(tc.ArgumentError, match=message):
        tc.define("def f(float(L) X) -> (O) { O(i) = X(i) }").f.compile(tc.Spec(5), dynamic=dynamic)


def test_a_parameter_named_dynamic_comes_first():
    f = tc.define("def f(float(L) X, float dynamic) -> (O) { O(i) = X(i) * dynamic }").f
    assert f.compile(tc.Spec(2), dynamic=2.0)(np.ones(2, np.float32), 3.0).tolist() == [3, 3]


def test_offsets_past_32_bits_are_computed_in_64():
    f = tc.define("def f(uint8(B,L) X) -> (O) { O(b) = X(b, L - 1) }").f
    for length in (3 << 28, (3 << 28) + 5, (1 << 30) - 1):
        x = np.zeros((5, length), np.uint8)  # never touched, but for these
        x[:, -1] = range(1, 6)
        assert f(x).tolist() == [1, 2, 3, 4, 5]


def test_a_second_process_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TC_CACHE_DIR", str(tmp_path))
    script = """if True:
        import sys, numpy, tc
        f = tc.define("def f(float(L) X) -> (s) { s +=! X(i) }").f
        print([int(f(numpy.ones(int(n), "f"))) for n in sys.argv[1:]], "tc.pipeline.back" in sys.modules)"""
    for lengths, printed in [(["40", "50"], "[40, 50] True"), (["99", "33"], "[99, 33] False")]:
        assert subprocess.check_output([sys.executable, "-c", script, *lengths], text=True).strip() == printed


def test_layers_keep_their_widths_while_the_rows_change(compilations):
    f = tc.define("def f(float(L,K) X, float(N,K) W) -> (O) { O(l,n) +=! X(l,k) * W(n,k) }").f
    for rows in (64, 96, 128):
        for width in (160, 192):
            arguments = {"X": ArrayArgument(F32, (rows, 32)), "W": ArrayArgument(F32, (width, 32))}
            plan = classes.plan(f.unit, plans.Signature(arguments, {}, None), Gpu(), tc.Options()).plan
            assert list(plan.values.values()) == [rows] * (rows != 64)
    assert compilations == ["plan", "plan", "class", "class"]


def test_a_tuning_record_serves_its_class(compilations):
    f, options = tc.define("def f(float(L) X) -> (O) { O(i) = X(i) }").f, tc.Options(unroll=2)
    cpu = backends.choose("cpu", HOST)
    signatures = [plans.Signature({"X": ArrayArgument(F32, (n,))}, {}, None) for n in (100, 33, 257)]
    records.save(f.unit, records.Record(records.Subject.of(signatures[0], cpu, options), {}, "", options))
    found = [records.remembered(f.unit, signature, cpu, for_class=True) for signature in signatures]
    assert found == [options, options, tc.Options()]


def test_a_loop_that_fills_its_result_does_not_clear_it_first():
    source, make = PROGRAMS["recurrence"]
    f = tc.define(f"def {source}").f
    general = f.compile(*make(9), backend="cuda", arch="sm_90", dynamic={"L": 16})
    assert "   statements     H  #" not in general.explain()


def test_classes_tile_the_integers():
    for value in (-257, -1, 0, 32, 33, 1024, 1025, 1 << 40):
        least, most = class_of(value)
        assert least <= value <= most and (value < 0 or class_of(least) == class_of(most) != class_of(most + 1))
