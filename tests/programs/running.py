"""Runs a function on any back end, or as the text that it inlines to."""

import warnings

import numpy as np
import pytest

import tc

BACKENDS = ["reference", "inlined", "cpu", "simulator", pytest.param("cuda", marks=pytest.mark.gpu)]


def run(function, arguments, backend):
    """The results, always as a tuple."""
    if backend == "inlined":
        given = dict(zip(function.parameters, arguments))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", tc.TCWarning)
            flat = tc.define(function.inlined(*arguments))[function.name]
            results = flat(*(given[name] for name in flat.parameters), backend="reference")
    else:
        results = function(*arguments, backend=backend)
    return results if isinstance(results, tuple) else () if results is None else (results,)


def is_float(array):
    return "float" in array.dtype.name


def assert_agree(got, wanted, tolerance=0.0, what=""):
    """`tolerance` is relative to the largest finite element."""
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert got.shape == wanted.shape, what
    if got.dtype.kind == "c":
        assert_agree(*(np.stack([x.real, x.imag]) for x in (got, wanted)), tolerance, what)
    elif is_float(got):
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale, err_msg=what)
    else:
        np.testing.assert_array_equal(got, wanted, err_msg=what)
