"""The twins of mbarriers, TMA and wgmma mean what their header says, and catch a broken pipeline."""

from pathlib import Path

import numpy as np
import pytest

from tc.ir.dtypes import BF16, F16
from tc.plan import TensorMap
from tc.runtime.simulator import SimulatorFault
from tests.simulator import kit

GEMM = Path(__file__).with_name("hopper_gemm.cu").read_text().replace('extern "C" __global__ void', "KERNEL")
HOPPER = {"headers": ("async_copy", "hopper"), "arch": "sm_90a"}
RNG = np.random.default_rng(0)


def tensor_map(name, array, box, swizzle=0):
    return TensorMap(name, 0, array.dtype.name, array.shape[::-1], array.strides[-2::-1], box[::-1], swizzle)


def swizzle_bytes(tile, swizzle):
    offsets = np.arange(tile.nbytes)
    return tile.reshape(-1).view(np.uint8)[offsets ^ (offsets // 128 % (swizzle // 16) * 16) if swizzle else offsets]


def gemm(source=GEMM, n=64, dtype=F16, a_transposed=False, b_transposed=False, **how):
    rows, columns, depth, stages = 136, n + 8, 264, 3
    a, b = (RNG.integers(-4, 5, (extent, depth)).astype(dtype.numpy) for extent in (rows, columns))
    stored = [np.ascontiguousarray(x.T if flip else x) for x, flip in ((a, a_transposed), (b, b_transposed))]
    settings = {"ROWS": rows, "COLUMNS": columns, "DEPTH": depth, "N": n, "STAGES": stages}
    settings |= {"A_TRANSPOSED": int(a_transposed), "B_TRANSPOSED": int(b_transposed)}
    settings["WGMMA"] = "tc_wgmma_f16" if dtype is F16 else "tc_wgmma_bf16"
    source = "".join(f"#define {name} {value}\n" for name, value in settings.items()) + source
    maps = [tensor_map(name, x, (64, 64), 128) for name, x in zip("AB", stored)]
    launch = kit.launch(*maps, "O", kernel="gemm", blocks=4, threads=384, shared=stages * ((128 + n) * 128 + 16))
    buffers = [*map(kit.given, "AB", stored), kit.output("O", rows, columns)]
    (got,) = kit.run(kit.plan(source, buffers, launch, **HOPPER), *stored, **how)
    return got, a.astype(float) @ b.astype(float).T


@pytest.mark.parametrize(
    "n, dtype, a_transposed, b_transposed",
    [(64, F16, False, False), (64, BF16, True, False), (128, F16, True, True), (128, BF16, False, False),
     (256, F16, False, False), (256, BF16, False, True)],
)  # fmt: skip
def test_a_pipelined_product(n, dtype, a_transposed, b_transposed, gpu_backend):
    for reverse in (False, True):
        np.testing.assert_array_equal(
            *gemm(GEMM, n, dtype, a_transposed, b_transposed, reverse=reverse, backend=gpu_backend)
        )


@pytest.mark.parametrize(
    "right, wrong, kind",
    [
        ("tc_mbarrier_wait(empty + stage, (step / STAGES + 1) % 2);", "", "async|race"),
        ("tc_mbarrier_wait(full + step % STAGES, step / STAGES % 2);", "", "uninitialised|async"),
        ("step / STAGES % 2);", "0);", "deadlock|async|race"),
        ("tc_wgmma_wait<1,", "tc_wgmma_wait<2,", "async|race"),
        ("tc_wgmma_wait<0, N / 2>(d);", "", "async"),
        ("tc_wgmma_fence<N / 2>(d);", "", "async"),
        ("tc_wgmma_commit();", "tc_wgmma_commit(); d[3] = 1;", "async"),
        ("stage, STAGE_BYTES);", "stage, STAGE_BYTES + 16);", "deadlock"),
        ("stage, STAGE_BYTES);", "stage, A_BYTES);", "async"),
        ("empty + stage, 8)", "empty + stage, 4)", "deadlock"),
        ("tc_grow_registers<232>", "tc_grow_registers<240>", "deadlock|divergence"),
        ("thread / 128 * PANEL", "thread / 64 % 2 * PANEL", "divergence"),
        ("  __syncthreads();", "", "race|uninitialised|async"),
    ],
)
def test_faults_of_a_pipeline(right, wrong, kind):
    assert right in GEMM
    with pytest.raises(SimulatorFault, match=rf"fault \(({kind})\)"):
        gemm(GEMM.replace(right, wrong))


@pytest.mark.parametrize("rank, swizzle", [(2, 0), (2, 32), (3, 64), (4, 128), (5, 128)])
def test_tensor_copies_swizzle_and_fill_with_zeros(rank, swizzle, gpu_backend):
    x = RNG.integers(1, 1 << 16, (3, 2, 3, 9, 72)[-rank:], np.uint16)
    box, start = (2, 2, 2, 8, swizzle // 2 or 24)[-rank:], (2, 0, -1, 3, 64)[-rank:]
    tile = np.pad(x, [(1, 8)] * (rank - 1) + [(1, 64)])
    tile = tile[tuple(slice(at + 1, at + 1 + extent) for at, extent in zip(start, box))].copy()
    source = f"""
    KERNEL k(const __grid_constant__ tc_tensor_map X, unsigned char* O) {{
      unsigned long long* barrier = (unsigned long long*)(tc_shared_memory() + {tile.nbytes});
      if (T == 0) tc_mbarrier_init(barrier, 1), tc_fence_async_proxy();
      __syncthreads();
      if (T == 7) {{
        tc_mbarrier_arrive_expect(barrier, {tile.nbytes});
        tc_tma_load(tc_shared_memory(), &X, barrier, {", ".join(map(str, start[::-1]))});
      }}
      tc_mbarrier_wait(barrier, 0);
      for (int n = T; n < {tile.nbytes}; n += 32) O[n] = tc_shared_memory()[n];
    }}"""
    buffers = [kit.given("X", x), kit.output("O", tile.nbytes, dtype="uint8")]
    launch = kit.launch(tensor_map("X", x, box, swizzle), "O", shared=tile.nbytes + 8)
    np.testing.assert_array_equal(
        kit.run(kit.plan(source, buffers, launch, **HOPPER), x, backend=gpu_backend)[0], swizzle_bytes(tile, swizzle)
    )


COPIED_OPERANDS = """
KERNEL k(const uint16* X, float* O) {  // X is a swizzled tile; O is its first 16 k times themselves
  uint16* tile = (uint16*)tc_shared_memory();
  if (T >= 128) {
    for (int n = 8 * (T - 128); n < 32 * SWIZZLE; n += 8 * 32) tc_copy_async<16>(tile + n, X + n);
    tc_copy_async_commit();
    tc_copy_async_wait<0>();
    tc_fence_async_proxy();
  }
  tc_named_barrier(3, 160);
  if (T >= 128) return;
  float d[32] = {};
  const unsigned long long operand = tc_matrix_descriptor<SWIZZLE>(tile, 16 * SWIZZLE, 8 * SWIZZLE);
  tc_wgmma_fence<32>(d);
  tc_wgmma_f16<64, TRANSPOSED, TRANSPOSED>(d, operand, operand);
  tc_wgmma_commit();
  tc_wgmma_wait<0, 32>(d);
  for (int r = 0; r < 32; r++)
    O[(T / 32 * 16 + T % 32 / 4 + r / 2 % 2 * 8) * 64 + r / 4 * 8 + T % 4 * 2 + r % 2] = d[r];
}"""


def copied_operands(source, swizzle=128, transposed=False, backend="simulator"):
    x = RNG.integers(-4, 5, (64, swizzle // 2)).astype(np.float16)
    operand = np.hstack(x.reshape(4, 16, -1))[:, :64].T if transposed else x[:, :16]
    tile = swizzle_bytes(x, swizzle)
    settings = f"#define SWIZZLE {swizzle}\n#define TRANSPOSED {int(transposed)}\ntypedef unsigned short uint16;"
    buffers, launch = (
        [kit.given("X", tile), kit.output("O", 64, 64)],
        kit.launch("X", "O", threads=160, shared=x.nbytes),
    )
    return kit.run(kit.plan(settings + source, buffers, launch, **HOPPER), tile, backend=backend)[
        0
    ], operand @ operand.T


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_operands_that_threads_copied(swizzle, transposed, gpu_backend):
    np.testing.assert_array_equal(*copied_operands(COPIED_OPERANDS, swizzle, transposed, gpu_backend))


@pytest.mark.parametrize(
    "right, wrong, words",
    [
        ("tc_fence_async_proxy();", "", "proxy"),
        ("(3, 160)", "(3, 192)", "deadlock"),
        ("(3, 160)", "(3 + T / 128, T < 128 ? 128 : 32)", "uninitialised|race"),
    ],
)
def test_faults_of_copied_operands(right, wrong, words):
    with pytest.raises(SimulatorFault, match=words):
        copied_operands(COPIED_OPERANDS.replace(right, wrong))


@pytest.mark.parametrize(
    "dims, strides, box, swizzle, words",
    [
        ((64, 4), (), (64, 4), 0, "one stride fewer"),
        ((64, 4), (136,), (64, 4), 0, "multiples of 16"),
        ((64, 4), (128,), (64, 257), 0, "limits"),
        ((64, 4), (128,), (64, 4), 64, "swizzle of 64"),
    ],
)
def test_a_tensor_map_that_the_driver_would_refuse(dims, strides, box, swizzle, words):
    x = np.zeros((4, 64), np.float16)
    launch = kit.launch(TensorMap("X", 0, "float16", dims, strides, box, swizzle))
    with pytest.raises(SimulatorFault, match=words):
        kit.run(
            kit.plan("KERNEL k(const __grid_constant__ tc_tensor_map X) {}", [kit.given("X", x)], launch, **HOPPER), x
        )
