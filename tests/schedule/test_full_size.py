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
