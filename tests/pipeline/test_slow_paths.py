"""`explain` says what kept a kernel from a better mapping, and a large kernel on few threads warns."""

import warnings

import pytest

import tc
from bench.compile_time import TARGETS
from tc.pipeline import back


@pytest.fixture(autouse=True)
def no_machine_code(monkeypatch):
    monkeypatch.setattr(tc.Executable, "build", lambda *args: None)


def product(statement, dtype="float16", rows=256, columns=256):
    source = f"def f<T>(T(M, K) A, T(K, N) B) -> (C) {{\n{statement}\n}}"
    return source, [tc.Spec((rows, 256), dtype), tc.Spec((256, columns), dtype)]


def recurrence(length, sequences=1):
    source = "def f(float(N, B) X) -> (S) { S(b) = 0.0 where b in 0:B\nfor t in 0:N { S(b) = tanh(S(b) + X(t, b)) } }"
    return source, [tc.Spec((length, sequences), "float32")]


def slow_paths(case, target, **settings):
    source, specs = case
    explanations = tc.define(source).f.compile(*specs, **TARGETS[target] | settings)._plan().explanations
    return [text for told in explanations for text in told.slow_paths]


PLAIN = "C(m, n) +=! A(m, k) * B(k, n)"
REASONS = [
    ("cuda", product(PLAIN, "float32"), "no tensor cores, because its operands are not all half or all bfloat16; tc."),
    ("cuda", product(PLAIN, "float64"), "no tensor cores, because it adds up in double"),
    ("cuda", product("C(m, n) +=! abs(A(m, k) - B(k, n))"), "no tensor cores, because it is not a sum of products"),
    ("cuda", product(PLAIN, rows=2, columns=3), "not tiled, because a result of 2 x 3 reuses too little"),
    ("cuda", product("C(m, n) argmax=! A(m, k) * B(k, n)"), "not tiled, because it is an argmax"),
    ("cpu", product("C(m, n) argmax=! A(m, k) * B(k, n)"), "not tiled, because it is an argmax"),
    ("cuda", recurrence(50), "general mapping, because the iterations of `t` must run in order"),
    ("cpu", recurrence(50), "general mapping, because the iterations of `t` must run in order"),
]


@pytest.mark.parametrize(("target", "case", "reason"), REASONS)
def test_the_statement_and_the_reason_are_given(target, case, reason):
    (text,) = slow_paths(case, target)
    statement, told = text.splitlines()
    assert "<string>:2:1" in statement and reason in told


@pytest.mark.parametrize("target", TARGETS)
def test_a_kernel_on_its_best_path_has_nothing_to_say(target):
    assert slow_paths(product(PLAIN), target) == []


def test_the_advice_on_tensor_cores_works():
    assert slow_paths(product(PLAIN, "float32"), "cuda", options=tc.Options(tf32=True)) == []


def test_explain_shows_it():
    source, specs = product(PLAIN)
    explained = tc.define(source).f.compile(*specs, backend="cpu", options=tc.Options(vector=1)).explain()
    assert "slow path" in explained and "general mapping, because the options have vector=1" in explained


def test_equal_kernels_each_cite_their_own_statement():
    source = """def f(float(N, N) A, float(N, N) B, float(N, N) C, float(N, N) D) -> (P, Q) {
        P(m, n) argmax=! A(m, k) * B(k, n)
        Q(m, n) argmax=! C(m, k) * D(k, n)
    }"""
    texts = slow_paths((source, [tc.Spec((64, 64), "float32")] * 4), "cuda")
    assert [text[0] for text in texts] == ["P", "Q"]


@pytest.mark.parametrize("target", TARGETS)
def test_a_large_kernel_on_few_threads_warns_once_and_also_from_the_cache(target, monkeypatch):
    source, specs = recurrence(1 << 24)
    function = tc.define(source).f
    with pytest.warns(tc.TCWarning, match=r":2:1: .* keeps only 1 of .* `t` must run in order\. Run") as caught:
        function.compile(*specs, **TARGETS[target])
        function.compile(*recurrence(1 << 28)[1], **TARGETS[target])
    assert len(caught) == 1 and caught[0].filename == __file__
    monkeypatch.delattr(back, "compile_plan")
    with pytest.warns(tc.TCWarning, match="keeps only 1 of"):
        tc.define(source).f.compile(*specs, **TARGETS[target])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", [recurrence(1000), recurrence(1 << 18, 4096)])
def test_a_small_kernel_or_a_wide_one_does_not_warn(case, target):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not any("keeps only" in text for text in slow_paths(case, target))
