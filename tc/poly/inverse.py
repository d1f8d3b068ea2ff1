"""Runs a quasi-affine access backwards: from an element to the points that read it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import islpy as isl

from tc.ir import build, walk
from tc.ir.expr import Expr, Var, axis
from tc.ir.program import Range
from tc.poly.model import Model
from tc.poly.translation import expression


@dataclass(frozen=True)
class Preimage:
    """As `steps` run, `indices` take each solution once. They may take other values too, so test the conditions."""

    steps: tuple[Var, ...]
    indices: dict[Expr, Expr]


def preimage(indices: Sequence[Var], equations: Sequence[Expr]) -> Preimage | None:
    """Solves for the axes `indices`, in terms of whatever else the equations mention. `None` if nothing does."""
    model = Model()
    order = sorted(indices, key=lambda index: index.extent)  # the long ones are then decided by the short ones
    points = model.where(map(Range.of, order), equations)
    if points.is_empty():
        return None
    steps: list[Var] = []
    solved: dict[Expr, Expr] = {}
    stepping: list[Var] = []
    for index in order:
        line = _line(model, points, index, [other for other in order if other not in stepping])
        first, stride = line.dim_min(0), line.get_stride(0).to_python()
        count = _ends(isl.Set.from_pw_aff(line.dim_max(0).sub(first)))[1] // stride + 1
        if 2 * count > index.extent + 1 and count > 1:
            steps.append(index)
            solved[index] = index
        else:
            solved[index] = walk.substitute(expression(model, first.coalesce(), first.domain().params()), solved)
            if count > 1:
                steps.append(axis(index.name, count))
                solved[index] = build.add(solved[index], build.mul(steps[-1], stride))
        if count > 1:
            stepping.append(index)
    return Preimage(tuple(steps), solved)


def hull(ranges: Sequence[Range], conditions: Sequence[Expr], values: Sequence[Expr]) -> list[tuple[int, int]] | None:
    """The least and greatest of each value where the conditions hold. `None` if they never do."""
    model = Model()
    functions = [model.value(value) for value in values]
    points = model.where(ranges, conditions)
    if points.is_empty():
        return None
    return [_ends(isl.Set.from_pw_aff(function.intersect_params(points))) for function in functions]


def somewhere(indices: Sequence[Var], conditions: Sequence[Expr]) -> Expr:
    """Whether the conditions hold at any point of the axes `indices`, in terms of whatever else they mention."""
    model = Model()
    points = model.as_set(model.where(map(Range.of, indices), conditions), indices, "S").params().coalesce()
    given = model.as_set(model.context, indices, "S").params()
    return build.TRUE if given.is_subset(points) else expression(model, points.gist(given), given)


def essential(ranges: Sequence[Range], conditions: Sequence[Expr]) -> list[Expr]:
    """The conditions, without those that the ranges and the others imply."""
    model, kept = Model(), list(dict.fromkeys(conditions))
    for condition in reversed(kept.copy()):
        holds, others = model.condition(condition), [other for other in kept if other is not condition]
        if model.where(ranges, others).is_subset(holds):
            kept = others
    return kept


def _line(model: Model, points: isl.Set, index: Var, unknown: Sequence[Var]) -> isl.Set:
    """The values of `index`, for any values of the others in `unknown`."""
    others = [other for other in unknown if other is not index]
    return model.as_set(points, [index, *others], "S").project_out(isl.dim_type.set, 1, len(others)).coalesce()


def _ends(line: isl.Set) -> tuple[int, int]:
    line = line.project_out(isl.dim_type.param, 0, line.dim(isl.dim_type.param))
    return int(line.dim_min_val(0).to_str()), int(line.dim_max_val(0).to_str())
