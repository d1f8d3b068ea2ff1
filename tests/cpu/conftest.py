import ctypes
import mmap

import numpy as np
import pytest

import tc

TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "float64": 1e-12}


def fenced(array, at_end):
    """A copy that touches a page which cannot be read, so that a stray vector access ends the process."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for fence in (0, page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + fence), ctypes.c_size_t(page), 0) == 0
    start = page + (size - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def draw(rng, spec):
    """A spec is a number, an array, a shape, or a shape and then a type."""
    if not isinstance(spec, tuple):
        return spec
    typed = spec and not isinstance(spec[-1], int)
    shape, dtype = (spec[:-1], np.dtype(spec[-1])) if typed else (spec, np.dtype("float32"))
    if dtype.kind in "iub":
        return rng.integers(0, 2 if dtype.kind == "b" else 7, shape).astype(dtype)
    return rng.standard_normal(shape).astype(dtype)


def results_of(function, arguments, **settings):
    results = function(*arguments, **settings)
    results = results if isinstance(results, tuple) else () if results is None else (results,)
    return [*results, *(a for a in arguments if isinstance(a, np.ndarray))]


def assert_close(got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    if tolerance := TOLERANCES.get(wanted.dtype.name):
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * scale)
    else:
        np.testing.assert_array_equal(got, wanted)


@pytest.fixture
def agrees():
    """Checks the def `f` against the reference, results and `inout` arguments alike, and returns its explanation."""

    def check(source, *specs, options=None):
        function, rng = tc.define(source).f, np.random.default_rng(0)
        given = [draw(rng, spec) for spec in specs]
        wanted = results_of(function, [np.copy(a) if np.ndim(a) else a for a in given], backend="reference")
        for at_end in (True, False):
            arguments = [fenced(a, at_end) if np.ndim(a) and a.flags.c_contiguous else a for a in given]
            for pair in zip(results_of(function, arguments, backend="cpu", options=options), wanted, strict=True):
                assert_close(*pair)
        return function.compile(*arguments, backend="cpu", options=options).explain()

    return check
