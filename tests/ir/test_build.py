"""Folding never changes a value, and bounds always hold it."""

import operator
import random

from tc.ir import build, walk
from tc.ir.dtypes import F32, I32, I64
from tc.ir.expr import Cast, Const, Op, Var, axis

PYTHON = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "eq", "ne")},
    "div": lambda a, b: b and a // b,
    "mod": lambda a, b: b and a % b,
    "min": min,
    "max": max,
}
ARITHMETIC = ["add", "add", "sub", "mul", "div", "mod", "min", "max"]


def evaluate(root, values):
    done = dict(values)
    for node in walk.nodes(root, stop=values):
        operands = [done[child] for child in node.children]
        result = node.value if isinstance(node, Const) else operands[0] if isinstance(node, Cast) else None
        done[node] = build.const(PYTHON[node.name](*operands) if result is None else result, node.dtype).value
        assert node.bounds[0] <= done[node] <= node.bounds[1]
    return done[root]


def unfolded(rng, variables, depth):
    if depth == 0:
        return rng.choice(variables)
    name = rng.choice(ARITHMETIC)
    by_constant = rng.random() < (0.9 if name in ("mul", "div", "mod") else 0.3)
    constant = build.const(rng.choice([-4, -1, 0, 1, 2, 3, 4, 6, 8, 12, 64, 2**30]), variables[0].dtype)
    right = constant if by_constant else unfolded(rng, variables, rng.randrange(depth))
    return Op(name, (unfolded(rng, variables, depth - 1), right))


def folded(root):
    done = {}
    for node in walk.nodes(root):
        done[node] = build.remake(node, [done[child] for child in node.children])
    return done[root]


def test_folding_keeps_values():
    rng = random.Random(0)
    for _ in range(3000):
        dtype = rng.choice([I64, I64, I32])
        variables = [Var("v", dtype, within) for within in ((0, 4), (0, 100), (-7, 9))]
        raw = unfolded(rng, variables, rng.randrange(1, 6))
        raw = Op(rng.choice(["lt", "le", "eq"]), (raw, variables[2])) if rng.random() < 0.2 else Cast(raw, I64)
        simple = folded(raw)
        for _ in range(6):
            values = {v: rng.randint(*v.bounds) for v in variables}
            assert evaluate(simple, values) == evaluate(raw, values)


def test_the_lanes_of_a_vector_share_their_row():
    run = axis("run", 1000)
    row, column = build.unflatten(build.add(build.mul(run, 4), 3), [250, 16])
    assert row is build.div(run, 4)
    assert column is build.add(build.mul(build.mod(run, 4), 4), 3)


def test_zeros_of_either_sign_are_different_constants():
    assert build.const(0.0, F32) is not build.const(-0.0, F32)
    assert build.const(float("nan"), F32) is build.const(float("nan"), F32)


def test_a_long_chain_needs_no_recursion():
    x, y = Var("x", F32), Var("y", F32)
    assert walk.variables(walk.substitute(build.add(*[x] * 20_000), {x: y})) == [y]
