"""Recognises a contraction, and the roles of its axes, from what its accesses mention. It knows no device.

A contraction is a set of reductions whose values are functions of *operands*, each of which ignores either the rows
or the columns of the result. So a tile of the result needs only a strip of each operand.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tc.ir import build, walk
from tc.ir.expr import Cast, Check, Const, Expr, Load, Op, Select, Var, extent
from tc.ir.factors import Factor, accumulate, factors_of, multiply_add, product_of, scaled
from tc.ir.kernel import Kernel
from tc.ir.program import Reduce, Statement

_MOST_OPERANDS = 12
_MOST_NODES = 600  # also bounds the recursion over a value


@dataclass(frozen=True)
class Accumulation:
    """One reduction. It is a sum of `products` of a left and a right operand, or else `value` of the operands."""

    statement: Reduce
    products: tuple[tuple[Expr, Expr], ...] = ()
    value: Expr | None = None  # besides operands, it mentions only batch axes and scalars
    factors: tuple[Factor, ...] = ()  # taken out of the sum; they may mention any axis of the result

    def step(self, total: Expr, operands: Mapping[Expr, Expr]) -> Expr:
        """`total` with one more term, given what stands for each operand and batch axis."""
        if self.value is not None:
            return accumulate(self.statement.op, total, walk.substitute(self.value, operands))
        for left, right in self.products:
            total = multiply_add(operands[left], operands[right], total)
        return total

    def finish(self, total: Expr) -> Expr:
        """The statement's value, over the axes of the result."""
        return scaled(total, self.factors)


@dataclass(frozen=True)
class Contraction:
    """Operands have the accumulator's type if they are multiplied, and may be evaluated at any point of their axes."""

    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    columns: tuple[Var, ...]
    depth: tuple[Var, ...]  # the reduction indices, which stand for those of every statement
    left: tuple[Expr, ...]  # operands that mention no column
    right: tuple[Expr, ...]  # operands that mention no row
    accumulations: tuple[Accumulation, ...]

    def transposed(self) -> Contraction:
        swapped = tuple(replace(a, products=tuple((r, l) for l, r in a.products)) for a in self.accumulations)
        return Contraction(self.batch, self.columns, self.rows, self.depth, self.right, self.left, swapped)


def is_contraction(statement: Statement) -> bool:
    """Whether two operands are each used again along an axis of the result that the other varies with."""
    if not isinstance(statement, Reduce):
        return False
    operands = [
        load for load in walk.loads(statement.value) if walk.mentions(load, [r.index for r in statement.ranges])
    ]
    axes = {frozenset(walk.variables(load)).intersection(statement.axes) for load in operands}
    return any(a - b and b - a for a in axes for b in axes) and frozenset().union(*axes) not in axes


def recognise(kernel: Kernel) -> Contraction | None:
    """For a kernel of independent reductions with no inner axes. Its epilogue is `kernel.substituted()[1]`."""
    if kernel.has_loop or not kernel.reductions or any(kernel.inner(s) for s in kernel.statements):
        return None
    return contraction_of(kernel.substituted()[0], kernel.outer)


def contraction_of(
    reductions: Sequence[Reduce], axes: Sequence[Var], columns: Sequence[Var] | None = None
) -> Contraction | None:
    """`axes` are those of the result. The columns are found too, unless they are given."""
    unified = _over_one_depth(reductions)
    if unified is None:
        return None
    depth, values = unified
    if walk.count(*values) > _MOST_NODES:
        return None
    if not {r.target for r in reductions}.isdisjoint(walk.tensors(*values)):
        return None
    accesses = [set(walk.variables(load)) for load in walk.loads(*values) if walk.mentions(load, depth)]
    roles = _roles(axes, accesses) if columns is None else (_apart(axes, columns, accesses), tuple(columns))
    if roles is None or not roles[0]:
        return None
    sides = _Sides(*roles, depth)
    accumulations = [sides.accumulation(statement, value) for statement, value in zip(reductions, values)]
    found = tuple(a for a in accumulations if a is not None)
    if len(found) < len(reductions) or not sides.left or not sides.right:
        return None
    if len(sides.left) + len(sides.right) > _MOST_OPERANDS:
        return None
    batch = tuple(axis for axis in axes if axis not in (*sides.rows, *sides.columns))
    return Contraction(batch, sides.rows, sides.columns, depth, tuple(sides.left), tuple(sides.right), found)


def _over_one_depth(reductions: Sequence[Reduce]) -> tuple[tuple[Var, ...], list[Expr]] | None:
    """The first statement's reduction indices, and every statement's value over them."""
    if any(r.gives_position or not all(k.constant for k in r.ranges) for r in reductions):
        return None
    indices = [[k.index for k in r.ranges if k.index.extent != 1] for r in reductions]
    depth = indices[0]
    if not depth or extent(depth) == 0 or any([k.extent for k in own] != [k.extent for k in depth] for own in indices):
        return None
    return tuple(depth), [walk.substitute(r.value, dict(zip(own, depth))) for r, own in zip(reductions, indices)]


def _apart(axes: Sequence[Var], others: Sequence[Var], accesses: Sequence[set[Var]]) -> tuple[Var, ...]:
    """The axes that share no access with any of `others`."""
    together = set(others).union(*(access for access in accesses if not access.isdisjoint(others)))
    return tuple(axis for axis in axes if axis not in together)


