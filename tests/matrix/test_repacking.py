"""Operands that would load in small pieces are first copied with another axis innermost."""

import numpy as np
import pytest

import tc
from tc.schedule.matrix import repacking

CONVOLUTION = "def f(half(N,C,H,H) X, half(F,C,3,3) W, half(F) c) -> (O) { O = conv2d(X, W, c, 1, 1) }"


@pytest.fixture(autouse=True)
def any_size_pays(monkeypatch):
    monkeypatch.setattr(repacking, "_LEAST_WORK", 0)


def test_a_convolution_with_channels_first(draw, agree):
    executable = agree(CONVOLUTION, draw("half", 2, 16, 9, 9), draw("half", 24, 16, 3, 3), draw("half", 24))
    assert "it makes X_packed" in executable.source and "it makes W_packed" in executable.source


@pytest.mark.slow
@pytest.mark.parametrize("batch", [3, 8])
def test_its_gradients(batch, draw, gpu_backend):
    shapes = (batch, 16, 9, 9), (24, 16, 3, 3), (24,), (batch, 24, 9, 9)
    gradient, arguments = tc.define(CONVOLUTION).f.grad(["X", "W"]), [draw("half", *shape) for shape in shapes]
    executable = gradient.compile(*arguments, backend=gpu_backend)
    assert "X_packed" in executable.source
    for got, wanted in zip(executable(*arguments), gradient(*arguments, backend="reference")):
        np.testing.assert_allclose(got, wanted, atol=0.1, rtol=4e-3)


def test_an_image_that_lies_with_channels_last_is_not_copied(draw):
    image, weights = draw("half", 2, 9, 9, 16).transpose(0, 3, 1, 2), draw("half", 24, 3, 3, 16).transpose(0, 3, 1, 2)
    compiled = tc.define(CONVOLUTION).f.compile(image, weights, draw("half", 24), backend="cuda", arch="sm_90")
    assert len(compiled.plan["launches"]) == 1
