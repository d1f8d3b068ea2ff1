"""The twins of cp.async, ldmatrix and mma.sync mean what their headers say, and so does a GPU."""

import numpy as np
import pytest

from tc.ir.dtypes import BF16, F16
from tc.runtime.simulator import SimulatorFault
from tests.simulator import kit

HEADERS = ("async_copy", "mma")
RNG = np.random.default_rng(0)

COPIES = """
KERNEL k(const float* X, float* O) {
  float* S = (float*)tc_shared_memory();
  tc_copy_async<16>(S + 4 * T, X + 4 * T, T % 3 != 0);
  tc_copy_async_commit();
  tc_copy_async<8>(S + 128 + 2 * T, X + 128 + 2 * T);
  tc_copy_async<4>(S + 192 + T, X + 192 + T, T < 8);  // the others would be out of bounds
  tc_copy_async_commit();
  tc_copy_async_wait<1>(); __syncthreads();
  for (int n = T; n < 128; n += 32) O[n] = S[n];
  tc_copy_async_wait<0>(); __syncthreads();
  for (int n = 128 + T; n < 224; n += 32) O[n] = S[n];
}"""


def copies(source, arch="sm_90", backend="simulator"):
    x = np.arange(1, 201, dtype=np.float32)
    buffers = [kit.given("X", x), kit.output("O", 224)]
    plan = kit.plan(source, buffers, kit.launch("X", "O", shared=896), headers=HEADERS, arch=arch)
    return x, kit.run(plan, x, backend=backend)[0]


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_async_copies_fill_with_zeros(arch, gpu_backend):
    x, got = copies(COPIES, arch, gpu_backend)
    expected = np.append(x, np.zeros(24))
    expected[:128].reshape(32, 4)[::3] = 0
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    "right, wrong, kind",
    [
        ("wait<0>", "wait<1>", "async"),
        ("out of bounds\n  tc_copy_async_commit();", "out of bounds\n", "async"),
        ("wait<1>(); __syncthreads();", "wait<1>();", "uninitialised|race"),
        ("T < 8", "T < 9", "out-of-bounds"),
        ("X + 4 * T,", "X + 4 * T + 2,", "misaligned"),
        ("S + 128 + 2 * T", "S + 129 + 2 * T", "misaligned"),
    ],
)
def test_faults_of_async_copies(right, wrong, kind):
    with pytest.raises(SimulatorFault, match=rf"fault \(({kind})\)"):
        copies(COPIES.replace(right, wrong))


def test_ldmatrix_layouts(gpu_backend):
    forms = [(count, suffix) for suffix in ("", "_trans") for count in (1, 2, 4)]
    calls = "".join(f"tc_ldmatrix{suffix}<{count}>(r + {4 * n}, row);" for n, (count, suffix) in enumerate(forms))
    source = f"""
    KERNEL k(const unsigned short* X, unsigned* O) {{
      unsigned short* row = (unsigned short*)tc_shared_memory() + 8 * (31 - T);
      tc_copy<16>(row, X + 8 * T);
      __syncwarp();
      unsigned r[24] = {{}};
      {calls}
      for (int n = 0; n < 24; n++) O[32 * n + T] = r[n];
    }}"""
    x = np.arange(256, dtype=np.uint16).reshape(4, 8, 8)
    buffers = [kit.given("X", x), kit.output("O", 6, 4, 32, dtype="uint32")]
    plan = kit.plan(source, buffers, kit.launch("X", "O", shared=512), headers=HEADERS, arch="sm_75")
    (got,) = kit.run(plan, x, backend=gpu_backend)
    for (count, suffix), matrices in zip(forms, got.view(np.uint16).reshape(6, 4, 8, 8)):
        np.testing.assert_array_equal(matrices[:count], (x.transpose(0, 2, 1) if suffix else x)[:count])


@pytest.mark.parametrize(
    "name, dtype, arch",
    [("f16", F16.numpy, "sm_75"), ("f16", F16.numpy, "sm_80"), ("bf16", BF16.numpy, "sm_80"), ("tf32", "f4", "sm_80")],
)
def test_mma_layouts(name, dtype, arch, gpu_backend):
    source = f"""
    KERNEL k(const unsigned* A, const unsigned* B, float* O) {{  // rows of 8 words
      int g = T / 4, t = T % 4;
      unsigned a[4] = {{A[8 * g + t], A[8 * g + 64 + t], A[8 * g + t + 4], A[8 * g + 64 + t + 4]}};
      unsigned b[2] = {{B[8 * g + t], B[8 * g + t + 4]}};
      float d[4] = {{1, 1, 1, 1}};
      tc_mma_{name}(d, a, b);
      for (int r = 0; r < 4; r++) O[(g + r / 2 * 8) * 8 + 2 * t + r % 2] = d[r];
    }}"""
    a, b = (RNG.integers(-9, 9, (rows, 32 // np.dtype(dtype).itemsize)).astype(dtype) for rows in (16, 8))
    buffers = [kit.given("A", a), kit.given("B", b), kit.output("O", 16, 8)]
    plan = kit.plan(source, buffers, kit.launch("A", "B", "O"), headers=HEADERS, arch=arch)
    (got,) = kit.run(plan, a, b, backend=gpu_backend)
    np.testing.assert_array_equal(got, 1 + a.astype(float) @ b.astype(float).T)


def test_conversions(gpu_backend):
    source = """
    KERNEL k(const float* X, unsigned* H, unsigned* B, unsigned* R, float* E) {
      H[T] = tc_pack_f16(X[2 * T], X[2 * T + 1]);
      B[T] = tc_pack_bf16(X[2 * T], X[2 * T + 1]);
      R[T] = tc_to_tf32(X[T]);
      E[T] = tc_fast_exp2(X[T]);
    }"""
    ends = [1 + 2**-11, -1 - 2**-11, 1 + 2**-8, np.inf, -np.inf, -130, 0, 65520, 1e-7]
    x = np.append(ends, RNG.normal(0, 9, 64 - len(ends))).astype(np.float32)
    buffers = [kit.given("X", x), *(kit.output(name, 32, dtype="uint32") for name in "HBR"), kit.output("E", 32)]
    plan = kit.plan(source, buffers, kit.launch(*"XHBRE"), headers=HEADERS, arch="sm_80")
    halves, bfloats, rounded, powers = kit.run(plan, x, backend=gpu_backend)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(halves.view(np.float16), x.astype(np.float16))
        np.testing.assert_allclose(powers, np.where(x < -126, 0, np.exp2(x))[:32], rtol=5e-7)  # 2 ulp, and NumPy's 1
    np.testing.assert_array_equal(bfloats.view(np.uint16), x.astype(BF16.numpy).view(np.uint16))
    fraction, exponent = np.frexp(x[:32].astype(float))
    away = np.ldexp(np.trunc(fraction * 2**11 + np.copysign(0.5, fraction)), exponent - 11)
    np.testing.assert_array_equal(rounded.view(np.float32), away)
