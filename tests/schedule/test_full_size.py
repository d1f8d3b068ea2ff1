"""The benchmark's workloads at their GPU sizes: how many launches, how much scratch, and that nothing spills."""

import pytest

import tc
from bench.workloads import WORKLOADS
from tc.runtime import nvrtc

PINNED = {  # launches, and the most scratch in bytes
    "two_lookups": (1, 0),
    "moments": (1, 0),
    "group_norm_small": (1, 0),
    "group_norm_large": (1, 0),
    "bias_gelu": (1, 0),
    "softmax": (1, 0),
    "softmax_wide": (1, 0),
    "residual_layer_norm": (1, 0),
    "cross_entropy": (1, 0),
    "transpose": (1, 0),
    "column_sum": (2, 1 << 19),
    "dot": (2, 1 << 13),
    "stencil": (1, 0),
}


@pytest.mark.parametrize("name", PINNED)
def test_launches_scratch_and_registers(name):
    workload, (launches, scratch) = WORKLOADS[name], PINNED[name]
    specs = [tc.Spec(*spec) for spec in workload.specs().values()]
    compiled = tc.define(workload.source).f.compile(*specs, backend="cuda", arch="sm_90")
    assert len(compiled.plan["launches"]) == launches
    assert compiled.scratch_bytes <= scratch
    if not nvrtc.available():
        pytest.skip("NVRTC is not installed")
    assert {cubin.usage.spill_bytes for cubin in nvrtc.cubins(compiled._plan()).values()} == {0}


DEPTHWISE = """def f(half(N,H,H,C) X, half(3,3,C) K) -> (O) {
    O(n,y,x,c) +=! (r >= 0 && r < H && s >= 0 && s < H) ? X(n,r,s,c) * K(p,q,c) : 0
        where r = y + p - 1, s = x + q - 1, y in 0:H, x in 0:H }"""
THIN = "def f(half(M,K) A, half(N,K) B) -> (O) { O(m,n) +=! A(m,k) * B(n,k) }"


@pytest.mark.parametrize(
    ("source", "shapes", "tile"),
    [
        (DEPTHWISE, [(32, 56, 56, 128), (3, 3, 128)], "2 along y by 2 along x by 8 along c"),
        (THIN, [(1 << 18, 256), (3, 256)], "3 along n by 8 along m"),
    ],
    ids=["depthwise", "thin"],
)
def test_neighbouring_results_share_their_loads(source, shapes, tile):
    specs = [tc.Spec(shape, "float16") for shape in shapes]
    assert tile in tc.define(source).f.compile(*specs, backend="cuda", arch="sm_90").source
