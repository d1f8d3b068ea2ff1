"""Forward mode: follows each statement with one for its tangent. All calculus and all ties are settled here.

A tangent's value is linear. It is made of reads of tangents, sums, negations, casts, selects, products with and
quotients by primal values, and `derivatives.strong_zero`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tc.autodiff import derivatives, flow, reducers
from tc.autodiff.adjoint import Writer
from tc.autodiff.derivatives import plus
from tc.ir import build, walk
from tc.ir.expr import Cast, Expr, Load, Op, Select, Tensor, axes_for
from tc.ir.program import Carry, Loop, Map, Node, Reduce, Statement, continued, steps


@dataclass(frozen=True)
class Linearized:
    body: list[Node]  # the primal statements and the tangent ones, in order
    tangents: dict[Tensor, Tensor]  # of the values that lie between an input and an output


def linearize(body: Sequence[Node], inputs: Mapping[Tensor, Tensor], outputs: Iterable[Tensor]) -> Linearized:
    """`inputs` has the tangent of each value that varies."""
    state = _Linearizer(flow.active(body, inputs, outputs), dict(inputs))
    return Linearized(state.region(body), state.tangents)


def _tangent_for(tensor: Tensor) -> Tensor:
    return replace(tensor, name=f"d{tensor.name}")


@dataclass
class _Linearizer:
    active: set[Tensor]
    tangents: dict[Tensor, Tensor]
    reductions: dict[Tensor, Reduce] = field(default_factory=dict)
    tie_counts: dict[Tensor, Tensor] = field(default_factory=dict)

    def region(self, body: Iterable[Node]) -> list[Node]:
        made: list[Node] = []
        for step in steps(body):
            writer = Writer(replace(step.origin, name=""), made)
            if isinstance(step, Loop):
                made.append(self._loop(writer, step))
                continue
            made.append(step)
            if isinstance(step, Reduce):
                self.reductions[step.target] = step
            if step.target in self.active:
                tangent = self._statement(writer, step)
                name = step.origin.name and f"d{step.origin.name}"
                made.append(replace(tangent, origin=replace(step.origin, name=name)))
                self.tangents[step.target] = tangent.target
        return made

    def _whole(self, writer: Writer, tensor: Tensor) -> Tensor:
        return self.tangents.get(tensor) or writer.zeros(f"d{tensor.name}", tensor.dtype, tensor.shape)

    def _loop(self, before: Writer, loop: Loop) -> Loop:
        varying = [carry for carry in loop.carries if carry.current in self.active or carry.final in self.active]
        self.tangents.update({t: _tangent_for(t) for carry in varying for t in (carry.current, carry.final)})
        inside = Writer(before.origin, self.region(loop.body))
        added = [
            Carry(
                self._whole(before, c.initial),
                self.tangents[c.current],
                self._whole(inside, c.next),
                self.tangents[c.final],
            )
            for c in varying
        ]
        return replace(loop, carries=(*loop.carries, *added), body=tuple(inside.body))

    def _statement(self, writer: Writer, statement: Statement) -> Statement:
        target, value = _tangent_for(statement.target), self._value(writer, statement)
        zero = build.const(0, target.dtype)
        if isinstance(statement, Map):
            return replace(statement, target=target, value=value or zero)
        weighted = reducers.weighting(writer, statement, self.tie_counts)
        place = statement.axes if isinstance(statement, Reduce) else statement.subscripts
        value = weighted(statement.value, place, value) if value else zero
        if isinstance(statement, Reduce):
            return replace(statement, target=target, value=value, op="add")
        base = self._whole(writer, statement.base)
        if statement.op not in (None, "add") and statement.base in self.tangents:
            axes = axes_for(base.shape)
            base = writer.map(base.name, axes, weighted(build.load(statement.base, axes), axes, build.load(base, axes)))
        return replace(statement, target=target, base=base, value=value, op=statement.op and "add")

    def _value(self, writer: Writer, statement: Statement) -> Expr | None:
        """The tangent of the statement's value at one point, or `None` if it is 0."""
        found: dict[Expr, Expr] = {}
        for node in walk.nodes(statement.value, children=flow.smooth_operands):
            if isinstance(node, Load):
                if node.tensor in self.tangents:
                    found[node] = Load(self.tangents[node.tensor], node.subscripts)
            elif not any(operand in found for operand in flow.smooth_operands(node)):
                continue
            elif isinstance(node, Cast):
                found[node] = build.cast(found[node.value], node.dtype)
            elif isinstance(node, Select):
                sides = (found.get(side, build.const(0, node.dtype)) for side in node.children[1:])
                found[node] = build.select(node.condition, *sides)
            elif isinstance(node, Op) and (terms := self._terms(writer, statement, node, found)):
                found[node] = functools.reduce(plus, terms)
        return found.get(statement.value)

    def _terms(self, writer: Writer, statement: Statement, node: Op, found: Mapping[Expr, Expr]) -> list[Expr]:
        """What each operand's tangent adds to the node's."""
        result = statement.element if isinstance(statement, Map) and node is statement.value else node
        ties = self._ties(writer, statement, node)
        moving = [(n, found[operand]) for n, operand in enumerate(node.args) if operand in found]
        terms = (derivatives.pushed(node, n, tangent, result, ties) for n, tangent in moving)
        return [term for term in terms if term and term is not build.const(0, node.dtype)]

    def _ties(self, writer: Writer, statement: Statement, node: Op) -> dict[Expr, Expr]:
        """`max=` into a tensor that exists is a reduction and then a `max`, one of whose operands has several ties."""
        for read in node.args if node.name in ("min", "max") else ():
            reduction = self.reductions.get(read.tensor) if isinstance(read, Load) else None
            if reduction and reduction.op == node.name and continued(reduction, statement):
                return {read: build.load(reducers.tie_count(writer, reduction, self.tie_counts), read.children)}
        return {}
