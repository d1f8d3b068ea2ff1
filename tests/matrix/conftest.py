import ml_dtypes
import numpy as np
import pytest

import tc
from tc.runtime import cuda

TYPES = {"float": np.float32, "double": np.float64, "half": np.float16, "bfloat16": ml_dtypes.bfloat16}
TOLERANCES = {"float32": 3e-5, "float64": 1e-12, "float16": 4e-3, "bfloat16": 3e-2}


@pytest.fixture
def draw():
    """Seeded arrays: `draw("half", 3, 4)`."""
    rng = np.random.default_rng(0)

    def array(element, *shape):
        if element in TYPES:
            return rng.standard_normal(shape).astype(TYPES[element])
        return rng.integers(-9, 10, shape).astype(element)

    return array


@pytest.fixture
def agree(gpu_backend):
    """Checks the def `f` against the reference, and returns the executable."""

    def check(source, *args, arch=None, tolerance=None, **options):
        if arch and gpu_backend == "cuda" and arch != cuda.target(None).arch:
            pytest.skip(f"needs {arch}")
        f = tc.define(source).f
        executable = f.compile(*args, backend=gpu_backend, arch=arch, options=tc.Options(**options))
        results, expected = executable(*args), f(*args, backend="reference")
        for got, want in zip(*(r if isinstance(r, tuple) else (r,) for r in (results, expected)), strict=True):
            assert got.dtype == want.dtype
            bound = tolerance or TOLERANCES.get(want.dtype.name, 0)
            got, want = got.astype(np.float64), want.astype(np.float64)
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=bound, atol=bound * scale)
        return executable

    return check
