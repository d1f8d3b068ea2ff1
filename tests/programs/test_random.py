"""`uniform` and `normal`. The bits of `uniform` are a promise, so no expected value here may ever change."""

import math

import numpy as np
import pytest

import tc
from tc.reference import philox
from tests.programs.running import BACKENDS, run

ABSENT = -(1 << 63)
# The known answers for philox4x32 with 10 rounds, as Random123 publishes them: a counter, a key and the result.
KNOWN = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


def joined(low, high):
    return (int(high) << 32 | int(low)) - (int(high) >> 31 << 64)


def promised(seed, *coordinates):
    """As docs/language.md words it."""
    rest = [ABSENT] * (len(coordinates) % 2 if coordinates else 2) + list(coordinates)
    with np.errstate(over="ignore"):
        while len(rest) > 2:
            seed, rest = joined(*philox.block(*map(np.int64, (seed, *rest[:2])))[:2]), rest[2:]
        return (int(philox.block(*map(np.int64, (seed, rest[0], rest[1] // 4)))[rest[1] % 4]) >> 8) / 2**24


def test_the_reference_gives_all_the_published_bits():
    for counter, key, words in KNOWN:
        halves = (np.int64([joined(*pair)]) for pair in (key, counter[:2], counter[2:]))
        assert [word.item() for word in philox.block(*halves)] == list(words)


@pytest.mark.parametrize("backend", BACKENDS)
def test_published_vectors(backend):
    source = "def f(int64 seed, int64 a, int64 b) -> (U) { U(w) = uniform(seed, a, 4 * b + w) where w in 0:64 }"
    for counter, key, words in KNOWN:
        (got,) = run(tc.define(source).f, [joined(*key), joined(*counter[:2]), joined(*counter[2:])], backend)
        assert list(got[:4] * 2**24) == [word >> 8 for word in words]


FORMS = ["", "j", "j, i", "i, j - 7", "3, i, j + i", "j, 1, i, 2 * j", "i, j, i, -j, 5", "X(j), i, X(i)"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_coordinates_become_counters_as_promised(backend):
    statements = [f"U{n}(i, j) = uniform(seed, {form}) where i in 0:2, j in 0:N" for n, form in enumerate(FORMS)]
    results = ", ".join(f"U{n}" for n in range(len(FORMS)))
    source = f"def f(int64 seed, int64(N) X) -> ({results}, V) {{ {' '.join(statements)} V(j) = uniform(X(j), 1) }}"
    x, seed = np.random.default_rng(0).integers(-(2**62), 2**62, 37), -(5 << 40)
    *got, by_seed = run(tc.define(source).f, [seed, x], backend)
    for form, values in zip(FORMS, got):
        points = [eval(f"[{form}]", {"i": i, "j": j, "X": lambda n: int(x[n])}) for i in range(2) for j in range(37)]
        assert values.ravel().tolist() == [promised(seed, *point) for point in points], form
    assert by_seed.tolist() == [promised(int(own), 1) for own in x]


def test_only_values_count_and_not_their_types():
    source = """def f(int8 a, uint64 b) -> (x, y, z) {
        x = uniform(a, a, a)  y = uniform(b, b, b)  z = uniform(0xFFFFFFFFFFFFFFFF, -1, int64(-1)) }"""
    assert set(map(float, tc.define(source).f(-1, 2**64 - 1, backend="reference"))) == {promised(-1, -1, -1)}


@pytest.mark.parametrize("backend", ["inlined", "cpu"])
def test_normal_is_normal_and_independent_of_uniform(backend):
    source = "def f(int s) -> (G, U) { G(i) = normal(s, i) where i in 0:40000  U(i) = uniform(s, i) where exists G(i) }"
    g, u = run(tc.define(source).f, [3], backend)
    quantiles = np.array([(1 + math.erf(x / math.sqrt(2))) / 2 for x in np.sort(g)])
    assert np.abs(quantiles - np.arange(len(g)) / len(g)).max() < 1.63 / math.sqrt(len(g))  # Kolmogorov, at 1%
    pairs = [(g, u), (g * g, u), (g[1:], g[:-1]), (g[1:] ** 2, g[:-1] ** 2)]
    assert max(abs(np.corrcoef(a, b)[0, 1]) for a, b in pairs) < 0.02


DROPPED = """
def whole(float(M, N) X, int64 seed) -> (Y) { Y = dropout(X, seed, 0.25) }
def labelled(float(M, N) X, int64 seed) -> (Y) { Y(i, j) = dropout(X(i, j), seed, 0.25) }
def named_mask(float(M, N) X, int64 seed) -> (Y) {
    keep(i, j) = uniform(seed, i, j) >= 0.25 where exists X(i, j)
    Y(i, j) = keep(i, j) ? X(i, j) / 0.75 : 0
}"""


@pytest.mark.parametrize("name", ["whole", "labelled", "named_mask"])
def test_dropout_has_one_mask_and_never_stores_it(name):
    f, x = tc.define(DROPPED)[name], np.ones((5, 22), np.float32)
    wanted = np.array([[promised(9, i, j) >= 0.25 for j in range(22)] for i in range(5)]) / 0.75
    for function, more in ((f, ()), (f.grad(), (x,)), (f.jvp(), (x,))):
        compiled = function.compile(x, 9, *more, backend="cpu")
        np.testing.assert_allclose(compiled(x, 9, *more), wanted, rtol=1e-6)
        assert compiled.scratch_bytes == 0


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("Y = uniform()", "takes a seed and then its coordinates"),
        ("Y = uniform(0.0, 1.0)", "the seed is float; for another range or spread, scale the result"),
        ("Y(i) = normal(1, i, X(i))", "coordinate 2 is float"),
        ("Y(i) = uniform(1, i)", "where"),
        ("Y = uniform(1, ...)", "no parameter of f has `...`"),
        ("Y = uniform(1, *)", "not a value"),
        ("Y(i) = dropout(2 * X(i), 1)", "draws random numbers along it, and would see one element"),
    ],
)
def test_errors(statement, message):
    with pytest.raises(tc.CompileError, match=message):
        tc.define(f"def f(float(N) X) -> (Y) {{ {statement} }}").f(np.ones(3, np.float32), backend="reference")
