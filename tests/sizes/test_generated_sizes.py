"""Random programs at a run of sizes. TC_FUZZ_PROGRAMS says how many, and TC_FUZZ_SEED which."""

import functools
import itertools
import os
import re
from dataclasses import replace

import pytest

import tc
from tc.sizes.pattern import class_of
from tests.programs.generator import Argument, generate
from tests.sizes.comparing import assert_alike, outcome

ASKED = int(os.environ.get("TC_FUZZ_PROGRAMS", 0))
SEED = int(os.environ.get("TC_FUZZ_SEED", 0))


def with_a_size(source, extent):
    """Each def that takes an axis of this extent calls it L."""

    def rewritten(found):
        head, _, body = found[0].partition("{")
        head = re.sub(rf"\bN?{extent}\b", "L", head)
        if re.search(r"\bL\b", head):
            body = re.sub(
                rf"(?<![\w.]){extent - 1}(?= - [a-z]\b)", "L - 1", re.sub(rf"(?<![\w.]){extent}\b", "L", body)
            )
        return f"{head}{{{body}"

    return re.sub(r"(?ms)^def (main|f\d+)\(.*?^}", rewritten, source)


def resized(generated, extent, length):
    def recipe(old):
        if not isinstance(old, Argument):
            return min(old, length - 1)
        high = length + old.high - extent if old.high in (extent, extent + 1) else old.high
        return replace(old, shape=tuple(length if n == extent else n for n in old.shape), high=high)

    return replace(generated, recipes=tuple(map(recipe, generated.recipes)))


def candidates(first):
    for seed in itertools.count(first):
        generated = generate(seed, 1 + seed % 5, differentiable=seed % 4 == 0)
        extent = max((n for r in generated.recipes if isinstance(r, Argument) for n in r.shape), default=0)
        if extent > 4:
            yield generated, extent


def compare(generated, extent, backend):
    """Gives how many of the sizes a class served."""
    source = with_a_size(generated.source, extent)
    main, exact = tc.define(source).main, tc.define(source).main
    least, most = class_of(extent)
    lengths = [extent, extent - 1, max(2, least), min(most, extent + 3), max(2, least - 1), extent - 2]
    served = 0
    for length in dict.fromkeys(lengths):
        make, what = resized(generated, extent, length).arguments, f"seed {generated.seed}, L = {length}\n{source}"
        wanted = outcome(functools.partial(exact, backend="reference"), make())[0]
        got = outcome(functools.partial(main, backend=backend), make())[0]
        # Which of several subscripts is reported is up to the mapping.
        assert_alike(got, wanted, generated.tolerance, what, messages=not isinstance(wanted, tc.BoundsError))
        served += not isinstance(got, Exception)
    return served - len(main._dispatcher._recompilations._seen)


@pytest.mark.parametrize(("backend", "count"), [("cpu", 4), ("simulator", 2)])
def test_generated_programs_agree_with_the_reference_at_every_size(backend, count):
    chosen = itertools.islice(candidates(10_000 * SEED), ASKED or count)
    assert sum(compare(generated, extent, backend) for generated, extent in chosen) > 0
