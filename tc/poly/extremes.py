"""The ends of the points where conditions may hold, as expressions of what is left."""

from __future__ import annotations

from collections.abc import Sequence

import islpy as isl

from tc.ir import build, walk
from tc.ir.dtypes import I64
from tc.ir.expr import Expr, Op, Select, Var
from tc.poly.model import Model
from tc.poly.translation import expression


class Points:
    """What isl cannot follow may have any value, unless it is safe to read and none of `varying` changes it."""

    def __init__(self, varying: Sequence[Var], conditions: Sequence[Expr]) -> None:
        # A clamp that stays fixed is one parameter: seen into, it would multiply the pieces of every answer.
        clamps = [e for e in walk.nodes(*conditions) if varying and _is_clamp(e) and not walk.mentions(e, varying)]
        self.model = Model(e for e in clamps if walk.is_harmless(e))
        self.points = self.model.where((), conditions)
        self.unknown = [e for e in self.model.opaque if walk.mentions(e, varying) or not walk.stays_in_bounds(e)]

    @property
    def is_exact(self) -> bool:
        return not self.unknown

    @property
    def never(self) -> bool:
        return bool(self.points.is_empty())

    def _without(self, points: isl.Set, hidden: Sequence[Expr]) -> isl.Set:
        for name in (self.model.symbols[e] for e in (*hidden, *self.unknown) if e in self.model.symbols):
            at = points.find_dim_by_name(isl.dim_type.param, name)
            points = points.project_out(isl.dim_type.param, at, 1)
        return points.coalesce()

    def interval(self, index: Var, hidden: Sequence[Var]) -> tuple[Expr, Expr]:
        """A tight `lo:hi` that holds an axis's value at all of the points. It is empty if there is none."""
        points = self._without(self.model.as_set(self.points, [index], "tile"), hidden)
        points = points.remove_unknown_divs().coalesce()  # the strides that a projection leaves make isl very slow
        given = self._without(self.model.context, (*hidden, index))
        past, before = (self.model.value(build.const(n)).intersect_params(given) for n in (0, -1))
        somewhere = points.params()
        first = points.dim_min(0).union_add(past.subtract_domain(somewhere))
        last = points.dim_max(0).union_add(before.subtract_domain(somewhere))
        lo, hi = (expression(self.model, end.coalesce(), given) for end in (first, last))
        return lo, build.add(hi, 1)

    def is_empty(self, hidden: Sequence[Var]) -> Expr:
        given = self._without(self.model.context, hidden)
        return expression(self.model, given.subtract(self._without(self.points, hidden)).coalesce(), given)


def _is_clamp(e: Expr) -> bool:
    return e.dtype is I64 and (isinstance(e, Select) or (isinstance(e, Op) and e.name in ("min", "max")))
