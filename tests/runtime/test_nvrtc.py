import pytest

from tc.diagnostics import BackendError, InternalError
from tc.plan import Plan
from tc.runtime import nvrtc

pytestmark = pytest.mark.skipif(not nvrtc.available(), reason="needs NVRTC")

SHARED = """extern "C" __global__ void swap(float* x) {
  __shared__ float tile[64]; tile[threadIdx.x] = x[threadIdx.x]; __syncthreads();
  x[threadIdx.x] = tile[N - threadIdx.x];
}"""
CROWDED = """extern "C" __global__ void crowded(volatile float* x) {
  float kept[64];
  for (int i = 0; i < 64; i++) kept[i] = x[i];
  for (int i = 0; i < 64; i++) x[i] = kept[63 - i];
}"""


def plan(arch="sm_90", options=(), **kernels):
    return Plan(arch, "#define N 63", tuple(kernels.items()), options, (), (), ())


def test_each_kernel_gets_a_cubin_and_a_report():
    cubins = nvrtc.cubins(plan(options=("--maxrregcount=24",), swap=SHARED, crowded=CROWDED))
    assert {cubin.image[:4] for cubin in cubins.values()} == {b"\x7fELF"}
    swap, crowded = cubins["swap"].usage, cubins["crowded"].usage
    assert (swap.shared_bytes, swap.spill_bytes, crowded.registers) == (256, 0, 24)
    assert crowded.spill_bytes > 0


def test_a_kernel_is_compiled_once_whichever_plan_has_it(monkeypatch):
    first = nvrtc.cubins(plan(swap=SHARED, crowded=CROWDED))
    monkeypatch.setattr(nvrtc, "_compiled", None)
    assert nvrtc.cubins(plan(swap=SHARED))["swap"] == first["swap"]


def test_ptx_is_for_the_plans_architecture():
    text = nvrtc.ptx(plan("sm_80", swap=SHARED))
    assert ".target sm_80" in text
    assert text.rstrip().endswith("}")


def test_failures_are_ours_or_name_the_remedy():
    with pytest.raises(InternalError, match=r"kernels.cu\(2\): error"):
        nvrtc.cubins(plan(bad="nonsense"))
    with pytest.raises(BackendError, match=r"sm_999.*pip install"):
        nvrtc.cubins(plan("sm_999", swap=SHARED))
