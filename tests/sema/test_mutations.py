"""Whatever is done to a program's text, the result is a `tc.Error` or a program that runs and inlines faithfully.

TC_FUZZ_MUTATIONS sets how many sources are tried, and TC_FUZZ_SEED which.
"""

import os
import random
import re
import warnings
from collections import Counter

import numpy as np

import tc
from tc import sema
from tc.ir.arguments import ArrayArgument, NumberArgument
from tc.ir.dtypes import F32, I32
from tc.ir.program import Call, Loop, Map
from tests.sema import test_values

HEADER = "def f(float(N) X, float(R, C) M, int32(N) ids, int n) -> (O) "
IDS = np.int32([1, 0, 2, 2, 1])
BODIES = [
    *test_values.ON_A_VECTOR,
    *test_values.ON_A_MATRIX,
    "O = X  O(ids(i)) += X(i)",
    "O(i) +=! twice(X(p)) where i in 0:N - 1, p in ids(i):ids(i + 1)",
    "O(i) = inner(X(n * i:n * i + 2), M(*, n))",
    "O(r, j) = softmax(matmul(M(r, c), T(c, j))) where T = M(*, 0:R)",
    "O = X  for t in 0:n { O(n + i) = M(t, i) }",
    "O(i) = i + n < N ? X(i + n) : float(uint32(ids(i)) >> 1) where i in 0:N",
    "O = X  for t in N - 1:0:-2 while O(t) > 0 && t != n { O(t - 1) += O(t) }",
    "O = M  O(r, c) = X(c) where r in 0:R, c in 0:r + 1",
    "O = X  O(p) += M(r, c) * X(p) where p in ids(r):ids(r + 1)",
    "O +=! M(r, c) where r in 0:R, c in 0:r + 1",
    "O(r, k) argsort=! M(r, c) * sign(X(c)) where k in 0:2",
    "O(i) = X(i) * uniform(n, i) + normal(7, ids(i), i)",
    "Z(k) +=! X(i) * exp(-2j * pi * k * i / N) where k in 0:N  O(k) = conj(Z(k)) / complex(X(k), 2)",
    "Z(i) = complex64(X(i)) + 1j  O *=! sqrt(Z(i))",
    "T(i) = float8_e4m3fn(X(i) * 100)  O(i) = float(T(i)) + float8_e5m2(X(i))",
]
DEFS = dict(re.findall(r"(?m)^(?=def (\w+))(.*)", test_values.LIBRARY))
TOKEN = re.compile(r"\s+|(?:argsort|(?:arg)?m(?:in|ax))=!?|[+*]=!?|\w+(?:\.\d+)?|\.\.\.|->|[<>=!]=|&&|\|\||<<|>>|.")
FAMILIES = [
    family.split()
    for family in (
        "= += +=! *= *=! min= min=! max= max=! argmax=! argmin=! argsort=!",
        "+ - * / % << >> & | ^ < <= > == != && ||",
        "i j k r c t n N R C 0 1 2 3 7 -1 (i+1) (n*i) X.0 ids(i)",
        "0 1 2 3 n N 0.5 2j pi true inf * ... 0:2 X(i) 4294967295 9223372036854775807",
        "X M S T ids relu softmax inner mv both twice on bump max sqrt popcount wide sign real conj arg abs uniform",
        "float half double bfloat16 int int8 uint8 uint32 int64 uint64 bool complex64 complex128 float8_e5m2",
    )
]
NOISE = [
    *"(){},:;?!~#.[_\n\x00\u2212\u00e9",
    "where",
    "while",
    "in",
    "for",
    "def",
    "inout",
    "exists",
    "require",
    "->",
    "<=>",
]
MOST_POINTS = 100_000


