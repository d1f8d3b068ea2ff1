"""Every row of the benchmark, by name."""

from bench import training, workloads

WORKLOADS = {**workloads.WORKLOADS, **training.WORKLOADS}
