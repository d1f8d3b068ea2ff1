"""Every row of the benchmark, by name."""

from bench import workloads

WORKLOADS = {**workloads.WORKLOADS}
