"""Random quasi-affine expressions, and their meaning by brute force, which shares no code with isl or the folder."""

import operator
import random

from tc.ir import build
from tc.ir.dtypes import BOOL, I64
from tc.ir.expr import Cast, Const, Op, Select, Var, axis
from tc.ir.program import Range

OPERATORS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "mod", "neg", "abs", "lt", "le", "eq", "ne")},
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.not_,
    "div": operator.floordiv,
    "min": min,
    "max": max,
}


def evaluate(e, point):
    match e:
        case Var():
            return point[e]
        case Const(value):
            return value
        case Cast(value, dtype):
            return bool(evaluate(value, point)) if dtype is BOOL else int(evaluate(value, point))
        case Select(condition, then, otherwise):
            return evaluate(then if evaluate(condition, point) else otherwise, point)
        case Op(name, args):
            return OPERATORS[name](*(evaluate(arg, point) for arg in args))
    raise TypeError(e)


def points(ranges, conditions=(), outer=None):
    """Those of the ranges where the conditions hold, in order."""
    point = outer or {}
    if not ranges:
        return [point] * all(evaluate(condition, point) for condition in conditions)
    first, *rest = ranges
    values = range(evaluate(first.lo, point), evaluate(first.hi, point))
    return [found for value in values for found in points(rest, conditions, point | {first.index: value})]


class Draw(random.Random):
    """Two axes, an index whose range depends on them, and a scalar."""

    def __init__(self, seed):
        super().__init__(seed)
        self.i, self.j, self.scalar = (
            axis("i", self.randint(2, 6)),
            axis("j", self.randint(2, 5)),
            Var("s", I64, (-2, 4)),
        )
        self.axes = [Range.of(self.i), Range.of(self.j)]
        self.inner = Range.between("k", build.sub(self.i, self.randint(0, 3)), build.add(self.j, self.randint(0, 3)))
        self.ranges = [*self.axes, self.inner]
        self.indices = [r.index for r in self.ranges]
        self.scalars = [Range(self.scalar, build.const(-2), build.const(4))]

    def affine(self, over):
        return build.add(self.randint(-3, 3), *(build.mul(v, self.choice([-2, -1, 0, 1, 1, 2, 3])) for v in over))

    def integer(self, over, depth=2):
        kind = self.choice(["affine", "affine", "div", "mod", "min", "max", "add", "abs", "select"])
        if kind == "affine" or not depth:
            return self.affine(over)
        first = self.integer(over, depth - 1)
        if kind in ("div", "mod"):
            return build.op(kind, first, self.choice([2, 3, -2]))
        if kind == "select":
            return build.select(self.condition(over, 0), first, self.affine(over))
        return build.op(kind, first) if kind == "abs" else build.op(kind, first, self.affine(over))

    def condition(self, over, depth=1):
        kind = self.choice(["lt", "le", "le", "eq", "ne", *(["both", "either", "xor", "not"] if depth else [])])
        if kind in ("lt", "le", "eq", "ne"):
            return build.op(kind, self.integer(over, depth), self.randint(-1, 4))
        a, b = self.condition(over, depth - 1), self.condition(over, depth - 1)
        if kind in ("both", "either"):
            return getattr(build, kind)(a, b)
        return build.op(kind, a) if kind == "not" else build.op(kind, a, b)
