"""Private copies for histograms, compact rows for sparse gradients, and shared tiles for small filters."""

import ml_dtypes
import numpy as np
import pytest

import tc
from tc.rewrite import compact_scatters
from tests.agreement import random
from tests.programs.running import assert_agree

RNG = np.random.default_rng(0)
slow = pytest.mark.slow


def agreeing(f, arguments, backend, tolerance=1e-5):
    executable = f.compile(*arguments, backend=backend)
    assert_agree(executable(*arguments), f(*arguments, backend="reference"), tolerance, "")
    return executable.source


HISTOGRAMS = {
    "bytes": ("uint8(N) X) -> (int32(256) h) { h(X(i)) += 1", [RNG.integers(0, 256, 70001, np.uint8)]),
    "weighted rows": (
        "int32(N) bin, float(N,D) X) -> (float(5,D) h) { h(bin(i), d) += X(i,d)",
        [RNG.integers(0, 5, 30000, np.int32), random(30000, 4)],
    ),
    "maxima": (
        "int64(N) bin, double(N) X) -> (double(3,7) h) { h(bin(i) / 7, bin(i) % 7) max=! X(i)",
        [RNG.integers(0, 20, 20000), random(20000, dtype="double")],
    ),
    "after a reduction": (
        "float(N,K) X) -> (int64(K) h) { best(i) argmax=! X(i,k)  h(best(i)) += 1",
        [random(20000, 3)],
    ),
}


@pytest.mark.parametrize("name", [n if n == "bytes" else pytest.param(n, marks=slow) for n in HISTOGRAMS])
def test_histograms(name, gpu_backend):
    source, arguments = HISTOGRAMS[name]
    assert "histogram:" in agreeing(tc.define(f"def f({source} }}").f, arguments, gpu_backend, 1e-4)


@slow
def test_a_histogram_does_not_drift_and_checks_its_bins(gpu_backend):
    f = tc.define("def f(int32(N) bin) -> (float(2) h) { h(bin(i)) += 0.1 }").f
    bins = np.zeros(1 << 20, np.int32)
    np.testing.assert_allclose(f(bins, backend=gpu_backend), [0.1 * len(bins), 0], rtol=1e-4)
    bins[777] = 2
    with pytest.raises(tc.BoundsError):
        f(bins, backend=gpu_backend)


@pytest.mark.parametrize("backend", ["cpu", "simulator"])
def test_the_gradient_of_a_narrow_embedding_widens_only_the_rows_that_it_reaches(backend, monkeypatch):
    monkeypatch.setattr(compact_scatters, "_SMALLEST_BYTES", 0)
    gradient = tc.define("def f(int32(B,T) ids, bfloat16(E,D) W) -> (O) { O = embedding(ids, W) }").f.grad("W")
    table, seed = np.zeros((900, 24), ml_dtypes.bfloat16), RNG.integers(-9, 9, (2, 50, 24)).astype(ml_dtypes.bfloat16)
    ids = RNG.integers(0, 30, (2, 50), np.int32) * 31
    executable = gradient.compile(ids, table, seed, backend=backend)
    np.testing.assert_array_equal(executable(ids, table, seed), gradient(ids, table, seed, backend="reference"))
    assert executable.scratch_bytes < table.nbytes / 2
    ids[1, 3] = 900
    with pytest.raises(tc.BoundsError):
        executable(ids, table, seed)


FILTERS = {
    "depthwise": ("half", (2, 5, 45, 43), (5, 1, 7, 7), "O = depthwise_conv2d(X, W, c, 1, 3)"),
    "strided": ("float", (2, 6, 80, 80), (6, 1, 7, 7), "O = depthwise_conv2d(X, W, c, 2, 3)"),
    "few channels": ("float", (1, 3, 70, 66), (4, 3, 5, 5), "O = relu(conv2d(X, W, c, 1, 2))"),
    "flipped": ("double", (1, 1, 150, 150), (1, 1, 5, 3), "O(y,x) +=! X(0,0,y + 4 - p,x + 2 - q) * W(0,0,p,q)"),
    "dilation": ("float", (1, 1, 140, 140), (1, 1, 3, 5), "O(y,x) max=! X(0,0,y + p,x + q) + W(0,0,p,q)"),
    "a function of the padding": (
        "float",
        (1, 1, 140, 140),
        (1, 1, 3, 5),
        "O(y,x) +=! x + q >= 2 && x + q - 2 < B ? X(0,0,y + p,x + q - 2) * log(fabs(X(0,0,y + p,x + q - 2))) "
        "* W(0,0,p,q) : 0 where x in 0:B, y in 0:A - 2",
    ),
}


@pytest.mark.parametrize("name", [n if n == "depthwise" else pytest.param(n, marks=slow) for n in FILTERS])
def test_filters(name, gpu_backend):
    element, image, weights, body = FILTERS[name]
    f = tc.define(f"def f<T>(T(N,C,A,B) X, T(F,G,P,Q) W, T(F) c) -> (O) {{ {body} }}").f
    arguments = [random(*shape, dtype=element) for shape in (image, weights, weights[:1])]
    assert "with their halos" in agreeing(f, arguments, gpu_backend, 4e-3 if element == "half" else 1e-5)
