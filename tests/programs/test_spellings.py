"""A program's values and kinds of kernel do not depend on how it is written, nor its values on an optional pass."""

import functools
import random
import re

import numpy as np
import pytest

import tc
from tc.pipeline import passes
from tests.agreement import TOLERANCES
from tests.programs.generator import generate
from tests.programs.running import assert_agree
from tests.programs.spellings import CHANGES, FAMILIES, Spelled, Spelling
from tests.programs.test_generated import ASKED, SEED, compare

MORE = max(4, ASKED // 100)
SEEDS = [SEED * 1000, *(pytest.param(SEED * 1000 + n, marks=pytest.mark.slow) for n in range(1, MORE))]
TARGETS = [{"backend": "cuda", "arch": "sm_90"}, {"backend": "cpu"}]


def mixed(program):
    """Some of the changes together."""
    rng = random.Random(f"{program.family} {program.seed}")
    return Spelling(**dict.fromkeys(rng.sample(CHANGES, 3), True))


def kinds(source, arguments):
    """For each target, the class of each launch's mapping: its words before any sizes, and the units that multiply."""
    plans = (tc.define(source).f.compile(*arguments, **target)._plan() for target in TARGETS)
    told = ([explanation.mapping for explanation in plan.explanations] for plan in plans)
    return [[(re.split(r"[:,;\d]", mapping)[0], "mma" in mapping) for mapping in launches] for launches in told]


@functools.cache
def expected(family, seed):
    program = Spelled(family, seed)
    arguments = program.arguments(136, 16)
    return arguments, tc.define(program.source(Spelling())).f(*arguments, backend="reference")


def code(family, seed, backend):
    program = Spelled(family, seed)
    return tc.define(program.source(mixed(program))).f.compile(*expected(family, seed)[0], backend=backend).source


usual_code = functools.cache(code)


def assert_same_values(program, spelling, backend):
    (arguments, wanted), source = expected(program.family, program.seed), program.source(spelling)
    got = tc.define(source).f(*arguments, backend=backend)
    assert np.isfinite(wanted.astype(np.float32)).all()
    assert_agree(got, wanted, TOLERANCES[wanted.dtype.name], f"{source}\non {backend}")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_generated_spellings_get_the_same_kinds_of_kernel(family, seed):
    program = Spelled(family, seed)
    arguments = program.arguments(1024, 64, abstract=True)
    spellings = [Spelling(), mixed(program), *(Spelling(**{change: True}) for change in CHANGES)]
    plain, *others = dict.fromkeys(map(program.source, spellings))
    wanted = kinds(plain, arguments)
    for source in others:
        assert kinds(source, arguments) == wanted, f"{source}\ndiffers from\n{plain}"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_generated_spellings_give_the_same_values(family, seed, gpu_backend):
    program = Spelled(family, seed)
    assert_same_values(program, mixed(program), gpu_backend)
    for spelling in (Spelling(), mixed(program)):
        assert_same_values(program, spelling, "cpu")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (n % 6 > 0)) for n, name in enumerate(passes.OPTIONAL)]
)
def test_generated_programs_give_the_same_values_without_a_pass(name, seed, monkeypatch):
    """Of the spelled programs, only those are run whose kernels the pass changes."""
    programs = [(family, seed, backend) for family in FAMILIES for backend in ("simulator", "cpu")]
    with_it = [usual_code(*program) for program in programs]
    monkeypatch.setenv("TC_DISABLE", name)
    changed = {program[0]: program[2] for program, usual in zip(programs, with_it) if code(*program) != usual}
    for family, backend in changed.items():
        assert_same_values(Spelled(family, seed), mixed(Spelled(family, seed)), backend)
    compare(generate(seed * len(passes.OPTIONAL) + passes.OPTIONAL.index(name), 6), ["cpu"])
