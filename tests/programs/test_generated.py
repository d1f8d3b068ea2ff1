"""Random valid programs give the same on every back end. TC_FUZZ_PROGRAMS says how many, and TC_FUZZ_SEED which."""

import contextlib
import os
import warnings

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, note, reject, seed, settings

import tc
from tests.programs.generator import programs
from tests.programs.running import assert_agree, run

ASKED = int(os.environ.get("TC_FUZZ_PROGRAMS", 0))
SEED = int(os.environ.get("TC_FUZZ_SEED", 0))
SHARDS = 8 if ASKED else 1


@contextlib.contextmanager
def setting_aside(refusals):
    """A program that tc refuses with a message is no wrong result, and does not end the run. Many of them do."""
    try:
        yield
    except tc.CompileError as error:
        refusals.append(error)
        if len(refusals) > 1 + ASKED // 100:
            raise
        warnings.warn(f"a generated program was refused: {error}", stacklevel=1)
        reject()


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
    refusals = []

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
        with setting_aside(refusals):
            compare(generated, [backend])

    agree()
