"""The 8-bit floats, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import tc
from tests.programs.running import BACKENDS, run

NAMES = ["float8_e4m3fn", "float8_e5m2"]
BOTH_WAYS = """def f(float8_e4m3fn(N) A, float8_e5m2(N) B, float(M) X, double(M) D)
    -> (a, b, c, d, e, g, across, back) {
    a(n) = float(A(n))  b(n) = float(B(n))
    c(m) = float8_e4m3fn(X(m))  d(m) = float8_e5m2(X(m))
    e(m) = float8_e4m3fn(D(m))  g(m) = float8_e5m2(D(m))
    across(n) = float8_e4m3fn(B(n))  back(n) = float8_e5m2(b(n))
}"""


def every(name):
    return np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name))


def saturated(values, name):
    top = float(ml_dtypes.finfo(name).max)
    return np.clip(values.astype(np.float32), -top, top).astype(name)


def assert_same(got, wanted):
    """Zeros have signs, and NaNs are all alike."""
    assert got.dtype == wanted.dtype
    got, wanted = (np.where(x != x, 1e9, x.astype(np.float32)).view(np.uint32) for x in (got, wanted))
    np.testing.assert_array_equal(got, wanted)


def ties():
    """Of both types: each value, and the points halfway between neighbours."""
    tables = [np.unique(every(name).astype(np.float32)) for name in NAMES]
    return np.concatenate([*tables, *((t[1:] + t[:-1]) / 2 for t in tables), np.float32([-0.0, 464, 61440, 3e38])])


@pytest.mark.parametrize("backend", [*BACKENDS, "scalars"])
def test_every_value_and_every_rounding(backend):
    a, b = map(every, NAMES)
    x = np.concatenate([ties(), np.nextafter(ties(), np.float32(np.inf)), np.nextafter(ties(), np.float32(-np.inf))])
    # These doubles round to the ties as floats, and must go the way that the floats beside the ties do.
    doubles = np.tile(ties(), 3).astype(np.float64)
    with np.errstate(invalid="ignore"):
        doubles = np.where(np.isfinite(doubles) & (x != doubles), doubles + (x - doubles) / 1024, x)
    f, arguments = tc.define(BOTH_WAYS).f, [a, b, x, doubles]
    got = f(*arguments, options=tc.Options(vector=1)) if backend == "scalars" else run(f, arguments, backend)
    narrowed = [saturated(x, name) for name in NAMES]
    wanted = [a.astype(np.float32), b.astype(np.float32), *narrowed * 2, *(saturated(b, name) for name in NAMES)]
    for pair in zip(got, wanted, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        ("A(i) * 2.5", "float8_e4m3fn"),
        ("A(i) + i", "float8_e4m3fn"),
        ("A(i) + B(i)", "float32"),
        ("half(1) * B(i)", "float16"),
        ("bfloat16(1) * A(i)", "bfloat16"),
        ("wide(B(i))", "float32"),
    ],
)
def test_types(value, dtype):
    f = tc.define(f"def f(float8_e4m3fn(N) A, float8_e5m2(N) B) -> (O) {{ O(i) = {value} }}").f
    assert f(*map(every, NAMES), backend="reference").dtype.name == dtype


def test_a_mask_that_saturates_masks_no_more():
    source = (
        "def f(float(N, N) X) -> (top) { S(i, j) = float8_e4m3fn(j < i ? X(i, j) : -inf)  top(i) max=! wide(S(i, j)) }"
    )
    assert tc.define(source).f(np.ones((64, 64), np.float32), backend="cpu").tolist() == [-448] + [1] * 63


@pytest.mark.slow
@pytest.mark.parametrize("other", ["float8_e5m2", "bfloat16"])
def test_products_reach_the_tensor_cores(other):
    f = tc.define("def f<T>(T(M, K) A, float8_e4m3fn(N, K) B) -> (float(M, N) C) { C(m, n) +=! A(m, k) * B(n, k) }").f
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((64, 80)).astype(other), rng.standard_normal((72, 80)).astype(NAMES[0])
    compiled = f.compile(a, b, backend="simulator")
    assert "mma" in compiled.source
    np.testing.assert_allclose(compiled(a, b), a.astype(np.float64) @ b.astype(np.float64).T, atol=1e-4)


@pytest.mark.parametrize("backend", ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch_tensors_and_gradients(backend):
    torch = pytest.importorskip("torch")
    x = torch.tensor([0.3, -7.0, 1000.0, 2.0], requires_grad=True)
    q = tc.stdlib.quantize_float8_e4m3fn(x, 2.0, backend=backend)
    assert q.dtype is torch.float8_e4m3fn
    y = tc.stdlib.dequantize(q, 2.0, backend=backend)
    assert y.tolist() == [0.3125, -7, 896, 2]
    y.backward(torch.tensor([1.0, 2, 3, 4]))
    assert x.grad.tolist() == [1, 2, 3, 4]


def test_the_names_are_not_reserved():
    program = tc.define("""
    def float8_e5m2(float x) -> (y) { y = x + 0.01 }
    def generic<float8_e4m3fn>(float8_e4m3fn(N) X) -> (float8_e4m3fn(N) Y) { Y(i) = float8_e4m3fn(i) + X(i) }
    def f(float(N) float8_e4m3fn) -> (Y) { Y(i) = float8_e5m2(generic(float8_e4m3fn)(i)) }""")
    for backend in ("reference", "inlined"):
        np.testing.assert_allclose(run(program.f, [np.float32([0.1, 1000])], backend)[0], [0.11, 1001.01])
    assert "float8_e4m3fn" in tc.define(program.f.inlined(tc.Spec(2))).f.parameters
