"""Complex numbers give what NumPy gives, and their gradients what PyTorch gives."""

import numpy as np
import pytest
import torch

import tc
from tests.agreement import for_gpu, last_def
from tests.programs.running import BACKENDS, assert_agree, run


def waves(*shape, dtype=np.complex128):
    return (np.random.default_rng(shape).standard_normal((*shape, 2)) @ [1, 1j]).astype(dtype)


def scattered(x, places):
    sums, products = np.zeros(4, x.dtype), np.full(4, 2j, x.dtype)
    np.add.at(sums, places, x)
    np.multiply.at(products, places, x)
    return sums, products


PRODUCT = "def f(complex64(M, K) A, complex64(N, K) B) -> (C) { C(m, n) +=! A(m, k) * conj(B(n, k)) }"
AXES = np.array([1, -4, 2j, -3j, complex(-4, -0.0), 1e-170 + 1e-170j, 1e170 - 1e170j])
CASES = {
    "built-ins": (
        """def f(complex128(N) X, complex128 z) -> (a, b, c, d, e, same) {
            a(i) = sqrt(X(i)) / abs(sqrt(X(i)))  b(i) = log(X(i))  c(i) = exp(z * arg(X(i)))  d(i) = X(i) / conj(X(i))
            e(i) = real(X(i)) > 0 ? -z : complex(1, imag(z))  same(i) = X(i) == 1 || X(i) == 2j }""",
        [np.concatenate([AXES, waves(30)]), 0.5 - 2j],
        lambda x, z: (
            np.sqrt(x) / abs(np.sqrt(x)),
            np.log(x),
            np.exp(z * np.angle(x)),
            x / x.conj(),
            np.where(x.real > 0, -z, 1 + z.imag * 1j),
            (x == 1) | (x == 2j),
        ),
    ),
    "a product of views": (
        PRODUCT,
        [waves(33, 140, dtype=np.complex64).T[1::2], waves(50, 33, dtype=np.complex64)[::-1]],
        lambda a, b: (a @ b.conj().T,),
    ),
    "scatters": (
        """def f(complex128(N) X, int64(N) at) -> (complex128(4) S, P) {
            S(at(i)) += X(i)  P(b) = complex128(2j) where b in 0:4  P(at(i)) *= X(i) }""",
        [np.append(waves(9), 0), np.array([0, 1, 1, 0, 1, 3, 0, 1, 1, 3])],
        scattered,
    ),
    "a recurrence in place": (
        """def turn(inout complex128(N) Y, complex128 a) -> () { for t in 1:N { Y(t) += a * Y(t - 1) } }
        def f(complex128(N) X) -> (Y, p) { Y = X  turn(Y, 0.5j)  p *=! X(i) }""",
        [waves(70)],
        lambda x: (np.convolve(x, 0.5j ** np.arange(70))[:70], x.prod()),
    ),
    "widening": (
        "def f(float(N) X, half(N) H) -> (Y, Z) { Y = X  Y(0) = 2j  Z(i) = H(i) * 1j }",
        [np.float32([1, 2]), np.float16([3, np.inf])],
        lambda x, h: (np.complex64([2j, 2]), np.complex64([3j, complex(0, np.inf)])),
    ),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", [n if k < 3 else pytest.param(n, marks=pytest.mark.slow) for k, n in enumerate(CASES)])
def test_values(name, backend):
    source, arguments, python = CASES[name]
    for got, wanted in zip(run(last_def(source), arguments, backend), python(*arguments), strict=True):
        assert got.dtype == wanted.dtype
        assert_agree(got, wanted, 1e-5 if got.dtype == np.complex64 else 1e-13)


def test_a_product_is_one_contraction_over_the_callers_arrays():
    compiled = for_gpu(last_def(PRODUCT), [tc.Spec((1024, 1024), "complex64")] * 2)
    assert "contraction in tiles" in compiled.explain()
    assert {(b["dtype"], tuple(b["shape"])) for b in compiled.plan["buffers"][:3]} == {("complex64", (1024, 1024))}


def test_an_inout_array_and_lazy_conjugates():
    f = last_def("def f(inout complex64(N) Y, complex64(N) X, complex64 a) -> () { Y(2 * i) = a * X(i) }")
    y, x = torch.zeros(6, dtype=torch.complex64), torch.from_numpy(waves(6, dtype=np.complex64))
    for given, a in ((x, 2), (x.conj(), 1j), (x.conj(), np.complex64(3 + 1j))):
        f(y, given, a)
        torch.testing.assert_close(y[::2], complex(a) * given[:3])
        assert not y[1::2].any()


def test_one_compilation_serves_many_lengths():
    f = last_def("def f(complex128(N) X, complex128 z) -> (Y, s) { Y(i) = X(i) * z  s +=! Y(i) }")
    for n in (300, 310, 320, 333):
        y, s = f(waves(2 * n)[::2], 1j)
        assert_agree(y, 1j * waves(2 * n)[::2])
        assert_agree(s, y.sum(), 1e-13)


MIXED = """def f(complex128(N) X, double(N) w, complex128 z) -> (Y, power, p) {
    Y(k) +=! w(n) * sqrt(X(n)) * exp(-2j * pi * k * n / N) / z where k in 0:N
    power(k) = abs(Y(k)) + arg(X(k)) + imag(log(X(k)))  p *=! X(n) - 1 }"""


def mixed(x, w, z):
    y = torch.fft.fft(w * x.sqrt()) / z
    return y, y.abs() + x.angle() + x.log().imag, (x - 1).prod()


def test_gradients_follow_pytorch():
    """One factor of the product is 0, and one square root is on the real axis."""
    f, given = last_def(MIXED), (np.append(waves(4), 1), waves(5).real.copy(), np.array(1 - 2j))
    tensors = [torch.tensor(a, requires_grad=True) for a in given]
    seeds = [torch.from_numpy(a) for a in (waves(5), waves(5).imag.copy(), np.array(2 + 1j))]
    wanted = torch.autograd.grad(mixed(*tensors), tensors, seeds)
    torch.testing.assert_close(torch.autograd.grad(f(*tensors), tensors, seeds), wanted)
    got = f.grad(["X", "w", "z"])(*given[:2], 1 - 2j, *(s.numpy() for s in seeds[:2]), 2 + 1j, backend="reference")
    torch.testing.assert_close(tuple(map(torch.from_numpy, got)), wanted)


@pytest.mark.slow
def test_transforms_and_second_derivatives():
    f = last_def("def f(complex128(N) X) -> (Y) { Y(i) = exp(X(i)) * conj(X(N - 1 - i)) }")
    x = torch.tensor(waves(3), requires_grad=True)
    assert torch.autograd.gradcheck(f, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(f, x)
    torch.testing.assert_close(torch.compile(lambda x: f(x), fullgraph=True, backend="aot_eager")(x), f(x))
    torch.testing.assert_close(torch.vmap(f)(torch.stack([x, 2 * x]))[1], f(2 * x))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("O max=! X(i)", "no order, which `max=!` needs"),
        ("O(r) argsort=! X(i)", "no order"),
        ("O(i) = X(i) < 0", "no order, which `<` needs"),
        ("O(i) = min(X(i), 1)", "no order"),
        ("O = X  O(i) max= 1", "no order"),
        ("O(i) = float(X(i))", "a cast to float takes no complex number; take its `real`"),
        ("O(i) = sin(X(i))", "`sin` takes no complex"),
        ("O(i) = X(i) % 2", "`%` takes no complex"),
        ("O(i) = complex(X(i), 1)", "`complex` takes no complex"),
        ("O = g(X(0))", "is float, and its argument is complex"),
        ("O = h(X)", "`y`, which is declared float, takes no complex"),
    ],
)
def test_what_a_complex_number_lacks_is_refused(body, message):
    others = "def g(float x) -> (y) { y = x }  def h<T>(T(N) X) -> (float y) { y = X(0) }"
    with pytest.raises(tc.CompileError, match=message):
        last_def(f"{others}\ndef f(complex64(N) X) -> (O) {{ {body} }}")(waves(3, dtype=np.complex64))
