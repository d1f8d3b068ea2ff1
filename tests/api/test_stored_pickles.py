"""What users pickled with a release still loads. `release.pickle` was written at a6fa863, and is never made again."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import tc

X, ONES = np.float32([1, -2, 3]), np.ones(3, np.float32)


@pytest.fixture(scope="module")
def stored():
    return pickle.loads(Path(__file__).with_name("release.pickle").read_bytes())


def test_programs_and_functions(stored):
    """`f` is `gain * inner(X(i))`, with a default gain of 2 and an imported `inner` that squares."""
    assert isinstance(stored["program"], tc.Program)
    for f in (stored["program"].f, stored["function"]):
        assert f(X, backend="reference").tolist() == [2, 8, 18]
    for relu in (stored["library"].relu, stored["relu"]):
        assert relu(X, backend="reference").tolist() == [1, 0, 3]


def test_gradients(stored):
    assert stored["gradient"](X, 2.0, ONES, backend="reference").tolist() == [4, -8, 12]
    assert stored["second"](X, 2.0, ONES, ONES, backend="reference").tolist() == [4, 4, 4]


def test_options_and_specs(stored):
    assert stored["defaults"] == tc.Options()
    assert stored["options"] == tc.Options(tf32=True, tile=(64, 64, 8), fuse=False)
    assert (stored["spec"], stored["narrow"]) == (tc.Spec((3,), "float32"), tc.Spec((2, 3), "bfloat16"))
    compiled = stored["function"].compile(stored["spec"], backend="cpu", options=stored["options"])
    assert compiled(X).tolist() == [2, 8, 18]
