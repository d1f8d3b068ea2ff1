"""How the work of compiling grows with a program's length."""

import cProfile
import pstats

import pytest

from bench.compile_time import GROWTH, TARGETS, gathers, seconds, transformer


def calls(case, target):
    """A count of Python's calls, which other work on the machine does not disturb."""
    profile = cProfile.Profile(subcalls=False)
    profile.runcall(seconds, case, target)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("target", TARGETS)
def test_equal_layers_cost_little_more_than_one(target):
    few, many, most = GROWTH[transformer]
    seconds(transformer(1), target)
    assert calls(transformer(many), target) <= most * calls(transformer(few), target)


@pytest.mark.parametrize("target", TARGETS)
def test_nested_gathers(target):
    """This one is timed, because a count would miss the time in isl."""
    few, many, most = GROWTH[gathers]
    rounds = [[seconds(gathers(depth), target) for depth in (few, many)] for _ in range(3)]
    short, long = map(min, zip(*rounds))
    assert long <= most * short
