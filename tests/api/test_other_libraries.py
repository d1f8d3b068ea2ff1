"""Results that the caller's library would narrow, and JAX's tracers."""

import importlib.util
from types import SimpleNamespace

import numpy as np
import pytest

import tc

SOURCE = """
def total(int(N) X) -> (int64 s) { s +=! X(i) }
def count(int(N) X, inout int calls) -> (int n, double mean) { n = N  mean +=! double(X(i)) / N  calls = calls + 1 }
def twice(float(N) X) -> (Y) { Y(i) = 2 * X(i) }
def halve(float(N) X) -> (half(N) Y) { Y(i) = X(i) }
"""
PROGRAM = tc.define(SOURCE)


class Narrow:
    """An array of a library that has 32 bits at most, and no 16-bit floats."""

    def __init__(self, array):
        if array.dtype == np.float16:
            raise TypeError("no such type")
        self.array = array.astype(array.dtype.name.replace("64", "32"))
        self.dtype, self.__array_interface__ = self.array.dtype, self.array.__array_interface__

    def __array_namespace__(self):
        return SimpleNamespace(asarray=Narrow, int64=np.int64, float64=np.float64, float32=np.float32)


def test_a_result_is_refused_rather_than_narrowed():
    floats = Narrow(np.ones(2))
    assert PROGRAM.twice(floats).array.tolist() == [2, 2]
    with pytest.raises(tc.ArgumentError, match=r"the result s has type int64, which .* would narrow to int32"):
        PROGRAM.total(Narrow(np.full(5, 2_000_000_000)))
    with pytest.raises(tc.ArgumentError, match=r"the result Y has type float16, which .* cannot hold"):
        PROGRAM.halve(floats)


def test_it_is_refused_before_anything_is_written():
    x, calls = Narrow(np.arange(5)), np.zeros((), np.int32)
    for _ in range(2):
        with pytest.raises(tc.ArgumentError, match="the result mean has type float64"):
            PROGRAM.count(x, calls)
    assert calls == 0
    assert PROGRAM.count(x, calls, outputs=[np.zeros((), np.int32), np.zeros(())]) == (5, 2)


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_jax(python):
    """In a process of its own, since JAX's threads would spoil the tests that fork."""
    script = f"""
    import jax, jax.numpy as jnp, pytest, tc
    program, big, x = tc.define({SOURCE!r}), jnp.full(5, 2_000_000_000), jnp.ones(3)
    with pytest.raises(tc.ArgumentError, match="JAX would narrow to int32.*jax_enable_x64"):
        program.total(big)
    with jax.enable_x64():
        print(program.total(big), program.halve(x).dtype)
    print(jax.jit(lambda x: jax.pure_callback(program.twice, x, x))(x))
    """
    assert python(script, JAX_PLATFORMS="cpu") == "10000000000 float16\n[2. 2. 2.]\n"
