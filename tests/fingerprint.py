"""Prints a hash of the plans of many programs. Equal output at two commits shows that no kernel changed.

Nothing is built or run, and the targets are fixed, so the output does not depend on the machine.
"""

import hashlib
import warnings

import tc
from bench import training, workloads
from tc.api.backends import Backend
from tc.options import Cpu, Gpu
from tests.programs import generator, table

GENERATED = 100
TARGETS = {
    "sm_75": (Backend("cuda", Gpu("sm_75")), tc.Options()),
    "sm_90": (Backend("cuda", Gpu("sm_90")), tc.Options()),
    "wgmma": (Backend("cuda", Gpu("sm_90")), tc.Options(wgmma=True, tf32=True)),
    "avx2": (Backend("cpu", Cpu(32, 16)), tc.Options()),
    "neon": (Backend("cpu", Cpu(16, 32)), tc.Options()),
}


def corpus():
    """Names, functions and arguments."""
    for name, workload in (workloads.WORKLOADS | training.WORKLOADS).items():
        for scale, sizes in {"full": {}, **({"host": workload.host} if workload.host else {})}.items():
            function = tc.define(workload.source).f
            specs = [tc.Spec(*spec) for spec in workload.specs(**sizes).values()]
            yield f"{name}/{scale}", function, specs
            cotangents = function.compile(*specs, backend="reference").result_specs
            yield f"{name}/{scale}/grad", function.grad(), [*specs, *cotangents]
    for name, case in table.CASES.items():
        yield name, tc.define(case.source).f, case.arguments
    for seed in range(GENERATED):
        generated = generator.generate(seed, 1 + seed % 7)
        yield f"generated/{seed}", tc.define(generated.source).main, generated.arguments()


def fingerprint(function, arguments, backend, options):
    try:
        binding, values = function._bind(arguments, {}, specs=True)
        executable = tc.Executable(function.unit, binding.signature(values), backend, options)
        text = repr(executable.plan) + executable.explain()
    except tc.CompileError as error:
        text = str(error)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def main():
    warnings.simplefilter("ignore", tc.TCWarning)
    for name, function, arguments in corpus():
        hashes = (f"{label}={fingerprint(function, arguments, *target)}" for label, target in TARGETS.items())
        print(name, *hashes, flush=True)


if __name__ == "__main__":
    main()
