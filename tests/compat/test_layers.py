"""The interface of release 0.1.1."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tc
import tensor_comprehensions as old
from tensor_comprehensions.mapping_options import Options
from tests.compat.conftest import FOUND

PRODUCT = """
def product(float(M,K) A, float(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }
def doubled_grad(float(M,K) A, float(K,N) B, float(M,N) dC) -> (dA, dB) {
    dA(m,k) +=! 2 * dC(m,n) * B(k,n)
    dB(k,n) +=! 2 * dC(m,n) * A(m,k)
}
def both(float(M,K) A, float(K,N) B) -> (S, C) { S(m) +=! A(m,k)  C = product(A, B) }
"""
A, B = torch.arange(12.0).view(3, 4), torch.arange(20.0).view(4, 5)
no_start = pytest.mark.filterwarnings("ignore:.*starts from the identity")


def test_results_constants_and_hints():
    hints = Options("mlp").tile([2, 8]).mapToThreads(4, 16).unroll(128).useSharedMemory(True)
    assert_close(old.define(PRODUCT, name="product")(A, B, options=hints), A @ B)
    results = old.define(PRODUCT, name="both")(A, B, options="naive")
    assert isinstance(results, list)
    assert_close(results, [A.sum(1), A @ B])
    every = old.define("def f(float(N) X) -> (Y) {{ Y(n) = X({step} * n) }}", name="f", constants={"step": 2})
    for layer in (every, copy.deepcopy(every), pickle.loads(pickle.dumps(every))):
        np.testing.assert_array_equal(layer(A[1].numpy()), [4, 6])


def test_an_output_buffer_is_written_and_not_remembered():
    layer, a = old.define(PRODUCT, name="product"), A.clone().requires_grad_()
    out = layer(a, B)
    assert layer(2 * a, B, outputs=out) is out
    layer(a, B)
    assert_close(out, 2 * A @ B)


@no_start
@pytest.mark.parametrize(
    ("rest", "held", "expected"),
    [
        ("(Y) { Y(m) += X(m,k) }", [[1, 2, 3]], [[7, 24, 41]]),
        ("(Y) { Y(m) +=! X(m,k) }", [[1, 2, 3]], [[6, 22, 38]]),
        ("(Y) { Y(m) = 1 where m in 0:M  Y(m) += X(m,k) }", [[1, 2, 3]], [[7, 23, 39]]),
        ("(Y) { Y(m) max= (X(m,k)); Y(m) = 2 * Y(m) }", [[5, 5, 5]], [[10, 14, 22]]),
        ("(Y) { Y *= (X(0,k) + 1) # (a note\n}", [2], [48]),
        ("(Y) { Y(m) += X(m - 1,k) + 0 * X(m,k) }", [[1, 2]], [[7, 24]]),
        ("(float(M) Y) { Y(m) += X(m,k) }", [[1, 2, 3]], [[7, 24, 41]]),
        (
            "(Z, held0) { held0(m) min= X(m,k)  Z(k) += held0(m) where k in 0:2 }",
            [[1, 2], [5] * 3],
            [[10, 11], [0, 4, 5]],
        ),
    ],
)
def test_a_reduction_with_no_start_continues_from_the_buffer(rest, held, expected):
    outputs = [torch.tensor(values, dtype=torch.float32) for values in held]
    old.define(f"def f(float(M,K) X) -> {rest}", name="f")(A, outputs=outputs)
    assert [output.tolist() for output in outputs] == expected


@no_start
def test_with_no_buffer_it_starts_from_the_identity_and_a_bad_buffer_is_refused():
    layer = old.define("def f(float(M,K) X) -> (Y) { Y(m) += X(m,k) }", name="f")
    assert_close(layer(A), A.sum(1))
    for bad in (torch.ones(2), torch.ones(3, 1), 3.0, [torch.ones(3)] * 2):
        with pytest.raises(tc.Error):
            layer(A, outputs=bad)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("product", {}), ("product", {"outputs": torch.empty(3, 5)}), ("both", {"reorder_function": lambda g: g[1:]})],
)
def test_training_uses_the_backward_def(name, settings):
    layer = old.define(PRODUCT, name=name, training=True, backward="doubled_grad")
    a, b = A.clone().requires_grad_(), torch.nn.Parameter(B.clone())
    out = layer(a, b, options=[Options("conv"), Options("group_conv")], **settings)
    (out[1] if name == "both" else out).sum().backward()
    assert_close((a.grad, b.grad), (2 * torch.ones(3, 5) @ B.T, 2 * A.T @ torch.ones(3, 5)))


def test_autotune_fills_the_files_that_calls_read(searches, options_used, tmp_path):
    define = lambda: old.define(PRODUCT, name="product", training=True, backward="doubled_grad")  # noqa: E731
    found = define().autotune((3, 4), B, cache=str(tmp_path / "t"), options=Options("mlp"), **old.autotuner_settings)
    assert [options.native for options in found] == [FOUND, FOUND]
    assert [(search["name"], search["seconds"]) for search in searches] == [("product", 5), ("doubled_grad", 5)]
    assert {path.name for path in tmp_path.iterdir()} == {
        "t.options",
        "t.cuda",
        "t_backward.options",
        "t_backward.cuda",
    }
    options_used.clear()
    define()(A.clone().requires_grad_(), B, cache=str(tmp_path / "t")).sum().backward()
    define()(A[:2], B, cache=str(tmp_path / "t"))
    assert options_used == [FOUND, FOUND, None]


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: old.define(PRODUCT), "name="),
        (lambda: old.define(PRODUCT, "product"), "name="),
        (lambda: old.define(PRODUCT, name="prodcut"), "did you mean product"),
        (lambda: old.define(PRODUCT, name="product", training=True), "backward="),
        (lambda: old.define(PRODUCT, name="product", constants={"k": 1}), "doubled"),
        (lambda: old.define(PRODUCT, name="product", inject_kernel="k", cuda_code=""), "not supported"),
        (lambda: old.define(PRODUCT, name="product")(A, B, output=A), "no setting named output"),
        (lambda: old.define(PRODUCT, name="product")(A, A), "K"),
        (lambda: Options("fast"), "'naive'"),
    ],
)
def test_errors_raise(attempt, words):
    with pytest.raises(tc.Error, match=words):
        attempt()
