import gc
import json
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import tc
from tc.runtime import nvrtc

SOURCE = """
def product(float(M, K) A, float(K, N) B) -> (C) { C(m, n) +=! A(m, k) * B(k, n) }
def chain(float(N, N) A) -> (O) { Middle = product(A, A)  O = product(Middle, Middle) }
def every(float(N) X, int step, float scale = 1) -> (Y) { Y(i) = scale * X(step * i) }
def bump(inout float(N) X) -> (s) { X(i) += 1  s +=! X(i) }
"""
X = np.arange(6, dtype=np.float32)


@pytest.fixture(scope="module")
def program():
    return tc.define(SOURCE)


def test_specs():
    assert tc.Spec([2, np.int64(3)], torch.float16) == tc.Spec((2, 3), "half") == tc.Spec((2, 3), np.float16)
    assert [tc.Spec(4, name).dtype.name for name in ("float", "int", "bfloat16", float)] == [
        *("float32", "int32", "bfloat16", "float64")
    ]
    assert repr(tc.Spec(4)) == "tc.Spec((4,), 'float32')"
    for shape, dtype in [
        ((-1,), "float"),
        ((1.5,), "float"),
        ((1,) * 17, "float"),
        (1, "quad"),
        (1, object),
        (1, None),
    ]:
        with pytest.raises(tc.ArgumentError, match="Spec"):
            tc.Spec(shape, dtype)


def test_an_executable_takes_only_what_it_was_compiled_for(program, backend):
    every = program.every.compile(tc.Spec(6), 2, 1.0, backend=backend)
    assert every.result_specs == (tc.Spec(3),)
    assert_array_equal(every(X, 2, scale=3.0), 3 * X[::2])
    assert_array_equal(every(X[::-1], 2, 1.0, outputs=np.empty(3, np.float32)), X[::-2])
    for args, words in [
        ((X[:5], 2, 1.0), r"X = float32\[6\], not float32\[5\]"),
        ((X, 3, 1.0), "step = 2, not 3"),
        ((X, 2), "scale = a scalar, not its default"),
    ]:
        with pytest.raises(tc.ArgumentError, match=words):
            every(*args)


def test_a_spec_cannot_decide_a_shape(program):
    with pytest.raises(tc.ArgumentError, match="step decides a shape"):
        program.every.compile(X, tc.Spec((), "int32"), backend="reference")


def test_nothing_keeps_an_argument_alive(program):
    x = X.copy()
    executable = program.every.compile(x, 2)
    executable(x, 2)
    program.every(x, 2)
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def test_cuda_compiles_with_no_gpu(program):
    chain = program.chain.compile(tc.Spec((256, 256)), arch="sm_80")
    plan = json.loads(json.dumps(chain.plan))
    assert (chain.backend, plan["arch"], plan["source"]) == ("cuda", "sm_80", chain.source)
    assert [(b["name"], b["role"]) for b in plan["buffers"]] == [
        ("A", "input"),
        ("O", "output"),
        ("__scratch", "scratch"),
    ]
    assert chain.scratch_bytes >= 256 * 256 * 4
    text = chain.explain()
    for launch in plan["launches"]:
        assert f"kernel {launch['kernel']}" in text
        assert str(tuple(launch["grid"])) in text
    assert "product" in text
    assert "must move" in text
    assert ("bytes spilled" in text) == nvrtc.available()


def test_arch_is_for_gpus(program):
    with pytest.raises(tc.ArgumentError, match="arch names a GPU"):
        program.every.compile(X, 2, backend="cpu", arch="sm_90")
    with pytest.raises(tc.ArgumentError, match="sm_75"):
        program.every.compile(X, 2, arch="sm_60")


def test_inlined_source_means_the_same(program):
    a = np.eye(3, dtype=np.float32) * 2
    flat = tc.define(program.chain.inlined(tc.Spec((3, 3))))
    assert list(flat) == ["chain"]
    assert_allclose(flat.chain(a, backend="reference"), a**4)


def test_trace_follows_calls(program):
    steps = dict(program.chain.trace(torch.eye(3) * 2))
    assert [steps[path][0, 0] for path in ("chain/product/C", "chain/product#2/C")] == [4, 16]
    assert isinstance(steps["chain/product/C"], torch.Tensor)


def test_trace_leaves_an_inout_argument_alone(program):
    x = X.copy()
    assert [(path, array.sum()) for path, array in program.bump.trace(x)] == [("bump/X", 21), ("bump/s", 21)]
    assert_array_equal(x, X)