def _roles(axes: Sequence[Var], accesses: Sequence[set[Var]]) -> tuple[tuple[Var, ...], tuple[Var, ...]] | None:
    """The rows and columns that give the most reuse. The columns have the later axis."""
    candidates = []
    for seed in axes:
        if any(seed in access for access in accesses):
            rows = _apart(axes, [seed], accesses)
            if any(not access.isdisjoint(rows) for access in accesses):
                columns = _apart(axes, rows, accesses)
                candidates.append(sorted([rows, columns], key=lambda side: list(axes).index(side[-1])))
    if not candidates:
        return None
    rows, columns = max(candidates, key=lambda sides: sorted(map(extent, sides)))
    return rows, columns


def _unguarded(operand: Expr) -> Expr | None:
    """`operand`, safe to evaluate where a guard above it is false; `None` if that could report a false error."""

    def guard(node: Expr) -> Expr | None:
        if not isinstance(node, Load):
            return None
        ends = [build.within(s, 0, n) for s, n in zip(node.subscripts, node.tensor.shape)]
        return build.select(build.both(*(end for pair in ends for end in pair)), node, 0)

    return None if walk.has_checks(operand) else walk.rewrite(operand, guard)


def _is_zero(e: Expr) -> bool:
    return isinstance(e, Const) and e.value == 0


class _Sides:
    """Cuts values into operands, and collects those."""

    def __init__(self, rows: tuple[Var, ...], columns: tuple[Var, ...], depth: tuple[Var, ...]) -> None:
        self.rows, self.columns, self.depth = rows, columns, depth
        self.left: dict[Expr, None] = {}
        self.right: dict[Expr, None] = {}

    def accumulation(self, statement: Reduce, value: Expr) -> Accumulation | None:
        if statement.op == "add":
            outside = [f for f in factors_of(value) if not walk.mentions(f[1], self.depth)]
            inside = [f for f in factors_of(value) if f not in outside]
            if products := self._products(product_of(inside, value), (), ()):
                self.left.update(dict.fromkeys(left for left, _ in products))
                self.right.update(dict.fromkeys(right for _, right in products))
                return Accumulation(statement, tuple(products), None, tuple(outside))
        general = self._general(value)
        return None if general is None else Accumulation(statement, (), general)

    def _mixed(self, e: Expr) -> bool:
        return walk.mentions(e, self.rows) and walk.mentions(e, self.columns)

    def _products(
        self, value: Expr, guards: tuple[Expr, ...], factors: tuple[Factor, ...]
    ) -> list[tuple[Expr, Expr]] | None:
        """`guards ? value * factors : 0` as a sum of products of a left and a right operand."""
        if self._mixed(value):
            match value:
                case Select(condition, then, otherwise) if _is_zero(otherwise):
                    return self._products(then, (*guards, *build.conjuncts(condition)), factors)
                case Select(condition, then, otherwise) if _is_zero(then):
                    return self._products(otherwise, (*guards, build.op("not", condition)), factors)
                case Op("add" | "sub" as name, (a, b)) if self._mixed(a) and self._mixed(b):
                    sign = (("mul", build.const(-1, value.dtype)),) * (name == "sub")
                    first, second = self._products(a, guards, factors), self._products(b, guards, factors + sign)
                    return first + second if first and second else None
        parts = [*factors_of(value), *factors]
        mixed = [part for part in parts if self._mixed(part[1])]
        if len(mixed) == 1 and mixed[0][0] == "mul" and isinstance(mixed[0][1], Select) and mixed[0][1] is not value:
            parts.remove(mixed[0])
            unsafe = walk.has_checks(*(e for _, e in parts))  # they would no longer be evaluated everywhere
            return None if unsafe else self._products(mixed[0][1], guards, tuple(parts))
        if mixed or any(map(self._mixed, guards)):
            return None
        on_right = [part for part in parts if walk.mentions(part[1], self.columns)]
        left = self._guarded(product_of([p for p in parts if p not in on_right], value), guards, self.columns)
        right = self._guarded(product_of(on_right, value), guards, self.rows)
        return None if left is None or right is None else [(left, right)]

    def _guarded(self, operand: Expr, guards: Sequence[Expr], foreign: Sequence[Var]) -> Expr | None:
        own = [guard for guard in guards if not walk.mentions(guard, foreign)]
        guarded = build.select(build.both(*own), operand, 0)
        return guarded if len(own) == len(guards) else _unguarded(guarded)

    def _general(self, value: Expr) -> Expr | None:
        """Takes as operands the largest parts of `value` that keep to one side."""

        def mixed_parts(node: Expr) -> Sequence[Expr]:
            return node.children if self._mixed(node) else ()

        def certain_parts(node: Expr) -> Sequence[Expr]:
            return walk.always_evaluated(node) if self._mixed(node) else ()

        certain = set(walk.nodes(value, children=certain_parts))
        operands: dict[Expr, Expr] = {}
        for node in walk.nodes(value, children=mixed_parts):
            if self._mixed(node):
                if isinstance(node, Load | Check):
                    return None
            elif walk.mentions(node, (*self.rows, *self.columns, *self.depth)) or walk.reads_or_checks(node):
                operand = node if node in certain else _unguarded(node)
                if operand is None:
                    return None
                operands[node] = operand
                (self.right if walk.mentions(node, self.columns) else self.left)[operand] = None
        return walk.substitute(value, operands)


def unwidened(operand: Expr) -> Expr:
    """The operand in the 16-bit float type that holds it exactly, if there is one; otherwise as it is."""
    match operand:
        case Cast(value) if value.dtype.is_float and value.dtype.bits == 16:
            return value
        case Select(condition, then, otherwise) if _is_zero(otherwise) and unwidened(then) is not then:
            return build.select(condition, unwidened(then), 0)
    return operand
