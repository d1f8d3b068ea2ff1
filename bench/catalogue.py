"""Every row of the benchmark, by name."""

from dataclasses import replace

import tc
from bench import special, streaming, training, workloads

_WGMMA = [
    replace(workload, name=f"{workload.name}_wgmma", kind="wgmma", options=tc.Options(wgmma=True))
    for workload in workloads.WORKLOADS.values()
    if workload.kind == "tensor"
]
WORKLOADS = workloads.WORKLOADS | training.WORKLOADS | streaming.WORKLOADS | special.WORKLOADS
WORKLOADS |= {workload.name: workload for workload in _WGMMA}


def workloads_for(device: str) -> list[workloads.Workload]:
    return [workload for workload in WORKLOADS.values() if device == "cuda" or workload.kind != "wgmma"]
