"""Builds loop nests from iteration domains, through isl's schedule trees and its AST generator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import islpy as isl

from tc.ir import build, walk
from tc.ir.dtypes import BOOL, I64
from tc.ir.expr import Expr, Var
from tc.ir.program import Range
from tc.loops import For, If, Instruction
from tc.poly.model import Model

Body = Callable[[Sequence[Expr]], Sequence[Instruction]]  # the code for one point, given its coordinates

# islpy's stubs misname some members of these, and have the getters return plain integers.
_NODE: Any = isl.ast_node_type
_EXPR: Any = isl.ast_expr_type
_OP: Any = isl.ast_expr_op_type
_BINARY = {
    _OP.add: "add",
    _OP.sub: "sub",
    _OP.mul: "mul",
    _OP.min: "min",
    _OP.max: "max",
    _OP.eq: "eq",
    _OP.lt: "lt",
    _OP.le: "le",
    _OP.gt: "gt",
    _OP.ge: "ge",
    **dict.fromkeys((_OP.div, _OP.fdiv_q, _OP.pdiv_q), "div"),
    **dict.fromkeys((_OP.pdiv_r, _OP.zdiv_r), "mod"),
}


def is_affine(e: Expr, indices: Sequence[Var]) -> bool:
    """Whether isl can follow how an expression with no `Load` depends on the indices."""
    model = Model()
    model.value(e)
    return not walk.has_checks(e) and set(indices).isdisjoint(walk.variables(*model.opaque))


def scan(ranges: Sequence[Range], conditions: Sequence[Expr], body: Body) -> list[Instruction]:
    """Loops that visit, in order, the points of `ranges` where `conditions` hold. All of these are affine."""
    model = Model()
    indices = [r.index for r in ranges]
    domain = model.as_set(model.where(ranges, conditions), indices, "point")
    order = isl.MultiUnionPwAff.from_union_map(
        isl.UnionMap.from_map(domain.identity().reset_tuple_id(isl.dim_type.out))
    )
    if domain.is_empty():
        return []
    band = isl.Schedule.from_domain(domain.to_union_set()).insert_partial_schedule(order).get_root().child(0)
    for member in range(len(indices)):  # one copy of the body, however many pieces the domain has
        band = band.band_member_set_ast_loop_type(member, isl.ast_loop_type.atomic)
    given = model.as_set(model.context, indices, "point").params()
    tree = isl.AstBuild.from_context(given).node_from_schedule(band.get_schedule())
    return list(Translation(_names(model), indices, body).node(tree))


def expression(model: Model, value: isl.PwAff | isl.Set, given: isl.Set) -> Expr:
    """A function of the model's symbols, or a condition on them, wherever they lie in `given`."""
    builder = isl.AstBuild.from_context(given)
    tree = builder.expr_from_set(value) if isinstance(value, isl.Set) else builder.expr_from_pw_aff(value)
    result = Translation(_names(model), (), lambda point: ()).expr(tree)
    return build.cast(result, BOOL) if isinstance(value, isl.Set) else result


def _names(model: Model) -> dict[str, Expr]:
    return {name: build.cast(symbol, I64) for symbol, name in model.symbols.items()}


class Translation:
    def __init__(self, names: dict[str, Expr], indices: Sequence[Var], body: Body) -> None:
        self.names, self.indices, self.body = names, indices, body

    def node(self, node: isl.AstNode) -> Iterator[Instruction]:
        match node.get_type():
            case _NODE.block:
                children = node.block_get_children()
                for n in range(children.n_ast_node()):
                    yield from self.node(children.get_at(n))
            case _NODE.for_:
                yield self._loop(node)
            case _NODE.if_:
                otherwise = tuple(self.node(node.if_get_else_node())) if node.if_has_else_node() else ()
                yield If(self.expr(node.if_get_cond()), tuple(self.node(node.if_get_then_node())), otherwise)
            case _:
                call = node.user_get_expr()
                yield from self.body([self.expr(call.get_op_arg(n + 1)) for n in range(len(self.indices))])

    def _loop(self, node: isl.AstNode) -> For:
        iterator, test = node.for_get_iterator().get_id().get_name(), node.for_get_cond()
        lo, last = self.expr(node.for_get_init()), self.expr(test.get_op_arg(1))
        hi = last if test.get_op_type() == _OP.lt else build.add(last, 1)
        index = Var(self.indices[int(iterator[1:])].name, I64, (lo.bounds[0], hi.bounds[1]))
        self.names[iterator] = index
        return For(index, lo, hi, node.for_get_inc().get_val().to_python(), tuple(self.node(node.for_get_body())))

    def expr(self, e: isl.AstExpr) -> Expr:
        if e.get_type() == _EXPR.id:
            return self.names[e.get_id().get_name()]
        if e.get_type() == _EXPR.int:
            return build.const(int(e.get_val().to_str()))
        op, args = e.get_op_type(), [self.expr(e.get_op_arg(n)) for n in range(e.get_op_n_arg())]
        if op in _BINARY:
            return functools.reduce(functools.partial(build.op, _BINARY[op]), args)
        if op in (_OP.and_, _OP.and_then):
            return build.both(*args)
        if op in (_OP.or_, _OP.or_else):
            return build.either(*args)
        return build.op("neg", *args) if op == _OP.minus else build.select(*args)
