"""Padded windows with the lanes along a row, and masked loads of narrow elements."""

import ml_dtypes
import numpy as np
import pytest

import tc

COLUMNS = tc.Options(mapping="columns")
WINDOW = """def f<T>(T(H,W) X, T(P,P) K) -> (O) {{
    O(y,x) {op}=! r >= 0 && r < H && s >= 0 && s < W ? {term} : {nothing}
        where r = y + p - P / 2, s = x + q - P / 2, y in 0:H, x in 0:W }}"""
SUM = WINDOW.format(op="+", term="X(r,s) * K(p,q)", nothing=0)


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", ml_dtypes.bfloat16, "i1", "u1", "i2"])
def test_a_sum_reads_nothing_outside(dtype, agrees):
    assert "columns" in agrees(SUM, (6, 75, dtype), (5, 5, dtype), options=COLUMNS)


@pytest.mark.parametrize("height, width, side", [(2, 19, 7), (9, 56, 3), (300, 300, 7)])
def test_a_maximum(height, width, side, agrees):
    source = WINDOW.format(op="max", term="X(r,s) + K(p,q)", nothing="-inf")
    explained = agrees(source, (height, width), (side, side), options=COLUMNS)
    assert "vectors along x" in explained


def test_an_infinite_weight_does_not_reach_the_padding():
    x, k = np.ones((8, 40), np.float32), np.ones((5, 5), np.float32)
    k[0, 0] = np.inf
    f = tc.define(SUM).f
    got = f(x, k, options=COLUMNS)
    np.testing.assert_array_equal(got, f(x, k, backend="reference"))
    assert np.isfinite(got[:2]).all() and np.isfinite(got[:, :2]).all() and np.isinf(got[2:, 2:]).all()
