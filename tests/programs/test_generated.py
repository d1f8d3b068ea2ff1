"""Random valid programs give the same on every back end. TC_FUZZ_PROGRAMS says how many, and TC_FUZZ_SEED which."""

import os
import warnings

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, note, seed, settings

import tc
from tests.programs.generator import programs
from tests.programs.running import assert_agree, run

ASKED = int(os.environ.get("TC_FUZZ_PROGRAMS", 0))
SEED = int(os.environ.get("TC_FUZZ_SEED", 0))
SHARDS = 8 if ASKED else 1


def compare(generated, backends):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tc.TCWarning)
        main = tc.define(generated.source).main
        outcomes = {}
        for backend in ("reference", *backends):
            arguments = generated.arguments()
            outcomes[backend] = [*run(main, arguments, backend), *map(np.asarray, arguments)]
    for backend in backends:
        for name, got, wanted in zip((*main.results, *main.parameters), outcomes[backend], outcomes["reference"]):
            assert got.dtype == wanted.dtype, f"{name} on {backend}"
            assert_agree(got, wanted, generated.tolerance, f"{name} on {backend}")


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize(
    ("backend", "count"),
    [("inlined", 50), ("cpu", 8), ("simulator", 6), pytest.param("cuda", 30, marks=pytest.mark.gpu)],
)
def test_generated_programs_agree_with_the_reference(backend, count, shard):
    @seed(SEED * SHARDS + shard)
    @settings(
        max_examples=-(-ASKED // SHARDS) or count,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(programs())
    def agree(generated):
        note(generated.source)
        compare(generated, [backend])

    agree()
