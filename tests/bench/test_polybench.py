"""PolyBench's programs agree with the reference, and with the loops that they are timed against."""

import numpy as np
import pytest

import tc
from bench.polybench import CASES, SOURCE, copied, peers

PROGRAM = tc.define(SOURCE)


@pytest.mark.parametrize("name", CASES)
def test_agrees(name):
    arguments = [min(a, 3) if isinstance(a, int) else a for a in CASES[name][1](11)]
    compiled, reference, loops = (copied(arguments) for _ in range(3))
    PROGRAM[name](*compiled, backend="cpu")
    PROGRAM[name](*reference, backend="reference")
    getattr(peers, name)(*loops)
    assert not all(map(np.array_equal, arguments, reference))
    for results in (compiled, loops):
        for got, wanted in zip(results, reference):
            np.testing.assert_allclose(got, wanted, rtol=1e-10, atol=1e-12)
