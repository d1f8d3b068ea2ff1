"""Scales, casts and `float` temporaries between products leave them on the tensor cores, where the language allows."""

import numpy as np
import pytest

import tc
from tests.agreement import assert_agrees, for_gpu, last_def, random

HIDDEN = "h(m,n) +=! wide(A(m,k)) * B(n,k)  "
SCALE = "def scale<T>(T(M,N) X, float s) -> (Y) { Y(m,n) = wide(X(m,n)) / s }"
NARROW = ["half", "bfloat16"]


def define(body, result="T"):
    return last_def(f"{SCALE} def f<T>(T(N,N) A, T(N,N) B, float(N,N) F, float s) -> ({result}(N,N) O) {{ {body} }}")


def large(element):
    square = tc.Spec((1024, 1024), element.replace("half", "float16"))
    return [square, square, tc.Spec((1024, 1024), "float32"), 3.0]


def small(element):
    return [random(40, 40, dtype=element), random(40, 40, dtype=element)[::-1], random(40, 40), 3.0]


def on_tensor_cores(executable):
    """For each product."""
    return ["mma" in told.mapping for told in executable._plan().explanations if told.mapping.startswith("contraction")]


@pytest.mark.parametrize("element", NARROW)
@pytest.mark.parametrize(
    "body",
    [
        "O(m,n) +=! A(m,k) * 0.5 * B(k,n)",
        "O(m,n) +=! (A(m,k) / s) * B(k,n)",
        "O(m,n) +=! float(A(m,k)) * float(B(k,n))",
        "a(m,k) = wide(A(m,k)) / s  O(m,n) +=! a(m,k) * B(k,n)",
        "a(m,k) = A(m,k) * F(m,0)  b(k,n) = B(k,n) / sqrt(s)  O(m,n) +=! a(m,k) * b(k,n)",
        "O(m,n) +=! scale(A, s)(m,k) * B(k,n)",
    ],
)
def test_a_scale_leaves_the_product_and_rounds_nothing(body, element, gpu_backend):
    f = define(body, "float")
    executable = for_gpu(f, large(element))
    assert on_tensor_cores(executable) == [True] and executable.scratch_bytes == 0
    if element == "half" and "(m,k) *" in body:
        assert_agrees(f, small(element), gpu_backend)


@pytest.mark.parametrize("element", NARROW)
@pytest.mark.parametrize(
    "body",
    [
        HIDDEN + "O(m,k) +=! h(m,n) * B(n,k)",
        HIDDEN + "O(m,k) +=! gelu(h)(m,n) * B(n,k)",
        HIDDEN + "O(m,k) +=! fmax(h(m,n), 0) * B(n,k)",
        HIDDEN + "O(m,k) +=! n > 0 ? h(m,n - 1) * B(n,k) : 0 where n in 0:N",
        HIDDEN + "g(m,k) +=! h(m,n) * B(n,k)  O(m,k) = g(m,k) + F(m,k)",
        "O(m,n) +=! A(m,j) * B(j,k) * A(k,n)",
    ],
)
def test_a_float_between_products_is_rounded(body, element, gpu_backend):
    executable = for_gpu(define(body), large(element))
    assert on_tensor_cores(executable) == [True, True]
    copies = 2 if "n - 1" in body else 1  # the shifted rows are not aligned, and so are repacked
    assert executable.scratch_bytes == copies * 1024**2 * (2 if element == "bfloat16" else 4)
    assert_agrees(define(body), small(element), gpu_backend)


@pytest.mark.parametrize(
    ("body", "result", "wanted"),
    [
        (HIDDEN + "O(m,k) +=! h(m,n) * B(n,k)", "float", [True, False]),  # the result is seen with all its digits
        (HIDDEN + "g(m,k) +=! h(m,n) * B(n,k)  O(m,k) = g(m,k) - h(k,m)", "T", [True, False]),  # another use
        ("O(m,n) +=! F(m,k) * B(k,n)", "T", [False]),  # an argument
    ],
)
def test_other_floats_keep_their_digits(body, result, wanted):
    assert on_tensor_cores(for_gpu(define(body, result), large("bfloat16"))) == wanted


def test_nothing_is_rounded_for_tensor_cores_that_are_not_there():
    f = define(HIDDEN + "O(m,k) +=! h(m,n) * B(n,k)")
    for target in ({"backend": "cuda", "arch": "sm_75"}, {"backend": "cpu"}):
        assert "h_narrow" not in f.compile(*large("bfloat16"), **target).source
    assert "h_narrow" in for_gpu(f, large("bfloat16")).source


def test_a_float_past_the_range_of_half_still_gives_a_finite_result(gpu_backend):
    f = define("h(m,n) +=! wide(A(m,k)) * A(n,k)  O(m,k) +=! h(m,n) * B(n,k)")
    a, b, *rest = small("half")
    args = [a * np.float16(100), b * np.float16(1e-3), *rest]
    assert np.isfinite(f(*args, backend=gpu_backend)).all()
    assert_agrees(f, args, gpu_backend)
