"""Follows the elements that a guard sets to 0 or an infinity through the statements that use them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tc.analysis import bounds, costs
from tc.ir import walk
from tc.ir.dtypes import BOOL
from tc.ir.expr import Cast, Const, Expr, Load, Op, Select, Tensor, Var
from tc.ir.factors import is_positive
from tc.ir.program import Map, Reduce, identity

# What an element needs if it is not to be 0, -inf or inf. `None` for one that always is.
_Live = tuple[Expr, ...] | None
_MOST_CONDITIONS = 8


class Masks:
    def __init__(self) -> None:
        self.known: dict[tuple[Tensor, float], tuple[Sequence[Var], tuple[Expr, ...]]] = {}
        self.masked: set[Tensor] = set()

    def learn(self, statement: Map) -> None:
        for neutral, conditions in self._of(statement.value).items():
            if conditions:
                self.known[statement.target, neutral] = statement.axes, conditions
                self.masked.add(statement.target)

    def live(self, statement: Reduce) -> list[Expr]:
        """Conditions on indices and integer data, outside which its terms may be left out."""
        neutral = identity(statement.op, statement.value.dtype)
        found = list(filter(bounds.is_positional, self._unless_neutral(statement.value, neutral)))
        if statement.op == "add" or (neutral.dtype.is_float and math.isinf(neutral.value)):
            return found
        return [c for c in found if c in bounds.guarded(statement.value, neutral)[0]]

    def _unless_neutral(self, term: Expr, neutral: Const) -> list[Expr]:
        own = bounds.guarded(term, neutral)[0]
        if term.checked:  # only what a guard keeps from being evaluated may be skipped
            return own[: next((n for n, guard in enumerate(own) if guard.checked), len(own))]
        return list(dict.fromkeys([*own, *(self._of(term).get(neutral.value) or ())]))

    def _of(self, root: Expr) -> Mapping[float, _Live]:
        nodes = list(costs.data_nodes(root))
        if self.masked.isdisjoint(walk.tensors(root)) and not any(isinstance(node, Select) for node in nodes):
            return {}
        found: dict[tuple[Expr, float], _Live] = {}
        for node in nodes:
            for neutral in (0, -math.inf, math.inf):
                live = self._step(node, neutral, found)
                found[node, neutral] = live and tuple(dict.fromkeys(live))[:_MOST_CONDITIONS]
        return {neutral: found[root, neutral] for neutral in (0, -math.inf, math.inf)}

    def _step(self, node: Expr, neutral: float, found: Mapping[tuple[Expr, float], _Live]) -> _Live:
        match node:
            case Const(value):
                return None if value == neutral else ()
            case Load(tensor, subscripts) if (tensor, neutral) in self.known:
                axes, conditions = self.known[tensor, neutral]
                return tuple(walk.rewrite_all(conditions, given=dict(zip(axes, subscripts))))
            case Select(condition, then, otherwise):
                a, b = found[then, neutral], found[otherwise, neutral]
                if (a is None) == (b is None):
                    return _either(a, b)
                guards = bounds.conjuncts(condition if b is None else bounds.negation(condition))
                return (*filter(bounds.is_positional, guards), *(a or b or ()))
            case Cast() if neutral and node.dtype.is_float8:
                return ()  # infinity saturates
            case Cast(value) if value.dtype is not BOOL and (neutral == 0 or value.dtype.is_float):
                return found[value, neutral]
            case Op("add" | "sub", (a, b)) if neutral == 0:
                return _either(found[a, 0], found[b, 0])
            case Op("add" | "sub" as name, (a, b)):
                return _both(found[a, neutral], found[b, neutral if name == "add" else -neutral])
            case Op("neg", (a,)):
                return found[a, -neutral]
            case Op("exp" | "exp2" | "exp10", (a,)) if neutral == 0:
                return found[a, -math.inf]
            case Op("mul", (a, b)) if neutral == 0:
                return _both(found[a, 0], found[b, 0])
            case Op("mul" | "div", (a, b)) if neutral == 0 or is_positive(b):
                return found[a, neutral]
            case Op("mul", (a, b)) if is_positive(a):
                return found[b, neutral]
        return ()


def _both(a: _Live, b: _Live) -> _Live:
    """For a value that is neutral if either operand is. A constant operand is no mask, and a NaN passes through it."""
    return (*(a or ()), *(b or ()))


def _either(a: _Live, b: _Live) -> _Live:
    """For a value that is neutral if both operands are."""
    return b if a is None else a if b is None else tuple(c for c in a if c in b)
