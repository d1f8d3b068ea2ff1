"""The general lowering, which `vector=1` selects on the CPU."""

import numpy as np

import tc
from tests.agreement import last_def


def test_a_sum_of_unknown_length_is_formed_in_blocks_of_blocks():
    function = last_def("def f(float(A, N) X, int n) -> (s) { s +=! X(a, j) where j in 0:n }")
    x, general = np.full((2, 1_000_000), 0.1, np.float32), tc.Options(vector=1)
    assert "general" in function.compile(x, 5, backend="cpu", options=general).explain()
    np.testing.assert_allclose(function(x, 999_001, backend="cpu", options=general), 199_800.2, rtol=2e-5)
