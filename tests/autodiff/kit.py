"""Checks a gradient against central differences of the reference back end, in double."""

import re

import numpy as np

import tc

STEP = 1e-6


def function(source):
    """The last def of the source."""
    program = tc.define(source)
    return program[list(program)[-1]]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def is_float(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def float_results(f, arguments):
    return [result for result in as_tuple(f(*arguments, backend="reference")) if is_float(result)]


def randoms(source, seed=0):
    """An array for each `double(3, 4)` parameter of the last def."""
    rng, head = np.random.default_rng(seed), source[source.rindex("def ") :].partition("->")[0]
    shapes = re.findall(r"double\(([\d, ]*)\)", head)
    return [rng.standard_normal([int(length) for length in shape.split(",") if length]) for shape in shapes]


def cotangents(f, arguments, seed=1):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(result.shape).astype(result.dtype) for result in float_results(f, arguments)]


def check(f, arguments, tolerance=1e-6):
    """Along a random direction in each float array. Gives the gradient, its arguments and its values."""
    rng, seeds = np.random.default_rng(2), cotangents(f, arguments)
    positions = [n for n, value in enumerate(arguments) if is_float(value)]
    gradient = f.grad([f.parameters[n] for n in positions])
    values = as_tuple(gradient(*arguments, *seeds, backend="reference"))

    def loss(n, shift):
        moved = [np.asarray(value + shift) if k == n else value for k, value in enumerate(arguments)]
        return sum(np.sum(seed * result) for seed, result in zip(seeds, float_results(f, moved)))

    for n, value in zip(positions, values, strict=True):
        assert value.shape == arguments[n].shape
        direction = rng.standard_normal(value.shape)
        slope = (loss(n, STEP * direction) - loss(n, -STEP * direction)) / (2 * STEP)
        scale = 1 + np.abs(value * direction).sum()
        assert abs(np.sum(value * direction) - slope) <= tolerance * scale, f"the gradient of {f.parameters[n]}"
    check_duality(f, arguments, seeds, values)
    return gradient, [*arguments, *seeds], values


def tangents(arguments, seed=3):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(value.shape).astype(value.dtype) for value in arguments if is_float(value)]


def check_duality(f, arguments, seeds, gradients):
    """<Jv, w> = <v, J'w>, which holds to rounding even where the program has no slope."""
    directions = tangents(arguments)
    forward = f.jvp([name for name, value in zip(f.parameters, arguments) if is_float(value)])
    pushed = as_tuple(forward(*arguments, *directions, backend="reference"))
    left, right = ([a * b for a, b in zip(*pair, strict=True)] for pair in ((pushed, seeds), (directions, gradients)))
    scale = 1 + sum(np.abs(products).sum() for products in left + right)
    assert abs(sum(map(np.sum, left)) - sum(map(np.sum, right))) <= 1e-12 * scale


def assert_same(got, expected, tolerance=1e-10):
    for one, other in zip(as_tuple(got), as_tuple(expected), strict=True):
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)
