"""Generated programs are too small for the rewrites that serve large ones, so here those apply at any size.

A tiny limit on scratch cuts into pieces all that can be. TC_FUZZ_SEED says which programs.
"""

import pytest

import tc
from tc.analysis import overlap
from tc.rewrite import compact_scatters, pairs, recurrent_products, row_totals, tile_totals, time_tiles, two_buffers
from tc.schedule.gpu import halos, histograms
from tc.schedule.matrix import repacking
from tests.autodiff import kit
from tests.programs import generator
from tests.programs.running import assert_agree
from tests.programs.test_generated import SEED

pytestmark = pytest.mark.filterwarnings("ignore::tc.TCWarning")
TINY = tc.Options(scratch_limit=16)


def seeds(quick, count):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, count))]


@pytest.fixture(autouse=True)
def any_size_pays(monkeypatch):
    for module, threshold in (
        (two_buffers, "_SMALLEST_BYTES"),
        (time_tiles, "_SMALLEST_BYTES"),
        (overlap, "_FEWEST_POINTS"),
        (pairs, "_SMALLEST"),
        (pairs, "_TIMES_THE_DATA"),
        (recurrent_products, "_LEAST_WEIGHTS"),
        (row_totals, "_FEWEST_ROWS"),
        (tile_totals, "_FEWEST_STEPS"),
        (tile_totals, "_FEWEST_TILES"),
        (compact_scatters, "_SMALLEST_BYTES"),
        (compact_scatters, "_SHORTEST_ROW"),
        (repacking, "_LEAST_WORK"),
        (halos, "_FEWEST_POINTS"),
        (histograms, "_FEWEST_POINTS"),
    ):
        monkeypatch.setattr(module, threshold, 0)
    monkeypatch.setattr(tile_totals, "_STEP", 1)


def compare(function, arguments, seed, tolerance, source):
    how = {"backend": "simulator" if seed % 4 == 3 else "cpu", "options": TINY}
    results = [kit.as_tuple(function(*arguments(), **each)) for each in (how, {"backend": "reference"})]
    for got, wanted in zip(*results, strict=True):
        if wanted is not None:
            assert_agree(got, wanted, tolerance, source)


@pytest.mark.parametrize("seed", seeds(4, 200))
def test_generated_programs_give_the_same(seed):
    generated = generator.generate(SEED + seed, 3 + seed % 5)
    compare(tc.define(generated.source).main, generated.arguments, seed, generated.tolerance, generated.source)


@pytest.mark.parametrize("seed", seeds(2, 100))
def test_generated_gradients_give_the_same(seed):
    generated = generator.generate(SEED + seed, 2 + seed % 4, differentiable=True)
    main = tc.define(generated.source).main
    cotangents = kit.cotangents(main, generated.arguments())
    wrt = [name for name, value in zip(main.parameters, generated.arguments()) if kit.is_float(value)]
    compare(main.grad(wrt), lambda: [*generated.arguments(), *cotangents], seed, 1e-9, generated.source)
