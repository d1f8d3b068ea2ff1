"""The ends of the points where conditions may hold, as expressions of what is left."""

from __future__ import annotations

from collections.abc import Sequence

import islpy as isl

from tc.ir import build, walk
from tc.ir.expr import Expr, Var
from tc.poly.model import Model
from tc.poly.translation import expression


class Points:
    """What isl cannot follow may have any value, unless it is safe to read and none of `varying` changes it."""

    def __init__(self, varying: Sequence[Var], conditions: Sequence[Expr]) -> None:
        self.model = Model()
        self.points = self.model.where((), conditions)
        self.unknown = [e for e in self.model.opaque if walk.mentions(e, varying) or not walk.stays_in_bounds(e)]

    @property
    def is_exact(self) -> bool:
        return not self.unknown

    def _without(self, points: isl.Set, hidden: Sequence[Expr]) -> isl.Set:
        for name in (self.model.symbols[e] for e in (*hidden, *self.unknown) if e in self.model.symbols):
            at = points.find_dim_by_name(isl.dim_type.param, name)
            points = points.project_out(isl.dim_type.param, at, 1)
        return points.coalesce()

    def extremes(self, index: Var, hidden: Sequence[Var]) -> tuple[Expr, Expr]:
        """The least and greatest value of an axis at any of the points; its last and first if there is none."""
        points = self._without(self.model.as_set(self.points, [index], "tile"), hidden)
        given = self._without(self.model.context, (*hidden, index))
        last, first = (self.model.value(build.const(n)).intersect_params(given) for n in (index.extent - 1, 0))
        ends = points.dim_min(0).union_min(last), points.dim_max(0).union_max(first)
        lo, hi = (expression(self.model, end.coalesce(), given) for end in ends)
        return lo, hi

    def is_empty(self, hidden: Sequence[Var]) -> Expr:
        given = self._without(self.model.context, hidden)
        return expression(self.model, given.subtract(self._without(self.points, hidden)).coalesce(), given)
