"""A gradient is the same with any shortcut off, and dual to the tangent, at ties and zeros too."""

import os

import numpy as np
import pytest

import tc
from tc.autodiff import SHORTCUTS, checkpoints
from tests.autodiff import kit
from tests.autodiff.test_programs import CASES, case
from tests.programs.generator import generate

SEEDS = range(int(os.environ.get("TC_FUZZ_PROGRAMS", 12)))


def with_ties_and_zeros(arguments):
    return [np.asarray(np.round(value).clip(-1, 1)) if kit.is_float(value) else value for value in arguments]


def assert_plain_agrees(make, arguments, monkeypatch):
    """`make` defines the function afresh, so that nothing compiled is reused."""
    names = [name for name, value in zip(make().parameters, arguments) if kit.is_float(value)]
    seeds = with_ties_and_zeros(kit.cotangents(make(), arguments))
    optimised = kit.as_tuple(make().grad(names)(*arguments, *seeds, backend="reference"))
    kit.check_duality(make(), arguments, seeds, optimised)
    monkeypatch.setenv("TC_DISABLE", ",".join(SHORTCUTS))
    kit.assert_same(make().grad(names)(*arguments, *seeds, backend="reference"), optimised)


@pytest.mark.parametrize("name", CASES)
def test_each_rule_without_shortcuts(name, monkeypatch):
    assert_plain_agrees(lambda: case(name)[0], with_ties_and_zeros(case(name)[1]), monkeypatch)


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_programs_without_shortcuts(seed, monkeypatch):
    generated = generate(seed, 6, differentiable=True)
    arguments = with_ties_and_zeros(generated.arguments())
    assert_plain_agrees(lambda: tc.define(generated.source).main, arguments, monkeypatch)


TAKEN_IN = {
    "checkpoints": "h(d) = U(0, d)  for t in 0:40 { h(d) = sin(h(d)) }  O = h",
    "first_writes": "O(t, d) = 0.0 where t in 0:20, d in 0:4  for t in 1:20 { O(t, d) = sin(O(t - 1, d)) + U(t, d) }",
    "gather_gradients": "O(t, d) +=! U(t + k, d) where k in 0:3",
    "shared_gradients": "O(t, d) = tanh(U(t, d) + U(t + 1, d) + U(t + 2, d))",
    "short_tapes": "O = U  for t in 0:30 { O(t % 20, d) = sin(O(t % 20, d)) }",
    "single_writes": "O(d) = 1.0 where d in 0:4  for t in 0:20 { O(d) = O(d) * U(t, d) }",
    "whole_reads": "T(t, d) = exp(U(t, d))  O(t, d) = T(19 - t, d) * 2",
}


@pytest.mark.parametrize("name", SHORTCUTS)
def test_each_switch_changes_the_program_and_not_the_gradient(name, monkeypatch):
    monkeypatch.setattr(checkpoints, "LARGEST_TAPE", 0)
    source = f"def f(double(20, 4) U) -> (O) {{ {TAKEN_IN[name]} }}"
    gradient, arguments, values = kit.check(kit.function(source), kit.randoms(source))
    text = gradient.inlined(*arguments)
    monkeypatch.setenv("TC_DISABLE", name)
    plain = kit.function(source).grad()
    assert plain.inlined(*arguments) != text
    kit.assert_same(plain(*arguments, backend="cpu"), values)
