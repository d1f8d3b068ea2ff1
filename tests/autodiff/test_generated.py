"""The gradients of random programs."""

import pytest
from hypothesis import HealthCheck, Phase, given, note, seed, settings

import tc
from tests.autodiff import kit
from tests.programs.generator import programs
from tests.programs.test_generated import ASKED, SEED, setting_aside


def check(generated, backend):
    """On the reference against differences, twice, and on any other back end against the reference."""
    main, arguments = tc.define(generated.source).main, generated.arguments()
    gradient, arguments, values = kit.check(main, arguments)
    if backend == "reference":
        kit.check(gradient, arguments)
    else:
        kit.assert_same(gradient(*arguments, backend=backend), values, 1e-9)


@pytest.mark.parametrize(("backend", "count"), [("reference", 15), ("cpu", 3), ("simulator", 3)])
def test_generated_gradients(backend, count):
    refusals = []

    @seed(SEED)
    @settings(
        max_examples=ASKED or count,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(programs(differentiable=True))
    def agree(generated):
        note(generated.source)
        with setting_aside(refusals):
            check(generated, backend)

    agree()
