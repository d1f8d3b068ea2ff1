"""The spellings of a softmax's weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tc.analysis.contraction import Contraction, unwidened
from tc.ir import build, walk
from tc.ir.expr import Const, Expr, Load, Op, Select
from tc.ir.factors import factors_of, product_of
from tc.ir.program import Reduce
from tc.schedule.masking import is_positive


@dataclass(frozen=True)
class Exponential:
    node: Expr  # equals `exp((x - top) * sharpness)`
    sharpness: Expr


def _below(x: Expr, top: Reduce) -> Expr:
    return build.sub(x, top.element)


def _sharpness(node: Expr, difference: Expr) -> Expr | None:
    """The positive constant `c` for which `node` is `exp(difference * c)`."""
    if not isinstance(node, Op) or node.name not in ("exp", "exp2"):
        return None
    factors = factors_of(node.args[0])
    if ("mul", difference) not in factors:
        return None
    factors.remove(("mul", difference))
    if node.name == "exp2":
        factors.append(("mul", build.const(math.log(2), node.dtype)))
    return product_of(factors, node) if all(is_positive(e) for _, e in factors) else None


def exponential_of(top: Reduce, terms: Sequence[Expr]) -> Exponential | None:
    """The first weight in `terms` whose maximum is `top`."""
    difference = _below(top.value, top)
    found = (Exponential(node, c) for node in walk.nodes(*terms) if (c := _sharpness(node, difference)) is not None)
    return next(found, None)


def with_mask_inside(statement: Reduce, top: Reduce, scores: Contraction) -> Reduce:
    """Where `top` is over `live ? x : -inf`, turns `live ? exp(x - top) * v : 0` into a weight of that, times `v`."""
    masked = top.value
    if not isinstance(masked, Select) or masked.otherwise is not build.const(-math.inf, masked.dtype):
        return statement
    if statement.op != "add" or not _holds_in_every_row(masked.condition, scores):
        return statement  # a row with nothing live would give NaN instead of 0
    bare, whole = _below(masked.then, top), _below(masked, top)

    def unguarded(e: Expr) -> Expr:
        if not isinstance(e, Select) or e.condition is not masked.condition:
            return e
        has_weight = any(name == "mul" and _sharpness(f, bare) is not None for name, f in factors_of(e.then))
        if not has_weight or e.otherwise is not build.const(0, e.dtype):
            return e
        others = [(name, f) for name, f in factors_of(e.then) if _sharpness(f, bare) is None]
        # A divisor may well be 0 where it is masked, unless it is the same all along the row.
        divides = any(name == "div" and walk.mentions(f, scores.columns) for name, f in others)
        plain = all(isinstance(unwidened(f), Load | Const) and walk.stays_in_bounds(f) for _, f in others)
        return walk.substitute(e.then, {bare: whole}) if plain and not divides and not walk.has_checks(e) else e

    factors = [(name, unguarded(e) if name == "mul" else e) for name, e in factors_of(statement.value)]
    if factors == factors_of(statement.value):
        return statement
    return replace(statement, value=product_of(factors, statement.value))


def _holds_in_every_row(condition: Expr, scores: Contraction) -> bool:
    """Whether it holds in the first column, in the last, or on the diagonal."""
    if len(scores.columns) != 1:
        return False
    (column,) = scores.columns
    diagonals = [row for row in scores.rows if row.extent <= column.extent]
    places = [build.const(0), build.const(column.extent - 1), *diagonals]
    return any(walk.substitute(condition, {column: place}) is build.TRUE for place in places)