def mutated(rng):
    body = rng.choice(BODIES)
    if rng.random() < 0.2:
        body += "  " + rng.choice(BODIES)
    defs = [text for name, text in DEFS.items() if re.search(rf"\b{name}\b", body)]
    parts = [TOKEN.findall(text) for text in (*defs, HEADER, f"{{ {body} }}")]
    for _ in range(rng.choice((0, 1, 1, 1, 2, 3))):
        tokens = parts[-1] if rng.random() < 0.85 else rng.choice(parts)
        at = rng.randrange(len(tokens))
        kin = [(n, family) for n, token in enumerate(tokens) for family in FAMILIES if token in family]
        how = rng.random()
        if how < 0.8 and kin:
            at, family = rng.choice(kin)
            tokens[at] = rng.choice(family)
        elif how < 0.87:
            tokens[at : at + rng.randrange(1, 4)] = [" "]
        elif how < 0.94:
            tokens.insert(at, rng.choice(NOISE))
        else:
            tokens[at:at] = tokens[rng.randrange(len(tokens)) :][:5]
    return "\n".join("".join(tokens) for tokens in parts)


def points(body):
    """An upper bound on the work, since one changed digit can ask for terabytes."""
    total = 0
    for node in body:
        ranges = [node.range] if isinstance(node, Loop) else () if isinstance(node, Map | Call) else node.ranges
        lengths = [max(1, r.hi.bounds[1] - r.lo.bounds[0]) for r in ranges if r.constant or isinstance(node, Loop)]
        if isinstance(node, Loop):
            total += 100 * (8 if 1 << 30 < lengths[0] < 1 << 32 else lengths[0]) * points(node.body)
        else:
            inner = points(node.callee.body) if isinstance(node, Call) else 1
            total += inner * np.prod([*lengths, *(max(1, a.extent) for a in node.axes)], dtype=float)
    return total


def drawn_arguments(rng):
    length, rows, columns = rng.choice([(5, 2, 3)] * 4 + [(1, 1, 1), (0, 0, 3), (3, 1, 3), (2, 2, 0)])
    vector, matrix = test_values.X[:length], test_values.M[:rows, :columns]
    return {"X": vector, "M": matrix, "ids": IDS[:length], "n": rng.choice((0, 1, 2, 2))}


def outcome(text, arguments):
    module = sema.define(text, "mutant.tc")
    if "f" not in module.definitions:
        return "not run"
    specs = {name: ArrayArgument(I32 if name == "ids" else F32, np.shape(a)) for name, a in arguments.items()}
    program = sema.check(module.definitions["f"], specs | {"n": NumberArgument(arguments["n"])}).program
    has_long_range = re.search(r"(?s)\b(for|where)\b.*(\d{10}|<<)", text)
    if points(program.body) > MOST_POINTS or has_long_range:
        return "not run"
    function = tc.define(text).f
    if any(parameter.inout for parameter in module.definitions["f"].parameters):
        return "not run"
    got = function(**arguments, backend="reference")
    inlined = function.inlined(**arguments)
    try:
        flat = tc.define(inlined).f
        again = flat(**{name: arguments[name] for name in flat.parameters}, backend="reference")
    except tc.Error as error:
        raise AssertionError(f"the inlined text is refused:\n{inlined}") from error
    for a, b in zip(*(x if isinstance(x, tuple) else () if x is None else (x,) for x in (got, again)), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), inlined
        np.testing.assert_allclose(a.astype(complex), b.astype(complex), rtol=1e-5, err_msg=inlined)
    return "ran"


def test_mutated_sources():
    count, seed = int(os.environ.get("TC_FUZZ_MUTATIONS", 300)), int(os.environ.get("TC_FUZZ_SEED", 0))
    outcomes, faults = Counter(), []
    for n in range(count):
        rng = random.Random(f"{seed}/{n}")
        text, arguments = mutated(rng), drawn_arguments(rng)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", tc.TCWarning)
                outcomes[outcome(text, arguments)] += 1
        except (tc.CompileError, tc.ArgumentError, tc.BoundsError) as error:
            outcomes[type(error).__name__] += 1
        except Exception as error:
            faults.append(f"mutant {n}: {error!r:.400}\n{text}")
    print(dict(outcomes))
    assert not faults, "\n\n".join(faults)
    assert outcomes["ran"] > count // 10
    assert outcomes["CompileError"] > count // 10
