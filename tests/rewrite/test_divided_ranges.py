"""One row times packed weights."""

import numpy as np
import pytest

import tc

SOURCE = """def f({x}(K) X, {word}(N,H) W, {x}(N,G) scale) -> (float(N) Y) {{
    Y(n) +=! X(k) * (float(W(n,k / {fields}) >> k % {fields} * 4 & 15) - 8) * scale(n,k / {group}) }}"""


@pytest.mark.parametrize("backend", ["cpu", "simulator"])
@pytest.mark.parametrize(
    ("x", "word", "fields", "group", "length"),
    [("half", "uint8", 2, 64, 320), ("float", "int32", 8, 128, 256), ("float", "uint8", 2, 48, 100)],
)
def test_values(backend, x, word, fields, group, length):
    f, rng = tc.define(SOURCE.format(x=x, word=word, fields=fields, group=group)).f, np.random.default_rng(0)
    row, scale = (
        rng.integers(-4, 5, s).astype("f2" if x == "half" else "f4") for s in (length, (5, -(-length // group)))
    )
    words, k = rng.integers(0, 1 << 32, (5, length // fields)).astype(word), np.arange(length)
    weights = ((words[:, k // fields] >> k % fields * 4 & 15) - 8.0) * scale[:, k // group]
    np.testing.assert_array_equal(f(row, words, scale, backend=backend), weights @ row)


def test_the_words_load_in_vectors():
    f = tc.define(SOURCE.format(x="half", word="uint8", fields=2, group=128)).f
    specs = tc.Spec((4096,), "float16"), tc.Spec((4096, 2048), "uint8"), tc.Spec((4096, 32), "float16")
    assert "runs of 16" in f.compile(*specs, arch="sm_90").explain()
    assert "tc_each[lane] = W" not in f.compile(*specs, backend="cpu").source
