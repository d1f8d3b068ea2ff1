"""Makes the inputs of a case, judges its results, and bundles many cases into one def so that they compile together."""

import functools

import ml_dtypes
import numpy as np
import torch

import tc
from tests.stdlib.cases import TOPICS, Floats, Integers

TYPES = {"float": np.float32, "double": np.float64, "half": np.float16, "bfloat16": ml_dtypes.bfloat16}
TRIALS = ("ordinary", "large", "extreme")


def make(argument, dtype, trial, rng):
    if isinstance(argument, Integers):
        if argument.increasing:
            return np.sort(rng.choice(np.arange(argument.least, argument.below), argument.shape, replace=False))
        return rng.integers(argument.least, argument.below, argument.shape)
    if not isinstance(argument, Floats):
        return argument
    values = rng.standard_normal(argument.shape)
    if argument.data and trial == "large":
        values *= 60
    if argument.data and trial == "extreme":
        limits = ml_dtypes.finfo(dtype)
        magnitudes = [0, np.inf, float(limits.max) / 4, float(limits.tiny), 90, 750, 2e4]
        special = rng.choice([np.nan, *magnitudes, *np.negative(magnitudes)], argument.shape)
        values = np.where(rng.random(argument.shape) < 0.3, special, values)
    return argument.prepare(torch.from_numpy(values)).numpy().astype(dtype)


def inputs(case, dtype, trial, seed=0):
    rng = np.random.default_rng(seed)
    trial = "ordinary" if trial == "extreme" and not case.extreme else trial
    return [make(argument, dtype, trial, rng) for argument in case.arguments]


def arrays(values):
    return [value for value in values if isinstance(value, np.ndarray)]


def as_tuple(results):
    return () if results is None else results if isinstance(results, tuple) else (results,)


def expectation(case, values):
    """Take it before the call, which may update `values`."""
    exact = [
        torch.tensor(value.astype(np.float64 if isinstance(argument, Floats) else np.int64))
        if isinstance(value, np.ndarray)
        else value
        for argument, value in zip(case.arguments, values)
    ]
    return [result.numpy() for result in as_tuple(case.expected(*exact, **case.named))]


def judge(case, values, results, expected, dtype, trial):
    """A 16-bit result is allowed its one rounding, and otherwise only the error of `float` arithmetic."""
    updated = [value for a, value in zip(case.arguments, values) if isinstance(a, Floats) and a.inout]
    wide = np.float64 if dtype == np.float64 else np.float32
    where = f"{case.name} on {trial} inputs"
    for got, want in zip([*results, *updated], expected, strict=True):
        assert got.shape == want.shape, where
        if case.gives:
            assert got.dtype.name == case.gives, where
            got = got.astype(want.dtype)
        if want.dtype.kind in "iu" or case.gives:
            np.testing.assert_array_equal(got, want, where, strict=True)
            continue
        assert got.dtype == (wide if case.name == "widen" else dtype), where
        limits = ml_dtypes.finfo(dtype)
        rounding, noise = float(limits.eps) / 2, 16 * case.slack * float(np.finfo(wide).eps)
        with np.errstate(all="ignore"):
            got, rounded = got.astype(np.float64), want.astype(dtype).astype(np.float64)
            # Sums cancel, so an element's error is in proportion to its neighbours as well as to itself.
            moderate = np.abs(want[np.abs(want) < 1e6])
            typical = 1 if trial == "extreme" and case.extreme else moderate.max(initial=1)
            allowed = (rounding + noise) * np.abs(want) + (noise + 4 * rounding * case.rounds_inside) * typical
            close = np.isfinite(want) & (np.abs(got - want) <= allowed)
        right = close | (got == rounded) | (np.isnan(got) & np.isnan(want))
        assert right.all(), f"{where}: got {got[~right][:5]}, expected {want[~right][:5]}"


@functools.cache
def bundle(topic, type_name):
    """One def that takes the arrays of each case of the topic in turn, and gives the results of each."""
    parameters, results, statements = [], [], []
    for n, case in enumerate(TOPICS[topic]):
        passed = []
        for k, argument in enumerate(case.arguments):
            if not isinstance(argument, Floats | Integers):
                passed.append(str(argument))
                continue
            element = "int64" if isinstance(argument, Integers) else "inout " * argument.inout + type_name
            passed.append(f"A{n}_{k}")
            parameters.append(f"{element}({', '.join(map(str, argument.shape))}) {passed[-1]}")
        passed += [f"{name}={value}" for name, value in case.named.items()]
        own = [f"{name}_{n}" for name in tc.stdlib[case.name].results]
        results += own
        statements.append((f"{', '.join(own)} = " if own else "") + f"{case.name}({', '.join(passed)})")
    body = "\n".join(statements)
    return tc.define(f"def bundle({', '.join(parameters)}) -> ({', '.join(results)}) {{\n{body}\n}}").bundle
