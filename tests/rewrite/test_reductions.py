"""Split, online and blocked reductions give what the plain ones do."""

import numpy as np
import pytest

import tc
from tests.programs.running import assert_agree

BACKENDS = ["cpu", "simulator", pytest.param("cuda", marks=pytest.mark.gpu)]
TOP = "m(b) max=! X(b,v)"
SOFTMAXES = {
    "exp": f"{TOP}  E(b,v) = exp(X(b,v) - m(b))  z(b) +=! E(b,v)  O(b,v) = E(b,v) / z(b)",
    "exp2 scaled": f"{TOP}  E(b,v) = exp2((X(b,v) - m(b)) * 1.8)  z(b) +=! E(b,v)  O(b,v) = E(b,v) / z(b)",
    "temperature": f"{TOP}  E(b,v) = exp(X(b,v) / t - m(b) / t)  z(b) +=! E(b,v)  O(b,v) = E(b,v) / z(b)",
    "power": f"{TOP}  z(b) +=! pow(10, X(b,v) - m(b))  O(b) = m(b) + log10(z(b))",
    "entropy": f"{TOP}  z(b) +=! exp(X(b,v) - m(b))  O(b) +=! exp(X(b,v) - m(b) - log(z(b))) * (v % 7)",
}
OTHERS = {
    "sum": "O(b) +=! X(b,v)",
    "everything": "O +=! X(b,v)",
    "argmax": "O(b) argmax=! floor(X(b,v))",
    "variance": "mu(b) +=! X(b,v) / V  O(b) +=! pow(X(b,v) - mu(b), 2) / V",
    "normalised": "mu(b) +=! X(b,v) / V  s(b) +=! pow(mu(b) - X(b,v), 2)  O(b,v) = (X(b,v) - mu(b)) / s(b)",
    "from a scalar": "O(b) +=! X(b,v) where v in n:V - 3",
    "softmax of a prefix": "m(b) max=! X(b,v) where v in 0:n  O(b) +=! exp(X(b,v) - m(b)) where v in 0:n",
}


def function(body):
    return tc.define(f"def f(float(B,V) X, float t, int n) -> (O) {{ {body} }}").f


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", [*SOFTMAXES, *OTHERS])
def test_a_split_reduction_agrees_with_the_reference(name, backend):
    x = np.random.default_rng(0).standard_normal((4, 140_001)).astype(np.float32)
    if name in SOFTMAXES or name == "argmax":
        x[1, :100_000] = x[2] = -np.inf  # parts, and a whole row, with no weight
        x[3, 77_777] = np.nan
    f = function((SOFTMAXES | OTHERS)[name])
    compiled = f.compile(x, 0.5, 0, backend=backend)
    assert "split in" in compiled.explain()
    for n in (0, 50_001):
        with np.errstate(all="ignore"):
            wanted = f(x, 0.5, n, backend="reference")
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0) or 1
        assert_agree(compiled(x, 0.5, n) / scale, wanted / scale, 2e-4)


@pytest.mark.parametrize("name", SOFTMAXES)
def test_every_spelling_of_a_long_softmax_takes_two_launches(name):
    compiled = function(SOFTMAXES[name]).compile(tc.Spec((4, 151_936), "float32"), 0.5, 0, backend="cuda", arch="sm_90")
    assert len(compiled.plan["launches"]) == 2
    assert compiled.scratch_bytes < 4096


@pytest.mark.parametrize("backend", BACKENDS)
def test_blocks_keep_a_long_sum_from_drifting(backend, monkeypatch):
    x = np.full((1, 1 << 22), 0.1, np.float32)
    options = tc.Options(split=1, vector=1, threads=32)

    def error():
        return abs(function(OTHERS["sum"])(x, 0.0, 0, backend=backend, options=options)[0] / x.sum(dtype=float) - 1)

    assert error() < 2e-5
    monkeypatch.setenv("TC_DISABLE", "blocked_summation")
    assert error() > 1e-4


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "body",
    [
        "O(b) argmax=! X(b,v) where v in 1000 * b:V",
        "O(b) argmax=! v == -1 ? 9 : X(b,v + 2000) where v in n - 2000:b, b in 0:B",
        f"{TOP}  O(b) +=! exp(isinf(X(b,v)) ? X(b,v) : X(b,v) - m(b))",
        f"{TOP}  O(b) +=! pow(X(b,v) - m(b), 2)",
    ],
)
def test_a_split_keeps_what_infinite_terms_give(body, backend):
    x = np.random.default_rng(0).standard_normal((5, 4000)).astype(np.float32)
    x[0, 7] = x[2] = -np.inf
    with np.errstate(all="ignore"):
        wanted = function(body)(x, 0.0, 0, backend="reference")
    np.testing.assert_allclose(function(body)(x, 0.0, 0, backend=backend, options=tc.Options(split=4)), wanted, 1e-4)
