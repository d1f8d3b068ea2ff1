"""One sweep of the rows also sums their columns."""

import math

import numpy as np
import pytest

import tc
from tests.agreement import assert_agrees, for_gpu, in_reverse, last_def, random

BOTH = "def f(float(N,D) X) -> (Y, c) { s(n) +=! X(n,d)  Y(n,d) = X(n,d) - s(n)  c(d) +=! %s }"
SHARED = {
    "of the input": (BOTH % "X(n,d) * X(n,d)", [(37, 45)]),
    "of the result": (BOTH % "Y(n,d) * s(n)", [(131, 300)]),
    "of other columns": (BOTH % "X(n,d) * Y(n,D - 1 - d)", [(261, 64)]),
    "of a map": (
        "def f(float(N,D) X, float(D) b) -> (Y, c) { Y(n,d) = tanh(X(n,d) + b(d))  c(d) +=! Y(n,d) }",
        [(37, 45), (45,)],
    ),
    "before and after": (
        """def f(float(B,L,D) X) -> (a, Y, c) { a(d) +=! X(b,l,d) / L
           top(b,l) max=! X(b,l,d)  Y(b,l,d) = exp(X(b,l,d) - top(b,l))  c(d) +=! Y(b,l,d) }""",
        [(3, 71, 72)],
    ),
}
APART = {
    "rows that need the sums": "def f(float(N,N) X) -> (s) { c(d) +=! X(n,d)  s(n) +=! X(n,d) * c(d) }",
    "another row": (BOTH % "X(n,d) * Y(N - 1 - n,d)").replace("N,D", "N,N"),
    "the transpose": (BOTH % "X(n,d) * Y(d,n)").replace("N,D", "N,N"),
}
PARTS = tc.Options(split=4)


def rows_for(backend, shape):
    """One task of a CPU takes all of a small program."""
    return (shape[0] + (1 << 20) // math.prod(shape[1:]), *shape[1:]) if backend == "cpu" else shape


def shares(function, args, backend, options=PARTS):
    return "sums the" in function.compile(*args, backend=backend, options=options).explain()


@pytest.mark.parametrize("backend", ["cpu", "simulator"])
@pytest.mark.parametrize("name", SHARED)
def test_sums_that_share_a_sweep(name, backend):
    source, (first, *rest) = SHARED[name]
    function, args = last_def(source), [random(*shape) for shape in (rows_for(backend, first), *rest)]
    assert shares(function, args, backend)
    assert_agrees(function, args, backend, PARTS)


@pytest.mark.parametrize("name", APART)
def test_sums_that_cannot(name):
    function, args = last_def(APART[name]), [random(1030, 1030)]
    assert not shares(function, args, "cpu")
    assert_agrees(function, args, "cpu", PARTS)


@pytest.mark.parametrize("backend", ["cpu", "simulator"])
@pytest.mark.parametrize(("dtype", "width"), [("float", 1001), ("bfloat16", 1024)])
def test_the_gradients_of_a_norm(dtype, width, backend):
    """Several warps share each row, and the last turn has teams with no row, whose repeated one holds an infinity."""
    function = tc.stdlib.layer_norm.grad()
    shape = rows_for(backend, (11, width))
    args = [random(*shape, dtype=dtype), random(width, dtype=dtype), random(width, dtype=dtype)]
    args.append(random(*shape[::-1], dtype=dtype).T.copy())
    args[-1][-1, 5] = np.inf
    assert shares(function, args, backend)
    with in_reverse():
        assert_agrees(function, args, backend, PARTS)


def test_a_large_norm_reads_its_input_once():
    rows, row = tc.Spec((16384, 4096), "bfloat16"), tc.Spec(4096, "bfloat16")
    launches = for_gpu(tc.stdlib.layer_norm.grad(), [rows, row, row, rows]).plan["launches"]
    assert [any(a.get("buffer") == "X" for a in launch["args"]) for launch in launches] == [True, False]


def test_columns_that_lie_along_memory_are_summed_by_themselves():
    assert not shares(last_def(BOTH % "X(n,d) * X(n,d)"), [random(1030, 1030).T], "cpu")
