"""isl's syntax trees as expressions and loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import islpy as isl

from tc.ir import build
from tc.ir.dtypes import BOOL, I64
from tc.ir.expr import Expr, Var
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


def expression(model: Model, value: isl.PwAff | isl.Set, given: isl.Set) -> Expr:
    """A function of the model's symbols, or a condition on them, wherever they lie in `given`."""
    builder = isl.AstBuild.from_context(given)
    tree = builder.expr_from_set(value) if isinstance(value, isl.Set) else builder.expr_from_pw_aff(value)
    result = Translation(model).expr(tree)
    return build.cast(result, BOOL) if isinstance(value, isl.Set) else result


class Translation:
    def __init__(self, model: Model, indices: Sequence[Var] = (), body: Body = lambda point: ()) -> None:
        self.names: dict[str, Expr] = {name: build.cast(symbol, I64) for symbol, name in model.symbols.items()}
        self.indices, self.body = indices, body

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
