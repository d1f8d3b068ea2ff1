"""A product that is only reduced along its rows is never stored, however few or long they are."""

import numpy as np
import pytest

import tc
from tc.rewrite import stream_columns
from tests.agreement import assert_agrees, for_gpu, last_def, random

HEAD = "def f({0}(M,K) X, {0}(N,K) W, int64(M) y, int used) -> (O) {{ S(m,n) +=! X(m,k) * W(n,k)  {1} }}"
BODIES = {
    "best": "O(m) max=! S(m,n)",
    "its place": "O(m) argmax=! S(m,n)",
    "a loss": "O = cross_entropies(S, y)",
    "ignored rows": "O = masked_cross_entropy(S, y, 3)",
    "a live part": "O(m) argmin=! S(m,n) where n in 5:used",
    "variance": "mean(m) +=! S(m,n) / N  O(m) +=! pow(S(m,n) - mean(m), 2)",
}


@pytest.mark.parametrize("name", list(BODIES)[:-1])  # two passes over a row run in pieces instead
@pytest.mark.parametrize("rows", [4, 1000])
def test_no_device_stores_the_product(name, rows):
    specs = [tc.Spec((rows, 64), np.float16), tc.Spec((500_009, 64), np.float16), tc.Spec((rows,), np.int64), 9]
    function = last_def(HEAD.format("half", BODIES[name]))
    for compiled in (for_gpu(function, specs), function.compile(*specs, backend="cpu")):
        assert compiled.scratch_bytes < rows * 500_009 // 8


@pytest.mark.parametrize("backend", ["cpu", "simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize("columns", [2501, pytest.param(3072, marks=pytest.mark.slow)])
def test_values(name, backend, columns, monkeypatch):
    monkeypatch.setattr(stream_columns, "_SMALLEST", 0)
    x, w = np.round(random(70, 16) * 2), np.round(random(columns, 16) * 2)  # so that maxima tie
    arguments = [x, w, np.arange(70) * 36 % columns, 2400]
    arguments[2][:2] = columns - 1, 3
    assert_agrees(last_def(HEAD.format("float", BODIES[name])), arguments, backend)


def test_a_target_out_of_range_is_still_an_error():
    function = last_def(HEAD.format("float", BODIES["a loss"]))
    with pytest.raises(tc.BoundsError):
        function(random(64, 16), random(20_000, 16), np.full(64, 20_000), 0)
