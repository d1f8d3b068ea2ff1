"""Equal kernels share one lowering, and kernels that are nearly equal do not."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pytest

import tc
from tc.analysis.structure import Structure
from tc.ir import build
from tc.ir.dtypes import F32
from tc.ir.expr import Tensor, axis
from tc.ir.program import Map
from tc.schedule import devices
from tests.agreement import assert_agrees, last_def, random

X, Y = random(64, 96), random(96, 64).reshape(64, 96).copy()
ROWS = random(64, dtype="int32", below=64)
TWO = "float(M, N) A, float(M, N) B"


def pair(first, second, parameters=TWO):
    return f"def f({parameters}) -> (P, Q) {{\n{first}\n{second}\n}}"


DOUBLE = pair("P(m, n) = 2 * A(m, n)", "Q(m, n) = 2 * B(m, n)")
SUMS = pair("P +=! A(m, n)", "Q +=! B(m, n)")
GATHERS = pair("P(m, n) = A(I(m), n)", "Q(m, n) = B(J(m), n)", f"{TWO}, int32(M) I, int32(M) J")
PRODUCTS = pair("P(m, k) +=! A(m, n) * B(k, n)", "Q(m, k) +=! C(m, n) * D(k, n)", f"{TWO}, T(M, N) C, T(M, N) D")
PRODUCTS = PRODUCTS.replace("float(", "T(").replace("def f", "def f<T>")
FOUR = "def f(float(N) A, float(N) B, float(N) C, float(N) D) -> (P, Q, R, S) {"
FOUR += "P(n) = A(n) + 1\nQ(n) = B(n) + 1\nR(n) = C(n) + 1\nS(n) = D(n) + 1 }"

EQUAL = {
    "maps": (DOUBLE, [X, Y]),
    "split sums": (SUMS, [random(700, 900), random(900, 700).reshape(700, 900)]),
    "checked reads": (GATHERS, [X, Y, ROWS, ROWS[::-1].copy()]),
    "scalars": (pair("P(m, n) = a * A(m, n)", "Q(m, n) = b * B(m, n)", f"{TWO}, float a, float b"), [X, Y, 2.0, 3.0]),
    "products": (PRODUCTS, [X, Y, Y + 1, X + 1]),
    "four that merge": (FOUR, [X[n].copy() for n in range(4)]),
}
NEAR = {
    "strides": (DOUBLE, [X, random(96, 64).T]),
    "alignment": (DOUBLE, [X, random(64 * 96 + 1)[1:].reshape(64, 96)]),
    "constant": (DOUBLE.replace("2 * B", "3 * B"), [X, Y]),
    "sign of zero": (pair("P(m, n) = A(m, n) / 0.0", "Q(m, n) = B(m, n) / -0.0"), [X, Y]),
    "operator": (SUMS.replace("Q +=!", "Q max=!"), [X, Y]),
    "type": (DOUBLE.replace("float(M, N) B", "double(M, N) B"), [X, Y.astype(np.float64)]),
    "order of subscripts": (pair("P(m, n) = 2 * A(m, n)", "Q(m, n) = 2 * B(n, m)"), [random(9, 9), random(9, 9) + 1]),
    "one operand twice": (
        pair("P(m, n) = A(m, n) - A(n, m)", "Q(m, n) = B(m, n) - C(n, m)", f"{TWO}, float(M, N) C"),
        [random(9, 9), random(9, 9) * 2, random(9, 9) * 3],
    ),
    "one scalar twice": (
        pair("P(m, n) = a * A(m, n) + a", "Q(m, n) = a * B(m, n) + b", f"{TWO}, float a, float b"),
        [X, Y, 2.0, 3.0],
    ),
    "in place": (
        "def f(float(M, N) A, inout float(M, N) B) -> (P) { P(m, n) = 2 * A(m, n)\nB(m, n) = 2 * B(m, n) }",
        [X, Y],
    ),
    "updated later": (
        "def f(float(M, N) A, inout float(M, N) B) -> (P, Q) { P(m) +=! A(m, n)\nQ(m) +=! B(m, n)\nB(0, 0) = Q(1) }",
        [X, Y],
    ),
}


@pytest.fixture
def lowered(monkeypatch, tmp_path):
    """The kernels that reach a mapping."""
    monkeypatch.setenv("TC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tc.Executable, "build", lambda *args: None)
    kernels, choose = [], devices.choose

    def recording(kernel, *args, **named):
        kernels.append(kernel)
        return choose(kernel, *args, **named)

    monkeypatch.setattr(devices, "choose", recording)
    return kernels


def without_names(plan):
    """A copy that is merged with another kernel keeps the names of the kernel that it was lowered for."""
    return plan | {"source": re.sub(r"//.*|\b[A-Za-z_]\w*", "", plan["source"])}


def counts(source, arguments, lowered, monkeypatch, **settings):
    """Of the kernels lowered with sharing and without, which must give one plan."""
    found, plans = [], []
    for disabled in ("", "share_kernels"):
        monkeypatch.setenv("TC_DISABLE", disabled)
        lowered.clear()
        plans.append(without_names(last_def(source).compile(*arguments, **settings).plan))
        found.append(len(lowered))
    assert plans[0] == plans[1]
    return found


TARGETS = {"cpu": {"backend": "cpu"}, "cuda": {"backend": "cuda", "arch": "sm_90"}}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", [*EQUAL, *NEAR])
def test_only_equal_kernels_share(name, target, lowered, monkeypatch):
    shared, separate = counts(*(EQUAL | NEAR)[name], lowered, monkeypatch, **TARGETS[target])
    assert separate >= 2
    assert shared < separate if name in EQUAL else shared == separate


def test_each_launch_has_its_own_tensor_maps(lowered, monkeypatch):
    specs = [tc.Spec((1024, 1024), "float16")] * 4
    settings = TARGETS["cuda"] | {"options": tc.Options(wgmma=True)}
    assert counts(PRODUCTS, specs, lowered, monkeypatch, **settings) == [1, 2]
    second = last_def(PRODUCTS).compile(*specs, **settings).plan["launches"][1]
    assert {arg["tensor_map"]["buffer"] for arg in second["args"] if "tensor_map" in arg} >= {"C", "D"}


@pytest.mark.parametrize("backend", ["cpu", "simulator"])
@pytest.mark.parametrize("name", ["split sums", "scalars", "four that merge"])
def test_each_launch_gets_its_own_values(name, backend):
    source, arguments = EQUAL[name]
    assert_agrees(last_def(source), arguments, backend)


@pytest.mark.parametrize("backend", ["cpu", "simulator"])
def test_a_failed_check_names_its_own_line(backend):
    with pytest.raises(tc.BoundsError, match=r":3:.*axis 0 of B"):
        last_def(GATHERS)(X, Y, ROWS, ROWS + 64, backend=backend)


def test_a_new_field_is_part_of_the_key():
    @dataclass(frozen=True, eq=False)
    class Flagged(Map):
        flags: tuple = ()

    i = axis("i", 4)
    plain = Flagged(Tensor("Y", F32, (4,)), (i,), build.const(0, F32), None)
    flags = [(), (0,), (False,), (0.0,), (-0.0,), (i,), (axis("i", 4),), (plain.target,), ({i: 1},), (frozenset([i]),)]
    assert len({Structure(replace(plain, flags=f)).key for f in flags}) == len(flags)
    assert Structure(plain).key == Structure(replace(plain, target=Tensor("Z", F32, (4,)))).key
