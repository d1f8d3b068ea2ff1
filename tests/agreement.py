"""Runs a def on a compiled back end and on the reference, and compares them."""

import contextlib
import functools
import re
from unittest import mock

import ml_dtypes
import numpy as np

import tc
from tc.runtime import simulator

TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "float64": 1e-12}
DTYPES = {"half": np.float16, "bfloat16": ml_dtypes.bfloat16, "float": np.float32, "double": np.float64}


def random(*shape, dtype="float", below=9):
    rng = np.random.default_rng(shape)
    values = rng.standard_normal(shape) if dtype in DTYPES else rng.integers(0, below, shape)
    return np.asarray(values).astype(DTYPES.get(dtype, dtype))


def last_def(source):
    return tc.define(source)[re.findall(r"\bdef\s+(\w+)\s*[(<]", source)[-1]]


def _outcome(function, args, **settings):
    """The results, then the arguments afterwards. Only a writable dense array can be `inout`, so only it is copied."""
    args = [a.copy() if isinstance(a, np.ndarray) and a.base is None else a for a in args]
    results = function(*args, **settings)
    results = results if isinstance(results, tuple) else () if results is None else (results,)
    return [*results, *(a for a in args if isinstance(a, np.ndarray))]


def assert_agrees(function, args, backend, options=None):
    wanted = _outcome(function, args, backend="reference")
    for got, want in zip(_outcome(function, args, backend=backend, options=options), wanted, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        tolerance = TOLERANCES.get(want.dtype.name)
        if tolerance is None:
            np.testing.assert_array_equal(got, want)
        else:
            got, want = got.astype(np.float64), want.astype(np.float64)
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * scale)


def for_gpu(function, args, **settings):
    return function.compile(*args, backend="cuda", arch="sm_90", **settings)


@contextlib.contextmanager
def in_reverse():
    """The simulator runs blocks and threads backwards, for what is first compiled inside."""
    with mock.patch.object(
        simulator, "SimulatorExecutor", functools.partial(simulator.SimulatorExecutor, reverse=True)
    ):
        yield


def assert_agrees_in_any_order(make, args, backend, options=None):
    """`make` gives the function afresh. The back end `reversed` is the simulator run backwards."""
    with in_reverse() if backend == "reversed" else contextlib.nullcontext():
        assert_agrees(make(), args, "simulator" if backend == "reversed" else backend, options)
