"""Choices that keep memory busy, or spare it."""

import numpy as np
import pytest

import tc
from tests.agreement import assert_agrees, last_def, random


def test_large_rows_are_prefetched():
    large, small = random(2, 301, 1001), random(30, 1001)
    sources = [tc.stdlib.softmax.compile(x, backend="cpu").source for x in (large, small)]
    assert ["prefetch" in source for source in sources] == [True, False]
    assert_agrees(tc.stdlib.softmax, [large], "cpu")


def test_a_map_in_a_chain_may_run_along_the_axis_that_tasks_share_out():
    function = last_def("""def f(float(M,N) A, float(M,K) B, float(N,K) W) -> (P, R) {
        H(m,n) = tanh(A(m,n))  P(n,k) +=! H(m,n) * B(m,k)  Q(m,n) +=! B(m,k) * W(n,k)  R(m,n) = Q(m,n) * H(m,n) }""")
    args = [random(200, 520), random(200, 48), random(520, 48)]
    assert "through map, contraction" in function.compile(*args, backend="cpu").explain()
    assert_agrees(function, args, "cpu")


@pytest.mark.parametrize("stride", [2, 3])
def test_an_interleaving_map_takes_each_residue_by_itself(stride):
    function = last_def(f"""def f(float(N,D) A, float(N,D) B) -> (Y) {{
        Y(n,i) = i % {stride} == 1 ? A(n,i / {stride}) : B(n,i / {stride}) * i where i in 0:{stride} * D }}""")
    args = [random(9, 37), random(37, 9).T.copy()]
    assert f"along i / {stride}" in function.compile(*args, backend="cpu").explain()
    assert_agrees(function, args, "cpu")


@pytest.mark.parametrize("offset", [0, 1, 4, 8])
def test_a_large_result_bypasses_the_cache_wherever_it_starts(offset):
    x, w = random(2050, 1040), random(1040)
    for function, args, wanted in [
        (tc.stdlib.rms_norm, [x, w], x / np.sqrt(np.mean(x * x, 1, keepdims=True)) * w),
        (tc.stdlib.add, [x, x], x + x),
    ]:
        assert "tc_store_uncached(&" in function.compile(*args, backend="cpu").source
        room = np.full(x.size + 64, np.nan, np.float32)
        start = -room.ctypes.data % 64 // 4 + offset
        function(*args, outputs=room[start : start + x.size].reshape(x.shape), backend="cpu")
        np.testing.assert_allclose(room[start : start + x.size], wanted.ravel(), rtol=1e-5)
        assert np.isnan(room).sum() == 64


@pytest.mark.parametrize("dtype, vector", [("f8", None), ("i8", 8), ("i4", 4)])
def test_any_type_that_fills_a_register_bypasses_the_cache(dtype, vector):
    x, options = np.arange(2_200_003).astype(dtype), tc.Options(vector=vector)
    compiled = tc.stdlib.add.compile(x, x, backend="cpu", options=options)
    assert "tc_store_uncached(&" in compiled.source
    np.testing.assert_array_equal(compiled(x, x), x + x)


@pytest.mark.parametrize(
    "body, rows",
    [("Y(n,d) = X(n,d) + 1", 1000), ("Y(n,d) = exp(X(n,d))", 4000), ("Y = X  Y(n % 2,d) += X(n,d)", 4000)],
    ids=["small", "slow", "updated"],
)
def test_other_results_stay_in_the_cache(body, rows):
    function = last_def(f"def f(float(N,D) X) -> (Y) {{ {body} }}")
    assert "uncached" not in function.compile(tc.Spec((rows, 1024), "float32"), backend="cpu").source
