"""Builds loop nests from iteration domains, through isl's schedule trees and its AST generator."""

from __future__ import annotations

from collections.abc import Sequence

import islpy as isl

from tc.ir.expr import Expr
from tc.ir.program import Range
from tc.loops import Instruction
from tc.poly.model import Model
from tc.poly.translation import Body, Translation


def scan(ranges: Sequence[Range], conditions: Sequence[Expr], body: Body) -> list[Instruction]:
    """Loops that visit, in order, the points of `ranges` where `conditions` hold. All of these are affine."""
    model = Model()
    indices = [r.index for r in ranges]
    domain = model.as_set(model.where(ranges, conditions), indices, "point")
    if domain.is_empty():
        return []
    order = isl.MultiUnionPwAff.from_union_map(
        isl.UnionMap.from_map(domain.identity().reset_tuple_id(isl.dim_type.out))
    )
    band = isl.Schedule.from_domain(domain.to_union_set()).insert_partial_schedule(order).get_root().child(0)
    for member in range(len(indices)):  # one copy of the body, however many pieces the domain has
        band = band.band_member_set_ast_loop_type(member, isl.ast_loop_type.atomic)
    given = model.as_set(model.context, indices, "point").params()
    tree = isl.AstBuild.from_context(given).node_from_schedule(band.get_schedule())
    return list(Translation(model, indices, body).node(tree))
