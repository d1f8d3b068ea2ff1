"""One small kernel of each class, against the reference. They need neither PyTorch nor pytest.

`python -m bench.hardware.kernels NAME` runs one.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection

import numpy as np

import tc
from bench import workers
from bench.workloads import WORKLOADS, Workload
from tc.runtime import driver

_TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}  # of the largest magnitude


@dataclass(frozen=True)
class Probe:
    workload: Workload
    mapping: str  # what `explain` says of it on sm_90


def _probe(workload: str, mapping: str, options: tc.Options | None = None, **sizes: int) -> Probe:
    return Probe(replace(WORKLOADS[workload], sizes=WORKLOADS[workload].sizes | sizes, options=options), mapping)


def _own(definition: str, mapping: str, **sizes: int) -> Probe:
    return Probe(replace(WORKLOADS["dot"], definition=definition, sizes=sizes), mapping)


_WGMMA = tc.Options(wgmma=True)
PROBES = {
    "map": _probe("bias_gelu", "map", N=70, D=1000),
    "stencil": _probe("stencil", "map", N=34),
    "transpose": _probe("transpose", "transpose", M=200, N=170),
    "gather": _probe("two_lookups", "column reduction", E=500, B=20),
    "scatter": _own("def f(int32(N) at, float(N) X) -> (float(N) O) { O(at(i) / 8) +=! X(i) }", "map", N=3000),
    "rows": _probe("residual_layer_norm", "row reduction", N=70, D=1000),
    "long_rows": _probe("cross_entropy", "row reduction", N=5),
    "columns": _probe("column_sum", "column reduction", N=3000, D=100),
    "split_sum": _probe("dot", "reduction", N=300_001),
    "loop": _own(
        "def f(float(L,N) X) -> (h) { h(i) = X(0,i)  for t in 1:L { h(i) = h(i) / 2 + X(t,i) } }",
        "polyhedral",
        L=9,
        N=500,
    ),
    "repeat": _own(
        "def f(float(N) X) -> (U) { U = X  for t in 0:5 { U(i) = (U(i - 1) + U(i + 1)) / 2 } }", "map", N=50_000
    ),
    "float_product": _probe("sgemm", "contraction in tiles", M=200, K=136, N=170),
    "reduced_product": _probe("nearest", "reduced contraction", N=300, C=100),
    "small_chain": _probe("mlp3", "a block owns"),
    "mma_product": _probe("linear_gelu", "mma.sync", B=200, K=136, N=168),
    "mma_convolution": _probe("conv_relu", "mma.sync", N=2, H=9, C=64),
    "mma_attention": _probe("causal_attention", "attention streamed", H=2, L=200),
    "wgmma_product": _probe("linear_gelu", "by TMA in", _WGMMA, B=200, K=328, N=168),
    "wgmma_convolution": _probe("conv_relu", "by TMA and cp.async in", _WGMMA, N=2, H=9, C=64),
    "wgmma_attention": _probe("causal_attention", "by wgmma", _WGMMA, H=2, L=200),
}


def check(name: str) -> workers.Row:
    workload = PROBES[name].workload
    f, arguments = tc.define(workload.source).f, workload.arguments()
    compiled = f.compile(*arguments, backend="cuda", options=workload.options)
    errors = []
    for got, wanted in zip(*map(_as_tuple, (compiled(*arguments), f(*arguments, backend="reference"))), strict=True):
        exact = wanted.astype(np.float64)
        errors.append(float(np.abs(got.astype(np.float64) - exact).max() / np.abs(exact).max()))
        if not errors[-1] <= _TOLERANCES[wanted.dtype.name]:
            raise ValueError(f"wrong result: off by {errors[-1]:.3g} of the largest value\n{compiled.explain()}")
    return {"relative_error": max(errors), "has_its_mapping": PROBES[name].mapping in compiled.explain()}


def _as_tuple(results: np.ndarray | tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    return results if isinstance(results, tuple) else (results,)


def work(channel: Connection) -> None:
    workers.serve(channel, PROBES, check)


if __name__ == "__main__":
    driver.cupy().cuda.set_allocator(None)  # a pool would hide from a sanitizer an access that leaves its array
    print(check(sys.argv[1]))
