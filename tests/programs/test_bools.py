"""Any byte but 0 in a `bool` array is true. Image libraries store 255."""

import numpy as np
import pytest

import tc
from tests.programs.running import BACKENDS, run

PROGRAM = tc.define("""
def maps(bool(H,W) A, bool(H,W) B, float(H,W) X) -> (count, scaled, logic, copy, turned) {
    count +=! A(i,j)
    scaled(i,j) = A(i,j) * X(i,j) + (B(i,j) ? 1 : 2)
    logic(i,j) = (A(i,j) & B(i,j)) + 2 * (A(i,j) ^ B(i,j)) + 4 * (A(i,j) == B(i,j)) + 8 * !A(i,j)
    copy = A
    turned(j,i) = B(i,j)
}
def reductions(bool(H,W) A, bool(H,W) B, float(H,W) X) -> (both, first, product, float(H) scattered) {
    both(j) min=! A(i,j) | B(i,j)
    first(i) argmax=! A(i,j)
    product(i,k) +=! float(A(i,j)) * X(k,j)
    scattered(int(B(i,j))) += A(i,j)
}
def flip(inout bool(N) A, bool flag) -> (before) { before +=! A(i)  A(i) = A(i) != flag where i in 0:N / 2 }
""")


def mask(rng, shape):
    return rng.choice(np.uint8([0, 0, 0, 1, 2, 128, 254, 255]), shape)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("name", "width", "step"), [("maps", 67, 2), ("maps", 64, 1), ("reductions", 48, 1)])
def test_any_byte_but_zero_is_true(backend, name, width, step):
    rng = np.random.default_rng(0)
    a, b = (mask(rng, (32, width * step))[:, ::step] for _ in range(2))
    x = rng.integers(-4, 5, a.shape).astype(np.float32)
    wanted = run(PROGRAM[name], [a != 0, b != 0, x], "reference")
    for got, expected in zip(run(PROGRAM[name], [a.view(bool), b.view(bool), x], backend), wanted):
        assert got.tobytes() == expected.tobytes()  # a result holds only 0 and 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_update_leaves_the_other_bytes_alone(backend):
    original = mask(np.random.default_rng(0), 75)
    updated = original.copy()
    (before,) = run(PROGRAM.flip, [updated.view(bool), np.array(254, np.uint8).view(bool)], backend)
    assert before == np.count_nonzero(original)
    assert updated.tolist() == [*(original[:37] == 0), *original[37:]]
